"""The Gaussian mixture, by variational Bayes."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array

from latentmix.data.columns import summarise
from latentmix.data.input.arrays import checked_choice
from latentmix.data.input.cells import gaps_of
from latentmix.data.layout.rows import Rows
from latentmix.estimators import inputs
from latentmix.estimators.inputs import Training
from latentmix.estimators.mixture import BaseMixture
from latentmix.estimators.starts import Groups
from latentmix.families.gaussian.default_scale import FLAT_SHARE, Flat, Scale, default_scale
from latentmix.families.gaussian.family import Gaussian
from latentmix.families.gaussian.prior import NormalInverseWishart
from latentmix.families.gaussian.spectra import Code
from latentmix.families.priors import Beta, Dirichlet, StickBreaking
from latentmix.fitting.result.record import Fit
from latentmix.models.mixture.base import MixtureParams
from latentmix.models.mixture.model import Mixture
from latentmix.models.variational import Variational
from latentmix.numerics.batching import to_host
from latentmix.numerics.compiling import compiled

_WEIGHT_PRIORS = {"dirichlet_process": StickBreaking, "dirichlet_distribution": Dirichlet}
# A correlation matrix counts as singular if its least eigenvalue is under this many times epsilon times the
# number of columns.
_SINGULAR = 16
# Without correlations, each degree of freedom shrinks a variance as one more row at the mean would.
_MOST_AXIS_DOF = 4


class BayesianGaussianMixture(BaseMixture):
    """`sklearn.mixture.BayesianGaussianMixture`, with the search, `sample_weight` and missing cells.

    The priors have scikit-learn's meanings. It has the arguments and attributes of `GaussianMixture`
    but for the three parameters to start from, and these besides. `tol` and `lower_bound_` are about the
    total ELBO, and `score_samples` is a lower bound on `fit_.log_prob`, the posterior predictive.

    Args:
        weight_concentration_prior_type: "dirichlet_process" or "dirichlet_distribution".
        weight_concentration_prior: lower values favour fewer components. By default 1 / n_components.
        mean_precision_prior: how many rows the prior mean is worth. By default 1.
        mean_prior: (columns,). By default the data's mean.
        degrees_of_freedom_prior: above columns - 1 if "full" or "tied". By default the number of columns,
            but at most 4 if "diag" or "spherical" and `covariance_prior` is left out.
        covariance_prior: a matrix if "full" or "tied", (columns,) if "diag", a number if "spherical".
            By default the data's covariance, with a small variance in any direction where that has none.

    Attributes:
        weight_concentration_: (n_components,), or for a Dirichlet process two such arrays, of the sticks.
        mean_precision_: (n_components,).
        degrees_of_freedom_: (n_components,), or a number if "tied".
        weight_concentration_prior_: as it was used, like the next four.
        mean_precision_prior_: a number.
        mean_prior_: (columns,).
        degrees_of_freedom_prior_: a number.
        covariance_prior_: in the shape of the argument.
    """

    _by_component: ClassVar = *BaseMixture._by_component, "weight_concentration_", "mean_precision_"
    _by_covariance: ClassVar = *BaseMixture._by_covariance, "degrees_of_freedom_"
    _sticks: np.ndarray | None = None
    """After `align`, which stick of a Dirichlet process each component has. A stick is a share of what those
    before it left, so rows are still scored in the old order."""

    def __init__(
        self,
        *,
        n_components: int = 1,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float | None = None,
        max_iter: int = 1000,
        n_init: int | str = "auto",
        init_params: str = "auto",
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: Any = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components, self.covariance_type, self.init_params = n_components, covariance_type, init_params
        self.tol, self.reg_covar, self.max_iter, self.n_init = tol, reg_covar, max_iter, n_init
        self.weight_concentration_prior_type = weight_concentration_prior_type
        self.weight_concentration_prior = weight_concentration_prior
        self.mean_precision_prior, self.mean_prior = mean_precision_prior, mean_prior
        self.degrees_of_freedom_prior, self.covariance_prior = degrees_of_freedom_prior, covariance_prior
        self.random_state, self.warm_start = random_state, warm_start
        self.verbose, self.verbose_interval = verbose, verbose_interval

    def predict(self, X: Any) -> np.ndarray:
        """(rows,) the most probable component of each row."""
        labels = super().predict(X)
        return labels if self._sticks is None else np.where(labels < 0, -1, self._sticks.argsort()[labels])

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, n_components) the probability of each component."""
        probabilities = super().predict_proba(X)
        return probabilities if self._sticks is None else probabilities[:, self._sticks]

    def _adopt(self, fit: Fit, is_warm: bool = False) -> None:
        sticks, self._sticks = self._sticks, None
        super()._adopt(fit)
        if is_warm and sticks is not None:
            self._renumber(sticks)

    def _renumber(self, order: np.ndarray) -> None:
        super()._renumber(order)
        if np.ndim(self.weight_concentration_) == 2:
            self._sticks = order if self._sticks is None else self._sticks[order]

    def _model(self, data: Training) -> Variational:
        def setting(name: str, default: float, above: float = 0) -> float:
            return inputs.checked_number(getattr(self, name), name, above=above) or default

        k, d, kind = self.n_components, data.x.shape[1], self.weight_concentration_prior_type
        checked_choice(kind, "weight_concentration_prior_type", _WEIGHT_PRIORS)
        self.weight_concentration_prior_ = setting("weight_concentration_prior", 1 / k)
        self.mean_precision_prior_ = setting("mean_precision_prior", 1.0)
        dof = d if self._is_dense or self.covariance_prior is not None else min(d, _MOST_AXIS_DOF)
        least_dof = d - 1 if self._is_dense else 0
        self.degrees_of_freedom_prior_ = setting("degrees_of_freedom_prior", dof, above=least_dof)
        mean = data.means() if self.mean_prior is None else self.mean_prior
        self.mean_prior_ = inputs.checked_array(mean, "mean_prior", (d,))
        scale, flat = self.covariance_prior, None
        if scale is None:
            scale, flat = self._default_scale(data)
        shape = {"diag": (d,), "spherical": ()}.get(self.covariance_type, (d, d))
        self.covariance_prior_ = inputs.checked_spread(scale, "covariance_prior", shape, self._is_dense)[()]

        copies = self._copies()
        prior = NormalInverseWishart(
            self.mean_prior_,
            self.mean_precision_prior_,
            copies * self.degrees_of_freedom_prior_,
            copies * self.covariance_prior_,
        )
        of_weights = _WEIGHT_PRIORS[kind](self.weight_concentration_prior_)
        return Variational(Mixture(self._family(prior)._replace(_flat=flat), k, of_weights))

    def _copies(self) -> int:
        """What shares a variance. scikit-learn averages over those, so its prior counts for each."""
        if self.covariance_type == "spherical":
            return getattr(self, "n_features_in_", None) or np.shape(self.means_)[1]
        return self.n_components if self.covariance_type == "tied" else 1

    def _default_scale(self, data: Training) -> tuple[Any, Flat | None]:
        """The data's covariance. A prior's variance where the data has none would reward merging."""
        total, variances, gaps = data.weights.sum(), data.variances(), gaps_of(data.x)
        centred, is_constant = data.x - data.means(), variances == 0
        variances = variances * total / max(total - 1, total / 2)
        if self.covariance_type == "spherical":
            return variances.mean() or np.float64(1), None

        correlations, shortfall = np.eye(len(variances)), 0.0
        if self._is_dense:
            roots = np.where(np.isnan(centred), 0, centred) * np.sqrt(data.weights)[:, None]
            roots /= np.where(is_constant, np.inf, np.linalg.norm(roots, axis=0))
            correlations = roots.T @ roots + np.diag(is_constant)
            least = _SINGULAR * len(variances) * np.finfo(data.x.dtype).eps
            shortfall = max(least - np.linalg.eigvalsh(correlations)[0], 0)

        reg_covar = inputs.checked_number(self.reg_covar, "reg_covar")
        # Missing cells shrink the correlations, which hides that columns are collinear.
        if (gaps and self._is_dense) or (not reg_covar and (shortfall or is_constant.any())):
            arrays = (np.asarray(own, np.float32) for own in (centred, data.weights))
            scale, flat = to_host(_scale_and_flat_part(*arrays, self._family()._rooted.code, gaps))
            if flat.n_directions or not reg_covar:
                return scale, flat._replace(root=flat.root * self._copies() ** 0.5)

        # As in scikit-learn, `reg_covar` holds open what the data does not.
        variances = np.where(is_constant, reg_covar or 1, variances)
        if not self._is_dense:
            return variances, None
        correlations += shortfall * np.eye(len(variances))
        return correlations * np.sqrt(np.outer(variances, variances)), None

    def _unit_of_bound(self, total_weight: float) -> float:
        return 1.0

    def _starts(self, model: Any, data: Training, groups: Iterator[Groups]) -> Iterator[MixtureParams]:
        """The posterior, had each component seen its group."""
        prior, flat, form = model.model.family.prior, model.model.family._flat, self.covariance_type
        for counts, means, covariances in groups:
            if flat is not None:
                noise = flat.root @ flat.root.T if self._is_dense else flat.root**2
                covariances = covariances + noise / (prior.dof - self._is_dense * flat.n_directions)
            offsets, shrinkage = means - prior.mean, prior.shrinkage + counts
            pulled = offsets * np.sqrt(prior.shrinkage * counts / shrinkage)[:, None]
            if form == "full":
                rows = counts
                scatter = counts[:, None, None] * covariances + pulled[:, None] * pulled[..., None]
            elif form == "tied":
                rows, scatter = counts.sum(), counts.sum() * covariances + pulled.T @ pulled
            elif form == "diag":
                rows, scatter = counts, counts[:, None] * covariances + pulled**2
            else:
                rows = counts * means.shape[1]
                scatter = rows * covariances + (pulled**2).sum(1)
            components = NormalInverseWishart()._replace(
                mean=prior.mean + offsets * (counts / shrinkage)[:, None],
                shrinkage=shrinkage,
                dof=prior.dof + rows,
                scale=prior.scale + scatter,
            )
            yield MixtureParams(self._weights_given(counts), components)

    def _weights_given(self, counts: np.ndarray) -> Beta | Dirichlet:
        if self.weight_concentration_prior_type == "dirichlet_distribution":
            return Dirichlet(self.weight_concentration_prior_ + counts)
        later = np.cumsum(counts[:0:-1])[::-1]
        return Beta()._replace(a=1 + counts[:-1], b=self.weight_concentration_prior_ + later)

    def _published(self, fit: Fit) -> tuple[Any, Any, Any]:
        of_weights, posterior = fit.params
        dof, dtype = np.asarray(posterior.dof), posterior.mean.dtype
        self.mean_precision_, self.degrees_of_freedom_ = np.array(posterior.shrinkage), dof / self._copies()
        if isinstance(of_weights, Dirichlet):
            self.weight_concentration_: Any = np.array(of_weights.concentration)
            weights = self.weight_concentration_ / self.weight_concentration_.sum()
        else:
            # The last component takes what is left. scikit-learn lists the stick that it would have.
            (a, b), last = (of_weights.a, of_weights.b), posterior.shrinkage[-1] - self.mean_precision_prior_
            sticks = np.hstack([a, 1 + last]), np.hstack([b, self.weight_concentration_prior_])
            self.weight_concentration_ = tuple(values.astype(dtype) for values in sticks)
            weights = np.hstack([a / (a + b), 1]) * np.cumprod(np.hstack([1, b / (a + b)]))
        return weights.astype(dtype), posterior.mean, (posterior.scale.T / dof).T

    def _fitted(self) -> tuple[Any, MixtureParams]:
        """From the attributes that scikit-learn predicts from, which users reorder and assign."""
        order = slice(None) if self._sticks is None else self._sticks.argsort()
        own = ... if self.covariance_type == "tied" else order
        means = np.asarray(self.means_)[order]
        dof = self._copies() * np.asarray(self.degrees_of_freedom_)[own]
        components = NormalInverseWishart()._replace(
            mean=means,
            shrinkage=np.asarray(self.mean_precision_)[order],
            dof=dof,
            scale=(self._covariances()[own].T * dof).T,
        )
        weights: Beta | Dirichlet
        if np.ndim(self.weight_concentration_) == 1:
            weights, prior = Dirichlet()._replace(concentration=np.asarray(self.weight_concentration_)), None
        else:
            a, b = np.asarray(self.weight_concentration_)[:, order][:, :-1]
            weights, prior = Beta()._replace(a=a, b=b), StickBreaking()
        model = Variational(Mixture(Gaussian(self.covariance_type), len(means), prior))
        return model, MixtureParams(weights, components)


@compiled("code", "gaps", is_brief=True)
def _scale_and_flat_part(centred: Array, weights: Array, code: Code, gaps: int) -> Scale:
    rows = Rows(centred.T, weights, gaps=gaps)
    return default_scale(rows, summarise(rows, None), code, 1, FLAT_SHARE)
