"""Different families on different columns."""

import math
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from latentmix.data.arrays import is_integer
from latentmix.data.columns import Columns
from latentmix.data.findings import Inspection
from latentmix.data.fixed import Fixed
from latentmix.data.frames import check_unique
from latentmix.data.header import Names, Takes, names_of
from latentmix.data.rows import Data, Rows, take_columns
from latentmix.data.survey import Violation
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Kernel
from latentmix.families.custom.adapter import Custom, adapted
from latentmix.families.custom.family import Family
from latentmix.families.degeneracy import Portrait
from latentmix.numerics.coordinates import Steps
from latentmix.numerics.pytree import Record, resolved, static

Positions = tuple[int, ...]

_ABRIDGED = reprlib.Repr()
_ABRIDGED.maxlist, _ABRIDGED.maxstring = 8, 40


class _Part(Record):
    selection: Any = static()
    """Positions, or a slice's start, stop and step: a slice itself cannot be hashed."""
    is_slice: bool = static()
    family: Emission
    names: Names = static(default=None)
    """If the columns were given by name, these lie at `selection`."""
    is_placed: bool = resolved(is_static=True)
    """Whether a fit has found them. An array may then stand for the frame."""

    def positions(self, n_columns: int) -> Positions:
        if self.is_slice:
            return tuple(range(n_columns)[slice(*self.selection)])
        for position in self.selection:
            if not -n_columns <= position < n_columns:
                raise ValueError(
                    f"Product names column {position}, but there are only {n_columns}, counted from 0."
                )
        return tuple(position % n_columns for position in self.selection)

    def __repr__(self) -> str:
        columns = slice(*self.selection) if self.is_slice else list(self.names or self.selection)
        return f"({_ABRIDGED.repr(columns)}, {self.family})"


class _Statistics(tuple[Any, ...]):
    @property
    def counts(self) -> Array:
        return self[0].counts


jax.tree_util.register_pytree_node(
    _Statistics, lambda parts: (tuple(parts), None), lambda _, parts: _Statistics(parts)
)


