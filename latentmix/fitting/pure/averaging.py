"""Values that ride along with sums, and come out as they went in when those are added leaf by leaf."""

from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.numerics.pytree import Record, static


@final
class Averaged(Record, eq=False):
    """A pytree with a count. Any weighted sum of several holds their weighted mean.

    A float is kept as two halves of its digits, so that the mean of up to 4,096 equal ones is exact.
    """

    copies: Float[Array, ""]
    upper: Any
    lower: Any
    dtypes: tuple[Any, ...] = static()

    @classmethod
    def of(cls, tree: Any, dtype: Any) -> "Averaged":
        """`dtype` is the floating-point type that stands in for flags and integers."""
        tree = jax.tree.map(jnp.asarray, tree)
        floats = jax.tree.map(lambda leaf: leaf if _is_float(leaf.dtype) else leaf.astype(dtype), tree)
        lower = jax.tree.map(_lower_half, jax.lax.stop_gradient(floats))
        dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves(tree))
        return cls(jnp.ones((), dtype), jax.tree.map(jnp.subtract, floats, lower), lower, dtypes)

    def mean(self) -> Any:
        """A flag is set if it was in any of the terms."""

        def restored(upper: Array, lower: Array, dtype: Any) -> Array:
            # Hidden from XLA, which would turn the division into a less exact product.
            copies = jax.lax.optimization_barrier(jnp.full_like(upper, self.copies.astype(upper.dtype)))
            value = upper / copies + lower / copies
            if dtype == jnp.bool_:
                return value > 0
            return (value if _is_float(dtype) else jnp.round(value)).astype(dtype)

        uppers, structure = jax.tree.flatten(self.upper)
        return jax.tree.unflatten(structure, map(restored, uppers, jax.tree.leaves(self.lower), self.dtypes))


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _lower_half(values: Array) -> Array:
    info = jnp.finfo(values.dtype)
    lower = values - jax.lax.reduce_precision(values, info.nexp, info.nmant // 2)
    return jnp.where(jnp.isfinite(lower), lower, 0)
