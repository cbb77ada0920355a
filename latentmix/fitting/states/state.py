"""A fit under way."""

from typing import Any, NamedTuple, final

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.input.weights import Weighting
from latentmix.fitting.search.sharing import own_params
from latentmix.fitting.search.stages import Position, Search
from latentmix.fitting.states.checkpoint import Checkpoint
from latentmix.fitting.states.row_state import with_row_state, without_row_state
from latentmix.models.base.model import Model
from latentmix.numerics.batching import namespace, take, to_host
from latentmix.numerics.compiling import compiled
from latentmix.numerics.precision import in_precision
from latentmix.numerics.pytree import Record, static, unsaved
from latentmix.parameters.fixed import Fixed

_SAME_WEIGHT = 1e-4


class _Counters(NamedTuple):
    objective: Float[Array, "runs"]
    n_iter: Int[Array, "runs"]
    converged: Bool[Array, "runs"]


@final
class State(Record, repr=False, eq=False):
    """A fit under way, as `iterate` gives it. It is a pytree, and holds no row of the data.

    Pass it as `resume=` to `fit` or `iterate`, with the other arguments as before. Its members describe the
    start whose objective is highest so far.
    """

    _model: Model
    _position: Any
    """A `Position`, or in a state that was loaded from a file, a `Checkpoint`."""
    _init: Any
    _total_weight: Float[Array, ""]
    _limits: Float[Array, "2 columns"] | None
    """Of the data, however it is held."""
    _weighting: Weighting
    _max_iter: Int[Array, ""]
    _restarts: int | None = static()
    _fixed: Fixed = static()
    _origin: tuple[tuple[str, Any], ...] = static()
    """What else a fit that resumes must agree on, by name."""
    _shared_form: Model | None = unsaved(is_static=False)
    """The model whose working parameters a `Position` holds, if that is not `_model`."""

    @property
    def params(self) -> Any:
        """The parameters, as in a `Fit`."""
        if isinstance(self._position, Checkpoint):
            published = take(self._position.params, self._best)
        else:
            working = take(self._position.leading_runs.report.params, self._best)
            published = in_precision(self._dtype, lambda: self._published(working, ()))
        return self._fixed.restore(self._init, published)

    @property
    def objective(self) -> Float[Array, ""]:
        """The objective at `params`. It is an estimate under `MinibatchEM`, or while a sample is searched."""
        return self._counters.objective[self._best] / self._model._objective.scale(self._weighting)

    @property
    def n_iter(self) -> Int[Array, ""]:
        """The steps that led to `params`."""
        return namespace(self._counters).maximum(self._counters.n_iter[self._best], 0)

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether that start has met `tol` on all the rows."""
        return self._counters.converged[self._best]

    def __repr__(self) -> str:
        if not all(isinstance(leaf, np.ndarray | np.generic) for leaf in jax.tree.leaves(self._position)):
            return f"State of {self._model}"
        return f"State of {self._model} after {self.n_iter} step(s), with objective {self.objective:,.7g}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self._replace(_position=without_row_state(self._position)))

    def _for_file(self) -> "State":
        if isinstance(self._position, Checkpoint):
            return self
        runs = without_row_state(self._position).leading_runs
        params = in_precision(self._dtype, lambda: self._published(runs.report.params, runs.n_iter.shape))
        return self._replace(
            _position=Checkpoint.of(self._position, to_host(params), self._shared_k), _shared_form=None
        )

    def _published(self, working: Any, batch: tuple[int, ...]) -> Any:
        published = _published(self._shared_form or self._model, working, bool(batch))
        if self._shared_form is None:
            return published
        return jax.device_put(own_params(self._model, self._shared_form, to_host(published), batch))

    @property
    def _shared_k(self) -> int | None:
        """A fit that resumes runs in the same shapes."""
        if isinstance(self._position, Checkpoint):
            return self._position.shared_k
        return None if self._shared_form is None else self._shared_form._n_components

    def _stage(self) -> str:
        """For a progress bar."""
        explored, runs = self._position[:2]
        reached = f"search round {explored.rounds}" if runs is None else f"step {max(runs.n_iter.max(), 0)}"
        return f"{reached}, objective={self.objective:,.8g}"

    @property
    def _dtype(self) -> np.dtype:
        return self._total_weight.dtype

    @property
    def _counters(self) -> _Counters:
        if isinstance(saved := self._position, Checkpoint):
            return _Counters(saved.objective, saved.n_iter, saved.converged & (not saved.is_searching))
        runs = self._position.leading_runs
        return _Counters(
            runs.report.objective, runs.n_iter, runs.converged & (self._position.runs is not None)
        )

    @property
    def _best(self) -> Int[Array, ""]:
        return self._counters.objective.argmax()

    def _continued(self, now: "State", search: Search) -> Position:
        """The position from which a search goes on, when `now` describes its fit."""
        for (name, old), (_, new) in zip(self._origin, now._origin, strict=True):
            # A checkpoint resumes from its parameters, so the size of the search may differ from the saved
            # one.
            if old != new and not (name == "search" and isinstance(self._position, Checkpoint)):
                raise ValueError(
                    f"resume is from a fit with another {name}; pass the same arguments as then."
                )
        if not abs(self._total_weight / now._total_weight - 1) < _SAME_WEIGHT:
            raise ValueError(
                f"resume is from data of total weight {self._total_weight:.7g}, not {now._total_weight:.7g}; "
                "pass the same data, or start on other data with init=state.params."
            )
        if (differs := (np.asarray(self._limits) != np.asarray(now._limits)).any(0)).any():
            raise ValueError(
                f"resume is from data with another range in column {differs.argmax()}; pass the same data "
                "with its columns in the same order, or start on other data with init=state.params."
            )
        position = jax.tree.map(np.asarray, self._position)
        if isinstance(saved := position, Checkpoint):
            position = saved.exact_position(search) if self._origin == now._origin else None
            if position is None:
                return saved.position_from_params(search, now._model)
        (_, _, method, method_on_samples, _), prepared = search.arguments, search.prepared
        position = position._replace(
            explored=with_row_state(position.explored, prepared.sampled or prepared.whole, method_on_samples),
            runs=with_row_state(position.runs, prepared.whole, method),
        )
        if (runs := position.runs) is None:
            return position
        was_cut_short = (runs.n_iter >= self._max_iter) & ~runs.converged & ~runs.failed
        running = (runs.running | was_cut_short) & (runs.n_iter < now._max_iter)
        return position._replace(runs=runs._replace(running=np.asarray(running)))


@compiled("is_batch", is_brief=True)
def _published(model: Model, working: Any, is_batch: bool) -> Any:
    return jax.vmap(model._publish)(working) if is_batch else model._publish(working)
