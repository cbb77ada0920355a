"""The expected statistics of a state-space model, and its M-step (Shumway and Stoffer, 1982).

The sums are of residuals at the current parameters, so each M-step solves for a correction. Its
rounding then slows the climb at worst, and does not move the optimum.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows
from latentmix.families.gaussian.gaps import conditional_scatter
from latentmix.models.base.sequential import tracks_of
from latentmix.models.state_space import kalman
from latentmix.models.state_space.kalman import Link, Rooted, apply, compose
from latentmix.models.state_space.observations import whiten_block
from latentmix.models.state_space.parameters import System, root_of
from latentmix.numerics import linalg
from latentmix.numerics.blocks import sum_blocks
from latentmix.numerics.linalg import einsum, epsilon, inner
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.parameters.fixed import Fixed

_DAMPING_EPSILONS = 64


class Sums(NamedTuple):
    """Weighted sums of 1, v and v v', where v stacks a residual on the state that predicted it."""

    weight: Float[Array, ""]
    first: Float[Array, "size"]
    second: Float[Array, "size size"]

    @classmethod
    def of(cls, weights: Float[Array, "rows"], *parts: Rooted) -> "Sums":
        mean, root = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
        columns = jnp.concatenate([mean[:, None], root], axis=1)
        second = einsum("amn,bmn->ab", columns * weights[None, None], columns)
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


class Statistics(NamedTuple):
    counts: Float[Array, "1"]
    initial: Sums
    transitions: Sums
    emissions: Sums
    """With whitened residuals, and states less the system's centre and `drift`."""
    drift: Float[Array, "n"]
    """Zero for a part of the data, whose sums must be about the same point as the others'."""


def statistics(system: System, rows: Rows, links: Link) -> Statistics:
    tracks, n, d = tracks_of(rows), len(system.centre), len(rows.x)
    before = jax.tree.map(lambda leaf: jnp.roll(leaf, 1, axis=0), links.filtered)
    links, noise, before = jax.tree.map(tracks.flat, (links, kalman.backward(links), before))
    drift = jnp.zeros_like(system.centre)
    if not rows.is_part:
        drift = inner(links.filtered.mean, (rows.weights / rows.weights.sum())[None], 1) - system.centre
    centre, transition = system.centre + drift, system.transition_matrix[:, :, None]

    def on_block(arrays: Any, fresh: Array) -> tuple[Sums, Sums, Sums]:
        block, link, noise, before = arrays
        own, weights = tracks_of(block), jnp.where(fresh, block.weights, 0)
        firsts, others = (jnp.where(fresh, of_steps, 0) for of_steps in (own.first_weights, own.pair_weights))

        # Both states are taken relative to the filter's means before this observation, so that large states
        # lose no digits to cancellation.
        predicted = link.update.of(noise)
        moved = Rooted(jnp.zeros_like(before.mean), link.predicted_root).of(predicted)
        revised = Rooted(jnp.zeros_like(before.mean), before.root).of(link.earlier(predicted))
        push = Rooted(
            moved.mean - apply(transition, revised.mean),
            jnp.pad(moved.root, [(0, 0), (0, 2 * n), (0, 0)]) - compose(transition, revised.root),
        )

        state, white = link.filtered.of(noise), whiten_block(system, block)
        residual = Rooted(white.values - apply(white.matrix, state.mean), -compose(white.matrix, state.root))
        emissions = Sums.of(weights, residual, state._replace(mean=state.mean - centre[:, None]))
        if white.basis is not None:
            (unseen,) = conditional_scatter(white.basis, weights[None], block.missing)
            emissions = emissions._replace(second=emissions.second + jnp.pad(unseen, (0, n)))
        return (
            Sums.of(firsts, moved),
            Sums.of(others, push, revised._replace(mean=revised.mean + before.mean)),
            emissions,
        )

    floats_per_row = rows.lanes * (24 * n * n + 4 * d * (n + 1) + d * rows.gaps)
    initial, transitions, emissions = sum_blocks(on_block, (rows, links, noise, before), floats_per_row)
    return Statistics(emissions.weight[None], initial, transitions, emissions, drift)


def recentred(found: Statistics, old: System, new: System) -> Statistics:
    """The sums of the same states and observations, about another system."""
    n, d = len(old.centre), len(old.emission_root)
    moves, identity = jax.tree.map(jnp.subtract, old, new), jnp.eye(n, dtype=old.centre.dtype)
    centre = old.centre + found.drift
    initial = found.initial.mapped(identity, moves.initial_mean)
    pushes = jnp.block([[identity, moves.transition_matrix], [0 * identity, identity]])
    residuals = einsum("de,ef->df", new.whitener, jnp.hstack([old.emission_root, moves.emission_matrix]))
    offsets = moves.emission_offset + einsum("dn,n->d", moves.emission_matrix, centre)
    emissions = found.emissions.mapped(
        jnp.vstack([residuals, jnp.pad(identity, [(0, 0), (d, 0)])]),
        jnp.concatenate([einsum("de,e->d", new.whitener, offsets), centre - new.centre]),
    )
    transitions = found.transitions.mapped(pushes, jnp.zeros_like(pushes[0]))
    return Statistics(found.counts, initial, transitions, emissions, 0 * found.drift)


