"""A fit's components in one form, whatever their family, in NumPy and float64."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy import stats

from latentmix.families.combinators.product import Product
from latentmix.families.continuous.student_t import StudentT
from latentmix.families.directional.von_mises_fisher import VonMisesFisher
from latentmix.families.discrete.bernoulli import Bernoulli
from latentmix.families.discrete.categorical import Categorical
from latentmix.families.discrete.multinomial import Multinomial
from latentmix.families.discrete.poisson import Poisson
from latentmix.families.gaussian.family import Gaussian
from latentmix.families.gaussian.low_rank import LowRankCovariances
from latentmix.fitting.result.record import Fit
from latentmix.models.base.emitting import Emitting
from latentmix.models.factors.model import FactorModel
from latentmix.models.kmeans.model import Centroids
from latentmix.models.mixture.base import Mixing, MixtureParams
from latentmix.models.mixture.model import Mixture
from latentmix.models.topics.model import LDA
from latentmix.models.variational.base import Variational
from latentmix.plot.style import Look, look


class Part(NamedTuple):
    """The components in the columns of one family. Those of a variational fit are its predictive ones."""

    kind: str
    """One of real, count, binary, category, share, point (a centre and no more) and unknown."""
    centres: Float[np.ndarray, "k d"] | None = None
    marginal: Callable[[int], Any] | None = None
    """From one of its columns to the k distributions there, in the manner of SciPy's."""
    scales: Any = None
    """(k, d, d), (k, d) if they are diagonal, or `LowRankCovariances`."""
    df: Any = np.inf
    probs: Float[np.ndarray, "k d categories"] | None = None
    at: tuple[int, ...] = ()
    """Its columns among the fit's."""


class Components:
    """A fit's components or topics; a factor model counts as one. For other models, `parts` is empty."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.parts = fit, _parts(fit)
        self.noun = "topic" if isinstance(fit.model, LDA) else fit.model._noun
        self._places = {column: (part, i) for part in self.parts for i, column in enumerate(part.at)}

    def place(self, column: int) -> tuple[Part, int]:
        """A column's part, and its position in that."""
        return self._places[column]

    def columns(self, takes: Callable[[Part], bool]) -> list[int]:
        return sorted(column for part in self.parts if takes(part) for column in part.at)

    @cached_property
    def shares(self) -> Float[np.ndarray, "k"]:
        """The mixing weights, or the share of the fitted rows that each component holds."""
        fit, shares = self.fit, self.fit.diagnostics.effective_counts
        if isinstance(fit.model, LDA):
            shares = fit.params.sizes
        elif isinstance(fit.model, Mixing) and getattr(fit.model, "weights_on", None) is None:
            shares = (fit.mean_params() if isinstance(fit.model, Variational) else fit.params).weights
        return _proportions(np.asarray(shares, float))

    @cached_property
    def live(self) -> list[int]:
        """The components that hold rows, which are the ones drawn."""
        found = jax.device_get(self.fit.diagnostics)
        return np.flatnonzero(~np.broadcast_to(found.inactive | found.empty, self.shares.shape)).tolist()

    @cached_property
    def looks(self) -> list[Look]:
        """The live components come first in the palette, so that unused ones waste none of it."""
        is_unused = ~np.isin(np.arange(len(self.shares)), self.live)
        return [look(rank) for rank in np.argsort(np.argsort(is_unused, kind="stable")).tolist()]

    def label(self, component: int) -> str:
        share = self.shares[component]
        return f"{component} ({share:.0%})" if share >= 0.01 else f"{component} (<1%)"

    def centres(self, columns: list[int]) -> Float[np.ndarray, "k m"]:
        """NaN where the family has none."""
        unknown = np.full(len(self.shares), np.nan)
        places = map(self.place, columns)
        return np.stack([unknown if part.centres is None else part.centres[:, i] for part, i in places], 1)

    def scale(self, first: int, second: int) -> Float[np.ndarray, "k"]:
        """One entry of the scale matrices, which for thousands of columns are never formed whole."""
        (part, i), (other, j) = self.place(first), self.place(second)
        if part is not other:
            return np.zeros(len(self.shares))
        if isinstance(part.scales, LowRankCovariances):
            loadings, noise = part.scales
            return np.asarray((loadings[:, i] * loadings[:, j]).sum(1) + noise[:, i] * (i == j))
        return part.scales[:, i, j] if part.scales.ndim == 3 else part.scales[:, i] * (i == j)

    def marginal(self, column: int) -> Any:
        """The k distributions of a column. They take values with a last axis of length one."""
        part, i = self.place(column)
        assert part.marginal is not None
        return part.marginal(i)


def _parts(fit: Fit) -> list[Part]:
    model, params, everywhere = fit.model, _on_host(fit.params), tuple(range(fit._n_columns))
    if isinstance(model, Centroids):
        return [Part("point", params.centers, at=everywhere)]
    if isinstance(model, LDA):
        return [Part("share", params.topics, at=tuple(range(params.topics.shape[1])))]
    if isinstance(model, FactorModel):
        noise: Any = np.broadcast_to(params.noise, (1, len(params.mean)))
        scales = LowRankCovariances(params.loadings[None], noise)
        return [_elliptical(params.mean[None], scales, np.inf)._replace(at=everywhere)]
    if not isinstance(model, Emitting):
        return []
    plain: Any = model.model if isinstance(model, Variational) else model
    describe = _predictive if isinstance(model, Variational) else partial(_point_estimate, k=plain.k)
    return [
        describe(family, own, len(at))._replace(at=at)
        for family, own, at in _flattened(plain.family, model._of_family(fit.params), everywhere)
    ]


