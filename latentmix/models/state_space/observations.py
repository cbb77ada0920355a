"""Observations in units of their noise, where each is the state through a matrix plus white noise."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows
from latentmix.families.gaussian import gaps
from latentmix.families.gaussian.structure import LOG_ROOT_2PI
from latentmix.models.state_space.parameters import System
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.linalg import einsum


class White(NamedTuple):
    """What a missing cell leaves free is projected out of both the values and the matrix."""

    values: Float[Array, "d rows"]
    matrix: Float[Array, "d n #rows"]
    log_normalisers: Float[Array, "#rows"]
    basis: gaps.Basis | None = None


def whiten_block(system: System, block: Rows) -> White:
    whitener, (d, rows) = system.whitener, block.x.shape
    values = einsum(
        "ed,dn->en", whitener, jnp.where(block.missing, 0, block.x - system.emission_offset[:, None])
    )
    matrix = einsum("ed,dn->en", whitener, system.emission_matrix)[:, :, None]
    log_normalisers = jnp.log(jnp.diagonal(whitener)).sum(keepdims=True) - d * LOG_ROOT_2PI
    if not block.gaps:
        return White(values, matrix, log_normalisers)
    both = jnp.concatenate(
        [values[None], jnp.broadcast_to(matrix.swapaxes(0, 1), (matrix.shape[1], d, rows))]
    )
    both, (log_volumes,), basis = gaps.project(
        block.gaps, whitener[None], system.emission_root[None], both, block.missing
    )
    log_normalisers = log_normalisers - log_volumes + (1 - block.observed).sum(0) * LOG_ROOT_2PI
    return White(both[0], both[1:].swapaxes(0, 1), log_normalisers, basis)


def whiten(system: System, rows: Rows) -> White:
    rows = rows._replace(tracks=None)
    if not rows.gaps:
        return whiten_block(system, rows)
    floats_per_row = rows.lanes * len(rows.x) * (rows.gaps + len(system.centre) + 1)
    return map_blocks(
        lambda block: whiten_block(system, block)._replace(basis=None), rows, floats_per_row, axis=-1
    )
