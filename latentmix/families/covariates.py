"""The columns of the one table of covariates that a part of a model uses, and linear predictors in them."""

from collections.abc import Sequence
from typing import Any, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import summarise
from latentmix.data.frames.header import Header, Names, column_label, names_of
from latentmix.data.input.arrays import is_integer
from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.layout.rows import Data, Rows, take_columns
from latentmix.numerics.batching import is_traced, namespace
from latentmix.numerics.pytree import Record, resolved, static
from latentmix.parameters.fixed import Fixed

# A covariate is redundant if the others leave less than this share of its standard deviation.
_COLLINEAR_SHARE = 1e-6
_MOST_LEVELS = 500
# A covariate may separate if it moves a logit by more than this over its range.
_STEEP_LOGITS = 8.0
# A diverging coefficient's Newton step stays about one logit. A fit stops with its squared Wald statistic
# under this share of the rows.
_DIVERGING_STEP, _DIVERGING_WALD = 0.3, 5e-4
# Where a number separates completely, each step multiplies its slope instead.
_DIVERGING_GROWTH = 0.05
_UNKNOWN_COLUMNS = (
    "this model does not yet know which covariates its parameters are for; "
    "use a fit's model, or give every part its covariates by position."
)


@final
class Covariates(Record):
    """A number is one *term* of a predictor. A categorical column has an indicator for each later level.

    A predictor's working coefficients are its value at `_centre`, then its slopes per `_spread`.
    """

    on: tuple[Any, ...] | None = static()
    """Names or positions. None stands for those that no other part names."""
    _positions: tuple[int, ...] = resolved(is_static=True)
    _n_covariates: int = resolved(is_static=True)
    """In the whole table."""
    _levels: tuple[int, ...] | None = resolved(is_static=True)
    """For each position, the number of its levels, or zero for a number. None if all are numbers."""
    _shared: tuple[int, ...] | None = resolved(is_static=True)
    """The positions of those whose coefficients are shared."""
    _centre: Float[Array, "p"] = resolved()
    _spread: Float[Array, "p"] = resolved()
    _extents: Float[Array, "p"] = resolved()

    @classmethod
    def of(cls, on: Any, argument: str, may_be_empty: bool = False) -> "Covariates":
        if on is None or isinstance(on, Covariates):
            return on or cls(None)
        columns: list[Any] = list(on) if np.iterable(on) and not isinstance(on, str) else [on]
        if not (columns or may_be_empty) or not all(
            isinstance(own, str) or is_integer(own) for own in columns
        ):
            raise TypeError(f"{argument} must be names or positions of covariates, not {on!r:.60}.")
        return cls(tuple(str(column) if isinstance(column, str) else int(column) for column in columns))

    def __repr__(self) -> str:
        return repr(None if self.on is None else list(self.on))

    # Finding the columns

    def inspected(self, data: Inspection, shared: Sequence[Any] = (), may_be_empty: bool = False) -> Self:
        """For a linear predictor, whose terms must be independent. `shared` are among its columns."""
        is_fitted = self._is_fitted_to(data.given)
        shared_at = (self._shared or ()) if is_fitted else Covariates(tuple(shared)).named_in(data.given)
        located = self.located(data, shared_at)._replace(_shared=shared_at or None)
        if not located._positions and self.on is None and not may_be_empty:
            raise ValueError(
                "other parts of the model name every covariate, which leaves the regression none; "
                "list its covariates, as in lm.Regression(family, on=[...])."
            )
        _check_independent(data, located)
        return located

    def located(self, data: Inspection, also: tuple[int, ...] = ()) -> Self:
        """For a predictor without an intercept, or a network, whose terms need not be independent."""
        located = self._located(data, also)
        if self.on is None and located._positions:
            _check_not_response(data, located)
        return located

    def of_numbers(self, data: Inspection, argument: str) -> Self:
        located = self._located(data)
        for column in np.flatnonzero(located._levels or ())[:1]:
            label = located.label(column, data.given.covariate_header)
            raise TypeError(f"{argument} needs numbers, but covariates {label} holds categories; convert it.")
        return located

    def named_in(self, given: Observations) -> tuple[int, ...]:
        if self.on is None or self._is_fitted_to(given):
            return () if self.on is None else self._positions
        names, width = names_of(given.covariate_header), given.covariates.shape[1]

        def position(column: Any) -> int:
            if isinstance(column, int) and -width <= column < width:
                return column % width
            if names is not None and column in names:
                return names.index(column)
            known = f"a position under {width}" + (f", or one of {list(names)!r:.200}" if names else "")
            raise ValueError(f"covariates has no column {column!r}; give {known}.")

        return tuple(map(position, self.on))

    def _is_fitted_to(self, given: Observations) -> bool:
        """Whether this is a fit's, and the table an array in that fit's order and codes."""
        return given.covariate_header is None and self._n_covariates == given.covariates.shape[1]

    def _located(self, data: Inspection, also: tuple[int, ...] = ()) -> Self:
        width, header = data.given.covariates.shape[1], data.given.covariate_header
        others = tuple(at for at in range(width) if at not in data.named_covariates or at in also)
        positions = others if self.on is None else self.named_in(data.given)
        if self._is_fitted_to(data.given) and positions == self._positions:
            return self
        levels = tuple(len(header.categories[at] or ()) if header else 0 for at in positions)
        for at, count in zip(positions, levels, strict=True):
            if count == 1 or count > _MOST_LEVELS:
                reason = "is constant, and an intercept is always added; drop it"
                many = f"has {count:,} levels, over the limit of {_MOST_LEVELS}; pass ids as groups="
                raise ValueError(f"covariates {column_label(at, header)} {reason if count == 1 else many}.")
        return self._replace(
            _positions=positions, _n_covariates=width, _levels=levels if any(levels) else None
        )

    # The terms

    @property
    def size(self) -> int | None:
        """How many terms it has, if that is known."""
        if self._levels is not None:
            return len(self._terms)
        columns = self.on if self._positions is None else self._positions
        return None if columns is None else len(columns)

    @property
    def _terms(self) -> list[tuple[int, int]]:
        """Each one's place among the columns that are used, and its level, or zero for a number."""
        levels = self._levels or [0] * (self.size or 0)
        return [
            (at, level) for at, count in enumerate(levels) for level in (range(1, count) if count else [0])
        ]

    def label(self, column: Any, header: Header | None) -> str:
        """How a message refers to one of the columns that are used."""
        return column_label(self._positions[column], header)

    def names(self, header: Header | None, size: int) -> list[str]:
        if self._positions is None:
            return [f"covariate {own}" for own in self.on or range(size)]
        names = []
        for at, level in ((self._positions[at], level) for at, level in self._terms):
            name = at if header is None else header.names[at]
            name = f"covariate {at}" if name == at else str(name)
            names.append(f"{name}={header.categories[at][level] if header else level}" if level else name)  # type: ignore[index]
        return names

    def is_shared(self, size: int) -> Bool[np.ndarray, "p"]:
        if self._shared is None:
            return np.zeros(size, bool)
        return np.array([self._positions[at] in self._shared for at, _ in self._terms])

    def columns_of(self, terms: Bool[Any, "p"]) -> tuple[int, ...]:
        """The positions in the table."""
        return tuple(sorted({self._positions[self._terms[term][0]] for term in np.flatnonzero(terms)}))

    def used(self, covariates: Float[Any, "width rows"] | None) -> Any:
        assert covariates is not None
        width, positions = len(covariates), self.on if self._positions is None else self._positions
        positions = tuple(range(width)) if positions is None else positions
        if not all(isinstance(at, int) and -width <= at < width for at in positions):
            raise ValueError(_UNKNOWN_COLUMNS)
        return (
            take_columns(covariates, tuple(at % width for at in positions)) if positions else covariates[:0]
        )

    def coded(self, covariates: Float[Array, "width rows"] | None, size: int | None = None) -> Any:
        """(p, rows) the terms."""
        terms = self.used(covariates)
        if self._levels is not None:
            xp, (columns, levels) = namespace(terms), map(np.array, zip(*self._terms, strict=True))
            terms, levels = terms[columns], levels.astype(terms.dtype)[:, None]
            terms = xp.where(
                (levels > 0) & (terms == terms), (xp.floor(terms) == levels).astype(terms.dtype), terms
            )
        if size not in (None, len(terms)):
            raise ValueError(_UNKNOWN_COLUMNS)
        return terms

    # Working coefficients in one set of units for all components

    def resolved_on(self, rows: Data) -> Self:
        terms = rows.mapped(lambda part: Rows(self.coded(part.covariates), part.weights))
        centre, spread, *_ = summarise(terms, jnp.zeros(len(self._terms), bool))
        if rows.outline.is_part:
            # Other rows will add their statistics to these, so the units must not depend on the rows.
            centre, spread = jnp.zeros_like(centre), jnp.ones_like(spread)
        return self._replace(_centre=centre, _spread=spread, _extents=extents_of(terms))

    def design(self, covariates: Float[Array, "width rows"] | None, size: int) -> Float[Array, "1+p rows"]:
        """A row of ones, and then the `size` terms, standardised."""
        terms = self.coded(covariates, size)
        if self._centre is not None:
            terms = (terms - self._centre[:, None]) / self._spread[:, None]
        return jnp.concatenate([jnp.ones_like(terms[:1]), terms])

    def to_working(self, intercepts: Array, coefficients: Array) -> Float[Array, "*predictors 1+p"]:
        if self._centre is not None:
            intercepts = intercepts + (coefficients * _like(self._centre, coefficients)).sum(-1)
            coefficients = coefficients * _like(self._spread, coefficients)
        return jnp.concatenate([intercepts[..., None], coefficients], axis=-1)

    def publish(self, working: Float[Array, "*predictors 1+p"]) -> tuple[Array, Array]:
        """The intercepts and the coefficients, in the covariates' own units."""
        if self._centre is None:
            return working[..., 0], working[..., 1:]
        coefficients = working[..., 1:] / _like(self._spread, working[..., 1:])
        return working[..., 0] - (coefficients * _like(self._centre, coefficients)).sum(-1), coefficients

    def free_directions(self, fixed: Fixed) -> Float[Array, "1+p free"]:
        """The changes of working coefficients that leave the fixed published ones as they are."""
        basis = jnp.eye(1 + len(self._centre), dtype=self._centre.dtype)
        if "intercepts" in fixed:
            # With a fixed intercept, a change of slope pivots the line where the covariates are zero.
            basis = basis.at[0, 1:].set(self._centre / self._spread)
        return basis[:, int("intercepts" in fixed) : 1 if "coefficients" in fixed else None]


