"""The selective state-space model, as the driver fits it."""

from functools import cache
from typing import Any, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.observations import Inspection
from latentmix.data.input.parameters import checked_setting
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Cost, Fast
from latentmix.families.covariates import Covariates
from latentmix.models.autoencoder.networks import (
    Network,
    checked_network,
    checked_widths,
    matched_weights,
    moved_weights,
    perceptron,
)
from latentmix.models.base.abilities import (
    Density,
    Diagnosis,
    Draw,
    Gradients,
    InputSpec,
    Objective,
    ParameterSpec,
    Starts,
    Unsupported,
    rough_margin,
    unchanged,
)
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.objective import Totals
from latentmix.models.base.sequential import Sequential, checked_parallel
from latentmix.models.selective.dynamics import SelectiveSSMParams, Working
from latentmix.models.selective.scoring import SelectiveInference
from latentmix.models.state_space import coordinates, health, learning
from latentmix.models.state_space.equations import Equation, covariance_of
from latentmix.models.state_space.inputs import input_spec, resolved_inputs
from latentmix.models.state_space.model import MOST_STATE_DIM, cost
from latentmix.models.state_space.parameters import DEFINITE, System, described_inputs, emission_of
from latentmix.numerics.coordinates import Cursor
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.description import Given, Parameter
from latentmix.parameters.domains import POSITIVE
from latentmix.parameters.fixed import Fixed

_MOST_LAGS = 2**8
# At a start, the time constants of the state's entries range between these numbers of steps.
_LONGEST_MEMORY, _SHORTEST_MEMORY = 20.0, 2.0
# Steps in the log of a rate are multiplied by this, as rates differ by orders of magnitude.
_RATE_UNIT = 2.0
_LEARNING_RATE, _PATIENCE = 0.05, 100
# With Adam's usual 0.999, the large first gradients would shorten the steps for most of a fit.
_GRADIENT_MEMORY = 0.95


