"""The linear-Gaussian state-space model, as the driver fits it."""

from functools import partial
from typing import Any, Literal, Self, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import checked_choice, checked_count
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows, mean_length
from latentmix.families.base import Change, Cost, Doubt, Fast
from latentmix.families.covariates import Covariates, with_named_covariates
from latentmix.models.base.abilities import (
    Density,
    Diagnosis,
    Draw,
    EMStep,
    Gradients,
    InputSpec,
    Objective,
    ParameterSpec,
    Starts,
    unchanged,
)
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.probes import Probes
from latentmix.models.base.sequential import Sequential, checked_parallel
from latentmix.models.state_space import coordinates, health, learning, parameters, probes, regression, starts
from latentmix.models.state_space.equations import Equation, Free, covariance_of, root_of
from latentmix.models.state_space.inputs import input_spec, resolved_inputs
from latentmix.models.state_space.linear import LinearInference
from latentmix.models.state_space.parameters import LinearGaussianSSMParams, System
from latentmix.models.state_space.structures import (
    Structure,
    check_identified,
    has_unobserved_phase,
    n_entries,
)
from latentmix.numerics.batching import is_traced, select
from latentmix.numerics.coordinates import Cursor, at_origin
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.fixed import Fixed

MOST_STATE_DIM = 2**10
_STEP_OPERATIONS = 4000
# A few variances have few optima.
_STRUCTURAL_STARTS = 8


