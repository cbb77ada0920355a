"""Bayes' rule over one density for each class."""

import warnings
from typing import Any, Self

import jax
import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from latentmix.data.distributed.reader import RowArguments
from latentmix.data.frames.header import named
from latentmix.data.frames.reading import MISSING_TYPES
from latentmix.data.input.arrays import read
from latentmix.estimators import inputs, scores
from latentmix.estimators.roles.base import Role
from latentmix.estimators.roles.densities import as_mixture, class_densities, uninformative_columns
from latentmix.estimators.roles.smoothing import shares_parameters
from latentmix.families.combinators.product import Product
from latentmix.families.custom.family import Family
from latentmix.fitting.inputs import checked_inputs
from latentmix.fitting.result.messages import FitWarning
from latentmix.fitting.result.record import Fit
from latentmix.models.mixture.model import Mixture
from latentmix.numerics.batching import to_host

_SUM_TOLERANCE = 1e-6


class DensityClassifier(ClassifierMixin, Role):
    """A generative classifier: one density for each class, and Bayes' rule.

        P(class | x) is in proportion to class_prior_[class] * p(x's observed cells | class)

    `lm.Gaussian("diag")` gives naive Bayes, `lm.Gaussian()` quadratic and `lm.Gaussian("tied")` linear
    discriminant analysis, and a `Mixture` several components in each class. Categories, priors and floors
    come from the whole training table, so a class can score what only other classes showed.

    Args:
        model: a family, with a component for each class, or a model of independent rows, fitted to each class
            apart. None takes `lm.Product.from_frame(X)`. A class with under k distinct rows gets fewer
            components.
        priors: each class's probability, in the order of `classes_`. None takes their shares of the weight.
        smoothing: the pseudo-count of each category, binary value and count, like `alpha` in scikit-learn's
            naive Bayes. It also draws each covariance toward that of a typical class. Zero gives maximum
            likelihood. A prior or a floor that `model` sets is kept.
        handle_unknown: "error" for a category that no class showed, or "ignore" to count it as missing.
        restarts: as for `lm.fit`.
        max_iter: the most steps that a start may take.
        random_state: None, an integer or a `RandomState`, for the starts.

    Attributes:
        classes_: the labels, sorted.
        class_prior_: (classes,) their probabilities.
        fits_: the `lm.Fit` of each class, or None for one whose rows all have weight zero.
        n_iter_: the most steps that one of those took.
        n_features_in_: the number of columns.
        feature_names_in_: their names, after a fit to a data frame.

    Example:
        >>> from latentmix.estimators import DensityClassifier
        >>> rows = [{"size": 1.0, "coat": "fur"}, {"size": 1.4, "coat": "fur"}, {"size": 9.0, "coat": "wool"}]
        >>> classifier = DensityClassifier().fit(rows, ["cat", "cat", "sheep"])
        >>> classifier.predict([{"size": 8.7, "coat": "fur"}, {"size": None, "coat": "fur"}]).tolist()
        ['sheep', 'cat']
    """

    def __init__(
        self,
        model: Any = None,
        *,
        priors: Any = None,
        smoothing: float = 1.0,
        handle_unknown: str = "error",
        restarts: Any = "auto",
        max_iter: int = 1000,
        random_state: Any = None,
    ) -> None:
        self.model, self.priors, self.smoothing = model, priors, smoothing
        self.handle_unknown, self.restarts, self.max_iter = handle_unknown, restarts, max_iter
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit each class's density.

        Args:
            X: an array or a data frame, which may have missing cells.
            y: (rows,) each row's class, as text, integers or any other labels.
            sample_weight: (rows,) a weight of 2 counts a row twice.
        """
        smoothing = inputs.checked_number(self.smoothing, "smoothing") or 0.0
        model, x = as_mixture(self._given_model()), self._rows(X, reset=True)
        classes, labels = _coded(y, inputs.n_rows(x))
        weights = inputs.checked_sample_weight(sample_weight, len(labels))
        totals = np.bincount(labels, weights)
        class_prior = self._checked_priors(totals)
        counted = x
        if model is None:
            matrix, header = read(x)
            counted = named(matrix[weights > 0], header)
            model = Mixture(Product.from_frame(counted), 1)
        is_shared = isinstance(self.model, Family) and shares_parameters(model.family)
        request = self._request(model, x)._replace(weights=weights)
        with jax.enable_x64(True):
            table = checked_inputs(model, x, None, RowArguments(weights, None, None, None), None, "init")
            results = list(class_densities(request, table, labels, smoothing, is_shared))
        _warn(classes[totals > 0].tolist(), results)
        fits = (to_host(result.fit) for result in results)
        self.classes_, self.class_prior_ = classes, class_prior
        self.fits_ = [next(fits) if total > 0 else None for total in totals]
        self.n_iter_ = max(int(result.fit.n_iter) for result in results)
        self._is_uninformative = uninformative_columns(table)
        self._note_guesses(counted, model)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """(rows,) the most probable class of each row."""
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, classes) the probability of each class."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """(rows, classes) its logarithm, which stays finite where the probability rounds to zero."""
        joint = self.predict_joint_log_proba(X)
        if (is_lost := ~np.isfinite(joint).any(1)).any():
            raise ValueError(
                f"row {is_lost.argmax()} of X is impossible in every class, or too far from them to compare; "
                "correct it, or make the extreme cells missing."
            )
        return log_softmax(joint, 1)

    def predict_joint_log_proba(self, X: Any) -> np.ndarray:
        """(rows, classes) the log of each class's prior times its density of the row's observed cells."""
        cells, _ = self._cells(self._rows(X))
        cells[:, self._is_uninformative] = np.nan
        joint = np.full((len(cells), len(self.classes_)), -np.inf)
        with jax.enable_x64(True):
            for at, (fit, prior) in enumerate(zip(self.fits_, self.class_prior_, strict=True)):
                if fit is not None and prior > 0:
                    joint[:, at] = np.log(prior) + np.asarray(fit.log_prob(cells), float)
        # A squared distance that overflows gives NaN.
        return np.where(np.isnan(joint), -np.inf, joint)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The weighted share of the rows whose class is predicted."""
        predicted = self.predict(X)
        return scores.mean(predicted == _labels(y, len(predicted)), sample_weight)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fits_")

    @property
    def _any_fit(self) -> Fit:
        return next(fit for fit in self.fits_ if fit is not None)

    def _checked_priors(self, totals: np.ndarray) -> np.ndarray:
        if self.priors is None:
            return totals / totals.sum()
        priors = inputs.checked_array(self.priors, "priors", totals.shape)
        if (priors < 0).any() or abs(priors.sum() - 1) > _SUM_TOLERANCE:
            raise ValueError(f"priors must be shares that sum to 1, not {priors}.")
        return priors


