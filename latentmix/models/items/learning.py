"""The M-step of an item response model: a step of Fisher scoring that never loses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.models.items.curves import STEEPEST, UNUSED, Items
from latentmix.numerics.linalg import diagonal, diagonal_matrices, einsum, epsilon
from latentmix.numerics.probability import log, safe_counts
from latentmix.parameters.fixed import Fixed

_LEAST_LOGIT = -60.0
_LONGEST_STEP = 2.0
_SHORTENINGS = 1.0, 0.5, 0.1


def improve(
    items: Items, answers: Float[Array, "d categories q"], nodes: Float[Array, "q"], fixed: Fixed
) -> Items:
    """From the expected weight of each answer at each node: every item, and then the deviation."""
    items = _improve_items(items, answers, nodes, "slopes" not in fixed, "intercepts" not in fixed)
    if "latent_variance" in fixed:
        return items

    def of_step(step: Float[Array, "1 1"]) -> Array:
        return items._replace(deviation=items.deviation + step[0, 0]).log_probs(nodes)[None]

    step = _ascent(of_step, answers[None], jnp.ones((1, 1), bool), items.deviation[None])[0, 0]
    return items._replace(deviation=jnp.maximum(jnp.abs(items.deviation + step), epsilon(step) ** 0.5))


def admitted(items: Items, answers: Array, given: Bool[Array, "d categories"]) -> Items:
    """An answer that was not `given` at first leaps to its share, which steps would take long to reach."""
    shares = answers.sum(2) / safe_counts(answers.sum((1, 2)))[:, None]
    is_new = ~given & ~items.is_possible & (shares > 0)
    return items._replace(logits=jnp.where(is_new, log(shares, at_zero=UNUSED), items.logits))


def _improve_items(items: Items, answers: Array, nodes: Array, slopes: bool, intercepts: bool) -> Items:
    is_used = answers.sum(2) > epsilon(answers) ** 2 * answers.sum((1, 2))[:, None]
    varies = is_used.sum(1) > 1

    def tidied(items: Items) -> Items:
        logits = jnp.maximum(jax.nn.log_softmax(items.logits, axis=1), _LEAST_LOGIT)
        return items._replace(
            slopes=jnp.where(varies, items.slopes, 0) if slopes else items.slopes,
            logits=jnp.where(is_used, logits, UNUSED) if intercepts else items.logits,
        )

    def moved(step: Float[Array, "d n"]) -> Items:
        return items._replace(
            slopes=items.slopes + step[:, 0] / items.deviation, logits=items.logits + step[:, 1:]
        )

    items = tidied(items)
    is_free = jnp.concatenate([varies[:, None] & slopes, is_used & intercepts], axis=1)
    step = _ascent(
        lambda step: moved(step).log_probs(nodes)[:, None],
        answers[:, None],
        is_free,
        items.slopes * items.deviation,
    )
    return tidied(moved(step))


def _ascent(
    log_probs: Callable[[Array], Array],
    answers: Float[Array, "groups items categories q"],
    is_free: Bool[Array, "groups n"],
    steepness: Float[Array, "groups"],
) -> Float[Array, "groups n"]:
    """A step for each group of items that share n coordinates. The first of those is their `steepness`."""
    zeros = jnp.zeros(is_free.shape, answers.dtype)
    current, slope = jax.linearize(log_probs, zeros)
    axes = jnp.eye(zeros.shape[1], dtype=zeros.dtype)
    scores = jax.vmap(lambda axis: slope(zeros + axis[None]).reshape(len(zeros), -1), out_axes=1)(axes)
    expected = jnp.exp(current) * answers.sum(2, keepdims=True)
    # The expected answers add nothing to the gradient, but take away its large terms.
    gradient = einsum("gna,ga->gn", scores, (answers - expected).reshape(len(zeros), -1))
    is_held = (jnp.abs(steepness) >= 0.999 * STEEPEST) & (gradient[:, 0] * steepness > 0)
    is_free = is_free.at[:, 0].set(is_free[:, 0] & ~is_held)
    scores, gradient = jnp.where(is_free[:, :, None], scores, 0), jnp.where(is_free, gradient, 0)
    information = einsum("gna,gma->gnm", scores * expected.reshape(len(zeros), 1, -1), scores)
    # A shift of all an item's logits changes nothing, so the information is singular.
    sizes = diagonal(information)
    ridge = diagonal_matrices(jnp.where(sizes > 0, epsilon(sizes) ** 0.5 * sizes, 1))
    step = jnp.linalg.solve(information + ridge, gradient[:, :, None])[:, :, 0]
    step = step / jnp.maximum(jnp.abs(step).max(1, keepdims=True) / _LONGEST_STEP, 1)
    most = jnp.maximum(STEEPEST, jnp.abs(steepness))
    step = step.at[:, 0].set(jnp.clip(step[:, 0], -most - steepness, most - steepness))

    shares, over = jnp.array(_SHORTENINGS, step.dtype), (1, 2, 3)
    gains = jax.vmap(lambda share: (answers * (log_probs(share * step) - current)).sum(over))(shares)
    is_sound = gains >= -2 * epsilon(gains) * (answers * (1 + jnp.abs(current))).sum(over)[None]
    return jnp.where(is_sound.any(0)[:, None], shares[is_sound.argmax(0)][:, None] * step, 0)
