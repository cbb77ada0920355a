"""Exponential families of continuous cells, with a location and then a concentration for each column.

The sufficient statistics are measured from a component's own location, so that a narrow component keeps
its digits. Those about one location are a linear function of those about another. The fast kernel uses
that to measure every row only once, from the location of all the data.
"""

from abc import abstractmethod
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns, variance_floors
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.rounding import Rounding, find_rounding
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel
from latentmix.families.cells import OPERATIONS_PER_CELL, standardised, stepped
from latentmix.families.gaussian.family import Gaussian, GaussianParams
from latentmix.families.health.degeneracy import Health, Relation
from latentmix.numerics.batching import take
from latentmix.numerics.coordinates import Steps, at_origin
from latentmix.numerics.linalg import diagonal_matrices, einsum, epsilon, inner
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.numerics.pytree import resolved
from latentmix.parameters.description import describe
from latentmix.parameters.fixed import NOTHING, Fixed

Terms = tuple[Array, ...]
"""The constant one and then the sufficient statistics; or sums of those, which begin with their weight."""

# A component's standard deviation is at least this many roundings of its location.
_FEWEST_ROUNDINGS = 4
# An optimizer starts this far above the floor of a variance.
_CLEARANCE = 1.1


class Held(NamedTuple):
    """Which parameters are fixed."""

    location: bool
    concentration: bool


class CellSums(NamedTuple):
    counts: Float[Array, "k"]
    totals: Terms
    """(k, d) over the observed cells, about each component's parameters."""


