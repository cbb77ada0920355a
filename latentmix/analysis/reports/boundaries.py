"""One-sided bounds on the probabilities and rates that a fit puts at zero or one, from counts alone."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from latentmix.analysis.dataset import Dataset
from latentmix.fitting.result.record import Fit
from latentmix.models.base.model import described
from latentmix.parameters.description import Entry
from latentmix.parameters.domains import NON_NEGATIVE, Scale
from latentmix.parameters.fixed import path_text

# With fewer expected events than this, there were none.
_NO_EVENTS = 0.05


@dataclass(frozen=True)
class Boundary:
    values: np.ndarray
    trials: np.ndarray
    """NaN for a parameter that is neither a probability nor a rate."""
    is_probability: bool

    @np.errstate(all="ignore")
    def bounds(self, level: float) -> np.ndarray:
        """Lower and upper ones, or NaN where the estimate is not on a boundary."""
        most = -np.log1p(-level) / self.trials
        most = -np.expm1(-most) if self.is_probability else most
        # A fitted value has a floor, so an exact zero is a constraint, as is a one among such zeros.
        is_free = self.values > 0
        if self.is_probability and self.values.ndim:
            is_free = is_free & ~((self.values == 1) & ((self.values > 0).sum(-1, keepdims=True) == 1))
        never = is_free & (self.values * self.trials < _NO_EVENTS)
        always = is_free & self.is_probability & ((1 - self.values) * self.trials < _NO_EVENTS)
        return np.stack([np.where(always, 1 - most, np.nan), np.where(never, most, np.nan)])


def boundaries(fit: Fit, data: Dataset) -> Any:
    """A tree like the parameters, or None for a model without components."""
    if not fit.model._components:
        return None
    scale = float(fit._weighting.scale)
    counts = np.asarray(fit.diagnostics.effective_counts, float) * scale
    observed = data.row_weights @ ~np.isnan(data.x) / max(data.total_weight, np.finfo(float).tiny)

    def of_entry(path: Any, entry: Entry) -> Boundary:
        values = np.asarray(entry.value, float)
        axes = entry.axis_names
        is_probability = entry.domain.scale is Scale.LOGIT
        trials = np.full(values.shape, np.nan)
        is_bounded = (is_probability or entry.domain is NON_NEGATIVE) and path_text(path) not in fit._fixed
        if is_bounded and path_text(path) == "initial" and fit.model.initial == "free":  # type: ignore[attr-defined]
            trials[:] = data.weights.sum() * scale
        elif is_bounded and len(axes) > 1 and axes[0] == "k" and not fit._fixed.under(path_text(path)):
            trials.T[:] = counts[entry.first_component :][: len(values)]
            if axes[1] == "columns":
                trials.swapaxes(1, -1)[:] *= observed[list(entry.columns or range(len(observed)))]
        return Boundary(values, trials, is_probability)

    return jax.tree.map_with_path(of_entry, described(fit.model, fit.params).entries)
