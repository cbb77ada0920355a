"""K-means on rows with missing cells: a distance is taken over the cells that a row has."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows
from latentmix.models.kmeans.lloyd import Residuals
from latentmix.numerics.linalg import einsum
from latentmix.numerics.probability import first_minimum, one_hot, safe_counts


def residuals(centers: Float[Array, "k d"], rows: Rows) -> Residuals:
    def on_block(block: Rows) -> tuple[Residuals, Array]:
        differences = offsets(centers, block)
        labels, lowest = first_minimum((differences**2).sum(1))
        members = one_hot(labels, len(centers), lowest.dtype) * block.weights[None]
        first, squares = (members[:, None] * differences).sum(2), einsum("kn,n->k", members, lowest)
        return Residuals(members.sum(1), first, squares), einsum("kn,dn->kd", members, block.observed)

    (counts, first, squares), observed = rows.sum(on_block, per_lane=2 * centers.size)
    # Scaled so that the M-step moves each coordinate to the mean of its observed cells.
    return Residuals(counts, first * counts[:, None] / safe_counts(observed), squares)


def offsets(centers: Float[Array, "k d"], block: Rows) -> Float[Array, "k d rows"]:
    differences = block.filled()[None] - centers[:, :, None]
    return jnp.where(block.missing[None], 0, differences) if block.gaps else differences
