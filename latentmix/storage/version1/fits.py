"""What changed since version 1 in fits, their diagnostics and their families."""

import numpy as np

from latentmix.storage.archive import Arrays
from latentmix.storage.version1.nodes import Fields, Migration, array_of, new_node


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


MIGRATIONS: dict[str, Migration] = {
    "categorical": lambda fields, _: fields.update(n_unobserved=None),
    "diagnostics": _diagnostics,
    "fit": _fit,
    **dict.fromkeys(("gaussian", "student_t", "regression"), _family_with_variances),
}
