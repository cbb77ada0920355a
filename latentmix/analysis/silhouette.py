"""The silhouette (Rousseeuw, 1987), block by block."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from latentmix.analysis.arguments import check_concrete
from latentmix.data.frames.reading import check_aligned, header_of_numbers
from latentmix.data.input.arrays import as_matrix, working_dtype
from latentmix.data.input.cells import Violation, summarise_cells
from latentmix.data.input.weights import checked_weights
from latentmix.data.layout.table import pad_rows
from latentmix.numerics.blocks import bucket, map_blocks, power_of_two_above, sum_blocks
from latentmix.numerics.compiling import compiled
from latentmix.numerics.devices.segments import segment_sums
from latentmix.numerics.linalg import einsum
from latentmix.numerics.probability import one_hot, safe_counts
from latentmix.numerics.pytree import listed

_MOST_ROWS = 2**18
_SPARE_ROWS = 256
_FEWEST_SLOTS = 16
_BLOCK = 256
_MISSING = "nan", "<NA>"


def silhouette(x: Any, labels: Any, *, weights: Any = None) -> Float[Array, "rows"]:
    """For each row, (b - a) / max(a, b), from -1 to 1. Its mean is the silhouette score.

    a is the mean Euclidean distance to the other rows of its cluster, and b that to the rows of the nearest
    other. A row alone in its cluster gets zero. The time grows with the square of the rows, and the memory
    only with the rows.

    Args:
        x: (rows, columns), or 1-D for one column, with no missing cell.
        labels: (rows,) numbers or names, of which at least two differ.
        weights: (rows,) as for `fit`. A row of weight zero gets NaN.

    Example:
        >>> import latentmix as lm
        >>> [round(value, 3) for value in lm.silhouette([0, 2, 9], [0, 0, 1]).tolist()]
        [0.778, 0.714, 0.0]
    """
    x, labels, weights = map(listed, (x, labels, weights))
    check_concrete(x, labels, weights)
    check_aligned(x, labels=labels, weights=weights)
    matrix = np.asarray(as_matrix(x))
    dtype, rows = working_dtype(matrix), len(matrix)
    weights = np.asarray(checked_weights(weights, rows, dtype))
    labels, present = np.asarray(labels), weights > 0
    if labels.shape != (rows,):
        raise ValueError(f"labels must have shape ({rows},), one for each row, not {labels.shape}.")
    if present.sum() > _MOST_ROWS:
        raise ValueError(
            f"silhouette compares all pairs, and takes at most {_MOST_ROWS:,} rows; pass a sample."
        )
    summarise_cells(matrix, present, jax.tree_util.Partial(_incomplete), "x", header_of_numbers(x))
    unknown = present & np.array([label is None or str(label) in _MISSING for label in labels.tolist()])
    if unknown.any():
        raise ValueError(f"labels is missing at row {unknown.argmax()}; drop such rows.")
    clusters, labels = np.unique(labels[present], return_inverse=True)
    if len(clusters) < 2:
        raise ValueError("the silhouette needs at least two clusters, but labels has one.")

    # The silhouette does not change under a shift or a common scale, so the rows are centred and scaled in
    # float64, before the cast can lose digits.
    matrix, weights = matrix[present].astype(float), weights[present]
    matrix = matrix - np.median(matrix, 0)
    matrix = (matrix / (np.abs(matrix).max() or 1)).astype(dtype)
    own = np.ones_like(weights) if (weights == np.round(weights)).all() else weights
    padded = (
        pad_rows(array, bucket(len(matrix), _SPARE_ROWS))
        for array in (matrix, labels.astype(np.int32), weights, own)
    )
    values = np.full(rows, np.nan, dtype)
    slots = max(power_of_two_above(len(clusters)), _FEWEST_SLOTS)
    values[present] = np.asarray(_silhouette(slots, *padded))[: len(matrix)]
    return jax.device_put(values)


def _incomplete(x: Any) -> list[Violation]:
    return [Violation(x != x, "the silhouette cannot take missing cells, so drop such rows or impute them")]


@compiled("k")
def _silhouette(k: int, x: Array, labels: Int[Array, "rows"], weights: Array, own: Array) -> Array:
    """`own` is the weight of a row itself, which for a frequency leaves its copies."""
    sizes, others = segment_sums(weights, labels, k), (x.T, labels, weights)

    def of_block(block: tuple[Array, Array, Array]) -> Array:
        points, clusters, own = block

        def totals_to(part: tuple[Array, Array, Array], fresh: Array) -> Float[Array, "k points"]:
            x, labels, weights = part
            distances = jnp.sqrt(((points[:, :, None] - x[None]) ** 2).sum(1))
            return einsum(
                "kn,pn->kp", one_hot(labels, k, x.dtype) * jnp.where(fresh, weights, 0)[None], distances
            )

        totals, is_own = sum_blocks(totals_to, others, points.size + k), one_hot(clusters, k, bool)
        company = sizes[clusters] - own
        within = jnp.where(is_own, totals, 0).sum(0) / safe_counts(company)
        means = totals / safe_counts(sizes)[:, None]
        nearest = jnp.where(is_own | (sizes == 0)[:, None], jnp.inf, means).min(0)
        return jnp.where(company > 0, (nearest - within) / safe_counts(jnp.maximum(nearest, within)), 0)

    return map_blocks(of_block, (x, labels, own), 2**27 // _BLOCK)