def _flattened(family: Any, params: Any, at: tuple[int, ...]) -> list[tuple[Any, Any, tuple[int, ...]]]:
    if not isinstance(family, Product):
        return [(family, params, at)]
    return [
        leaf
        for (inner, places), own in zip(family._placed(len(at)), params, strict=True)
        for leaf in _flattened(inner, own, tuple(at[place] for place in places))
    ]


def _point_estimate(family: Any, published: Any, n_columns: int, k: int) -> Part:
    params = _on_host(published)
    if isinstance(family, Gaussian):
        return _elliptical(params.means, _spelled_out(family, params.covariances, k, n_columns), np.inf)
    if isinstance(family, StudentT):
        scales = _spelled_out(family._core, params.scales, k, n_columns)
        return _elliptical(params.locations, scales, params.df)
    if isinstance(family, Poisson):
        return Part("count", params.rates, lambda i: stats.poisson(params.rates[:, i]), params.rates)
    if isinstance(family, Bernoulli | Categorical | Multinomial):
        return _tabular(family, params.probs)
    if isinstance(family, VonMisesFisher):
        return Part("point", params.directions)
    is_scored = n_columns == 1 and not family._uses_covariates
    return Part("unknown", marginal=(lambda _: _Scored(family, published, k)) if is_scored else None)


def _predictive(family: Any, published: Any, n_columns: int) -> Part:
    posterior = _on_host(published)
    if isinstance(family, Gaussian):
        scales = _spelled_out(family, posterior.scale, len(posterior.mean), n_columns)
        lost = n_columns - 1 if scales.ndim == 3 else 0
        df = np.broadcast_to(posterior.dof - lost, posterior.shrinkage.shape)
        return _elliptical(posterior.mean, (scales.T * (1 + 1 / posterior.shrinkage) / df).T, df)
    if isinstance(family, Poisson):
        shape, rate = posterior.shape, posterior.rate
        means, odds = shape / rate, rate / (rate + 1)
        return Part("count", means, lambda i: stats.nbinom(shape[:, i], odds[:, i]), means / odds)
    if isinstance(family, Bernoulli):
        return _tabular(family, posterior.a / (posterior.a + posterior.b))
    return _tabular(family, _proportions(posterior.concentration))


def _elliptical(centres: np.ndarray, scales: Any, df: Any) -> Part:
    def marginal(i: int) -> Any:
        spread = np.sqrt(variances(scales)[:, i])
        return stats.norm(centres[:, i], spread) if np.isinf(df).all() else stats.t(df, centres[:, i], spread)

    return Part("real", centres, marginal, scales, df)


def variances(scales: Any) -> Float[np.ndarray, "k d"]:
    """The diagonals of a part's `scales`."""
    if isinstance(scales, LowRankCovariances):
        return np.asarray((scales.loadings**2).sum(2) + scales.noise)
    return np.einsum("kdd->kd", scales) if scales.ndim == 3 else scales


def _spelled_out(family: Any, scales: Any, k: int, d: int) -> Any:
    """Tied and spherical ones, in the shapes of full and diagonal ones."""
    if isinstance(scales, LowRankCovariances):
        return scales
    if scales.ndim == 1:
        return np.broadcast_to(scales[:, None], (k, d))
    return np.broadcast_to(scales, (k, d, d)) if family._structure.shared else scales


def _tabular(family: Any, probs: np.ndarray) -> Part:
    if isinstance(family, Multinomial):
        return Part("share", probs)
    if isinstance(family, Bernoulli):
        return Part("binary", probs, lambda i: stats.bernoulli(probs[:, i]))
    return Part("category", marginal=lambda i: _Tabled(probs[:, i]), probs=probs)


class _Tabled(NamedTuple):
    probs: Float[np.ndarray, "k categories"]

    def pmf(self, codes: np.ndarray) -> Float[np.ndarray, "n k"]:
        return self.probs.T[codes[:, 0].astype(int)]


class _Scored(NamedTuple):
    """A family of one column, of which only the density is known."""

    family: Any
    params: Any
    k: int

    def pdf(self, values: np.ndarray) -> Float[np.ndarray, "n k"]:
        dtype = jax.tree.leaves(self.params)[0].dtype
        model = Mixture(self.family, self.k)
        params = MixtureParams(np.full(self.k, 1 / self.k, dtype), self.params)
        log_prob, posterior = _on_host((model.log_prob(params, values), model.posterior(params, values)))
        # Outside its support, a family may give NaN.
        return np.nan_to_num(self.k * np.exp(log_prob)[:, None] * posterior)


def _proportions(values: np.ndarray) -> np.ndarray:
    return values / values.sum(-1, keepdims=True)


def _on_host(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), tree)
