"""The linear-Gaussian state-space model, as the driver fits it."""

from functools import partial
from typing import Any, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns, variance_floors
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Change, Cost, Doubt, Fast
from latentmix.families.gaussian.charts import moved_factors
from latentmix.families.gaussian.spectra import Code
from latentmix.families.health.collapse import COLLAPSED_SHARE
from latentmix.families.health.degeneracy import is_coarse
from latentmix.models.base.abilities import (
    Density,
    Diagnosis,
    Draw,
    EMStep,
    Gradients,
    InputSpec,
    ParameterSpec,
    Starts,
    Words,
    unchanged,
)
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.objective import Totals
from latentmix.models.base.sequential import Sequential, first_step_unit, mean_length, tracks_of
from latentmix.models.state_space import first_steps, kalman, learning, parameters, probes, starts
from latentmix.models.state_space.parameters import LinearGaussianSSMParams, System, covariance_of
from latentmix.models.state_space.scoring import StateSpaceInference
from latentmix.numerics import linalg
from latentmix.numerics.coordinates import Cursor, Steps, at_origin, grown_triangles
from latentmix.numerics.linalg import einsum, epsilon, inner, tiny
from latentmix.numerics.probability import safe_counts
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.fixed import Fixed

_MOST_STATE_DIM = 2**10
_STEP_OPERATIONS = 4000
_ROOTS = "emission_root", "transition_root", "initial_root"
_RIDGE_EPSILONS = 16
# The noise has collapsed if its share of a column's variance is under this, and the log-densities of the
# first steps peak this much higher than those of later ones.
_VANISHED_SHARE, _SPIKE_GAIN = 1e-5, 8.0
_FREE = Code("V", "V", "V")


_WORDS: Words = {
    "collapsed_columns": (
        "the noise of the observations has collapsed along {}",
        "A floor holds up the variance and inflates the log-likelihood. "
        "Drop collinear columns, use a smaller state, or fix the noise",
    )
}


