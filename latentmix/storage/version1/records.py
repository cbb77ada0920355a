"""What changed since version 1 in fits, their models and their families."""

from typing import Any

import numpy as np

from latentmix.storage.archive import Arrays
from latentmix.storage.version1.nodes import Fields, Migration, array_of, drop, new_node


def _diagnostics(fields: Fields, arrays: Arrays) -> None:
    """Zeros keep the criteria as they were when the fit was saved."""
    del fields["windfall"]
    fields["collinear"] = new_node(np.zeros_like(array_of(fields["collapsed"], arrays)), arrays)
    fields["spurious_gain"] = new_node(np.zeros_like(array_of(fields["effective_counts"], arrays)), arrays)


def with_counts(fields: Fields, arrays: Arrays) -> None:
    """Every weight was taken as a count."""
    ones = np.ones_like(array_of(fields["total_weight"], arrays))
    weighting = {"is_relative": new_node(ones < 0, arrays), "scale": new_node(ones, arrays)}
    fields["weighting"] = {"type": "weighting", "fields": weighting}


def _fit(fields: Fields, arrays: Arrays) -> None:
    fields["online"] = None
    with_counts(fields, arrays)


def _family_with_variances(fields: Fields, arrays: Arrays) -> None:
    """It was fitted without floors for rounded columns, so it goes on without them."""
    fields["rounding"] = None
    if fields["columns"] is None or any(
        fields.get(name) is not None for name in ("min_variance", "added_variance")
    ):
        return
    zeros = np.zeros_like(array_of(fields["columns"]["fields"]["centre"], arrays))
    unrounded = {name: new_node(zeros, arrays) for name in ("step", "variance")}
    fields["rounding"] = {"type": "rounding", "fields": unrounded}


def _with_roles(fields: Fields, arrays: Arrays) -> None:
    """No row was held out, and none was an outlier."""
    if fields["means"] is None:
        fields.update(limits=None, cut=None, held_share=None)
        return
    means = array_of(fields["means"], arrays)
    fields["limits"] = new_node(np.full_like(means, np.finfo(means.dtype).max), arrays)
    fields.update({name: new_node(np.zeros_like(means[..., 0]), arrays) for name in ("cut", "held_share")})


def _own_family(fields: Fields, arrays: Arrays) -> None:
    """It held working parameters, with a row of log-densities for each component."""
    neutral = fields.pop("neutral")["fields"]
    del fields["n_free"]
    k = array_of(neutral["signatures"], arrays).shape[-2]
    drop([neutral["units"], neutral["signatures"]], arrays)
    fields.update(first_values=neutral["values"], k=k, shared=None, faults=None)


def _with(**added: Any) -> Migration:
    return lambda fields, _: fields.update(added)


MIGRATIONS: dict[str, Migration] = {
    "categorical": _with(n_unobserved=None),
    "diagnostics": _diagnostics,
    "fit": _fit,
    "item_response": _with(least_nodes=None),
    "kmeans": _with(takes_gaps=None, metric="euclidean"),
    "kmeans_with_gaps": _with(takes_gaps=True, metric="euclidean"),
    "mixture": _with(weights_on=None),
    "own_family": _own_family,
    "von_mises_fisher": _with(concentration="free"),
    "vae": _with_roles,
    **dict.fromkeys(("gaussian", "student_t", "regression"), _family_with_variances),
}
