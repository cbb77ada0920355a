"""Any model of independent rows, as an estimator."""

import copy
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from latentmix.data.frames.header import named
from latentmix.data.frames.reading import check_aligned
from latentmix.estimators import inputs, scores
from latentmix.estimators.base import ModelEstimator, model_of_rows, takes_gaps
from latentmix.estimators.updating import check_unedited, updated
from latentmix.families.custom.subclassing import defines
from latentmix.fitting.fit import fit
from latentmix.fitting.result.record import Fit
from latentmix.models.base.abilities import supported
from latentmix.models.base.continuous import Continuous
from latentmix.models.base.independent import Independent
from latentmix.models.base.input import with_headers
from latentmix.models.base.model import check_covariates_given, checked_params, fitted_headers
from latentmix.models.custom.adapter import CustomModel, adapted
from latentmix.models.factors.model import FactorModel
from latentmix.models.topics.model import LDA
from latentmix.models.variational import without_posterior
from latentmix.numerics.batching import to_host

_OPTIONS_OF_FIT = "method", "restarts", "init", "fixed", "max_iter", "tol", "stop_on", "progress"


def _if_model(has_it: Callable[[Any], bool]) -> Any:
    return available_if(lambda estimator: has_it(adapted(estimator.model)))


def _has_labels(model: Any) -> bool:
    if isinstance(model, CustomModel):
        return defines(model.definition, "predict")
    return isinstance(without_posterior(model), Independent | LDA)


def _is_mixture(model: Any) -> bool:
    return isinstance(without_posterior(model), Independent) and _has_density(model)


def _has_transform(model: Any) -> bool:
    return isinstance(model, Continuous | FactorModel | LDA) or _is_mixture(model)


def _has_density(model: Any) -> bool:
    return bool(getattr(model, "_density", False))


def _has_criteria(model: Any) -> bool:
    return _has_density(model) and not model._objective.is_bound


def _can_be_updated(model: Any) -> bool:
    return bool(getattr(model, "_em", False))


class Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ModelEstimator):
    """Any model of independent rows as a scikit-learn estimator, with only the methods that the model has.

    A data frame reaches `lm.fit` as it is, so its text columns and its names work as they do there.
    `set_params` reaches into the model, as in `model__k`, `model__family__covariance`, or for the first part
    of a `Product` `model__family__0__covariance`. The methods take `covariates=` for a regression.

    Args:
        model: such as `lm.Mixture(lm.Bernoulli(), k=3)`, `lm.FactorAnalysis(2)` or `lm.LDA(10)`.
        method: as for `lm.fit`, like the next seven.
        restarts: "auto" or a number of starts.
        init: parameters to start from.
        fixed: paths of those to hold.
        max_iter: the most steps that a start may take.
        tol: the threshold for `stop_on`.
        stop_on: "objective" or "parameters".
        progress: whether to show a bar.
        random_state: None, an integer or a `RandomState`, for the starts and for `sample`.
        warm_start: let each later `fit` go on from `params_`, in one run.
        handle_unknown: "error" for a category that the fit did not see, or "ignore" to count it as missing.

    Attributes:
        fit_: the `lm.Fit`.
        params_: its parameters, in NumPy arrays. The methods use these, so they may be assigned.
        converged_: whether the best start met `tol`.
        n_iter_: its steps.
        n_features_in_: the number of columns.
        feature_names_in_: their names, after a fit to a data frame.
    """

    params_: Any

    def __init__(
        self,
        model: Any,
        *,
        method: Any = None,
        restarts: Any = "auto",
        init: Any = None,
        fixed: Any = (),
        max_iter: int = 1000,
        tol: float | None = None,
        stop_on: Any = "objective",
        progress: bool | None = False,
        random_state: Any = None,
        warm_start: bool = False,
        handle_unknown: str = "error",
    ) -> None:
        self.model, self.method, self.restarts, self.init, self.fixed = model, method, restarts, init, fixed
        self.max_iter, self.tol, self.stop_on = max_iter, tol, stop_on
        self.progress, self.random_state, self.warm_start = progress, random_state, warm_start
        self.handle_unknown = handle_unknown

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, labels: Any = None, covariates: Any = None
    ) -> Self:
        """Fit the model.

        Args:
            X: an array or a data frame. The fit is in float32 if this is, and otherwise in float64.
            y: unused, as in every unsupervised estimator.
            sample_weight: (rows,) a weight of 2 counts a row twice.
            labels: (rows,) each row's known component, or -1.
            covariates: for a regression, or for `weights_on`.
        """
        model_of_rows(self.model)
        is_warm = inputs.checked_flag(self.warm_start, "warm_start") and hasattr(self, "fit_")
        x, key = self._rows(X, reset=not is_warm), inputs.drawn_key(self.random_state)
        model, options = self.model, {name: getattr(self, name) for name in _OPTIONS_OF_FIT}
        weights = inputs.checked_sample_weight(sample_weight, inputs.n_rows(x))
        with jax.enable_x64(True):
            if is_warm:
                model, options = self._warm_model(), options | {"init": self.params_, "restarts": "auto"}
                if self._unknown == "missing" and model._inputs.takes_categories:
                    x = named(self.fit_._checked_rows(x, "missing"), self.fit_._header)
            result = fit(
                key,
                model,
                x,
                weights=weights,
                weighting="counts",
                labels=labels,
                covariates=covariates,
                **options,
            )
            self.fit_ = to_host(result)
        self.params_ = copy.deepcopy(self.fit_.params)
        self.converged_, self.n_iter_ = bool(self.fit_.converged), int(self.fit_.n_iter)
        if _is_mixture(model):
            self._n_features_out = model.k
        elif _has_transform(model):
            self._n_features_out = self._transformed(x[:1] if hasattr(x, "shape") else x).shape[1]
        return self

    @_if_model(_can_be_updated)
    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        labels: Any = None,
        covariates: Any = None,
        forget: float = 0.0,
    ) -> Self:
        """Count these rows too, by `Fit.update`. An estimator that is not yet fitted is fitted to them.

        Args:
            X, y, sample_weight, labels, covariates: as for `fit`.
            forget: the share by which the weight of all earlier rows is lowered first, to follow a drift.
        """
        if not hasattr(self, "fit_"):
            return self.fit(X, sample_weight=sample_weight, labels=labels, covariates=covariates)
        check_unedited({"params_": self.params_}, {"params_": self.fit_.params})
        options = {"labels": labels, "covariates": covariates, "forget": forget, "unknown": self._unknown}
        self.fit_ = updated(self.fit_, self._rows(X), sample_weight, **options)
        self.params_ = copy.deepcopy(self.fit_.params)
        return self

    @_if_model(_has_labels)
    def predict(self, X: Any, *, covariates: Any = None) -> np.ndarray:
        """(rows,) the most probable component of each row."""
        return self._call("predict", self._rows(X), covariates).astype(
            np.intp if self.fit_.classes is None else object
        )

    @_if_model(_has_labels)
    def fit_predict(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, labels: Any = None, covariates: Any = None
    ) -> np.ndarray:
        """`fit`, then `predict` on the same rows."""
        self.fit(X, sample_weight=sample_weight, labels=labels, covariates=covariates)
        return self.predict(X, covariates=covariates)

    @_if_model(_is_mixture)
    def predict_proba(self, X: Any, *, covariates: Any = None) -> np.ndarray:
        """(rows, k) the probability of each component."""
        return self._call("posterior", self._rows(X), covariates)

    def transform(self, X: Any, *, covariates: Any = None) -> np.ndarray:
        """Each row's probabilities of the components, or its factor scores, abilities, codes or topics."""
        return self._transformed(self._rows(X), covariates)

    def fit_transform(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, labels: Any = None, covariates: Any = None
    ) -> np.ndarray:
        """`fit`, then `transform` on the same rows."""
        self.fit(X, sample_weight=sample_weight, labels=labels, covariates=covariates)
        return self.transform(X, covariates=covariates)

    @_if_model(_has_density)
    def score_samples(self, X: Any, *, covariates: Any = None) -> np.ndarray:
        """(rows,) the fit's `log_prob`."""
        return self._call("log_prob", self._rows(X), covariates)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, *, covariates: Any = None) -> float:
        """The weighted mean of `score_samples`, or for k-means minus the inertia."""
        if _has_density(adapted(self.model)):
            return scores.mean(self.score_samples(X, covariates=covariates), sample_weight)
        x = self._matrix(X)
        check_covariates_given(self.fit_.model, covariates)
        return -scores.total(scores.nearest(x, self.params_.centers)[1], sample_weight)

    @_if_model(_has_criteria)
    def bic(self, X: Any, sample_weight: Any = None, *, covariates: Any = None) -> float:
        """-2 log-likelihood + parameters * log(total weight), on these rows. Lower is better."""
        log_densities = self._scores_for_criteria(X, covariates)
        return scores.bic(log_densities, sample_weight, self.fit_.n_parameters, self._matrix(X))

    @_if_model(_has_criteria)
    def aic(self, X: Any, sample_weight: Any = None, *, covariates: Any = None) -> float:
        """-2 log-likelihood + 2 * parameters, on these rows. Lower is better."""
        log_densities = self._scores_for_criteria(X, covariates)
        return scores.aic(log_densities, sample_weight, self.fit_.n_parameters)

    @_if_model(takes_gaps)
    def impute(self, X: Any, *, covariates: Any = None) -> Any:
        """`X` with its missing cells filled in, as by `Fit.impute`."""
        x = self._rows(X)
        with jax.enable_x64(True):
            filled = self._fit.impute(x, covariates=covariates, unknown=self._unknown)
        return self._in_given_order(X, filled) if isinstance(x, np.ndarray) else filled

    @_if_model(_has_density)
    def sample(self, n_samples: int = 1, *, covariates: Any = None) -> tuple[Any, np.ndarray]:
        """Rows and their latent variables, in random order. `random_state` seeds them."""
        check_is_fitted(self)
        with jax.enable_x64(True):
            drawn = self._fit.sample(inputs.drawn_key(self.random_state), n_samples, covariates=covariates)
            return jax.tree.map(lambda leaf: np.array(leaf) if isinstance(leaf, jax.Array) else leaf, drawn)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags = tags.transformer_tags if _has_transform(self.model) else None
        return tags

    @property
    def _fit(self) -> Fit:
        return self.fit_._replace(params=self.params_)

    def _warm_model(self) -> Any:
        """`model` as it is now, with the last fit's columns and categories, which `params_` are for."""
        model = model_of_rows(self.model)
        try:
            checked_params(model, self.params_)
        except (TypeError, ValueError) as error:
            raise ValueError(
                "warm_start goes on from params_, which do not suit the model as it is now; "
                "set warm_start=False."
            ) from error
        return with_headers(model, fitted_headers(self.fit_.model))

    def _memberships(self, x: Any, covariates: Any) -> np.ndarray:
        x = self._rows(x)
        supported(self.fit_.model._components, "align")
        return self._call("posterior", x, covariates if self.fit_.model._inputs.uses_covariates else None)

    def _renumbered(self, order: np.ndarray) -> Self:
        other, components = copy.deepcopy(self), supported(adapted(self.model)._components)
        with jax.enable_x64(True):
            other.fit_ = to_host(self.fit_._of_components(order))
            other.params_ = to_host(self._fit._of_components(order).params)
            if not components.is_exchangeable:
                # A warm start needs each component's own settings in the new order too.
                counts = other.fit_.diagnostics.effective_counts
                other.model = components.subset(self.params_, order, counts)[0]
        return other

    def _matrix(self, given: Any) -> np.ndarray:
        """In the fit's columns and codes."""
        x = self._rows(given)
        return self.fit_._checked_rows(x, self._unknown)

    def _scores_for_criteria(self, given: Any, covariates: Any) -> np.ndarray:
        check_aligned(given, covariates=covariates)
        x = self._matrix(given)
        with jax.enable_x64(True):
            return self._fit._log_prob_for_criteria(x, covariates=covariates)

    def _call(self, member: str, x: Any, covariates: Any = None) -> np.ndarray:
        with jax.enable_x64(True):
            return np.array(getattr(self._fit, member)(x, covariates=covariates, unknown=self._unknown))

    def _transformed(self, x: Any, covariates: Any = None) -> np.ndarray:
        has_shares = isinstance(self.model, LDA) or _is_mixture(self.model)
        return self._call("posterior" if has_shares else "predict", x, covariates)


# The condition is added after the class is made, because scikit-learn's `set_output` wraps `transform` and
# `fit_transform` at that point, and would drop it.
for _name in "transform", "fit_transform", "get_feature_names_out":
    setattr(Estimator, _name, _if_model(_has_transform)(getattr(Estimator, _name)))