def with_named_covariates(data: Inspection, model: Any) -> Inspection:
    """With the positions of all the covariates that some part of the model names."""
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Covariates))
    named = [at for node in nodes if isinstance(node, Covariates) for at in node.named_in(data.given)]
    return data._replace(named_covariates=tuple(named))


def _like(vector: Float[Array, "p"], array: Array) -> Array:
    return jnp.broadcast_to(vector, array.shape)


def names_used_by(model: Any) -> Names:
    """The covariates that a model uses, if it names them all."""
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Covariates))
    names = [
        name
        for node in nodes
        if isinstance(node, Covariates)
        for name in ([0] if node.on is None else node.on)
    ]
    return tuple(dict.fromkeys(names)) if names and all(isinstance(name, str) for name in names) else None


def extents_of(terms: Data) -> Float[Array, "p"]:
    """The range of each term. Data in parts keeps only a column's extremes, which miss the middle levels."""
    ranges = jax.lax.stop_gradient(jnp.diff(terms.limits(), axis=0)[0])
    return jnp.where(ranges > 0, ranges, 1)


def is_separating(
    slopes: Float[np.ndarray, "n c p"],
    extents: Float[np.ndarray, "p"],
    gradient: Float[np.ndarray, "n c 1+p"],
    curvature: Float[np.ndarray, "n c 1+p c 1+p"],
    counts: Float[np.ndarray, "n"],
) -> Bool[np.ndarray, "n c p"]:
    """Which slopes of n fitted logits are large and have next to no curvature, as diverging ones do."""
    is_steep = (np.abs(slopes) * extents > _STEEP_LOGITS) & (counts[:, None, None] >= 1)
    size = gradient[0].size
    if not is_steep.any() or not np.isfinite(curvature).all():
        return is_steep & False
    values, axes = np.linalg.eigh(curvature.astype(float).reshape(-1, size, size))
    covariances = axes / np.maximum(values, 1e-30 + 1e-12 * values[:, -1:])[:, None] @ axes.swapaxes(1, 2)
    steps = (covariances @ gradient.reshape(-1, size, 1)).reshape(gradient.shape)[..., 1:]
    wald = slopes**2 / np.einsum("nii->ni", covariances).reshape(gradient.shape)[..., 1:]
    outward = np.sign(slopes) * steps
    is_flat = (outward * extents > _DIVERGING_STEP) & (wald < _DIVERGING_WALD * counts[:, None, None])
    return is_steep & ((wald < 1) | is_flat | (outward > _DIVERGING_GROWTH * np.abs(slopes)))


