"""Observations in units of their noise, where each is the state through a matrix plus white noise."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows
from latentmix.families.gaussian import gaps
from latentmix.families.gaussian.structure import LOG_ROOT_2PI
from latentmix.models.gaussian_chain import diffuse
from latentmix.models.gaussian_chain.roots import Rooted, Vectors, apply, compose, joined
from latentmix.models.gaussian_chain.steps import Evidence
from latentmix.models.state_space.equations import Equation
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.linalg import einsum, epsilon

_PROJECTION_EPSILONS = 16


def evidence_of(emission: Equation, rows: Rows, terms: Vectors) -> Evidence:
    """What a missing cell leaves free is projected out of both the values and the matrix."""
    return whitened(emission, rows._replace(x=rows.x - emission.shifts(terms)))


def whitened(emission: Equation, residuals: Rows) -> Evidence:
    rows = residuals._replace(tracks=None, covariates=None)
    if not rows.gaps:
        return _whitened(emission, rows)[0]
    return map_blocks(
        lambda block: _whitened(emission, block)[0], rows, _floats_per_row(emission, rows), axis=-1
    )


def unseen_scatter(emission: Equation, rows: Rows) -> Float[Array, "d d"]:
    """The weighted sum of the whitened noise's covariance, where missing cells leave it free."""

    def on_block(block: Rows) -> Array:
        return gaps.conditional_scatter(_whitened(emission, block)[1], block.weights[None], block.missing)[0]

    rows = rows._replace(tracks=None, covariates=None)
    return rows.sum(on_block, per_lane=_floats_per_row(emission, rows) // rows.lanes)


def signal(emission: Equation, state: Rooted, terms: Vectors) -> Rooted:
    """The observations without their noise."""
    matrix = emission.matrix[:, :, None]
    root = compose(matrix, state.root)
    if state.diffuse is not None:
        root = diffuse.cleaned(root, state.diffuse, diffuse.sizes_of_terms(matrix, state))
    return Rooted(apply(matrix, state.mean) + emission.shifts(terms), root, state.diffuse)


def emitted(emission: Equation, states: Vectors, terms: Vectors, noise: Vectors) -> Vectors:
    slopes = jnp.hstack([emission.matrix, emission.root])
    return einsum("dm,mr->dr", slopes, joined([states, noise])) + emission.shifts(terms)


def _floats_per_row(emission: Equation, rows: Rows) -> int:
    return rows.lanes * len(rows.x) * (rows.gaps + emission.matrix.shape[1] + 1)


def _whitened(emission: Equation, block: Rows) -> tuple[Evidence, gaps.Basis]:
    whitener, (d, rows) = emission.whitener, block.x.shape
    values = einsum("ed,dn->en", whitener, block.filled())
    matrix = einsum("ed,dn->en", whitener, emission.matrix)[:, :, None]
    log_scale = jnp.log(jnp.diagonal(whitener)).sum(keepdims=True) - d * LOG_ROOT_2PI
    if not block.gaps:
        return Evidence(matrix, values, log_scale), values[:0]
    both = jnp.concatenate(
        [values[None], jnp.broadcast_to(matrix.swapaxes(0, 1), (matrix.shape[1], d, rows))]
    )
    both, (log_volumes,), basis = gaps.project(
        block.gaps, whitener[None], emission.root[None], both, block.missing
    )
    log_scale = log_scale - log_volumes + (1 - block.observed).sum(0) * LOG_ROOT_2PI
    # What rounding leaves of a missing cell's row would pass for an observation of a diffuse state.
    projected = both[1:].swapaxes(0, 1)
    is_rounding = jnp.abs(projected) < _PROJECTION_EPSILONS * epsilon(matrix) * jnp.abs(matrix).max(
        0, keepdims=True
    )
    projected = projected - jax.lax.stop_gradient(
        jnp.where(is_rounding & block.missing.any(0)[None, None], projected, 0)
    )
    return Evidence(projected, both[0], log_scale), basis
