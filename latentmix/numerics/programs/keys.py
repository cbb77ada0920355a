"""Operations on keys, as programs that are kept on disk. JAX would compile its own anew in every process."""

import jax
import numpy as np
from jaxtyping import Array

from latentmix.numerics.compiling import compiled


@compiled(is_brief=True)
def split_in_two(key: Array) -> tuple[Array, Array]:
    first, second = jax.random.split(key)
    return first, second


@compiled(is_brief=True)
def fold_in(key: Array, number: int) -> Array:
    return jax.random.fold_in(key, number)


def host_generator(key: Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(_seed(key)))


@compiled(is_brief=True)
def _seed(key: Array) -> Array:
    return jax.random.bits(key, (4,), "uint32")
