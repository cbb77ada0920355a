"""The expected statistics of a state-space model, and its M-step (Shumway and Stoffer, 1982)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns, variance_floors
from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.families.base import Change
from latentmix.models.gaussian_chain.chain import Chain
from latentmix.models.gaussian_chain.kalman import Smoothed
from latentmix.models.gaussian_chain.roots import Vectors
from latentmix.models.gaussian_chain.totals import smoothed_total
from latentmix.models.state_space import equations
from latentmix.models.state_space.equations import (
    Equation,
    Free,
    Sums,
    least_squares,
    recentred_sums,
    root_of,
)
from latentmix.models.state_space.observations import unseen_scatter
from latentmix.models.state_space.parameters import System
from latentmix.numerics import linalg
from latentmix.numerics.linalg import einsum, epsilon, inner, tiny
from latentmix.numerics.probability import has_weight
from latentmix.parameters.fixed import Fixed

_RIDGE_EPSILONS = 16


class Statistics(NamedTuple):
    counts: Float[Array, "1"]
    initial: Sums
    transitions: Sums
    """In a switching model, with a leading axis of regimes."""
    emissions: Sums
    """With whitened residuals, and states less the system's centre and `drift`."""
    drift: Float[Array, "n"]
    """Zero for a part of the data, whose sums must be about the same point as the others'."""
    regression: Any = None
    """`NormalEquations` for the inputs' coefficients, which only a probe needs."""


def expect(
    system: System, chain: Chain, rows: Rows, terms: tuple[Vectors, Vectors]
) -> tuple[Array, Statistics]:
    """`terms` are those of the transitions and of the emissions."""
    tracks, n, d = tracks_of(rows), len(system.centre), len(rows.x)
    centred = [
        own - equation.terms_centre[:, None] if len(own) else None
        for own, equation in zip(terms, (system.transition, system.emission), strict=True)
    ]

    def collect(smoothed: Smoothed, arrays: Any, counts: Array, typical: Array) -> Any:
        of_rows, firsts, others = (jnp.where(counts, weights, 0) for weights in arrays[0])
        centre = system.centre + drift_to(typical, system, rows)
        return (
            inner(of_rows.ravel(), smoothed.log_prob.ravel(), 0),
            Sums.of(firsts, smoothed.push),
            Sums.of(others, smoothed.push, smoothed.before, terms=arrays[1][0]),
            emission_sums(smoothed, of_rows, centre, arrays[1][1]),
        )

    arrays = (rows.weights, tracks.first_weights, tracks.pair_weights), centred
    is_complete = chain.is_seen & ~rows.missing.any(0)
    floats_per_row = rows.lanes * (24 * n * n + 4 * d * (n + 1))
    (log_likelihood, initial, transitions, emissions), typical = smoothed_total(
        collect, chain, arrays, tracks.weights, is_complete, floats_per_row
    )
    emissions, drift = with_unseen_noise(emissions, system.emission, rows), drift_to(typical, system, rows)
    return log_likelihood, Statistics(emissions.weight[None], initial, transitions, emissions, drift)


def drift_to(typical: Float[Array, "n"], system: System, rows: Rows) -> Float[Array, "n"]:
    return jnp.zeros_like(typical) if rows.is_part else typical - system.centre


def emission_sums(smoothed: Smoothed, weights: Array, centre: Float[Array, "n"], terms: Any = None) -> Sums:
    state = smoothed.state
    centred = state._replace(mean=state.mean - jnp.expand_dims(centre, range(1, state.mean.ndim)))
    return Sums.of(weights, smoothed.residual, centred, terms=terms)


def with_unseen_noise(sums: Sums, emission: Equation, rows: Rows) -> Sums:
    if not rows.gaps:
        return sums
    unseen = unseen_scatter(emission, rows)
    return sums._replace(second=sums.second + jnp.pad(unseen, (0, len(sums.first) - len(unseen))))


def recentred(found: Statistics, old: System, new: System) -> Statistics:
    """The sums of the same states and observations, about another system."""
    zeros, centres = jnp.zeros_like(old.centre), (old.centre + found.drift, new.centre)

    def of_transition(sums: Sums, old: Equation, new: Equation) -> Sums:
        return recentred_sums(sums, old, new, (zeros, zeros), is_white=False)

    return Statistics(
        found.counts,
        found.initial.mapped(jnp.eye(len(zeros), dtype=zeros.dtype), old.initial_mean - new.initial_mean),
        _for_each_regime(of_transition, found.transitions, old.transition, new.transition),
        recentred_sums(found.emissions, old.emission, new.emission, centres, is_white=True),
        zeros,
        found.regression,
    )


def calibrated(system: System, found: Statistics) -> System:
    """The system with the `centre` and `spread` of the states that were summed."""
    mean, covariance = _visited(found, len(system.emission.offset))
    return system._replace(centre=(system.centre + found.drift) + mean, spread=root_of(covariance))


