"""The k-means model."""

from functools import partial
from typing import Any, Literal, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import Columns, common_spread, summarise
from latentmix.data.input.arrays import checked_choice, checked_count
from latentmix.data.input.cells import Violation
from latentmix.data.layout.coreset import coreset
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.layout.sparse import Cells, Sparse, dense, unit_rows
from latentmix.families.base import Change, Cost, Fast, fast_einsum
from latentmix.families.directional.rules import no_direction
from latentmix.families.profiles import Profile
from latentmix.models.base.abilities import (
    Assignment,
    Components,
    Diagnosis,
    Draw,
    EMStep,
    FastKernel,
    Gradients,
    InputSpec,
    Objective,
    ParameterSpec,
    RepairOptions,
    Sharing,
    Starts,
    by_component,
)
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.independent import Independent, gradients_of
from latentmix.models.base.model import MOST_COMPONENTS, n_used
from latentmix.models.base.objective import Joint
from latentmix.models.base.scoring import Scorer
from latentmix.models.kmeans import gaps, lloyd
from latentmix.models.kmeans.distances import nearest, repays_products, rough_distances, squared_distances
from latentmix.models.kmeans.lloyd import Residuals
from latentmix.models.kmeans.seeding import draw_seeds, n_candidates, seeding_quantiles
from latentmix.models.starts import wide
from latentmix.models.starts.assignments import Assignments, Move, Points
from latentmix.models.starts.moves import Parent, random_move
from latentmix.models.starts.partitions import draw_partition
from latentmix.models.starts.repairs import Repair, splitting
from latentmix.numerics.batching import any_lane
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.coordinates import Cursor, at_origin
from latentmix.numerics.linalg import einsum, epsilon, inner, tiny, unit_vectors
from latentmix.numerics.probability import first_minimum, one_hot
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.description import Parameter
from latentmix.parameters.fixed import Fixed

# Rounding a centre by this share of its cluster's radius raises the inertia by about 0.1%.
_COARSE_SPACING = 0.1
# Lloyd's algorithm has many optima that differ by a few rows, and by less than this share.
_SAME_INERTIA = 1e-3
# A centre overshoots its cluster's mean by this share of its step, but by no more than this many times the
# distance that the mean itself last moved.
_OVERSHOOT, _DRIFTS_BEYOND = 0.8, 4
# Seeding takes a pass over its rows for each centre, and more rows than these give no better seeds.
_SEEDING_ROWS_PER_CLUSTER, _FEWEST_SEEDING_ROWS = 32, 2**13


class KMeansParams(NamedTuple):
    """Parameters of k-means.

    Attributes:
        centers: (k, columns).
    """

    centers: Float[Array, "k d"]


class _Clusters(NamedTuple):
    """The working form: centres, with the scales against which moves and errors are judged."""

    centers: Float[Array, "k d"]
    mean_squares: Float[Array, "k"]
    """Each cluster's inertia per unit weight in the last pass."""
    pooled: Float[Array, ""]
    """The same over all clusters."""


