"""The decisions of rank that an exactly diffuse state needs (Koopman, 1997).

A diffuse entry of the noise stands for a variance that has gone to infinity. Rounding leaves a trace where a
diffuse part should cancel, and infinity would magnify that. So a sum far smaller than its terms is zero.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from latentmix.models.gaussian_chain.roots import (
    Flags,
    InnerProduct,
    Matrices,
    Rooted,
    Vectors,
    apply,
    orthogonalised,
)
from latentmix.numerics.linalg import epsilon
from latentmix.numerics.reducing import highest, total


def tolerance(like: Array) -> float:
    return epsilon(like) ** (2 / 3)


def sizes(root: Matrices, diffuse: Flags) -> Vectors:
    """The size of each row's diffuse part. It is positive where that entry's variance is infinite."""
    return total(jnp.where(diffuse[None], jnp.abs(root), 0), 1)


def sizes_of_terms(matrix: Matrices, state: Rooted) -> Vectors:
    """What the diffuse part of matrix @ state would be, if nothing in it cancelled."""
    assert state.diffuse is not None
    return apply(jnp.abs(matrix), sizes(state.root, state.diffuse))


def is_undetermined(root: Matrices, diffuse: Flags, terms: Vectors) -> Bool[Array, "n tracks"]:
    return sizes(root, diffuse) > tolerance(root) * terms


def cleaned(root: Matrices, diffuse: Flags, terms: Vectors) -> Matrices:
    """Without the diffuse parts that are only rounding."""
    return jnp.where(diffuse[None] & ~is_undetermined(root, diffuse, terms)[:, None], 0, root)


def diffuse_first(diffuse: Flags, terms: Vectors) -> InnerProduct:
    """The limit of the inner product: a pivot's diffuse part, if it has one, outweighs all the rest."""

    def inner_product(j: Array, pivot: Vectors) -> tuple[Vectors, Vectors]:
        has_part = is_undetermined(pivot[None], diffuse, terms[j][None])
        return jnp.where(diffuse & ~has_part, 0, pivot), (diffuse == has_part).astype(pivot.dtype)

    return inner_product


def beyond_rounding(lengths: Vectors) -> InnerProduct:
    """It skips a pivot that is a combination of the earlier ones, given the length that each began with."""

    def inner_product(j: Array, pivot: Vectors) -> tuple[Vectors, Vectors]:
        is_new = total(pivot**2) > (tolerance(pivot) * lengths[j]) ** 2
        return pivot, is_new[None].astype(pivot.dtype)

    return inner_product


def still_diffuse(slopes: Matrices, matrix: Matrices, state: Rooted) -> Flags:
    """The entries of the noise that an observation does not settle. `slopes` is matrix @ state.root."""
    assert state.diffuse is not None
    terms = sizes_of_terms(matrix, state)
    relative = jnp.where(state.diffuse[None], slopes / jnp.where(terms > 0, terms, 1)[:, None], 0)
    n = len(state.diffuse)
    found = orthogonalised(relative.swapaxes(0, 1), n, None, beyond_rounding(jnp.ones((n, 1), slopes.dtype)))
    return state.diffuse & (highest(jnp.abs(found.coordinates)) == 0)
