"""Put diagnostics into words: what happened, where, and what to do."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from latentmix.data.frames.header import column_label, lookalikes
from latentmix.data.input.observations import Inspection
from latentmix.families.custom.wrapping import wrappers_in
from latentmix.methods.base import Method
from latentmix.methods.custom.adapter import CustomMethod
from latentmix.models.base.model import has_users_density

_MOST_LISTED = 8
# With fewer starts, even an optimum that half of all starts reach is often reached only once.
_ENOUGH_STARTS = 5
_LEARNING_RATE_REMEDY = "lower the optimizer's learning rate, or let it decay"
_COLLINEAR_REMEDY = (
    'In these rows, one column is a linear function of others. Drop such a column, or use lm.Gaussian("diag")'
)
_COLLAPSE_REMEDY = (
    "Look for outliers, repeated values, collinear columns or more columns than rows, "
    'and consider a prior, min_variance, or lm.Gaussian("diag") or "tied"'
)


class FitWarning(UserWarning):
    """A fit finished, but should be doubted. `Fit.diagnostics` holds the same findings as arrays."""


class Message(NamedTuple):
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"{self.finding}. {self.advice}."


def warn(messages: Iterable[Message], stacklevel: int) -> None:
    for message in messages:
        warnings.warn(str(message), FitWarning, stacklevel=stacklevel + 1)


_NON_FINITE = Message(
    "a step gave a non-finite objective, so the fit stopped at the parameters before it",
    "Rescale the data or the weights, remove extreme rows, or start closer to the data: "
    "a probability of zero in init, or labels that need a forbidden transition, can make the data impossible",
)


def unfinished(fit: Any, method: Method) -> Message:
    """For a fit that stopped without converging."""
    diagnostics, is_foreign = fit.diagnostics, has_users_density(fit.model)
    remedies = [_LEARNING_RATE_REMEDY] * method._has_learning_rate + _remedies_for_users_code(
        fit.model, method
    )
    advice = "; ".join(remedies)
    if not diagnostics.non_finite:
        finding = (
            f"the fit did not converge in {int(fit.n_iter)} steps, with an estimated gain of "
            f"{float(diagnostics.remaining_gain):.2g} per unit weight still to come"
        )
        stalled = advice and f"If the trace has stalled, {advice}"
        slow = "Slow convergence often means that the model is too large for the data"
        return Message(finding, f"Raise max_iter or tol, or continue with init=fit.params. {stalled or slow}")
    if is_foreign and not np.isfinite(fit.objective):
        owner = "family" if fit.model._components else "model"
        return Message(
            "the objective is not finite at the start, so no step was taken",
            f"Look for values outside the {owner}'s support, and check what its init and log_prob give",
        )
    if advice and np.isfinite(fit.objective):
        cause = "the optimizer diverged to" if method._uses_gradients else "a step gave"
        finding = f"{cause} non-finite values, so the fit stopped at the last finite parameters"
        return Message(finding, advice[0].upper() + advice[1:])
    return _NON_FINITE


def _remedies_for_users_code(model: Any, method: Method) -> list[str]:
    remedies = [
        f"check that {wrapper._name}'s log_prob and its gradient are finite for every row"
        for wrapper in wrappers_in(model)
        if method._uses_gradients
    ]
    if steps := users_steps(model, method):
        remedies.append(f"check that {steps} gives finite parameters inside their domains")
    if has_users_density(model):
        remedies.append("define log_prior to keep any scale parameter from collapsing to zero")
        remedies.append("use float64 if values are large beside their spread")
    return remedies


def users_steps(model: Any, method: Method) -> str:
    """The names of the user's own methods that produce new parameters, if any do."""
    names = [] if method._uses_gradients else [wrapper._m_step_name for wrapper in wrappers_in(model)]
    custom = [node for node in jax.tree.leaves(method, is_leaf=_is_custom) if _is_custom(node)]
    return " or ".join([*(f"{own._name}.step" for own in custom), *names])


def _is_custom(method: Any) -> bool:
    return isinstance(method, CustomMethod)


def fall(model: Any, method: Method) -> Message:
    return Message(
        f"{users_steps(model, method)} lowered the objective, which no M-step may do",
        "Check that it maximises the expected log-likelihood with any log prior, for the same density. "
        "If values are large beside their spread, the cause may be rounding: subtract an offset",
    )


def uncertainty(fit: Any) -> Iterator[Message]:
    """An optimum that one start alone has found may not be the last that is rare."""
    found = jax.device_get(fit.diagnostics)
    is_lower = found.restart_converged & ~found.restart_spurious & ~found.restart_reached
    starts = len(is_lower)
    if fit.converged and found.restart_reached.sum() == 1 and is_lower.any() and starts >= _ENOUGH_STARTS:
        yield Message(
            f"only one of {starts:,} starts reached the best optimum found, so a better one may exist",
            'Compare fits from other keys under restarts="auto", use many more restarts, or lower k'
            if fit.model._components
            else "Compare fits from other keys, or use a smaller model",
        )


