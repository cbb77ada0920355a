"""The parameters at which an update takes its E-step, once the new rows outweigh the first fit's.

Statistics that were summed under poor parameters hold later ones near those: if EM converges at the rate r,
the first fit's error fades only as rows ** (r - 1). So a guide runs ahead, by stepwise EM with a short
memory, and the fit adds up the statistics taken there. That is Polyak-Ruppert averaging (Cappé and Moulines,
2009). Every row keeps its full weight.

The latest rows stand for all only while the stream is steady. Once it drifts, the guide ends.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.rows import Rows
from latentmix.families.gaussian.low_rank import LowRankCovariances, LowRankStructure
from latentmix.fitting.online.drift import DriftMonitor
from latentmix.models.base.abilities import scaled_by_component, supported
from latentmix.models.base.model import Model, rows_needed
from latentmix.models.base.sequential import for_new_data
from latentmix.models.factors.model import FactorParams
from latentmix.numerics.batching import any_lane, everywhere, select
from latentmix.numerics.derivatives import bounded_while_loop
from latentmix.numerics.pytree import Record, static
from latentmix.parameters.fixed import Fixed

# After n rows, the guide's averages span about n ** _DECAY of them, but at least this share of the first
# fit's rows.
_DECAY, _LEAST_MEMORY = 0.5, 0.25
# A rare component would collapse if fitted only to its latest rows, so its earlier statistics are added until
# it has this many rows.
_FEWEST_ROWS = 8
# A component is rare if it holds under this share of an average one's weight.
_RARE_SHARE = 0.25
# An update takes at most this many steps times the new rows' share of all the weight, and stops sooner if a
# step gains fewer nats than this.
_MOST_STEPS, _SETTLED_GAIN = 64, 0.01
# In a sequence, about this many steps say as much of the whole as one independent row.
_STEPS_PER_ROW = 32


class Guide(NamedTuple):
    first_weight: Float[Array, ""]
    """That of the first fit's rows. The guide waits until the total is twice that."""
    average: Any
    """A running average of the statistics at the guide, scaled to the weight of all the rows."""
    watch: DriftMonitor


class Arrival(Record):
    """New rows, and the fit that they meet. All statistics are about `params`."""

    model: Model
    params: Any
    rows: Rows
    earlier: Any
    earlier_weight: Float[Array, ""]
    """The statistics and the weight of all earlier rows, after any forgetting."""
    guide: Guide
    is_small: Bool[Array, "k"]
    """Which components have too few rows to determine their parameters."""
    fixed: Fixed = static()

    @property
    def weight(self) -> Float[Array, ""]:
        return self.rows.weights.sum()

    @property
    def total_weight(self) -> Float[Array, ""]:
        return self.earlier_weight + self.weight

    @property
    def dependence(self) -> int:
        return _STEPS_PER_ROW if self.model._inputs.is_sequential else 1

    @property
    def memory(self) -> Float[Array, ""]:
        """The weight of the rows that the guide's averages stand on."""
        row_weight, total = self.rows.row_weight, self.total_weight
        telling = rows_needed(self.model, len(self.rows.x))
        rows = jnp.maximum((total / row_weight) ** _DECAY, telling) * self.dependence**0.5
        least = jnp.maximum(self.weight, _LEAST_MEMORY * self.guide.first_weight)
        return jnp.minimum(jnp.maximum(rows * row_weight, least), total)

    def blended(self, new: Any) -> Any:
        of_new = self.total_weight / self.memory
        of_average = (1 - self.weight / self.memory) * self.total_weight / self.earlier_weight
        return jax.tree.map(lambda average, new: of_average * average + of_new * new, self.guide.average, new)

    def maximized(self, average: Any) -> Any:
        """Working parameters."""
        counts = self.earlier.counts
        fewest = _FEWEST_ROWS * self.rows.row_weight
        lacking = jnp.maximum(fewest * self.total_weight / self.memory - average.counts, 0)
        added = scaled_by_component(self.earlier, lacking / jnp.maximum(counts, fewest), counts)
        statistics = jax.tree.map(jnp.add, average, added)
        return supported(self.model._em).maximize(self.model._to_working(self.params), statistics, self.fixed)


class _Climb(NamedTuple):
    taken: Int[Array, ""]
    goes_on: Bool[Array, ""]
    params: Any
    new: Any
    average: Any


def expect_new(model: Model, published: Any, statistics: Any, fixed: Fixed, rows: Rows) -> tuple[Array, Any]:
    """The E-step of an update. Its statistics are about `published`, and add to the earlier ones."""
    wide = for_new_data(model, published, statistics, fixed)
    objective, found = model._expect(model._to_working(wide), rows._replace(is_part=True), False)
    if wide is published:
        return objective, found
    return objective, supported(model._em).recentred(
        found, model._to_working(wide), model._to_working(published)
    )


