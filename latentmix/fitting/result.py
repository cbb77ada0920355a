"""The result of a fit."""

from collections.abc import Callable
from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.arrays import Names, column_names
from latentmix.data.table import bucket, pad_rows, scoring_matrix
from latentmix.fitting.summary import summarise_fit
from latentmix.models.base import Model
from latentmix.models.diagnostics import Diagnostics
from latentmix.numerics.batching import is_traced
from latentmix.numerics.pytree import Record, static


@final
class Fit(Record, repr=False, eq=False):
    """A fitted model, as returned by `fit`. It is a pytree.

    The methods check their input, then call the model's pure method of the same name. They take
    arrays, lists and data frames; if the fit and the new data both have column names, columns are
    matched by name.

    Attributes:
        model: the model, with what it learned of the columns.
        params: its parameters, in the data's own units.
        objective: what was maximised, as a total: the log-likelihood, or minus the inertia for k-means.
        trace: (max_iter,) the objective after each step, valid up to `n_iter` and level after.
        n_iter: the number of steps that the winning start took.
        converged: whether it met `tol`.
        restart_objectives: (restarts,) the last objective of each start.
        diagnostics: each component's effective count, and what degenerated.
    """

    model: Model
    params: Any
    objective: Float[Array, ""]
    trace: Float[Array, "max_iter"]
    n_iter: Int[Array, ""]
    converged: Bool[Array, ""]
    restart_objectives: Float[Array, "restarts"]
    diagnostics: Diagnostics
    _total_weight: Float[Array, ""]
    _n_columns: int = static()
    _column_names: Names = static()

    @property
    def log_likelihood(self) -> Float[Array, ""]:
        """The weighted total over the rows, with every constant included."""
        self.model._require_likelihood("log_likelihood")
        return self.objective

    @property
    def n_parameters(self) -> int:
        """The number of free parameters."""
        return self.model._n_parameters(self._n_columns)

    @property
    def aic(self) -> Float[Array, ""]:
        """-2 log_likelihood + 2 n_parameters. Lower is better."""
        self.model._require_likelihood("aic")
        return -2 * self.log_likelihood + 2 * self.n_parameters

    @property
    def bic(self) -> Float[Array, ""]:
        """-2 log_likelihood + n_parameters log(total weight). Lower is better."""
        self.model._require_likelihood("bic")
        return -2 * self.log_likelihood + self.n_parameters * jnp.log(self._total_weight)

    def log_prob(self, x: Any) -> Float[Array, "rows"]:
        """The log-density of each row."""
        return self._score(self.model.log_prob, x)

    def posterior(self, x: Any) -> Float[Array, "rows k"]:
        """The probability of each component, for each row."""
        return self._score(self.model.posterior, x)

    def predict(self, x: Any) -> Int[Array, "rows"]:
        """The most probable component of each row."""
        return self._score(self.model.predict, x)

    def sample(self, key: Array, n: int) -> tuple[Float[Array, "n columns"], Int[Array, "n"]]:
        """Draw `n` independent rows, and the component of each."""
        self._require_single()
        return self.model.sample(key, self.params, n)

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if is_traced(leaves) or not all(hasattr(leaf, "__array__") for leaf in leaves):
            return f"Fit of {self.model} (abstract)"
        return summarise_fit(self, self._n_columns, self._total_weight, self._column_names)

    def _score(self, method: Callable[[Any, Any], Array], x: Any) -> Array:
        self._require_single()
        matrix = scoring_matrix(x, self.objective.dtype, self._n_columns, self._column_names, column_names(x))
        rows = len(matrix)
        if is_traced(matrix) or bucket(rows) == rows:
            return method(self.params, matrix)
        return method(self.params, pad_rows(matrix, bucket(rows), "edge"))[:rows]

    def _require_single(self) -> None:
        if self.objective.ndim:
            raise ValueError(
                f"this Fit is a batch of shape {self.objective.shape}; call its methods under jax.vmap, "
                "or take one fit with jax.tree.map(lambda leaf: leaf[i], fits)."
            )
