"""Describe published parameters once: their types, shapes and domains.

A description is a tree like the parameters, with a `Parameter` in place of each array:

    PoissonParams(rates=Parameter(("k", "columns"), NON_NEGATIVE))

`describe` matches it with values. The result checks them, counts them, takes some of their components, and
moves them in unconstrained coordinates. Where the tree depends on the values, as a user's own does, a
function from a `Given` to its `matched` tree stands in its place.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from latentmix.data.input.arrays import numeric_array
from latentmix.data.input.parameters import check_type, parameter_array
from latentmix.parameters.domains import REAL, Domain, Scale
from latentmix.parameters.fixed import NOTHING, Fixed, path_text

Axis = int | str | Callable[[int], int]
"""A size, a name, or a function of the number of columns. Axes of one name must have one size.

"k" runs over the components, and "columns" over the columns of the data.
"""


_FIRST = "first component"
"""Among the sizes of a part that has only some of the components: the number of its first."""

# A `Parameter` stands in place of an array, so type checkers must take it for anything.
_Leaf: Any = object


@dataclass(frozen=True)
class Parameter(_Leaf):
    axes: tuple[Axis, ...]
    domain: Domain = REAL
    n_free: Callable[[Any, int, Any], Any] | None = None
    """From k, the number of columns and the value, where more is constrained than the domain says."""
    check: Callable[[Any, str], None] | None = None
    """From the value and its path, to refuse what the domain alone would let pass."""
    names: tuple[Any, ...] | None = None
    """What the axes run over in a report, where `axes` has sizes: "categories", "terms", "lags" and so on."""
    terms: Any = None
    """The `Covariates` of an axis of "terms"."""
    is_estimate: bool = True
    """False for what the model's settings decide, which a summary leaves out."""

    def shape(self, sizes: dict[Any, int], given: tuple[int, ...] = ()) -> tuple[Any, ...]:
        """With a name for each axis whose size is unknown. A `given` shape may tell the number of columns."""
        d = sizes.get("columns", dict(zip(self.axes, given, strict=False)).get("columns"))
        return tuple(
            sizes.get(axis, axis) if not callable(axis) else axis(d) if d else "n" for axis in self.axes
        )


@dataclass(frozen=True)
class Entry:
    """A parameter with its value."""

    parameter: Parameter
    value: Any
    sizes: dict[str, int]
    columns: tuple[int, ...] | None = None
    """Which of the data's columns it is for, if not all."""

    @property
    def axis_names(self) -> tuple[Any, ...]:
        return self.parameter.names or self.parameter.axes

    @property
    def is_symmetric(self) -> bool:
        return self.domain.axes == 2

    @property
    def scales(self) -> np.ndarray:
        """The `Scale` of each value. The diagonal of a covariance matrix is positive."""
        shape = np.shape(self.value)
        return np.broadcast_to(
            np.eye(shape[-1], dtype=np.int32) * Scale.LOG
            if self.is_symmetric
            else np.int32(self.domain.scale),
            shape,
        )

    @property
    def first_component(self) -> int:
        return self.sizes.get(_FIRST, 0)

    @property
    def domain(self) -> Domain:
        return self.parameter.domain

    def n_free(self, k: Any) -> Any:
        axes, k = self.parameter.axes, self.sizes["k"] if _FIRST in self.sizes else k
        if self.parameter.n_free is not None:
            return self.parameter.n_free(k, self.sizes.get("columns", 0), self.value)
        shape = self.value.shape[self.value.ndim - len(axes) :]
        return self.domain.n_free(tuple(k if axis == "k" else n for axis, n in zip(axes, shape, strict=True)))

    def of_components(self, index: Any) -> Any:
        value, axes = self.value, self.parameter.axes
        if (first := self.sizes.get(_FIRST)) is not None:
            index = index[first : first + self.sizes["k"]] - first
        for at, axis in enumerate(axes, value.ndim - len(axes)):
            value = value[(*[slice(None)] * at, index)] if axis == "k" else value
        return value

    def for_each(self, sizes: dict[str, int], n_batch_axes: int) -> "Entry":
        """From an entry of an inner model, with k on its last batch axis, to one of the outer model."""
        shape, inner = self.value.shape[n_batch_axes + 1 :], self.parameter

        def n_free(k: Any, _: int, value: Any) -> Any:
            first = value[(*[slice(None)] * n_batch_axes, 0)]
            return k * dataclasses.replace(self, value=first).n_free(self.sizes["k"])

        def check(value: Any, path: str) -> None:
            for j, own in enumerate(value):
                dataclasses.replace(self, value=own).check(f"{path}[{j}]")

        domain = inner.domain._replace(check=lambda *_: None)
        names = "k", *("inner" if name == "k" else name for name in self.axis_names)
        return Entry(
            Parameter(("k", *shape), domain, n_free, check, names, inner.terms),
            self.value,
            sizes,
            self.columns,
        )

    def check(self, path: str) -> None:
        for check in filter(None, (self.domain.check, self.parameter.check)):
            check(self.value, path)