def guided_statistics(arrival: Arrival, plain: Any) -> tuple[Any, Guide]:
    """The new rows' statistics, and the next guide. `plain` are their statistics at the fit itself."""
    model, guide, rows = arrival.model, arrival.guide, arrival.rows
    watch = guide.watch
    # The state of a state-space model follows a drift, and the columns of LDA are not the user's.
    if model._components or not model._inputs.is_sequential:
        memory = arrival.memory
        watch = watch.seeing(rows, arrival.weight / memory, memory / rows.row_weight, arrival.dependence)
    is_due = (arrival.total_weight > 2 * guide.first_weight) & ~watch.has_drifted
    if model._components:
        arrival = arrival._replace(guide=guide._replace(average=_with_widened_components(arrival)))
    first = _Climb(jnp.int32(0), is_due, model._to_working(arrival.params), plain, arrival.guide.average)
    last = bounded_while_loop(lambda climb: climb.goes_on, _step, _MOST_STEPS, arrival, first)
    unguided = plain, jax.tree.map(jnp.add, arrival.earlier, plain)
    new, average = select(is_due & everywhere(jnp.isfinite, last.average), (last.new, last.average), unguided)
    return new, Guide(guide.first_weight, average, watch)


def _with_widened_components(arrival: Arrival) -> Any:
    """The guide's average, with one row's worth of all the new rows added to each small component.

    Otherwise it may be too narrow ever to get a new row. One that was rare in the first fit stays as it is,
    since it may hold an outlier.
    """
    model, rows, average = arrival.model, arrival.rows._replace(is_part=True), arrival.guide.average
    fair_count = arrival.guide.first_weight / model._n_components
    is_widened = arrival.is_small & (arrival.earlier.counts > _RARE_SHARE * fair_count)
    share = rows.row_weight * arrival.total_weight / (arrival.memory * arrival.weight)

    def widened() -> Any:
        params = model._to_working(arrival.params)
        shares = jnp.where(is_widened, share, 0)[:, None]
        added = supported(model._components).collect(
            params, rows, lambda ones: shares * ones[None], jnp.ones_like(rows.weights)
        )
        return jax.tree.map(jnp.add, average, supported(model._em).recentred(added, params, params))

    return jax.lax.cond(any_lane(is_widened.any()), widened, lambda: average)


def _step(arrival: Arrival, climb: _Climb) -> _Climb:
    model, fixed, row_weight = arrival.model, arrival.fixed, arrival.rows.row_weight
    published = model._publish(arrival.maximized(climb.average))
    published = _off_the_boundary(published, arrival.earlier_weight / row_weight)
    published = fixed.restore(arrival.params, published)
    old, params = model._to_working(arrival.params), model._to_working(published)
    _, new = expect_new(
        model, published, supported(model._em).recentred(arrival.earlier, old, params), fixed, arrival.rows
    )
    new = supported(model._em).recentred(new, params, old)

    changes = supported(model._em).changes(*jax.lax.stop_gradient((climb.params, params, arrival.rows)))
    gain = arrival.weight / row_weight * sum((shares * steps**2).sum() for steps, shares in changes) / 2
    taken, allowed = climb.taken + 1, _MOST_STEPS * arrival.weight / arrival.total_weight
    # The first step's parameters do not yet reflect the new rows, so a small gain there must not end the
    # loop.
    goes_on = (taken.astype(allowed.dtype) < allowed) & ((taken == 1) | (gain > _SETTLED_GAIN))
    return _Climb(taken, goes_on, params, new, arrival.blended(new))


def _off_the_boundary(published: Any, n_rows: Float[Array, ""]) -> Any:
    """EM cannot leave a uniqueness of zero, so each is raised to about its standard error."""

    def raised(covariances: LowRankCovariances) -> Array:
        structure = LowRankStructure(covariances.loadings.shape[2])
        factors = structure.factor(covariances, covariances.noise.shape[1])
        precisions = structure.precisions(structure.invert(factors))
        unexplained = 1 / jnp.maximum(precisions, 1 / structure.variances(factors))
        return jnp.maximum(covariances.noise, unexplained * jax.lax.rsqrt(jnp.maximum(n_rows, 4)))

    def on_node(node: Any) -> Any:
        if isinstance(node, LowRankCovariances):
            return node._replace(noise=raised(node))
        if isinstance(node, FactorParams) and node.noise.ndim:
            return node._replace(noise=raised(LowRankCovariances(node.loadings[None], node.noise[None]))[0])
        return node

    kinds = LowRankCovariances, FactorParams
    return jax.tree.map(on_node, published, is_leaf=lambda node: isinstance(node, kinds))
