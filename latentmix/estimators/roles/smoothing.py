"""Priors and floors for each class's density, from the whole training table.

With them, something that one class never showed counts against it without ruling it out.
"""

from typing import Any, NamedTuple

import numpy as np

from latentmix.families.combinators.product import Product
from latentmix.families.combinators.union import Union
from latentmix.families.combinators.zero_inflated import ZeroInflated
from latentmix.families.continuous.log_normal import LogNormal
from latentmix.families.continuous.student_t import StudentT
from latentmix.families.continuous.uniform import Uniform
from latentmix.families.discrete.bernoulli import Bernoulli
from latentmix.families.discrete.binomial import Binomial
from latentmix.families.discrete.categorical import Categorical
from latentmix.families.discrete.multinomial import Multinomial
from latentmix.families.discrete.poisson import Poisson
from latentmix.families.gaussian.family import Gaussian
from latentmix.families.gaussian.low_rank import LowRank
from latentmix.families.gaussian.prior import NormalInverseWishart
from latentmix.families.priors import Beta, Dirichlet, Gamma
from latentmix.models.mixture.nested import Nested

# Correlations shrink by at least this share, so that collinear columns still have a covariance.
_LEAST_SHRINKAGE = 1e-4
# As elsewhere, the floor of a column's variance is its smallest step squared over this.
_UNIFORM_VARIANCE = 12


class Classes(NamedTuple):
    """The training rows, in some columns. Every class has an observed cell in each."""

    x: np.ndarray
    weights: np.ndarray
    members: list[np.ndarray]
    """The positions of each class's rows."""

    def of_columns(self, at: Any) -> "Classes":
        return self._replace(x=self.x[:, list(at)])


