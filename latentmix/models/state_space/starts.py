"""Starts for a state-space model."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.models.gaussian_chain.roots import Rooted, Vectors
from latentmix.models.state_space.equations import Free, Sums, covariance_of, least_squares, root_of
from latentmix.models.state_space.parameters import System
from latentmix.numerics.linalg import einsum, epsilon, inner
from latentmix.numerics.probability import safe_counts
from latentmix.parameters.fixed import Fixed

# Successive starts cycle through these factors, by which each further lag is down-weighted.
_DECAYS = 0.9, 0.5, 1.0, 0.7
_LAGGED_PER_STATE = 6
# The least share of a variance that a start leaves to noise, as EM is slow to raise one near zero.
_LEAST_NOISE = 0.1


def draw(
    key: Array,
    number: Array,
    rows: Rows,
    terms: Vectors,
    base: System,
    fixed: Fixed,
    floors: Float[Array, "d"],
) -> System:
    """From `base`, which holds the fixed values and the offset. `terms` are those of the emissions."""
    is_known = rows.is_known
    if len(terms) and "emission_inputs" not in fixed:
        base = _with_inputs(number, rows, terms, base, "emission_offset" not in fixed)
    seen = jnp.where(is_known, rows.x - base.emission.shifts(terms), 0)
    if "emission_matrix" not in fixed:
        scales = _scales(seen, is_known, rows, floors)
        start = _from_lags(key, number, rows, base, seen / scales[:, None], scales)
    else:
        # A level may lie far from zero, so its noise is judged by how far it moves.
        sizes = _differences(rows, seen, is_known) if "initial_covariance" in fixed else (seen, is_known)
        start = _from_scales(key, base, _scales(*sizes, rows, floors))
    return with_fixed_values(start, base, fixed)


def with_fixed_values(start: System, base: System, fixed: Fixed) -> System:
    for name in "transition", "emission":
        free, held = Free.of(name, fixed), getattr(base, name)
        kept = {
            part: own for part, own, is_free in zip(held._fields, held, free[:4], strict=False) if not is_free
        }
        start = start._replace(**{name: getattr(start, name)._replace(**kept)})
    return start._replace(initial_root=base.initial_root) if "initial_covariance" in fixed else start


def _scales(values: Array, is_known: Array, rows: Rows, floors: Array) -> Float[Array, "d"]:
    shares = (rows.weights / rows.weights.sum())[None]
    return jnp.sqrt(
        inner(values**2, shares, 1) / safe_counts(inner(is_known.astype(values.dtype), shares, 1)) + floors
    )


def _differences(rows: Rows, values: Array, is_known: Array) -> tuple[Array, Array]:
    """From each known cell's latest predecessor, and where there is one."""
    tracks = tracks_of(rows)
    earlier = tracks.before(tracks.latest(jnp.where(is_known, values, jnp.nan), is_known))
    is_known = is_known & ~tracks.starts[None] & ~jnp.isnan(earlier)
    return jnp.where(is_known, values - jnp.where(is_known, earlier, 0), 0), is_known


def _with_inputs(number: Array, rows: Rows, terms: Vectors, base: System, has_offset: bool) -> System:
    """Every other start regresses on the inputs. It takes differences, as the state may drift."""
    emission, (d, slots) = base.emission, rows.x.shape
    is_known = jnp.vstack([rows.is_known, jnp.broadcast_to(rows.weights > 0, terms.shape)])
    moves, _ = _differences(rows, jnp.vstack([rows.filled(), terms]), is_known)
    sums = Sums.of(rows.weights, Rooted(moves[:d], jnp.zeros((d, 1, slots), moves.dtype)), terms=moves[d:])
    slopes = least_squares(sums, jnp.zeros_like(emission.terms_centre), np.arange(len(terms)), False)[0]
    slopes = jnp.where(number % 2 == 0, slopes, 0)
    offset = emission.offset - jnp.where(has_offset, einsum("dp,p->d", slopes, emission.terms_centre), 0)
    return base._replace(emission=emission._replace(inputs=slopes, offset=offset))


def _from_lags(key: Array, number: Array, rows: Rows, base: System, standard: Array, scales: Array) -> System:
    """Take the principal components of the last few steps for the states, and regress on them."""
    tracks, n, d, dtype = tracks_of(rows), len(base.centre), len(standard), standard.dtype

    def lag(latest: Array, _: None) -> tuple[Array, Array]:
        return jnp.where(tracks.starts[None], 0, tracks.before(latest)), latest

    depth = -(-_LAGGED_PER_STATE * n // d)
    lagged = jax.lax.scan(lag, standard, length=depth + 1)[1].reshape(-1, len(rows.weights))
    square = einsum("an,bn->ab", lagged * (tracks.weights / rows.weights.sum())[None], lagged)
    now, crossed = square[:-d, :-d], square[:-d, d:]

    decay = jnp.array(_DECAYS, dtype)[number % len(_DECAYS)]
    emphasis = jnp.repeat(decay ** jnp.arange(depth, dtype=dtype), d)
    emphasis = emphasis * jnp.exp(
        jnp.where(number == 0, 0, jax.random.normal(key, emphasis.shape, dtype) / 2)
    )
    sizes, axes = jnp.linalg.eigh(emphasis[:, None] * now * emphasis[None])
    sizes = jnp.maximum(sizes[-n:], epsilon(sizes) ** 0.5 * jnp.maximum(sizes[-1], 1))
    to_states = (axes[:, -n:] * emphasis[:, None] * jax.lax.rsqrt(sizes)[None])[:, ::-1]

    identity = jnp.eye(n, dtype=dtype)
    transition = einsum("am,ab,bn->mn", to_states, crossed, to_states)
    emission = einsum("da,an->dn", now[:d], to_states)
    pushes = identity - (1 - _LEAST_NOISE) * covariance_of(transition)
    unexplained = jnp.maximum(1 - (emission**2).sum(1), _LEAST_NOISE)
    return base._replace(
        transition=base.transition._replace(matrix=transition, root=root_of(pushes)),
        emission=base.emission._replace(
            matrix=scales[:, None] * emission, root=jnp.diag(scales * jnp.sqrt(unexplained))
        ),
    )


def _from_scales(key: Array, base: System, scales: Array) -> System:
    """A fixed emission matrix settles the states' units. How the variance is shared is left to chance."""
    n, reach = len(base.centre), (jnp.abs(base.emission.matrix) / scales[:, None]).max(0)
    units = 1 / jnp.where(reach > 0, reach, jnp.where(reach.max() > 0, reach.max(), 1))
    shares = 100 ** -jax.random.uniform(key, (n + len(scales),), scales.dtype)
    return base._replace(
        initial_root=jnp.diag(units),
        # The neutral root is the identity, but for the entries that may have no noise.
        transition=base.transition._replace(root=base.transition.root * (units * shares[:n])[None]),
        emission=base.emission._replace(root=jnp.diag(scales * jnp.sqrt(shares[n:]))),
    )