def _labels(y: Any, n_rows: int) -> np.ndarray:
    if y is None:
        raise ValueError("DensityClassifier requires y to be passed, but the target y is None.")
    # NumPy keeps the labels' own type, where scikit-learn would turn pandas' nullable ones into floats.
    labels = column_or_1d(np.asarray(y), warn=True)
    if len(labels) != n_rows:
        raise ValueError(f"y has {len(labels)} label(s), but X has {n_rows} row(s); make them agree.")
    return labels


def _coded(y: Any, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and each row's position among them."""
    labels = _labels(y, n_rows)
    if labels.dtype != object:
        if labels.dtype.kind == "f":
            if not np.isfinite(labels).all():
                raise _no_label(int(np.isfinite(labels).argmin()))
            check_classification_targets(labels)
        return np.unique(labels, return_inverse=True)
    firsts: dict[Any, int] = {}
    for row, label in enumerate(labels):
        if type(label).__name__ in MISSING_TYPES or label != label:
            raise _no_label(row)
        firsts.setdefault(label, row)
    try:
        classes = sorted(firsts)
    except TypeError:
        # Such as the members of an enum, which have no order.
        classes = sorted(firsts, key=repr)
    codes = {label: code for code, label in enumerate(classes)}
    return labels[[firsts[label] for label in classes]], np.array([codes[label] for label in labels])


def _no_label(row: int) -> ValueError:
    return ValueError(f"y is missing, NaN or infinite at row {row}; drop the rows that have no class.")


def _warn(classes: list[Any], results: list[Any]) -> None:
    """Once for each message, with the classes that it is about."""
    about: dict[str, list[Any]] = {}
    for label, result in zip(classes, results, strict=True):
        for message in result.messages:
            about.setdefault(str(message), []).append(label)
    for message, labels in about.items():
        where = "" if len(labels) == len(classes) else f"in class {', '.join(map(repr, labels)):.200}: "
        warnings.warn(where + message, FitWarning, stacklevel=3)
