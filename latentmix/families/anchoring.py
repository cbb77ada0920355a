"""Exact kernels at the price of a few matrix products.

Each row is written as its likeliest component's mean plus a residual. Products with the residuals are
small, so they do not cancel, and what is large depends on pairs of components alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.linalg import einsum, inner
from latentmix.numerics.probability import first_minimum, one_hot


class Anchored(NamedTuple):
    means: Float[Array, "k d"]
    members: Float[Array, "k rows"]
    """One at each row's anchor."""
    anchors: Float[Array, "d rows"]

    @classmethod
    def of(cls, means: Float[Array, "k d"], rough_scores: Float[Array, "k rows"]) -> "Anchored":
        labels, _ = first_minimum(-jax.lax.stop_gradient(rough_scores))
        members = one_hot(labels, len(means), means.dtype)
        return cls(means, members, einsum("kd,kn->dn", means, members))

    def slopes(
        self, natural: Float[Array, "k d"], residuals: Float[Array, "d rows"]
    ) -> Float[Array, "k rows"]:
        """(natural[k] - natural[anchor]) . residual, which is exactly zero at the anchor."""
        products = einsum("kd,dn->kn", natural, residuals)
        return products - inner(products, self.members, 0, keepdims=True)

    def pairs(self, table: Float[Array, "k anchor"]) -> Float[Array, "k rows"]:
        return einsum("kj,jn->kn", table, self.members)

    def centred_sums(
        self, resp: Float[Array, "k rows"], residuals: Float[Array, "d rows"]
    ) -> Float[Array, "k d"]:
        """The weighted sums of the rows less each component's own mean."""
        strays = einsum("kn,jn->kj", resp * (1 - self.members), self.members)
        about = self.means - self.means[:1]
        moves = einsum("kj,jd->kd", strays, about) - strays.sum(1, keepdims=True) * about
        return einsum("kn,dn->kd", resp, residuals) + moves


def pairwise(
    function: Callable[[Array, Array], Array], means: Float[Array, "k d"]
) -> Float[Array, "k anchor"]:
    """The sums over columns of `function(anchor's mean, component's mean)`."""
    return map_blocks(lambda block: function(means[None], block[:, None]).sum(2), means, 64 * means.size)