class ExponentialFamily(Emission):
    _columns: Columns = resolved()
    _rounding: Rounding | None = resolved()
    _overall: Any = resolved()
    """(1, d) parameters that are fitted to all the rows."""

    # What a subclass gives, beside `_parameters` and `_violations`. Each hook works cell by cell

    @abstractmethod
    def _sufficient(self, location: Array, x: Array) -> Terms:
        """Without the constant. They vanish at the location."""

    def _fast_sufficient(self, location: Array, x: Array) -> Terms:
        """For the fast kernel. They may be those of a value that is a few roundings from x."""
        return self._sufficient(location, x)

    @abstractmethod
    def _shifted(self, terms: Terms, old: Array, new: Array) -> Terms:
        """From terms about an old location to those about a new one. It is linear in them."""

    @abstractmethod
    def _natural(self, params: Any) -> Terms:
        """The log-density is the sum of these times the terms about its location, plus `_log_base`."""

    def _log_base(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    @abstractmethod
    def _maximized(self, params: Any, means: Terms, held: Held) -> Any:
        """From the terms' means about `params`."""

    @abstractmethod
    def _concentration_for(self, location: Array, variance: Array) -> Array: ...

    @abstractmethod
    def _cell_moments(self, params: Any) -> tuple[Array, Array]:
        """The mean and the variance."""

    @abstractmethod
    def _errors(self, params: Any) -> Any:
        """Each parameter's standard error from one cell."""

    @abstractmethod
    def _draw(self, key: Array, params: Any) -> Array: ...

    def _difference(self, new: Any, old: Any) -> Any:
        return jax.tree.map(jnp.subtract, new, old)

    # What follows from that

    def _cost(self, k: int, n_columns: int) -> Cost:
        return Cost(2 * k * n_columns, OPERATIONS_PER_CELL * k * n_columns)

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        family = self._replace(_columns=columns, _rounding=find_rounding(rows, columns).only_if(k > 1))
        rough = type(self._parameters)(columns.centre[None], jnp.ones_like(columns.centre[None]))
        evaluate = family._kernel(rough, False, rows.outline.gaps).evaluate
        sums = rows.sum(
            lambda block: evaluate(block).sums(block.weights[None]), per_lane=8 * len(columns.centre)
        )
        # The overall parameters are only an origin and a start, so no optimum depends on them.
        overall = family._update(rough, sums, NOTHING, jnp.ones(1, bool))
        return family._replace(_overall=jax.lax.stop_gradient(overall))

    def _neutral_params(self, k: int) -> Any:
        return jax.tree.map(lambda leaf: jnp.tile(leaf, (k, 1)), self._overall)

    def _terms(self, location: Array, block: Rows, fast: bool = False) -> Terms:
        """(#k, d, rows), and zero in a missing cell."""
        location = location[:, :, None]
        x = jnp.where(block.missing[None], jax.lax.stop_gradient(location), block.x[None])
        terms = (self._fast_sufficient if fast else self._sufficient)(location, x)
        return block.observed[None], *(term * block.observed[None] for term in terms)

    def _kernel(self, params: Any, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        k, d = params[0].shape
        if fast:
            return self._fast_kernel(params, gaps)
        natural = self._natural(params)

        def evaluate(block: Rows) -> Evaluation:
            terms = self._terms(params[0], block)
            cells = sum(own[:, :, None] * term for own, term in zip(natural, terms, strict=True))

            def sums(resp: Array) -> CellSums:
                return CellSums(resp.sum(1), tuple(inner(resp[:, None], term, 2) for term in terms))

            return Evaluation(jnp.sum(cells, 1) + self._fast_omitted(block)[None], sums)

        return Kernel(evaluate, k * (len(natural) * d + 2), 2 * d)

    def _fast_kernel(self, params: Any, gaps: int) -> Kernel[Evaluation]:
        (k, d), origin, natural = params[0].shape, self._overall[0], self._natural_about_overall(params)
        # Without gaps, the constant needs no product.
        first = 0 if gaps else 1
        constants = first * natural[0].sum(1, keepdims=True)

        def evaluate(block: Rows) -> Evaluation:
            # Each term has its own product, as XLA does not vectorise a logarithm that it concatenates.
            terms = [term[0] for term in self._terms(origin, block, fast=True)[first:]]
            each = (einsum("kd,dn->kn", *pair) for pair in zip(natural[first:], terms, strict=True))

            def sums(resp: Array) -> CellSums:
                return CellSums(resp.sum(1), tuple(einsum("kn,dn->kd", resp, term) for term in terms))

            return Evaluation(sum(each, constants), sums)

        def statistics(sums: CellSums) -> CellSums:
            counts, totals = sums
            terms = (jnp.tile(counts[:, None], (1, d)),) * first + totals
            return CellSums(counts, self._shifted(terms, origin, params[0]))

        return Kernel(evaluate, 2 * k, len(natural) * d, statistics)

    def _natural_about_overall(self, params: Any) -> Terms:
        natural = self._natural(params)
        zeros = tuple(map(jnp.zeros_like, natural))
        return jax.vjp(lambda terms: self._shifted(terms, self._overall[0], params[0]), zeros)[1](natural)[0]

    def _fast_error(self, params: Any) -> Array:
        """From the sizes of the terms that cancel at a component's own location."""
        constant, *natural = self._natural_about_overall(params)
        terms = self._sufficient(self._overall[0], params[0])
        sizes = jnp.abs(constant) + sum(jnp.abs(own * term) for own, term in zip(natural, terms, strict=True))
        # A rounding of x is a large share of a narrow component's width.
        return epsilon(sizes) * (sizes + jnp.sqrt(params[1])).sum(1).max()

    def _fast_omitted(self, block: Rows) -> Array:
        return jnp.where(block.missing, 0, self._log_base(block.filled(0.5))).sum(0)

    def _update(self, params: Any, statistics: CellSums, fixed: Fixed, active: Active) -> Any:
        exposures, (location, concentration) = statistics.totals[0], params._fields
        means = jnp.ones_like(exposures), *(total / safe_counts(exposures) for total in statistics.totals[1:])
        new = self._floored(
            self._maximized(params, means, Held(location in fixed, concentration in fixed)), fixed
        )
        return jax.tree.map(partial(jnp.where, has_weight(exposures) & active[:, None]), new, params)

    def _recentred(self, statistics: CellSums, old: Any, new: Any) -> CellSums:
        return statistics._replace(totals=self._shifted(statistics.totals, old[0], new[0]))

    def _floored(self, params: Any, fixed: Fixed, margin: float = 1.0) -> Any:
        """No narrower than a Gaussian may be, nor than the floating-point type can tell."""
        if params._fields[1] in fixed:
            return params
        floors = jnp.maximum(self._numerical_floors(params[0]), self._as_gaussian._rounding_floors[None])
        return type(params)(
            params[0], jnp.minimum(params[1], self._concentration_for(params[0], margin * floors))
        )

    def _numerical_floors(self, location: Array) -> Array:
        of_type = (_FEWEST_ROUNDINGS * epsilon(location) * location) ** 2
        return jnp.maximum(variance_floors(self._columns)[None], of_type)

    def _apply_step(self, params: Any, steps: Steps, fixed: Fixed) -> Any:
        errors = self._errors(at_origin(params))
        return self._floored(stepped(describe(self._parameters, params), errors, steps, fixed), fixed)

    def _distances(self, old: Any, new: Any) -> list[Array]:
        return standardised(self._difference(new, old), self._errors(old), self._errors(new))

    def _changes(self, old: Any, new: Any, shares: Array) -> list[Change]:
        return [Change(steps, shares[:, None]) for steps in self._distances(old, new)]

    def _extrapolated(self, params: Any, by: Any) -> Any:
        return describe(self._parameters, params).extrapolated(by)

    def _interior_start(self, params: Any, fixed: Fixed) -> Any:
        return self._floored(params, fixed, _CLEARANCE)

    @property
    def _as_gaussian(self) -> Gaussian:
        return Gaussian("diag")._replace(_columns=self._columns, _rounding=self._rounding)

    def _health(self, params: Any, rows: Array) -> Health:
        """That of Gaussians with the same moments, except that only equal parameters make a duplicate."""
        gaussian, (means, variances) = self._as_gaussian, self._cell_moments(params)
        variances = jnp.maximum(variances, jnp.finfo(means.dtype).tiny)

        def relate(hosts: Array) -> Relation:
            offsets = self._difference(params, take(params, hosts))[0]
            relation = Relation.between_diagonals(offsets, variances, variances[hosts])
            distances = jnp.hstack(self._distances(take(params, hosts), params))
            return relation._replace(divergence=(distances**2).sum(1))

        health = gaussian._health(gaussian._to_working(GaussianParams(means, variances)), rows)
        # The floor here can be above a Gaussian's.
        shares = jnp.where(
            health.constant[None], 0, jnp.minimum(self._numerical_floors(means) / variances, 1)
        )
        widths = health.widths._replace(ridge_shares=jnp.maximum(health.widths.ridge_shares, shares))
        return health._replace(
            relate=relate, widths=widths, ridge_shares=jnp.maximum(health.ridge_shares, shares)
        )

    def _sample(self, key: Array, params: Any, labels: Array, covariates: Array | None) -> Array:
        return self._draw(key, take(params, labels))

    def _fill(self, params: Any, block: Rows, resp: Array) -> Array:
        return einsum("kd,kn->dn", params[0], resp)

    def _condition(self, params: Any, row: Rows, kept: Array) -> tuple[Emission, Any]:
        return type(self)(), type(params)(*(leaf[:, kept] for leaf in params))

    def _moments(self, params: Any) -> tuple[Array, Array]:
        means, variances = self._cell_moments(params)
        return means, diagonal_matrices(variances)
