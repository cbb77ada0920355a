"""A state of version 1 held the driver's own records. This keeps its runs' parameters and counters.

Every array of parameters has a leading axis for the runs.
"""

from functools import partial
from typing import Any

import numpy as np

from latentmix.storage.archive import Arrays
from latentmix.storage.version1.nodes import Fields, array_of, drop, new_node
from latentmix.storage.version1.records import with_counts

_METHODS = {
    "em": "EM",
    "accelerated_em": "AcceleratedEM",
    "minibatch_em": "MinibatchEM",
    "generalized_em": "GeneralizedEM",
    "gradient": "Gradient",
}
_TIED, _SPHERICAL = ("tied", "EEE"), ("spherical", "VII", "EII")
_QUIET_STEPS = 2


def convert_state(fields: Fields, arrays: Arrays) -> None:
    with_counts(fields, arrays)
    method = next(pair for pair in fields["origin"] if pair[0] == "method")
    method[1] = _METHODS[method[1]["class"]]
    old = fields["position"]["fields"]
    is_searching = old["runs"] is None
    stage = old["explored"]["fields"] if is_searching else old
    runs = (stage["finalists"]["fields"]["runs"] if is_searching else stage["runs"])["fields"]
    quiet_steps, failed = array_of(runs["quiet_steps"], arrays), array_of(runs["failed"], arrays)
    checkpoint = {
        "params": _Publisher(arrays).of_model(fields["model"], runs["report"]["fields"]["params"]),
        "objective": runs["report"]["fields"]["objective"],
        "n_iter": runs["n_iter"],
        "converged": new_node((quiet_steps >= _QUIET_STEPS) & ~failed, arrays),
        "traces": stage["records"],
        "is_searching": is_searching,
        "extra": None,
    }
    drop(old, arrays, kept=checkpoint)
    fields["position"] = {"type": "checkpoint", "fields": checkpoint}


