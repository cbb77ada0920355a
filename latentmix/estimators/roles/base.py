"""What the estimators that can choose their own model share."""

from typing import Any

import numpy as np

from latentmix.data.frames.header import named
from latentmix.data.input.arrays import checked_count, read
from latentmix.estimators import inputs
from latentmix.estimators.base import ModelEstimator, model_of_rows
from latentmix.families.custom.family import Family
from latentmix.families.discrete.categorical import Categorical
from latentmix.fitting.checks import MOST_ITERATIONS, checked_restarts
from latentmix.fitting.request import Request
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import Model
from latentmix.models.mixture.model import Mixture
from latentmix.parameters.fixed import NOTHING


class Role(ModelEstimator):
    restarts: Any
    max_iter: int
    random_state: Any

    def _given_model(self) -> Model | None:
        """`model` once it is checked. A family alone stands for one component."""
        if self.model is None:
            return None
        name = type(self).__name__
        model = model_of_rows(Mixture(self.model, 1) if isinstance(self.model, Family) else self.model)
        supported(model._density, name)
        if model._inputs.uses_covariates or model._inputs.documents:
            raise ValueError(
                f"{name} needs a density of a row's cells alone, which {model} is not; use Estimator."
            )
        return model

    def _request(self, model: Any, x: Any) -> Request:
        """The arguments are checked here, as the fit of a default model may not read them."""
        checked_count(self.max_iter, "max_iter", 0, MOST_ITERATIONS)
        checked_restarts(self.restarts, Mixture(Categorical(), 1), None, None, NOTHING)
        return Request(
            inputs.drawn_key(self.random_state), model, x, restarts=self.restarts, max_iter=self.max_iter
        )

    def _note_guesses(self, x: Any, model: Any) -> None:
        """Note the values of each column of numbers that only a default model took for two categories.

        The user declared no such thing, so a later row may hold any other number there.
        """
        self._guessed_codes: dict[int, np.ndarray] = {}
        if self.model is None:
            matrix, header = read(x, model._inputs.column_names)
            for family, columns in model.family._placed(matrix.shape[1]):
                for at in columns if isinstance(family, Categorical) else ():
                    if header is None or not (header.categories[at] or header.declared_codes(at)):
                        self._guessed_codes[at] = np.unique(matrix[:, at])

    def _cells(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """New rows in the fit's columns and codes, and which cells are NaN for not being a guessed code."""
        fit, (matrix, header) = self._any_fit, read(x, self._any_fit.columns, "X")
        strays = np.zeros(matrix.shape, bool)
        for at, codes in self._guessed_codes.items():
            if matrix.shape[1] == fit._n_columns and (header is None or header.categories[at] is None):
                strays[:, at] = np.isfinite(matrix[:, at]) & ~np.isin(matrix[:, at], codes)
        if strays.any():
            matrix = np.where(strays, np.nan, matrix)
        cells = fit._checked_rows(named(matrix, header), self._unknown)
        return np.array(cells, np.promote_types(cells.dtype, fit._dtype)), strays
