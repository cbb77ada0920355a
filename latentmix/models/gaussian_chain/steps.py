"""The two halves of a step of the square-root Kalman filter.

Each only rotates the white noise behind the state, so no covariance is ever subtracted or inverted, and
singular ones need no care.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.families.gaussian.structure import LOG_ROOT_2PI
from latentmix.models.gaussian_chain import diffuse
from latentmix.models.gaussian_chain.roots import (
    Matrices,
    Rooted,
    Vectors,
    apply,
    compose,
    identity,
    joined,
    orthogonalised,
    where_tracks,
)
from latentmix.numerics.reducing import highest, total

Mask = Bool[Array, "#tracks"]


class Transition(NamedTuple):
    """The next state is matrix @ state + push, where the push is the offset plus the process noise."""

    matrix: Matrices
    push: Rooted


class Evidence(NamedTuple):
    """A factor exp(log_scale - |values - matrix @ state|^2 / 2), such as a whitened observation."""

    matrix: Matrices
    values: Vectors
    log_scale: Any = 0.0

    def where(self, is_seen: Mask) -> "Evidence":
        return where_tracks(is_seen, self, Evidence(*(jnp.zeros_like(leaf) for leaf in self)))

    def residual(self, state: Rooted) -> Rooted:
        return Rooted(self.values - apply(self.matrix, state.mean), -compose(self.matrix, state.root))


class Prediction(NamedTuple):
    state: Rooted
    """In terms of its own noise, v."""
    back: Matrices
    rest: Matrices
    """The smoother's gain and its residual root: the previous state's noise is back @ v + rest @ w.

    Nothing later depends on the standard normal w.
    """


class Update(NamedTuple):
    state: Rooted
    """In terms of its new noise, u."""
    noise: Rooted
    """The old noise, in terms of u."""
    log_prob: Float[Array, "tracks"]
    misfit: Vectors
    """The least-squares residuals of the update: the evidence's, stacked on the prediction's.

    Their squared length is that of the whitened innovation. A diffuse entry of the prediction has none.
    """
    misfit_slopes: Matrices
    """The misfit's derivatives, a row for each of the given directions of the old mean."""


def predicted(before: Rooted, transition: Transition, starts: Mask, keeps_back: bool = True) -> Prediction:
    """Where a sequence `starts`, the state is the push alone, even if the one before has overflowed."""
    (matrix, push), n = transition, len(before.mean)
    mean = jnp.where(starts[None], 0, apply(matrix, before.mean)) + push.mean
    rows = joined([jnp.where(starts[None, None], 0, compose(matrix, before.root)), push.root], 1)
    inner_product = columns = None
    if before.diffuse is not None:
        assert push.diffuse is not None
        columns = joined([before.diffuse, push.diffuse])
        terms = jnp.where(starts[None], 0, diffuse.sizes_of_terms(matrix, before))
        terms = terms + diffuse.sizes(push.root, push.diffuse)
        rows, inner_product = diffuse.cleaned(rows, columns, terms), diffuse.diffuse_first(columns, terms)
    if keeps_back:
        rows = joined([rows, jnp.eye(n, rows.shape[1], dtype=rows.dtype)[:, :, None]])
    along, left, units, *_ = orthogonalised(rows, n, None, inner_product)
    is_diffuse = None if columns is None else diffuse.sizes(units, columns) > 0
    return Prediction(Rooted(mean, along[:n], is_diffuse), along[n:], left[n:])


def updated(state: Rooted, evidence: Evidence, is_seen: Mask, directions: Matrices | None = None) -> Update:
    """The noise v that minimises |v|^2 + |surprise - slopes @ v|^2, where a diffuse entry has no first term.

    `directions` are columns along which the state's mean might have been elsewhere.
    """
    (d, n, _), dtype, matrix = evidence.matrix.shape, state.mean.dtype, evidence.matrix
    slopes = jnp.where(is_seen[None, None], compose(matrix, state.root), 0)
    surprise = jnp.where(is_seen[None], evidence.values - apply(matrix, state.mean), 0)
    rows = joined([slopes.swapaxes(0, 1), identity(n, dtype)], 1)
    if directions is not None:
        shifts = jnp.where(is_seen[None, None], -compose(matrix, directions), 0).swapaxes(0, 1)
        rows = joined([rows, jnp.pad(shifts, [(0, 0), (0, n), (0, 0)])])

    weights: Any = 1
    inner_product = remains = None
    if state.diffuse is not None:
        remains = diffuse.still_diffuse(slopes, matrix, state)
        has_prior = joined([jnp.ones((d, 1), bool), ~state.diffuse])
        weights = has_prior.astype(dtype)

        def inner_product(j: Array, pivot: Vectors) -> tuple[Vectors, Vectors]:
            return jnp.where(remains[j][None] & has_prior, 0, pivot), jnp.where(remains[j][None], 0, weights)

    found = orthogonalised(rows, n, jnp.pad(surprise, [(0, n), (0, 0)]), inner_product)
    misfit, scales = found.data_remainder, total(identity(n, dtype) * found.coordinates[:n])
    noise = Rooted(-misfit[d:], found.units[:, d:].swapaxes(0, 1), remains)
    after = state.of(noise)
    if state.diffuse is not None and remains is not None:
        # A flat density of one has no factor of 1 / sqrt(2 pi), as a standard normal's does.
        scales = jnp.where(remains, 1, jnp.where(state.diffuse, scales * math.exp(-LOG_ROOT_2PI), scales))
        terms = diffuse.sizes(state.root, state.diffuse) * highest(diffuse.sizes(noise.root, remains))[None]
        after = after._replace(root=diffuse.cleaned(after.root, remains, terms))
    misfit = weights * misfit
    log_prob = evidence.log_scale - total(jnp.log(scales)) - total(misfit**2) / 2
    return Update(after, noise, jnp.where(is_seen, log_prob, 0), misfit, found.remainder[n:])
