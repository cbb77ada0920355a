"""Any model of independent rows, as an estimator."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from latentmix.data.frames.reading import column_names
from latentmix.estimators import inputs, scores
from latentmix.families.custom.subclassing import defines
from latentmix.fitting.fit import fit
from latentmix.fitting.inputs import checked_model
from latentmix.fitting.result.record import Fit
from latentmix.models.base.continuous import Continuous
from latentmix.models.base.independent import Independent
from latentmix.models.base.model import check_covariates_given
from latentmix.models.base.sequential import Sequential
from latentmix.models.custom.adapter import CustomModel, adapted
from latentmix.models.factors.model import FactorModel
from latentmix.models.kmeans.model import KMeans
from latentmix.models.topics.model import LDA
from latentmix.models.variational import without_posterior
from latentmix.numerics.batching import to_host


def _if_model(has_it: Callable[[Any], bool]) -> Any:
    return available_if(lambda estimator: has_it(adapted(estimator.model)))


def _has_labels(model: Any) -> bool:
    if isinstance(model, CustomModel):
        return defines(model.definition, "predict")
    return isinstance(without_posterior(model), Independent | LDA)


def _has_transform(model: Any) -> bool:
    return isinstance(model, Continuous | FactorModel | LDA)


def _has_density(model: Any) -> bool:
    return bool(getattr(model, "_density", False))


def _has_criteria(model: Any) -> bool:
    return _has_density(model) and not model._objective.is_bound


def _takes_gaps(model: Any) -> bool:
    return not isinstance(model, KMeans | LDA)


class Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Any model of independent rows as a scikit-learn estimator, with only the methods that the model has.

    A data frame reaches `lm.fit` as it is, so its text columns and its names work as they do there.
    `set_params` reaches into the model, as in `model__k` or `model__family__covariance`. The methods take
    `covariates=` for a regression.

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

    Attributes:
        fit_: the `lm.Fit`.
        params_: its parameters, in NumPy arrays. The methods use these, so they may be assigned.
        converged_: whether the best start met `tol`.
        n_iter_: its steps.
        n_features_in_: the number of columns.
        feature_names_in_: their names, after a fit to a data frame.
    """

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
    ) -> None:
        self.model, self.method, self.restarts, self.init, self.fixed = model, method, restarts, init, fixed
        self.max_iter, self.tol, self.stop_on = max_iter, tol, stop_on
        self.progress, self.random_state = progress, random_state

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, labels: Any = None, covariates: Any = None
    ) -> Self:
        """Fit the model.

        Args:
            X: an array or a data frame. The fit is in float32 if this is, and otherwise in float64.
            y: unused, as in every unsupervised estimator.
            sample_weight: (rows,) a weight of 2 counts a row twice.
            labels: (rows,) each row's known component, or -1.
            covariates: the inputs of a `LinearRegression`.
        """
        checked_model(self.model)
        if isinstance(without_posterior(self.model), Sequential):
            raise ValueError(
                f"{self.model} is a model of sequences, whose rows scikit-learn would shuffle and split; "
                "use lm.fit, and lm.select to compare models."
            )
        x, options = self._rows(X, reset=True), self.get_params(deep=False)
        key, model = inputs.drawn_key(options.pop("random_state")), options.pop("model")
        weights = inputs.checked_sample_weight(sample_weight, x.shape[0])
        with jax.enable_x64(True):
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
        self.params_ = self.fit_.params
        self.converged_, self.n_iter_ = bool(self.fit_.converged), int(self.fit_.n_iter)
        if _has_transform(model):
            self._n_features_out = self._transformed(x[:1]).shape[1]
        return self

    @_if_model(_has_labels)
    def predict(self, X: Any, *, covariates: Any = None) -> np.ndarray:
        """(rows,) the most probable component of each row."""
        return self._call("predict", self._rows(X), covariates).astype(np.intp)

    @_if_model(_has_labels)
    def fit_predict(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, labels: Any = None, covariates: Any = None
    ) -> np.ndarray:
        """`fit`, then `predict` on the same rows."""
        self.fit(X, sample_weight=sample_weight, labels=labels, covariates=covariates)
        return self.predict(X, covariates=covariates)

    @_if_model(lambda model: isinstance(without_posterior(model), Independent) and _has_density(model))
    def predict_proba(self, X: Any, *, covariates: Any = None) -> np.ndarray:
        """(rows, k) the probability of each component."""
        return self._call("posterior", self._rows(X), covariates)

    def transform(self, X: Any) -> np.ndarray:
        """Each row's mean latent variable: factor scores, abilities, codes or topic shares."""
        return self._transformed(self._rows(X))

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """`fit`, then `transform` on the same rows."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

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
        log_densities = self._call("_log_prob_for_criteria", self._rows(X), covariates)
        return scores.bic(log_densities, sample_weight, self.fit_.n_parameters, self._matrix(X))

    @_if_model(_has_criteria)
    def aic(self, X: Any, sample_weight: Any = None, *, covariates: Any = None) -> float:
        """-2 log-likelihood + 2 * parameters, on these rows. Lower is better."""
        log_densities = self._call("_log_prob_for_criteria", self._rows(X), covariates)
        return scores.aic(log_densities, sample_weight, self.fit_.n_parameters)

    @_if_model(_takes_gaps)
    def impute(self, X: Any, *, covariates: Any = None) -> Any:
        """`X` with its missing cells filled in, as by `Fit.impute`."""
        x = self._rows(X)
        with jax.enable_x64(True):
            return self._fit.impute(x, covariates=covariates)

    @_if_model(_has_density)
    def sample(self, n_samples: int = 1, *, covariates: Any = None) -> tuple[Any, np.ndarray]:
        """Rows and their latent variables, in random order. `random_state` seeds them."""
        check_is_fitted(self)
        with jax.enable_x64(True):
            drawn = self._fit.sample(inputs.drawn_key(self.random_state), n_samples, covariates=covariates)
            return jax.tree.map(lambda leaf: np.array(leaf) if isinstance(leaf, jax.Array) else leaf, drawn)

    def set_params(self, **params: Any) -> Self:
        """As usual, and `model__k=3` replaces the model by one with that argument."""
        nested = {name: params.pop(name) for name in list(params) if name.startswith("model__")}
        super().set_params(**params)
        if nested:
            self.model = _with(self.model, {name.removeprefix("model__"): nested[name] for name in nested})
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = _takes_gaps(self.model)
        tags.input_tags.sparse = tags.input_tags.positive_only = isinstance(self.model, LDA)
        tags.transformer_tags = tags.transformer_tags if _has_transform(self.model) else None
        return tags

    @property
    def _fit(self) -> Fit:
        return self.fit_._replace(params=self.params_)

    def _rows(self, given: Any, reset: bool = False) -> Any:
        if not reset:
            check_is_fitted(self)
        if column_names(given) is None:
            return validate_data(
                self,
                inputs.with_gaps_as_nan(given),
                reset=reset,
                dtype=inputs.FLOATS,
                accept_sparse=isinstance(self.model, LDA) and "csr",
                ensure_all_finite="allow-nan" if _takes_gaps(self.model) else True,
                ensure_min_samples=2 if reset else 1,
                ensure_min_features=2 if reset and isinstance(self.model, FactorModel) else 1,
            )
        # The fit matches a later frame's columns by name, in any order.
        return validate_data(self, given, skip_check_array=True) if reset else given

    def _matrix(self, given: Any) -> np.ndarray:
        """In the fit's columns and codes."""
        x = self._rows(given)
        return self.fit_._checked_rows(x)

    def _call(self, member: str, x: Any, covariates: Any = None) -> np.ndarray:
        with jax.enable_x64(True):
            return np.array(getattr(self._fit, member)(x, covariates=covariates))

    def _transformed(self, x: Any) -> np.ndarray:
        return self._call("posterior" if isinstance(self.model, LDA) else "predict", x)


# The condition is added after the class is made, because scikit-learn's `set_output` wraps `transform` and
# `fit_transform` at that point, and would drop it.
for _name in "transform", "fit_transform", "get_feature_names_out":
    setattr(Estimator, _name, _if_model(_has_transform)(getattr(Estimator, _name)))


def _with(record: Any, changes: dict[str, Any]) -> Any:
    """A model, family or prior with other arguments, whose names may reach further in by `__`."""
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    known, own, inner = [field.name for field in fields if field.init], {}, {}  # type: ignore[var-annotated]
    for path, value in changes.items():
        name, _, rest = path.partition("__")
        if name not in known:
            raise ValueError(f"{record!r:.60} has no argument {name!r}; use one of {known}.")
        if rest:
            inner.setdefault(name, {})[rest] = value
        else:
            own[name] = value
    own |= {name: _with(own.get(name, getattr(record, name)), inner[name]) for name in inner}
    return dataclasses.replace(record, **own)
