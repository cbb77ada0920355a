"""Standard errors and intervals, by the bootstrap."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from latentmix.analysis import refitting
from latentmix.analysis.alignment import best_order
from latentmix.analysis.arguments import checked_level, concrete_key
from latentmix.analysis.dataset import FEWEST_SEQUENCES, Dataset
from latentmix.analysis.reports.boundaries import boundaries
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.groups import with_unit_weights
from latentmix.fitting.result.messages import Message, warn
from latentmix.fitting.result.record import Fit
from latentmix.methods.base import Method
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import is_exchangeable, require_point_estimate
from latentmix.numerics.batching import take
from latentmix.numerics.precision import in_own_precision

# Up to this share of unsound refits leaves a 95% interval as it is.
_TOLERATED_SHARE = 0.025
_ROUNDING = 1e-4


@dataclass(frozen=True, repr=False, eq=False)
class Bootstrap:
    """The result of `bootstrap`, in NumPy arrays.

    Attributes:
        params: the parameters of every refit, with a leading axis, in the order of the fit's components.
        sound: (n,) whether each converged with no spurious, collapsed or empty component. The others
            count too, unless they are NaN: leaving them out would hide what they say of the uncertainty.
        parametric: whether the data was simulated from the fit, or else resampled.
    """

    params: Any
    sound: np.ndarray
    parametric: bool
    _boundaries: Any

    @property
    def standard_errors(self) -> Any:
        """In the form of the fit's parameters."""
        return jax.tree.map(lambda leaf: np.nanstd(leaf, 0, float, ddof=1), self.params)

    def intervals(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper ends of each parameter's percentile interval.

        An event that a component never had is in no resample either. Such a probability or rate gets the
        exact one-sided bound for no events in the component's rows.
        """
        level = checked_level(level)
        # These positions keep the coverage right with few refits.
        lower, upper = (
            jax.tree.map(partial(np.nanquantile, q=share, axis=0, method="weibull"), self.params)
            for share in ((1 - level) / 2, (1 + level) / 2)
        )
        if self._boundaries is None:
            return lower, upper
        ends = jax.tree.map(lambda own: own.bounds(level), self._boundaries)
        return (
            jax.tree.map(lambda end, own: np.fmin(end, own[0]).astype(end.dtype), lower, ends),
            jax.tree.map(lambda end, own: np.fmax(end, own[1]).astype(end.dtype), upper, ends),
        )

    def __repr__(self) -> str:
        kind = "simulated" if self.parametric else "resampled"
        return f"Bootstrap of {len(self.sound):,} refits to {kind} data, {self.sound.sum():,} of them sound"


@in_own_precision
def bootstrap(
    key: Array,
    fit: Fit,
    x: Any,
    *,
    n: int = 200,
    parametric: bool | None = None,
    weights: Any = None,
    lengths: Any = None,
    groups: Any = None,
    labels: Any = None,
    covariates: Any = None,
    method: Method | None = None,
) -> Bootstrap:
    """Refit to variants of the data, in batches, for standard errors and intervals.

    Each refit starts from `fit`, keeps its priors and fixed values, and is aligned with it. So the spread
    is that of this optimum, and leaves out the chance that another is better.

    Args:
        key: a JAX PRNG key.
        fit: a fit of `x`.
        x, weights, lengths, groups, labels, covariates: as they were passed to `fit`.
        n: the number of refits.
        parametric: whether to simulate from the fit. Otherwise rows, or whole sequences, are resampled.
            None simulates only where there are under 20 sequences.
        method: as for `fit`.

    Returns:
        A record of `standard_errors`, in the form of `fit.params`; `intervals(level=0.95)`, which gives the
            lower and upper ends; the refits' `params`; which are `sound`; and `parametric`, as chosen.

    Warns:
        FitWarning: if many refits are unsound, or too few sequences are resampled.

    Example:
        >>> import jax, latentmix as lm
        >>> key, x = jax.random.key(0), [3, 4, 5, 4] * 25
        >>> errors = lm.bootstrap(key, lm.fit(key, lm.Mixture(lm.Poisson(), 1), x), x, parametric=True)
        >>> round(errors.standard_errors.components.rates.item(), 1)
        0.2
    """
    lengths, weights = with_unit_weights(x, lengths, groups, weights)
    data, key = Dataset.for_fit(fit, x, weights, lengths, covariates, labels), concrete_key(key)
    require_point_estimate(fit.model, "bootstrap")
    fit._check_grouped_alike(lengths)
    n, model = checked_count(n, "n", 2, refitting.MOST_REPLICATES), fit.model
    if parametric not in (None, True, False):
        raise TypeError(f"parametric must be True, False or None, not {parametric!r:.60}.")
    parametric = data.has_few_sequences if parametric is None else bool(parametric)
    messages = list(_doubts(fit, data, parametric))

    if parametric:
        supported(model._density, "a parametric bootstrap")
        data = data.unweighted("a parametric bootstrap")
    can_switch = is_exchangeable(model) and model._n_components > 1 and not fit._fixed and labels is None
    probe = refitting.Probe.of(fit, data, hard=False) if can_switch else None
    padded = refitting.with_spare_rows(model, data, 1)
    size = refitting.batch_size(model, padded, 1, n)
    if parametric:
        variants = refitting.simulated(key, fit, padded, n, size)
    else:
        variants = refitting.resampled(key, data, padded, n, size)
    refits = refitting.RefitInputs.of(model, padded, method, 1, fit, probe).run(key, variants, n, "bootstrap")

    params = _aligned(fit, refits) if can_switch else refits.params
    if (unsound := int((~refits.is_sound).sum())) > _TOLERATED_SHARE * n:
        messages.append(
            Message(
                f"{unsound:,} of {n:,} refits degenerated or did not converge, so the intervals are doubtful",
                "Some component has too few rows. Lower k, or add a prior",
            )
        )
    warn(messages, stacklevel=2)
    return Bootstrap(params, refits.is_sound, parametric, boundaries(fit, data))


def _doubts(fit: Fit, data: Dataset, parametric: bool) -> Iterator[Message]:
    if data.has_few_sequences and not parametric:
        yield Message(
            f"resampling fewer than {FEWEST_SEQUENCES} sequences makes intervals too narrow",
            "Use parametric=True",
        )
    if data.labels is None and fit.model._density:
        # Without its statistics, a fit does not smooth the first state of a sequence.
        total = data.log_likelihood(fit._replace(_statistics=None))
        if not abs(total - float(fit.log_likelihood)) < _ROUNDING * (abs(total) + data.total_weight):
            yield Message(
                f"x has the log-likelihood {total:,.7g}, but the fit's data had {fit.log_likelihood:,.7g}",
                "Pass the x, weights and labels that were fitted",
            )


def _aligned(fit: Fit, refits: refitting.Refit) -> Any:
    params = jax.tree.map(np.array, refits.params)
    for index, overlaps in enumerate(refits.overlaps):
        order = best_order(overlaps)
        if (order != np.arange(len(order))).any():
            _, moved = supported(fit.model._components).subset(
                take(params, index), order, refits.counts[index, order]
            )
            for leaf, values in zip(jax.tree.leaves(params), jax.tree.leaves(moved), strict=True):
                leaf[index] = values
    return params
