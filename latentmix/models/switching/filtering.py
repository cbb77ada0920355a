"""The interacting multiple model filter (Blom and Bar-Shalom, 1988).

The exact filter is a mixture whose components multiply by k at every step. This one keeps a Gaussian for each
regime, with the mean and covariance of the components that lead into it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.models.gaussian_chain.chain import by_slot
from latentmix.models.gaussian_chain.roots import Rooted, merged, where_tracks, with_tracks
from latentmix.models.gaussian_chain.steps import Evidence, predicted, updated
from latentmix.models.hmm.logs import SlotOrder
from latentmix.models.hmm.trellis import bounded, normalised
from latentmix.models.state_space.equations import Equation
from latentmix.models.state_space.observations import evidence_of
from latentmix.models.switching.parameters import Working
from latentmix.numerics.probability import log


class RegimeBelief(NamedTuple):
    """The filtered regime, and the state given each regime. Inside a filter, tracks are on a last axis."""

    log_probs: Float[Array, "k"]
    means: Float[Array, "k n"]
    roots: Float[Array, "k n n"]

    @property
    def probs(self) -> Float[Array, "k"]:
        return jnp.exp(self.log_probs)


class Filtered(NamedTuple):
    beliefs: RegimeBelief
    log_likelihoods: Float[Array, "k slots"]
    """Of each step under each regime, given the steps before."""
    log_probs: Float[Array, "slots"]


def state_of(belief: RegimeBelief) -> Rooted:
    """The mean and a root of the state, averaged over the regimes."""
    return merged(belief.probs, Rooted(belief.means, belief.roots))


def moved(params: Working, before: RegimeBelief) -> RegimeBelief:
    """A step later, before its observation."""
    log_origins, log_probs = normalised(
        before.log_probs[:, None] + bounded(log(params.transitions))[:, :, None]
    )

    def into(log_origins: Array, transition: Equation) -> Rooted:
        state, no = state_of(before._replace(log_probs=log_origins)), jnp.zeros(1, bool)
        return predicted(state, transition.as_transition(params.no_terms), no, keeps_back=False).state

    means, roots, _ = jax.vmap(into, (1, 0))(log_origins, params.system.transition)
    return RegimeBelief(normalised(log_probs)[0], means, roots)


def forward(params: Working, rows: Rows) -> Filtered:
    """No scan can run this filter in parallel, so cut tracks are joined again."""
    tracks, k = tracks_of(rows), len(params.initial)
    order, (mean, root, _) = SlotOrder(tracks, tracks.is_cut), params.system.first_state()
    first = RegimeBelief(
        bounded(log(params.initial))[:, None], *(jnp.stack([own] * k) for own in (mean, root))
    )
    evidence = evidence_of(params.system.emission, rows, params.no_terms)
    varying, rebuilt = by_slot((tracks.first or first, evidence, rows.weights > 0, tracks.starts))

    def step(before: RegimeBelief, own: Any) -> tuple[RegimeBelief, Filtered]:
        first, evidence, is_seen, starts = rebuilt(own)
        found = _observing(where_tracks(starts, first, moved(params, before)), evidence, is_seen)
        return found.beliefs, found

    count = 1 if tracks.is_cut else tracks.count
    placeholder = jax.tree.map(lambda leaf: with_tracks(leaf, count), first)
    grids = jax.tree.map(order.grid, varying)
    by_step = jax.lax.scan(
        jax.checkpoint(step, prevent_cse=False), placeholder, grids, len(rows.weights) // count
    )[1]
    return jax.tree.map(order.flat, by_step)


def _observing(belief: RegimeBelief, evidence: Evidence, is_seen: Bool[Array, "#tracks"]) -> Filtered:
    update = jax.vmap(lambda state: updated(state, evidence, is_seen))(Rooted(belief.means, belief.roots))
    log_probs, total = normalised(belief.log_probs + update.log_prob)
    return Filtered(RegimeBelief(log_probs, *update.state[:2]), update.log_prob, jnp.where(is_seen, total, 0))
