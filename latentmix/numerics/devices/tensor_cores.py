"""Float32 products on a GPU's tensor cores, as three products in TF32 (Ootomo and Yokota, 2022).

Each factor is split into two parts of 11 bits, and the product of the two small parts is left out.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from latentmix.numerics.compiling import default_device, on_cpu
from latentmix.numerics.linalg import einsum_in_pieces

# A100, H100 and B200. Older cards have no TF32, and on the others it is at most twice as fast as float32.
_CAPABILITIES = "8.0", "9.0", "10.0", "10.3"
# A product with a shorter side waits for memory, not for arithmetic.
_SHORTEST_SIDE = 32


def are_worthwhile(dtype: DTypeLike, *sides: int) -> bool:
    """For a product that has these two sides beside the rows."""
    if on_cpu() or dtype != jnp.float32 or min(sides) < _SHORTEST_SIDE:
        return False
    # Only a program that is compiled ahead, with no GPU at hand, finds a device without a capability.
    return getattr(default_device(), "compute_capability", "9.0") in _CAPABILITIES


def error_growth(terms: int) -> float:
    """The error of a sum of this many products, in epsilons of the sizes of its terms.

    Tensor cores truncate their sums, so errors add up where those of rounding would mostly cancel.
    """
    return 4 + terms / 32


def tensor_einsum(subscripts: str, left: Array, right: Array) -> Array:
    return einsum_in_pieces(_product, subscripts, left, right)


def _product(subscripts: str, left: Array, right: Array) -> Array:
    # A fit may be placed on another kind of device than the default, and only CUDA has this algorithm.
    return jax.lax.platform_dependent(
        left,
        right,
        cuda=partial(jnp.einsum, subscripts, precision=jax.lax.DotAlgorithmPreset.TF32_TF32_F32_X3),
        default=partial(jnp.einsum, subscripts, precision=jax.lax.Precision.HIGHEST),
    )
