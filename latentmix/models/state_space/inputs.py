"""Covariates as the inputs of a state-space model, which takes any that it is given."""

from collections.abc import Callable
from typing import Any

from latentmix.data.layout.rows import Data
from latentmix.data.layout.tracks import ScanCosts
from latentmix.families.covariates import Covariates
from latentmix.models.base.abilities import InputSpec


def input_spec(
    parts: list[Covariates | None], widths: Callable[[Any], list[int]], scan_costs: Callable[[int], ScanCosts]
) -> InputSpec:
    """`widths` gives the number of terms in each of the published parameters that takes inputs."""
    chosen = [on for on in parts if on is not None]

    def n_covariates(published: Any) -> int | None:
        if not chosen:
            return max(widths(published), default=0)
        return chosen[0]._n_covariates

    return InputSpec(
        uses_covariates=any(on.on or on._positions for on in chosen),
        allows_covariates=True,
        n_covariates=n_covariates,
        covariates_at_gaps=True,
        is_sequential=True,
        scan_costs=scan_costs,
    )


def resolved_inputs(on: Covariates | None, rows: Data) -> Covariates | None:
    return on.resolved_on(rows) if on is not None and on.size else on
