"""Networks as pairs of functions, so that any library can supply them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.input.arrays import checked_count, numeric_array
from latentmix.numerics.coordinates import Cursor
from latentmix.numerics.linalg import einsum
from latentmix.parameters.description import Entry, Given, Parameter
from latentmix.parameters.fixed import Fixed, path_text

# The first outputs are near zero, where the model is the columns' own means.
_LAST_LAYER_SCALE = 0.1


@contextmanager
def _for_users_code() -> Iterator[None]:
    """Its products would otherwise be TF32 on a GPU, and it may rely on JAX's usual promotions."""
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


class Network(NamedTuple):
    init: Callable[[Array, Array], Any]
    """From a key and one input to a pytree of arrays."""
    apply: Callable[[Any, Array], Array]
    """From that and one input to one output."""

    @_for_users_code()
    def drawn(self, key: Array, n_inputs: int, dtype: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), self.init(key, jnp.zeros(n_inputs, dtype)))

    @_for_users_code()
    def __call__(self, params: Any, inputs: Float[Array, "rows m"]) -> Float[Array, "rows n"]:
        def one(row: Array) -> Array:
            outputs = self.apply(params, row)
            return jnp.concatenate(outputs) if isinstance(outputs, tuple) else outputs

        return jax.vmap(one)(inputs).astype(inputs.dtype)

    def check_outputs(self, layout: Any, n_inputs: int, n_outputs: int, name: str, purpose: str) -> None:
        shape = jax.eval_shape(self.__call__, layout, jax.ShapeDtypeStruct((1, n_inputs), jnp.float32)).shape[
            1:
        ]
        if shape != (n_outputs,):
            raise ValueError(f"the {name} must give shape ({n_outputs},) for {purpose}, not {shape}.")


def matched_weights(given: Given, weights: Any, layout: Any) -> Any:
    """The entries of a description, for networks whose arrays must have the shapes in `layout`."""
    weights = jax.tree.map(lambda leaf: numeric_array(leaf, given.path), weights)
    found, wanted = ([leaf.shape for leaf in jax.tree.leaves(tree)] for tree in (weights, layout))
    if found != [(*given.batch, *shape) for shape in wanted]:
        raise ValueError(
            f"the networks of {given.path} must have the shapes {wanted} for this model, not {found}."
        )
    return jax.tree.map(
        lambda leaf: Entry(Parameter(leaf.shape[len(given.batch) :]), leaf, given.sizes), weights
    )


def moved_weights(weights: Any, cursor: Cursor, fixed: Fixed) -> Any:
    return jax.tree.map_with_path(
        lambda path, leaf: leaf if path_text(path) in fixed else leaf + cursor.take(*leaf.shape), weights
    )


def checked_widths(hidden: Any) -> tuple[int, ...]:
    return tuple(
        checked_count(width, "hidden", 1, 2**16)
        for width in (hidden if isinstance(hidden, tuple | list) else [hidden])
    )


def checked_network(network: Any, argument: str) -> Network | None:
    if network is None:
        return None
    if not isinstance(network, tuple | list) or len(network) != 2 or not all(map(callable, network)):
        raise TypeError(f"{argument} must be a pair of functions (init, apply), not {network!r:.60}.")
    return Network(*network)


def perceptron(hidden: tuple[int, ...], n_outputs: int) -> Network:
    """Its parameters are a list with a dict of `weights` and `biases` for each layer."""

    def init(key: Array, example: Array) -> list[dict[str, Array]]:
        shapes = list(pairwise([len(example), *hidden, n_outputs]))
        scales = [1.0] * len(hidden) + [_LAST_LAYER_SCALE]
        return [
            {
                "weights": jax.random.normal(own, shape, example.dtype) * (scale * shape[0] ** -0.5),
                "biases": jnp.zeros(shape[1], example.dtype),
            }
            for own, shape, scale in zip(jax.random.split(key, len(shapes)), shapes, scales, strict=True)
        ]

    def apply(layers: list[dict[str, Array]], values: Array) -> Array:
        for index, layer in enumerate(layers):
            inputs = jax.nn.silu(values) if index else values
            values = einsum("m,mn->n", inputs, layer["weights"]) + layer["biases"]
        return values

    return Network(init, apply)