def _check_not_response(data: Inspection, on: Covariates) -> None:
    """As when one frame is passed for both. A covariate of the same name may also be a lag."""
    given = data.given
    if given.header is None or given.covariate_header is None or len(given.x) == 1 or is_traced(given):
        return
    responses = {given.header.names[column]: column for column in data.columns}
    for at in on._positions:
        if (name := given.covariate_header.names[at]) in responses:
            response, covariate = np.asarray(given.x[:, responses[name]]), np.asarray(given.covariates[:, at])
            if ((response == covariate) | (response != response))[np.asarray(given.weights) > 0].all():
                raise ValueError(
                    f"covariates column {name!r} is the response itself; leave it out, or list the "
                    "covariates, as in lm.Regression(family, on=[...])."
                )


def _check_independent(data: Inspection, on: Covariates) -> None:
    """Refuse the first term that the intercept and those before it determine."""
    if is_traced((data.given.covariates, data.given.weights)) or not on.size:
        return

    def terms_of(given: Observations, rows: Any) -> np.ndarray:
        return on.coded(np.asarray(given.covariates)[rows].T.astype(float)).T

    is_level = np.array([level > 0 for _, level in on._terms])
    first = np.where(is_level, 0, terms_of(data.given, [(data.given.weights > 0).argmax()]))

    def joined(root: Any, more: Any) -> Any:
        return np.linalg.qr(np.vstack([root, more]), mode="r")

    def root_of(given: Observations) -> Any:
        present, root = np.flatnonzero(given.weights > 0), np.zeros((first.size + 1,) * 2)
        for rows in np.array_split(present, 1 + len(present) * first.size // 2**20):
            root = joined(root, np.c_[np.ones(len(rows)), terms_of(given, rows) - first])
        return root

    root = data.combined(root_of, joined)
    constant = np.linalg.norm(root[:, 1:], axis=0) == 0
    for term in np.flatnonzero(constant & is_level):
        is_held = terms_of(data.given, slice(None))[:, term] > 0
        if is_held.any() and np.isnan(np.asarray(data.given.x)[is_held]).all():
            raise ValueError(
                f"the level {on.names(data.given.covariate_header, on.size)[term]} of the covariates occurs "
                "only where x is missing, so it has no estimate; drop those rows, or merge it with another."
            )
    # A refit, as to a fold, may lack a level of the whole table. Its coefficient then stays where it starts.
    kept = np.flatnonzero(~(constant & is_level))
    root = joined(root[:0, : 1 + len(kept)], root[:, [0, *(kept + 1)]])
    redundant = np.abs(np.diagonal(root)[1:]) <= _COLLINEAR_SHARE * np.linalg.norm(root[1:, 1:], axis=0)
    for term in kept[redundant | constant[kept]][:1]:
        reason = (
            "constant, and an intercept is always added"
            if constant[term]
            else "determined by those before it"
        )
        if is_level[term]:
            raise ValueError(
                f"the level {on.names(data.given.covariate_header, on.size)[term]} of the covariates is "
                f"{reason}; drop the covariate that repeats it, or merge it with another level."
            )
        raise ValueError(
            f"covariates {on.label(on._terms[term][0], data.given.covariate_header)} is {reason}; drop it."
        )
