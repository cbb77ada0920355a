"""A model whose rows are independent, each with a continuous latent variable."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from latentmix.data.input.cells import broken_rows, gaps_of
from latentmix.data.layout.rows import Rows
from latentmix.models.base.model import Model
from latentmix.models.base.objective import Totals
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.linalg import inner


class Normal(NamedTuple):
    mean: Float[Array, "rows n"]
    covariance: Float[Array, "rows n n"]


class Inferred(NamedTuple):
    """What is known of a block. Compiled code drops the parts that are not asked for."""

    log_prob: Float[Array, "rows"]
    mean: Float[Array, "n rows"]
    covariance: Float[Array, "n n rows"]
    guesses: Float[Array, "columns rows"]
    """For the missing cells."""

    def undefined_at(self, rows: Bool[Array, "rows"]) -> "Inferred":
        return Inferred(*(jnp.where(jnp.broadcast_to(rows, leaf.shape), jnp.nan, leaf) for leaf in self))


class Inference(NamedTuple):
    infer: Callable[[Rows], Inferred]
    floats_per_row: int


class Continuous(Model):
    _has_components: ClassVar[bool] = False

    def log_prob(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Float[Array, "rows"]:
        """The log-density of each row's observed cells."""
        return self._infer(("log_prob",), params, x, covariates)[0]

    def posterior(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Normal:
        """The `mean` (rows, n) and `covariance` (rows, n, n) of each row's latent variable."""
        return Normal(*self._infer(("mean", "covariance"), params, x, covariates))

    def predict(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Float[Array, "rows n"]:
        """The posterior mean of each row's latent variable."""
        return self._infer(("mean",), params, x, covariates)[0]

    def impute(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Float[Array, "rows columns"]:
        """`x` with each missing cell at its posterior mean, or for a category its posterior mode."""
        return self._with_given_cells(x, self._infer(("guesses",), params, x, covariates)[0])

    def _infer(self, parts: tuple[str, ...], params: Any, x: ArrayLike, covariates: Any) -> list[Array]:
        params, matrix, _ = self._checked_rows(params, x, covariates)
        return _in_blocks(parts, gaps_of(matrix), self, params, matrix)

    @abstractmethod
    def _inference(self, params: Any, gaps: int) -> Inference: ...

    @property
    def _n_components(self) -> int:
        return 1

    def _objective(self, params: Any, rows: Rows) -> Totals:
        infer, floats_per_row = self._inference(params, rows.gaps)

        # A gradient would otherwise keep the temporaries of every row.
        @partial(jax.checkpoint, prevent_cse=False)
        def on_block(block: Rows) -> Totals:
            return Totals(inner(block.weights, infer(block).log_prob, 0), block.weights.sum(keepdims=True))

        return rows.sum(on_block, per_lane=2 * floats_per_row)


@partial(jax.jit, static_argnums=(0, 1))
def _in_blocks(parts: tuple[str, ...], gaps: int, model: Continuous, params: Any, x: Array) -> list[Array]:
    infer, floats_per_row = model._inference(model._to_working(params), gaps)

    def on_block(x: Array) -> list[Array]:
        block = Rows.unweighted(x.T, gaps=gaps)
        found = infer(block).undefined_at(broken_rows(model._violations(block.x), block.x))
        found = found._replace(guesses=block.filled(found.guesses))
        return [jnp.moveaxis(getattr(found, part), -1, 0) for part in parts]

    return map_blocks(on_block, x, floats_per_row)
