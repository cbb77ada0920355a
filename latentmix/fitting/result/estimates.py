"""Name each of a fit's parameters by its component and its column, and show the main ones."""

import math
from collections.abc import Iterator
from itertools import islice, product
from typing import Any, NamedTuple

import jax
import numpy as np

from latentmix.models.base.model import described
from latentmix.models.variational import without_posterior
from latentmix.parameters.description import Entry
from latentmix.parameters.domains import Scale
from latentmix.parameters.fixed import path_text

SHARED = "all"
_MOST_ROWS, _MOST_COLUMNS, _MOST_NAMED = 12, 8, 2000
# A fit stops within about a thousandth of a standard deviation of its optimum.
_DIGITS, _MOST_DIGITS = 3, 5
_TERMS = {"k": "to {}", "lags": "lag {}", "factors": "factor {}", "inner": "inner {}", "thresholds": ">= {}"}


class Label(NamedTuple):
    parameter: str
    component: Any = None
    column: Any = None
    term: str | None = None
    """What any other axes hold, such as a category, a covariate or a second column."""
    path: str = ""
    is_mirrored: bool = False
    """Whether it lies under the diagonal of a symmetric matrix."""

    def __str__(self) -> str:
        places = {"component": self.component, "column": self.column, "term": self.term}
        named = [f"{noun} {own!r}" for noun, own in places.items() if own is not None]
        return f"{self.parameter} ({', '.join(named)})" if named else self.parameter


def component_names(fit: Any) -> list[Any]:
    return list(fit.classes or range(fit.model._n_components))


def column_names(fit: Any) -> list[Any]:
    return list(fit.columns or range(fit._n_columns))


def entries_of(fit: Any, params: Any) -> Any:
    """For a variational fit, `params` are those of the plain model."""
    return described(without_posterior(fit.model), params).entries


def labels_of(fit: Any, params: Any) -> Iterator[Label]:
    """In the order of the flattened parameters."""
    for path, entry in jax.tree.leaves_with_path(entries_of(fit, params)):
        yield from _labels(fit, path_text(path), entry)


def main_estimates(fit: Any, params: Any) -> tuple[list[list[str]], int, int]:
    """The cells of a table, and how many rows and columns were left out of it.

    It has a column for each component; or for factors and items, a row for each column of the data.
    """
    entries = {path_text(path): own for path, own in jax.tree.leaves_with_path(entries_of(fit, params))}
    by_column = not fit.model._components and all(
        own.axis_names[:1] in ((), ("columns",)) and not own.is_symmetric for own in entries.values()
    )
    rows: dict[str, dict[Any, float]] = {}
    scales, unnamed = {}, 0
    for path, entry in entries.items():
        if path == "initial" or not entry.parameter.is_estimate or (by_column and not entry.axis_names):
            continue
        labels = islice(_labels(fit, path, entry), _MOST_NAMED)
        for label, value, scale in zip(labels, np.ravel(entry.value), entry.scales.ravel(), strict=False):
            # Of a covariance matrix, only the diagonal is shown.
            if not entry.is_symmetric or scale == Scale.LOG:
                row, column = (
                    (str(label.column), label.term or label.parameter)
                    if by_column
                    else (_title(fit, label, entry), label.component)
                )
                rows.setdefault(row, {})[column] = float(value)
                scales[row] = Scale.LOG if by_column else scale
        unnamed += max(entry.value.size - _MOST_NAMED, 0) // fit.model._n_components
    # Padding and references are zero throughout.
    rows = {name: own for name, own in rows.items() if any(own.values())}
    if by_column:
        noun, names = "column", list(next(iter(rows.values()), {}))
    else:
        noun, names = (
            (fit.model._diagnosis.noun, component_names(fit))
            if fit.model._components
            else ("estimates", [None])
        )
    shown = names[:_MOST_COLUMNS]
    table = [[noun, *("" if name is None else str(name) for name in shown)]]
    for row, own in islice(rows.items(), _MOST_ROWS):
        decimals = _decimals(list(own.values()), scales[row])
        table.append([row, *(_text(own.get(name, own.get(SHARED)), decimals) for name in shown)])
    return table, max(len(rows) - _MOST_ROWS, 0) + unnamed * (not by_column), len(names) - len(shown)


def _title(fit: Any, label: Label, entry: Entry) -> str:
    column = label.column if fit._n_columns > 1 else None
    places = [str(part) for part in (column, None if entry.is_symmetric else label.term) if part is not None]
    return label.parameter + f"[{', '.join(places)}]" * bool(places)


def _labels(fit: Any, path: str, entry: Entry) -> Iterator[Label]:
    words = [word for word in path.split(".") if not word.isdigit()]
    name = (
        ".".join(word for word in words if word not in ("components", "emissions", "family"))
        or path
        or "value"
    )
    axes, components, columns = entry.axis_names, component_names(fit), column_names(fit)
    terms = entry.parameter.terms and entry.parameter.terms.names(
        fit._covariate_header, entry.value.shape[-1]
    )
    categories = fit.categories
    for index in product(*map(range, np.shape(entry.value))):
        component, column, others = SHARED if fit.model._components else None, None, []
        for at, (axis, number) in enumerate(zip(axes, index, strict=True)):
            if axis == "k":
                value = components[entry.first_component + number]
            elif axis == "columns":
                value = columns[entry.columns[number] if entry.columns else number]
            else:
                value = terms[number] if axis == "terms" else number + (axis in ("lags", "thresholds"))
            if axis == "categories" and number < len(categories.get(column, ())):
                value = categories[column][number]
            if axis == "k" and axes.index("k") == at:
                component = value
            elif axis == "columns" and axes.index("columns") == at:
                column = value
            elif axis != "columns" or len(entry.columns or columns) > 1:
                others.append(_TERMS.get(axis, "{}").format(value))
        is_mirrored = entry.is_symmetric and index[-2] > index[-1]
        yield Label(name, component, column, ", ".join(others) or None, path, is_mirrored)


def _decimals(values: list[float], scale: int) -> int:
    """Three digits of a row's values, or of their differences where those are smaller."""
    size, spread = max(map(abs, values)), max(values) - min(values)
    if scale == Scale.LOGIT or not math.isfinite(size + spread):
        return _DIGITS
    place = math.floor(math.log10(size))
    of_spread = math.floor(math.log10(spread)) if scale == Scale.LINEAR and spread > 1e-3 * size else place
    return max(min(_DIGITS - 1 - min(place, of_spread + 1), _MOST_DIGITS - 1 - place), 0)


def _text(value: float | None, decimals: int) -> str:
    if value is None:
        return ""
    return f"{value:z,.{decimals}f}" if decimals < 7 and abs(value) < 1e9 else f"{value:.{_DIGITS}g}"
