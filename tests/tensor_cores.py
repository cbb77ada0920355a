"""A float32 product as three products on tensor cores, emulated at its least accurate.

Factors are split by truncation. Each instruction adds four exact products to the running sum, cuts all five
terms to 25 bits of the largest, and truncates the result (Fasi and others, 2021, on the A100).
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

_PRODUCTS_AT_ONCE, _TF32_BITS, _FLOAT32_BITS, _ALIGNED_BITS = 4, 11, 24, 25


def truncated(values, bits, largest=None):
    unit = np.ldexp(1.0, np.frexp(values if largest is None else largest)[1] - bits)
    return np.trunc(values / unit) * unit


def split(values):
    high = truncated(np.float64(values), _TF32_BITS)
    return high, truncated(values - high, _TF32_BITS)


def tf32_product(subscripts, left, right):
    inputs, output = subscripts.split("->")
    letters = inputs.split(",")
    (summed,) = set(letters[0]) - set(output)
    total = 0.0
    for first in range(0, left.shape[letters[0].index(summed)], _PRODUCTS_AT_ONCE):
        parts = [
            side[(slice(None),) * own.index(summed) + (slice(first, first + _PRODUCTS_AT_ONCE),)]
            for own, side in zip(letters, (left, right), strict=True)
        ]
        products = np.einsum(f"{inputs}->{summed}{output}", *parts)
        largest = np.maximum(np.abs(products).max(0), np.abs(total))
        aligned = partial(truncated, bits=_ALIGNED_BITS, largest=largest)
        total = truncated(aligned(total) + aligned(products).sum(0), _FLOAT32_BITS)
    return np.float32(total)


def three_products(subscripts, left, right):
    (left_high, left_low), (right_high, right_low) = split(np.asarray(left)), split(np.asarray(right))
    product = partial(tf32_product, subscripts)
    return product(left_low, right_high) + product(left_high, right_low) + product(left_high, right_high)


def emulated(subscripts, left, right):
    result = jax.eval_shape(partial(jnp.einsum, subscripts), left, right)
    return jax.pure_callback(
        partial(three_products, subscripts), result, left, right, vmap_method="sequential"
    )