class Given(NamedTuple):
    """Values that are not yet checked."""

    value: Any
    path: str
    """What messages call them."""
    sizes: dict[str, int]
    """Of the named axes that have been met so far."""
    batch: tuple[int, ...]
    """The leading axes of a batch of fits."""

    def under(self, name: Any, value: Any) -> "Given":
        return self._replace(value=value, path=_joined(self.path, str(name)))

    def matched(self, description: Any) -> Any:
        """A tree like the values, with an `Entry` in place of each array."""
        if description is None or callable(description):
            return description and description(self)
        if isinstance(description, Parameter):
            return self._entry(description)
        check_type(self.value, type(description), self.path)
        names = getattr(description, "_fields", None) or [f.name for f in dataclasses.fields(description)]
        parts = {name: self.under(name, getattr(self.value, name)) for name in names}
        return description._replace(**{n: part.matched(getattr(description, n)) for n, part in parts.items()})

    def for_components(self, own: slice) -> "Given":
        """For values that belong to only these of the components."""
        first = self.sizes.get(_FIRST, 0) + own.start
        return self._replace(sizes=self.sizes | {"k": own.stop - own.start, _FIRST: first})

    def matched_for_each(self, description: Any, m: int) -> Any:
        """For a model of m components that each component has of its own, on a first axis."""
        sizes = {name: size for name, size in self.sizes.items() if name != _FIRST} | {"k": m}
        entries = self._replace(sizes=sizes, batch=(*self.batch, self.sizes["k"])).matched(description)
        self.sizes.update({"columns": sizes["columns"]} if "columns" in sizes else {})
        return jax.tree.map(lambda entry: entry.for_each(self.sizes, len(self.batch)), entries)

    def _entry(self, parameter: Parameter) -> Entry:
        sizes, array = self.sizes, numeric_array(self.value, self.path)
        shape = parameter.shape(sizes, array.shape[len(self.batch) :])
        array = parameter_array(array, (*self.batch, *shape), self.path)
        found = zip(shape, array.shape[len(self.batch) :], strict=True)
        sizes.update((name, size) for name, size in found if isinstance(name, str))
        return Entry(parameter, array, sizes)


class Described(NamedTuple):
    """Published parameters of the right types and shapes. Methods give trees like them."""

    entries: Any
    argument: str
    n_columns: int | None
    """If the parameters show it."""

    def arrays(self, dtype: Any = None) -> Any:
        return self.mapped(lambda entry: entry.value if dtype is None else jnp.asarray(entry.value, dtype))

    def by_path(self) -> dict[str, Entry]:
        """A path is the label of a parameter in `fixed` and in messages."""
        return {path_text(path): entry for path, entry in jax.tree.leaves_with_path(self.entries)}

    def check_values(self) -> None:
        """Refuse any that lie outside their domain. Traced ones pass."""
        for path, entry in self.by_path().items():
            entry.check(_joined(self.argument, path))

    def n_free(self, k: Any, fixed: Fixed = NOTHING) -> Any:
        """With `k` components in use, which may be an array."""
        return sum(entry.n_free(k) for path, entry in self.by_path().items() if path not in fixed)

    def of_components(self, index: Any) -> Any:
        return self.mapped(lambda entry: entry.of_components(index))

    def moved(self, step_of: Callable[..., Array], fixed: Fixed, *trees: Any) -> Any:
        """After a step in the domains' coordinates. `step_of` takes a value and its leaf in each tree."""
        return self.mapped(
            lambda entry, *leaves: entry.domain.moved(entry.value, step_of(entry.value, *leaves)),
            *trees,
            fixed=fixed,
        )

    def inside(self, fixed: Fixed) -> Any:
        """Clear of the bounds, which an optimizer cannot leave."""
        return self.mapped(lambda entry: entry.domain.inside(entry.value), fixed=fixed)

    def extrapolated(self, by: Any) -> Any:
        return self.mapped(lambda entry, change: entry.domain.extrapolated(entry.value, change), by)

    def mapped(self, function: Callable[..., Any], *trees: Any, fixed: Fixed = NOTHING) -> Any:
        def on_entry(path: Any, entry: Entry, *leaves: Any) -> Any:
            return entry.value if fixed and path_text(path) in fixed else function(entry, *leaves)

        return jax.tree.map_with_path(on_entry, self.entries, *trees)


def describe(
    description: Any, params: Any, argument: str = "params", k: int | None = None, batch: tuple[int, ...] = ()
) -> Described:
    """Refuse parameters of other types or shapes. `argument` is what messages call them."""
    sizes = {} if k is None else {"k": k}
    return Described(
        Given(params, argument, sizes, batch).matched(description), argument, sizes.get("columns")
    )


def on_columns(entries: Any, columns: tuple[int, ...]) -> Any:
    """The entries of a part that has only these columns."""

    def placed(entry: Entry) -> Entry:
        own = columns if entry.columns is None else tuple(columns[at] for at in entry.columns)
        return dataclasses.replace(entry, columns=own)

    return jax.tree.map(placed, entries)


def _joined(argument: str, path: str) -> str:
    return f"{argument}.{path}" if path else argument
