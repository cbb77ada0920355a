"""The objective of a model with one discrete latent per row, in a form that can be differentiated.

Each block is computed again on the way back, so a gradient holds no array of rows by components.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows, representatives
from latentmix.families.base import Change
from latentmix.numerics.linalg import inner

# The backward pass of a gradient needs about this many times the temporaries of the forward pass.
_GRADIENT_TEMPORARIES = 2
# A change is measured on this many rows, and only under the components that may have emitted them.
_MEASURED_ROWS, _LEAST_RESPONSIBILITY = 256, 1e-3


class Joint(NamedTuple):
    """Rows and their components at given parameters."""

    scores: Callable[[Rows], Float[Array, "k rows"]]
    """The log joint density, which is -inf where a row's known label rules a component out."""
    assign: Callable[[Float[Array, "k rows"]], tuple[Float[Array, "k rows"], Float[Array, "rows"]]]
    """From scores to responsibilities and each row's part of the objective."""
    floats_per_row: int


class Totals(NamedTuple):
    objective: Float[Array, ""]
    counts: Float[Array, "k"]


class Terms(NamedTuple):
    """The data's part of the bound at given responsibilities."""

    expected_log_joint: Float[Array, ""]
    entropy: Float[Array, ""]
    latent_kl: Float[Array, ""]


def totals(joint: Joint, rows: Rows) -> Totals:
    return _sum(lambda block: _totals(block, *joint.assign(joint.scores(block))), joint, rows)


def expected_gain(joint: Joint, reference: Joint, rows: Rows) -> tuple[Float[Array, ""], Totals]:
    """The rise in the log joint density under the reference's responsibilities, and the reference's totals.

    Subtracting row by row keeps a gain that the difference of two totals would round away.
    """

    def on_block(block: Rows) -> tuple[Array, Totals]:
        before = reference.scores(block)
        resp, values = reference.assign(before)
        gains = expectation(resp, joint.scores(block) - before)
        return inner(block.weights, gains, 0), _totals(block, resp, values)

    return _sum(on_block, joint, rows)


def terms(joint: Joint, rows: Rows, given: Float[Array, "k rows"] | None) -> Terms:
    """Without `given`, at the best responsibilities."""

    def on_block(block: Rows, resp: Array | None) -> Terms:
        scores = joint.scores(block)
        best, values = joint.assign(scores)
        resp = best if resp is None else resp
        logs = jnp.log(jnp.where(resp > 0, resp, 1))
        parts = scores, -logs, logs - (scores - values[None])
        counted = jnp.where(block.weights[None] > 0, resp, 0)
        return Terms(*(inner(block.weights, expectation(counted, part), 0) for part in parts))

    return _sum(on_block, joint, rows, given)


def change(old: Joint, new: Joint, rows: Rows) -> Change:
    """How far a step moved the log joint densities of some rows. Half its mean square is about its gain."""
    rows = rows._replace(tracks=None)
    few = rows.take(representatives(rows.weights, _MEASURED_ROWS))
    before, after = old.scores(few), new.scores(few)
    resp = jax.lax.stop_gradient(old.assign(before)[0])
    counts = (resp > _LEAST_RESPONSIBILITY) & jnp.isfinite(before) & jnp.isfinite(after)
    return Change(jnp.where(counts, after - before, 0), jnp.where(counts, resp, 0) / _MEASURED_ROWS)


def _sum(on_block: Callable[..., Any], joint: Joint, rows: Rows, *per_row: Any) -> Any:
    recomputed = jax.checkpoint(on_block, prevent_cse=False)
    return rows.sum(recomputed, *per_row, per_lane=_GRADIENT_TEMPORARIES * joint.floats_per_row)


def _totals(block: Rows, resp: Array, values: Array) -> Totals:
    return Totals(inner(block.weights, values, 0), inner(resp, block.weights[None], 1))


def expectation(resp: Float[Array, "k rows"], values: Float[Array, "k rows"]) -> Float[Array, "rows"]:
    return inner(resp, jnp.where(resp > 0, values, 0), 0)
