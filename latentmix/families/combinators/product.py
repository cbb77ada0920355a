"""Different families on different columns."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from latentmix.data.columns import Columns
from latentmix.data.frames.header import CellKind, Names, names_of
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows, take_columns
from latentmix.families.base import (
    Active,
    Change,
    Cost,
    Doubt,
    Emission,
    Evaluation,
    Fast,
    Kernel,
    Measure,
    Separation,
)
from latentmix.families.combinators.selections import Positions, checked_parts, parts_by_type, positions_of
from latentmix.families.health.degeneracy import Health, InnerFaults, Relation
from latentmix.families.profiles import Profile
from latentmix.numerics.coordinates import Steps
from latentmix.parameters.description import Given, on_columns
from latentmix.parameters.fixed import Fixed


class _Statistics(tuple[Any, ...]):
    @property
    def counts(self) -> Array:
        return self[0].counts


jax.tree_util.register_pytree_node(
    _Statistics, lambda parts: (tuple(parts), None), lambda _, parts: _Statistics(parts)
)


class Product(Emission):
    """Groups of columns that are independent within a component, each with a family of its own.

        p(x) = product over parts of p(the part's columns | the part's parameters)

    This is the model for mixed data of Hunt and Jorgensen (1999).

    Its parameters are a tuple with those of each part, so a path reads "components.0.means".

    Args:
        parts: pairs `(columns, family)`, where `columns` is a position, a list of them, a range or a
            slice; then every column of the data belongs to exactly one part. Or in every pair it is a
            name or a list of names: those columns of a data frame are taken, in that order, and no others.

    Example:
        >>> import latentmix as lm
        >>> lm.Product([([0, 1], lm.Gaussian()), (2, lm.Poisson())])
        Product([([0, 1], Gaussian(covariance='full')), ([2], Poisson())])
    """

    parts: Any

    def __post_init__(self) -> None:
        vars(self)["parts"] = checked_parts(self.parts)

    @classmethod
    def from_frame(cls, x: Any, covariance: Any = "full") -> "Product":
        """The family that a table's types call for, over all its columns.

        Text, categorical and boolean columns are `Categorical`, and so are numbers that are only 0 and 1, or
        only 1 and 2. All other columns are one `Gaussian`.

        Args:
            x: a data frame, a list of records or an array.
            covariance: that of the `Gaussian`.

        Example:
            >>> import latentmix as lm
            >>> lm.Product.from_frame([{"age": 31, "plan": "basic"}, {"age": 58, "plan": "plus"}])
            Product([(['age'], Gaussian(covariance='full')), (['plan'], Categorical())])
        """
        return cls(parts_by_type(x, covariance))

    def __repr__(self) -> str:
        return f"Product({list(self.parts)})"

    @property
    def _column_names(self) -> Names:
        return tuple(name for part in self.parts for name in part.names or ()) or None

    @property
    def _uses_covariates(self) -> bool:
        return any(part.family._uses_covariates for part in self.parts)

    @property
    def _has_update(self) -> bool:
        return all(part.family._has_update for part in self.parts)

    @property
    def _takes_newton_steps(self) -> bool:
        return any(part.family._takes_newton_steps for part in self.parts)

    @property
    def _is_rough(self) -> bool:
        return any(part.family._is_rough for part in self.parts)

    @property
    def _needs_seed(self) -> bool:
        return any(part.family._needs_seed for part in self.parts)

    def _for_components(self, k: int) -> Self:
        return self._of([part.family._for_components(k) for part in self.parts])

    def _kinds_of_components(self, k: int) -> np.ndarray:
        kinds = np.array([part.family._kinds_of_components(k) for part in self.parts])
        return np.unique(kinds, axis=1, return_inverse=True)[1].ravel()

    def _flat_components(self, k: int) -> np.ndarray:
        return np.logical_and.reduce([part.family._flat_components(k) for part in self.parts])

    def _covariate_width(self, params: Any) -> int | None:
        counts = {count for family, own in self._with(params) if (count := family._covariate_width(own))}
        if len(counts) > 1:
            raise ValueError(f"the parts' parameters are for {sorted(counts)} covariates; make them agree.")
        return max(counts, default=None)

    def _cost(self, k: int, n_columns: int) -> Cost:
        costs = [family._cost(k, len(at)) for family, at in self._placed(n_columns)]
        parameters, operations, update, passes, _ = zip(*costs, strict=True)
        return Cost(sum(parameters), sum(operations), sum(update), max(passes))

    def _n_outcomes(self, n_columns: int) -> float:
        return math.prod(family._n_outcomes(len(at)) for family, at in self._placed(n_columns))

    @property
    def _parameters(self) -> Any:
        return self._matched

    def _matched(self, given: Given) -> tuple[Any, ...]:
        if type(given.value) not in (tuple, list) or len(given.value) != len(self.parts):
            raise TypeError(
                f"{given.path} must be a tuple with the parameters of each of the {len(self.parts)} part(s)."
            )
        # Each part has columns of its own.
        parts = [given.under(*own)._replace(sizes=dict(given.sizes)) for own in enumerate(given.value)]
        entries = tuple(part.matched(family._parameters) for family, part in self._with(parts))
        widths = [part.sizes.get("columns", 0) for part in parts]
        if all(widths):
            given.sizes["columns"] = sum(widths)
            placed = zip(entries, self._placed(sum(widths)), strict=True)
            entries = tuple(on_columns(own, at) for own, (_, at) in placed)
            for part, width, (_, at) in zip(parts, widths, self._placed(sum(widths)), strict=True):
                if len(at) != width:
                    raise ValueError(f"{part.path} is for {width} column(s), but its part has {len(at)}.")
        return entries

    @property
    def _takes_categories(self) -> bool:
        return any(part.family._takes_categories for part in self.parts)

    def _takes(self, n_columns: int) -> list[CellKind]:
        kinds = [kind for family, at in self._placed(n_columns) for kind in family._takes(len(at))]
        return [kinds[at] for at in self._order(n_columns)]

    def _measures(self, n_columns: int) -> list[Measure]:
        kinds = [kind for family, at in self._placed(n_columns) for kind in family._measures(len(at))]
        return [kinds[at] for at in self._order(n_columns)]

    def _violations(self, x: Any) -> list[Violation]:
        return [
            found._replace(columns=at if found.columns is None else tuple(at[i] for i in found.columns))
            for family, at in self._placed(len(x))
            for found in family._violations(take_columns(x, at))
        ]

    def _inspect(self, data: Inspection, params: Any) -> Self:
        if self._column_names and not self.parts[0].is_placed:
            if names_of(data.given.header) != self._column_names:
                raise ValueError(
                    f"Product names the column {self._column_names[0]!r}, but x has no names; "
                    "pass a data frame, or give the columns by position."
                )
            placed = tuple(part._replace(is_placed=True) for part in self.parts)
            return self._replace(parts=placed)._inspect(data, params)
        pairs = zip(self._placed(len(data.columns)), params or [None] * len(self.parts), strict=True)
        return self._of([family._inspect(data.of_columns(at), own) for (family, at), own in pairs])

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        families = [
            family._resolve(Columns(*(take_columns(field, at) for field in columns)), rows.of_columns(at), k)
            for family, at in self._placed(len(columns.centre))
        ]
        return self._of(families)

    def _separations(self, published: Any, statistics: Any) -> list[Separation]:
        parts = zip(self._with(published), statistics, strict=True)
        return [found for (family, own), sums in parts for found in family._separations(own, sums)]

    def _to_working(self, params: Any) -> tuple[Any, ...]:
        return tuple(family._to_working(own) for family, own in self._with(params))

    def _publish(self, params: Any) -> tuple[Any, ...]:
        return tuple(family._publish(own) for family, own in self._with(params))

    def _width(self, params: Any) -> int:
        return sum(family._width(own) for family, own in self._with(params))

    @property
    def _is_exchangeable(self) -> bool:
        return all(part.family._is_exchangeable for part in self.parts)

    @property
    def _has_prior_locations(self) -> bool:
        return any(part.family._has_prior_locations for part in self.parts)

    def _of_components(self, index: Any) -> Self:
        return self._of([part.family._of_components(index) for part in self.parts])

    def _neutral_params(self, k: int) -> tuple[Any, ...]:
        return tuple(part.family._neutral_params(k) for part in self.parts)

    def _start_coordinates(self, rows: Rows) -> Array:
        """Each part's own, scaled to a variance of one for each of its columns."""
        scaled = []
        for family, at in self._placed(len(rows.x)):
            own = Rows(family._start_coordinates(rows.of_columns(at)), rows.weights, gaps=1)
            centred = own._replace(x=own.x - own.means()[:, None])
            variance = centred._replace(x=centred.x**2).means().sum() / len(at)
            scaled.append(centred.x / jnp.sqrt(jnp.where(variance > 0, variance, 1)))
        return jnp.concatenate(scaled)

    def _seed(self, key: Array, params: Any, rows: Rows, resp: Array, fixed: Fixed) -> tuple[Any, ...]:
        parts = enumerate(self._with(params, self._split(rows), self._held(fixed)))
        return tuple(
            family._seed(jax.random.fold_in(key, i), own, own_rows, resp, held)
            for i, (family, own, own_rows, held) in parts
        )

    def _start(self, params: Any, statistics: Any, fixed: Fixed, active: Active) -> tuple[Any, ...]:
        parts = self._with(params, statistics, self._held(fixed))
        return tuple(family._start(own, sums, held, active) for family, own, sums, held in parts)

    def _kernel(self, params: Any, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        return self._combined(params, gaps, lambda family, own, gaps: family._kernel(own, fast, gaps))

    def _combined(
        self, params: Any, gaps: int, kernel_of: Callable[[Any, Any, int], Kernel[Evaluation]]
    ) -> Kernel[Evaluation]:
        positions = positions_of(self.parts, self._width(params))
        kernels = [
            kernel_of(family, own, min(gaps, len(at))) for family, own, at in self._with(params, positions)
        ]

        def evaluate(block: Rows) -> Evaluation:
            found = [
                kernel.evaluate(block.of_columns(at)) for kernel, at in zip(kernels, positions, strict=True)
            ]
            log_prob = jnp.stack([part.log_prob for part in found]).sum(0)
            return Evaluation(log_prob, lambda resp: [part.sums(resp) for part in found])

        def statistics(totals: list[Any]) -> _Statistics:
            return _Statistics(kernel.statistics(sums) for kernel, sums in zip(kernels, totals, strict=True))

        return Kernel(evaluate, sum(k.per_lane for k in kernels), sum(k.shared for k in kernels), statistics)

    def _fast_error(self, params: Any) -> Array:
        return reduce(jnp.add, [family._fast_error(own) for family, own in self._with(params)])

    def _tensor_core_terms(self, params: Any) -> int:
        return max(family._tensor_core_terms(own) for family, own in self._with(params))

    def _fast_omitted(self, block: Rows) -> Array:
        return reduce(jnp.add, [family._fast_omitted(own) for family, own in self._with(self._split(block))])

    def _doubts(self, published: Any, counts: np.ndarray, fixed: Fixed, n_columns: int) -> list[Doubt]:
        parts = self._with(published, self._held(fixed), positions_of(self.parts, n_columns))
        return [
            doubt._replace(columns=np.isin(range(n_columns), np.array(at)[doubt.columns]))
            for family, own, held, at in parts
            for doubt in family._doubts(own, counts, held, len(at))
        ]

    def _update(self, params: Any, statistics: Any, fixed: Fixed, active: Active) -> tuple[Any, ...]:
        parts = self._with(params, statistics, self._held(fixed))
        return tuple(family._update(own, sums, held, active) for family, own, sums, held in parts)

    def _recentred(self, statistics: Any, old: Any, new: Any) -> _Statistics:
        return _Statistics(family._recentred(*own) for family, *own in self._with(statistics, old, new))

    def _log_prior(self, params: Any, active: Active) -> Array | float:
        return sum(family._log_prior(own, active) for family, own in self._with(params))

    def _unranked(self, params: Any, active: Active) -> Array | float:
        return sum(family._unranked(own, active) for family, own in self._with(params))

    def _changes(self, old: Any, new: Any, shares: Array) -> list[Change]:
        return [change for family, a, b in self._with(old, new) for change in family._changes(a, b, shares)]

    def _apply_step(self, params: Any, steps: Steps, fixed: Fixed) -> tuple[Any, ...]:
        parts = self._with(params, self._held(fixed))
        return tuple(family._apply_step(own, steps, held) for family, own, held in parts)

    def _extrapolated(self, params: Any, by: Any) -> tuple[Any, ...]:
        return tuple(family._extrapolated(own, change) for family, own, change in self._with(params, by))

    def _interior_start(self, params: Any, fixed: Fixed) -> tuple[Any, ...]:
        return tuple(
            family._interior_start(own, held) for family, own, held in self._with(params, self._held(fixed))
        )

    def _calibrated(self, params: Any, rows: Rows, resp: Array) -> tuple[Any, ...]:
        parts = self._with(params, self._split(rows))
        return tuple(family._calibrated(own, own_rows, resp) for family, own, own_rows in parts)

    def _health(self, params: Any, rows: Array) -> Health:
        parts = [family._health(own, rows) for family, own in self._with(params)]

        def relate(hosts: Array) -> Relation:
            return jax.tree.map(lambda *terms: sum(terms), *(part.relate(hosts) for part in parts))

        return Health(
            relate=relate,
            dimensions=sum(part.dimensions for part in parts),
            rows_needed=reduce(jnp.maximum, [part.rows_needed for part in parts]),
            widths=jax.tree.map(lambda *own: self._joined(list(own), 1), *(part.widths for part in parts)),
            ridge_shares=self._joined([part.ridge_shares for part in parts], 1),
            constant=self._joined([part.constant for part in parts], 0),
            imprecise=self._joined([part.imprecise for part in parts], 1),
            is_optional=reduce(jnp.logical_and, [part.is_optional for part in parts]),
            within=InnerFaults.of_columns([part.faults_within() for part in parts], self._joined),
        )

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        return [
            profile._replace(at=tuple(at[i] for i in profile.at) or at)
            for family, own, at in self._with(published, positions_of(self.parts, n_columns))
            for profile in family._profiles(own, k, len(at))
        ]

    def _sample(self, key: Array, params: Any, labels: Array, covariates: Array | None) -> Array:
        parts = self._with(params, jax.random.split(key, len(self.parts)))
        drawn = [family._sample(own_key, own, labels, covariates) for family, own, own_key in parts]
        return self._joined(drawn, 1)

    def _fill(self, params: Any, block: Rows, resp: Array) -> Array:
        parts = self._with(params, self._split(block))
        return self._joined([family._fill(own, own_rows, resp) for family, own, own_rows in parts], 0)

    def _draw_missing(self, key: Array, params: Any, block: Rows, labels: Array) -> Array:
        parts = self._with(jax.random.split(key, len(self.parts)), params, self._split(block))
        return self._joined([family._draw_missing(*own, labels) for family, *own in parts], 0)

    def _given(self, published: Any, row: Rows, kept: tuple[int, ...]) -> tuple["Product", tuple[Any, ...]]:
        parts, params = [], []
        for family, own, at in self._with(published, positions_of(self.parts, len(row.x))):
            if local := tuple(i for i, position in enumerate(at) if position in kept):
                if len(local) < len(at):
                    family, own = family._given(own, row.of_columns(at), local)
                parts.append(([kept.index(at[i]) for i in local], family))
                params.append(own)
        return Product(parts), tuple(params)

    def _moments(self, params: Any) -> tuple[Array, Array]:
        means, covariances = zip(*(family._moments(own) for family, own in self._with(params)), strict=True)
        blocks = jax.vmap(jax.scipy.linalg.block_diag)(*covariances)
        order = self._order(blocks.shape[1])
        return self._joined(means, 1), blocks[:, order][:, :, order]

    def _with(self, *per_part: Any) -> Iterator[tuple[Any, ...]]:
        """Each part's family, followed by its entry in each argument."""
        return zip((part.family for part in self.parts), *per_part, strict=True)

    def _placed(self, n_columns: int) -> list[tuple[Emission, Positions]]:
        return list(self._with(positions_of(self.parts, n_columns)))

    def _split(self, rows: Rows) -> list[Rows]:
        return [rows.of_columns(at) for at in positions_of(self.parts, len(rows.x))]

    def _held(self, fixed: Fixed) -> list[Fixed]:
        return [fixed.under(str(index)) for index in range(len(self.parts))]

    def _of(self, families: list[Emission]) -> Self:
        """With other families on the same columns."""
        return self._replace(
            parts=tuple(part._replace(family=new) for part, new in zip(self.parts, families, strict=True))
        )

    def _order(self, n_columns: int) -> np.ndarray:
        """Where each column of the data lies once the parts are put end to end."""
        return np.argsort(np.concatenate(positions_of(self.parts, n_columns)))

    def _joined(self, arrays: Any, axis: int) -> Array:
        """The parts' results, in the order of the data's columns."""
        joined = jnp.concatenate(arrays, axis)
        return jnp.take(joined, self._order(joined.shape[axis]), axis)
