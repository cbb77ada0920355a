"""What the estimators that take a `model` share."""

from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from latentmix.data.frames.header import Names, Unknown
from latentmix.data.frames.reading import column_names
from latentmix.data.frames.records import as_records
from latentmix.data.input.arrays import checked_choice
from latentmix.estimators import inputs
from latentmix.estimators.settings import with_settings
from latentmix.fitting.inputs import checked_model
from latentmix.fitting.result.record import Fit
from latentmix.models.base.model import Model
from latentmix.models.base.sequential import Sequential
from latentmix.models.factors.model import FactorModel
from latentmix.models.kmeans.model import KMeans
from latentmix.models.topics.model import LDA
from latentmix.models.variational import without_posterior

_UNKNOWN: dict[str, Unknown] = {"error": "error", "ignore": "missing"}


def takes_gaps(model: Any) -> bool:
    return not isinstance(model, KMeans | LDA)


def model_of_rows(given: Any) -> Model:
    model = checked_model(given)
    if isinstance(without_posterior(model), Sequential):
        raise ValueError(
            f"{given} is a model of sequences, whose rows scikit-learn would shuffle and split; "
            "use lm.fit, and lm.select to compare models."
        )
    return model


class ModelEstimator(BaseEstimator):
    model: Any
    handle_unknown: str
    fit_: Fit
    _names_in: Names = None

    def set_params(self, **params: Any) -> Self:
        """As usual, and `model__k=3` replaces the model by one with that argument.

        The parts of a `Product` go by their position, as in `model__family__0__covariance`.
        """
        nested = [name for name in params if name.startswith("model__")]
        changes = {name.removeprefix("model__"): params.pop(name) for name in nested}
        super().set_params(**params)
        if changes:
            self.model = with_settings(self.model, changes)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = takes_gaps(self.model)
        tags.input_tags.sparse = tags.input_tags.positive_only = isinstance(self.model, LDA)
        return tags

    @property
    def _any_fit(self) -> Fit:
        """A fit that has the columns and the categories."""
        return self.fit_

    @property
    def _unknown(self) -> Unknown:
        return _UNKNOWN[checked_choice(self.handle_unknown, "handle_unknown", _UNKNOWN)]

    def _rows(self, given: Any, reset: bool = False) -> Any:
        """A checked array, or a frame or records as they are. With `reset`, the columns are noted anew."""
        if reset:
            checked_choice(self.handle_unknown, "handle_unknown", _UNKNOWN)
        else:
            check_is_fitted(self)
        wanted = None if reset else self._any_fit.columns
        # One of SciPy's sparse formats is a dict, and would be taken for a record.
        names = None if sparse.issparse(given) else column_names(as_records(given, wanted, "X"))
        if reset:
            self._names_in = names
        if names is not None:
            # The fit matches later columns by name, in any order.
            if reset:
                self._note_columns(names)
            return given
        x = validate_data(
            self,
            inputs.with_gaps_as_nan(given),
            reset=reset,
            dtype=inputs.FLOATS,
            accept_sparse=isinstance(self.model, LDA) and "csr",
            ensure_all_finite="allow-nan" if takes_gaps(self.model) else True,
            ensure_min_samples=2 if reset else 1,
            ensure_min_features=2 if reset and isinstance(self.model, FactorModel) else 1,
        )
        return x if reset or (places := self._places()) is None else x[:, places]

    def _places(self) -> list[int] | None:
        """Where the fit's columns were in the frame, if a `Product` took them in another order.

        An array that stands for the frame has the frame's order.
        """
        given, wanted = self._names_in, self._any_fit.columns
        return None if given is None or wanted in (None, given) else [given.index(name) for name in wanted]

    def _in_given_order(self, given: Any, filled: np.ndarray) -> np.ndarray:
        """An array in the fit's columns, written back into the array that `_rows` took those from."""
        if (places := self._places()) is None:
            return filled
        result = np.array(inputs.with_gaps_as_nan(given), filled.dtype)
        result[:, places] = filled
        return result

    def _note_columns(self, names: tuple[Any, ...]) -> None:
        """scikit-learn's own check refuses names of which only some are text, although a fit takes them."""
        self.n_features_in_ = len(names)
        if all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