@final
class LinearGaussianSSM(Sequential):
    """A linear state-space model (Kalman, 1960), fitted by EM (Shumway and Stoffer, 1982).

        z[0] ~ N(initial_mean, initial_covariance)
        z[t] ~ N(transition_matrix @ z[t - 1], transition_covariance)
        x[t] ~ N(emission_matrix @ z[t] + emission_offset, emission_covariance)

    With nothing `fixed`, any change of the state's basis fits equally well. To give the state a meaning,
    pass `init`, and fix the matrices that you know.

    Args:
        state_dim: the number of entries in the state.

    Example:
        A local level, whose first state and two variances are free.

        >>> import jax, latentmix as lm
        >>> level = lm.LinearGaussianSSMParams([0], [[1]], [[1]], [[1]], [[1]], [[1]])
        >>> model = lm.LinearGaussianSSM(1)
        >>> x, _ = model.sample(jax.random.key(1), level, 2000)
        >>> known = ["transition_matrix", "emission_matrix"]
        >>> fit = lm.fit(jax.random.key(0), model, x, init=level, fixed=known)
        >>> round(float(fit.params.emission_covariance[0, 0]))
        1
    """

    state_dim: int = static()
    _has_offset: bool | None = resolved(is_static=True)
    _columns: Columns = resolved()
    _means: Float[Array, "d"] = resolved()
    _mean_length: Float[Array, ""] = resolved()

    def __post_init__(self) -> None:
        vars(self)["state_dim"] = checked_count(self.state_dim, "state_dim", 1, _MOST_STATE_DIM)

    @property
    def _inference(self) -> StateSpaceInference:
        return StateSpaceInference(self.state_dim)

    @property
    def _inputs(self) -> InputSpec:
        return InputSpec(is_sequential=True, scan_costs=self._inference.scan_costs)

    @property
    def _parameters(self) -> ParameterSpec:
        description = partial(parameters.matched_system, self.state_dim)
        return ParameterSpec(description, self._n_redundant, for_new_data=self._widen_first_state)

    @property
    def _starts(self) -> Starts:
        # Rows drawn out of order say nothing about the state, so starts use all the rows and not a sample.
        return Starts(self._neutral, self._start, sample=unchanged)

    @property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._diagnose, "state", _WORDS, self._doubts)

    @property
    def _density(self) -> Density:
        return Density(self._inference.sample)

    @property
    def _em(self) -> EMStep:
        return EMStep(self._maximize, self._changes, learning.recentred, self._extrapolated, probes.probes)

    @property
    def _gradients(self) -> Gradients:
        return Gradients(self._totals, self._apply_step, calibrated=self._calibrated)

    def _cost(self, n_columns: int) -> Cost:
        n, d = self.state_dim, n_columns
        operations = _STEP_OPERATIONS + 200 * n**3 + 20 * d * n * n + 2 * d * d * n
        return Cost(4 * n * n + d * (n + d), operations, update=8 * d**3, held=20 * n * n + d)

    def _n_redundant(self, fixed: Fixed) -> int:
        """A change of basis; or only a rotation, if the noise is fixed. Any other matrix may settle it."""
        n, of_state = self.state_dim, fixed - {"emission_covariance", "emission_offset"}
        return n * n if not of_state else n * (n - 1) // 2 if of_state == {"transition_covariance"} else 0

    def _inspect(self, data: Inspection, params: LinearGaussianSSMParams | None) -> Self:
        return self._replace(_has_offset=params is None or params.emission_offset is not None)

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        return self._replace(_columns=columns, _means=rows.means(), _mean_length=mean_length(rows))

    def _to_working(self, params: LinearGaussianSSMParams) -> System:
        return System.of(params)

    def _publish(self, params: System) -> LinearGaussianSSMParams:
        return params.published(bool(self._has_offset))

    @property
    def _floors(self) -> Float[Array, "d"]:
        """Those of the noise. On a trend, the gaps between values can be far wider than it is."""
        columns, floors = self._columns, variance_floors(self._columns)
        rounding = epsilon(floors) / 4 * (jnp.abs(columns.centre) + 2 * columns.spread)
        return jnp.where(columns.constant, floors, jnp.clip(rounding**2, 16 * tiny(floors), floors))

    def _held(self, fixed: Fixed) -> Fixed:
        return fixed if self._has_offset else Fixed({*fixed, "emission_offset"})

    def _neutral(self, dtype: Any) -> System:
        identity, zeros = jnp.eye(self.state_dim, dtype=dtype), jnp.zeros(self.state_dim, dtype)
        emission, root = jnp.outer(self._means, zeros), jnp.diag(self._columns.spread)
        offset = self._means if self._has_offset else jnp.zeros_like(self._means)
        return System(zeros, identity, identity, identity, emission, root, offset, zeros, identity)

    def _start(self, draw: Draw, sample: Rows, rows: Rows, base: System, fixed: Fixed) -> System:
        return starts.draw(draw.key, draw.number, rows, base, fixed, self._floors)

    def _expect(self, params: System, rows: Rows, fast: Fast) -> tuple[Array, learning.Statistics]:
        links = kalman.forward(params, rows)
        return _log_likelihood(links, rows), learning.statistics(params, rows, links)

    def _maximize(self, params: System, statistics: Any, fixed: Fixed) -> System:
        return learning.maximize(params, statistics, self._held(fixed), self._floors)

    def _widen_first_state(
        self, published: LinearGaussianSSMParams, statistics: Any, fixed: Fixed
    ) -> LinearGaussianSSMParams:
        """Mix the fitted first state with one more sequence's worth of the states that were visited.

        The result is the Gaussian with that mixture's moments, or with its second moment about a fixed mean.
        """
        if "initial_covariance" in fixed:
            return published
        offset, visited = learning.visited(statistics)
        share = 1 / (1 + statistics.initial.weight)
        shift = (0 if "initial_mean" in fixed else share) * offset
        added = share * (visited + jnp.outer(offset, offset)) - jnp.outer(shift, shift)
        # A trend makes this matrix nearly rank one. The ridge keeps rounding error from leaving zero variance
        # in the other directions.
        added = added + jnp.diag(_RIDGE_EPSILONS * epsilon(added) * jnp.diagonal(added))
        return published._replace(
            initial_mean=published.initial_mean + shift,
            initial_covariance=(1 - share) * published.initial_covariance + added,
        )

    def _changes(self, old: System, new: System, sample: Rows) -> list[Change]:
        moves, states = jax.tree.map(jnp.subtract, new, old), new.state_root
        emitted = einsum("dn,nm->dm", moves.emission_matrix, states).at[:, 0].add(moves.emission_offset)
        pushed, shifted = einsum("an,nm->am", moves.transition_matrix, states), moves.initial_mean[:, None]
        one = jnp.ones_like(self._mean_length)
        return [
            *_normal_changes(old.initial_root, new.initial_root, shifted, 1 / self._mean_length),
            *_normal_changes(old.transition_root, new.transition_root, pushed, one),
            *_normal_changes(old.emission_root, new.emission_root, emitted, one),
        ]

    def _diagnose(self, params: System, counts: Array, row_weight: Array) -> Diagnostics:
        columns, precisions = self._columns, (params.whitener**2).sum(0)
        shares = jnp.where(columns.constant, 0, learning.ridge(params, self._floors) * precisions)
        collapsed, reach = shares > COLLAPSED_SHARE, jnp.abs(columns.centre) + 2 * columns.spread
        gain, of_noise = first_steps.spurious_gain(params), params.noise_shares(params.recent_pushes)
        collapsed |= (gain > _SPIKE_GAIN) & (of_noise < _VANISHED_SHARE) & ~columns.constant
        imprecise = is_coarse(reach, 1 / precisions) & ~columns.constant & (~collapsed | columns.merged)
        gain = jnp.where(collapsed.any(), row_weight * gain, 0)
        found = Diagnostics._without_components(counts, collapsed, columns.constant, imprecise)
        return found._replace(
            spurious_gain=gain / safe_counts(counts), collinear=collapsed.sum(keepdims=True) > 1
        )

    def _doubts(self, data: Inspection, published: LinearGaussianSSMParams, fixed: Fixed) -> list[Doubt]:
        if not {"initial_mean", "initial_covariance"} <= fixed:
            return []
        return [
            Doubt(
                first_steps.far_columns(data, published, self._columns.spread),
                "the first step is far from the fixed first state in {}, which inflates the fitted noise",
                'Leave "initial_mean" and "initial_covariance" out of fixed, or give them the units of x',
            )
        ]

    def _totals(self, params: System, rows: Rows) -> Totals:
        return Totals(_log_likelihood(kalman.forward(params, rows), rows), rows.weights.sum(keepdims=True))

    def _extrapolated(self, params: System, by: System) -> System:
        return jax.tree.map(jnp.add, params, by)._replace(
            **{name: grown_triangles(getattr(params, name), getattr(by, name)) for name in _ROOTS}
        )

    def _calibrated(self, params: System, sample: Rows) -> System:
        frozen = at_origin(params)
        found = learning.calibrated(frozen, self._expect(frozen, sample, False)[1])
        return params._replace(centre=found.centre, spread=found.spread)

    def _apply_step(self, params: System, cursor: Cursor, total_weight: Array, fixed: Fixed) -> System:
        (d, n), fixed, frozen = params.emission_matrix.shape, self._held(fixed), at_origin(params)
        changes: dict[str, Array] = {}

        def slopes(root: Array, states: Array) -> Array:
            return einsum("ab,bm,mn->an", root, cursor.take(len(root), n), _whitener(states))

        if "initial_mean" not in fixed:
            unit = first_step_unit(self._mean_length)
            changes["initial_mean"] = unit * einsum("ab,b->a", frozen.initial_root, cursor.take(n))
        if "transition_matrix" not in fixed:
            changes["transition_matrix"] = slopes(frozen.transition_root, frozen.state_root)
        if "emission_matrix" not in fixed:
            about = frozen.state_root if "emission_offset" in fixed else frozen.spread
            changes["emission_matrix"] = slopes(frozen.emission_root, about)
        if "emission_offset" not in fixed:
            of_matrix = changes.get("emission_matrix", 0 * frozen.emission_matrix)
            turned = einsum("dn,n->d", of_matrix, frozen.centre)
            changes["emission_offset"] = einsum("de,e->d", frozen.emission_root, cursor.take(d)) - turned
        params = params._replace(**{name: getattr(params, name) + change for name, change in changes.items()})

        steps = Steps(cursor, total_weight[None], total_weight)
        for name in _free_roots(fixed)[::-1]:
            root = getattr(params, name)
            least = frozen.whitened(self._floors) if name == "emission_root" else jnp.zeros_like(root)
            params = params._replace(**{name: moved_factors(_FREE, root[None], least[None], steps)[0]})
        return params


def _free_roots(fixed: Fixed) -> list[str]:
    return [name for name in _ROOTS if name.replace("root", "covariance") not in fixed]


def _log_likelihood(links: kalman.Link, rows: Rows) -> Array:
    return inner(tracks_of(rows).grid(rows.weights), links.log_prob, (0, 1))


def _whitener(root: Float[Array, "n m"]) -> Float[Array, "n n"]:
    """Of a covariance that may be singular. It ignores directions in which only rounding varies."""
    covariance = covariance_of(root)
    sizes = jnp.diagonal(covariance)
    widened = covariance + jnp.diag(jnp.where(sizes > 0, epsilon(root) ** 0.5 * sizes, 1))
    return linalg.invert_lower(linalg.cholesky(widened[None], sizes[None]))[0]


def _normal_changes(old: Array, new: Array, mean_moves: Array, share: Array) -> list[Change]:
    """From the old and the new root of its covariance, and the moves of its mean."""
    whitener = _whitener(old)
    strain = einsum("ab,bm,cm->ac", whitener, new - old, einsum("cb,bm->cm", whitener, new + old))
    return [
        Change(einsum("ab,bm->am", whitener, mean_moves), share),
        Change((strain + strain.T) / 2, share / 2),
    ]
