"""The columns of the one table of covariates that a part of a model uses, and linear predictors in them."""

from typing import Any, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import summarise
from latentmix.data.frames.header import column_label, names_of
from latentmix.data.input.arrays import is_integer
from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.layout.rows import Data, Rows, take_columns
from latentmix.numerics.batching import is_traced
from latentmix.numerics.pytree import Record, resolved, static
from latentmix.parameters.fixed import Fixed

# A covariate is redundant if the others leave less than this share of its standard deviation.
_COLLINEAR_SHARE = 1e-6


@final
class Covariates(Record):
    """A predictor's working coefficients are its value at `_centre`, then its slopes per `_spread`."""

    on: tuple[Any, ...] | None = static()
    """Names or positions. None stands for those that no other part names."""
    _positions: tuple[int, ...] = resolved(is_static=True)
    _n_covariates: int = resolved(is_static=True)
    """In the whole table."""
    _centre: Float[Array, "p"] = resolved()
    _spread: Float[Array, "p"] = resolved()

    @classmethod
    def of(cls, on: Any, argument: str) -> "Covariates":
        if on is None or isinstance(on, Covariates):
            return on or cls(None)
        columns: list[Any] = list(on) if np.iterable(on) and not isinstance(on, str) else [on]
        if not columns or not all(isinstance(column, str) or is_integer(column) for column in columns):
            raise TypeError(f"{argument} must be names or positions of covariates, not {on!r:.60}.")
        return cls(tuple(str(column) if isinstance(column, str) else int(column) for column in columns))

    def __repr__(self) -> str:
        return repr(self.on and list(self.on))

    @property
    def size(self) -> int | None:
        """How many columns it uses, if that is known."""
        return len(columns) if (columns := self._positions or self.on) else None

    def inspected(self, data: Inspection) -> Self:
        """For a linear predictor, whose columns must be independent."""
        located = self.located(data)
        check_independent(data, located._positions)
        return located

    def located(self, data: Inspection) -> Self:
        width = data.given.covariates.shape[1]
        others = tuple(column for column in range(width) if column not in data.named_covariates)
        positions = others if self.on is None else self.named_in(data.given)
        if not positions:
            raise ValueError(
                "other parts of the model name every covariate, which leaves Regression none; "
                "list its covariates with on=."
            )
        return self._replace(_positions=positions, _n_covariates=width)

    def named_in(self, given: Observations) -> tuple[int, ...]:
        names, width = names_of(given.covariate_header), given.covariates.shape[1]
        if self.on is None or (names is None and self._positions and self._n_covariates == width):
            return () if self.on is None else self._positions

        def position(column: Any) -> int:
            if isinstance(column, int) and -width <= column < width:
                return column % width
            if names is not None and column in names:
                return names.index(column)
            known = f"a position under {width}" + (f", or one of {list(names)!r:.200}" if names else "")
            raise ValueError(f"covariates has no column {column!r}; give {known}.")

        return tuple(map(position, self.on))

    def resolved_on(self, rows: Data) -> Self:
        used = rows.mapped(Rows.of_covariates).of_columns(self._positions)
        centre, spread, *_ = summarise(used, jnp.zeros(len(self._positions), bool))
        if rows.outline.is_part:
            # Other rows will add their statistics to these, so the units must not depend on the rows.
            centre, spread = jnp.zeros_like(centre), jnp.ones_like(spread)
        return self._replace(_centre=centre, _spread=spread)

    def used(self, covariates: Float[Array, "width rows"] | None, size: int | None = None) -> Any:
        assert covariates is not None
        positions, width = self._positions or self.on or tuple(range(len(covariates))), len(covariates)
        if size not in (None, len(positions)) or not all(
            isinstance(at, int) and -width <= at < width for at in positions
        ):
            raise ValueError(
                "this model does not yet know which covariates its parameters are for; "
                "use a fit's model, or give every part its covariates by position."
            )
        return take_columns(covariates, tuple(at % width for at in positions))

    def design(self, covariates: Float[Array, "width rows"] | None, size: int) -> Float[Array, "1+p rows"]:
        """A row of ones, and then the `size` columns that it uses, standardised."""
        used = self.used(covariates, size)
        if self._centre is not None:
            used = (used - self._centre[:, None]) / self._spread[:, None]
        return jnp.concatenate([jnp.ones_like(used[:1]), used])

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


def check_independent(data: Inspection, positions: tuple[int, ...]) -> None:
    """Refuse the first covariate that the intercept and those before it determine."""
    if is_traced((data.given.covariates, data.given.weights)):
        return
    used = list(positions)
    first = np.asarray(data.given.covariates)[(data.given.weights > 0).argmax(), used].astype(float)

    def joined(root: Any, more: Any) -> Any:
        return np.linalg.qr(np.vstack([root, more]), mode="r")

    def root_of(given: Observations) -> Any:
        covariates, present = np.asarray(given.covariates), np.flatnonzero(given.weights > 0)
        root = np.zeros((len(first) + 1,) * 2)
        for rows in np.array_split(present, 1 + len(present) * len(first) // 2**20):
            root = joined(root, np.c_[np.ones(len(rows)), covariates[rows][:, used] - first])
        return root

    root = data.combined(root_of, joined)
    redundant = np.abs(np.diagonal(root)[1:]) <= _COLLINEAR_SHARE * np.linalg.norm(root[1:, 1:], axis=0)
    constant = np.linalg.norm(root[:, 1:], axis=0) == 0
    if (redundant | constant).any():
        column = int((redundant | constant).argmax())
        reason = (
            "constant, and an intercept is always added"
            if constant[column]
            else "determined by those before it"
        )
        raise ValueError(
            f"covariates {column_label(used[column], data.given.covariate_header)} is {reason}; drop it."
        )
