"""A linear equation with Gaussian noise, as the transitions and the emissions both are, and how it is fitted.

Its sums are of residuals at the current parameters, so each M-step solves for a correction. Its rounding then
slows the climb at worst, and does not move the optimum.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.families.base import Change
from latentmix.families.covariates import Covariates
from latentmix.models.gaussian_chain.roots import Rooted, Vectors, triangular
from latentmix.models.gaussian_chain.steps import Transition
from latentmix.numerics import linalg
from latentmix.numerics.coordinates import Cursor, at_origin, grown_triangles
from latentmix.numerics.devices.factorisations import qr
from latentmix.numerics.linalg import einsum, epsilon, inner
from latentmix.numerics.probability import safe_counts
from latentmix.parameters.fixed import Fixed

_DAMPING_EPSILONS = 64


class Equation(NamedTuple):
    """matrix @ state + inputs @ terms + offset + root @ white noise, where the terms are from covariates."""

    matrix: Float[Array, "m n"]
    inputs: Float[Array, "m p"]
    offset: Float[Array, "m"]
    root: Float[Array, "m m"]
    """Lower triangular."""
    terms_centre: Float[Array, "p"]
    terms_spread: Float[Array, "p"]
    """The units of the terms, which a fit does not change."""

    @classmethod
    def of(
        cls, matrix: Array, inputs: Any, offset: Any, root: Array, on: Covariates | None = None
    ) -> "Equation":
        """Inputs or an offset of None are none."""
        inputs = matrix[:, :0] if inputs is None else inputs
        zeros = jnp.zeros_like(inputs[0])
        units = (zeros, zeros + 1) if on is None or on._centre is None else (on._centre, on._spread)
        return cls(matrix, inputs, jnp.zeros_like(root[0]) if offset is None else offset, root, *units)

    def terms(self, on: Covariates | None, covariates: Float[Array, "width rows"] | None) -> Vectors:
        if not (size := self.inputs.shape[-1]):
            return jnp.zeros((0, 1), self.root.dtype)
        if covariates is None:
            raise ValueError("these parameters have inputs; pass their values as covariates=table, beside x.")
        return (on or Covariates(None)).coded(covariates, size)

    def shifts(self, terms: Vectors) -> Vectors:
        """What is added to matrix @ state."""
        return self.offset[:, None] + (einsum("mp,pr->mr", self.inputs, terms) if len(terms) else 0)

    def as_transition(self, terms: Vectors) -> Transition:
        return Transition(self.matrix[:, :, None], Rooted(self.shifts(terms), self.root[:, :, None]))

    @property
    def whitener(self) -> Float[Array, "m m"]:
        return linalg.invert_lower(self.root[None])[0]

    def whitened(self, variances: Float[Array, "m"]) -> Float[Array, "m m"]:
        """The covariance with this diagonal, in units of the noise."""
        return covariance_of(self.whitener * jnp.sqrt(variances)[None])

    def noise_shares(self, states: Float[Array, "n r"]) -> Float[Array, "m"]:
        """The noise's share of each entry's variance given the other entries, for states of this root."""
        whitener = self.whitener
        slopes = einsum("de,en,nm->dm", whitener, self.matrix, states)
        stacked = jnp.vstack([slopes, jnp.eye(slopes.shape[1], dtype=slopes.dtype)])
        basis = qr(stacked[None])[0][0, : len(slopes)]
        return 1 - (einsum("dn,de->ne", basis, whitener) ** 2).sum(0) / (whitener**2).sum(0)

    def extrapolated(self, by: "Equation") -> "Equation":
        return jax.tree.map(jnp.add, self, by)._replace(root=grown_triangles(self.root, by.root))

    def corrected(self, slopes: Float[Array, "m n+p"], shift: Float[Array, "m"]) -> "Equation":
        of_state, of_terms = jnp.split(slopes, [self.matrix.shape[1]], 1)
        return self._replace(
            matrix=self.matrix + of_state, inputs=self.inputs + of_terms, offset=self.offset + shift
        )


class Free(NamedTuple):
    """Which parts of an equation a fit may change."""

    matrix: bool
    inputs: bool
    offset: bool
    covariance: bool
    independent_noise: Bool[np.ndarray, "m"] | None = None
    """If the covariance is diagonal, the entries that have any noise."""

    @classmethod
    def of(cls, name: str, fixed: Fixed) -> "Free":
        return cls(*(f"{name}_{part}" not in fixed for part in cls._fields[:4]))  # type: ignore[arg-type]

    def regressors(self, equation: Equation) -> np.ndarray:
        sizes = equation.matrix.shape[-1], equation.inputs.shape[-1]
        return np.flatnonzero(np.repeat([self.matrix, self.inputs], sizes))


class Sums(NamedTuple):
    """Weighted sums of 1, v and v v', where v stacks a residual, the state and the centred terms."""

    weight: Float[Array, ""]
    first: Float[Array, "size"]
    second: Float[Array, "size size"]

    @classmethod
    def of(cls, weights: Float[Array, "*rows"], *parts: Rooted, terms: Any = None) -> "Sums":
        """The parts share their noise. Rows may share their roots, along the last axis."""
        means = [part.mean for part in parts] + ([] if terms is None or not len(terms) else [terms])
        mean, root = jnp.concatenate(means), jnp.concatenate([part.root for part in parts])
        of_roots = weights if root.shape[-1] == weights.shape[-1] else weights.sum(-1)
        mean, weights, of_roots = mean.reshape(len(mean), -1), weights.ravel(), of_roots.ravel()
        root = root.reshape(*root.shape[:2], len(of_roots))
        spread = einsum("amn,bmn->ab", root * of_roots[None, None], root)
        second = einsum("an,bn->ab", mean * weights[None], mean) + jnp.pad(spread, (0, len(mean) - len(root)))
        return cls(weights.sum(), inner(mean, weights[None], 1), second)

    def mapped(self, matrix: Float[Array, "size size"], offset: Float[Array, "size"]) -> "Sums":
        """The sums of matrix @ v + offset."""
        turned = einsum("ab,b->a", matrix, self.first)
        first, second = turned + self.weight * offset, einsum("ab,bc,dc->ad", matrix, self.second, matrix)
        return Sums(self.weight, first, second + jnp.outer(turned, offset) + jnp.outer(offset, first))

    @property
    def mean(self) -> Float[Array, "size"]:
        return self.first / safe_counts(self.weight)

    @property
    def square(self) -> Float[Array, "size size"]:
        return self.second / safe_counts(self.weight)

    @property
    def covariance(self) -> Float[Array, "size size"]:
        return _less(self.square, jnp.outer(self.mean, self.mean))


