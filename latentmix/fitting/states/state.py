"""A fit under way."""

from typing import Any, final

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.input.fixed import Fixed
from latentmix.data.input.weights import Weighting
from latentmix.fitting.loop import Run
from latentmix.fitting.search.stages import Position, Search
from latentmix.fitting.states.foreign import abstract, conformed, has_foreign
from latentmix.fitting.states.row_state import with_row_state, without_row_state
from latentmix.methods.base import Method
from latentmix.models.base.model import Model
from latentmix.numerics.batching import namespace, take
from latentmix.numerics.precision import in_precision
from latentmix.numerics.pytree import Record, static

_SAME_WEIGHT = 1e-4


@final
class State(Record, repr=False, eq=False):
    """A fit under way, as `iterate` gives it. It is a pytree, and holds no row of the data.

    Pass it as `resume=` to `fit` or `iterate`, with the other arguments as before. Its members describe the
    start whose objective is highest so far.
    """

    _model: Model
    _position: Position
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

    @property
    def params(self) -> Any:
        """The parameters, as in a `Fit`."""
        published = in_precision(self._dtype, lambda: _published(self._model, self._best.report.params))
        return self._fixed.restore(self._init, published)

    @property
    def objective(self) -> Float[Array, ""]:
        """The objective at `params`. It is an estimate under `MinibatchEM`, or while a sample is searched."""
        return self._best.report.objective / self._model._objective_scale(self._weighting)

    @property
    def n_iter(self) -> Int[Array, ""]:
        """The steps that led to `params`."""
        return namespace(self._runs).maximum(self._best.n_iter, 0)

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether that start has met `tol` on all the rows."""
        return self._best.converged & (self._position.runs is not None)

    def __repr__(self) -> str:
        if not all(isinstance(leaf, np.ndarray | np.generic) for leaf in jax.tree.leaves(self._runs)):
            return f"State of {self._model}"
        return f"State of {self._model} after {self.n_iter} step(s), with objective {self.objective:,.7g}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self._for_file())

    def _for_file(self) -> "State":
        return self._replace(_position=without_row_state(self._position))

    @property
    def _dtype(self) -> np.dtype:
        return self._total_weight.dtype

    @property
    def _runs(self) -> Run:
        explored, runs = self._position[:2]
        return explored.finalists.runs if runs is None and explored is not None else runs

    @property
    def _best(self) -> Run:
        runs = self._runs._replace(state=None)
        return take(runs, runs.report.objective.argmax())

    def _continued(self, now: "State", search: Search) -> Position:
        """The position from which a search goes on, when `now` describes its fit."""
        for (name, old), (_, new) in zip(self._origin, now._origin, strict=True):
            if old != new:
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
        position = _with_optimizers(jax.tree.map(np.asarray, self._position), search)
        (_, _, method, explorer, _), prepared = search.setting, search.prepared
        position = position._replace(
            explored=with_row_state(position.explored, prepared.sampled or prepared.whole, explorer),
            runs=with_row_state(position.runs, prepared.whole, method),
        )
        if (runs := position.runs) is None:
            return position
        was_cut_short = (runs.n_iter >= self._max_iter) & ~runs.converged & ~runs.failed
        running = (runs.running | was_cut_short) & (runs.n_iter < now._max_iter)
        return position._replace(runs=runs._replace(running=np.asarray(running)))


def _with_optimizers(position: Position, search: Search) -> Position:
    """A state from a file has only the arrays of an optimizer's state, whose structure the method gives."""

    def restored(runs: Run, method: Method) -> Run:
        if not has_foreign(runs):
            return runs
        lanes = runs.running.shape
        like = jax.eval_shape(
            lambda params: method._init(search.prepared.whole, params), abstract(runs.report.params, lanes)
        )
        try:
            return runs._replace(state=conformed(runs.state, like, "state", lanes))
        except ValueError as error:
            raise ValueError(
                f"resume is from a fit with another optimizer: {error}; pass the same method as then."
            ) from None

    if (explored := position.explored) is not None:
        runs = restored(explored.finalists.runs, search.setting.explorer)
        explored = explored._replace(finalists=explored.finalists._replace(runs=runs))
    runs = position.runs and restored(position.runs, search.setting.method)
    return position._replace(explored=explored, runs=runs)


@jax.jit
def _published(model: Model, working: Any) -> Any:
    return model._publish(working)
