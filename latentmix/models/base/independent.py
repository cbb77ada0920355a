"""A model whose rows are independent, each with one discrete latent variable."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from jaxtyping import Array, ArrayLike, Float, Int

from latentmix.data.input.cells import gaps_of
from latentmix.data.layout.rows import Rows
from latentmix.models.base import objective, scoring
from latentmix.models.base.model import Model


class Independent(Model):
    def log_prob(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Float[Array, "rows"]:
        """The log-density of each row's observed cells."""
        self._require_likelihood("log_prob")
        return self._score(scoring.log_prob, params, x, covariates)

    def posterior(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Float[Array, "rows k"]:
        """The probability of each component, for each row."""
        return self._score(scoring.posterior, params, x, covariates)

    def predict(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Int[Array, "rows"]:
        """The most probable component of each row, or -1 where that cannot be computed."""
        return self._score(scoring.predict, params, x, covariates)

    def impute(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Float[Array, "rows columns"]:
        """`x` with each missing cell at its posterior mean, or for a category its posterior mode."""
        self._require_likelihood("impute")
        return self._with_given_cells(x, self._score(scoring.impute, params, x, covariates))

    def _score(self, function: Callable[..., Any], params: Any, x: ArrayLike, covariates: Any) -> Array:
        params, matrix, covariates = self._checked_rows(params, x, covariates)
        return scoring.score_blocks(
            function, gaps_of(matrix), self._with_headers(None), params, matrix, covariates
        )

    @abstractmethod
    def _joint(self, params: Any) -> objective.Joint: ...

    def _objective(self, params: Any, rows: Rows) -> objective.Totals:
        return objective.totals(self._joint(params), rows)

    def _expected_gain(self, params: Any, reference: Any, rows: Rows) -> tuple[Array, objective.Totals]:
        return objective.expected_gain(self._joint(params), self._joint(reference), rows)

    def _terms(self, params: Any, rows: Rows, given: Array | None) -> objective.Terms:
        return objective.terms(self._joint(params), rows, given)

    @abstractmethod
    def _scorer(self, params: Any) -> scoring.Scorer: ...

    def _predictive(self, params: Any) -> scoring.Scorer:
        """The density of a new row, where that differs from what the E-step uses."""
        return self._scorer(params)
