"""A fit as a few lines of text, or as a table for a notebook."""

from typing import Any

import jax
import numpy as np

from latentmix.fitting.result.estimates import main_estimates
from latentmix.fitting.result.markup import html_table
from latentmix.fitting.result.messages import degeneracies
from latentmix.models.mixture.base import group_counts
from latentmix.models.variational import Variational
from latentmix.numerics.batching import is_traced, to_host

_MOST_LISTED = 10


def fit_as_text(fit: Any) -> str:
    title, rows = _summary(fit)
    lines, (cells, rest) = [title, *(f"  {name:<18}{value}" for name, value in rows)], _estimates(fit, rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, *values in cells:
        aligned = (value.rjust(width) for value, width in zip(values, widths[1:], strict=True))
        lines.append(f"  {name:<{max(widths[0], 16)}}  {'  '.join(aligned)}".rstrip())
    return "\n".join(lines + [f"  {rest}"] * bool(rest))


def fit_as_html(fit: Any) -> str:
    title, rows = _summary(fit)
    cells, rest = _estimates(fit, rows)
    facts = html_table(rows, [False, False], caption=title)
    if not cells:
        return facts
    return facts + html_table(
        cells[1:], [False] + [True] * (len(cells[0]) - 1), header=cells[0], caption=rest
    )


def _estimates(fit: Any, facts: list[tuple[str, str]]) -> tuple[list[list[str]], str]:
    """The cells of the main ones, and what is left out. A network's weights and topics are not shown."""
    objective = fit.model._objective if facts else None
    if (
        objective is None
        or objective.is_rough
        or (objective.is_bound and not isinstance(fit.model, Variational))
    ):
        return [], ""
    cells, rows, columns = main_estimates(
        fit, to_host(fit.mean_params() if objective.is_bound else fit.params)
    )
    rest = [_count(n, f"more {noun}") for n, noun in ((rows, "row"), (columns, "column")) if n]
    return cells, f"and {' and '.join(rest)} in params" * bool(rest)


def _summary(fit: Any) -> tuple[str, list[tuple[str, str]]]:
    leaves = jax.tree.leaves(fit)
    if is_traced(leaves) or not all(hasattr(leaf, "__array__") for leaf in leaves):
        return f"Fit of {fit.model} (abstract)", []
    # In NumPy, the arithmetic that follows compiles nothing.
    fit = to_host(fit)
    if shape := np.shape(fit.objective):
        return f"Batch of {shape} fits of {fit.model}: {np.sum(fit.converged)} converged", []
    if fit._statistics is None:
        return f"Fit of {fit.model}, made from parameters", []
    if fit.diagnostics.invalid_input:
        return f"Fit of {fit.model}: the input was invalid; fit outside jit to see why", []
    warnings = [("warning", message.finding) for message in degeneracies(fit)]
    return f"Fit of {fit.model}", [*_facts(fit).items(), *warnings]


def _facts(fit: Any) -> dict[str, str]:
    weight, documents = float(fit._total_weight / fit._weighting.scale), fit.model._inputs.documents
    rows = {
        "data": documents.describe(weight)
        if documents
        else f"total weight {weight:,.7g}, {_count(fit._n_columns, 'column')}"
    }
    if group_counts(fit._statistics) is not None:
        rows["data"] += f", in groups of total weight {float(fit._sample_size / fit._weighting.scale):,.5g}"
    if fit._is_updated:
        rows["latest rows"] = f"objective {_number(fit.objective)}, before they were taken in"
    elif fit.model._objective.is_bound:
        rows["ELBO"] = _number(fit.objective)
    elif fit.model._density:
        rows["log-likelihood"] = _number(fit.log_likelihood)
        if fit.objective != fit.log_likelihood:
            rows["with log prior"] = _number(fit.objective)
        rows["BIC, AIC"] = f"{_number(fit.bic)}, {_number(fit.aic)} ({fit.n_parameters:,} parameters)"
    else:
        rows["inertia"] = _number(-fit.objective)
    status = "converged" if fit.converged else "not converged"
    steps, starts = _count(int(fit.n_iter), "step"), _count(len(fit.restart_objectives), "start")
    rows["status"] = f"{status} after {steps}, best of {starts}"
    if len(fit.restart_objectives) > 1:
        rows["status"] += f", reached by {int(fit.n_best_starts):,}"
    counts = np.asarray(fit.diagnostics.effective_counts)
    listed = [f"{count:,.1f}" if count >= 1 else f"{count:.2g}" for count in counts[:_MOST_LISTED]]
    if fit.model._components:
        rows["effective counts"] = "  ".join(listed + ["..."] * (len(counts) > _MOST_LISTED))
    if dropped := int(np.sum(fit.diagnostics.inactive)):
        rows["unused" if fit.model._objective.is_posterior else "dropped"] = (
            f"{dropped:,} of {_count(len(counts), fit.model._diagnosis.noun)}"
        )
    return rows


def _number(value: Any) -> str:
    return f"{float(value):,.3f}" if 1 <= abs(value) < 1e6 else f"{float(value):,.7g}"


def _count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"
