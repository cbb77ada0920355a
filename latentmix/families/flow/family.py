"""Components that are Gaussians, bent by a normalising flow."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import as_matrix, cast, checked_count, working_dtype
from latentmix.data.input.cells import Violation
from latentmix.data.input.new_rows import check_width
from latentmix.data.input.parameters import checked_setting, parameter_array
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel
from latentmix.families.flow import coupling
from latentmix.families.flow.coupling import Layers
from latentmix.families.gaussian.family import Gaussian, GaussianParams
from latentmix.families.gaussian.structure import Factored
from latentmix.families.health.degeneracy import Health
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.compiling import compiled
from latentmix.numerics.coordinates import Steps, at_origin
from latentmix.numerics.linalg import diagonal, einsum, inner, tiny
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.description import Parameter, describe
from latentmix.parameters.fixed import Fixed

# A hidden weight moves the density far less than an output weight does.
_HIDDEN_UNIT = 2.0
# The time that a spline takes for each of its settings, as a `Cost` counts it.
_SETTING_OPERATIONS = 500
_WIDEST_PRIOR = 0.3
# A start discounts rows beyond this many robust standard deviations, up to this many times as far.
_FAR, _FARTHEST = 10.0, 1e7


class FlowParams(NamedTuple):
    """Parameters of k flows over d columns.

    Attributes:
        means: (k, d), and
        covariances: (k, d, d), by which a row is whitened before the layers. They are not its moments.
        hidden_weights: (k, layers, hidden, d // 2 + 1), and
        output_weights: (k, layers, 2 * bins + 1, d - d // 2, hidden + 1), of each layer's network.
            The biases come last. With output weights of zero, a component is that Gaussian, out to
            six standard deviations.
    """

    means: Any
    covariances: Any
    hidden_weights: Any
    output_weights: Any


class _Working(NamedTuple):
    base: Factored
    layers: Layers


@final
class Flow(Emission):
    """Components of any smooth shape: each maps its rows to a standard normal by coupling layers of splines.

        log p(x) = log N(f(x); 0, I) + log |det f'(x)|

    The map f is a neural spline flow (Durkan, Bekasov, Murray and Papamakarios, 2019).

    The weights have a normal prior, so the fit is MAP. It is fitted by optax, and takes no missing cell.

    Args:
        layers: how many. Each bends about half of the columns, given the others.
        hidden: the units in each layer's network.
        bins: the pieces of each spline.
        prior_scale: the standard deviation of the prior on the output weights. Lower is nearer a Gaussian.
            By default it falls with the columns and the layers, and rises slowly with the rows.
    """

    layers: int = static(default=4)
    hidden: int = static(default=8)
    bins: int = static(default=4)
    prior_scale: Any = None
    _columns: Columns = resolved()

    def __post_init__(self) -> None:
        for name, least, most in ("layers", 1, 256), ("hidden", 1, 4096), ("bins", 2, 32):
            vars(self)[name] = checked_count(getattr(self, name), name, least, most)
        if self.prior_scale is not None:
            vars(self)["prior_scale"] = checked_setting(self.prior_scale, "prior_scale")

    def forward(
        self, params: FlowParams, x: ArrayLike
    ) -> tuple[Float[Array, "rows k d"], Float[Array, "rows k"]]:
        """Each row's image under each component's map to a standard normal, and the log-determinant."""
        params, matrix = self._checked(params), as_matrix(x)
        check_width(matrix, params.means.shape[1])
        return _forward(self, params, cast(matrix, params.means.dtype))

    def inverse(self, params: FlowParams, z: ArrayLike) -> Float[Array, "rows k d"]:
        """The rows whose images are `z`, (rows, k, d)."""
        params = self._checked(params)
        return _inverse(
            self, params, cast(parameter_array(z, ("rows", *params.means.shape), "z"), params.means.dtype)
        )

    def _checked(self, params: FlowParams) -> FlowParams:
        params = describe(self._parameters, params).arrays()
        return FlowParams(*(cast(leaf, working_dtype(params.means)) for leaf in params))

    @property
    def _gaussian(self) -> Gaussian:
        return Gaussian()._replace(_columns=self._columns)

    def _shapes(self, k: int, d: int) -> list[tuple[int, ...]]:
        """Of the two arrays of weights."""
        return [weights.shape({"k": k, "columns": d}) for weights in self._parameters[2:]]

    def _cost(self, k: int, n_columns: int) -> Cost:
        base = self._gaussian._cost(k, n_columns)
        settings = k * self.layers * n_columns * coupling.n_settings(self.bins)
        return base._replace(
            parameters=base.parameters + settings * (self.hidden + 2),
            operations=base.operations + settings * (2 * self.hidden + _SETTING_OPERATIONS),
        )

    @property
    def _has_update(self) -> bool:
        return False

    @property
    def _is_rough(self) -> bool:
        return True

    @property
    def _parameters(self) -> Any:
        hidden = self.hidden, lambda d: d // 2 + 1
        output = coupling.n_settings(self.bins), lambda d: d - d // 2, self.hidden + 1
        weights = (Parameter(("k", self.layers, *axes)) for axes in (hidden, output))
        return FlowParams._make([*self._gaussian._parameters, *weights])

    def _violations(self, x: Any) -> list[Violation]:
        return [Violation(x != x, "Flow cannot sum over a missing cell, so drop such rows or fill them in")]

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        if self.prior_scale is not None:
            return self._replace(_columns=columns)
        weight = at_origin(rows.total(lambda part: part.weights.sum()))
        each = weight / jnp.asarray(k, weight.dtype)
        # Chosen by held-out likelihood, on normal, curved and skewed rows of 2 to 16 columns.
        scale = 0.6 / (len(columns.centre) * self.layers**0.5) * (each / 100) ** 0.2
        return self._replace(_columns=columns, prior_scale=jnp.minimum(scale, _WIDEST_PRIOR))

    def _to_working(self, params: FlowParams) -> _Working:
        return _Working(self._gaussian._to_working(GaussianParams(*params[:2])), Layers(*params[2:]))

    def _publish(self, params: _Working) -> FlowParams:
        return FlowParams(*self._gaussian._publish(params.base), *params.layers)

    def _neutral_params(self, k: int) -> _Working:
        base = self._gaussian._neutral_params(k)
        return _Working(
            base, Layers(*(jnp.zeros(shape, base.means.dtype) for shape in self._shapes(*base.means.shape)))
        )

    def _start_coordinates(self, rows: Rows) -> Array:
        return self._gaussian._start_coordinates(rows)

    def _seed(self, key: Array, params: _Working, rows: Rows, resp: Array, fixed: Fixed) -> _Working:
        if "hidden_weights" in fixed:
            return params
        hidden = params.layers.hidden
        drawn = jax.random.normal(key, hidden.shape, hidden.dtype) * _hidden_scale(hidden)
        return params._replace(layers=params.layers._replace(hidden=drawn))

    def _kernel(self, params: _Working, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        """Its statistics are the Gaussian's less any outliers, from which a start is made."""
        base, (k, d) = self._gaussian._kernel(params.base, False, 0), params.base.means.shape
        log_normalisers = self._gaussian._structure.log_normalisers(params.base.whiteners)[:, None]

        def evaluate(block: Rows) -> Evaluation:
            block = block._replace(gaps=0)
            z, log_determinants = coupling.forward(params.layers, _whitened(params, block))
            sums = base.evaluate(block).sums
            return Evaluation(
                log_normalisers + log_determinants - inner(z, z, 1) / 2,
                lambda resp: sums(self._without_outliers(block, resp)),
            )

        per_layer = k * (self.hidden + 4 * d * coupling.n_settings(self.bins))
        return base._replace(evaluate=evaluate, per_lane=base.per_lane + self.layers * per_layer)

    def _without_outliers(self, block: Rows, resp: Float[Array, "k rows"]) -> Float[Array, "k rows"]:
        """Each component's weight, moved to its nearer rows. A cluster that is all far keeps its rows."""
        distances = jnp.abs(block.x - self._columns.centre[:, None]) / self._columns.spread[:, None]
        near = resp / (1 + jnp.minimum(distances.max(0, keepdims=True) / _FAR, _FARTHEST) ** 4)
        return near * (resp.sum(1) / jnp.maximum(near.sum(1), tiny(near)))[:, None]

    def _update(self, params: _Working, statistics: Any, fixed: Fixed, active: Active) -> _Working:
        return params._replace(base=self._gaussian._update(params.base, statistics, fixed, active))

    def _log_prior(self, params: _Working, active: Active) -> Array:
        """Without its constant, which would swamp the likelihood in float32."""
        hidden, output = params.layers
        of_hidden = ((hidden / _hidden_scale(hidden)) ** 2).sum((1, 2, 3))
        of_output = (output**2).sum((1, 2, 3, 4)) / jnp.asarray(self.prior_scale, output.dtype) ** 2
        return -jnp.where(active, of_hidden + of_output, 0).sum() / 2

    def _changes(self, old: _Working, new: _Working, shares: Array) -> list[Change]:
        return self._gaussian._changes(old.base, new.base, shares)

    def _health(self, params: _Working, rows: Array) -> Health:
        return self._gaussian._health(params.base, rows)

    def _apply_step(self, params: _Working, steps: Steps, fixed: Fixed) -> _Working:
        hidden, output = params.layers
        if "hidden_weights" not in fixed:
            hidden = hidden + _HIDDEN_UNIT * steps.each(*hidden.shape[1:])
        if "output_weights" not in fixed:
            output = output + steps.each(*output.shape[1:]) * self.hidden**-0.5
        return _Working(self._gaussian._apply_step(params.base, steps, fixed), Layers(hidden, output))

    def _sample(self, key: Array, params: _Working, labels: Array, covariates: Array | None) -> Array:
        k, d = params.base.means.shape

        def draw(block: tuple[Array, Array]) -> Array:
            z, labels = block
            return _coloured(params, jnp.tile(z.T[None], (k, 1, 1)))[labels, :, jnp.arange(len(labels))]

        z = jax.random.normal(key, (len(labels), d), params.base.means.dtype)
        return map_blocks(draw, (z, labels), self._kernel(params, False, 0).per_lane)

    def _fill(self, params: _Working, block: Rows, resp: Array) -> Array:
        return block.x


def _hidden_scale(hidden: Array) -> float:
    """So that a unit's input has a variance of two."""
    return (2 / hidden.shape[-1]) ** 0.5


def _whitened(params: _Working, block: Rows) -> Float[Array, "k d rows"]:
    return einsum("kde,ken->kdn", params.base.whiteners, params.base.offsets(block))


def _coloured(params: _Working, z: Float[Array, "k d rows"]) -> Float[Array, "k d rows"]:
    white = coupling.inverse(params.layers, z)
    return params.base.means[:, :, None] + einsum("kde,ken->kdn", params.base.factors, white)


@compiled()
def _forward(family: Flow, published: FlowParams, x: Array) -> tuple[Array, Array]:
    params = family._to_working(published)
    z, log_determinants = coupling.forward(params.layers, _whitened(params, Rows.unweighted(x.T)))
    of_whitening = jnp.log(diagonal(params.base.whiteners)).sum(1, keepdims=True)
    return jnp.moveaxis(z, 2, 0), (log_determinants + of_whitening).T


@compiled()
def _inverse(family: Flow, published: FlowParams, z: Array) -> Array:
    return jnp.moveaxis(_coloured(family._to_working(published), jnp.moveaxis(z, 0, 2)), 2, 0)
