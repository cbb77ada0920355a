"""A step of weighted least squares, from sums of the current residuals.

Solving for a correction, not for the coefficients, makes successive steps an iterative refinement:
damping and rounding change how fast they converge, but not where.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.numerics import linalg
from latentmix.numerics.linalg import einsum, inner
from latentmix.numerics.probability import safe_counts


class Regression(NamedTuple):
    """Weighted sums for k regressions of residuals e on inputs v, both of about unit scale."""

    counts: Float[Array, "k"]
    v: Float[Array, "k p"]
    vv: Float[Array, "k p p"]
    e: Float[Array, "k d"]
    ev: Float[Array, "k d p"]
    ee: Float[Array, "k d"]

    @classmethod
    def of(
        cls, resp: Float[Array, "k rows"], e: Float[Array, "k d rows"], v: Float[Array, "k p rows"]
    ) -> "Regression":
        weighted_e, weighted_v = resp[:, None] * e, resp[:, None] * v
        vv, ev = einsum("kpn,kqn->kpq", v, weighted_v), einsum("kdn,kpn->kdp", e, weighted_v)
        return cls(resp.sum(1), weighted_v.sum(2), vv, weighted_e.sum(2), ev, inner(weighted_e, e, 2))

    def shifted(self, by: Float[Array, "k p"]) -> "Regression":
        """The sums for the inputs v + by."""
        v = self.v + self.counts[:, None] * by
        vv = self.vv + self.v[:, :, None] * by[:, None] + by[:, :, None] * v[:, None]
        return self._replace(v=v, vv=vv, ev=self.ev + self.e[:, :, None] * by[:, None])

    def turned(self, by: Float[Array, "p q"]) -> "Regression":
        """The sums for the inputs v @ by."""
        vv = einsum("pa,kpq,qb->kab", by, self.vv, by)
        return self._replace(v=einsum("kp,pq->kq", self.v, by), vv=vv, ev=einsum("kdp,pq->kdq", self.ev, by))

    def corrected(
        self, scales: Float[Array, "k d"], intercepts: Float[Array, "k d"], slopes: Float[Array, "k d p"]
    ) -> "Regression":
        """The sums for the residuals scales * e + intercepts + slopes @ v."""
        old_e, old_ev = scales * self.e, scales[:, :, None] * self.ev
        e = old_e + self.counts[:, None] * intercepts + (slopes * self.v[:, None]).sum(2)
        ev = old_ev + intercepts[:, :, None] * self.v[:, None] + einsum("kdp,kpq->kdq", slopes, self.vv)
        ee = scales**2 * self.ee + intercepts * (old_e + e) + (slopes * (old_ev + ev)).sum(2)
        return self._replace(e=e, ev=ev, ee=ee)


class Correction(NamedTuple):
    intercepts: Float[Array, "k d"]
    slopes: Float[Array, "k d p"]
    squares: Float[Array, "k d"]
    """The weighted sum of squared residuals that is left."""


def correct(sums: Regression, intercepts: bool, slopes: bool) -> Correction:
    """The best change of the intercepts, the slopes, both or neither."""
    eps, counts = linalg.epsilon(sums.v), safe_counts(sums.counts)[:, None]
    mean_e, mean_v = (sums.e / counts, sums.v / counts) if intercepts else (0 * sums.e, 0 * sums.v)
    gram = sums.vv / counts[:, :, None] - mean_v[:, :, None] * mean_v[:, None]
    cross = sums.ev / counts[:, :, None] - mean_e[:, :, None] * mean_v[:, None]
    steps = jnp.zeros_like(cross)
    if slopes:
        # An input that is constant or redundant within a component keeps its slope.
        sizes = linalg.diagonal(sums.vv) / counts
        damping = linalg.diagonal_matrices(8 * eps * sizes + (100 * eps) ** 2)
        root = linalg.cholesky(gram + damping, sizes)
        steps = jax.scipy.linalg.cho_solve((root, True), cross.mT).mT
    explained = mean_e**2 + (steps * (2 * cross - einsum("kdp,kpq->kdq", steps, gram))).sum(2)
    # A long step loses digits to cancellation, so the variance is rounded up. The next step is exact.
    squares = jnp.maximum(sums.ee - counts * explained, 0) + 4 * eps * counts * jnp.abs(explained)
    return Correction(mean_e - (steps * mean_v[:, None]).sum(2), steps, squares)
