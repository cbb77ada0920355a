"""The parallel scan in square-root form (Särkkä and García-Fernández, 2021; Yaghoobi and others, 2022).

Long sequences are cut into tracks. Each track is filtered from an unknown state before it, which sums it up
as one transition and one piece of evidence. Running products of those give the messages at every cut.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from latentmix.models.gaussian_chain import diffuse
from latentmix.models.gaussian_chain.chain import Chain
from latentmix.models.gaussian_chain.roots import (
    Rooted,
    compose,
    identity,
    joined,
    orthogonalised,
    where_tracks,
    with_tracks,
)
from latentmix.models.gaussian_chain.steps import Evidence, Mask, Transition, predicted, updated
from latentmix.numerics.reducing import total
from latentmix.numerics.scans import passed_on, running


class Messages(NamedTuple):
    """What each track gets from the others."""

    before: Rooted
    """The filtered state at the step before it."""
    ahead: Evidence | None
    """What all later steps say of its last state. None if no sequence is cut."""


class Summary(NamedTuple):
    """A stretch of steps, as a function of the state before it."""

    transition: Transition
    """To its last state, given its evidence."""
    evidence: Evidence
    """About the state before it, up to a factor."""
    has_start: Mask
    """Whether a sequence starts in it. Its last state then owes nothing to the one before."""

    def observing(self, evidence: Evidence, is_seen: Mask) -> "Summary":
        (slopes, state), n = self.transition, len(self.evidence.values)
        update = updated(state, evidence, is_seen, slopes)
        slopes = slopes - compose(state.root, update.misfit_slopes[:, -n:].swapaxes(0, 1))

        columns, inner_product = joined([self.evidence.matrix.swapaxes(0, 1), -update.misfit_slopes], 1), None
        if state.diffuse is not None:
            # Evidence that is only rounding would pass for an observation of a diffuse state.
            inner_product = diffuse.beyond_rounding(total(jnp.abs(columns), 1))
        found = orthogonalised(columns, n, joined([self.evidence.values, update.misfit]), inner_product)
        both = self.evidence._replace(matrix=found.coordinates.swapaxes(0, 1), values=found.data_coordinates)
        evidence = where_tracks(self.has_start, self.evidence, both)
        return Summary(Transition(slopes, update.state), evidence, self.has_start)

    def moved(self, transition: Transition, starts: Mask) -> "Summary":
        slopes, state = self.transition
        slopes = jnp.where(starts[None, None], 0, compose(transition.matrix, slopes))
        state = predicted(state, transition, starts, keeps_back=False).state
        return Summary(Transition(slopes, state), self.evidence, self.has_start | starts)

    def then(self, later: "Summary") -> "Summary":
        return self.observing(later.evidence, jnp.ones(1, bool)).moved(later.transition, later.has_start)


def summaries(chain: Chain) -> Summary:
    """Filter each track from an unknown state before it."""
    state, roots = chain.placeholder, chain.n_covariance_tracks
    state = state._replace(root=jnp.zeros_like(state.root)).widened(chain.count, roots)
    slopes = with_tracks(identity(len(state.mean), state.mean.dtype), roots)
    no_evidence = Evidence(state.root, state.mean, jnp.zeros_like(slopes[0, 0]))

    def step(summary: Summary, own: Chain) -> tuple[Summary, None]:
        return summary.moved(own.entering, own.starts).observing(own.evidence, own.is_seen), None

    return chain.walked(step, Summary(Transition(slopes, state), no_evidence, jnp.zeros(roots, bool)))[0]


def messages(chain: Chain) -> Messages:
    return across(summaries(chain), chain.span) if chain.is_cut else Messages(chain.placeholder, None)


def across(of_tracks: Summary, span: int | None) -> Messages:
    """The first track begins with a start, so it has no use for the state that it gets."""

    def of_next(leaf: Any) -> Any:
        return jnp.concatenate([leaf[..., 1:], jnp.zeros_like(leaf[..., :1])], -1)

    before = running(Summary.then, of_tracks, span).transition.push
    onward = running(Summary.then, of_tracks, span, reverse=True).evidence
    return Messages(jax.tree.map(passed_on, before), jax.tree.map(of_next, onward))
