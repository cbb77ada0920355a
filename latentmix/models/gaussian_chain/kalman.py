"""The Kalman filter, the smoother and draws of paths, along all the tracks at once.

The smoother runs on the white noise behind the filtered states, so it inverts no covariance. Results have a
leading axis of steps unless they say otherwise.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.tracks import Tracks
from latentmix.models.gaussian_chain import cuts, diffuse
from latentmix.models.gaussian_chain.chain import Chain
from latentmix.models.gaussian_chain.cuts import Messages
from latentmix.models.gaussian_chain.roots import (
    Matrices,
    Rooted,
    Vectors,
    apply,
    compose,
    identity,
    where_tracks,
    with_tracks,
)
from latentmix.models.gaussian_chain.steps import predicted, updated
from latentmix.numerics.reducing import highest
from latentmix.numerics.scans import passed_on, running

Paths = Float[Array, "steps n tracks"]


class Link(NamedTuple):
    """One step of the filter. With v the predicted state's noise, and u the filtered state's:"""

    filtered: Rooted
    """The state, in terms of u."""
    predicted_root: Matrices
    update: Rooted
    """v, in terms of u."""
    back: Matrices
    rest: Matrices
    """The u of the step before is back @ v, plus rest @ noise that nothing later depends on."""
    log_prob: Float[Array, "tracks"]
    misfit: Any
    """As in `Update`. The smoother has no use for it."""

    def earlier(self, noise: Rooted) -> Rooted:
        """From the distribution of v to that of the u before."""
        root = jnp.concatenate([compose(self.back, noise.root), self.rest], axis=1)
        return Rooted(apply(self.back, noise.mean), root)


class Filtered(NamedTuple):
    links: Link
    messages: Messages

    @property
    def before(self) -> Rooted:
        """The filtered state a step before each."""
        pairs = self.messages.before, self.links.filtered
        return jax.tree.map(lambda first, own: jnp.concatenate([first[None], own[:-1]]), *pairs)

    @property
    def last_noise(self) -> Rooted:
        """The distribution of u at the end of each track, given all the evidence."""
        last = jax.tree.map(lambda leaf: leaf[-1], self.links.filtered)
        if self.messages.ahead is not None:
            return updated(last, self.messages.ahead, jnp.ones(1, bool)).noise
        white = Rooted.white(len(last.mean), last.mean.dtype)._replace(diffuse=last.diffuse)
        return white.widened(last.mean.shape[-1], last.root.shape[-1])


class Smoothed(NamedTuple):
    """Steps given their whole sequences, with slots on the last axes."""

    state: Rooted
    push: Rooted
    """The state less its mean given the one before, or at a start less the first state's mean."""
    before: Rooted
    """The state a step before. It shares its noise with the push."""
    residual: Rooted
    """Of the evidence. It shares its noise with the state."""
    lag_one: Matrices
    """The covariance of the state with the one before."""
    log_prob: Float[Array, "slots"]
    """Of the step's evidence, given the earlier steps'."""


class Smoothing(NamedTuple):
    """What `Smoothed` is made from, a block at a time, as that takes more memory."""

    link: Link
    noise: Rooted
    before: Rooted
    """The filtered state a step before."""

    def moments(self, chain: Chain) -> Smoothed:
        link, noise, before = self
        n, zeros = len(before.mean), jnp.zeros_like(before.mean)
        # Both states are taken relative to the filter's means before this step's evidence, so that large
        # states lose no digits to cancellation.
        predicted_noise = link.update.of(noise)
        moved = Rooted(zeros, link.predicted_root).of(predicted_noise)
        revised = Rooted(zeros, before.root).of(link.earlier(predicted_noise))
        revised = where_tracks(chain.starts, jax.tree.map(jnp.zeros_like, revised), revised)
        matrix = chain.transition.matrix
        root = jnp.pad(moved.root, [(0, 0), (0, 2 * n)] + [(0, 0)] * chain.starts.ndim)
        state = link.filtered.of(noise)
        return Smoothed(
            state,
            Rooted(moved.mean - apply(matrix, revised.mean), root - compose(matrix, revised.root)),
            revised._replace(mean=revised.mean + jnp.where(chain.starts[None], 0, before.mean)),
            chain.evidence.residual(state),
            compose(moved.root, revised.root[:, :n].swapaxes(0, 1)),
            link.log_prob,
        )


def advance(before: Rooted, step: Chain) -> Link:
    state, back, rest = predicted(before, step.entering, step.starts)
    update = updated(state, step.evidence, step.is_seen)
    return Link(update.state, state.root, update.noise, back, rest, update.log_prob, update.misfit)