class Product(Emission):
    """Groups of columns that are independent within a component, each with a family of its own.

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
        is_pairs = isinstance(self.parts, list | tuple) and all(map(_is_pair, self.parts))
        if not is_pairs or not self.parts:
            raise TypeError(
                f"parts must be pairs such as [([0, 1], lm.Gaussian()), ...], not {self.parts!r:.60}."
            )
        parts: list[_Part] = []
        n_named = 0
        for part in self.parts:
            parts.append(part if isinstance(part, _Part) else _part(part[0], part[1], n_named))
            n_named += len(parts[-1].names or ())
        if len({part.names is None for part in parts}) > 1:
            raise TypeError("Product has columns both by name and by position; give all of them one way.")
        vars(self)["parts"] = tuple(parts)
        check_unique(self.column_names or (), "Product")

    def __repr__(self) -> str:
        return f"Product({list(self.parts)})"

    @property
    def column_names(self) -> Names:
        return tuple(name for part in self.parts for name in part.names or ()) or None

    @property
    def uses_covariates(self) -> bool:
        return any(part.family.uses_covariates for part in self.parts)

    @property
    def has_update(self) -> bool:
        return all(part.family.has_update for part in self.parts)

    @property
    def is_rough(self) -> bool:
        return any(part.family.is_rough for part in self.parts)

    def n_covariates(self, params: Any) -> int | None:
        counts = {count for family, own in self._with(params) if (count := family.n_covariates(own))}
        if len(counts) > 1:
            raise ValueError(f"the parts' parameters are for {sorted(counts)} covariates; make them agree.")
        return max(counts, default=None)

    def parameter_counts(self, k: Any, n_columns: int) -> dict[str, Any]:
        return {
            f"{index}.{path}": count
            for index, (family, at) in enumerate(self._placed(n_columns))
            for path, count in family.parameter_counts(k, len(at)).items()
        }

    def cost(self, k: int, n_columns: int) -> Cost:
        costs = [family.cost(k, len(at)) for family, at in self._placed(n_columns)]
        parameters, operations, update, passes, _ = zip(*costs, strict=True)
        return Cost(sum(parameters), sum(operations), sum(update), max(passes))

    def n_outcomes(self, n_columns: int) -> float:
        return math.prod(family.n_outcomes(len(at)) for family, at in self._placed(n_columns))

    def as_params(self, params: Any, k: int, path: str) -> tuple[tuple[Any, ...], int]:
        if type(params) not in (tuple, list) or len(params) != len(self.parts):
            raise TypeError(
                f"{path} must be a tuple with the parameters of each of the {len(self.parts)} part(s)."
            )
        checked = [
            family.as_params(own, k, f"{path}.{i}") for i, (family, own) in enumerate(self._with(params))
        ]
        arrays, widths = zip(*checked, strict=True)
        for index, (_, at) in enumerate(self._placed(sum(widths))):
            if len(at) != widths[index]:
                raise ValueError(
                    f"{path}.{index} is for {widths[index]} column(s), but its part has {len(at)}."
                )
        return arrays, sum(widths)

    def check_values(self, params: Any, path: str) -> None:
        for index, (family, own) in enumerate(self._with(params)):
            family.check_values(own, f"{path}.{index}")

    @property
    def takes_categories(self) -> bool:
        return any(part.family.takes_categories for part in self.parts)

    def takes(self, n_columns: int) -> list[Takes]:
        kinds = [kind for family, at in self._placed(n_columns) for kind in family.takes(len(at))]
        return [kinds[at] for at in self._order(n_columns)]

    def violations(self, x: Any) -> list[Violation]:
        return [
            found._replace(columns=at if found.columns is None else tuple(at[i] for i in found.columns))
            for family, at in self._placed(len(x))
            for found in family.violations(take_columns(x, at))
        ]

    def inspect(self, data: Inspection, params: Any) -> Self:
        if self.column_names and not self.parts[0].is_placed:
            if names_of(data.given.header) != self.column_names:
                raise ValueError(
                    f"Product names the column {self.column_names[0]!r}, but x has no names; "
                    "pass a data frame, or give the columns by position."
                )
            placed = tuple(part._replace(is_placed=True) for part in self.parts)
            return self._replace(parts=placed).inspect(data, params)
        pairs = zip(self._placed(len(data.columns)), params or [None] * len(self.parts), strict=True)
        return self._of([family.inspect(data.of_columns(at), own) for (family, at), own in pairs])

    def resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        families = [
            family.resolve(Columns(*(take_columns(field, at) for field in columns)), rows.of_columns(at), k)
            for family, at in self._placed(len(columns.centre))
        ]
        return self._of(families)

    def to_working(self, params: Any) -> tuple[Any, ...]:
        return tuple(family.to_working(own) for family, own in self._with(params))

    def publish(self, params: Any) -> tuple[Any, ...]:
        return tuple(family.publish(own) for family, own in self._with(params))

    def n_columns(self, params: Any) -> int:
        return sum(family.n_columns(own) for family, own in self._with(params))

    @property
    def is_exchangeable(self) -> bool:
        return all(part.family.is_exchangeable for part in self.parts)

    def of_components(self, index: Any) -> Self:
        return self._of([part.family.of_components(index) for part in self.parts])

    def kept(self, published: Any, index: Any, k: int) -> tuple[Any, ...]:
        return tuple(family.kept(own, index, k) for family, own in self._with(published))

    def neutral(self, k: int) -> tuple[Any, ...]:
        return tuple(part.family.neutral(k) for part in self.parts)

    def start_coordinates(self, rows: Rows) -> Array:
        """Each part's own, scaled to a variance of one for each of its columns."""
        scaled = []
        for family, at in self._placed(len(rows.x)):
            own = Rows(family.start_coordinates(rows.of_columns(at)), rows.weights, gaps=1)
            centred = own._replace(x=own.x - own.means()[:, None])
            variance = centred._replace(x=centred.x**2).means().sum() / len(at)
            scaled.append(centred.x / jnp.sqrt(jnp.where(variance > 0, variance, 1)))
        return jnp.concatenate(scaled)

    def seed(self, key: Array, params: Any, rows: Rows, resp: Array, fixed: Fixed) -> tuple[Any, ...]:
        return tuple(
            family.seed(jax.random.fold_in(key, i), own, rows.of_columns(at), resp, fixed.under(str(i)))
            for i, ((family, at), own) in enumerate(zip(self._placed(len(rows.x)), params, strict=True))
        )

    def start(self, params: Any, statistics: Any, fixed: Fixed, active: Active) -> tuple[Any, ...]:
        parts = enumerate(self._with(params, statistics))
        return tuple(family.start(own, sums, fixed.under(str(i)), active) for i, (family, own, sums) in parts)

    def kernel(self, params: Any, fast: bool, gaps: int) -> Kernel[Evaluation]:
        return self._combined(params, gaps, lambda family, own, gaps: family.kernel(own, fast, gaps))

    def _combined(
        self, params: Any, gaps: int, kernel_of: Callable[[Any, Any, int], Kernel[Evaluation]]
    ) -> Kernel[Evaluation]:
        placed = self._placed(self.n_columns(params))
        kernels = [
            kernel_of(family, own, min(gaps, len(at)))
            for (family, at), own in zip(placed, params, strict=True)
        ]

        def evaluate(block: Rows) -> Evaluation:
            found = [
                kernel.evaluate(block.of_columns(at)) for kernel, (_, at) in zip(kernels, placed, strict=True)
            ]
            log_prob = jnp.stack([part.log_prob for part in found]).sum(0)
            return Evaluation(log_prob, lambda resp: [part.sums(resp) for part in found])

        def statistics(totals: list[Any]) -> _Statistics:
            return _Statistics(kernel.statistics(sums) for kernel, sums in zip(kernels, totals, strict=True))

        return Kernel(evaluate, sum(k.per_lane for k in kernels), sum(k.shared for k in kernels), statistics)

    def fast_error(self, params: Any) -> Array:
        return jnp.stack([family.fast_error(own) for family, own in self._with(params)]).sum()

    def fast_constant(self, rows: Rows) -> Array:
        return jnp.stack(
            [family.fast_constant(rows.of_columns(at)) for family, at in self._placed(len(rows.x))]
        ).sum()

    def update(self, params: Any, statistics: Any, fixed: Fixed, active: Active) -> tuple[Any, ...]:
        parts = enumerate(self._with(params, statistics))
        return tuple(
            family.update(own, sums, fixed.under(str(i)), active) for i, (family, own, sums) in parts
        )

    def recentred(self, statistics: Any, old: Any, new: Any) -> _Statistics:
        return _Statistics(family.recentred(*own) for family, *own in self._with(statistics, old, new))

    def log_prior(self, params: Any, active: Active) -> Array | float:
        return sum(family.log_prior(own, active) for family, own in self._with(params))

    def unranked(self, params: Any, active: Active) -> Array | float:
        return sum(family.unranked(own, active) for family, own in self._with(params))

    def changes(self, old: Any, new: Any, shares: Array) -> list[Change]:
        return [change for family, a, b in self._with(old, new) for change in family.changes(a, b, shares)]

    def moved(self, params: Any, steps: Steps, fixed: Fixed) -> tuple[Any, ...]:
        parts = enumerate(self._with(params))
        return tuple(family.moved(own, steps, fixed.under(str(i))) for i, (family, own) in parts)

    def extrapolated(self, params: Any, by: Any) -> tuple[Any, ...]:
        return tuple(family.extrapolated(own, change) for family, own, change in self._with(params, by))

    def entered(self, params: Any, fixed: Fixed) -> tuple[Any, ...]:
        return tuple(
            family.entered(own, fixed.under(str(i))) for i, (family, own) in enumerate(self._with(params))
        )

    def calibrated(self, params: Any, rows: Rows, resp: Array) -> tuple[Any, ...]:
        pairs = zip(self._placed(len(rows.x)), params, strict=True)
        return tuple(family.calibrated(own, rows.of_columns(at), resp) for (family, at), own in pairs)

    def portrait(self, params: Any, rows: Array) -> Portrait:
        parts = [family.portrait(own, rows) for family, own in self._with(params)]
        return Portrait(
            relate=lambda hosts: jax.tree.map(
                lambda *terms: sum(terms), *(part.relate(hosts) for part in parts)
            ),
            dimensions=sum(part.dimensions for part in parts),
            rows_needed=max(part.rows_needed for part in parts),
            ridge_shares=self._joined([part.ridge_shares for part in parts], 1),
            constant=self._joined([part.constant for part in parts], 0),
            imprecise=self._joined([part.imprecise for part in parts], 1),
        )

    def sample(self, key: Array, params: Any, labels: Array, covariates: Array | None) -> Array:
        parts = self._with(params, jax.random.split(key, len(self.parts)))
        return self._joined(
            [family.sample(own_key, own, labels, covariates) for family, own, own_key in parts], 1
        )

    def fill(self, params: Any, block: Rows, resp: Array) -> Array:
        pairs = zip(self._placed(len(block.x)), params, strict=True)
        return self._joined([family.fill(own, block.of_columns(at), resp) for (family, at), own in pairs], 0)

    def condition(self, params: Any, row: Rows, kept: tuple[int, ...]) -> tuple["Product", tuple[Any, ...]]:
        parts, published = [], []
        for (family, at), own in zip(self._placed(len(row.x)), params, strict=True):
            if local := tuple(i for i, position in enumerate(at) if position in kept):
                whole = len(local) == len(at)
                family, own = (
                    (family, family.publish(own))
                    if whole
                    else family.condition(own, row.of_columns(at), local)
                )
                parts.append(([kept.index(at[i]) for i in local], family))
                published.append(own)
        return Product(parts), tuple(published)

    def moments(self, params: Any) -> tuple[Array, Array]:
        means, covariances = zip(*(family.moments(own) for family, own in self._with(params)), strict=True)
        order = self._order(sum(part.shape[1] for part in means))
        return self._joined(means, 1), jax.vmap(jax.scipy.linalg.block_diag)(*covariances)[:, order][
            :, :, order
        ]

    def _placed(self, n_columns: int) -> list[tuple[Emission, Positions]]:
        placed = [(part.family, part.positions(n_columns)) for part in self.parts]
        uses = Counter(position for _, at in placed for position in at)
        for column in range(n_columns):
            if uses[column] != 1:
                raise ValueError(
                    f"Product gives column {column} {uses[column]} families; give it exactly one, or drop it."
                )
        if not all(at for _, at in placed):
            raise ValueError(f"a part of Product has none of the {n_columns} column(s); remove it.")
        return placed

    def _with(self, *per_part: Any) -> Iterator[tuple[Any, ...]]:
        return zip((part.family for part in self.parts), *per_part, strict=True)

    def _of(self, families: list[Emission]) -> Self:
        return self._replace(
            parts=tuple(part._replace(family=new) for part, new in zip(self.parts, families, strict=True))
        )

    def _order(self, n_columns: int) -> np.ndarray:
        return np.argsort(np.concatenate([at for _, at in self._placed(n_columns)]))

    def _joined(self, arrays: Any, axis: int) -> Array:
        """The parts' results, in the order of the data's columns."""
        joined = jnp.concatenate(arrays, axis)
        return jnp.take(joined, self._order(joined.shape[axis]), axis)


