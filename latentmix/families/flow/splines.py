"""Monotone rational-quadratic splines (Durkan and others, 2019), which are the identity outside a range."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_BOUND = 4.0
# Heights and slopes stay within this factor, in logs, so that no bin closes up in float32.
_MOST_STRETCH = 3.0


class _Bin(NamedTuple):
    left: Array
    bottom: Array
    height: Array
    slope: Array
    """Of the chord."""
    left_slope: Array
    right_slope: Array


class Settings(NamedTuple):
    """Unconstrained, for bins of equal width. Zeros give the identity."""

    heights: Float[Array, "k bins d rows"]
    slopes: Float[Array, "k bins-1 d rows"]


def forward(settings: Settings, x: Float[Array, "k d rows"]) -> tuple[Array, Array]:
    """The values, and the logarithms of the slopes."""
    inside = jnp.clip(x, -_BOUND, _BOUND)
    left, bottom, height, slope, first, last = _bin_of(settings, inside, is_output=False)
    place = (inside - left) * slope / height
    both = place * (1 - place)
    divisor = slope + (first + last - 2 * slope) * both
    value = bottom + height * (slope * place**2 + first * both) / divisor
    steepness = (slope / divisor) ** 2 * (last * place**2 + 2 * slope * both + first * (1 - place) ** 2)
    is_inside = jnp.abs(x) < _BOUND
    return jnp.where(is_inside, value, x), jnp.log(jnp.where(is_inside, steepness, 1))


def inverse(settings: Settings, y: Float[Array, "k d rows"]) -> Array:
    inside = jnp.clip(y, -_BOUND, _BOUND)
    left, bottom, height, slope, first, last = _bin_of(settings, inside, is_output=True)
    rise = jnp.clip((inside - bottom) / height, 0, 1)
    # The root of a quadratic, in a form whose terms do not cancel near either end.
    lean, product = first * (1 - rise) - last * rise, 4 * slope**2 * rise * (1 - rise)
    far = jnp.sqrt(lean**2 + product) + jnp.abs(lean)
    place = 2 * slope * rise / (2 * slope * rise + jnp.where(lean > 0, far, product / far))
    return jnp.where(jnp.abs(y) < _BOUND, left + place * height / slope, y)


def _bin_of(settings: Settings, values: Array, is_output: bool) -> _Bin:
    """By masks over a few bins: on a CPU, the gradient of a gather or a slice is several times slower."""
    heights, slopes = (jnp.exp(_MOST_STRETCH * jax.nn.soft_sign(part / _MOST_STRETCH)) for part in settings)
    bins = heights.shape[1]
    width, unit = 2 * _BOUND / bins, 2 * _BOUND / _total(heights)
    if is_output:
        tops = unit[:, None] * jnp.cumsum(heights[:, :-1], axis=1)
        index = _total((values[:, None] + _BOUND >= tops).astype(values.dtype))
    else:
        index = jnp.minimum(jnp.floor((values + _BOUND) / width), bins - 1)
    ahead = jnp.arange(bins, dtype=values.dtype).reshape(1, -1, 1, 1) - index[:, None]
    height, below = (unit * _total(jnp.where(mask, heights, 0)) for mask in (ahead == 0, ahead < 0))
    first, last = (1 + _total(jnp.where(ahead[:, 1:] == side, slopes - 1, 0)) for side in (0, 1))
    return _Bin(index * width - _BOUND, below - _BOUND, height, height / width, first, last)


def _total(by_bin: Array) -> Array:
    return reduce(jnp.add, jnp.unstack(by_bin, axis=1))
