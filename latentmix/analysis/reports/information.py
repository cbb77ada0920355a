"""The uncertainty of a fit's parameters, from the curvature of its objective in float64.

The Hessian is taken in the unconstrained coordinates that optimizers use, and the delta method carries it to
the published parameters. Some directions there change nothing, so it is inverted only where it is not flat.
A bounded value is its bound plus a square, so at an optimum on the bound it has curvature but no slope.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from latentmix.data.distributed.reader import RowArguments
from latentmix.data.layout.rows import Rows, representatives
from latentmix.data.layout.table import training_table
from latentmix.fitting.inputs import checked_inputs
from latentmix.fitting.result.record import Fit
from latentmix.models.base.abilities import supported
from latentmix.models.base.input import with_headers
from latentmix.models.base.model import Model, has_users_density
from latentmix.models.items.curves import UNUSED
from latentmix.models.items.model import ItemResponse
from latentmix.models.variational import Variational
from latentmix.numerics.batching import to_host
from latentmix.numerics.compiling import compiled
from latentmix.problem.surface import Surface

_MOST_COORDINATES, _AT_ONCE, _SPARE_ROWS, _CALIBRATING_ROWS = 5000, 16, 256, 2048
# In coordinates where a row has about unit information: a gradient that counts as zero, and likewise a
# curvature, and the step of a finite difference.
_LEVEL, _FLAT, _DIFFERENCE = 1e-10, 1e-8, 1e-3
_MOST_HESSIANS, _STEPS_PER_HESSIAN, _MOST_HALVINGS, _DAMPING = 8, 12, 12, 0.01
# A parameter is not identified if this share of its gradient lies in flat directions.
_FLAT_SHARE = 1e-3
# A function of the parameters is not identified if a unit step in a flat direction moves it by this share of
# its error.
_FLAT_ERRORS = 0.1
# A parameter is on its bound if the second-order term of the delta method is this many times the first.
_BENT = 10
# A parameter that Newton's method moved this far along a flat direction is on its way to infinity.
_DIVERGED = 0.5
_ROUNDING = 1e-4


class Status(IntEnum):
    REGULAR = 0
    CONSTANT = 1
    """It is fixed, a reference or padding."""
    ON_BOUNDARY = 2
    NOT_IDENTIFIED = 3
    DIVERGING = 4


REASONS = {
    Status.ON_BOUNDARY: "on a boundary",
    Status.NOT_IDENTIFIED: "not identified",
    Status.DIVERGING: "no finite estimate, as under separation",
}


class Uncertainty(NamedTuple):
    """Of the published parameters, flattened. For a variational fit they are the posterior means."""

    estimates: Float[np.ndarray, "n"]
    roots: Float[np.ndarray, "n directions"]
    """The covariance is roots @ roots.T."""
    flat: Float[np.ndarray, "n flat"]
    """The directions in which the objective is level."""
    statuses: np.ndarray
    biases: Float[np.ndarray, "n"]
    """The second-order term of the delta method. On a boundary it is the only one."""
    at_fall: Callable[[float], Float[np.ndarray, "n axes"]]
    """The parameters where the log-likelihood has fallen by so much, along each axis of the Hessian."""
    bounding_axes: Int[np.ndarray, "n"]
    """For a parameter on a boundary, the axis that takes it furthest from there."""
    gain: float
    """How far the fit is under the optimum at which all this is taken."""
    structure: Any
    shapes: list[tuple[int, ...]]

    @property
    def errors(self) -> Float[np.ndarray, "n"]:
        return np.where(self.statuses > Status.CONSTANT, np.nan, np.linalg.norm(self.roots, axis=1))

    def unflattened(self, values: np.ndarray) -> Any:
        pieces = np.split(values, np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes])[:-1])
        return self.structure.unflatten(
            [own.reshape(shape) for own, shape in zip(pieces, self.shapes, strict=True)]
        )

    def of(self, function: Callable[[Any], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """A function of the parameters and its standard errors, by the delta method."""

        def at(step: Any) -> np.ndarray:
            with np.errstate(all="ignore"):
                return np.asarray(function(self.unflattened(self.estimates + step)), float)

        @np.errstate(all="ignore")
        def change(directions: np.ndarray) -> np.ndarray:
            steps = _DIFFERENCE * np.where(self.statuses[:, None] == Status.ON_BOUNDARY, 0, directions).T
            slopes = [(at(step) - at(-step)) / (2 * _DIFFERENCE) for step in steps]
            return np.sqrt(np.square([np.zeros_like(at(0)), *slopes]).sum(0))

        errors = change(self.roots)
        return at(0), np.where(change(self.flat) < _FLAT_ERRORS * errors, errors, np.nan)


def why_no_errors(model: Model) -> str | None:
    if not model._density or not model._gradients:
        return f"{model} has no likelihood with second derivatives"
    if model._objective.is_rough or (model._objective.is_bound and not model._objective.is_posterior):
        return f"the weights of the networks in {model} are not identified"
    return None


def uncertainty(fit: Fit, x: Any, lengths: Any, row_arguments: RowArguments) -> Uncertainty:
    if reason := why_no_errors(fit.model):
        raise ValueError(f"standard errors are undefined, as {reason}; use lm.bootstrap or lm.stability.")
    fit._require_data("standard_errors")
    fit._check_grouped_alike(lengths)
    if fit._is_updated:
        raise ValueError("an updated fit is at no optimum; refit all the rows with init=fit.params first.")
    published = fit.mean_params() if isinstance(fit.model, Variational) else fit.params
    leaves, structure = jax.tree.flatten(to_host(published))
    estimates = np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=float)
    with jax.enable_x64(True):
        surface = _surface(fit, x, lengths, row_arguments)
        *optimum, gain = _at_optimum(surface, fit)
        roots, flat, statuses, *of_bounds = _delta_method(surface, *optimum)  # type: ignore[arg-type]
    if isinstance(fit.model, ItemResponse):
        # The intercept of an answer that nobody gave is no parameter.
        is_padding = np.abs(estimates) > -0.9 * UNUSED
        statuses[is_padding], roots[is_padding] = Status.CONSTANT, 0
    biases, at_fall, bounding_axes = of_bounds
    shapes = [np.shape(leaf) for leaf in leaves]
    return Uncertainty(
        estimates, roots, flat, statuses, biases, at_fall, bounding_axes, gain, structure, shapes
    )


def _surface(fit: Fit, x: Any, lengths: Any, row_arguments: RowArguments) -> Surface:
    def widened(leaf: Any) -> Any:
        return np.asarray(leaf, float) if getattr(leaf, "dtype", None) == np.float32 else leaf

    model, params = jax.tree.map(widened, to_host((fit.model, fit.params)))
    inputs = checked_inputs(model, x, lengths, row_arguments, params, "the fit", dtype=np.dtype(float))
    inputs = inputs.weighted(row_arguments.weights, fit._weighting.choice)
    model = with_headers(inputs.model, None)
    table, _ = training_table(
        inputs.given, inputs.data_summary, model._inputs.scan_costs(_AT_ONCE), _SPARE_ROWS
    )
    rows = table.rows.outline.sorted_by_gaps()._replace(lanes=_AT_ONCE)
    working, total_weight = _working(model, inputs.params, rows)
    return Surface(model, rows, working, total_weight, fit._fixed)


@compiled(is_brief=True)
def _working(model: Model, params: Any, rows: Rows) -> tuple[Any, Array]:
    working = model._to_working(params)
    if has_users_density(model):
        few = rows._replace(tracks=None).take(representatives(rows.weights, _CALIBRATING_ROWS))
        weights = jnp.full_like(few.weights, rows.weights.sum() / _CALIBRATING_ROWS)
        working = supported(model._gradients).calibrated(working, few._replace(weights=weights))
    return working, rows.weights.sum()


@compiled(is_brief=True)
def _origin(surface: Surface) -> tuple[Array, Array]:
    """The fit's coordinates, and the factor from the loss to the log-likelihood."""
    return surface.origin, -1 / surface.scaled(jnp.ones_like(surface.total_weight))