@final
class SelectiveSSM(Sequential):
    """A state-space model whose dynamics a network selects at each step, as in Gu and Dao (2023).

        log_step, target, log_deviation = network(inputs[t]),    a = exp(-rates * step)
        z[t] ~ N(a * z[t - 1] + (1 - a) * target, diag((1 - a^2) * deviation^2))
        x[t] ~ N(emission_matrix @ z[t] + emission_inputs @ covariates[t] + emission_offset,
                 emission_covariance)

    inputs[t] holds step t's covariates and the observations before it. A short step makes an entry of the
    state remember, and a long one makes it forget. A sequence's first step has a = 0. Given the inputs the
    chain is linear, so the likelihood and the posterior are exact. It is fitted by `Gradient`.

    Args:
        state_dim: the number of entries in the state.
        lags: how many earlier steps the network sees. A missing cell counts as its column's latest value.
        hidden: the widths of the default network's hidden layers. With none it is linear.
        network: your own `(init, apply)`, as for a `VAE`. `apply(params, u)` gives the three outputs above,
            each with `state_dim` entries, as one vector or as three.
        prior_scale: the standard deviation of a normal prior on each of the network's weights, or None.
        on: the covariates to use, by name or by position; by default all that the fit is given.
        parallel: as for `GaussianChain`.
    """

    state_dim: int = static()
    lags: int = static(default=1)
    hidden: tuple[int, ...] = static(default=(16,))
    network: Any = static(default=None)
    prior_scale: Any = 0.3
    on: Any = None
    parallel: bool | None = static(default=None)
    _columns: Columns = resolved()
    _input_mean: Float[Array, "p+d"] = resolved()
    _input_scale: Float[Array, "p+d"] = resolved()

    def __post_init__(self) -> None:
        vars(self).update(
            state_dim=checked_count(self.state_dim, "state_dim", 1, MOST_STATE_DIM),
            lags=checked_count(self.lags, "lags", 0, _MOST_LAGS),
            hidden=checked_widths(self.hidden),
            network=checked_network(self.network, "network"),
            prior_scale=None
            if self.prior_scale is None
            else checked_setting(self.prior_scale, "prior_scale"),
            on=None if self.on is None else Covariates.of(self.on, "on"),
            parallel=checked_parallel(self.parallel),
        )

    def __repr__(self) -> str:
        usual, names = SelectiveSSM(self.state_dim), ("lags", "hidden", "prior_scale")
        shown = [
            f"{name}={own!s}"
            for name in names
            if str(own := getattr(self, name)) != str(getattr(usual, name))
        ]
        shown += ["network=..."] * (self.network is not None)
        shown += [f"on={self.on}"] * bool(self.on and self.on.on)
        return f"SelectiveSSM({', '.join([f'state_dim={self.state_dim}', *shown])})"

    @property
    def _network(self) -> Network:
        return self.network or perceptron(self.hidden, 3 * self.state_dim)

    @property
    def _n_terms(self) -> int:
        return (self.on and self.on.size) or 0

    @property
    def _inference(self) -> SelectiveInference:
        return SelectiveInference(self)

    @property
    def _inputs(self) -> InputSpec:
        def widths(published: SelectiveSSMParams) -> list[int]:
            return [] if published.emission_inputs is None else [published.emission_inputs.shape[-1]]

        return input_spec([self.on], widths, self._inference.scan_costs)

    @property
    def _parameters(self) -> ParameterSpec:
        return ParameterSpec(self._matched)

    @property
    def _objective(self) -> Objective:
        return Objective(self._log_prior, margin=rough_margin, is_rough=True, patience=_PATIENCE)

    @property
    def _starts(self) -> Starts:
        return Starts(self._neutral, self._start, most=1, sample=unchanged, can_search_a_sample=False)

    @property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._diagnose, "state", health.WORDS)

    @property
    def _density(self) -> Density:
        return Density(self._inference.sample)

    @property
    def _gradients(self) -> Gradients:
        reason = (
            "cannot fit a SelectiveSSM, which has no M-step; leave method out, or use lm.Gradient(optimizer)."
        )
        return Gradients(
            self._inference.totals, self._apply_step, Unsupported(reason), optimizer=_default_optimizer
        )

    def _weights(self, key: Array, n_terms: int, n_columns: int, dtype: Any) -> Any:
        size = n_terms + self.lags * n_columns
        return self._network.drawn(key, size, dtype) if size else None

    def _layout(self, n_terms: int, n_columns: int) -> Any:
        return jax.eval_shape(lambda: self._weights(jax.random.key(0), n_terms, n_columns, jnp.float32))

    def _cost(self, n_columns: int) -> Cost:
        size = sum(leaf.size for leaf in jax.tree.leaves(self._layout(self._n_terms, n_columns)))
        linear = cost(self.state_dim, n_columns, self._n_terms)
        return linear._replace(parameters=linear.parameters + size, operations=linear.operations + 2 * size)

    def _matched(self, given: Given) -> SelectiveSSMParams:
        n, inputs = self.state_dim, getattr(given.value, "emission_inputs", None)
        entries = given.matched(
            SelectiveSSMParams(
                Parameter((n,), POSITIVE),
                Parameter(("columns", n)),
                Parameter(("columns", "columns"), DEFINITE),
                Parameter(("columns",)),
                described_inputs(inputs, "columns", "emission", self.on),
            )
        )
        d, p = given.sizes["columns"], 0 if inputs is None else entries.emission_inputs.value.shape[-1]
        if not (size := p + d * bool(self.lags)):
            return entries
        units = {
            name: given.under(name, getattr(given.value, name)).matched(
                Parameter((size,), *domain, n_free=lambda *_: 0)
            )
            for name, domain in (("input_mean", ()), ("input_scale", (POSITIVE,)))
        }
        return entries._replace(
            network=matched_weights(given, given.value.network, self._layout(p, d)), **units
        )

    def _inspect(self, data: Inspection, params: SelectiveSSMParams | None) -> Self:
        has_covariates = data.given.covariates is not None
        if params is not None and (params.emission_inputs is not None) != has_covariates:
            raise ValueError("init must have emission_inputs if there are covariates, and only then.")
        model = self._replace(on=(self.on or Covariates(None)).located(data)) if has_covariates else self
        if size := model._n_terms + self.lags * len(data.columns):
            layout = self._layout(model._n_terms, len(data.columns))
            self._network.check_outputs(
                layout, size, 3 * self.state_dim, "network", f"a state of {self.state_dim}"
            )
        return model

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        on, outline = resolved_inputs(self.on, rows), jax.lax.stop_gradient(rows).outline
        both = outline._replace(x=jnp.vstack([on.coded(outline.covariates), outline.x])) if on else outline
        mean, scale = both.means_and_deviations()
        return self._replace(on=on, _columns=columns, _input_mean=mean, _input_scale=scale)

    def _to_working(self, params: SelectiveSSMParams) -> Working:
        return Working(params.rates, emission_of(params, self.on), *params[-3:])

    def _publish(self, params: Working) -> SelectiveSSMParams:
        matrix, inputs, offset, root, *_ = params.emission
        return SelectiveSSMParams(
            params.rates, matrix, covariance_of(root), offset, inputs if inputs.size else None, *params[-3:]
        )

    def _neutral(self, dtype: Any) -> Working:
        n, p, d = self.state_dim, self._n_terms, len(self._columns.centre)
        mean, scale = self._input_mean, self._input_scale
        emission = Equation.of(
            jnp.zeros((d, n), dtype), jnp.zeros((d, p), dtype), mean[p:], jnp.diag(scale[p:]), self.on
        )
        network = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, dtype), self._layout(p, d))
        units = (None if network is None else own[: p + d * bool(self.lags)] for own in (mean, scale))
        rates = 1 / jnp.geomspace(_LONGEST_MEMORY, _SHORTEST_MEMORY, n, dtype=dtype)
        return Working(rates, emission, network, *units)

    def _start(self, draw: Draw, sample: Rows, rows: Rows, base: Working, fixed: Fixed) -> Working:
        """The state and the noise each explain about half of a column's variance."""
        (d, n), keys, dtype = base.emission.matrix.shape, jax.random.split(draw.key), base.rates.dtype
        scales, directions = self._input_scale[-d:, None] * 2**-0.5, jax.random.normal(keys[0], (d, n), dtype)
        matrix = scales * directions / jnp.linalg.norm(directions, axis=1, keepdims=True)
        emission = base.emission._replace(matrix=matrix, root=jnp.diag(scales[:, 0]))
        start = base._replace(emission=emission, network=self._weights(keys[1], self._n_terms, d, dtype))
        return self._to_working(fixed.restore(self._publish(base), self._publish(start)))

    def _log_prior(self, params: Working) -> Any:
        if self.prior_scale is None:
            return 0.0
        return -sum((leaf**2).sum() for leaf in jax.tree.leaves(params.network)) / (2 * self.prior_scale**2)

    def _expect(self, params: Working, rows: Rows, fast: Fast) -> tuple[Array, Totals]:
        totals = self._inference.totals(params, rows)
        return totals.objective, totals

    def _apply_step(self, params: Working, cursor: Cursor, total_weight: Array, fixed: Fixed) -> Working:
        n, rates = self.state_dim, params.rates
        if "rates" not in fixed:
            rates = POSITIVE.moved(rates, _RATE_UNIT * cursor.take(n))
        states, floors = jnp.eye(n, n + 1, 1, rates.dtype), learning.noise_floors(self._columns)
        emission = coordinates.moved_emission(params.emission, cursor, states, fixed, floors)
        network = moved_weights(params.network, cursor, fixed.under("network"))
        return params._replace(rates=rates, emission=emission, network=network)

    def _diagnose(self, params: Working, counts: Array, row_weight: Array) -> Diagnostics:
        """As of the linear model that is left with the network at zero."""
        decays, identity = jnp.exp(-params.rates), jnp.eye(self.state_dim, dtype=params.rates.dtype)
        transition = Equation.of(jnp.diag(decays), None, None, jnp.diag(jnp.sqrt(1 - decays**2)))
        system = System.of(0 * decays, identity, transition, params.emission)
        return health.diagnose(system, self._columns, counts, row_weight, fits_first_state=False)


@cache
def _default_optimizer() -> Any:
    import optax

    return optax.adam(_LEARNING_RATE, b2=_GRADIENT_MEMORY)
