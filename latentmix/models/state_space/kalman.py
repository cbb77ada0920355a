"""The square-root Kalman filter and smoother.

A Gaussian vector is kept as a mean plus a root times white noise, and every step only rotates that
noise. The smoother runs on the noise as well, so no covariance is ever subtracted or inverted, and
singular ones need no care. Arrays have their tracks on the last axis.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.rows import Rows
from latentmix.models.base.sequential import tracks_of
from latentmix.models.state_space.observations import White, whiten
from latentmix.models.state_space.parameters import System
from latentmix.numerics.linalg import tiny
from latentmix.numerics.reducing import total

Matrices = Float[Array, "n m tracks"]
Vectors = Float[Array, "n tracks"]


class Rooted(NamedTuple):
    """The vector mean + root @ white noise."""

    mean: Vectors
    root: Matrices

    def at(self, noise: Vectors) -> Vectors:
        return self.mean + apply(self.root, noise)

    def of(self, noise: "Rooted") -> "Rooted":
        """The same vector, once its noise is known to be distributed so."""
        return Rooted(self.at(noise.mean), compose(self.root, noise.root))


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

    def earlier(self, noise: Rooted) -> Rooted:
        """From the distribution of v to that of the u before."""
        return Rooted(
            apply(self.back, noise.mean), jnp.concatenate([compose(self.back, noise.root), self.rest], axis=1)
        )


def apply(matrices: Matrices, vectors: Vectors) -> Vectors:
    return total(matrices * vectors[None], 1)


def compose(left: Matrices, right: Matrices) -> Matrices:
    return total(left[:, :, None] * right[None], 1)


def advance(
    system: System,
    before: Rooted,
    starts: Bool[Array, "tracks"],
    is_seen: Bool[Array, "tracks"],
    seen: White,
    first: Rooted | None = None,
) -> Link:
    """Where a sequence starts, its state is `first`, or else the system's first state."""
    n, tracks = before.mean.shape
    first = first or Rooted(system.initial_mean[:, None], system.initial_root[:, :, None])
    identity = jnp.broadcast_to(jnp.eye(n, dtype=before.mean.dtype)[:, :, None], (n, n, tracks))
    transition, at_start = system.transition_matrix[:, :, None], starts[None, None]
    mean = jnp.where(starts[None], first.mean, apply(transition, before.mean))
    carried = jnp.where(at_start, 0, compose(transition, before.root))
    fresh = jnp.where(at_start, first.root, system.transition_root[:, :, None])
    roots, rest = _orthogonalised(_blocks([carried, fresh], [identity, jnp.zeros_like(identity)]), n)
    root = roots[:n]

    # The new v minimises |v|^2 + |surprise - slopes @ v|^2.
    slopes = jnp.where(is_seen[None, None], compose(seen.matrix, root), 0).swapaxes(0, 1)
    surprise = jnp.where(is_seen[None], seen.values - apply(seen.matrix, mean), 0)[None]
    stacked = _blocks(
        [slopes, identity], [surprise, jnp.zeros_like(identity[:1])], [jnp.zeros_like(slopes), identity]
    )
    factors, left = _orthogonalised(stacked, n)
    update = Rooted(-left[n, -n:], factors[n + 1 :])
    log_scales = total(jnp.log(total(identity * factors[:n])))
    log_prob = jnp.where(is_seen, seen.log_normalisers - log_scales - total(left[n] ** 2) / 2, 0)
    return Link(Rooted(mean, root).of(update), root, update, roots[n:], rest[n:], log_prob)


def forward(system: System, rows: Rows) -> Link:
    """Each leaf of the result has a leading axis of steps."""
    tracks, white = tracks_of(rows), whiten(system, rows)
    names = ["values", "matrix", "log_normalisers"] if rows.gaps else ["values"]
    varying = {name: tracks.grid(getattr(white, name)) for name in names}

    @partial(jax.checkpoint, prevent_cse=False)
    def step(before: Rooted, given: Any) -> tuple[Rooted, Link]:
        starts, is_seen, varying, first = given
        link = advance(system, before, starts, is_seen, white._replace(**varying), first)
        return link.filtered, link

    starts, is_seen, first = jax.tree.map(tracks.grid, (tracks.starts, rows.weights > 0, tracks.first))
    steps = starts, is_seen, varying, first
    return jax.lax.scan(step, _white_noise(len(system.centre), tracks.count, rows.x.dtype), steps)[1]


def backward(links: Link) -> Rooted:
    """The distribution of each step's u, given its whole sequence."""
    _, n, tracks = links.filtered.mean.shape

    @partial(jax.checkpoint, prevent_cse=False)
    def step(noise: Rooted, link: Link) -> tuple[Rooted, Rooted]:
        mean, root = link.earlier(link.update.of(noise))
        return Rooted(mean, _orthogonalised(root, n)[0]), noise

    return jax.lax.scan(step, _white_noise(n, tracks, links.log_prob.dtype), links, reverse=True)[1]


def smooth(links: Link) -> Rooted:
    return jax.vmap(Rooted.of)(links.filtered, backward(links))


def draw(links: Link, key: Array) -> Float[Array, "steps n tracks"]:
    steps, n, tracks = links.filtered.mean.shape
    noise = jax.random.normal(key, (steps + 1, 2 * n, tracks), links.log_prob.dtype)

    def step(u: Vectors, given: tuple[Link, Vectors]) -> tuple[Vectors, Vectors]:
        link, noise = given
        v = link.update.at(u)
        return apply(link.back, v) + apply(link.rest, noise), link.filtered.at(u)

    return jax.lax.scan(step, noise[-1, :n], (links, noise[:-1]), reverse=True)[1]


def lower_root(root: Float[Array, "n m"]) -> Float[Array, "n n"]:
    """The triangular root of the same covariance, which may be singular."""
    return _orthogonalised(root[:, :, None], len(root))[0][:, :, 0]


def _white_noise(n: int, tracks: int, dtype: Any) -> Rooted:
    return Rooted(
        jnp.zeros((n, tracks), dtype), jnp.tile(jnp.eye(n, dtype=dtype)[:, :, None], (1, 1, tracks))
    )


def _blocks(*rows: list[Matrices]) -> Matrices:
    return jnp.concatenate([jnp.concatenate(row, axis=1) for row in rows])


def _orthogonalised(rows: Matrices, n: int) -> tuple[Matrices, Matrices]:
    """Every row in an orthonormal basis of the first n, and what is left of it.

    This is modified Gram-Schmidt, which vectorises along the tracks as a library's QR does not.
    """
    index = jnp.arange(len(rows))[:, None, None]

    def sweep(rows: Matrices, j: Array) -> tuple[Matrices, Vectors]:
        pivot = rows[j]
        squares = total(pivot**2)
        is_flat = squares < tiny(rows)
        unit = pivot * jnp.where(is_flat, 0, jax.lax.rsqrt(jnp.where(is_flat, 1, squares)))[None]
        along = apply(rows, unit)
        return jnp.where(index <= j, 0, rows - along[:, None] * unit[None]), along

    left, coordinates = jax.lax.scan(sweep, rows, jnp.arange(n))
    return coordinates.swapaxes(0, 1), left