@compiled(data="surface")
def _derivatives(
    surface: Surface, point: Array, vectors: Float[Array, "m size"]
) -> tuple[Array, Array, Array]:
    """The loss, its gradient, and the Hessian's products with the vectors."""
    slope = jax.value_and_grad(lambda step: surface.loss(step)[0])
    (loss, gradient), (_, products) = jax.vmap(lambda v: jax.jvp(slope, (point,), (v,)), out_axes=(None, 0))(
        vectors
    )
    return loss, gradient, products


@compiled(data="steps", is_brief=True)
def _published(surface: Surface, steps: Float[Array, "m size"]) -> Float[Array, "m n"]:
    model = surface.model
    publish = model._posterior_mean if isinstance(model, Variational) else model._publish
    return jax.vmap(lambda step: ravel_pytree(publish(surface.at(step)))[0])(steps)


def _in_batches(function: Callable[[np.ndarray], Any], rows: np.ndarray) -> np.ndarray:
    padded = np.pad(rows, [(0, -len(rows) % _AT_ONCE), (0, 0)]).reshape(-1, _AT_ONCE, rows.shape[1])
    return np.concatenate(to_host([function(batch) for batch in padded]))[: len(rows)]


def _at_optimum(surface: Surface, fit: Fit) -> tuple[np.ndarray, np.ndarray, np.ndarray, float, float]:
    """The optimum, the Hessian's eigenvalues and axes there, the nats in a unit of loss, and the gain.

    EM stops a little short, where a flat direction still has some curvature, so Newton's method finishes.
    """
    point, per_loss = to_host(_origin(surface._replace(rows=None)))
    if len(point) > _MOST_COORDINATES:
        raise ValueError(
            f"the model has about {len(point):,} parameters, and the limit for a Hessian is "
            f"{_MOST_COORDINATES:,}; use lm.bootstrap."
        )

    def slope(point: np.ndarray) -> tuple[Any, Any]:
        return to_host(_derivatives(surface, point, np.zeros((_AT_ONCE, len(point))))[:2])

    def hessian(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        matrix = _in_batches(lambda vectors: _derivatives(surface, point, vectors)[2], np.eye(len(point)))
        if not np.isfinite(matrix).all():
            raise ValueError("the objective has no finite second derivatives at this fit; use lm.bootstrap.")
        return np.linalg.eigh((matrix + matrix.T) / 2)

    first, gradient = loss, _ = slope(point)
    _check_same_data(fit, -first * per_loss)
    values, axes = hessian(point)
    for _ in range(_MOST_HESSIANS):
        if np.abs(gradient).max() < _LEVEL:
            break
        for _ in range(_STEPS_PER_HESSIAN):
            step = -axes @ (axes.T @ gradient / (np.abs(values) + _DAMPING * np.linalg.norm(gradient)))
            for trial in (point + step / 2**n for n in range(_MOST_HALVINGS)):
                if (found := slope(trial))[0] <= loss + 1e-14 * (1 + abs(loss)):
                    point, (loss, gradient) = trial, found
                    break
            if point is not trial or np.abs(gradient).max() < _LEVEL:
                break
        values, axes = hessian(point)
        if point is not trial:
            break
    values = np.where(values > max(_FLAT, 10 * np.abs(gradient).max()), values, 0)
    return point, values, axes, float(per_loss), float((first - loss) * per_loss)


def _check_same_data(fit: Fit, objective: float) -> None:
    fitted = float(fit.objective) * float(fit.model._objective.scale(fit._weighting))
    if not abs(objective - fitted) < _ROUNDING * (abs(fitted) + float(fit._total_weight)):
        raise ValueError(
            f"x has the objective {objective:,.7g}, but the fit's data had {fitted:,.7g}; pass the x that "
            "was fitted, with the same weights, lengths, groups, labels and covariates."
        )


def _delta_method(
    surface: Surface, point: np.ndarray, values: np.ndarray, axes: np.ndarray, per_loss: float
) -> Any:
    """By finite differences: a derivative would miss a bound that is kept by clipping."""
    bare, is_flat = surface._replace(rows=None), values == 0

    def published(steps: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True):
            return _in_batches(lambda batch: _published(bare, batch), point + steps).T

    centre, at_fit = published(np.stack([0 * point, -point])).T[:, :, None]
    up, down = (published(sign * _DIFFERENCE * axes.T) - centre for sign in (1, -1))
    # A covariance that has vanished has no factor to move, which gives NaN.
    has_vanished: Any = ~np.isfinite(up + down).all(1)
    up, down, centre = (np.where(has_vanished[:, None], 0, own) for own in (up, down, centre))
    deviations = np.where(is_flat, 0, (per_loss * np.where(is_flat, 1, values)) ** -0.5)
    slopes = (up - down) / (2 * _DIFFERENCE)
    sizes, statuses = np.linalg.norm(slopes, axis=1), np.zeros(len(centre), int)
    is_curved = np.abs(up + down) > 1e-12 * np.abs(centre) + 1e-10 * sizes[:, None]
    bends = np.where(is_curved, up + down, 0) * (deviations / _DIFFERENCE) ** 2 / 2
    is_loose = np.linalg.norm(slopes[:, is_flat], axis=1) > _FLAT_SHARE * sizes
    statuses[is_loose] = Status.NOT_IDENTIFIED
    has_grown = (np.abs(centre) - np.abs(at_fit))[:, 0] > _DIVERGED * sizes
    statuses[is_loose & has_grown] = Status.DIVERGING
    first_order = np.linalg.norm(slopes * deviations, axis=1)
    statuses[np.abs(bends.sum(1)) > _BENT * first_order + 1e-9 * sizes * is_loose] = Status.ON_BOUNDARY
    is_constant: Any = (np.abs(up) + np.abs(down) <= 1e-13 * np.abs(centre)).all(1)
    statuses[is_constant], statuses[has_vanished] = Status.CONSTANT, Status.ON_BOUNDARY

    def at_fall(fall: float) -> np.ndarray:
        return published(np.sqrt(2 * fall) * (deviations * axes).T)

    roots = np.where(is_constant[:, None], 0, slopes * deviations)[:, ~is_flat]
    return roots, slopes[:, is_flat], statuses, bends.sum(1), at_fall, np.abs(bends).argmax(1)
