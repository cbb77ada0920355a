"""A model whose rows are independent, each with a continuous latent variable."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from latentmix.data.input.arrays import checked_key
from latentmix.data.input.cells import broken_rows, gaps_of
from latentmix.data.layout.rows import Rows
from latentmix.data.layout.table import in_bucket
from latentmix.models.base.input import checked_rows, with_given_cells, with_headers
from latentmix.models.base.model import Model
from latentmix.models.base.objective import Totals
from latentmix.numerics.blocks import block_keys, map_blocks
from latentmix.numerics.compiling import compiled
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
    draw: Callable[[Array, Rows], Float[Array, "columns rows"]]
    """From a key and a block, to a draw of each missing cell."""


class Continuous(Model):
    def log_prob(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Float[Array, "rows"]:
        """The log-density of each row's observed cells."""
        return inferred(self, ("log_prob",), params, x, covariates)[0]

    def posterior(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Normal:
        """The `mean` (rows, n) and `covariance` (rows, n, n) of each row's latent variable."""
        return Normal(*inferred(self, ("mean", "covariance"), params, x, covariates))

    def predict(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Float[Array, "rows n"]:
        """The posterior mean of each row's latent variable."""
        return inferred(self, ("mean",), params, x, covariates)[0]

    def impute(
        self, params: Any, x: ArrayLike, *, covariates: Any = None, key: Array | None = None
    ) -> Float[Array, "rows columns"]:
        """`x` with each missing cell at its posterior mean, or for a category its mode; with `key`, drawn."""
        return imputed(self, params, x, covariates, key)

    @abstractmethod
    def _inference(self, params: Any, gaps: int) -> Inference: ...


def marginal_totals(model: Any, params: Any, rows: Rows) -> Totals:
    infer, floats_per_row, _ = model._inference(params, rows.gaps)

    # A gradient would otherwise keep the temporaries of every row.
    @partial(jax.checkpoint, prevent_cse=False)
    def on_block(block: Rows) -> Totals:
        return Totals(inner(block.weights, infer(block).log_prob, 0), block.weights.sum(keepdims=True))

    return rows.sum(on_block, per_lane=2 * floats_per_row)


def imputed(model: Any, params: Any, x: ArrayLike, covariates: Any, key: Array | None) -> Array:
    key = None if key is None else checked_key(key)
    return with_given_cells(model, x, inferred(model, ("guesses",), params, x, covariates, key)[0])


def inferred(
    model: Any, parts: tuple[str, ...], params: Any, x: ArrayLike, covariates: Any, key: Array | None = None
) -> list[Array]:
    """Some fields of `Inferred`, for all rows, from a model with an `_inference`. A key draws the guesses."""
    params, matrix, _ = checked_rows(model, params, x, covariates)
    if grid := model._objective.grid:
        model = grid.refined(params)
    model = with_headers(model, None)
    return in_bucket(partial(_in_blocks, parts, gaps_of(matrix), key, model, params), matrix)


@compiled("parts", "gaps", is_brief=True)
def _in_blocks(
    parts: tuple[str, ...], gaps: int, key: Array | None, model: Any, params: Any, x: Array
) -> list[Array]:
    infer, floats_per_row, draw = model._inference(model._to_working(params), gaps)

    def on_block(arrays: tuple[Array, Array]) -> list[Array]:
        block = Rows.unweighted(arrays[0].T, gaps=gaps)
        found = infer(block)
        if key is not None:
            drawn = draw(block_keys(key, arrays[1], 1)[0], block)
            found = found._replace(guesses=jnp.where(jnp.isnan(found.guesses), jnp.nan, drawn))
        found = found.undefined_at(broken_rows(model._inputs.violations(block.x), block.x))
        found = found._replace(guesses=block.filled(found.guesses))
        return [jnp.moveaxis(getattr(found, part), -1, 0) for part in parts]

    return map_blocks(on_block, (x, jnp.arange(len(x))), floats_per_row)
