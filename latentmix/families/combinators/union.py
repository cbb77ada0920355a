"""Different families for different components."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.frames.header import CellKind, Names
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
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
    mixed_guesses,
)
from latentmix.families.custom.adapter import checked_family
from latentmix.families.health.degeneracy import Health, Relation
from latentmix.families.profiles import Profile, stacked
from latentmix.numerics.coordinates import Steps
from latentmix.numerics.pytree import Record, resolved, static
from latentmix.parameters.description import Given
from latentmix.parameters.fixed import Fixed


class Member(Record):
    count: int | None = static()
    family: Emission

    def __iter__(self) -> Iterator[Any]:
        """It unpacks as the pair that it was given as."""
        return iter((self.count, self.family))

    def __repr__(self) -> str:
        return f"({self.count}, {self.family})"


class _Sums(NamedTuple):
    counts: Float[Array, "k"]
    parts: tuple[Any, ...]
    """Each part's statistics, with zeros for the other components, so that all have one first axis."""


@final
class Union(Emission):
    """Components of unlike families, such as clusters beside noise (Banfield and Raftery, 1993).

    Its parameters are a tuple with those of each part, so a path reads "components.0.means".

    Args:
        parts: pairs `(how many, family)`, in the order of the components. One count may be None, which takes
            the rest of k. All the families must give a density, or all a probability.

    Example:
        >>> import latentmix as lm
        >>> lm.Mixture(lm.Union([(None, lm.Gaussian("EEE")), (1, lm.Uniform())]), k=3).family
        Union([(None, Gaussian(covariance='EEE')), (1, Uniform())])
    """

    parts: Any
    _sizes: tuple[int, ...] = resolved(is_static=True)
    """Each part's number of components, once a model has given k."""

    def __post_init__(self) -> None:
        pairs = self.parts if isinstance(self.parts, list | tuple) else ()
        if not pairs or not all(
            isinstance(pair, Member) or (isinstance(pair, list | tuple) and len(pair) == 2) for pair in pairs
        ):
            raise TypeError(
                f"parts must be pairs such as [(None, lm.Gaussian()), (1, lm.Uniform())], "
                f"not {self.parts!r:.60}."
            )
        vars(self)["parts"] = tuple(
            Member(
                None if count is None else checked_count(count, "a part's count", 1, 2**31 - 1),
                checked_family(family),
            )
            for count, family in pairs
        )
        if [part.count for part in self.parts].count(None) > 1:
            raise ValueError("only one part of a Union can take the rest of k; give the others a count.")
        if len({part.family._column_names for part in self.parts} - {None}) > 1:
            raise ValueError("the parts of a Union name different columns; name the same, in the same order.")

    def __repr__(self) -> str:
        return f"Union({list(self.parts)})"

    def _for_components(self, k: int) -> Self:
        counts = [part.count for part in self.parts]
        rest = k - sum(count or 0 for count in counts)
        if rest < 1 if None in counts else rest != 0:
            least = f"{'at least ' * (None in counts)}{k - rest + (None in counts)}"
            raise ValueError(f"{self} has {least} components, but k is {k}; make them agree.")
        sizes = tuple(count or rest for count in counts)
        return self._replace(_sizes=sizes)._of(lambda family, size: family._for_components(size), sizes)

    def _of(self, function: Callable[..., Emission], *per_part: Any) -> Self:
        families = self._each(function, *per_part)
        return self._replace(
            parts=tuple(part._replace(family=own) for part, own in zip(self.parts, families, strict=True))
        )

    def _each(self, function: Callable[..., Any], *per_part: Any) -> tuple[Any, ...]:
        """A function of each part's family, and of its entry in each argument."""
        return tuple(function(part.family, *own) for part, *own in zip(self.parts, *per_part, strict=True))

    @property
    def _ranges(self) -> list[slice]:
        ends = np.cumsum(self._sizes).tolist()
        return [slice(end - size, end) for end, size in zip(ends, self._sizes, strict=True)]

    def _split(self, by_component: Any) -> list[Any]:
        return [by_component[own] for own in self._ranges]

    def _held(self, fixed: Fixed) -> list[Fixed]:
        return [fixed.under(str(number)) for number in range(len(self.parts))]

    def _padded(self, parts: Any) -> _Sums:
        def padded(leaf: Array, own: slice) -> Array:
            widths = [(own.start, sum(self._sizes) - own.stop), *[(0, 0)] * (leaf.ndim - 1)]
            return jnp.pad(leaf, widths) if leaf.shape[:1] == (own.stop - own.start,) else leaf

        each = (
            jax.tree.map(lambda leaf, own=own: padded(leaf, own), sums)
            for sums, own in zip(parts, self._ranges, strict=True)
        )
        return _Sums(jnp.concatenate([sums.counts for sums in parts]), tuple(each))

    def _unpadded(self, statistics: _Sums) -> list[Any]:
        k = len(statistics.counts)
        return [
            jax.tree.map(lambda leaf, own=own: leaf[own] if leaf.shape[:1] == (k,) else leaf, sums)
            for sums, own in zip(statistics.parts, self._ranges, strict=True)
        ]

    # Description and input

    @property
    def _parameters(self) -> Any:
        return self._matched

    def _matched(self, given: Given) -> tuple[Any, ...]:
        if type(given.value) not in (tuple, list) or len(given.value) != len(self.parts):
            raise TypeError(
                f"{given.path} must be a tuple with the parameters of each of the {len(self.parts)} part(s)."
            )
        entries = []
        for number, (part, own) in enumerate(zip(self.parts, self._ranges, strict=True)):
            inside = given.under(number, given.value[number]).for_components(own)
            entries.append(inside.matched(part.family._parameters))
            given.sizes.update({"columns": inside.sizes["columns"]} if "columns" in inside.sizes else {})
        return tuple(entries)

    def _cost(self, k: int, n_columns: int) -> Cost:
        parameters, operations, update, passes, _ = zip(
            *self._each(lambda own, size: own._cost(size, n_columns), self._sizes), strict=True
        )
        return Cost(sum(parameters), sum(operations), sum(update), max(passes))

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

    @property
    def _uses_covariates(self) -> bool:
        return any(part.family._uses_covariates for part in self.parts)

    def _covariate_width(self, params: Any) -> int | None:
        return max(
            filter(None, self._each(lambda family, own: family._covariate_width(own), params)), default=None
        )

    @property
    def _column_names(self) -> Names:
        return next(filter(None, (part.family._column_names for part in self.parts)), None)

    def _measures(self, n_columns: int) -> list[Measure]:
        return self.parts[0].family._measures(n_columns)

    def _n_outcomes(self, n_columns: int) -> float:
        return max(part.family._n_outcomes(n_columns) for part in self.parts)

    @property
    def _takes_categories(self) -> bool:
        return all(part.family._takes_categories for part in self.parts)

    def _takes(self, n_columns: int) -> list[CellKind]:
        by_column = zip(*self._each(lambda family: family._takes(n_columns)), strict=True)
        return [min(kinds, key=list(CellKind).index) for kinds in by_column]

    def _violations(self, x: Any) -> list[Violation]:
        return [found for part in self.parts for found in part.family._violations(x)]

    def _inspect(self, data: Inspection, params: Any) -> Self:
        first, *others = (part.family for part in self.parts)
        for other in others:
            for one, two in zip(
                first._measures(len(data.columns)), other._measures(len(data.columns)), strict=True
            ):
                if one is not two and Measure.UNKNOWN not in (one, two):
                    raise ValueError(
                        f"in the Union, {first} gives {one.value} and {other} gives {two.value}, "
                        "which cannot be weighed against each other; use families of one kind."
                    )
        return self._of(lambda family, own: family._inspect(data, own), params or [None] * len(self.parts))

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        # A part of one component needs the floors of a mixture, as it too can shrink onto a few rows.
        # A family with a setting for each component must be told their true number.
        return self._of(
            lambda family, size: family._resolve(
                columns, rows, max(size, 2) if family._is_exchangeable else size
            ),
            self._sizes,
        )

    def _to_working(self, params: Any) -> tuple[Any, ...]:
        return self._each(lambda family, own: family._to_working(own), params)

    def _publish(self, params: Any) -> tuple[Any, ...]:
        return self._each(lambda family, own: family._publish(own), params)

    def _width(self, params: Any) -> int:
        return self.parts[0].family._width(params[0])

    @property
    def _is_exchangeable(self) -> bool:
        return False

    def _kinds_of_components(self, k: int) -> np.ndarray:
        each = self._each(lambda family, size: family._kinds_of_components(size), self._sizes)
        return np.concatenate([own.start + kinds for own, kinds in zip(self._ranges, each, strict=True)])

    def _flat_components(self, k: int) -> np.ndarray:
        return np.concatenate(self._each(lambda family, size: family._flat_components(size), self._sizes))

    def _of_components(self, index: Any) -> Self:
        """Each component must stay in its own part."""
        index = np.asarray(index)
        return self._of(lambda family, own: family._of_components(index[own] - own.start), self._ranges)

    # Fitting

    def _neutral_params(self, k: int) -> tuple[Any, ...]:
        return self._each(lambda family, size: family._neutral_params(size), self._sizes)

    def _start_coordinates(self, rows: Rows) -> Array:
        """Those of the part with the most components that have a location."""
        located = self._each(lambda family, size: (~family._flat_components(size)).sum(), self._sizes)
        return self.parts[int(np.argmax(located))].family._start_coordinates(rows)

    def _seed(self, key: Array, params: Any, rows: Rows, resp: Array, fixed: Fixed) -> tuple[Any, ...]:
        per_part = jax.random.split(key, len(self.parts)), params, self._split(resp), self._held(fixed)
        return self._each(
            lambda family, key, own, resp, held: family._seed(key, own, rows, resp, held), *per_part
        )

    def _start(self, params: Any, statistics: _Sums, fixed: Fixed, active: Active) -> tuple[Any, ...]:
        per_part = params, self._unpadded(statistics), self._held(fixed), self._split(active)
        return self._each(lambda family, *own: family._start(*own), *per_part)

    def _kernel(self, params: Any, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        kernels = self._each(lambda family, own: family._kernel(own, bool(fast), gaps), params)

        def evaluate(block: Rows) -> Evaluation:
            found = [kernel.evaluate(block) for kernel in kernels]
            log_probs: Any = [own.log_prob for own in found]
            if fast:
                # What a fast kernel leaves out differs between the parts, so it counts.
                log_probs = self._each(lambda family, own: own + family._fast_omitted(block)[None], log_probs)

            def sums(resp: Array) -> list[Any]:
                return [own.sums(shares) for own, shares in zip(found, self._split(resp), strict=True)]

            return Evaluation(jnp.concatenate(log_probs), sums)

        def statistics(totals: list[Any]) -> _Sums:
            return self._padded(
                [kernel.statistics(sums) for kernel, sums in zip(kernels, totals, strict=True)]
            )

        return Kernel(evaluate, sum(k.per_lane for k in kernels), sum(k.shared for k in kernels), statistics)

    def _fast_error(self, params: Any) -> Array:
        return jnp.stack(self._each(lambda family, own: family._fast_error(own).max(), params)).max()

    def _update(self, params: Any, statistics: _Sums, fixed: Fixed, active: Active) -> tuple[Any, ...]:
        per_part = params, self._unpadded(statistics), self._held(fixed), self._split(active)
        return self._each(lambda family, *own: family._update(*own), *per_part)

    def _recentred(self, statistics: _Sums, old: Any, new: Any) -> _Sums:
        return self._padded(
            self._each(lambda family, *own: family._recentred(*own), self._unpadded(statistics), old, new)
        )

    def _log_prior(self, params: Any, active: Active) -> Array | float:
        return sum(self._each(lambda family, *own: family._log_prior(*own), params, self._split(active)))

    def _unranked(self, params: Any, active: Active) -> Array | float:
        return sum(self._each(lambda family, *own: family._unranked(*own), params, self._split(active)))

    def _changes(self, old: Any, new: Any, shares: Array) -> list[Change]:
        return list(
            chain(*self._each(lambda family, *own: family._changes(*own), old, new, self._split(shares)))
        )

    def _apply_step(self, params: Any, steps: Steps, fixed: Fixed) -> tuple[Any, ...]:
        own_steps = [steps._replace(counts=counts) for counts in self._split(steps.counts)]
        return self._each(lambda family, *own: family._apply_step(*own), params, own_steps, self._held(fixed))

    def _extrapolated(self, params: Any, by: Any) -> tuple[Any, ...]:
        return self._each(lambda family, *own: family._extrapolated(*own), params, by)

    def _interior_start(self, params: Any, fixed: Fixed) -> tuple[Any, ...]:
        return self._each(lambda family, *own: family._interior_start(*own), params, self._held(fixed))

    def _calibrated(self, params: Any, rows: Rows, resp: Array) -> tuple[Any, ...]:
        return self._each(
            lambda family, own, resp: family._calibrated(own, rows, resp), params, self._split(resp)
        )

    def _health(self, params: Any, rows: Array) -> Health:
        parts, k = self._each(lambda family, *own: family._health(*own), params, self._split(rows)), len(rows)

        def joined(*leaves: Any) -> Any:
            return jnp.concatenate(
                [
                    jnp.broadcast_to(leaf, (size, *jnp.shape(leaf)[1:]))
                    for leaf, size in zip(leaves, self._sizes, strict=True)
                ]
            )

        widths = jax.tree.map(joined, *(part.widths for part in parts))

        def relate(hosts: Array) -> Relation:
            """Components of two parts are compared by their means and variances, and are never duplicates."""
            hosts, is_own, within = jnp.broadcast_to(hosts, (k,)), [], []
            for part, own in zip(parts, self._ranges, strict=True):
                is_own.append((hosts[own] >= own.start) & (hosts[own] < own.stop))
                relation = part.relate(jnp.where(is_own[-1], hosts[own] - own.start, 0))
                within.append(Relation(*(jnp.asarray(field, rows.dtype) for field in relation)))
            across = Relation.between_diagonals(
                widths.means - widths.means[hosts], widths.marginals, widths.marginals[hosts]
            )
            across = across._replace(divergence=jnp.full_like(rows, jnp.inf))
            return jax.tree.map(
                lambda a, b: jnp.where(jnp.concatenate(is_own), a, b), jax.tree.map(joined, *within), across
            )

        by_component = ("rows_needed", "ridge_shares", "imprecise", "is_optional")
        return Health(
            relate=relate,
            dimensions=max(part.dimensions for part in parts),
            widths=widths,
            constant=jnp.stack([part.constant for part in parts]).any(0),
            within=jax.tree.map(joined, *(part.faults_within() for part in parts)),
            **{name: joined(*(getattr(part, name) for part in parts)) for name in by_component},
        )

    # Results

    def _doubts(self, published: Any, counts: np.ndarray, fixed: Fixed, n_columns: int) -> list[Doubt]:
        per_part = published, self._split(counts), self._held(fixed)
        return list(chain(*self._each(lambda family, *own: family._doubts(*own, n_columns), *per_part)))

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        each = self._each(
            lambda family, own, size: family._profiles(own, size, n_columns), published, self._sizes
        )
        return stacked(list(each), self._sizes, n_columns)

    def _by_label(self, draw: Callable[..., Array], key: Array, params: Any, labels: Array) -> Array:
        """(rows, columns) from a function of a part's family, key, parameters and its own labels."""
        own_labels = [jnp.clip(labels - own.start, 0, own.stop - own.start - 1) for own in self._ranges]
        drawn = self._each(draw, jax.random.split(key, len(self.parts)), params, own_labels)
        return jnp.select([(labels < own.stop)[:, None] for own in self._ranges], list(drawn))

    def _sample(self, key: Array, params: Any, labels: Array, covariates: Array | None) -> Array:
        return self._by_label(lambda family, *own: family._sample(*own, covariates), key, params, labels)

    def _draw_missing(self, key: Array, params: Any, block: Rows, labels: Array) -> Array:
        return self._by_label(
            lambda family, key, own, labels: family._draw_missing(key, own, block, labels).T,
            key,
            params,
            labels,
        ).T

    def _fill(self, params: Any, block: Rows, resp: Array) -> Array:
        shares = jnp.stack([own.sum(0, keepdims=True) for own in self._split(resp)])
        given = [
            own / jnp.where(share > 0, share, 1) for own, share in zip(self._split(resp), shares, strict=True)
        ]
        guesses = jnp.stack(
            self._each(lambda family, own, resp: family._fill(own, block, resp), params, given)
        )
        return mixed_guesses(self, guesses, shares[:, 0])

    def _given(self, published: Any, row: Rows, kept: tuple[int, ...]) -> tuple["Union", tuple[Any, ...]]:
        families, params = zip(
            *self._each(lambda family, own: family._given(own, row, kept), published), strict=True
        )
        return Union(list(zip(self._sizes, families, strict=True))), params

    def _moments(self, params: Any) -> tuple[Array, Array]:
        means, covariances = zip(*self._each(lambda family, own: family._moments(own), params), strict=True)
        return jnp.concatenate(means), jnp.concatenate(covariances)