def misspellings(fit: Any) -> Iterator[Message]:
    places = {"labels": fit._classes}
    for kind, header in ("column", fit._header), ("covariate", fit._covariate_header):
        if header is not None:
            places |= {
                f"{kind} {name!r}": own for name, own in zip(header.names, header.categories, strict=True)
            }
    for place, categories in places.items():
        if pair := lookalikes(categories):
            finding = f"{place} has both {pair[0]!r:.60} and {pair[1]!r:.60}, which count as two categories"
            yield Message(finding, "If they are one, spell them alike")


def doubts(fit: Any, data: Inspection) -> Iterator[Message]:
    diagnosis, rows = fit.model._diagnosis, fit.diagnostics.effective_counts * fit._weighting.scale
    of_components = diagnosis.doubts_of_components(fit.params, rows, fit._fixed, fit._n_columns)
    for flags, finding, advice in *diagnosis.doubts(data, fit.params, fit._fixed), *of_components:
        if flags.any():
            # The user must mend each of these columns, so a long list is not cut as short as others.
            columns = _listed(flags, lambda column: column_label(column, fit._header), 8 * _MOST_LISTED)
            yield Message(finding.format(columns), advice)


def separations(fit: Any) -> Iterator[Message]:
    for outcome, positions in fit.model._diagnosis.separations(fit.params, fit._statistics):
        if positions:
            named = ", ".join(column_label(at, fit._covariate_header) for at in positions)
            yield Message(
                f"separation: covariates {named} can predict {outcome} almost perfectly",
                "The likelihood keeps rising as those coefficients grow, so their sizes mean nothing. "
                "The fitted probabilities still hold. Merge rare levels, drop the covariate, or lower k",
            )


def degeneracies(fit: Any) -> Iterator[Message]:
    found, is_variational = jax.device_get(fit.diagnostics), fit.model._objective.is_posterior
    words, has_components = fit.model._diagnosis.words, fit.model._components

    def columns(flags: np.ndarray) -> str:
        return _listed(flags, lambda column: column_label(column, fit._header))

    def components(flags: np.ndarray) -> str:
        return _listed(
            flags,
            lambda j: f"{fit.model._diagnosis.noun} {j} (effective count {found.effective_counts[j]:.3g})",
        )

    if found.non_finite:
        yield _NON_FINITE
        return
    if found.imprecise_columns.any():
        dtype = found.effective_counts.dtype
        yield Message(
            f"{dtype} cannot hold the detail of {columns(found.imprecise_columns)}, "
            "whose values or covariates are large beside the spread of a component, or nearly collinear",
            "Subtract an offset before fitting" + (", or pass float64 data" if dtype == np.float32 else ""),
        )
    for field, (finding, advice) in words.items():
        if (flags := np.asarray(np.atleast_2d(getattr(found, field)).any(0))).any():
            yield Message(finding.format(columns(flags)), advice)
    if found.constant_columns.any() and "constant_columns" not in words:
        yield Message(
            f"constant in every row: {columns(found.constant_columns)}",
            "The variance there is the prior's alone, which makes the ELBO arbitrary. Drop such columns"
            if is_variational
            else "The variance there is a floor, which makes the log-likelihood arbitrary. Drop such columns",
        )
    if found.overparameterized and "overparameterized" not in words:
        yield Message(
            "the model has more parameters than its columns' joint outcomes can determine",
            "Many different parameters fit equally well. "
            + ("Lower k, or add columns" if has_components else "Add columns"),
        )
    if not has_components:
        return
    if found.empty.any():
        yield Message(
            f"empty, with no rows: {components(found.empty)}",
            "It stays unused. The data may have fewer distinct rows than k, or the start was far from it. "
            "Lower k, or start elsewhere",
        )
    if found.duplicate.any():
        yield Message(
            f"identical to another component: {components(found.duplicate)}",
            "Lower k, or start from components that differ",
        )
    if found.spurious.any():
        yield Message(
            f"spurious, on a few rows or collapsed inside another component: {components(found.spurious)}",
            "No start that ran to the end avoided this. "
            "Lower k, constrain the covariance, add a prior, or use more restarts",
        )
    if is_variational and found.collapsed.any():
        yield Message(
            f"far narrower than the prior: {components(found.collapsed)}; "
            f"along {columns(found.collapsed_columns[found.collapsed].any(0))}",
            "The prior then sets the variance, and can merge components. Look for repeated values, "
            "or give lm.NormalInverseWishart a scale near that of one component",
        )
    elif (collapsed := found.collapsed & ~found.spurious).any():
        yield Message(
            f"collapsed, with a rank-deficient covariance: {components(collapsed)}; "
            f"along {columns(found.collapsed_columns[collapsed].any(0))}",
            "A floor holds up the variance and inflates the log-likelihood, though not bic or aic. "
            + (_COLLINEAR_REMEDY if found.collinear[collapsed].all() else _COLLAPSE_REMEDY),
        )
    if (small := found.small & ~found.spurious & ~found.collapsed).any():
        yield Message(
            f"too few rows to be reliable: {components(small)}",
            "Check whether these rows are outliers, or lower k"
            + (", or set drop_below" if fit.model._diagnosis.can_drop else ""),
        )


def _listed(flags: np.ndarray, describe: Callable[[int], str], most: int = _MOST_LISTED) -> str:
    indices = np.flatnonzero(flags)
    rest = f" and {len(indices) - most} more" if len(indices) > most else ""
    return ", ".join(describe(int(index)) for index in indices[:most]) + rest