def visited(found: Statistics) -> tuple[Float[Array, "n"], Float[Array, "n n"]]:
    """The mean of the states that were summed, less the system's centre, and their covariance."""
    n, sums = len(found.drift), found.emissions
    return found.drift + sums.mean[-n:], sums.square[-n:, -n:] - jnp.outer(sums.mean[-n:], sums.mean[-n:])


def calibrated(system: System, found: Statistics) -> System:
    """The system with the `centre` and `spread` of the states that were summed."""
    centre = (system.centre + found.drift) + found.emissions.mean[-len(found.drift) :]
    return system._replace(centre=centre, spread=root_of(visited(found)[1]))


def maximize(system: System, found: Statistics, fixed: Fixed, floors: Float[Array, "d"]) -> System:
    """For a model without an offset, `fixed` must hold "emission_offset"."""
    system = _with_emissions(calibrated(system, found), found.emissions, fixed, floors)
    if "initial_mean" in fixed:
        covariance = found.initial.square
    else:
        shift = found.initial.mean
        covariance = _less(found.initial.square, jnp.outer(shift, shift))
        system = system._replace(initial_mean=system.initial_mean + shift)
    if "initial_covariance" not in fixed:
        system = system._replace(initial_root=root_of(covariance))

    n, square = len(system.centre), found.transitions.square
    covariance = square[:n, :n]
    if "transition_matrix" not in fixed:
        change, covariance = _regress(square, n)
        system = system._replace(transition_matrix=system.transition_matrix + change)
    if "transition_covariance" not in fixed:
        # If every sequence has one step, there are no transitions, so the covariance is kept.
        root = jnp.where(has_weight(found.transitions.weight), root_of(covariance), system.transition_root)
        system = system._replace(transition_root=root)
    return system


def ridge(system: System, floors: Float[Array, "d"]) -> Float[Array, "d"]:
    """What each M-step adds to the emission variances, so that they stay definite when published."""
    return floors + 4 * (len(floors) > 1) * epsilon(floors) * (system.emission_root**2).sum(1)


def _with_emissions(system: System, sums: Sums, fixed: Fixed, floors: Array) -> System:
    d, root = len(system.emission_root), system.emission_root
    mean = jnp.concatenate([sums.mean[:d], system.centre])
    square = _less(sums.square, jnp.outer(sums.mean, sums.mean))
    if "emission_offset" in fixed:
        square = square + jnp.outer(mean, mean)
    change, covariance = jnp.zeros_like(system.emission_matrix), square[:d, :d]
    if "emission_matrix" not in fixed:
        change, covariance = _regress(square, d)
    if "emission_offset" not in fixed:
        shift = mean[:d] - einsum("dn,n->d", change, system.centre)
        system = system._replace(emission_offset=system.emission_offset + einsum("de,e->d", root, shift))
    system = system._replace(emission_matrix=system.emission_matrix + einsum("de,en->dn", root, change))
    if "emission_covariance" in fixed:
        return system
    covariance = covariance + system.whitened(ridge(system, floors))
    (step,) = linalg.cholesky(covariance[None], jnp.diagonal(sums.square)[None, :d])
    return system._replace(emission_root=einsum("de,ef->df", root, step))


def _regress(square: Float[Array, "size size"], d: int) -> tuple[Array, Array]:
    """The slopes of the first d entries on the others, and the second moment that is left."""
    cross, gram = square[:d, d:], square[d:, d:]
    sizes = jnp.diagonal(gram)
    damped = gram + jnp.diag(jnp.where(sizes > 0, _DAMPING_EPSILONS * epsilon(gram) * sizes, 1))
    (root,) = linalg.cholesky(damped[None], sizes[None])
    slopes = jax.scipy.linalg.cho_solve((root, True), cross.T).T
    explained = einsum("dn,en->de", slopes, 2 * cross - einsum("em,mn->en", slopes, gram))
    return slopes, _less(square[:d, :d], (explained + explained.T) / 2)


def _less(square: Array, explained: Array) -> Array:
    """A long step cancels digits. Err on the wide side; the next step is exact."""
    return square - explained + jnp.diag(4 * epsilon(square) * jnp.abs(jnp.diagonal(explained)))
