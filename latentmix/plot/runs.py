"""How a fit went: its climb, its starts, and its rivals."""

import re
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from latentmix.analysis.arguments import check_fit
from latentmix.analysis.criteria import CRITERIA
from latentmix.analysis.selection import Selection
from latentmix.fitting.result.record import Fit
from latentmix.plot import style

_CRITERION_NAMES = {"cv": "held-out log-likelihood", "silhouette": "mean silhouette"}
_SIZE_OF_LATENT = re.compile(r"\b(rank|state_dim|latent_dim)=(\d+)")


def trace(fit: Fit, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the objective after each step of the winning start. After a search, that is its last run.

    Args:
        fit: any.
        label: its name in the legend, to compare several fits on the same axes.
        ax: where to draw; by default a new figure.
    """
    check_fit(fit)
    ax = style.axes(ax)
    values = np.asarray(fit.trace, float)[: int(fit.n_iter)]
    (line,) = ax.plot(np.arange(1, len(values) + 1), values, **style.look(len(ax.lines)).line(len(values)))
    _name_objective(ax, "step", fit)
    if label is not None:
        # A legend leaves out a label that starts with an underscore.
        line.set_label(re.sub("^_", " _", style.shortened(label)))
        style.legend(ax, ax.get_legend_handles_labels()[0])
    return ax


def restarts(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw the last objective of every start, best first. A wide level top means that many agree.

    Args:
        fit: any.
        ax: where to draw; by default a new figure.
    """
    check_fit(fit)
    ax = style.axes(ax)
    values, found = np.asarray(fit.restart_objectives, float), jax.device_get(fit.diagnostics)
    is_finite, is_higher = np.isfinite(values), values > float(fit.objective)
    ranks = 1 + np.argsort(np.argsort(np.where(is_finite, -values, np.inf), kind="stable"))
    kinds = {
        "reached the best": (found.restart_reached, style.PALETTE[0], "o"),
        "spurious": (found.restart_spurious, style.PALETTE[4], "X"),
        "higher, but passed over": (found.restart_converged & is_higher, style.PALETTE[3], "D"),
        "another optimum": (found.restart_converged, style.PALETTE[1], "s"),
        "stopped early": (is_finite, style.GREY, "."),
    }
    left, handles = is_finite, []
    for name, (flags, color, marker) in kinds.items():
        if (shown := left & flags).any():
            options: dict[str, Any] = {"color": color, "markersize": 5, "label": f"{name} ({shown.sum():,})"}
            handles += ax.plot(ranks[shown], values[shown], marker, **options)
        left = left & ~flags
    ax.axhline(float(fit.objective), color=style.PALE, linewidth=1, zorder=0)
    if not is_finite.all():
        style.note(ax, f"{(~is_finite).sum():,} not finite")
    _name_objective(ax, "start, best first", fit)
    style.legend(ax, handles)
    return ax


def criterion(selection: Selection, *, ax: Axes | None = None) -> Axes:
    """Draw a selection's criterion against k, with a line for each kind of model and a ring on the best.

    A degenerate fit is a cross, off its line, and a failed one a gap. Models without components are placed
    by their rank or their state's size, or else by their number of parameters.

    Args:
        selection: the result of `select`.
        ax: where to draw; by default a new figure.
    """
    if not isinstance(selection, Selection):
        raise TypeError(
            f"selection must be the result of lm.select, not {type(selection).__name__}; "
            "for one fit, use plot.trace or plot.restarts."
        )
    table, ax = selection.table, style.axes(ax)
    name = next(name for name in table if name in CRITERIA)
    sized = [_sized(*row) for row in zip(table["model"], table["k"], table["n_parameters"], strict=True)]
    kinds, nouns, sizes = (np.array(values) for values in zip(*sized, strict=True))
    scores = np.where(np.isfinite(table[name]), table[name], np.nan)
    is_sound = np.array([status.startswith("ok") for status in table["status"]])

    groups, handles = list(dict.fromkeys(kinds[np.argsort(table["index"])].tolist())), []
    for index, (kind, label) in enumerate(zip(groups, _differences(groups), strict=True)):
        rows, look = np.flatnonzero(kinds == kind), style.look(index)
        rows = rows[np.argsort(sizes[rows])]
        line = np.where(is_sound[rows], scores[rows], np.nan)
        handles += ax.plot(sizes[rows], line, label=style.shortened(label), **look.line(len(rows)))
        if len(flawed := rows[~is_sound[rows] & ~np.isnan(scores[rows])]):
            ax.plot(sizes[flawed], scores[flawed], "x", color=look.color)
    ring: dict[str, Any] = {"color": style.INK, "markersize": 13, "markerfacecolor": "none"}
    best = [table["rank"].index(1)]
    handles += ax.plot(sizes[best], scores[best], "o", label="best", **ring)
    if (~is_sound & ~np.isnan(scores)).any():
        handles += ax.plot([], [], "x", color=style.INK, label="degenerate")
    better = "lower" if CRITERIA[name].lower_is_better else "higher"
    across = " or ".join(dict.fromkeys(nouns.tolist()))
    style.name_axes(ax, across, f"{_CRITERION_NAMES.get(name, name.upper())} ({better} is better)")
    style.whole_ticks(ax.xaxis)
    style.legend(ax, handles)
    return ax


def _name_objective(ax: Axes, across: str, fit: Fit) -> None:
    if fit.model._objective.is_bound:
        name = "ELBO"
    elif not fit.model._density:
        name = "minus the inertia"
    else:
        has_prior = not fit._is_updated and fit.objective != fit._log_likelihood
        name = "log-likelihood + log prior" if has_prior else "log-likelihood"
    style.name_axes(ax, across, name)
    style.whole_ticks(ax.xaxis)
    style.without_offset(ax.yaxis)


def _sized(label: str, k: int | None, n_parameters: int | None) -> tuple[str, str, float]:
    """A model's label without its size, what that size is called, and the size."""
    if k is not None:
        kind, noun, size = re.sub(rf"\bk={k}\b", "", label), "k", float(k)
    elif found := _SIZE_OF_LATENT.search(label):
        kind, noun, size = label.replace(found[0], ""), found[1], float(found[2])
    else:
        kind, noun, size = label, "parameters", np.nan if n_parameters is None else float(n_parameters)
    return re.sub(r", (?=[,)])|(?<=\(), ", "", kind).removesuffix("()"), noun, size


def _differences(labels: list[str]) -> list[str]:
    """Without what all begin and end with, as that is most of a long label."""
    words = [re.findall(r"[\w.=]+|.", label) for label in labels]
    start, end = _n_shared(words), _n_shared([label[::-1] for label in words])
    short = ["".join(label[start : len(label) - end]) for label in words]
    is_whole = all(label and label.count("(") == label.count(")") and label[0] != "," for label in short)
    return short if is_whole else labels


def _n_shared(lists: list[list[str]]) -> int:
    differ = (place for place, words in enumerate(zip(*lists, strict=False)) if len(set(words)) > 1)
    return next(differ, min(map(len, lists)))
