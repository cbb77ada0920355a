"""A method that changes some of what another does."""

from latentmix.methods.base import Method


class WrappedMethod(Method):
    method: Method

    @property
    def _uses_gradients(self) -> bool:  # type: ignore[override]
        return self.method._uses_gradients

    @property
    def _can_run_padded(self) -> bool:  # type: ignore[override]
        return self.method._can_run_padded

    @property
    def _copies(self) -> int:  # type: ignore[override]
        return self.method._copies

    @property
    def _kind(self) -> type[Method]:
        return self.method._kind

    @property
    def _name(self) -> str:
        return self.method._name

    @property
    def _is_exact(self) -> bool:
        return self.method._is_exact

    @property
    def _batch_size(self) -> int | None:
        return self.method._batch_size

    @property
    def _has_smooth_steps(self) -> bool:
        return self.method._has_smooth_steps

    @property
    def _has_learning_rate(self) -> bool:
        return self.method._has_learning_rate

    @property
    def _passes(self) -> int:
        return self.method._passes

    @property
    def _exploring_steps(self) -> int:
        return self.method._exploring_steps
