"""Try a model's probes one after another, each until it loses.

Progress is one count: the number of the probe times `_MOST_REPEATS`, plus how often it has been tried.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from latentmix.models.base.probes import Probes
from latentmix.numerics.batching import any_lane, select

Count = Int[Array, ""]
_MOST_REPEATS = 10


def after_loss(count: Count) -> Count:
    return (count + _MOST_REPEATS - 1) // _MOST_REPEATS * _MOST_REPEATS


def next_useful(probes: list[Probes], count: Count) -> tuple[Count, Bool[Array, ""]]:
    """The count, past any probes that would be of no use; and whether there is one left to try."""
    is_useful = jnp.concatenate([kind.is_useful for kind in probes])
    is_left = is_useful & (jnp.arange(len(is_useful), dtype=count.dtype) >= count // _MOST_REPEATS)
    return jnp.maximum(count, _MOST_REPEATS * is_left.argmax().astype(count.dtype)), is_left.any()


def leap(probes: list[Probes], count: Count, params: Any, leaps: Bool[Array, ""]) -> tuple[Any, Count]:
    """The parameters that the probe at this count tries, and the count after it."""

    def chosen() -> tuple[Any, Count]:
        result = params, count
        for kind, number, is_own in _located(probes, count):
            after = count + 1 if kind.repeats else after_loss(count + 1)
            result = select(is_own, (kind.leap(number), after), result)
        return result

    return jax.lax.cond(any_lane(leaps), chosen, lambda: (params, count))


def landing(probes: list[Probes], count: Count, before: Any, stepped: Any) -> Any:
    """The parameters by which the last probe is judged."""
    for kind, _, is_own in _located(probes, count - 1):
        if kind.landing is not None:
            stepped = select(is_own, kind.landing(before, stepped), stepped)
    return stepped


def _located(probes: list[Probes], count: Count) -> list[tuple[Probes, Count, Bool[Array, ""]]]:
    """Each kind, the probe's number within it, and whether the probe is of that kind."""
    found, number = [], count // _MOST_REPEATS
    for kind in probes:
        size = len(kind.is_useful)
        found.append((kind, number, (number >= 0) & (number < size)))
        number = number - size
    return found