def least_squares(
    sums: Sums, origin: Float[Array, "regressors"], chosen: np.ndarray, has_intercept: bool
) -> tuple[Float[Array, "m regressors"], Float[Array, "m"], Float[Array, "m m"]]:
    """The residuals' slopes on the chosen regressors, their intercept, and the second moment that is left.

    The sums are of the regressors less `origin`.
    """
    size = len(sums.first)
    m = size - len(origin)
    if has_intercept:
        square = sums.covariance
    else:
        square = sums.mapped(jnp.eye(size, dtype=origin.dtype), jnp.pad(origin, (m, 0))).square
    slopes, left = jnp.zeros((m, len(origin)), origin.dtype), square[:m, :m]
    if len(chosen):
        found, left = regress(left, square[:m, m + chosen], square[np.ix_(m + chosen, m + chosen)])
        slopes = slopes.at[:, chosen].set(found)
    intercept = sums.mean[:m] - einsum("mr,r->m", slopes, origin + sums.mean[m:])
    return slopes, intercept if has_intercept else jnp.zeros_like(intercept), left


def recentred_sums(sums: Sums, old: Equation, new: Equation, centres: Any, is_white: bool) -> Sums:
    """The sums of the same states, about another equation. `centres` are the states', old and new."""
    moves, (m, size) = jax.tree.map(jnp.subtract, old, new), (len(old.offset), len(sums.first))
    slopes, identity = jnp.hstack([moves.matrix, moves.inputs]), jnp.eye(size, dtype=old.root.dtype)
    residuals = jnp.hstack([old.root if is_white else identity[:m, :m], slopes])
    offsets = moves.offset + einsum("mr,r->m", slopes, jnp.concatenate([centres[0], old.terms_centre]))
    if is_white:
        residuals = einsum("de,ef->df", new.whitener, residuals)
        offsets = einsum("de,e->d", new.whitener, offsets)
    shifts = jnp.concatenate([offsets, centres[0] - centres[1], moves.terms_centre])
    return sums.mapped(jnp.vstack([residuals, identity[m:]]), shifts)