@final
class KMeans(Independent):
    """K-means clustering (Lloyd, 1982), from greedy k-means++ seeds (Arthur and Vassilvitskii, 2007).

        inertia = sum over rows i of weights[i] * min over j of |x[i] - centers[j]|^2

    The objective is minus the inertia, in the data's own units. `EM()` runs Lloyd's algorithm. There is no
    likelihood, and posteriors are zeros and ones.

    Args:
        k: the number of clusters.
        metric: "cosine" gives spherical k-means. Only a row's direction counts, centres have unit length,
            and the objective is minus the weighted sum of 1 - cosine.

    Example:
        >>> import jax, latentmix as lm
        >>> fit = lm.fit(jax.random.key(0), lm.KMeans(2), [0.0, 1.0, 10.0, 11.0])
        >>> sorted(fit.params.centers[:, 0].tolist()), float(fit.objective)
        ([0.5, 10.5], -1.0)
    """

    k: int = static()
    metric: Literal["euclidean", "cosine"] = static(default="euclidean")
    _size: Any = resolved()
    _columns: Columns = resolved()
    _takes_gaps: bool | None = resolved(is_static=True)
    """Set by the estimator. It is for rows in memory only, as such statistics do not add up over parts."""

    def __post_init__(self) -> None:
        vars(self)["k"] = checked_count(self.k, "k", 1, MOST_COMPONENTS)
        checked_choice(self.metric, "metric", ("euclidean", "cosine"))

    @property
    def _n_components(self) -> int:
        return self.k

    @property
    def _inputs(self) -> InputSpec:
        return InputSpec() if self._takes_gaps else InputSpec(self._violations, takes_sparse=True)

    @property
    def _parameters(self) -> ParameterSpec:
        return ParameterSpec(
            KMeansParams(Parameter(("k", "columns"))),
            profiles=lambda published, _: [Profile("point", published.centers)],
        )

    @property
    def _objective(self) -> Objective:
        return Objective(unit=self._unit, margin=lambda objective, *_: _SAME_INERTIA * jnp.abs(objective))

    @property
    def _starts(self) -> Starts:
        return Starts(self._neutral, self._start, sample=self._sample_of, repairs=self._repairs)

    @property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._diagnose)

    @property
    def _em(self) -> EMStep:
        fast = None if self._takes_gaps else FastKernel(self._fast_error, tensor_core_terms=_n_columns)
        return EMStep(
            self._maximize,
            self._changes,
            self._recentred,
            overrelaxed=self._overrelaxed,
            rearranged=self._rearrange,
            revives=True,
            fast=fast,
        )

    @property
    def _gradients(self) -> Gradients:
        return gradients_of(self._joint, self._apply_step, calibrated=self._calibrated)

    @property
    def _components(self) -> Components:
        return Components(
            n_used=self.k if self._size is None else self._size,
            is_exchangeable=True,
            sharing=Sharing(
                padded=lambda k: self._replace(k=k, _size=np.int32(n_used(self))),
                generic=lambda: self,
                resolved_like=lambda other: other._replace(k=self.k, _size=self._size),
            ),
            subset=self._subset,
            statistics_of=by_component,
            collect=self._collect,
            from_partition=self._from_partition,
            reordered=lambda params, order: KMeansParams(params.centers[order]),
        )

    @property
    def _used(self) -> Bool[Array, "k"]:
        return jnp.arange(self.k, dtype=jnp.int32) < n_used(self)

    @property
    def _is_spherical(self) -> bool:
        return self.metric == "cosine"

    @property
    def _loss_per_square(self) -> float:
        """Between unit vectors, 1 - cosine is half the squared distance."""
        return 0.5 if self._is_spherical else 1.0

    def _measured(self, rows: Rows) -> Rows:
        """The rows between which distances are Euclidean."""
        return rows._replace(x=unit_rows(rows.x)) if self._is_spherical else rows

    def _subset(self, published: KMeansParams, index: Any, counts: Array) -> tuple[Self, KMeansParams]:
        return self._replace(k=len(index), _size=None), KMeansParams(published.centers[index])

    def _in_use(self, centers: Array) -> Array:
        """Ties go to the first centre, so a copy of it gets no rows."""
        centers = unit_vectors(centers) if self._is_spherical else centers
        return jnp.where(self._used[:, None], centers, centers[:1])

    def _cost(self, n_columns: int) -> Cost:
        return Cost(self.k * n_columns, self.k * (4 * n_columns + 16), start_passes=1)

    def _violations(self, x: Any) -> list[Violation]:
        rule = 'KMeans cannot take missing cells, so drop such rows or use lm.Mixture(lm.Gaussian("EII"), k)'
        return [Violation(x != x, rule), *(no_direction(x) if self._is_spherical else [])]

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        return self._replace(
            _columns=summarise(rows.mapped(self._measured), None) if self._is_spherical else columns
        )

    def _to_working(self, params: KMeansParams) -> _Clusters:
        unknown = jnp.full(self.k, jnp.finfo(params.centers.dtype).max, params.centers.dtype)
        centers = unit_vectors(params.centers) if self._is_spherical else params.centers
        return _Clusters(centers, unknown, unknown[0])

    def _publish(self, params: _Clusters) -> KMeansParams:
        return KMeansParams(params.centers)

    def _sample_of(self, rows: Rows, columns: Columns, size: int) -> Rows:
        """Distances take all columns in one unit. Seeds and moves need whole rows."""
        rows, columns = self._measured(rows), self._columns
        sample = coreset(
            rows, columns.centre, jnp.full_like(columns.spread, common_spread(columns)), size, self.k
        )
        return (
            sample._replace(x=sample.filled(columns.centre[:, None]), gaps=0) if self._takes_gaps else sample
        )

    def _neutral(self, dtype: Any) -> _Clusters:
        return self._to_working(KMeansParams(jnp.tile(self._columns.centre[None], (self.k, 1))))

    def _start(self, draw: Draw, sample: Rows, rows: Rows, base: _Clusters, fixed: Fixed) -> _Clusters:
        (key, _, parent, _), sample = draw, self._measured(sample)

        def seeded() -> Array:
            if len(sample.x) > wide.MOST_COORDINATES:
                points, size = Rows(self._points(sample).x, sample.weights), n_used(self)
                labels = draw_partition(key, jnp.int32(0), points, self.k, size, size)
                return self._moved(base, Move.to_partition(labels, self.k), sample, fixed).centers
            draws = jax.random.uniform(key, (self.k * n_candidates(self.k),), sample.x.dtype)
            quantiles, _ = seeding_quantiles(draws, self.k, n_used(self))
            size = max(_SEEDING_ROWS_PER_CLUSTER * self.k, _FEWEST_SEEDING_ROWS)
            few = sample if len(sample.weights) < 2 * size else self._sample_of(sample, self._columns, size)
            return self._in_use(draw_seeds(quantiles, few._replace(x=dense(few.x))))

        def swapped(parent: Parent) -> Array:
            move = parent.move
            if move is None:
                own, donor = (self._assignments(params, sample) for params in (parent.params, parent.donor))
                move = random_move(key, self._points(sample), own, donor, self._used)
            return self._moved(parent.params, move, sample, fixed).centers

        if "centers" in fixed:
            return base
        if parent is None or self.k == 1:
            centers = seeded()
        elif parent.move is not None:
            centers = swapped(parent)
        else:
            centers = jax.lax.cond(any_lane(parent.is_known), lambda: swapped(parent), seeded)
        return self._to_working(KMeansParams(centers))

    def _standardised(self, x: Cells) -> Cells:
        """The centre of sparse rows is zero."""
        if isinstance(x, Sparse):
            return x.scaled(1 / common_spread(self._columns))
        return (x - self._columns.centre[:, None]) / common_spread(self._columns)

    def _points(self, sample: Rows) -> Points:
        return Points.of(wide.start_coordinates(self._standardised(sample.x), sample.weights, self.k), sample)

    def _assignments(self, params: _Clusters, sample: Rows) -> Assignments:
        """In the units of `_points`. A move can do with distances that are not exact."""
        centers = (params.centers - self._columns.centre[None]) / common_spread(self._columns)
        measured = rough_distances if repays_products(self.k, sample.x) else squared_distances
        floats_per_row = 2 * self.k if measured is rough_distances else centers.size
        joint = Joint(lambda block: -measured(centers, self._standardised(block.x)), _assign, floats_per_row)
        return Assignments.of(joint, sample, self._used)

    def _moved(self, params: _Clusters, move: Move, sample: Rows, fixed: Fixed) -> _Clusters:
        kept = sample._replace(weights=jnp.where(move.is_left_out, 0, sample.weights))
        residuals = partial(lloyd.hard_residuals, params.centers)
        sums = kept.sum(residuals, move.labels, per_lane=self.k + 2 * len(sample.x))
        return self._maximize(params, sums, fixed)

    def _repairs(self, key: Array, params: _Clusters, sample: Rows, options: RepairOptions) -> list[Repair]:
        sample = self._measured(sample)
        move, gain = splitting(key, self._points(sample), self._assignments(params, sample), self._used, None)
        return [Repair(move, self._loss_per_square * gain * common_spread(self._columns) ** 2)]

    def _from_partition(self, key: Array, base: _Clusters, rows: Data, fixed: Fixed) -> _Clusters:
        assign = partial(one_hot, k=self.k, dtype=base.centers.dtype)
        residuals = rows.total(lambda part: self._collect(base, part, assign, part.starting_labels))
        return self._maximize(base, residuals, fixed)

    def _expect(self, params: _Clusters, rows: Rows, fast: Fast) -> tuple[Array, Residuals]:
        rows = self._measured(rows)
        if self._takes_gaps:
            residuals = gaps.residuals(params.centers, rows)
        elif fast:
            residuals = lloyd.fast_pass(params.centers, rows, self._columns.centre, fast_einsum(fast))
        else:
            residuals = lloyd.exact_pass(params.centers, rows)
        return -self._loss_per_square * residuals.squares.sum(), residuals

    def _fast_error(self, params: _Clusters) -> Array:
        """The error of a squared distance, against both the inertia and the gap to the next centre."""
        shifted = params.centers - self._columns.centre[None]
        norms = (shifted**2).sum(1)

        # A matrix product is precise enough: a distance between centres that is lost in its rounding is far
        # under the limit anyway.
        def spacings_from_others(block: tuple[Array, Array, Array]) -> Array:
            own, own_norms, index = block
            spacings = norms[:, None] - 2 * einsum("kd,nd->kn", shifted, own) + own_norms[None]
            return jnp.where(one_hot(index, self.k, jnp.bool_) | ~self._used[:, None], jnp.inf, spacings).min(
                0
            )

        spacings = map_blocks(spacings_from_others, (shifted, norms, jnp.arange(self.k)), self.k)
        scales = jnp.maximum(jnp.minimum(spacings, params.pooled), tiny(spacings))
        return epsilon(spacings) * jnp.where(self._used, norms / scales, 0).max()

    def _collect(self, params: _Clusters, rows: Rows, assign: Assignment, per_row: Array) -> Residuals:
        def on_block(block: Rows, given: Array) -> Residuals:
            return lloyd.soft_residuals(params.centers, self._measured(block), assign(given))

        return rows.sum(on_block, per_row, per_lane=2 * params.centers.size)

    def _recentred(self, statistics: Residuals, old: _Clusters, new: _Clusters) -> Residuals:
        (counts, first, squares), by = statistics, old.centers - new.centers
        moved = first + counts[:, None] * by
        return Residuals(counts, moved, squares + (by * (first + moved)).sum(1))

    def _maximize(self, params: _Clusters, statistics: Residuals, fixed: Fixed) -> _Clusters:
        counts, _, squares = statistics
        mean_squares = squares / jnp.where(counts > 0, counts, 1)
        centers = params.centers if "centers" in fixed else lloyd.recentre(params.centers, statistics)
        return _Clusters(self._in_use(centers), mean_squares, squares.sum() / counts.sum())

    def _overrelaxed(self, old: _Clusters, new: _Clusters, last: _Clusters, sums: Residuals) -> _Clusters:
        """A centre that ends nearer its mean than it began lowers the inertia. It stops with its mean."""
        steps, drifts = new.centers - old.centers, new.centers - last.centers
        lengths, drifts = (jnp.sqrt((moves**2).sum(1, keepdims=True)) for moves in (steps, drifts))
        beyond = jnp.minimum(_OVERSHOOT, _DRIFTS_BEYOND * drifts / jnp.maximum(lengths, tiny(lengths)))
        # A first step goes from a seed to a mean, and tells nothing of where that is heading.
        has_begun = (sums.counts > 0)[:, None] & (old.pooled < jnp.finfo(steps.dtype).max)
        return new._replace(centers=self._in_use(new.centers + jnp.where(has_begun, beyond, 0) * steps))

    def _rearrange(self, params: _Clusters, counts: Array, sample: Rows, fixed: Fixed) -> _Clusters:
        if "centers" in fixed:
            return params
        counts = jnp.where(self._used, counts, 1)
        return params._replace(centers=self._in_use(lloyd.relocate(params.centers, counts, sample)))

    def _changes(self, old: _Clusters, new: _Clusters, sample: Rows) -> list[Change]:
        # In units of the radius, so that the gain is relative to the inertia. Clusters count
        # equally, or the move of an empty one would count for nothing.
        steps = (new.centers - old.centers) / jnp.sqrt(jnp.maximum(new.pooled, tiny(new.pooled)))
        used = self._used[:, None].astype(steps.dtype)
        return [Change(used * steps, 2 * used / used.sum())]

    def _joint(self, params: _Clusters) -> Joint:
        def scores(block: Rows) -> Array:
            if self._takes_gaps:
                return -(gaps.offsets(params.centers, block) ** 2).sum(1)
            return -self._loss_per_square * squared_distances(params.centers, self._measured(block).x)

        return Joint(scores, _assign, params.centers.size)

    def _apply_step(self, params: _Clusters, cursor: Cursor, total_weight: Array, fixed: Fixed) -> _Clusters:
        if "centers" in fixed:
            return params
        steps = cursor.take(*params.centers.shape) * jnp.sqrt(
            self._unit(params) / (2 * self._loss_per_square)
        )
        return params._replace(centers=self._in_use(params.centers + steps))

    def _unit(self, params: _Clusters) -> Array:
        # Where every row lies on a centre, any scale will do.
        fallback = common_spread(self._columns) ** 2
        return (
            2
            * self._loss_per_square
            / params.centers.shape[1]
            * jnp.where(params.pooled > epsilon(fallback) ** 2 * fallback, params.pooled, fallback)
        )

    def _calibrated(self, params: _Clusters, sample: Rows) -> _Clusters:
        residuals = lloyd.exact_pass(at_origin(params.centers), self._measured(sample))
        return self._maximize(params, residuals, Fixed({"centers"}))

    def _diagnose(self, params: _Clusters, counts: Array, row_weight: Array) -> Diagnostics:
        radii = jnp.sqrt(jnp.maximum(params.mean_squares, 0))[:, None]
        coarse = epsilon(radii) * jnp.abs(params.centers) > _COARSE_SPACING * radii
        has_detail = (radii > 0) & ~self._columns.constant[None] | self._columns.merged[None]
        never = jnp.zeros(params.centers.shape, bool)
        return Diagnostics(
            effective_counts=counts,
            inactive=never[:, 0],
            empty=(counts == 0) & self._used,
            small=never[:, 0],
            collapsed=never[:, 0],
            collinear=never[:, 0],
            spurious=never[:, 0],
            duplicate=never[:, 0],
            spurious_gain=jnp.zeros_like(counts),
            collapsed_columns=never,
            constant_columns=never[0],
            imprecise_columns=((counts > 0)[:, None] & coarse & has_detail).any(0),
        )

    def _scorer(self, params: _Clusters, is_predictive: bool) -> Scorer:
        if self._takes_gaps:
            return Scorer(self._joint(params).scores, _assign, lambda block, _: block.x, params.centers.size)
        labelling, floats_per_row = nearest(params.centers, partial(_nearest_from_afar, params.centers))

        def labels(block: Rows) -> Array:
            found = labelling(self._measured(block).x)
            return jnp.where(found < self.k, found, -1)

        def scores(block: Rows) -> Array:
            found = labels(block)
            return jnp.where(found[None] >= 0, one_hot(found, self.k, block.x.dtype), jnp.nan)

        return Scorer(scores, _assign, lambda block, _: block.x, floats_per_row, labels)


def _n_columns(params: _Clusters) -> int:
    return params.centers.shape[1]


def _nearest_from_afar(centers: Float[Array, "k d"], x: Float[Array, "d rows"]) -> Array:
    """Against the centre that seems nearest: from far away, the distances themselves would tie."""
    seeming, others = centers[first_minimum(squared_distances(centers, x))[0]].T[None], centers[:, :, None]
    labels, lowest = first_minimum(inner(seeming - others, (x[None] - others) + (x[None] - seeming), 1))
    return jnp.where(jnp.isfinite(lowest), labels, len(centers))


def _assign(scores: Float[Array, "k rows"]) -> tuple[Array, Array]:
    labels, lowest = first_minimum(-scores)
    members = one_hot(labels, len(scores), scores.dtype)
    return jnp.where(jnp.isfinite(lowest)[None], members, jnp.nan), -lowest
