"""Standard errors and intervals, from the observed information."""

from statistics import NormalDist
from typing import Any

import jax
import numpy as np

from latentmix.analysis.arguments import check_concrete, check_fit
from latentmix.analysis.reports.information import REASONS, Status, Uncertainty, uncertainty
from latentmix.data.distributed.reader import RowArguments
from latentmix.data.frames.reading import check_aligned
from latentmix.data.input.groups import with_unit_weights
from latentmix.fitting.result.estimates import entries_of, labels_of
from latentmix.fitting.result.messages import Message, warn
from latentmix.fitting.result.record import Fit
from latentmix.numerics.precision import in_own_precision
from latentmix.parameters.domains import Scale

# A fit that is further under its optimum, in nats, has estimates that are off by half an error or more.
_SHORT_OF_OPTIMUM = 0.125
_MOST_NAMED = 4


@in_own_precision
def standard_errors(
    fit: Fit,
    x: Any,
    *,
    weights: Any = None,
    lengths: Any = None,
    groups: Any = None,
    labels: Any = None,
    covariates: Any = None,
) -> Any:
    """The standard error of every parameter, from the observed information (Efron and Hinkley, 1978).

    They allow for not knowing each row's component. With a prior, they are those of the posterior's normal
    approximation. For a variational fit they are by linear response (Giordano, Broderick and Jordan, 2015).

    Args:
        fit: a fit of `x`.
        x, weights, lengths, groups, labels, covariates: as they were passed to `fit`, in memory.

    Returns:
        NumPy arrays in the form of `fit.params`, or of `fit.mean_params()`. A parameter that is fixed has
            zero. One that is on a boundary or not identified has NaN.

    Warns:
        FitWarning: with the reason for any NaN, or if the fit stopped short of its optimum.

    Example:
        >>> import jax, latentmix as lm
        >>> x = [3, 4, 5, 4] * 25
        >>> fit = lm.fit(jax.random.key(0), lm.Mixture(lm.Poisson(), 1), x)
        >>> round(lm.standard_errors(fit, x).components.rates.item(), 3)
        0.2
    """
    found = uncertainty(fit, x, *checked_arguments(fit, x, weights, lengths, groups, labels, covariates))
    messages = short_of_optimum(found)
    for status, reason in REASONS.items():
        if len(flagged := np.flatnonzero(found.statuses == status)):
            names = list(labels_of(fit, found.unflattened(found.estimates)))
            listed = "; ".join(str(names[at]) for at in flagged[:_MOST_NAMED])
            rest = f"; and {len(flagged) - _MOST_NAMED:,} more" * (len(flagged) > _MOST_NAMED)
            advice = "gives each a one-sided bound" if status is Status.ON_BOUNDARY else "lists them all"
            messages.append(
                Message(f"{reason}, so the standard error is NaN: {listed}{rest}", f"lm.summary {advice}")
            )
    warn(messages, stacklevel=3)
    return found.unflattened(found.errors)


def checked_arguments(
    fit: Fit, x: Any, weights: Any, lengths: Any, groups: Any, labels: Any, covariates: Any
) -> tuple[Any, RowArguments]:
    check_fit(fit)
    check_concrete(x, weights, lengths, labels, covariates)
    lengths, weights = with_unit_weights(x, lengths, groups, weights)
    check_aligned(x, weights=weights, labels=labels, covariates=covariates)
    return lengths, RowArguments(weights, labels, covariates, None)


def short_of_optimum(found: Uncertainty) -> list[Message]:
    finding = f"the fit is {found.gain:.2g} under the nearest optimum, to which the errors belong"
    return [Message(finding, "Continue it with init=fit.params and a lower tol")] * (
        found.gain > _SHORT_OF_OPTIMUM
    )


def intervals(fit: Fit, found: Uncertainty, level: float) -> tuple[np.ndarray, np.ndarray]:
    """The flat lower and upper ends. On a boundary, one is the estimate and the other a one-sided bound."""
    scales = _scales(fit, found)
    lower, upper = score_intervals(found.estimates, found.errors, scales, level)
    if not (is_bound := found.statuses == Status.ON_BOUNDARY).any():
        return lower, upper
    # With this fall, the bound on a probability that had no event is the exact one: the rule of three.
    fall, values = -np.log1p(-level), found.estimates
    ends = found.at_fall(fall)[np.arange(len(values)), found.bounding_axes]
    of_probability = values - np.sign(found.biases) * np.expm1(-2 * fall * np.abs(found.biases))
    far = np.where(scales == Scale.LOGIT, np.clip(of_probability, 0, 1), ends)
    near = on_bounds(fit, found)
    return np.where(is_bound, np.minimum(near, far), lower), np.where(is_bound, np.maximum(near, far), upper)


def on_bounds(fit: Fit, found: Uncertainty) -> np.ndarray:
    """The estimates, with exactly zero or one for a probability that only a floor keeps from it."""
    values, nearest = found.estimates, np.rint(found.estimates)
    is_bound = (found.statuses == Status.ON_BOUNDARY) & (_scales(fit, found) == Scale.LOGIT)
    return np.where(is_bound & (np.abs(values - nearest) < 1e-3), nearest, values)


def _scales(fit: Fit, found: Uncertainty) -> np.ndarray:
    entries = jax.tree.leaves(entries_of(fit, found.unflattened(found.estimates)))
    return np.concatenate([entry.scales.ravel() for entry in entries])


@np.errstate(all="ignore")
def score_intervals(
    values: np.ndarray, errors: np.ndarray, scales: Any, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Wilson's (1927) for a probability, and its analogue for a positive value.

    They agree with Wald's on the logit or the logarithm, but stay short near a bound.
    """
    margins = NormalDist().inv_cdf((1 + level) / 2) * errors
    ratios = np.exp(2 * np.arcsinh(margins / (2 * values)))
    shrinkage = margins**2 / (values * (1 - values))
    centres, widths = values + shrinkage / 2, np.sqrt(margins**2 + shrinkage**2 / 4)
    ends = (
        np.select(
            [margins == 0, scales == Scale.LOG, scales == Scale.LOGIT, scales == Scale.RECIPROCAL],
            [
                values,
                values * ratios**sign,
                (centres + sign * widths) / (1 + shrinkage),
                values / np.maximum(1 - sign * margins / values, 0),
            ],
            values + sign * margins,
        )
        for sign in (-1, 1)
    )
    return next(ends), next(ends)
