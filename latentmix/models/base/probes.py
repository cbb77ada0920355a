"""Leaps that a model suggests where EM is so slow that it looks like convergence."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Int


class Probes(NamedTuple):
    """Several leaps of one kind, from the same parameters. Each is followed by a step of EM."""

    is_useful: Bool[Array, "count"]
    leap: Callable[[Int[Array, ""]], Any]
    """From a probe's number to the parameters that it tries."""
    repeats: bool = True
    """Whether a probe that wins is tried again."""
    landing: Callable[[Any, Any], Any] | None = None
    """From the parameters before the leap, and those after its step of EM, to the ones that are judged."""
