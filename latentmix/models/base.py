"""What the driver asks of a model, and the pure methods that every model offers its users.

As for families, parameters have a published form and a working form. The driver's part of a model,
whose names start with an underscore, takes the working form. It is internal and may change.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from latentmix.data.arrays import as_matrix, checked_count, checked_key, working_dtype
from latentmix.data.columns import Columns
from latentmix.data.rows import Rows
from latentmix.data.table import cast, check_width
from latentmix.families.base import Change, Cost
from latentmix.models.diagnostics import Diagnostics
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.probability import first_minimum, one_hot
from latentmix.numerics.pytree import Record

MOST_COMPONENTS = 2**20

Assignment = Callable[[Array], Float[Array, "k rows"]]
"""From a block of some per-row array to responsibilities."""


class Scorer(NamedTuple):
    """Exact inference on a block of rows, (columns, rows), at given parameters."""

    scores: Callable[[Array], Float[Array, "k rows"]]
    """Higher for a better component."""
    assign: Callable[[Float[Array, "k rows"]], tuple[Float[Array, "k rows"], Float[Array, "rows"]]]
    """From scores to responsibilities, and each row's term of the objective."""
    floats_per_row: int


class Model(Record, ABC):
    """An immutable description of a model. It holds no fitted state.

    The public methods are pure: they check shapes but not values, and work under `jit`, `vmap`
    and `grad`. `x` is (rows, columns), or 1-D for one column.
    """

    _has_likelihood: ClassVar[bool] = True

    def log_prob(self, params: Any, x: ArrayLike) -> Float[Array, "rows"]:
        """The log-density of each row."""
        self._require_likelihood("log_prob")
        return self._score(_log_prob, params, x)

    def posterior(self, params: Any, x: ArrayLike) -> Float[Array, "rows k"]:
        """The probability of each component, for each row."""
        return self._score(_posterior, params, x)

    def predict(self, params: Any, x: ArrayLike) -> Int[Array, "rows"]:
        """The most probable component of each row, or -1 where that cannot be computed."""
        return self._score(_predict, params, x)

    def sample(self, key: Array, params: Any, n: int) -> tuple[Float[Array, "n columns"], Int[Array, "n"]]:
        """Draw `n` independent rows, and the component of each."""
        self._require_likelihood("sample")
        params, _ = self._checked_params(params, "params")
        return _sample(checked_key(key), self, params, checked_count(n, "n", 0, 2**31 - 1))

    def _score(self, function: Callable[..., Any], params: Any, x: ArrayLike) -> Array:
        params, n_columns = self._checked_params(params, "params")
        matrix = as_matrix(x)
        check_width(matrix, n_columns)
        return _score_blocks(function, self, params, cast(matrix, jax.tree.leaves(params)[0].dtype))

    def _checked_params(self, params: Any, path: str, dtype: Any = None) -> tuple[Any, int]:
        """Published parameters in one floating-point type, and their number of columns."""
        params, n_columns = self._as_params(params, path)
        if dtype is None:
            dtype = jnp.result_type(*map(working_dtype, jax.tree.leaves(params)))
        return jax.tree.map(lambda leaf: cast(leaf, dtype), params), n_columns

    def _require_likelihood(self, member: str) -> None:
        if not self._has_likelihood:
            raise ValueError(
                f"{member} is undefined for {type(self).__name__}, which is not a probability model; "
                'use lm.Mixture(lm.Gaussian("spherical"), k).'
            )

    # Description

    @property
    @abstractmethod
    def _n_components(self) -> int: ...

    @abstractmethod
    def _n_parameters(self, n_columns: int) -> int: ...

    @abstractmethod
    def _cost(self, n_columns: int) -> Cost: ...

    @abstractmethod
    def _as_params(self, params: Any, path: str) -> tuple[Any, int]:
        """Published parameters as arrays of the right shapes, and their number of columns."""

    @abstractmethod
    def _check_values(self, params: Any, path: str) -> None:
        """Refuse published parameters outside their domain, where their values are known."""

    @abstractmethod
    def _resolve(self, columns: Columns) -> Self: ...

    @abstractmethod
    def _to_working(self, params: Any) -> Any: ...

    @abstractmethod
    def _publish(self, params: Any) -> Any: ...

    # Starts

    @abstractmethod
    def _start(self, key: Array, index: Int[Array, ""], sample: Rows) -> Any:
        """Start number `index`. A model may vary its kind of start with it, the most reliable first."""

    @abstractmethod
    def _from_partition(self, rows: Rows, labels: Int[Array, "rows"]) -> Any: ...

    def _refit(self, params: Any, rows: Rows, labels: Int[Array, "rows"]) -> Any:
        """The best parameters for a partition, from any others.

        The first pass finds where the components are, so that the second is free of cancellation.
        """
        assign = partial(one_hot, k=self._n_components, dtype=rows.x.dtype)
        return jax.lax.fori_loop(
            0,
            2,
            lambda _, params: self._maximize(params, self._collect(params, rows, assign, labels)),
            params,
        )

    # Steps

    @abstractmethod
    def _expect(self, params: Any, rows: Rows, fast: bool) -> tuple[Float[Array, ""], Any]:
        """The E-step: the objective, and additive statistics with a field `counts`."""

    @abstractmethod
    def _fast_error(self, params: Any) -> Float[Array, ""]:
        """An estimate of the error of `_expect(..., fast=True)` in the objective per unit weight."""

    @abstractmethod
    def _collect(self, params: Any, rows: Rows, assign: Assignment, per_row: Array) -> Any:
        """Statistics under responsibilities that come from outside."""

    @abstractmethod
    def _maximize(self, params: Any, statistics: Any) -> Any:
        """The M-step. It need only improve the expected objective."""

    def _revive(self, params: Any, statistics: Any, sample: Rows) -> Any:
        """Put components that have lost all rows to use, where that cannot lower the objective."""
        return params

    @abstractmethod
    def _changes(self, old: Any, new: Any) -> list[Change]: ...

    @abstractmethod
    def _diagnose(self, params: Any, counts: Float[Array, "k"], row_weight: Float[Array, ""]) -> Diagnostics:
        """Judge the components, when a weight of `row_weight` counts as one row."""

    # Inference

    @abstractmethod
    def _scorer(self, params: Any) -> Scorer: ...

    def _sample(self, key: Array, params: Any, n: int) -> tuple[Array, Array]:
        raise TypeError(f"{type(self).__name__} cannot draw samples.")


def _log_prob(scorer: Scorer, x: Array) -> Array:
    return scorer.assign(scorer.scores(x))[1]


def _posterior(scorer: Scorer, x: Array) -> Array:
    return scorer.assign(scorer.scores(x))[0].T


def _predict(scorer: Scorer, x: Array) -> Array:
    labels, lowest = first_minimum(-scorer.scores(x))
    return jnp.where(jnp.isfinite(lowest), labels, -1)


@partial(jax.jit, static_argnums=0)
def _score_blocks(function: Callable[[Scorer, Array], Array], model: Model, params: Any, x: Array) -> Array:
    scorer = model._scorer(model._to_working(params))
    return map_blocks(lambda block: function(scorer, block.T), x, scorer.floats_per_row)


@partial(jax.jit, static_argnums=3)
def _sample(key: Array, model: Model, params: Any, n: int) -> tuple[Array, Array]:
    return model._sample(key, model._to_working(params), n)
