"""Kernels for low-rank covariances.

In units of the noise a row is e = B z + r, with factors z and residuals r both standard normal. The
squared distance is the least |r|^2 + |z|^2, and the M-step is a regression of r on z.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Kernel
from latentmix.families.gaussian.structure import LOG_ROOT_2PI, Distances, Factored
from latentmix.numerics import linalg
from latentmix.numerics.least_squares import Regression
from latentmix.numerics.linalg import einsum, inner, observed_totals


class Whiteners(NamedTuple):
    """From the factorisation [B; I] = [basis; root] R, so root root' is the factors' posterior covariance."""

    scales: Float[Array, "k d"]
    slopes: Float[Array, "k d rank"]
    """B."""
    basis: Float[Array, "k d rank"]
    root: Float[Array, "k rank rank"]


class Sums(NamedTuple):
    counts: Float[Array, "k"]
    regression: Regression


def whole_kernel(
    params: Factored, log_normalisers: Float[Array, "k 1"], columns: Columns, fast: bool
) -> Kernel[Distances]:
    """For complete rows, whose factors all have the same posterior covariance: it is added once."""
    _, _, basis, root = params.whiteners
    kernel = (
        _fast_kernel(params, log_normalisers, columns) if fast else _exact_kernel(params, log_normalisers)
    )

    def with_uncertainty(totals: Any) -> Sums:
        counts, sums = kernel.statistics(totals)
        sums = sums._replace(
            vv=sums.vv + counts[:, None, None] * linalg.gram(root),
            ev=sums.ev - counts[:, None, None] * einsum("kds,krs->kdr", basis, root),
            ee=sums.ee + counts[:, None] * (basis**2).sum(2),
        )
        return Sums(counts, sums)

    return kernel._replace(statistics=with_uncertainty)


def _exact_kernel(params: Factored, log_normalisers: Array) -> Kernel[Distances]:
    k, d, rank = params.whiteners.basis.shape

    def evaluate(block: Rows) -> Distances:
        residuals, z = split(params.whiteners, params.offsets(block))
        return Distances(
            log_normalisers,
            (residuals**2).sum(1) + (z**2).sum(1),
            lambda resp, scaled: Sums(resp.sum(1), Regression.of(scaled, residuals, z)),
        )

    return Kernel(evaluate, 3 * k * (d + rank), d)


def _fast_kernel(params: Factored, log_normalisers: Array, columns: Columns) -> Kernel[Distances]:
    """With u a standardised row, e = slopes * u - offsets, and the distance is |e|^2 - |basis' e|^2."""
    (scales, _, basis, root), (k, d, rank) = params.whiteners, params.whiteners.basis.shape
    slopes, offsets = scales * columns.spread[None], scales * params.centred_means(columns)
    directions = jnp.concatenate([-2 * offsets[:, None], basis.mT], axis=1)
    linear = directions * slopes[:, None]
    constants = jnp.concatenate(
        [(offsets**2).sum(1, keepdims=True), -einsum("kdr,kd->kr", basis, offsets)], axis=1
    )

    def evaluate(block: Rows) -> Distances:
        u = (block.x - columns.centre[:, None]) * (1 / columns.spread)[:, None]
        products = einsum("krd,dn->krn", linear, u) + constants[:, :, None]
        along = products[:, 1:]

        def sums(resp: Array, scaled: Array) -> tuple[Array, ...]:
            padded = jnp.concatenate([jnp.ones_like(along[:, :1]), along], axis=1)
            weighted = scaled[:, None] * padded
            gram = einsum("krn,ksn->krs", weighted, padded)
            return resp.sum(1), gram, einsum("krn,dn->krd", weighted, u), einsum("kn,dn->kd", scaled, u * u)

        squares = einsum("kd,dn->kn", slopes**2, u * u) + products[:, 0] - (along**2).sum(1)
        return Distances(log_normalisers, squares, sums)

    def statistics(totals: tuple[Array, ...]) -> Sums:
        counts, gram, with_u, squares = totals
        mass, a, aa = gram[:, 0, 0], gram[:, 0, 1:], gram[:, 1:, 1:]
        with_e = slopes[:, :, None] * with_u.mT - offsets[:, :, None] * gram[:, None, 0]
        e, ea = with_e[:, :, 0], with_e[:, :, 1:]
        ra = ea - einsum("kdr,krs->kds", basis, aa)
        sums = Regression(
            counts=mass,
            v=einsum("krs,ks->kr", root, a),
            vv=einsum("kra,kab,ksb->krs", root, aa, root),
            e=e - einsum("kdr,kr->kd", basis, a),
            ev=einsum("kds,krs->kdr", ra, root),
            ee=slopes**2 * squares - offsets * (slopes * with_u[:, 0] + e) - ((ea + ra) * basis).sum(2),
        )
        return Sums(counts, sums)

    return Kernel(evaluate, 3 * k * (rank + 1), 2 * d, statistics)


