"""The negative binomial family, for overdispersed counts."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Cost, Doubt, Evaluation, Fast, Kernel, Measure
from latentmix.families.cells import CellFamily
from latentmix.families.discrete.tallies import draw_counts, log_negative_binomial, not_counts, rate_floor
from latentmix.families.profiles import Profile, from_scipy
from latentmix.numerics.batching import is_traced
from latentmix.numerics.blocks import power_of_two_above
from latentmix.numerics.coordinates import Steps, above, at_origin, grown
from latentmix.numerics.devices.segments import added_at
from latentmix.numerics.linalg import inner, tiny
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.numerics.pytree import resolved, transient
from latentmix.numerics.special import deviance, log_minus_digamma_gap
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import POSITIVE, POSITIVE_WITH_LIMIT
from latentmix.parameters.fixed import Fixed

_SIZE_RANGE = 1e-4, 1e10
# A step changes the variance's excess over the mean by at most this factor, unless that excess is slight.
_LONGEST_STEP = 3.0
# Counts under this are looked up in a table of each component's log-probabilities.
_LONGEST_TABLE = 2**10
# Overdispersion of fewer standard errors than this is what Poisson counts show by chance.
_CHANCE_ERRORS = 3.0


class NegativeBinomialParams(NamedTuple):
    """Parameters of k components over d columns of counts.

    Attributes:
        means: (k, d).
        sizes: (k, d). The variance is mean + mean^2 / size, so a large size gives the Poisson.
    """

    means: Float[Array, "k d"]
    sizes: Float[Array, "k d"]


class _Sums(NamedTuple):
    counts: Float[Array, "k"]
    exposures: Float[Array, "k d"]
    """The weight of the observed cells."""
    events: Float[Array, "k d"]
    excess: Float[Array, "k d"]
    """The events less those expected, which keeps the last digits of a large mean."""
    slope: Float[Array, "k d"]
    curvature: Float[Array, "k d"]
    """The log-likelihood's first derivative in the dispersion 1 / size, and minus its second."""


