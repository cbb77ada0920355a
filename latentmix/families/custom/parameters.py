"""Describe a user's parameters by the domains that `constraints` names, and scale their coordinates."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.input.arrays import numeric_array
from latentmix.data.layout.rows import Rows
from latentmix.numerics.linalg import inner, tiny
from latentmix.numerics.pytree import same_structure
from latentmix.parameters import domains
from latentmix.parameters.description import Described, Entry, Given, Parameter
from latentmix.parameters.fixed import path_text

_DOMAINS = {
    "real": domains.REAL,
    "positive": domains.POSITIVE,
    "probability": domains.PROBABILITY,
    "simplex": domains.SIMPLEX,
    "unit_vector": domains.UNIT_VECTOR,
    "covariance": domains.COVARIANCE,
}


def matched_to_constraints(definition: Any, given: Given, shared: tuple[str, ...]) -> Any:
    """`definition` is the user's family or model.

    A first axis of k runs over the components, unless the parameter's path is among the `shared`.
    """
    name, params = type(definition).__name__, given.value
    if dataclasses.is_dataclass(params) and jax.tree_util.all_leaves([params]):
        raise TypeError(
            f"{given.path} is a {type(params).__name__}, which is no pytree; use a dict or a NamedTuple, "
            "or decorate it with jax.tree_util.register_dataclass."
        )
    structure: Any
    names, structure = jax.tree.flatten_with_path(definition.constraints(params))
    for path, domain in names:
        if not isinstance(domain, str) or domain not in _DOMAINS:
            raise ValueError(
                f"{name}.constraints gives {domain!r:.60} for {path_text(path)!r}; "
                f"choose from {list(_DOMAINS)}."
            )
    found: Any = jax.tree.structure(params, is_leaf=is_nested_list)
    if found != structure or not names:
        raise ValueError(f"{name}.constraints must be a tree like the parameters, {found}, not {structure}.")
    entries = []
    for (path, domain), value in zip(names, structure.flatten_up_to(params), strict=True):
        part = given.under(path_text(path), numeric_array(value, given.path))
        shape, tied = part.value.shape[len(given.batch) :], _DOMAINS[domain].axes
        if len(shape) < tied or len(set(shape[len(shape) - tied :])) > 1:
            raise ValueError(
                f"{part.path} has shape {shape}, which does not suit its constraint {domain!r}; "
                "change the shape or the constraint."
            )
        is_by_component = (
            len(shape) > tied and shape[0] == given.sizes.get("k") and path_text(path) not in shared
        )
        entries.append(
            part.matched(Parameter(("k", *shape[1:]) if is_by_component else shape, _DOMAINS[domain]))
        )
    return structure.unflatten(entries)


def step_units(
    described: Described,
    log_prob: Callable[[Any, Rows], Float[Array, "k rows"]],
    rows: Rows,
    resp: Float[Array, "k rows"],
    old_units: Any,
    floats_per_row: int,
) -> Any:
    """The scale of each coordinate, from the mean square of the rows' gradients along it."""

    def score(steps: Any, row: Rows, roots: Array) -> Array:
        moved = described.mapped(lambda entry, step: entry.domain.moved(entry.value, step), steps)
        values = log_prob(moved, jax.tree.map(lambda leaf: leaf[..., None], row))
        return jnp.where(roots > 0, roots * values[:, 0], 0).sum()

    def on_block(block: Rows, resp: Array) -> Any:
        origin = described.mapped(lambda entry: jnp.zeros_like(entry.value))
        slopes = jax.vmap(jax.grad(score), (None, -1, -1), -1)(origin, block, jnp.sqrt(resp))
        shares = block.weights * (len(resp) / rows.weights.sum())
        return jax.tree.map(lambda own: inner(own**2, jnp.broadcast_to(shares, own.shape), -1), slopes)

    return described.mapped(_step_unit, rows.sum(on_block, resp, per_lane=floats_per_row), old_units)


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


def _step_unit(entry: Entry, information: Array, old: Array) -> Array:
    # Entries under one joint constraint, such as summing to one, share a scale. Otherwise a step in their
    # redundant direction would change the density.
    axes, longest = tuple(range(-entry.domain.axes, 0)), entry.domain.longest_unit
    information = information.mean(axes, keepdims=True) + jnp.zeros_like(old)
    informed = (information > tiny(information)) & jnp.isfinite(information)
    new = jnp.where(informed, jax.lax.rsqrt(information), jnp.where(old > 0, old, 1))
    # Where the density flattens out, the scale would otherwise grow faster than the steps can follow.
    return jnp.minimum(new, jnp.where(old > 0, jnp.minimum(2 * old, longest), longest))
