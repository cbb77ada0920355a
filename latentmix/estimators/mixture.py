"""What the two Gaussian mixtures share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, DensityMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from latentmix.data.input.arrays import checked_choice, checked_count
from latentmix.data.layout.rows import Rows
from latentmix.estimators import inputs, scores
from latentmix.estimators.inputs import Training
from latentmix.estimators.running import Run, Runner, ends_higher
from latentmix.estimators.starts import DENSE, KINDS, Groups, drawn_groups
from latentmix.estimators.stopping import UntilSmallGain
from latentmix.estimators.updating import check_unedited, updated
from latentmix.families.gaussian.family import Gaussian, GaussianParams
from latentmix.families.gaussian.prior import NormalInverseWishart
from latentmix.fitting.result.record import Fit
from latentmix.models.base import scoring
from latentmix.models.base.input import checked_rows
from latentmix.models.mixture.base import MixtureParams
from latentmix.models.mixture.model import Mixture
from latentmix.numerics.batching import to_host

_FORMS = ("full", "tied", "diag", "spherical")
# If the user assigned several of these attributes, the earliest in this list is used. scikit-learn predicts
# from `precisions_cholesky_`, so that comes first.
_SPREADS = ("precisions_cholesky_", "covariances_", "precisions_")


class BaseMixture(ClassNamePrefixFeaturesOutMixin, TransformerMixin, DensityMixin, BaseEstimator, ABC):
    n_components: int
    covariance_type: str
    tol: float | None
    reg_covar: float | None
    max_iter: int
    n_init: int | str
    init_params: str
    random_state: Any
    warm_start: bool
    verbose: int
    verbose_interval: int
    means_: Any
    _by_component: ClassVar[tuple[str, ...]] = "weights_", "means_"
    """The attributes that run over the components, whatever the covariance type."""
    _by_covariance: ClassVar[tuple[str, ...]] = _SPREADS
    """Those that do so unless it is tied."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the mixture to (rows, columns) `X`, with NaN in missing cells.

        Args:
            X: the data. The fit is in float32 if this is, and otherwise in float64.
            y: unused, as in every unsupervised estimator.
            sample_weight: (rows,) a weight of 2 counts a row twice.
        """
        checked_choice(self.covariance_type, "covariance_type", _FORMS)
        kind = checked_choice(self.init_params, "init_params", ("auto", *KINDS))
        tol, n_init = inputs.checked_number(self.tol, "tol"), inputs.checked_n_init(self.n_init)
        is_warm = inputs.checked_flag(self.warm_start, "warm_start") and hasattr(self, "converged_")
        rng = inputs.checked_random_state(self.random_state)
        max_iter = inputs.checked_max_iter(self.max_iter, 0)
        data = inputs.training_rows(self, X, sample_weight, "n_components", fewest=2)
        model, total = self._model(data), float(data.weights.sum())
        unit = self._unit_of_bound(total)

        stopping = None
        if tol is not None:
            last = getattr(self, "_bound_before", self.lower_bound_) * unit / total if is_warm else -np.inf
            stopping = UntilSmallGain(tol * unit / total, last)
        runner = Runner(model, data, stopping, max_iter, self.verbose, self.verbose_interval)
        if is_warm:
            run = runner.from_each([self._warm_params(model, data)])
        elif kind == "auto" and not self._has_given_start():
            run = runner.from_own_starts(n_init, self.random_state)
        else:
            groups = self._drawn("kmeans" if kind == "auto" else kind, data, n_init or 1, rng)
            run = runner.from_each(self._starts(model, data, groups), partial(self._improves, data))
        self.converged_, self.n_iter_ = bool(run.fit.converged), int(run.fit.n_iter)
        self._note_bounds(run, data, is_warm)
        self._adopt(run.fit, is_warm)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, forget: float = 0.0) -> Self:
        """Count these rows too, by `Fit.update`. An estimator that is not yet fitted is fitted to them.

        `converged_`, `n_iter_` and the lower bounds stay those of the last whole fit.

        Args:
            X, y, sample_weight: as for `fit`.
            forget: the share by which the weight of all earlier rows is lowered first, to follow a drift.
        """
        if not hasattr(self, "fit_"):
            return self.fit(X, sample_weight=sample_weight)
        check_unedited(vars(self), self._as_fitted)
        self._adopt(updated(self.fit_, inputs.new_rows(self, X), sample_weight, forget=forget))
        return self

    def transform(self, X: Any) -> np.ndarray:
        """`predict_proba`, for the next step of a pipeline."""
        return self.predict_proba(X)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """`fit`, then `transform` on the same rows."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """`fit`, then `predict` on the same rows."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """(rows,) the most probable component of each row."""
        return self._scored(scoring.predict, X).astype(np.intp)

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, n_components) the probability of each component."""
        return self._scored(scoring.posterior, X)

    def score_samples(self, X: Any) -> np.ndarray:
        """(rows,) the log-density of each row's observed cells."""
        return self._scored(_expected_log_prob, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The weighted mean of `score_samples`."""
        return scores.mean(self.score_samples(X), sample_weight)

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their components, in the order of the components. `random_state` seeds them."""
        check_is_fitted(self)
        n = checked_count(n_samples, "n_samples", 1, 2**31 - 1)
        rng = inputs.checked_random_state(self.random_state)
        weights, means = np.asarray(self.weights_, float), np.asarray(self.means_)
        counts, covariances = rng.multinomial(n, weights / weights.sum()), self._covariances()

        # The draws come in scikit-learn's order, so that one seed gives both libraries the same rows.
        def drawn(j: int) -> np.ndarray:
            own = covariances if self.covariance_type == "tied" else covariances[j]
            if self._is_dense:
                return rng.multivariate_normal(means[j], own, counts[j], check_valid="ignore")
            return means[j] + np.sqrt(own) * rng.standard_normal((counts[j], means.shape[1]))

        return np.concatenate([drawn(j) for j in range(len(counts))]), np.arange(len(counts)).repeat(counts)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "means_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @abstractmethod
    def _model(self, data: Training) -> Any: ...

    @abstractmethod
    def _unit_of_bound(self, total_weight: float) -> float:
        """What the objective is divided by, in `lower_bound_` and for `tol`."""

    @abstractmethod
    def _starts(self, model: Any, data: Training, groups: Iterator[Groups]) -> Iterator[MixtureParams]: ...

    @abstractmethod
    def _published(self, fit: Fit) -> tuple[Any, Any, Any]:
        """The weights, means and covariances. Any further attributes are set here."""

    @abstractmethod
    def _fitted(self) -> tuple[Any, MixtureParams]:
        """The model and the parameters that score new rows."""

    def _has_given_start(self) -> bool:
        return False

    def _improves(self, data: Training, run: Run, best: Run) -> bool:
        return ends_higher(run, best)

    def _note_bounds(self, run: Run, data: Training, is_warm: bool) -> None:
        fit, unit = run.fit, self._unit_of_bound(float(data.weights.sum()))
        self.lower_bounds_ = bounds = (fit.trace[: fit.n_iter] / unit).tolist()
        # A warm start measures its first change from the bound before this fit's last step.
        self._bound_before: float = [-np.inf, self.lower_bound_ if is_warm else -np.inf, *bounds][-2]
        self.lower_bound_: float = float(fit.objective) / unit

    def _adopt(self, fit: Fit, is_warm: bool = False) -> None:
        self.fit_ = fit
        self.weights_, self.means_, self.covariances_ = map(np.array, self._published(fit))
        self.precisions_cholesky_, self.precisions_ = _precisions(self.covariances_, self._is_dense)
        names = self._by_component + self._by_covariance
        self._as_fitted = copy.deepcopy({name: getattr(self, name) for name in names})

    def _memberships(self, x: Any, covariates: Any) -> np.ndarray:
        return self.predict_proba(x)

    def _renumbered(self, order: np.ndarray) -> Self:
        other = copy.deepcopy(self)
        other._renumber(order)
        return other

    def _renumber(self, order: np.ndarray) -> None:
        names = self._by_component + self._by_covariance * (self.covariance_type != "tied")
        as_fitted = getattr(self, "_as_fitted", {})
        for name in names:
            if hasattr(self, name):
                setattr(self, name, _in_order(getattr(self, name), order))
            if name in as_fitted:
                as_fitted[name] = _in_order(as_fitted[name], order)
        if hasattr(self, "fit_"):
            self.fit_ = to_host(self.fit_._of_components(order))

    @property
    def _n_features_out(self) -> int:
        return len(self.means_)

    @property
    def _is_dense(self) -> bool:
        return self.covariance_type in DENSE

    def _family(self, prior: NormalInverseWishart | None = None) -> Gaussian:
        added = inputs.checked_number(self.reg_covar, "reg_covar")
        return Gaussian(self.covariance_type, prior)._replace(_added_variance=added)

    def _plain(self) -> tuple[Mixture, MixtureParams]:
        """From the attributes, which users reorder and assign."""
        params = MixtureParams(self.weights_, GaussianParams(self.means_, self._covariances()))
        return Mixture(Gaussian(self.covariance_type), len(self.weights_)), params

    def _covariances(self) -> np.ndarray:
        """From whichever of the three equivalent attributes has been assigned or edited since the fit."""
        fitted = getattr(self, "_as_fitted", {})
        present = [name for name in _SPREADS if hasattr(self, name)]
        changed = [name for name in present if not np.array_equal(getattr(self, name), fitted.get(name, ()))]
        name = changed[0] if changed else "covariances_"
        given = np.asarray(getattr(self, name))
        if name == "covariances_":
            return given
        inverses = np.linalg.inv(given.astype(float)) if self._is_dense else 1 / given.astype(float)
        if name == "precisions_cholesky_":
            inverses = inverses.mT @ inverses if self._is_dense else inverses**2
        return inverses.astype(np.promote_types(given.dtype, np.float32))

    def _drawn(self, kind: str, data: Training, n: int, rng: np.random.RandomState) -> Iterator[Groups]:
        for _ in range(n):
            yield drawn_groups(kind, data, self.n_components, self.covariance_type, self.reg_covar, rng)

    def _warm_params(self, model: Any, data: Training) -> MixtureParams:
        params = self._fitted()[1]
        try:
            checked_rows(model, params, data.x[:1], None)
        except (TypeError, ValueError) as error:
            raise ValueError(
                "warm_start goes on from the last fit, which had other columns, components or types of "
                "covariance or prior; set warm_start=False."
            ) from error
        return params

    def _scored(self, function: Callable[..., Array], given: Any) -> np.ndarray:
        x = inputs.new_rows(self, given)
        model, params = self._fitted()
        with jax.enable_x64(True):
            return np.array(model._score(function, params, x, None))


def _in_order(values: Any, order: np.ndarray) -> Any:
    """A pair of arrays holds the sticks of a Dirichlet process."""
    is_pair = isinstance(values, tuple) and np.ndim(values) == 2
    return tuple(np.asarray(values)[:, order]) if is_pair else np.asarray(values)[order]


def _expected_log_prob(scorer: scoring.Scorer, block: Rows) -> Array:
    """From the E-step's densities: `score_blocks` gives a posterior's predictive to `log_prob` itself."""
    return scoring.log_prob(scorer, block)


def _precisions(covariances: np.ndarray, is_dense: bool) -> tuple[np.ndarray, np.ndarray]:
    """Upper triangles U, and the precisions U U'."""
    if not is_dense:
        return covariances**-0.5, 1 / covariances
    # An upper triangle is inverted without pivoting, so the result is one too.
    roots = np.linalg.inv(np.linalg.cholesky(covariances.astype(float)).mT)
    return roots.astype(covariances.dtype), (roots @ roots.mT).astype(covariances.dtype)