@final
class NegativeBinomial(CellFamily):
    """Columns of counts that vary more than Poisson ones, independent within a component (Lawless, 1987).

        x[c] ~ Poisson(means[j, c] * u),   u ~ Gamma(sizes[j, c], rate=sizes[j, c])

    Sizes are fitted by Newton steps, between 1e-4 and 1e10. A fit warns of a column that is no more
    dispersed than a Poisson.
    """

    _means: Float[Array, "d"] = resolved()
    _table_length: int | None = transient()
    """Above every count that is being fitted, if those are small enough for a table."""

    _parameters = NegativeBinomialParams(
        Parameter(("k", "columns"), POSITIVE), Parameter(("k", "columns"), POSITIVE_WITH_LIMIT)
    )

    def _cost(self, k: int, n_columns: int) -> Cost:
        return Cost(2 * k * n_columns, 64 * k * n_columns, start_passes=4)

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.PROBABILITY] * n_columns

    def _violations(self, x: Any) -> list[Violation]:
        return [not_counts(x, "NegativeBinomial")]

    def _inspect(self, data: Inspection, params: Any) -> Self:
        def highest(given: Observations) -> float:
            x = np.asarray(given.x)[given.weights > 0][:, list(data.columns)]
            return float(np.max(x, initial=0, where=x == x))

        most = np.inf if is_traced(data.given) else data.combined(highest, max)
        return self._replace(
            _table_length=max(power_of_two_above(int(most) + 1), 128) if most < _LONGEST_TABLE else None
        )

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        # A column of zeros counts as half an event.
        means = rows.means()
        least = 0.5 / jnp.maximum(rows.outline.weights.sum(), 1)
        return self._replace(_columns=columns, _means=jnp.where(means > 0, means, least))

    def _neutral_params(self, k: int) -> NegativeBinomialParams:
        means = jnp.tile(self._means[None], (k, 1))
        return NegativeBinomialParams(means, jnp.full_like(means, 2))

    def _start_coordinates(self, rows: Rows) -> Array:
        # Like a root for small counts and a logarithm for large ones, so that variances are about equal.
        return jnp.arcsinh(jnp.sqrt((rows.x + 3 / 8) / 4))

    def _kernel(self, params: NegativeBinomialParams, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        if fast and self._table_length:
            return _tabled_kernel(params, self._table_length)
        (k, d), (means, sizes) = params.means.shape, (leaf[:, :, None] for leaf in params)

        def evaluate(block: Rows) -> Evaluation:
            x, observed = block.filled()[None], block.observed[None]

            def sums(resp: Array) -> _Sums:
                terms = observed, x, x - means, *derivatives(x, means, sizes)
                return _Sums(resp.sum(1), *(inner(resp[:, None] * observed, term, 2) for term in terms))

            return Evaluation(inner(log_negative_binomial(x, sizes, means), observed, 1), sums)

        return Kernel(evaluate, 6 * k * d, 2 * d)

    def _start(self, params: NegativeBinomialParams, statistics: _Sums, fixed: Fixed, active: Active) -> Any:
        """With a little of the overall mean, as EM is slow to leave zero."""
        extra = jnp.maximum(
            jnp.minimum(0.5, 0.01 * statistics.exposures * self._means[None]) - statistics.events, 0
        )
        lifted = statistics._replace(events=statistics.events + extra, excess=statistics.excess + extra)
        return self._update(params, lifted, fixed, active)

    def _update(self, params: NegativeBinomialParams, statistics: _Sums, fixed: Fixed, active: Active) -> Any:
        (old, sizes), means, exposures = params, params.means, safe_counts(statistics.exposures)
        is_fitted = has_weight(statistics.exposures) & active[:, None]
        if "means" not in fixed:
            steps = statistics.excess / exposures
            means = jnp.where(jnp.abs(steps) < old / 2, old + steps, statistics.events / exposures)
            means = jnp.where(is_fitted, jnp.maximum(means, rate_floor(old)), old)
        if "sizes" not in fixed:
            # The derivatives were taken at the old means, where the means' own move counted as dispersion.
            of_move = ((means - old) / (1 + old / sizes)) ** 2 / 2
            slope, curvature = statistics.slope / exposures - of_move, statistics.curvature / exposures
            sizes = jnp.where(is_fitted, better_sizes(params, slope, curvature), sizes)
        return NegativeBinomialParams(means, sizes)

    def _recentred(
        self, statistics: _Sums, old: NegativeBinomialParams, new: NegativeBinomialParams
    ) -> _Sums:
        moves, (_, exposures, _, excess, slope, curvature) = new.means - old.means, statistics
        of_move = moves * (exposures * moves / 2 - excess) / (1 + old.means / old.sizes) ** 2
        return statistics._replace(
            excess=excess - exposures * moves,
            slope=slope + of_move - curvature * (1 / new.sizes - 1 / old.sizes),
        )

    def _cell_moments(self, params: NegativeBinomialParams) -> tuple[Array, Array]:
        return params.means, params.means + params.means**2 / params.sizes

    def _log_zero_probs(self, params: NegativeBinomialParams) -> Array:
        return -params.sizes * jnp.log1p(params.means / params.sizes)

    def _distances(self, old: NegativeBinomialParams, new: NegativeBinomialParams) -> list[Array]:
        variances = jnp.maximum(self._cell_moments(old)[1], self._cell_moments(new)[1])
        of_dispersion = jnp.minimum(_root_information(old), _root_information(new))
        return [
            (new.means - old.means) * jax.lax.rsqrt(variances),
            (1 / new.sizes - 1 / old.sizes) * of_dispersion,
        ]

    def _apply_step(
        self, params: NegativeBinomialParams, steps: Steps, fixed: Fixed
    ) -> NegativeBinomialParams:
        (means, sizes), frozen, d = params, at_origin(params), params.means.shape[1]
        if "means" not in fixed:
            means = above(
                means, rate_floor(means), steps.each(d) * jnp.sqrt(1 + frozen.means / frozen.sizes) / 2
            )
        if "sizes" not in fixed:
            sizes = moved_sizes(params, steps)
        return NegativeBinomialParams(means, sizes)

    def _interior_start(self, params: NegativeBinomialParams, fixed: Fixed) -> NegativeBinomialParams:
        return (
            params
            if "sizes" in fixed
            else params._replace(sizes=jnp.minimum(params.sizes, 100 * (params.means + 1)))
        )

    def _extrapolated(
        self, params: NegativeBinomialParams, by: NegativeBinomialParams
    ) -> NegativeBinomialParams:
        return NegativeBinomialParams(
            grown(params.means, by.means), extrapolated_sizes(params.sizes, by.sizes)
        )

    def _draw(self, key: Array, params: NegativeBinomialParams) -> Array:
        (rate_key, key), (means, sizes) = jax.random.split(key), params
        return draw_counts(key, means * (jax.random.gamma(rate_key, sizes, dtype=means.dtype) / sizes))

    def _doubts(self, published: Any, counts: np.ndarray, fixed: Fixed, n_columns: int) -> list[Doubt]:
        means, sizes = (np.asarray(leaf, float)[counts >= 1] for leaf in published)
        errors = means / sizes * np.sqrt(counts[counts >= 1, None] / 2)
        is_poisson = (errors < _CHANCE_ERRORS).all(0) | (sizes >= _SIZE_RANGE[1] / 2).any(0)
        return [
            Doubt(
                is_poisson & ("sizes" not in fixed),
                "the negative binomial is at its Poisson limit, or within chance of it, in {}",
                "A component there is no more dispersed than a Poisson, so its size says nothing. "
                "If no component is overdispersed, use lm.Poisson()",
            )
        ]

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        (means, sizes), variances = published, self._cell_moments(published)[1]
        return [
            Profile(
                "count",
                means,
                lambda i: from_scipy("nbinom", sizes[:, i], (means / variances)[:, i]),
                variances,
            )
        ]


def _tabled_kernel(params: NegativeBinomialParams, length: int) -> Kernel[Evaluation]:
    """All that depends on a cell is looked up by its count. The first place is for a gap."""
    (k, d), (means, sizes) = params.means.shape, (leaf[:, :, None] for leaf in params)
    values = jnp.arange(length, dtype=means.dtype)[None, None]
    # A count past the table must not read the next column's.
    table = (
        jnp.pad(log_negative_binomial(values, sizes, means), [(0, 0), (0, 0), (1, 1)])
        .at[..., -1]
        .set(jnp.nan)
    )
    table = jnp.moveaxis(table, 0, 2)

    def evaluate(block: Rows) -> Evaluation:
        places = 1 + jnp.minimum(block.filled(-1), length).astype(jnp.int32)

        # Column by column, as XLA is many times slower to sum the lookups of all the columns at once.
        def add(total: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
            return total + column[0].at[column[1]].get(mode="promise_in_bounds"), None

        def histograms(resp: Array) -> tuple[Array, Array]:
            empty, by_row = jnp.zeros_like(table[0]), resp.T
            return resp.sum(1), jax.lax.map(lambda column: added_at(empty, column, by_row), places)

        log_prob, _ = jax.lax.scan(
            add, jnp.zeros((places.shape[1], k), table.dtype), (table, places), unroll=4
        )
        return Evaluation(log_prob.T, histograms)

    def statistics(sums: tuple[Array, Array]) -> _Sums:
        histograms = jnp.moveaxis(sums[1], 2, 0)[:, :, 1:-1]
        terms = jnp.ones_like(values), values, values - means, *derivatives(values, means, sizes)
        return _Sums(sums[0], *((histograms * term).sum(2) for term in terms))

    return Kernel(evaluate, 6 * k, 2 * d, statistics)


def derivatives(x: Array, means: Array, sizes: Array) -> tuple[Array, Array]:
    """Of a cell's log-probability in the dispersion: the first, and minus the second."""

    def slope(dispersions: Array) -> Array:
        sizes = 1 / dispersions
        excess = (x - means) / (means + sizes)
        of_excess = deviance(jnp.ones_like(excess), (x + sizes) / (means + sizes), -excess)
        return sizes * (sizes * (of_excess - log_minus_digamma_gap(*jnp.broadcast_arrays(sizes, x))))

    first, second = jax.jvp(slope, (1 / sizes,), (jnp.ones_like(sizes),))
    return first, -second


def _root_information(params: NegativeBinomialParams) -> Array:
    """About the dispersion, roughly."""
    return params.means / (1 + params.means / params.sizes) / 2**0.5


def moved_sizes(params: NegativeBinomialParams, steps: Steps) -> Array:
    means, sizes = at_origin(params)
    unit = jnp.sqrt(1 / sizes + 1 / jnp.maximum(means, 1))
    return 1 / above(1 / params.sizes, 1 / _SIZE_RANGE[1], steps.each(means.shape[1]) * unit / 2)


def extrapolated_sizes(sizes: Array, by: Array) -> Array:
    return jnp.where(by == 0, sizes, jnp.clip(grown(sizes, by), *_SIZE_RANGE))


def better_sizes(params: NegativeBinomialParams, slope: Array, curvature: Array) -> Array:
    """A Newton step in the dispersion, in which the log-likelihood is nearly quadratic about the Poisson."""
    dispersions = 1 / params.sizes
    # On the way down, the curvature in the logarithm of the dispersion is higher, and gives the safer step.
    unit = dispersions + 1 / jnp.maximum(params.means, 1)
    curvature = jnp.maximum(curvature, 0) + 2 * jnp.maximum(-slope, 0) / unit + tiny(slope) ** 0.5
    steps = jnp.clip(slope / curvature, (1 / _LONGEST_STEP - 1) * unit, (_LONGEST_STEP - 1) * unit)
    return 1 / jnp.clip(dispersions + steps, 1 / _SIZE_RANGE[1], 1 / _SIZE_RANGE[0])
