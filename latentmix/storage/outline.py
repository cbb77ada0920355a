"""The structure and shapes that a saved model implies, found by tracing it on made-up rows.

So the rules for shapes are the models' own, and nothing is compiled.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from latentmix.data.columns import Columns
from latentmix.data.input.documents import PIECE
from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.layout.rows import Rows
from latentmix.data.layout.tracks import Tracks
from latentmix.families.combinators.selections import Part
from latentmix.families.discrete.categorical import Categorical
from latentmix.fitting.states.foreign import abstract, has_foreign
from latentmix.models.base.model import Model, described
from latentmix.models.covariates import n_covariates
from latentmix.models.topics.model import LDA
from latentmix.numerics.compiling import compiled
from latentmix.numerics.pytree import records_in, some_leaves
from latentmix.storage.own_code import networks_of

_ROWS = 32
# The arrays that are neither arguments nor resolved afresh from made-up rows.
_KEPT = "_seen", "_added_variance", "_flat", "_on"


class DataForm(NamedTuple):
    """What made-up rows must share with the fitted data."""

    n_columns: int
    dtype: np.dtype


class Outline(NamedTuple):
    model: Any
    params: Any
    working: Any
    diagnostics: Any


def outline_of(
    model: Any, params: Any, form: DataForm, batch: tuple[int, ...] = (), *, whole: Any
) -> Outline:
    """`params` are published ones or None, and `whole` is the fit or state that holds them."""
    check_sizes(model, jax.tree.leaves(whole), form.n_columns)
    _check_kept(model, form.n_columns)
    known = None if has_foreign(params) else params
    # Numbers that the description spells out stay known, so that the constructors check their ranges.
    numbers, _ = some_leaves(model, lambda leaf: type(leaf) in (bool, int, float))
    return jax.eval_shape(
        lambda *given: _outline(*given, form, tuple(numbers.items())), *abstract((model, known), batch)
    )


def made_up_rows(model: Any, form: DataForm) -> Rows:
    ones, width = jnp.ones(_ROWS, form.dtype), n_covariates(model) + model._inputs.lags * form.n_columns
    return Rows(
        jnp.ones((form.n_columns, _ROWS), form.dtype),
        ones,
        covariates=jnp.ones((width, _ROWS), form.dtype) if width or model._inputs.uses_covariates else None,
        tracks=Tracks(ones, ones > 0, ones, 1, _ROWS, False) if model._inputs.is_sequential else None,
    )


def check_sizes(model: Model, leaves: list[Any], n_columns: Any) -> None:
    """Tracing takes time and memory by these, so they must first be in proportion to the file."""
    largest = max(2 * PIECE, *map(np.size, leaves))
    if type(n_columns) is not int or not 0 < n_columns <= largest or n_covariates(model) > largest:
        raise ValueError(f"its arrays are not those of {n_columns!r:.60} column(s), or of its covariates")
    if None in networks_of(model) and (depth := len(vars(model)["hidden"])) > len(leaves):
        raise ValueError(f"its arrays are not those of {depth:,} hidden layers")


def _check_kept(model: Model, n_columns: int) -> None:
    """What a fit read from its data, which tracing can only pass on."""
    if isinstance(model, LDA):
        words = model._vocabulary
        if n_columns != 2 * PIECE or type(model._n_words) is not int:
            raise ValueError("its number of words or of columns is not one that an LDA fit can have")
        if words is not None and (type(words) is not tuple or len(words) != model._n_words):
            raise ValueError(f"the vocabulary must list {model._n_words:,} words")
    for part in records_in(model):
        if isinstance(part, Categorical) and (part._seen is not None or part._n_seen is not None):
            seen, counts = np.asarray(part._seen), part._n_seen
            if seen.dtype != bool or not all(counts in (None, tuple(own)) for own in _lanes(seen.sum(-1))):
                raise ValueError("seen must be flags, and n_seen must count them")
            if part._n_unobserved not in (None, *range(1, seen.size)):
                raise ValueError("n_unobserved must count some of the categories")
        if isinstance(part, Part) and (type(part.is_slice) is not bool or part.is_placed not in (None, True)):
            raise ValueError("is_slice and is_placed must be flags")


def _lanes(vectors: np.ndarray) -> list[list[int]]:
    return vectors.reshape(-1, vectors.shape[-1]).tolist()


@compiled("form", "numbers")
def _outline(saved: Any, params: Any, form: DataForm, numbers: tuple[tuple[int, float], ...]) -> Outline:
    _, with_leaves = some_leaves(saved, lambda _: False)
    model, d = constructed(with_leaves(dict(numbers))), form.n_columns
    if params is not None:
        found = described(model, params)
        params, width = found.arrays(), found.n_columns
        if width not in (None, d):
            raise ValueError(f"params is for {width} column(s), not {d}")
    rows = made_up_rows(model, form)
    covariates = None if rows.covariates is None else rows.covariates[: n_covariates(model)].T
    given = Observations(rows.x.T, rows.weights, None, covariates, None, None, None)
    model = model._inspect(Inspection(given, tuple(range(d))), params)
    if params is not None and covariates is not None:
        # Only now is it known how many terms each part has.
        described(model, params)
    model._inputs.violations(rows.x)
    is_labelled = getattr(saved, "_labelled", None) is not None
    labelled = rows._replace(labels=jnp.zeros(_ROWS, jnp.int32) if is_labelled else None)
    ones = rows.x[:, 0]
    model = model._resolve(Columns(ones, ones, ones, ones > 0, ones > 0), labelled)
    working = model._starts.neutral(form.dtype)
    found = model._diagnosis.diagnose(working, jnp.ones(model._n_components, form.dtype), rows.weights[0])
    return Outline(model, model._publish(working), working, found)


def constructed(node: Any) -> Any:
    """Through the constructors and their checks, and without the arrays that a fit resolves."""
    if type(node) is tuple:
        return tuple(map(constructed, node))
    if not dataclasses.is_dataclass(node) or not type(node).__module__.startswith("latentmix."):
        return node
    fields = dataclasses.fields(node)
    arguments = {field.name: constructed(getattr(node, field.name)) for field in fields if field.init}
    record = type(node)(**arguments)  # type: ignore[misc]
    kept = [f.name for f in fields if not f.init and (f.metadata.get("static") or f.name in _KEPT)]
    vars(record).update({name: getattr(node, name) for name in kept})
    return record