def forward(chain: Chain, messages: Messages | None = None) -> Filtered:
    messages = cuts.messages(chain) if messages is None else messages
    messages = messages._replace(before=messages.before.widened(chain.count, chain.n_covariance_tracks))

    def step(before: Rooted, own: Chain) -> tuple[Rooted, Link]:
        link = advance(before, own)
        return link.filtered, link

    return Filtered(chain.walked(step, messages.before)[1], messages)


def backward(filtered: Filtered) -> Smoothing:
    @partial(jax.checkpoint, prevent_cse=False)
    def step(noise: Rooted, link: Link) -> tuple[Rooted, Rooted]:
        return link.earlier(link.update.of(noise)).compact(), noise

    links, last = filtered.links, filtered.last_noise._replace(diffuse=None)
    return Smoothing(
        links._replace(misfit=None), jax.lax.scan(step, last, links, reverse=True)[1], filtered.before
    )


def smooth(chain: Chain, filtered: Filtered) -> Smoothed:
    return jax.tree.map(Tracks.flat, backward(filtered)).moments(chain)


def undetermined(filtered: Filtered) -> Float[Array, "n slots"] | None:
    """A direction in which no evidence settles a diffuse state, or zeros. It mixes all such directions."""
    links, last = filtered.links, filtered.last_noise
    if last.diffuse is None:
        return None
    n = len(last.mean)
    # No structure of a model makes square roots of successive numbers cancel.
    mixing = jnp.sqrt(jnp.arange(2, n + 2, dtype=last.mean.dtype))[:, None] % 1 + 2**-0.5

    def step(noise: Vectors, given: tuple[Link, Any]) -> tuple[Vectors, Vectors]:
        link, was_diffuse = given
        state = link.filtered
        assert state.diffuse is not None
        noise = jnp.where(state.diffuse, noise, 0)
        direction = apply(state.root, noise)
        terms = diffuse.sizes(state.root, state.diffuse) * highest(jnp.abs(noise))[None]
        forgotten = apply(link.rest[:, :n], jnp.where(was_diffuse, mixing, 0))
        earlier = apply(link.back, apply(link.update.root, noise)) + forgotten
        earlier = jnp.where(jnp.abs(earlier) > diffuse.tolerance(noise), earlier, 0)
        return earlier, jnp.where(jnp.abs(direction) > diffuse.tolerance(noise) * terms, direction, 0)

    end = apply(last.root, jnp.where(last.diffuse, mixing, 0))
    return Tracks.flat(jax.lax.scan(step, end, (links, filtered.before.diffuse), reverse=True)[1])


def draw(chain: Chain, key: Array) -> Paths:
    """A path given all the evidence. Under `vmap` over keys, the work that takes no key is done once."""
    messages, (n, _), dtype = cuts.messages(chain), chain.first.mean.shape, chain.first.mean.dtype
    noise = jax.random.normal(key, (chain.n_steps + 1, 2 * n, chain.count), dtype)
    if not chain.is_cut:
        return _traced_back(forward(chain, messages), noise)

    def given(before: Vectors, noise: Array) -> Paths:
        certain = chain.placeholder._replace(mean=before, root=jnp.zeros((n, n, 1), dtype))
        return _traced_back(forward(chain, messages._replace(before=certain)), noise)

    # A track's path is an affine function of the state before it, and so is the state at its end.
    # These are taken about the filter's means, so that large states lose no digits.
    means: Vectors = messages.before.mean
    means = jnp.where(jnp.isfinite(means), means, 0)
    _, linear = jax.linearize(lambda before: given(before, jnp.zeros_like(noise))[-1], means)
    slopes = jax.vmap(linear, out_axes=1)(with_tracks(identity(n, dtype), chain.count))
    has_start: Bool[Array, "tracks"] = chain.starts.reshape(-1, chain.count).any(0)
    offsets = given(means, noise)[-1] - jnp.roll(means, -1, -1)
    shifts = running(_then, (slopes, offsets, has_start), chain.span)[1]
    return given(means + passed_on(shifts), noise)


def _traced_back(filtered: Filtered, noise: Float[Array, "steps+1 2*n tracks"]) -> Paths:
    def step(u: Vectors, given: tuple[Link, Vectors]) -> tuple[Vectors, Vectors]:
        link, noise = given
        return apply(link.back, link.update.at(u)) + apply(link.rest, noise), link.filtered.at(u)

    last = filtered.last_noise.at(noise[-1, : noise.shape[1] // 2])
    return jax.lax.scan(step, last, (filtered.links, noise[:-1]), reverse=True)[1]


def _then(first: Any, second: Any) -> Any:
    """One affine map after another."""
    slopes, offsets, has_start = second
    both = compose(slopes, first[0]), apply(slopes, first[1]) + offsets, first[2]
    return where_tracks(has_start, second, both)
