"""Check that the parts of a loaded state agree with each other."""

from typing import Any

import numpy as np
from jax import ShapeDtypeStruct

from latentmix.data.input.arrays import checked_count
from latentmix.data.input.weights import Weighting
from latentmix.fitting.states.checkpoint import Checkpoint
from latentmix.fitting.states.foreign import Foreign, conformed
from latentmix.fitting.states.state import State
from latentmix.numerics.pytree import fingerprint
from latentmix.storage.fits import COUNT, FLAG, NUMBER, check_fixed, check_precision
from latentmix.storage.outline import DataForm, outline_of
from latentmix.storage.own_code import networks_of

_ORIGIN = (
    "model",
    "method",
    "set of fixed parameters",
    "number of columns",
    "set of categories",
    "floating-point type",
    "search",
)


def checked_state(state: Any) -> State:
    """With the user's own types of parameters put back. Its extra is checked when a fit resumes."""
    origin, saved = dict(state._origin), state._position
    if tuple(origin) != _ORIGIN:
        raise ValueError(f"origin must list {_ORIGIN}")
    if networks_of(state._model):
        # The file holds only placeholders for a user's networks, so the fingerprint is computed again.
        origin["model"] = fingerprint(state._model)
    form = DataForm(origin["number of columns"], state._total_weight.dtype)
    outline = outline_of(state._model, state._init, form, whole=state)
    check_fixed(state._fixed, outline.params)
    if state._restarts is not None:
        checked_count(state._restarts, "restarts", 1, 2**31 - 1)
    like = state._replace(
        _model=outline.model,
        _position=None,
        _init=outline.params if state._fixed else None,
        _total_weight=NUMBER,
        _weighting=Weighting(FLAG, NUMBER),
        _limits=None if state._limits is None else ShapeDtypeStruct((2, form.n_columns), form.dtype),
        _max_iter=COUNT,
    )
    checked = conformed(state._replace(_position=None), like, "state")
    return checked._replace(
        _position=_checked_runs(saved, outline.params, form), _origin=tuple(origin.items())
    )


def _checked_runs(saved: Any, params: Any, form: DataForm) -> Checkpoint:
    if not isinstance(saved, Checkpoint) or type(saved.is_searching) is not bool:
        raise ValueError("position must be a checkpoint")
    if not isinstance(saved.extra, Foreign | None):
        raise ValueError("extra must be null, or arrays with their layout")
    runs, steps = len(saved.objective), np.shape(saved.traces)[-1]
    traces = ShapeDtypeStruct((steps,), form.dtype)
    like = saved._replace(
        params=params, objective=NUMBER, n_iter=COUNT, converged=FLAG, traces=traces, extra=None
    )
    checked = conformed(saved._replace(extra=None), like, "position", (runs,))
    check_precision({"position": checked}, form.dtype)
    if not -1 <= checked.n_iter.min() <= checked.n_iter.max() < steps:
        raise ValueError(f"n_iter must be from -1 to {steps - 1}, to agree with the length of the traces")
    return checked._replace(extra=saved.extra)
