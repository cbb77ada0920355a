"""How a matrix lies in a GPU's memory.

XLA gives an array the layout that its last reader prefers, and passes that choice back through slices and
loops. It may then transpose all the data at every step.
"""

from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float

from latentmix.numerics.compiling import on_cpu


def by_column(x: Float[Array, "d rows"]) -> Float[Array, "d rows"]:
    """With each column of the data in one stretch of memory, as the data is held."""
    return x if on_cpu() else with_layout_constraint(x, Layout((0, 1)))


def by_row(x: Float[Array, "d rows"]) -> Float[Array, "d rows"]:
    """With each row in one stretch, so that rows can be read in any order."""
    return x if on_cpu() else with_layout_constraint(x, Layout((1, 0)))
