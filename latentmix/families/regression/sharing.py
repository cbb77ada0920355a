"""Describe coefficients of which some are the same in every component."""

from collections.abc import Callable
from typing import Any

import numpy as np

from latentmix.data.input.parameters import finite_values
from latentmix.parameters.description import Axis, Parameter

PARTS = "intercepts", "coefficients"
"""What `shared` may hold beside the names of covariates."""


def shared_in_part(
    axes: tuple[Axis, ...], is_shared: Callable[[Any], Any], n_each: Callable[[int, Any], Any], **labels: Any
) -> Parameter:
    """`is_shared` gives one flag, or flags along the last axis, and `n_each` the free entries of each."""

    def n_free(k: Any, n_columns: int, value: Any) -> Any:
        flags = np.atleast_1d(is_shared(value))
        return n_each(n_columns, value) * (int(flags.sum()) + k * int((~flags).sum()))

    def check(value: Any, path: str) -> None:
        values = finite_values(value, path)
        if values is not None and (~np.isclose(values, values[:1], 1e-5, 0) & is_shared(value)).any():
            raise ValueError(
                f"{path} differs between components where it is shared; make those entries equal."
            )

    return Parameter(axes, n_free=n_free, check=check, **labels)
