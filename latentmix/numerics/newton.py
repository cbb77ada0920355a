"""Newton steps: on linear predictors, from a gradient and a curvature that add up, and on a single scale."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.numerics import linalg
from latentmix.numerics.derivatives import safe_sqrt
from latentmix.numerics.linalg import einsum

# The most that a step changes a linear predictor, in root mean square. Beyond, no link is near quadratic.
_LONGEST_STEP = 2.0
_DAMPING_EPSILONS = 8
_LONGEST_LOG_STEP = 8.0


def steps_with_shared(
    gradient: Float[Array, "k problems m"],
    curvature: Float[Array, "k #problems m m"],
    ridge: Float[Array, "k #problems m"],
    own: Float[Array, "k m free"],
    shared: Float[Array, "k problems m common"] | None = None,
) -> Float[Array, "k problems m"]:
    """Maximise k quadratics, each along its `own` directions, and all together along the `shared` ones.

    `curvature` is minus the Hessian. Each quadratic's own coordinates are eliminated first, so the work
    grows in proportion to k.
    """
    (k, problems, m), n_curvatures = gradient.shape, curvature.shape[1]
    curvature = curvature + ridge[..., None] * jnp.eye(m, dtype=ridge.dtype)[None, None]
    of_own = einsum("kmf,kbmn,kng->kbfg", own, curvature, own)

    def eliminated(right: Float[Array, "k problems m r"]) -> Array:
        projected = einsum("kmf,kbmr->kbfr", own, right)
        if not own.size:
            return jnp.zeros_like(right)
        if n_curvatures == problems:
            return einsum("kmf,kbfr->kbmr", own, _solved(of_own, projected, linalg.diagonal(of_own)))
        side_by_side = projected.swapaxes(1, 2).reshape(k, 1, own.shape[2], -1)
        solved = _solved(of_own, side_by_side, linalg.diagonal(of_own))
        return einsum("kmf,kfbr->kbmr", own, solved.reshape(k, -1, problems, right.shape[3]))

    if shared is None or not shared.size:
        return eliminated(gradient[..., None])[..., 0]
    pulls = einsum("kbmn,kbns->kbms", jnp.broadcast_to(curvature, (k, problems, m, m)), shared)
    both = eliminated(jnp.concatenate([gradient[..., None], pulls], axis=3))
    # The shared directions, with each quadratic's own coordinates following them.
    followed = shared - both[..., 1:]
    of_shared, slopes = einsum("kbms,kbmt->bst", followed, pulls), einsum("kbms,kbm->bs", followed, gradient)
    common = _solved(of_shared, slopes[..., None], (shared * pulls).sum((0, 2)))[..., 0]
    return both[..., 0] + einsum("kbms,bs->kbm", followed, common)


def _solved(matrices: Float[Array, "*batch f f"], right: Float[Array, "*batch f r"], sizes: Array) -> Array:
    """With damping in proportion to `sizes`. A coordinate that has no size gets no step."""
    size, has_weight = sizes.shape[-1], sizes > linalg.tiny(sizes) ** 0.5
    units = jnp.where(has_weight, jax.lax.rsqrt(jnp.where(has_weight, sizes, 1)), 0).reshape(-1, size, 1)
    damping = jnp.where(has_weight, _DAMPING_EPSILONS * linalg.epsilon(sizes), 1).astype(sizes.dtype)
    scaled = matrices.reshape(-1, size, size) * units * units.mT + linalg.diagonal_matrices(
        damping.reshape(-1, size)
    )
    inverse = linalg.invert_lower(linalg.cholesky(scaled, jnp.ones_like(units[..., 0])))
    half = einsum("bfg,bgr->bfr", inverse, units * right.reshape(len(units), size, -1))
    return (units * einsum("bgf,bgr->bfr", inverse, half)).reshape(right.shape)


def shortened(steps: Array, gains: Array, information: Array) -> Array:
    """Newton steps, given their products with the gradient and the curvature in the intercepts."""
    length, longest = safe_sqrt(jnp.maximum(gains, 0)), _LONGEST_STEP * safe_sqrt(information)
    return steps * jnp.where(length > longest, longest / jnp.where(length > 0, length, 1), 1)


def inverse_of_power_law(
    function: Callable[[Array], Array], values: Array, guesses: Array, steps: int = 5
) -> Array:
    """Invert a positive function that falls about as a power, by Newton's method in logarithms."""

    def refine(_: Array, x: Array) -> Array:
        found, slope = jax.jvp(function, (x,), (x,))
        return x * jnp.exp(
            jnp.clip(jnp.log(values / found) * (found / slope), -_LONGEST_LOG_STEP, _LONGEST_LOG_STEP)
        )

    highest = linalg.epsilon(values) ** -2
    return jax.lax.fori_loop(
        0, steps, lambda i, x: jnp.minimum(refine(i, x), highest), jnp.minimum(guesses, highest)
    )
