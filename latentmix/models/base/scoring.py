"""Inference on many rows, block by block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from latentmix.data.layout.rows import Rows
from latentmix.numerics.batching import namespace
from latentmix.numerics.blocks import block_keys, cut, map_blocks
from latentmix.numerics.compiling import compiled
from latentmix.numerics.probability import first_minimum


class Scorer(NamedTuple):
    """Exact inference on a block of rows at given parameters."""

    scores: Callable[[Rows], Float[Array, "k rows"]]
    """Higher for a better component."""
    assign: Callable[[Float[Array, "k rows"]], tuple[Float[Array, "k rows"], Float[Array, "rows"]]]
    """From scores to responsibilities and log-densities."""
    fill: Callable[[Rows, Float[Array, "k rows"]], Float[Array, "columns rows"]]
    """From a block and its responsibilities to the best guess of each missing cell."""
    floats_per_row: int
    labels: Callable[[Rows], Int[Array, "rows"]] | None = None
    """Each row's best component or -1, where that can be found without the scores."""
    draw: Callable[[Array, Rows, Int[Array, "rows"]], Float[Array, "columns rows"]] | None = None
    """From a key, a block and its components, to a draw of each missing cell."""
    apart: Callable[[Rows], tuple[Float[Array, "k rows"], Float[Array, "k #rows"]]] | None = None
    """For a mixture, the two terms of the scores: the components' log-densities and their log weights."""


def _assigned(scorer: Scorer, block: Rows) -> tuple[Array, Array]:
    # XLA's CPU code for `max` and `exp` can lose a NaN, so none goes through them.
    scores = scorer.scores(block)
    undefined = jnp.isnan(scores).any(0)
    resp, densities = scorer.assign(jnp.where(undefined[None], 0, scores))
    return jnp.where(undefined[None], jnp.nan, resp), jnp.where(undefined, jnp.nan, densities)


def log_prob(scorer: Scorer, block: Rows) -> Array:
    return _assigned(scorer, block)[1]


def posterior(scorer: Scorer, block: Rows) -> Array:
    return _assigned(scorer, block)[0].T


def entropy(scorer: Scorer, block: Rows) -> Array:
    return entropies(posterior(scorer, block))


def entropies(probs: Any) -> Any:
    xp = namespace(probs)
    return xp.abs((probs * xp.log(xp.where(probs > 0, probs, 1))).sum(1))


def predict(scorer: Scorer, block: Rows) -> Array:
    if scorer.labels is not None:
        return scorer.labels(block)
    labels, lowest = first_minimum(-scorer.scores(block))
    return jnp.where(jnp.isfinite(lowest), labels, -1)


def impute(scorer: Scorer, block: Rows) -> Array:
    if not block.gaps:
        return block.x.T
    resp, densities = _assigned(scorer, block)
    return block.filled(jnp.where(jnp.isfinite(densities)[None], scorer.fill(block, resp), jnp.nan)).T


@compiled("function", "gaps", is_brief=True)
def score_blocks(
    function: Callable[[Scorer, Rows], Array], gaps: int, model: Any, params: Any, x: Array, covariates: Any
) -> Array:
    scorer = model._scorer(model._to_working(params), function in (log_prob, impute))

    def on_block(arrays: Any) -> Array:
        x, covariates = cut(jnp.transpose, arrays)
        return function(scorer, Rows.unweighted(x, covariates=covariates, gaps=gaps))

    # Imputing needs as much memory as the kernel for missing cells. Scoring needs no allowance for that, as
    # the kernel then takes smaller blocks of its own.
    return map_blocks(
        on_block, (x, covariates), scorer.floats_per_row * (1 + gaps if function is impute else 1)
    )


@compiled("gaps", is_brief=True)
def draw_blocks(key: Array, gaps: int, model: Any, params: Any, x: Array, covariates: Any) -> Array:
    """`x` with its missing cells drawn from their joint posterior."""
    scorer = model._scorer(model._to_working(params), False)

    def on_block(arrays: Any) -> Array:
        x, covariates, numbers = cut(jnp.transpose, arrays)
        block, keys = Rows.unweighted(x, covariates=covariates, gaps=gaps), block_keys(key, numbers, 2)
        resp, densities = _assigned(scorer, block)
        drawn = scorer.draw(keys[0], block, jax.random.categorical(keys[1], jnp.log(resp), 0))
        return block.filled(jnp.where(jnp.isfinite(densities)[None], drawn, jnp.nan)).T

    return map_blocks(on_block, (x, covariates, jnp.arange(len(x))), scorer.floats_per_row * (1 + gaps))
