"""Inference on new rows of a mixture whose groups each share one component."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.input.groups import Groups
from latentmix.data.layout.rows import Rows
from latentmix.models.base.scoring import Scorer
from latentmix.numerics.batching import is_traced, namespace, to_host
from latentmix.numerics.blocks import block_keys, cut, map_blocks
from latentmix.numerics.compiling import compiled
from latentmix.numerics.devices.segments import segment_sums


def densities_and_priors(scorer: Scorer, block: Rows) -> Float[Array, "rows 2 k"]:
    assert scorer.apart is not None
    return jnp.stack(jnp.broadcast_arrays(*scorer.apart(block))).transpose(2, 0, 1)


class GroupScores(NamedTuple):
    """On the host unless they are traced, so that a new number of groups compiles nothing."""

    log_prob: Float[Array, "groups"]
    posterior: Float[Array, "rows k"]

    @classmethod
    @np.errstate(invalid="ignore", divide="ignore")
    def of(cls, per_row: Float[Array, "rows 2 k"], groups: Groups) -> "GroupScores":
        per_row, xp = to_host(per_row), jnp if is_traced(per_row) else np
        densities, priors = per_row[:, 0], per_row[groups.first_rows, 1]
        if xp is jnp:
            totals: Any = segment_sums(densities, jnp.asarray(groups.of_rows), len(priors))
        else:
            _check_priors(per_row[:, 1], priors[groups.of_rows], groups)
            firsts = np.cumsum(groups.lengths) - groups.lengths
            totals = np.add.reduceat(groups.together(densities), firsts, dtype=float)
        top = (totals + priors).max(1, keepdims=True)
        shares = xp.exp(totals + priors - xp.where(xp.isfinite(top), top, 0))
        log_prob = top[:, 0] + xp.where(xp.isfinite(top[:, 0]), xp.log(shares.sum(1)), 0)
        posterior = (shares / shares.sum(1, keepdims=True))[groups.of_rows]
        return cls(log_prob.astype(per_row.dtype), posterior.astype(per_row.dtype))

    @property
    def labels(self) -> Any:
        xp = namespace(self.posterior)
        return xp.where(xp.isnan(self.posterior[:, 0]), -1, self.posterior.argmax(1)).astype(np.int32)

    def drawn(self, key: Array, groups: Groups) -> Float[Array, "rows k"]:
        """One component for each group, as indicators."""
        of_groups = jnp.asarray(self.posterior[groups.first_rows])
        labels = jax.random.categorical(key, jnp.log(of_groups))[groups.of_rows]
        return jax.nn.one_hot(labels, of_groups.shape[1], dtype=of_groups.dtype) + 0 * self.posterior


@compiled("gaps", is_brief=True)
def fill_blocks(
    key: Any, gaps: int, model: Any, params: Any, x: Array, covariates: Any, resp: Array
) -> Array:
    """`x` with its missing cells guessed under these responsibilities, or with a key drawn."""
    scorer = model._scorer(model._to_working(params), key is None)

    def on_block(arrays: Any) -> Array:
        x, covariates, resp, numbers = cut(jnp.transpose, arrays)
        block = Rows.unweighted(x, covariates=covariates, gaps=gaps)
        if key is None:
            guesses = scorer.fill(block, resp)
        else:
            guesses = scorer.draw(block_keys(key, numbers, 1)[0], block, resp.argmax(0))
        return block.filled(jnp.where(jnp.isnan(resp[:1]), jnp.nan, guesses)).T

    return map_blocks(on_block, (x, covariates, resp, jnp.arange(len(x))), scorer.floats_per_row * (1 + gaps))


def _check_priors(of_rows: np.ndarray, of_groups: np.ndarray, groups: Groups) -> None:
    if (differs := ~np.isclose(of_rows, of_groups, 1e-5, 1e-5, equal_nan=True).all(1)).any():
        group = groups.ids[groups.of_rows[differs.argmax()]]
        raise ValueError(
            f"the covariates of weights_on vary within the group {group!r:.60}, which has one component; "
            "use a summary of each group, such as its mean."
        )
