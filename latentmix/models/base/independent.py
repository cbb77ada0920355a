"""A model whose rows are independent, each with one discrete latent variable."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, ArrayLike, Float, Int

from latentmix.data.input.arrays import checked_key, numeric_array
from latentmix.data.input.cells import gaps_of
from latentmix.data.input.groups import lengths_or_groups
from latentmix.data.input.sparse import SparseMatrix, as_sparse
from latentmix.data.layout.table import in_bucket, sparse_in_bucket
from latentmix.models.base import objective, scoring
from latentmix.models.base.abilities import Gradients, supported
from latentmix.models.base.grouped_scoring import GroupScores, densities_and_priors, fill_blocks
from latentmix.models.base.input import checked_rows, joined_sequences, with_given_cells, with_headers
from latentmix.models.base.model import Model


class Independent(Model):
    def log_prob(self, params: Any, x: ArrayLike, *, covariates: Any = None, groups: Any = None) -> Array:
        """The log-density of each row's observed cells, or each group's, in order of first appearance."""
        supported(self._density, "log_prob")
        if groups is not None:
            return jax.device_put(self._of_groups(params, x, covariates, groups).log_prob)
        return self._score(scoring.log_prob, params, x, covariates)

    def posterior(
        self, params: Any, x: ArrayLike, *, covariates: Any = None, groups: Any = None
    ) -> Float[Array, "rows k"]:
        """The probability of each component, for each row."""
        if groups is not None:
            return jax.device_put(self._of_groups(params, x, covariates, groups).posterior)
        return self._score(scoring.posterior, params, x, covariates)

    def predict(
        self, params: Any, x: ArrayLike, *, covariates: Any = None, groups: Any = None
    ) -> Int[Array, "rows"]:
        """The most probable component of each row, or -1 where that cannot be computed."""
        if groups is not None:
            return jax.device_put(self._of_groups(params, x, covariates, groups).labels)
        return self._score(scoring.predict, params, x, covariates)

    def impute(
        self,
        params: Any,
        x: ArrayLike,
        *,
        covariates: Any = None,
        groups: Any = None,
        key: Array | None = None,
    ) -> Float[Array, "rows columns"]:
        """`x` with each missing cell at its posterior mean, or for a category its mode; with `key`, drawn."""
        supported(self._density, "impute")
        if key is None and groups is None:
            return with_given_cells(self, x, self._score(scoring.impute, params, x, covariates))
        key, groups = None if key is None else checked_key(key), lengths_or_groups(x, None, groups)
        params, matrix, covariates = checked_rows(self, params, x, covariates)
        arguments, per_row = (key, gaps_of(matrix), with_headers(self, None), params), [matrix, covariates]
        if groups is not None:
            scores = self._of_groups(params, matrix, covariates, groups)
            per_row.append(
                scores.posterior if key is None else scores.drawn(jax.random.fold_in(key, 2**31 - 1), groups)
            )
        fill = partial(scoring.draw_blocks if groups is None else fill_blocks, *arguments)
        return with_given_cells(self, x, in_bucket(fill, *per_row) if gaps_of(matrix) else matrix)

    def _entropy(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Float[Array, "rows"]:
        return self._score(scoring.entropy, params, x, covariates)

    def _of_groups(self, params: Any, x: Any, covariates: Any, groups: Any) -> GroupScores:
        _, groups = joined_sequences(self, x, lengths_or_groups(x, None, groups))
        per_row = self._score(densities_and_priors, params, x, covariates)
        groups.check_rows(len(per_row))
        return GroupScores.of(per_row, groups)

    def _score(self, function: Callable[..., Any], params: Any, x: ArrayLike, covariates: Any) -> Array:
        x = numeric_array(x, "x") if function is scoring.impute and isinstance(x, SparseMatrix) else x
        x = as_sparse(x, self._inputs.takes_sparse and function is not scoring.impute)
        params, matrix, covariates = checked_rows(self, params, x, covariates)
        if isinstance(matrix, SparseMatrix):
            score = partial(scoring.score_blocks, function, 0, with_headers(self, None), params)
            return sparse_in_bucket(score, matrix, covariates, jax.tree.leaves(params)[0].dtype)
        score = partial(scoring.score_blocks, function, gaps_of(matrix), with_headers(self, None), params)
        return in_bucket(score, matrix, covariates)

    @abstractmethod
    def _scorer(self, params: Any, is_predictive: bool) -> scoring.Scorer:
        """`is_predictive` if it is for the density of a new row, rather than for its component."""


def gradients_of(joint: Callable[[Any], objective.Joint], apply_step: Any, **others: Any) -> Gradients:
    """For a model whose objective follows from the joint density of a row and its component."""
    return Gradients(
        lambda params, rows: objective.totals(joint(params), rows),
        apply_step,
        lambda params, reference, rows: objective.expected_gain(joint(params), joint(reference), rows),
        **others,
    )