def _is_pair(part: Any) -> bool:
    return isinstance(part, _Part) or (
        isinstance(part, list | tuple) and len(part) == 2 and isinstance(part[1], Family)
    )


def _part(columns: Any, family: Any, n_named: int) -> _Part:
    names: Names = None
    selection: tuple[Any, ...]
    if isinstance(columns, slice):
        selection = columns.start, columns.stop, columns.step
        is_valid = all(bound is None or is_integer(bound) for bound in selection) and columns.step != 0
    else:
        selection = (
            (columns,)
            if isinstance(columns, str) or not np.iterable(columns)
            else tuple(columns.tolist() if hasattr(columns, "tolist") else columns)
        )
        if any(isinstance(column, str | tuple) for column in selection):
            names = tuple(str(name) if isinstance(name, str) else name for name in selection)
            selection = tuple(range(n_named, n_named + len(names)))
        is_valid = bool(selection) and all(map(is_integer, selection))
    if not is_valid:
        raise TypeError(
            f"a part's columns must be names, or positions like [0, 1] or slice(2, 5), not {columns!r:.60}."
        )
    family = adapted(family)
    if family.column_names:
        raise TypeError("a Product inside another cannot name columns; move its parts to the outer one.")
    if isinstance(family, Custom):
        # Its parameters need not show how many columns they are for.
        if isinstance(columns, slice):
            raise TypeError(f"the columns of {family} must be a list or a range, not a slice.")
        family = family._replace(_n_columns=len(selection))
    return _Part(selection, isinstance(columns, slice), family, names)