@final
class LinearGaussianSSM(Sequential):
    """A linear state-space model (Kalman, 1960), fitted by EM (Shumway and Stoffer, 1982).

        z[0] ~ N(initial_mean, initial_covariance)
        z[t] ~ N(transition_matrix @ z[t - 1] + transition_inputs @ u[t] + transition_offset,
                 transition_covariance)
        x[t] ~ N(emission_matrix @ z[t] + emission_inputs @ u[t] + emission_offset, emission_covariance)

    The inputs u are the fit's `covariates`, if it has any. With nothing `fixed`, any change of the state's
    basis fits equally well. To give the state a meaning, choose a `trend` and a `season`, or pass `init` and
    fix the matrices that you know.

    Args:
        state_dim: the number of entries in the state. It follows from any `trend` and `season`.
        trend: for one column, "level" is a random walk, and "linear" one whose slope is a random walk too.
            The state is the level, then any slope, then any seasonal effects, the latest first.
        season: the number of steps in a period, for effects that drift and sum to about zero over one.
        initial: "free" fits the first state. "diffuse" gives it a flat prior, exactly (Durbin and Koopman,
            2012), and is the default with a trend or a season.
        transitions_on: the covariates, by name or by position, that drive the state. By default, those that
            `emissions_on` does not name; or with a trend or a season, none.
        emissions_on: those that shift the observations. By default, those that `transitions_on` does not
            name.
        parallel: as for `GaussianChain`.

    Example:
        >>> import numpy as np, jax, latentmix as lm
        >>> steps, noise = np.random.default_rng(0).normal(size=(2, 2000))
        >>> fit = lm.fit(jax.random.key(0), lm.LinearGaussianSSM(trend="level"), steps.cumsum() + 2 * noise)
        >>> round(float(fit.params.emission_covariance[0, 0]))
        4
    """

    state_dim: Any = static(default=None)
    trend: Literal["level", "linear"] | None = static(default=None)
    season: int | None = static(default=None)
    initial: Literal["free", "diffuse"] | None = static(default=None)
    transitions_on: Any = None
    emissions_on: Any = None
    parallel: bool | None = static(default=None)
    _has_offset: bool | None = resolved(is_static=True)
    _has_transition_offset: bool | None = resolved(is_static=True)
    _columns: Columns = resolved()
    _means: Float[Array, "d"] = resolved()
    _mean_length: Float[Array, ""] = resolved()

    def __post_init__(self) -> None:
        settings = vars(self)
        if self.season is not None:
            settings["season"] = checked_count(self.season, "season", 2, MOST_STATE_DIM - 1)
            settings["trend"] = self.trend or "level"
        if self.trend is not None:
            n = n_entries(checked_choice(self.trend, "trend", ("level", "linear")), self.season)
            if self.state_dim not in (None, n):
                raise ValueError(f"this trend and season make a state of {n} entries; leave state_dim out.")
            settings["state_dim"] = n
        elif self.state_dim is None:
            raise TypeError('LinearGaussianSSM needs a state_dim, or a trend such as "level".')
        settings["state_dim"] = checked_count(self.state_dim, "state_dim", 1, MOST_STATE_DIM)
        settings["initial"] = checked_choice(
            self.initial or self._usual_initial, "initial", ("free", "diffuse")
        )
        settings["parallel"] = checked_parallel(self.parallel)
        for name in "transitions_on", "emissions_on":
            if settings[name] is not None:
                settings[name] = Covariates.of(settings[name], name, may_be_empty=True)

    def __repr__(self) -> str:
        shown = {
            "state_dim": None if self.trend else self.state_dim,
            "trend": self.trend,
            "season": self.season,
            "initial": None if self.initial == self._usual_initial else self.initial,
            "transitions_on": _named(self.transitions_on),
            "emissions_on": _named(self.emissions_on),
        }
        settings = ", ".join(f"{name}={own!r}" for name, own in shown.items() if own is not None)
        return f"LinearGaussianSSM({settings})"

    @property
    def _usual_initial(self) -> str:
        return "diffuse" if self.trend else "free"

    @property
    def _is_diffuse(self) -> bool:
        return self.initial == "diffuse"

    @property
    def _structure(self) -> Structure | None:
        return None if self.trend is None else Structure.of(self.trend, self.season)

    @property
    def _inference(self) -> LinearInference:
        return LinearInference(self)

    @property
    def _inputs(self) -> InputSpec:
        def widths(published: LinearGaussianSSMParams) -> list[int]:
            return [
                own.shape[-1]
                for own in (published.transition_inputs, published.emission_inputs)
                if own is not None
            ]

        return input_spec([self.transitions_on, self.emissions_on], widths, self._inference.scan_costs)

    @property
    def _parameters(self) -> ParameterSpec:
        widened = None if self._is_diffuse else learning.with_wider_first_state
        return ParameterSpec(
            partial(parameters.matched_system, self), self._n_redundant, for_new_data=widened
        )

    @property
    def _objective(self) -> Objective:
        return Objective(n_diffuse=self.state_dim * self._is_diffuse)

    @property
    def _starts(self) -> Starts:
        # Rows drawn out of order say nothing about the state, so starts use all the rows and not a sample.
        every = Starts(self._neutral, self._start, sample=unchanged)
        # Short stretches say little of a slow trend.
        return every._replace(most=_STRUCTURAL_STARTS, can_search_a_sample=False) if self.trend else every

    @property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._diagnose, "state", health.WORDS, self._doubts, must_not_cut=self._must_not_cut)

    @property
    def _density(self) -> Density:
        return Density(self._inference.sample)

    @property
    def _em(self) -> EMStep:
        return EMStep(self._maximize, self._changes, learning.recentred, System.extrapolated, self._probes)

    @property
    def _gradients(self) -> Gradients:
        return Gradients(self._inference.totals, self._apply_step, calibrated=self._calibrated)

    def _cost(self, n_columns: int) -> Cost:
        return cost(
            self.state_dim,
            n_columns,
            sum(on.size or 0 for on in (self.transitions_on, self.emissions_on) if on),
        )

    def _n_redundant(self, fixed: Fixed) -> int:
        return (
            0
            if self.trend
            else n_redundant(self.state_dim, fixed, bool(self._has_transition_offset and self._has_offset))
        )

    def _inspect(self, data: Inspection, params: LinearGaussianSSMParams | None) -> Self:
        if self.trend and (d := len(data.columns)) > 1:
            raise ValueError(
                f"a trend and a season are for one column, and x has {d}; "
                "fit each by itself, or give state_dim."
            )
        model = self._with_inputs(data, params)
        if self.trend and self._is_diffuse:
            check_identified(data, self.trend, self.season, model.emissions_on)
        if params is not None and not is_traced(params.transition_matrix):
            is_unstable = self._must_not_cut(params, data.given.longest)
            model = model._replace(parallel=False) if is_unstable else model
        if params is None:
            has_inputs = bool(model.transitions_on and model.transitions_on.size)
            offsets = not self.trend, has_inputs and not self.trend
        else:
            offsets = params.emission_offset is not None, params.transition_offset is not None
        return model._replace(_has_offset=offsets[0], _has_transition_offset=offsets[1] or None)

    def _with_inputs(self, data: Inspection, params: LinearGaussianSSMParams | None) -> Self:
        given = (None, None) if params is None else (params.transition_inputs, params.emission_inputs)
        if data.given.covariates is None:
            if any(own is not None for own in given):
                raise ValueError("init has inputs; pass their values as covariates=table, beside x.")
            return self
        data, found = with_named_covariates(data, self), []
        for name, inputs in zip(("transition", "emission"), given, strict=True):
            is_used = inputs is not None if params else name == "emission" or not self.trend
            on = getattr(self, f"{name}s_on") or Covariates(None if is_used else ())
            # A diffuse state takes the place of an intercept.
            has_intercept = getattr(params, f"{name}_offset") is not None if params else not self.trend
            is_checked = has_intercept or (self._is_diffuse and name == "emission")
            found.append(on := on.inspected(data, may_be_empty=True) if is_checked else on.located(data))
            if params is not None and on.size != (0 if inputs is None else inputs.shape[-1]):
                raise ValueError(
                    f"init.{name}_inputs must have a column for each of the {on.size} term(s) of its "
                    "covariates; give zeros if you know nothing of them."
                )
        if not any(on.size for on in found):
            raise ValueError(
                f"covariates are not used by {self}; leave them out, or name them in emissions_on=."
            )
        return self._replace(transitions_on=found[0], emissions_on=found[1])

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        return self._replace(
            transitions_on=resolved_inputs(self.transitions_on, rows),
            emissions_on=resolved_inputs(self.emissions_on, rows),
            _columns=columns,
            _means=rows.means(),
            _mean_length=mean_length(rows),
        )

    def _to_working(self, params: LinearGaussianSSMParams) -> System:
        transition = Equation.of(
            params.transition_matrix,
            params.transition_inputs,
            params.transition_offset,
            root_of(params.transition_covariance),
            self.transitions_on,
        )
        identity = jnp.eye(self.state_dim, dtype=transition.root.dtype)
        root = identity if self._is_diffuse else root_of(params.initial_covariance)
        return _with_regression(
            System.of(
                params.initial_mean, root, transition, parameters.emission_of(params, self.emissions_on)
            )
        )

    def _publish(self, params: System) -> LinearGaussianSSMParams:
        _, root, transition, emission, *_ = params
        return LinearGaussianSSMParams(
            params.initial_mean,
            None if self._is_diffuse else covariance_of(root),
            transition.matrix,
            covariance_of(transition.root),
            emission.matrix,
            covariance_of(emission.root),
            emission.offset if self._has_offset else None,
            transition.inputs if transition.inputs.size else None,
            emission.inputs if emission.inputs.size else None,
            transition.offset if self._has_transition_offset else None,
        )

    def _held(self, fixed: Fixed) -> Fixed:
        """The fixed parameters, and also those that the model lacks or that its settings decide."""
        is_held = {
            "emission_offset": not self._has_offset,
            "transition_offset": not self._has_transition_offset,
            "initial_covariance": self._is_diffuse,
            **dict.fromkeys(("transition_matrix", "emission_matrix"), self.trend),
        }
        held = Fixed({*fixed, *(name for name, flag in is_held.items() if flag)})
        needed = {"emission_matrix", *["transition_matrix"] * (self.state_dim > len(self._means))}
        if self._is_diffuse and not needed <= held:
            raise ValueError(
                "with a diffuse first state, the likelihood grows without bound as the observations lose "
                f"sight of the state; fix {' and '.join(sorted(needed))}, choose a trend, "
                'or use initial="free".'
            )
        return held

    def _free_transition(self, held: Fixed) -> Free:
        structure = self._structure
        return Free.of("transition", held)._replace(independent_noise=structure and structure.has_noise)

    def _neutral(self, dtype: Any) -> System:
        n, d = self.state_dim, len(self._means)
        identity, zeros = jnp.eye(n, dtype=dtype), jnp.zeros(n, dtype)
        dynamics, design, pushes = identity, jnp.zeros((d, n), dtype), identity
        if structure := self._structure:
            dynamics, design = (jnp.asarray(matrix, dtype) for matrix in structure[:2])
            pushes = jnp.diag(structure.has_noise).astype(dtype)

        def equation(matrix: Array, offset: Any, root: Array, on: Covariates | None) -> Equation:
            return Equation.of(
                matrix, jnp.zeros((len(matrix), on.size if on else 0), dtype), offset, root, on
            )

        offset, noise = self._means if self._has_offset else None, jnp.diag(self._columns.spread)
        transition = equation(dynamics, None, pushes, self.transitions_on)
        return _with_regression(
            System.of(zeros, identity, transition, equation(design, offset, noise, self.emissions_on))
        )

    def _start(self, draw: Draw, sample: Rows, rows: Rows, base: System, fixed: Fixed) -> System:
        terms = self._inference.emission(base, rows.covariates)[1]
        floors = learning.noise_floors(self._columns)
        return starts.draw(draw.key, draw.number, rows, terms, base, self._held(fixed), floors)

    def _expect(self, params: System, rows: Rows, fast: Fast) -> tuple[Array, learning.Statistics]:
        chain_of, terms = self._inference.chain, self._inference.terms(params, rows.covariates)
        log_likelihood, found = learning.expect(params, chain_of(params, rows), rows, terms)
        if params.asks_for_regression is not None:
            found = found._replace(regression=regression.normal_equations(params, rows, chain_of))
        return log_likelihood, found

    def _maximize(self, params: System, statistics: Any, fixed: Fixed) -> System:
        held, floors = self._held(fixed), learning.noise_floors(self._columns)
        stepped = learning.maximize(params, statistics, held, floors, self._free_transition(held))
        if (is_asked := params.asks_for_regression) is None:
            return stepped
        solved = regression.solved(
            params, statistics.regression, self._free_transition(held), Free.of("emission", held)
        )
        return _with_regression(select(is_asked > 0, solved, stepped))

    def _changes(self, old: System, new: System, sample: Rows) -> list[Change]:
        first_share = None if self._is_diffuse else 1 / self._mean_length
        return learning.changes(old, new, first_share, jnp.ones_like(self._mean_length))

    def _without_first_state(self, fixed: Fixed) -> Fixed:
        """The mean of a diffuse state changes no density, so only an M-step moves it."""
        return Fixed({*self._held(fixed), *["initial_mean"] * self._is_diffuse})

    def _probes(self, params: System, fixed: Fixed) -> list[Probes]:
        held = self._without_first_state(fixed)
        found = probes.probes(params, params, held, self._free_transition(held))
        if params.asks_for_regression is None:
            return found
        asking = params._replace(asks_for_regression=jnp.ones_like(params.asks_for_regression))
        return [Probes(jnp.ones(1, bool), lambda _: asking, repeats=False), *found]

    def _diagnose(self, params: System, counts: Array, row_weight: Array) -> Diagnostics:
        return health.diagnose(params, self._columns, counts, row_weight, not self._is_diffuse)

    def _must_not_cut(self, published: LinearGaussianSSMParams, steps: int) -> bool:
        may_be_cut = steps >= self._inference.scan_costs(1).fewest_cut_steps
        return may_be_cut and bool(self._inference.must_not_cut(published, steps))

    def _doubts(self, data: Inspection, published: LinearGaussianSSMParams, fixed: Fixed) -> list[Doubt]:
        if self.season and self._is_diffuse:
            return [
                Doubt(
                    np.array([has_unobserved_phase(data, self.season)]),
                    "one step of the season is never observed in some sequence, so the level and the season "
                    "cannot be told apart there: they, and that step's imputations and forecasts, are NaN",
                    "Leave out the rows of that step, and shorten season by one",
                )
            ]
        if not {"initial_mean", "initial_covariance"} <= fixed:
            return []
        return [
            Doubt(
                health.far_columns(data, published, self._columns.spread, self.emissions_on),
                "the first step is far from the fixed first state in {}, which inflates the fitted noise",
                'Leave "initial_mean" and "initial_covariance" out of fixed, or give them the units of x',
            )
        ]

    def _calibrated(self, params: System, sample: Rows) -> System:
        frozen = at_origin(params)
        found = learning.calibrated(frozen, self._expect(frozen, sample, False)[1])
        return params._replace(centre=found.centre, spread=found.spread)

    def _apply_step(self, params: System, cursor: Cursor, total_weight: Array, fixed: Fixed) -> System:
        held, floors = self._without_first_state(fixed), learning.noise_floors(self._columns)
        return coordinates.moved(params, cursor, held, self._free_transition(held), floors, self._mean_length)


