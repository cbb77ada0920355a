"""What a plot is asked to draw: whether the fit suits it, and which columns and rows are meant."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from latentmix.analysis.arguments import check_fit
from latentmix.analysis.latents import has_continuous_state
from latentmix.data.distributed.sources import is_streamed
from latentmix.data.input.arrays import is_integer
from latentmix.families.gaussian.low_rank import LowRankCovariances
from latentmix.families.profiles import Profile
from latentmix.fitting.result.record import Fit
from latentmix.models.items.model import ItemResponse
from latentmix.models.topics.model import LDA
from latentmix.plot.components import DrawnComponents


class _Need(NamedTuple):
    words: str
    takes: Callable[[Profile], bool]
    """Whether the plot can draw a part's columns."""
    model: Callable[[Any], bool] = lambda model: model._components
    n_columns: int = 1
    whole: Callable[[Any], bool] = lambda model: False
    """Whether it can draw all the columns of a model that has no parts."""


def _has_items(model: Any) -> bool:
    return isinstance(model, ItemResponse)


def _is_sequential(model: Any) -> bool:
    return model._inputs.is_sequential


def _has_quantiles(part: Profile) -> bool:
    return part.kind != "angle" and part.marginal is not None and hasattr(part.marginal(0), "ppf")


_NUMERIC = _Need(
    "components over two or more numeric columns",
    lambda part: part.kind not in ("binary", "category"),
    n_columns=2,
)
_ITEMS = _Need("an item response model", lambda _: False, whole=_has_items)
_NEEDS = {
    "states": _Need("a model of sequences", lambda _: True, _is_sequential, whole=has_continuous_state),
    "forecast": _Need(
        "a model of sequences with a column whose quantiles are known, unlike a regression's",
        _has_quantiles,
        _is_sequential,
        whole=has_continuous_state,
    ),
    "clusters": _NUMERIC,
    "pairs": _NUMERIC,
    "density": _Need(
        "a column whose own distribution is known", lambda part: part.marginal is not None, lambda _: True
    ),
    "circular": _Need("a column of angles, as for lm.VonMises", lambda part: part.kind == "angle"),
    "profiles": _Need(
        "components with probabilities, rates or centres",
        lambda part: part.kind != "unknown",
        lambda model: model._components or isinstance(model, LDA),
    ),
    "loadings": _Need(
        "factors, a LowRank covariance, a state-space model or item slopes",
        lambda part: isinstance(part.scales, LowRankCovariances),
        lambda _: True,
        whole=lambda model: has_continuous_state(model) or _has_items(model),
    ),
    "regression": _Need("a regression on covariates", lambda part: bool(part.covariates)),
    "item_curves": _ITEMS,
    "information": _ITEMS,
    "images": _Need(
        "components or factors with a value for each pixel",
        lambda part: part.kind != "unknown",
        lambda _: True,
    ),
}


class Subject:
    """A fit that suits a plot. `usable` are the columns that the plot can draw."""

    def __init__(self, plot: str, fit: Fit, names: Any = None) -> None:
        check_fit(fit)
        self.plot, self.fit, self.components = plot, fit, DrawnComponents(fit)
        self.n_columns: Any = fit.model._n_words if isinstance(fit.model, LDA) else fit._n_columns
        self.names = fit.columns
        if names is not None:
            self.names = tuple(names) if isinstance(names, Iterable) and not isinstance(names, dict) else ()
            if len(self.names) != self.n_columns:
                raise ValueError(f"names must list the {self.n_columns:,} columns in their order.")
        self.usable = self._usable(plot)
        if not self.usable:
            raise ValueError(
                f"plot.{plot} needs {_NEEDS[plot].words}, so it cannot draw {fit.model}; {self._others()}."
            )

    def name(self, column: int) -> str:
        name = column if self.names is None else self.names[column]
        return f"column {column}" if is_integer(name) and name == column else str(name)

    def categories(self, column: int) -> tuple[Any, ...]:
        """The values of a column's codes, if it had any."""
        return self.fit.categories.get(self.fit.columns[column], ()) if self.fit.columns else ()

    def category(self, column: int, code: Any) -> str:
        values = self.categories(column)
        return str(values[code] if code < len(values) else code)

    def column(self, column: Any) -> int:
        """By name or position, or the first that the plot can draw."""
        return self.usable[0] if column is None else self.columns([column], [])[0]

    def columns(self, columns: Any, default: list[int]) -> list[int]:
        if columns is None:
            return default
        is_one = isinstance(columns, str) or not isinstance(columns, Iterable)
        chosen = [self._position(column) for column in ([columns] if is_one else columns)]
        if not chosen or len(set(chosen)) < len(chosen):
            raise ValueError(f"columns must name one or more columns, each once, not {columns!r:.60}.")
        if unusable := set(chosen) - set(self.usable):
            column = min(unusable)
            raise ValueError(
                f"plot.{self.plot} cannot draw {self.name(column)!r}; "
                f"choose from {self._listed(self.usable)}, or {self._others(column)}."
            )
        return chosen

    def rows(self, x: Any, lengths: Any, covariates: Any) -> tuple[np.ndarray, dict[str, Any]]:
        """The checked matrix, and the `lengths` and `covariates` with which to score it."""
        if not isinstance(x, np.ndarray) and is_streamed(x, self.fit.model._inputs.is_sequential):
            raise TypeError(
                "x is read in chunks, but a plot needs rows in memory; pass one chunk, or a sample."
            )
        matrix, options = self.fit._checked_steps(x, lengths, covariates)
        if not len(matrix):
            raise ValueError("x has no rows; pass at least one.")
        return np.asarray(matrix), options

    def _position(self, column: Any) -> int:
        if self.names is not None and isinstance(column, str | tuple | numbers.Real) and column in self.names:
            return self.names.index(column)
        if is_integer(column) and -self.n_columns <= column < self.n_columns:
            return int(column) % self.n_columns
        named = "" if self.names is None else f", or one of {self._listed(range(self.n_columns))}"
        raise ValueError(
            f"the fit has no column {column!r:.60}; give a position under {self.n_columns:,}{named}."
        )

    def _usable(self, plot: str) -> list[int]:
        need, model = _NEEDS[plot], self.fit.model
        if need.whole(model):
            return list(range(self.n_columns))
        columns = self.components.columns(need.takes) if need.model(model) else []
        return columns if len(columns) >= need.n_columns else []

    def _others(self, column: int | None = None) -> str:
        usable = {plot: self._usable(plot) for plot in _NEEDS if plot != "images"}
        plots = [
            plot for plot, columns in usable.items() if (columns if column is None else column in columns)
        ]
        return "use " + " or ".join(f"plot.{plot}" for plot in plots or ["trace", "restarts"])

    def _listed(self, columns: Any) -> str:
        names = [column if self.names is None else self.names[column] for column in columns[:8]]
        return ", ".join([*map(repr, names), *["..."] * (len(columns) > len(names))])
