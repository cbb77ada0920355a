"""Coupling layers: some columns pass through, and a small network of those bends the others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.families.flow import splines
from latentmix.numerics.linalg import einsum

# One layer may scale a column by at most this, in logs.
_MOST_SCALING = 2.0
# Past this many standard deviations, a last map is logarithmic. Under normal tails, one outlier would
# outweigh all the other rows.
_TAIL = 6.0


class Layers(NamedTuple):
    """The last input of each map is a constant one."""

    hidden: Float[Array, "k layers hidden kept+1"]
    output: Float[Array, "k layers settings bent hidden+1"]
    """The settings are a shift, a scale, and those of the spline."""


def n_settings(bins: int) -> int:
    return 2 * bins + 1


def forward(layers: Layers, x: Float[Array, "k d rows"]) -> tuple[Array, Float[Array, "k rows"]]:
    """The image of the rows, and the log-determinant of the map there."""

    def through(x: Array, turn: tuple[Layers, Array, Array]) -> tuple[Array, Array]:
        (shift, log_scale, settings), kept, bent = _settings(x, *turn[:2])
        y, log_slopes = splines.forward(settings, (bent - shift) * jnp.exp(log_scale))
        return jnp.concatenate([kept, y], axis=1)[:, turn[2]], (log_slopes + log_scale).sum(1)

    z, log_determinants = jax.lax.scan(through, x, _in_turn(layers, x.shape[1]))
    excess = jnp.log1p(jnp.maximum(jnp.abs(z) - _TAIL, 0))
    return jnp.clip(z, -_TAIL, _TAIL) + jnp.sign(z) * excess, log_determinants.sum(0) - excess.sum(1)


def inverse(layers: Layers, z: Float[Array, "k d rows"]) -> Float[Array, "k d rows"]:
    def back(y: Array, turn: tuple[Layers, Array, Array]) -> tuple[Array, None]:
        (shift, log_scale, settings), kept, bent = _settings(y, *turn[:2])
        x = splines.inverse(settings, bent) * jnp.exp(-log_scale) + shift
        return jnp.concatenate([kept, x], axis=1)[:, turn[2]], None

    z = jnp.clip(z, -_TAIL, _TAIL) + jnp.sign(z) * jnp.expm1(jnp.maximum(jnp.abs(z) - _TAIL, 0))
    return jax.lax.scan(back, z, _in_turn(layers, z.shape[1]), reverse=True)[0]


def _in_turn(layers: Layers, d: int) -> tuple[Layers, Array, Array]:
    """Each layer, its order of the columns with the kept ones first, and the way back from that.

    Each pair of layers splits by one bit of a column's number, so any two columns soon meet.
    """
    numbers, bits = np.arange(layers.hidden.shape[1])[:, None], max((d - 1).bit_length(), 1)
    orders = np.argsort((np.arange(d)[None] >> numbers // 2 % bits) % 2, kind="stable")
    orders = np.where(numbers % 2, orders[:, ::-1], orders)
    return (
        Layers(*(leaf.swapaxes(0, 1) for leaf in layers)),
        jnp.asarray(orders),
        jnp.asarray(orders.argsort()),
    )


def _settings(
    x: Array, layer: Layers, order: Array
) -> tuple[tuple[Array, Array, splines.Settings], Array, Array]:
    def with_one(inputs: Array) -> Array:
        return jnp.pad(inputs, [(0, 0), (0, 1), (0, 0)], constant_values=1)

    kept, bent = jnp.split(x.at[:, order].get(unique_indices=True), [x.shape[1] // 2], axis=1)
    features = jnp.tanh(einsum("khd,kdn->khn", layer.hidden, with_one(kept)))
    groups = jnp.split(layer.output, [1, 2, 2 + layer.output.shape[1] // 2], axis=1)
    shift, scale, heights, slopes = (einsum("ksdh,khn->ksdn", group, with_one(features)) for group in groups)
    log_scale = _MOST_SCALING * jnp.tanh(scale[:, 0] / _MOST_SCALING)
    return (shift[:, 0], log_scale, splines.Settings(heights, slopes)), kept, bent
