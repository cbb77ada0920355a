"""Steps in the unconstrained coordinates of covariances, which keep to each code's constraint."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.families.gaussian.spectra import Code, along, common_axes
from latentmix.numerics import linalg
from latentmix.numerics.coordinates import Steps, above, at_origin
from latentmix.numerics.devices.factorisations import principal_axes
from latentmix.numerics.linalg import einsum

Matrices = Float[Array, "#k d d"]

# Rotating two axes of nearly equal variance barely changes the density, so this floor on the information
# limits the angle of a step.
_LEAST_TURN_INFORMATION = 0.1


def moved_deviations(
    code: Code, deviations: Float[Array, "k d"], floors: Float[Array, "k d"], steps: Steps
) -> Float[Array, "k d"]:
    d = deviations.shape[1]
    if code.is_mixed:
        return deviations * jnp.exp(_log_deviations(code, steps, d))
    width = 1 if code.shape == "I" else d
    floors = floors.max((0,) * code.is_common + (1,) * (width < d), keepdims=True)
    growth = _of(code.volume, steps, width) * (2 * d / width) ** -0.5
    return jnp.sqrt(above(deviations**2, floors, deviations * growth))


def moved_factors(code: Code, factors: Matrices, floors: Matrices, steps: Steps) -> Matrices:
    """`floors` is the least covariance, whitened."""
    d = factors.shape[1]
    if code.shape != code.orientation:
        step = jnp.linalg.cholesky(linalg.gram(_turned(code, factors, steps)))
    elif code.is_mixed:
        step = jnp.linalg.cholesky(
            linalg.gram(jnp.eye(d, dtype=factors.dtype)[None] + _strain(code.shape, steps, d))
        )
        growth = _of(code.volume, steps, 1) * (2 * d) ** -0.5
        step = step * jnp.exp(growth - jnp.log(linalg.diagonal(step)).mean(1, keepdims=True))[:, :, None]
    else:
        step = jnp.linalg.cholesky(_above_floor(floors, _strain(code.volume, steps, d)))
    return einsum("kde,kef->kdf", factors, step)


def _of(letter: str, steps: Steps, *shape: int) -> Array:
    return steps.each(*shape) if letter == "V" else steps.pooled(*shape)


def _log_deviations(code: Code, steps: Steps, d: int) -> Float[Array, "#k d"]:
    volumes, shapes = _of(code.volume, steps, 1) * d**-0.5, _of(code.shape, steps, d)
    return (volumes + shapes - shapes.mean(1, keepdims=True)) * 2**-0.5


def _strain(letter: str, steps: Steps, d: int) -> Matrices:
    matrices = _of(letter, steps, d, d)
    return (matrices + matrices.mT) * 8**-0.5


def _above_floor(floors: Matrices, strain: Matrices) -> Matrices:
    """The floor plus a square, which without strain is the identity."""
    frozen = at_origin(floors)
    shares, axes = jnp.linalg.eigh(frozen)
    slack = einsum("kde,kfe->kdf", axes * jnp.sqrt(jnp.clip(1 - shares, 0, 1))[:, None], axes)
    # Written so that the origin is exact: a rounding error would add up from step to step.
    crossed = einsum("kde,kef->kdf", slack, strain)
    identity = jnp.eye(slack.shape[1], dtype=slack.dtype)[None]
    return identity + (floors - frozen) + crossed + crossed.mT + linalg.gram(strain)


def _turned(code: Code, factors: Matrices, steps: Steps) -> Matrices:
    """A whitened root of the covariances, once their axes have turned and stretched."""
    factors, d = at_origin(factors), factors.shape[1]
    axes = principal_axes(factors) if code.orientation == "V" else common_axes(factors)
    # Eigenvectors have arbitrary signs. Fix them, so that an optimizer's momentum stays valid between steps.
    axes = axes * jnp.sign(jnp.take_along_axis(axes, jnp.abs(axes).argmax(2, keepdims=True), 2))
    deviations = jnp.sqrt(along(axes, factors))
    ratios = deviations[:, None] / deviations[:, :, None]
    information = jnp.maximum((ratios - 1 / ratios) ** 2, _LEAST_TURN_INFORMATION)
    if code.orientation == "E":
        shares = (steps.counts / steps.counts.sum())[:, None, None]
        information = (shares * information).sum(0, keepdims=True)
    angles = _of(code.orientation, steps, d, d) * jax.lax.rsqrt(8 * information)
    # Cayley's transform is a rotation for any angles.
    skew, identity = angles - angles.mT, jnp.eye(d, dtype=angles.dtype)[None]
    rotation = jnp.linalg.solve(identity - skew, identity + skew)
    # Whitening the given axes, not rotating each factor's own, undoes any drift of shared axes from rounding.
    frame = einsum("kfd,ked->kfe", linalg.invert_lower(factors), axes) * deviations[:, None]
    return (
        einsum("kfe,keg->kfg", frame, rotation * ratios) * jnp.exp(_log_deviations(code, steps, d))[:, None]
    )