def gap_kernel(params: Factored) -> Kernel[Distances]:
    """The residual of a missing cell is one more latent variable, independent of all else."""
    (k, d), slopes = params.means.shape, params.whiteners.slopes
    by_cell = jnp.log(params.whiteners.scales) - LOG_ROOT_2PI

    def evaluate(block: Rows) -> Distances:
        residuals, z, covariances, log_determinants = infer(params, block)

        def sums(resp: Array, scaled: Array) -> Sums:
            sums, weighted = Regression.of(scaled, residuals, z), covariances * resp[:, None, None]
            cross = (einsum("krsn,dn->krsd", weighted, block.observed) * slopes.mT[:, None]).sum(2).mT
            unseen = einsum("kn,dn->kd", resp, 1 - block.observed)
            ee = sums.ee + (cross * slopes).sum(2) + unseen
            return Sums(resp.sum(1), sums._replace(vv=sums.vv + weighted.sum(3), ev=sums.ev - cross, ee=ee))

        log_normalisers = observed_totals(by_cell, block.observed) - log_determinants / 2
        return Distances(log_normalisers, (residuals**2).sum(1) + (z**2).sum(1), sums)

    return Kernel(evaluate, 3 * k * (d + slopes.shape[2] ** 2), 3 * d)


def split(
    whiteners: Whiteners, offsets: Array
) -> tuple[Float[Array, "k d rows"], Float[Array, "k rank rows"]]:
    """The expected residuals and factors of complete rows."""
    white = whiteners.scales[:, :, None] * offsets
    along = einsum("kdr,kdn->krn", whiteners.basis, white)
    residuals = white - einsum("kdr,krn->kdn", whiteners.basis, along)
    return residuals, einsum("krs,ksn->krn", whiteners.root, along)


def infer(params: Factored, block: Rows) -> tuple[Array, Array, Float[Array, "k rank rank rows"], Array]:
    """With gaps: the expected residuals and factors, the factors' covariance C, and -log det C.

    The work is done where the precision of a complete row's factors is the identity.
    """
    scales, _, basis, root = params.whiteners
    white = scales[:, :, None] * params.offsets(block)
    of_cells = einsum("krsd,dn->krsn", basis.mT[:, :, None] * basis.mT[:, None], block.observed)
    inverses, log_determinants = linalg.invert_each(of_cells + linalg.gram(root.mT)[..., None])
    along = inner(inverses, einsum("kdr,kdn->krn", basis, white)[:, None], 2)
    residuals = white - block.observed[None] * einsum("kdr,krn->kdn", basis, along)
    covariances = einsum("ksb,krbn->krsn", root, einsum("kra,kabn->krbn", root, inverses))
    of_root = 2 * jnp.log(jnp.abs(linalg.diagonal(root))).sum(1, keepdims=True)
    return residuals, einsum("krs,ksn->krn", root, along), covariances, log_determinants - of_root