class _Publisher:
    """From the node of working parameters to a node of published ones."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def of_model(self, model: Any, node: Any) -> Any:
        settings, own = model["fields"], self._values(node)
        match model["type"]:
            case "kmeans":
                return self._record("kmeans.params", centers=own["centers"])
            case "mixture" | "hmm":
                return self._with_family(settings, node, is_posterior=False)
            case "variational":
                return self._with_family(settings["model"]["fields"], node, is_posterior=True)
            case "factor_analysis" | "ppca":
                loadings, deviations = (array[:, 0] for array in self._values(own["factors"]).values())
                noise = (deviations[:, 0] if model["type"] == "ppca" else deviations) ** 2
                return self._record("factors.params", mean=own["means"][:, 0], loadings=loadings, noise=noise)
            case "state_space":
                parts = "initial", "transition", "emission"
                return self._record(
                    "state_space.params",
                    **{name: own[name] for name in ("initial_mean", "transition_matrix", "emission_matrix")},
                    **{f"{part}_covariance": _gram(own[f"{part}_root"]) for part in parts},
                    emission_offset=own["emission_offset"] if settings["has_offset"] else None,
                    **dict.fromkeys(("transition_inputs", "emission_inputs", "transition_offset")),
                )
            case "item_response":
                logits, cuts = own["logits"], range(1, own["logits"].shape[-1])
                log_total = partial(np.logaddexp.reduce, axis=-1)
                odds = [log_total(logits[..., c:]) - log_total(logits[..., :c]) for c in cuts]
                intercepts = np.minimum.accumulate(np.stack(odds, -1), -1).astype(logits.dtype)
                variance = own["deviation"] ** 2
                return self._record(
                    "item_response.params",
                    slopes=own["slopes"],
                    intercepts=intercepts,
                    latent_variance=variance,
                )
            case "lda":
                sizes = own["topics"].sum(-1)
                topics = own["topics"] / sizes[..., None]
                return self._record(
                    "lda.params", topics=topics, sizes=sizes, concentration=own["concentration"]
                )
        return node

    def _with_family(self, settings: Fields, node: Any, is_posterior: bool) -> Any:
        fields = dict(node["fields"])
        name = "components" if "components" in fields else "emissions"
        of_family = self._of_family(settings["family"], fields.pop(name), is_posterior)
        if is_posterior:
            fields = {part: self._record("dirichlet", concentration=own) for part, own in fields.items()}
            if settings.get("weights_prior", {}).get("type") == "stick_breaking":
                sticks = self._values(node)["weights"]
                fields["weights"] = self._record("beta", a=sticks[..., 0], b=sticks[..., 1])
        return self._record(node["type"], **fields, **{name: of_family})

    def _of_family(self, family: Any, node: Any, is_posterior: bool) -> Any:
        settings = family["fields"]
        if family["type"] == "product":
            pairs = zip(settings["parts"], node, strict=True)
            return [self._of_family(part["fields"]["family"], own, is_posterior) for part, own in pairs]
        if "array" in node and family["type"] == "bernoulli":
            table = array_of(node, self._arrays)
            return self._record("beta", a=table[..., 1], b=table[..., 0])
        if "array" in node:
            return self._record("dirichlet", concentration=node)
        own, structure = self._values(node), settings.get("covariance", "full")
        match node["type"]:
            case "gaussian.working":
                means, covariances = self._normal(structure, node)
                return self._record("gaussian.params", means=means, covariances=covariances)
            case "student_t.working":
                locations, scales = self._normal(structure, own["core"])
                return self._record("student_t.params", locations=locations, scales=scales, df=own["df"])
            case "flow.working":
                means, covariances = self._normal(structure, own["base"])
                layers = self._values(own["layers"])
                weights = {"hidden_weights": layers["hidden"], "output_weights": layers["output"]}
                return self._record("flow.params", means=means, covariances=covariances, **weights)
            case "regression.working":
                intercepts = own["levels"] - (own["slopes"] * own["origins"][..., None, :]).sum(-1)
                variances = own["deviations"] ** 2
                return self._record(
                    "regression.params",
                    intercepts=intercepts,
                    coefficients=own["slopes"],
                    variances=variances,
                )
            case "gaussian_posterior.working":
                mean, covariances = self._normal(structure, own["core"])
                dof = own["dof"][:, 0] if structure in _TIED else own["dof"]
                scale = (covariances.T * dof.T).T
                return self._record(
                    "normal_inverse_wishart", mean=mean, shrinkage=own["shrinkage"], dof=dof, scale=scale
                )
            case "poisson_posterior.working":
                return self._record("gamma", shape=own["shapes"], rate=own["shapes"] / own["means"])
            case "own_family.working":
                return node["fields"]["values"]
        return node

    def _normal(self, structure: Any, node: Any) -> tuple[Any, Any]:
        own = self._values(node)
        means, factors = own["means"], own["factors"]
        if isinstance(factors, dict):
            own = self._values(factors)
            return means, self._record(
                "low_rank.params", loadings=own["loadings"], noise=own["deviations"] ** 2
            )
        if factors.ndim == 3:
            return means, (factors[..., 0] if structure in _SPHERICAL else factors) ** 2
        return means, _gram(factors[:, 0] if structure in _TIED else factors)

    def _values(self, node: Any) -> Fields:
        """A record's fields, with each array in place of its node."""
        return {
            name: array_of(own, self._arrays) if isinstance(own, dict) and "array" in own else own
            for name, own in node["fields"].items()
        }

    def _record(self, tag: str, **fields: Any) -> Fields:
        nodes = {
            name: new_node(own, self._arrays) if isinstance(own, np.ndarray) else own
            for name, own in fields.items()
        }
        return {"type": tag, "fields": nodes}


def _gram(roots: np.ndarray) -> np.ndarray:
    products = roots @ np.swapaxes(roots, -1, -2)
    return (products + np.swapaxes(products, -1, -2)) / 2
