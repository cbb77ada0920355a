"""The curves of an item response model."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import expit

from latentmix.fitting.result.record import Fit
from latentmix.numerics.precision import in_own_precision
from latentmix.plot import style
from latentmix.plot.subject import Subject

_REACH, _POINTS = 4, 201


@in_own_precision
def item_curves(fit: Fit, column: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw the probability of each answer to one item against ability.

    Args:
        fit: of an item response model.
        column: the item, by name or position; by default the first.
        ax: where to draw; by default a new figure.
    """
    subject = Subject("item_curves", fit)
    column, abilities, ax = subject.column(column), _abilities(fit), style.axes(ax)
    slope, intercepts = float(fit.params.slopes[column]), np.asarray(fit.params.intercepts, float)[column]
    at_least = np.vstack(
        [np.ones(_POINTS), expit(slope * abilities + intercepts[:, None]), np.zeros(_POINTS)]
    )
    probs, handles = -np.diff(at_least, axis=0), []
    for index, answer in enumerate(np.flatnonzero(probs.max(1) > 1e-6)):
        look = style.look(index).line(_POINTS)
        handles += ax.plot(
            abilities, probs[answer], label=style.shortened(subject.category(column, answer)), **look
        )
    ax.set(xlim=abilities[[0, -1]], ylim=(-0.02, 1.02))
    style.name_axes(ax, "ability", "probability")
    style.legend(ax, handles, style.shortened(subject.name(column)), **style.row_arguments(ax))
    return ax


@in_own_precision
def information(fit: Fit, columns: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw each item's information about ability, and their sum. An ability's error is about sum ** -0.5.

    Args:
        fit: of an item response model.
        columns: the items, by name or position; by default all.
        ax: where to draw; by default a new figure.
    """
    subject = Subject("information", fit)
    columns, abilities, ax = subject.columns(columns, subject.usable), _abilities(fit), style.axes(ax)
    curves = np.asarray(fit.item_information(abilities), float)[:, columns]
    handles = ax.plot(abilities, curves.sum(1), color=style.INK, linewidth=2, label="sum")
    for index, (column, curve) in enumerate(zip(columns, curves.T, strict=True)):
        handles += ax.plot(
            abilities, curve, label=style.shortened(subject.name(column)), **style.look(index).line(_POINTS)
        )
    ax.set(xlim=abilities[[0, -1]], ylim=(0, None))
    style.name_axes(ax, "ability", "information")
    style.legend(ax, handles, **style.row_arguments(ax))
    return ax


def _abilities(fit: Fit) -> np.ndarray:
    return np.linspace(-_REACH, _REACH, _POINTS) * float(fit.params.latent_variance) ** 0.5
