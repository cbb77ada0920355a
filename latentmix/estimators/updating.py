"""The step of `partial_fit`."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from latentmix.estimators.inputs import checked_sample_weight, n_rows
from latentmix.fitting.result.record import Fit
from latentmix.numerics.batching import to_host


def updated(fit: Fit, x: Any, sample_weight: Any, **options: Any) -> Fit:
    weights = checked_sample_weight(sample_weight, n_rows(x, fit.columns))
    with jax.enable_x64(True):
        return to_host(fit.update(x, weights=weights, **options))


def check_unedited(attributes: Mapping[str, Any], as_fitted: dict[str, Any]) -> None:
    """The statistics of the earlier rows belong to the fitted parameters, so a step would undo any edit."""
    for name, fitted in as_fitted.items():
        now, before = jax.tree.leaves(attributes[name]), jax.tree.leaves(fitted)
        if len(now) != len(before) or not all(map(np.array_equal, now, before)):
            raise ValueError(
                f"{name} has been changed since the fit, and partial_fit would undo that; "
                "reorder components with lm.align, or go on from the changed values with warm_start."
            )
