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
    fields.update(online=None, classes=None)
    with_counts(fields, arrays)
    _as_normal_equations(fields["statistics"], arrays)


def _as_normal_equations(node: Any, arrays: Arrays) -> None:
    """A regression kept its sums apart. A factor model still does, in its field "regression"."""
    match node:
        case {"type": "regression.statistics", "fields": dict(fields)}:
            counts, v, vv, e, ev = (
                array_of(fields[name], arrays) for name in ("counts", "v", "vv", "e", "ev")
            )
            first = np.concatenate([counts[..., None], v], -1)[..., None, :]
            gram = np.concatenate([first, np.concatenate([v[..., None], vv], -1)], -2)
            gradient = np.concatenate([e[..., None], ev], -1)[..., None, :]
            drop(fields, arrays, [fields["counts"], fields["ee"]])
            noise = {"squares": fields["ee"], "slope": None, "curvature": None}
            node["type"] = "generalized_regression.statistics"
            node["fields"] = {
                "counts": fields["counts"],
                "gradient": new_node(gradient, arrays),
                "curvature": new_node(gram[..., None, None, :, None, :], arrays),
                "noise": {"type": "generalized_regression.noise_statistics", "fields": noise},
            }
        case dict() | list():
            for name, child in node.items() if isinstance(node, dict) else enumerate(node):
                if name != "regression":
                    _as_normal_equations(child, arrays)


def _linear_regression(fields: Fields, arrays: Arrays) -> None:
    """It used every covariate."""
    _family_with_variances(fields, arrays)
    width = fields.pop("n_covariates")
    # A width that the arrays do not bear out is refused later, and must not be spelled out first.
    size = 0 if fields["inputs"] is None else array_of(fields["inputs"]["fields"]["centre"], arrays).shape[-1]
    on = dict.fromkeys(("on", "levels", "shared", "centre", "spread", "extents"))
    on.update(positions=list(range(size)) or None, n_covariates=width)
    fields.update(on={"type": "covariates", "fields": on}, overall=None, typical_offset=None)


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


def _gaussian(fields: Fields, arrays: Arrays) -> None:
    _family_with_variances(fields, arrays)
    fields["flat"] = None


def _with_roles(fields: Fields, arrays: Arrays) -> None:
    """No row was held out, and none was an outlier."""
    fields["latent"] = None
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
    "hmm": _with(transitions_on=None, initial="free"),
    "hmm.statistics": _with(moves=None),
    "item_response": _with(least_nodes=None),
    "kmeans": _with(takes_gaps=None, metric="euclidean"),
    "kmeans_with_gaps": _with(takes_gaps=True, metric="euclidean"),
    "mixture": _with(weights_on=None),
    "own_family": _own_family,
    "von_mises_fisher": _with(concentration="free"),
    "state_space": _with(
        **dict.fromkeys(
            ("trend", "season", "transitions_on", "emissions_on", "parallel", "has_transition_offset")
        ),
        initial="free",
    ),
    "state_space.statistics": _with(regression=None),
    "state_space.params": _with(transition_inputs=None, emission_inputs=None, transition_offset=None),
    "vae": _with_roles,
    "vae.params": _with(latent=None),
    "regression": _linear_regression,
    "gaussian": _gaussian,
    "student_t": _family_with_variances,
}
