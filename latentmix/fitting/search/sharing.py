"""Small fits share programs, as compiling takes longer than they do.

A model runs in its *shared form*: padded with unused components, and with its family's variant as data. That
draws the same starts and takes the same steps, so its results differ by rounding alone.
"""

from typing import Any

import numpy as np

from latentmix.methods.base import Method
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import Model, described, has_users_density, is_exchangeable, sharing_of

_FEW_COMPONENTS, _WIDE_STEP = 4, 12
# The arithmetic that padding may add to one step: of one start, and of all the starts together.
_WASTE_PER_START = 2**21
_WASTE_BY_COMPONENTS, _WASTE_BY_ROWS = 2**25, 2**22
# The coarsest padding of k is used only if it wastes at most this share of that allowance.
_COARSE_SHARE = 1 / 4


def can_be_padded(model: Model, method: Method) -> bool:
    can_share = is_exchangeable(model) and bool(supported(model._components).sharing)
    return can_share and method._can_run_padded and not has_users_density(model)


def spare_rows(starts: int, operations_per_row: int) -> int:
    """How many rows of padding are worth it."""
    return min(_WASTE_BY_ROWS // starts, _WASTE_PER_START) // operations_per_row


def shared_k(model: Model, rows: int, n_columns: int, starts: int) -> int:
    """The k whose programs this model should use: a multiple of twelve or of four, or else its own."""
    k, spare = model._n_components, min(_WASTE_BY_COMPONENTS // starts, _WASTE_PER_START)

    def operations(size: int) -> int:
        cost = sharing_of(model).padded(size)._cost(n_columns)
        return rows * cost.operations + cost.update

    fine = _FEW_COMPONENTS * -(-k // _FEW_COMPONENTS)
    coarse = fine if k <= _FEW_COMPONENTS else _WIDE_STEP * -(-k // _WIDE_STEP)
    if operations(coarse) - operations(k) <= _COARSE_SHARE * spare:
        return coarse
    return fine if operations(fine) - operations(k) <= spare else k


def shared_form(model: Model, k: int) -> Model:
    return sharing_of(sharing_of(model).padded(k)).generic()


def own_params(model: Model, shared_form: Model, published: Any, batch: tuple[int, ...] = ()) -> Any:
    """From a shared form's published parameters."""
    used = described(shared_form, published, batch=batch).of_components(np.arange(model._n_components))
    return sharing_of(model).params_from_generic(used)


def padded_params(model: Model, published: Any, k: int, batch: tuple[int, ...] = ()) -> Any:
    """The unused components copy the first. In working form they get no weight."""
    index = np.arange(k)
    return described(model, published, batch=batch).of_components(
        np.where(index < model._n_components, index, 0)
    )
