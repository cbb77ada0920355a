"""Checks on the arguments that the analyses and the plots share."""

from typing import Any

from jaxtyping import Array

from latentmix.data.input.arrays import checked_key
from latentmix.data.input.parameters import checked_setting
from latentmix.fitting.result.record import Fit
from latentmix.numerics.batching import is_traced


def check_concrete(*arguments: Any) -> None:
    if is_traced(arguments):
        raise TypeError(
            "this function needs the values of its intermediate results, so it cannot be traced; "
            "call it outside jit."
        )


def concrete_key(key: Any) -> Array:
    check_concrete(key)
    return checked_key(key)


def check_fit(fit: Any) -> None:
    """It must be one fit, whose values are known and mean something."""
    if not isinstance(fit, Fit):
        remedy = "pass selection.best" if hasattr(fit, "best") else "pass the result of lm.fit"
        raise TypeError(f"fit must be a Fit, not {type(fit).__name__}; {remedy}.")
    check_concrete(fit)
    fit._require_single()
    if fit.diagnostics.invalid_input:
        raise ValueError("this fit's input was invalid, so it has no result; fit outside jit to see why.")


def checked_level(level: Any) -> float:
    if (level := float(checked_setting(level, "level"))) >= 1:
        raise ValueError(f"level must be a probability such as 0.95, not {level:g}.")
    return level
