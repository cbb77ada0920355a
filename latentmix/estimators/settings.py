"""Let `set_params` reach the arguments of a model, which is immutable and so is made anew."""

import dataclasses
from typing import Any

from latentmix.families.combinators.product import Product


def with_settings(record: Any, changes: dict[str, Any]) -> Any:
    """A model, family or prior with other arguments, whose names may reach further in by `__`."""
    if record is None:
        raise ValueError(f"None has no argument {next(iter(changes))!r}; set a model or a prior there first.")
    if isinstance(record, Product):
        return _with_parts(record, changes)
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    current = {field.name: getattr(record, field.name) for field in fields if field.init}
    return dataclasses.replace(record, **_changed(record, current, changes))


def _with_parts(product: Product, changes: dict[str, Any]) -> Product:
    """A part's family goes by its position, as in a path of parameters, with or without `parts__` before."""
    changes = {path.removeprefix("parts__"): value for path, value in changes.items()}
    product = Product(changes.pop("parts", product.parts))
    families = {str(at): family for at, (_, family) in enumerate(product.parts)}
    families |= _changed(product, families, changes)
    return Product([(columns, families[str(at)]) for at, (columns, _) in enumerate(product.parts)])


def _changed(record: Any, current: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The new values of those of a record's `current` arguments that the changes touch."""
    own: dict[str, Any] = {}
    inner: dict[str, dict[str, Any]] = {}
    for path, value in changes.items():
        name, _, rest = path.partition("__")
        if name not in current:
            raise ValueError(f"{record!r:.60} has no argument {name!r}; use one of {list(current)}.")
        if rest:
            inner.setdefault(name, {})[rest] = value
        else:
            own[name] = value
    return own | {name: with_settings(own.get(name, current[name]), inner[name]) for name in inner}
