"""What the estimators that take a `model` share."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from latentmix.data.frames.reading import column_names
from latentmix.estimators import inputs
from latentmix.estimators.settings import with_settings
from latentmix.fitting.inputs import checked_model
from latentmix.models.base.model import Model
from latentmix.models.base.sequential import Sequential
from latentmix.models.factors.model import FactorModel
from latentmix.models.kmeans.model import KMeans
from latentmix.models.topics.model import LDA
from latentmix.models.variational import without_posterior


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

    def _rows(self, given: Any, reset: bool = False) -> Any:
        """A checked array, or a data frame as it is. With `reset`, the columns are noted for a new fit."""
        if not reset:
            check_is_fitted(self)
        if (names := column_names(given)) is None:
            return validate_data(
                self,
                inputs.with_gaps_as_nan(given),
                reset=reset,
                dtype=inputs.FLOATS,
                accept_sparse=isinstance(self.model, LDA) and "csr",
                ensure_all_finite="allow-nan" if takes_gaps(self.model) else True,
                ensure_min_samples=2 if reset else 1,
                ensure_min_features=2 if reset and isinstance(self.model, FactorModel) else 1,
            )
        # The fit matches a later frame's columns by name, in any order.
        if reset:
            self._note_columns(names)
        return given

    def _note_columns(self, names: tuple[Any, ...]) -> None:
        """scikit-learn's own check refuses names of which only some are text, although a fit takes them."""
        self.n_features_in_ = len(names)
        vars(self).pop("feature_names_in_", None)
        if all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, object)