def maximize(system: System, found: Statistics, fixed: Fixed, floors: Array, of_transition: Free) -> System:
    """`fixed` must also hold what the model lacks, such as an offset."""
    emission = _improved_emission(
        system.emission, found.emissions, system.centre + found.drift, Free.of("emission", fixed), floors
    )
    transition = _for_each_regime(
        lambda sums, own: _improved_transition(own, sums, of_transition), found.transitions, system.transition
    )
    system = calibrated(system, found)._replace(transition=transition, emission=emission)
    covariance = found.initial.square
    if "initial_mean" not in fixed:
        system = system._replace(initial_mean=system.initial_mean + found.initial.mean)
        covariance = found.initial.covariance
    return system if "initial_covariance" in fixed else system._replace(initial_root=root_of(covariance))


def changes(old: System, new: System, first_share: Array | None, transition_shares: Array) -> list[Change]:
    """`first_share` is that of the steps which start a sequence, or None if the first state is diffuse."""

    def of_transition(share: Array, old: Equation, own: Equation) -> list[Change]:
        found = equations.changes(old, own, new.states, share)
        return [Change(steps, share.reshape(1, 1)) for steps, share in found]

    shifted = (new.initial_mean - old.initial_mean)[:, None]
    return [
        *(
            []
            if first_share is None
            else equations.normal_changes(old.initial_root, new.initial_root, shifted, first_share)
        ),
        *_for_each_regime(of_transition, transition_shares, old.transition, new.transition),
        *equations.changes(old.emission, new.emission, new.states, jnp.ones_like(new.centre[0])),
    ]


def with_wider_first_state(published: Any, found: Statistics, fixed: Fixed) -> Any:
    """Mix the fitted first state with one more sequence's worth of the states that were visited.

    The result is the Gaussian with that mixture's moments, or with its second moment about a fixed mean.
    """
    if "initial_covariance" in fixed:
        return published
    mean, visited = _visited(found, len(published.emission_matrix))
    offset, share = found.drift + mean, 1 / (1 + found.initial.weight)
    shift = (0 if "initial_mean" in fixed else share) * offset
    added = share * (visited + jnp.outer(offset, offset)) - jnp.outer(shift, shift)
    # A trend makes this matrix nearly rank one. The ridge keeps rounding error from leaving zero variance
    # in the other directions.
    added = added + jnp.diag(_RIDGE_EPSILONS * epsilon(added) * jnp.diagonal(added))
    return published._replace(
        initial_mean=published.initial_mean + shift,
        initial_covariance=(1 - share) * published.initial_covariance + added,
    )


def noise_floors(columns: Columns) -> Float[Array, "d"]:
    """On a trend, the gaps between values can be far wider than the noise is."""
    floors = variance_floors(columns)
    rounding = epsilon(floors) / 4 * (jnp.abs(columns.centre) + 2 * columns.spread)
    return jnp.where(columns.constant, floors, jnp.clip(rounding**2, 16 * tiny(floors), floors))


def ridge(emission: Equation, floors: Float[Array, "d"]) -> Float[Array, "d"]:
    """What each M-step adds to the emission variances, so that they stay definite when published."""
    return floors + definite_margin(emission.root)


def definite_margin(root: Float[Array, "n n"]) -> Float[Array, "n"]:
    """The variances that keep a covariance definite when it is rounded for publishing."""
    return 4 * (len(root) > 1) * epsilon(root) * (root**2).sum(1)


def _for_each_regime(function: Any, first: Any, transition: Equation, *others: Equation) -> Any:
    return (jax.vmap(function) if transition.root.ndim > 2 else function)(first, transition, *others)


def _visited(found: Statistics, n_columns: int) -> tuple[Float[Array, "n"], Float[Array, "n n"]]:
    """The mean of the states that were summed, less their centre and drift, and their covariance."""
    own, sums = slice(n_columns, n_columns + len(found.drift)), found.emissions
    return sums.mean[own], sums.square[own, own] - jnp.outer(sums.mean[own], sums.mean[own])


def _improved_emission(emission: Equation, sums: Sums, centre: Array, free: Free, floors: Array) -> Equation:
    origin, root = jnp.concatenate([centre, emission.terms_centre]), emission.root
    slopes, shift, covariance = least_squares(sums, origin, free.regressors(emission), free.offset)
    improved = emission.corrected(einsum("de,er->dr", root, slopes), einsum("de,e->d", root, shift))
    if not free.covariance:
        return improved
    covariance = covariance + emission.whitened(ridge(emission, floors))
    (step,) = linalg.cholesky(covariance[None], jnp.diagonal(sums.square)[None, : len(root)])
    return improved._replace(root=einsum("de,ef->df", root, step))


def _improved_transition(transition: Equation, sums: Sums, free: Free) -> Equation:
    origin = jnp.pad(transition.terms_centre, (len(transition.root), 0))
    slopes, shift, covariance = least_squares(sums, origin, free.regressors(transition), free.offset)
    if (has_noise := free.independent_noise) is not None:
        slopes, shift = jnp.where(has_noise[:, None], slopes, 0), jnp.where(has_noise, shift, 0)
        covariance = jnp.diag(jnp.where(has_noise, jnp.diagonal(covariance), 0))
    improved = transition.corrected(slopes, shift)
    if not free.covariance:
        return improved
    # If every sequence has one step, there are no transitions, so the covariance is kept.
    return improved._replace(root=jnp.where(has_weight(sums.weight), root_of(covariance), transition.root))