def changes(old: Equation, new: Equation, states: Float[Array, "n 1+n"], share: Array) -> list[Change]:
    """`states` holds their mean, and then a root of their covariance."""
    moves = jax.tree.map(jnp.subtract, new, old)
    moved = einsum("mn,nr->mr", moves.matrix, states).at[:, :1].add(moves.shifts(new.terms_centre[:, None]))
    return normal_changes(
        old.root, new.root, jnp.hstack([moved, moves.inputs * new.terms_spread[None]]), share
    )


def normal_changes(old: Array, new: Array, mean_moves: Array, share: Array) -> list[Change]:
    """From the old and the new root of a Gaussian's covariance, and the moves of its mean."""
    whitener = _whitener(old)
    strain = einsum("ab,bm,cm->ac", whitener, new - old, einsum("cb,bm->cm", whitener, new + old))
    return [
        Change(einsum("ab,bm->am", whitener, mean_moves), share),
        Change((strain + strain.T) / 2, share / 2),
    ]


def with_moved_mean(
    equation: Equation, cursor: Cursor, states: Float[Array, "n 1+n"], free: Free
) -> Equation:
    """After a step in all but the noise. A unit step moves the mean by about the noise's deviation."""
    (frozen, states), (m, n) = at_origin((equation, states)), equation.matrix.shape
    slopes = [jnp.zeros_like(frozen.matrix), jnp.zeros_like(frozen.inputs)]
    shift = jnp.zeros_like(frozen.offset)
    if free.matrix:
        units = _whitener(states[:, 1:] if free.offset else states)
        slopes[0] = einsum("ab,bm,mn->an", frozen.root, cursor.take(m, n), units)
    if free.inputs and frozen.inputs.size:
        units = frozen.terms_spread if free.offset else jnp.hypot(frozen.terms_centre, frozen.terms_spread)
        slopes[1] = einsum("ab,bp->ap", frozen.root, cursor.take(*frozen.inputs.shape)) / units[None]
    if free.offset:
        turned = einsum("mr,r->m", jnp.hstack(slopes), jnp.concatenate([states[:, 0], frozen.terms_centre]))
        shift = einsum("ab,b->a", frozen.root, cursor.take(m)) - turned
    return equation.corrected(jnp.hstack(slopes), shift)


def root_of(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The covariance may be singular."""
    return linalg.semidefinite_roots(covariance[None])[0]


def covariance_of(root: Float[Array, "n m"]) -> Float[Array, "n n"]:
    return linalg.gram(root[None])[0]


def with_added_noise(roots: Float[Array, "*k n n"], deviations: Float[Array, "n"]) -> Float[Array, "*k n n"]:
    n = len(deviations)
    stacked = jnp.moveaxis(roots.reshape(-1, n, n), 0, -1)
    added = jnp.broadcast_to(jnp.diag(deviations)[:, :, None], stacked.shape)
    return jnp.moveaxis(triangular(jnp.concatenate([stacked, added], 1)), -1, 0).reshape(roots.shape)


def _whitener(root: Float[Array, "n m"]) -> Float[Array, "n n"]:
    """Of a covariance that may be singular. It ignores directions in which only rounding varies."""
    covariance = covariance_of(root)
    sizes = jnp.diagonal(covariance)
    widened = covariance + jnp.diag(jnp.where(sizes > 0, epsilon(root) ** 0.5 * sizes, 1))
    return linalg.invert_lower(linalg.cholesky(widened[None], sizes[None]))[0]


def regress(own: Array, cross: Array, gram: Array) -> tuple[Array, Array]:
    """From the second moments of residuals, with regressors and of those, to the slopes and what is left."""
    sizes = jnp.diagonal(gram)
    damped = gram + jnp.diag(jnp.where(sizes > 0, _DAMPING_EPSILONS * epsilon(gram) * sizes, 1))
    (root,) = linalg.cholesky(damped[None], sizes[None])
    slopes = jax.scipy.linalg.cho_solve((root, True), cross.T).T
    explained = einsum("dn,en->de", slopes, 2 * cross - einsum("em,mn->en", slopes, gram))
    return slopes, _less(own, (explained + explained.T) / 2)


def _less(square: Array, explained: Array) -> Array:
    """A long step cancels digits. Err on the wide side; the next step is exact."""
    return square - explained + jnp.diag(4 * epsilon(square) * jnp.abs(jnp.diagonal(explained)))