class Smoothing(NamedTuple):
    strength: float
    """The pseudo-count of every outcome."""
    is_variational: bool
    is_shared: bool
    """Whether one family, with a component for each class, stands for all of them."""
    sizes: list[int]
    """The number of components in each class's density."""

    def families(self, family: Any, classes: Classes) -> list[Any]:
        """The family for each class, or one for all if it is shared. Whatever the user has set is kept."""
        count = 1 if self.is_shared else len(classes.members)
        if isinstance(family, Product):
            parts = [
                self.families(own, classes.of_columns(at)) for own, at in family._placed(classes.x.shape[1])
            ]
            return [family._of(list(own)) for own in zip(*parts, strict=True)]
        if isinstance(family, Union):
            parts = [self.families(part.family, classes) for part in family.parts]
            return [family._of(lambda _, new: new, own) for own in zip(*parts, strict=True)]
        if isinstance(family, Nested):
            return list(map(family._with_family, self.families(family._family, classes)))
        if isinstance(family, ZeroInflated) and not family._is_hurdle:
            return [family._replace(family=self._discrete(family.family, classes))] * count
        if isinstance(family, Uniform) and family.volume is None:
            # Noise has its density everywhere, so the class with the smallest box would claim all outliers.
            ranges = np.nanmax(classes.x, 0) - np.nanmin(classes.x, 0)
            return [family._replace(volume=np.prod(ranges, where=ranges > 0))] * count
        if isinstance(family, LogNormal):
            of_logs = self.families(family._inner, classes._replace(x=np.log(classes.x)))
            return [family._replace(prior=own.prior, min_variance=own.min_variance) for own in of_logs]
        if isinstance(family, Gaussian | StudentT):
            spread = Spread.of(classes, _has_correlations(family), self.is_shared)
            return [self._continuous(family, spread, own) for own in range(count)]
        return [self._discrete(family, classes)] * count

    def _discrete(self, family: Any, classes: Classes) -> Any:
        concentration = 1 + self.strength
        if isinstance(family, Poisson) and (family.prior or self.strength):
            prior = family.prior or Gamma(concentration)
            if prior.rate is None:
                # The mode is the whole column's mean, in which a column of zeros counts as half an event.
                events, rows = _totals(classes.x, classes.weights)
                shape = np.asarray(prior.shape, float)
                prior = Gamma(
                    shape, np.where(shape > 1, shape - 1, shape) * rows / np.where(events > 0, events, 0.5)
                )
            return family._replace(prior=prior)
        if (
            isinstance(family, Bernoulli | Binomial | Categorical | Multinomial)
            and self.strength
            and not family.prior
        ):
            is_binary = isinstance(family, Bernoulli | Binomial)
            return family._replace(
                prior=Beta(concentration, concentration) if is_binary else Dirichlet(concentration)
            )
        return family

    def _continuous(self, family: Any, spread: "Spread", own: int) -> Any:
        is_low_rank = isinstance(family.covariance, LowRank)
        takes_prior = isinstance(family, Gaussian) and not is_low_rank
        floors, lifts = spread.rounding, np.zeros_like(spread.rounding)
        if self.strength:
            # In a column that is constant in this class, a value two typical deviations away then costs what
            # an unseen category does.
            share = np.minimum(2 / np.log(spread.counts[own] / self.strength + 2), 1)
            lifts = np.where(spread.is_constant[own], share * spread.variances, 0)
        if takes_prior and (self.strength or family.prior):
            family = family._replace(prior=self._prior(family, spread, own, lifts))
        elif self.strength:
            least = spread.unexplained * self.strength / (spread.counts[own] + self.strength)
            floors = np.maximum(floors, np.maximum(least, lifts))
        takes_floor = is_low_rank or not (self.is_variational or _code(family).is_mixed)
        return family._replace(min_variance=floors) if takes_floor and family.min_variance is None else family

    def _prior(self, family: Gaussian, spread: "Spread", own: int, lifts: np.ndarray) -> NormalInverseWishart:
        """Its mode is the typical covariance within a class, and it is nearly as weak as is proper."""
        given, is_dense, d = family.prior or NormalInverseWishart(), _has_correlations(family), len(lifts)
        width, k = d if is_dense else 1, self.sizes[own]
        dof = width - 1 + (self.strength or 1) if given.dof is None else float(given.dof)
        # Several components share a class's spread, as in Fraley and Raftery (2007).
        rows = dof + width + 2 if k == 1 else k ** (-2 / d)
        added = spread.counts[own] / k * lifts
        scale = rows * spread.covariance + (np.diag(added) if is_dense else added)
        return NormalInverseWishart()._replace(
            mean=(spread.means if self.is_shared else spread.means[own])
            if given.mean is None
            else given.mean,
            shrinkage=given.shrinkage,
            dof=np.float64(dof),
            scale=scale if given.scale is None else given.scale,
        )


class Spread(NamedTuple):
    """How continuous columns vary within the classes."""

    means: np.ndarray
    counts: np.ndarray
    is_constant: np.ndarray
    """These three are (classes, columns). Where classes share a family, the last two have one row for all."""
    variances: np.ndarray
    """Of a typical class."""
    covariance: np.ndarray
    """Those with the pooled correlations, if the family has any."""
    rounding: np.ndarray

    @classmethod
    def of(cls, classes: Classes, has_correlations: bool, is_shared: bool) -> "Spread":
        x, weights, members = classes
        sums, counts = np.stack([_totals(x[own], weights[own]) for own in members], 1)
        is_constant = np.stack([np.nanmax(x[own], 0) == np.nanmin(x[own], 0) for own in members])
        means, residuals = sums / counts, np.zeros(x.shape)
        for own, mean, is_level in zip(members, means, is_constant, strict=True):
            residuals[own] = np.where(is_level | np.isnan(x[own]), 0, x[own] - mean)
        within = np.stack([weights[own] @ residuals[own] ** 2 for own in members]) / counts
        whole = np.divide(*_totals((x - sums.sum(0) / counts.sum(0)) ** 2, weights))
        whole = np.where(np.nanmax(x, 0) > np.nanmin(x, 0), whole, 1)
        # The mean is geometric, so that one very wide class does not blur the narrow ones.
        votes = np.where(within > 0, counts, 0)
        logs = (votes * np.log(np.where(within > 0, within, 1))).sum(0)
        variances = np.where(votes.any(0), np.exp(logs / np.where(votes.any(0), votes.sum(0), 1)), whole)
        covariance = variances
        if has_correlations:
            correlations = _correlations(residuals, weights, max(weights.sum() - len(members), 1))
            covariance = correlations * np.sqrt(np.outer(variances, variances))
        if is_shared:
            counts, is_constant = counts.sum(0, keepdims=True), is_constant.min(0, keepdims=True)
        return cls(
            means,
            counts,
            is_constant,
            variances,
            covariance,
            np.minimum(_steps(x) ** 2 / _UNIFORM_VARIANCE, whole),
        )

    @property
    def unexplained(self) -> np.ndarray:
        """Each column's variance given the others, so that a floor under it hides no correlation."""
        if self.covariance.ndim == 1:
            return self.variances
        deviations = np.sqrt(self.variances)
        return self.variances / np.diag(np.linalg.inv(self.covariance / np.outer(deviations, deviations)))


