"""K-means on rows with missing cells: a distance is taken over the cells that a row has."""

from typing import Any, ClassVar, final

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.cells import Violation
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Fast
from latentmix.models.base.objective import Joint
from latentmix.models.base.scoring import Scorer
from latentmix.models.kmeans.lloyd import Residuals
from latentmix.models.kmeans.model import Centroids
from latentmix.numerics.linalg import einsum
from latentmix.numerics.probability import first_minimum, one_hot, safe_counts


@final
class KMeansWithGaps(Centroids):
    """The estimator's model. It is for rows in memory only, as its statistics do not add up over parts."""

    _has_fast_kernel: ClassVar[bool] = False

    def _violations(self, x: Any) -> list[Violation]:
        return []

    def _stand_in(self, rows: Rows, columns: Columns, size: int) -> Rows:
        """Seeds and moves need whole rows."""
        sample = super()._stand_in(rows, columns, size)
        return sample._replace(x=sample.filled(columns.centre[:, None]), gaps=0)

    def _expect(self, params: Any, rows: Rows, fast: Fast) -> tuple[Array, Residuals]:
        def on_block(block: Rows) -> tuple[Residuals, Array]:
            offsets = _offsets(params.centers, block)
            labels, lowest = first_minimum((offsets**2).sum(1))
            members = one_hot(labels, self.k, lowest.dtype) * block.weights[None]
            first, squares = (members[:, None] * offsets).sum(2), einsum("kn,n->k", members, lowest)
            return Residuals(members.sum(1), first, squares), einsum("kn,dn->kd", members, block.observed)

        (counts, first, squares), observed = rows.sum(on_block, per_lane=2 * params.centers.size)
        # Scaled so that the M-step moves each coordinate to the mean of its observed cells.
        return -squares.sum(), Residuals(counts, first * counts[:, None] / safe_counts(observed), squares)

    def _joint(self, params: Any) -> Joint:
        joint = super()._joint(params)
        return joint._replace(scores=lambda block: -(_offsets(params.centers, block) ** 2).sum(1))

    def _scorer(self, params: Any) -> Scorer:
        scores, assign, floats_per_row = self._joint(params)
        return Scorer(scores, assign, lambda block, _: block.x, floats_per_row)


def _offsets(centers: Float[Array, "k d"], block: Rows) -> Float[Array, "k d rows"]:
    offsets = block.filled()[None] - centers[:, :, None]
    return jnp.where(block.missing[None], 0, offsets) if block.gaps else offsets
