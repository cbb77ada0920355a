"""Derive all that a fit needs to know of a user's parameters from the domains that `constraints` names."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.input.arrays import numeric_array
from latentmix.data.input.fixed import Fixed, path_text
from latentmix.data.layout.rows import Rows
from latentmix.families.custom.domains import DOMAINS, Domain
from latentmix.numerics.coordinates import Cursor
from latentmix.numerics.linalg import inner, tiny
from latentmix.numerics.pytree import same_structure


class Parameter(NamedTuple):
    path: str
    domain: Domain
    value: Array


class Parameters(NamedTuple):
    """A tree of values, with the domain of each. Methods give trees of the same structure."""

    leaves: list[Parameter]
    structure: Any

    @classmethod
    def of(cls, definition: Any, params: Any, argument: str = "params") -> "Parameters":
        """`definition` is the user's family or model, and `argument` is what a message calls `params`."""
        name = type(definition).__name__
        if dataclasses.is_dataclass(params) and jax.tree_util.all_leaves([params]):
            raise TypeError(
                f"{argument} is a {type(params).__name__}, which is no pytree; use a dict or a NamedTuple, "
                "or decorate it with jax.tree_util.register_dataclass."
            )
        structure: Any
        domains, structure = jax.tree.flatten_with_path(definition.constraints(params))
        for path, domain in domains:
            if not isinstance(domain, str) or domain not in DOMAINS:
                raise ValueError(
                    f"{name}.constraints gives {domain!r:.60} for {path_text(path)!r}; "
                    f"choose from {list(DOMAINS)}."
                )
        given: Any = jax.tree.structure(params, is_leaf=is_nested_list)
        if given != structure or not domains:
            raise ValueError(
                f"{name}.constraints must be a tree like the parameters, {given}, not {structure}."
            )
        leaves = []
        for (path, domain), value in zip(domains, structure.flatten_up_to(params), strict=True):
            value, axes = numeric_array(value, argument), DOMAINS[domain].axes
            if value.ndim < axes or len(set(value.shape[value.ndim - axes :])) > 1:
                where = _joined(argument, path_text(path))
                raise ValueError(f"{where} has shape {value.shape}, so it is no {domain!r}.")
            leaves.append(Parameter(path_text(path), DOMAINS[domain], value))
        return cls(leaves, structure)

    def arrays(self, dtype: Any = None) -> Any:
        return self._mapped(lambda leaf: leaf.value if dtype is None else jnp.asarray(leaf.value, dtype))

    def check_values(self, argument: str) -> None:
        for path, domain, value in self.leaves:
            domain.check(value, _joined(argument, path))

    def n_free(self) -> dict[str, int]:
        return {path: domain.n_free(value.shape) for path, domain, value in self.leaves}

    def moved(self, units: Any, cursor: Cursor, fixed: Fixed) -> Any:
        """After a step in unconstrained coordinates, each of which is scaled by its unit."""

        def step(leaf: Parameter, unit: Array) -> Array:
            if leaf.path in fixed:
                return leaf.value
            return leaf.domain.moved(leaf.value, unit * cursor.take(*leaf.value.shape))

        return self._mapped(step, units)

    def inside(self, fixed: Fixed) -> Any:
        """Clear of the bounds, which an optimizer cannot leave."""
        return self._mapped(lambda leaf: leaf.value if leaf.path in fixed else leaf.domain.inside(leaf.value))

    def extrapolated(self, by: Any) -> Any:
        return self._mapped(lambda leaf, change: leaf.domain.extrapolated(leaf.value, change), by)

    def units(
        self,
        log_prob: Callable[[Any, Rows], Float[Array, "k rows"]],
        rows: Rows,
        resp: Float[Array, "k rows"],
        old_units: Any,
        floats_per_row: int,
    ) -> Any:
        """The scale of each coordinate, from the mean square of the rows' gradients along it."""

        def score(steps: Any, row: Rows, roots: Array) -> Array:
            moved = self._mapped(lambda leaf, step: leaf.domain.moved(leaf.value, step), steps)
            values = log_prob(moved, jax.tree.map(lambda leaf: leaf[..., None], row))
            return jnp.where(roots > 0, roots * values[:, 0], 0).sum()

        def on_block(block: Rows, resp: Array) -> Any:
            origin = self._mapped(lambda leaf: jnp.zeros_like(leaf.value))
            slopes = jax.vmap(jax.grad(score), (None, -1, -1), -1)(origin, block, jnp.sqrt(resp))
            shares = block.weights * (len(resp) / rows.weights.sum())
            return jax.tree.map(lambda own: inner(own**2, jnp.broadcast_to(shares, own.shape), -1), slopes)

        return self._mapped(_step_unit, rows.sum(on_block, resp, per_lane=floats_per_row), old_units)

    def _mapped(self, function: Callable[..., Array], *trees: Any) -> Any:
        return self.structure.unflatten(map(function, self.leaves, *map(jax.tree.leaves, trees)))


def is_nested_list(node: Any) -> bool:
    """Whether this is an array written as nested lists."""
    return isinstance(node, list) and all(
        isinstance(item, int | float) or is_nested_list(item) for item in node
    )


def check_shapes(given: Any, expected: Any, subject: str) -> None:
    """`subject` begins the message, as in "Exponential.update must give"."""
    pairs = zip(jax.tree.leaves(given), jax.tree.leaves(expected), strict=True)
    if not same_structure(given, expected) or any(jnp.shape(own) != jnp.shape(other) for own, other in pairs):
        shapes, wanted = (jax.tree.map(jnp.shape, tree) for tree in (given, expected))
        raise ValueError(f"{subject} the shapes {wanted}, not {shapes}.")


def _joined(argument: str, path: str) -> str:
    return f"{argument}.{path}" if path else argument


def _step_unit(parameter: Parameter, information: Array, old: Array) -> Array:
    # Entries that a domain ties together share a scale, or its redundant direction would not be flat.
    axes, longest = tuple(range(-parameter.domain.axes, 0)), parameter.domain.longest_unit
    information = information.mean(axes, keepdims=True) + jnp.zeros_like(old)
    informed = (information > tiny(information)) & jnp.isfinite(information)
    new = jnp.where(informed, jax.lax.rsqrt(information), jnp.where(old > 0, old, 1))
    # Where the density flattens out, the scale would otherwise grow faster than the steps can follow.
    return jnp.minimum(new, jnp.where(old > 0, jnp.minimum(2 * old, longest), longest))