def _with_regression(system: System) -> System:
    """Ready for a probe of the inputs' coefficients, where that applies."""
    is_useful = regression.is_worthwhile(system)
    return system._replace(asks_for_regression=jnp.zeros_like(system.centre[0])) if is_useful else system


def _named(on: Covariates | None) -> list[Any] | None:
    return list(on.on) if on is not None and on.on else None


def cost(n: int, d: int, n_terms: int = 0) -> Cost:
    operations = (
        _STEP_OPERATIONS + 200 * n**3 + 20 * d * n * n + 2 * d * d * n + 4 * n_terms * (n + d + n_terms)
    )
    return Cost(4 * n * n + (d + n_terms) * (n + d), operations, update=8 * d**3, held=20 * n * n + d)


def n_redundant(n: int, fixed: Fixed, can_shift: bool) -> int:
    """A change of basis; or only a rotation, if the noise is fixed. Any other matrix may settle it.

    With an offset in both equations, the state can also be shifted.
    """
    of_state = fixed - {"emission_covariance", "emission_offset", "emission_inputs", "initial", "transitions"}
    turns = n * n if not of_state else n * (n - 1) // 2 if of_state == {"transition_covariance"} else 0
    return turns + n * (can_shift and not fixed & {"initial_mean", "transition_offset", "emission_offset"})