def is_smoothed(family: Any) -> bool:
    """Whether `Smoothing` keeps all of the family from collapsing."""
    if isinstance(family, Product | Union):
        return all(is_smoothed(part.family) for part in family.parts)
    if isinstance(family, Nested):
        return is_smoothed(family._family)
    continuous = Gaussian | StudentT | LogNormal | Uniform
    return isinstance(family, continuous | Bernoulli | Binomial | Categorical | Multinomial | Poisson)


def continuous_columns(family: Any, n_columns: int) -> np.ndarray:
    flags = np.full(n_columns, isinstance(family, Gaussian | StudentT | LogNormal))
    for own, at in family._placed(n_columns) if isinstance(family, Product) else ():
        flags[list(at)] = continuous_columns(own, len(at))
    return flags


def shares_parameters(family: Any) -> bool:
    """Whether the family's components have something in common, such as a tied covariance."""
    if isinstance(family, Product):
        return any(shares_parameters(part.family) for part in family.parts)
    if isinstance(family, Gaussian | StudentT | LogNormal):
        return not isinstance(family.covariance, LowRank) and "E" in _code(family)
    return getattr(family, "_is_tied", False)


def _code(family: Any) -> Any:
    return Gaussian(family.covariance)._rooted.code


def _has_correlations(family: Any) -> bool:
    """A low rank is for columns too many for a whole matrix."""
    return not isinstance(family.covariance, LowRank) and _code(family).orientation != "I"


def _totals(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each column's weighted sum, and the weight of its observed cells."""
    return np.stack([weights @ np.nan_to_num(x), weights @ ~np.isnan(x)])


def _steps(x: np.ndarray) -> np.ndarray:
    """The smallest gap between each column's values, or one if it is constant."""
    gaps = np.diff(np.sort(x, 0), axis=0)
    smallest = np.where(gaps > 0, gaps, np.inf).min(0, initial=np.inf)
    return np.where(np.isfinite(smallest), smallest, 1)


def _correlations(residuals: np.ndarray, weights: np.ndarray, dof: float) -> np.ndarray:
    """Shrunk toward none by their share of sampling error (Schäfer and Strimmer, 2005)."""
    roots = residuals * np.sqrt(weights)[:, None]
    norms = np.linalg.norm(roots, axis=0)
    roots /= np.where(norms > 0, norms, 1)
    correlations = roots.T @ roots
    squares = correlations[np.outer(norms > 0, norms > 0) & ~np.eye(len(norms), dtype=bool)] ** 2
    share = ((1 - squares) ** 2).sum() / dof / squares.sum() if squares.any() else 1
    correlations *= 1 - np.clip(share, _LEAST_SHRINKAGE, 1)
    np.fill_diagonal(correlations, 1)
    return correlations
