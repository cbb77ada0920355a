"""The look that all plots share, and text that is never read as mathematics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.ticker import MaxNLocator, ScalarFormatter

# After Okabe and Ito. Their yellow is lost on white, and their blue is darkened to part it from the green.
PALETTE = "#00609F", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#555555"
INK, GREY, PALE = "#222222", "#8C8C8C", "#D9D9D9"
SEQUENTIAL, DIVERGING = "cividis", "RdBu_r"
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
MOST_TICKS = 40

_MARKERS, _DASHES = "os^Dv", ("-", "--", ":", "-.")
# Each repetition of the palette is blended this far toward white, or toward black.
_SHADES = (0.0, 0.0), (0.4, 1.0), (0.4, 0.0)
_MOST_IN_LEGEND, _LEGEND_ROWS, _LONGEST_TEXT, _MOST_MARKED = 24, 8, 48, 60


class Look(NamedTuple):
    color: Any
    marker: str
    linestyle: str

    def line(self, n_points: int) -> dict[str, Any]:
        """Options for `plot`. Markers would crowd a long line."""
        return self._asdict() | {"markersize": 4.5 if n_points <= _MOST_MARKED else 0}


def blended(color: Any, share: float, toward: float = 1.0) -> tuple[float, ...]:
    """With a share of white in it, or of the grey `toward`."""
    return tuple((1 - share) * channel + share * toward for channel in to_rgb(color))


def look(index: int) -> Look:
    """Past the palette, hues return in another shade and with another marker and dash."""
    turn, place = divmod(index, len(PALETTE))
    color = blended(PALETTE[place], *_SHADES[turn % len(_SHADES)])
    return Look(color, _MARKERS[turn % len(_MARKERS)], _DASHES[turn % len(_DASHES)])


def subplots(rows: int = 1, columns: int = 1, **options: Any) -> Any:
    # Those who bring their own axes, as a server does, never load pyplot or a back end.
    from matplotlib import pyplot

    figure, grid = pyplot.subplots(rows, columns, layout="constrained", **options)
    for ax in figure.axes:
        ax.spines[[side for side in ("top", "right") if side in ax.spines]].set_visible(False)
    return grid


def axes(ax: Any, size: tuple[float, float] | None = None) -> Axes:
    if ax is None:
        return subplots(figsize=size)
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, or None for a new figure, not {ax!r:.60}.")
    return ax


def shortened(text: Any) -> str:
    text = str(text)
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."


def name_axes(ax: Axes, across: str, up: str) -> None:
    ax.set_xlabel(shortened(across), **PLAIN)
    ax.set_ylabel(shortened(up), **PLAIN)


def name_ticks(axis: Axis, places: Any, names: Sequence[str], most: int = MOST_TICKS) -> None:
    """Of too many names to read, evenly spaced ones are shown."""
    stride = -(-len(names) // most)
    shown = [shortened(name) for name in names[::stride]]
    options: dict[str, Any] = {"fontsize": "small"} if len(shown) > MOST_TICKS // 2 else {}
    if axis is axis.axes.xaxis and len(shown) > MOST_TICKS:
        options = {"fontsize": "x-small", "rotation": 90}
    elif axis is axis.axes.xaxis and len(shown) * max(map(len, shown)) > _LONGEST_TEXT:
        options |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    # Axes that share this axis get its labels but not their options, so dollar signs are escaped.
    escaped = [name.replace("$", r"\$") for name in shown]
    axis.set_ticks(np.asarray(places)[::stride], escaped, parse_math=True, usetex=False, **options)


def whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def without_offset(axis: Axis) -> None:
    """So that the year 2019 is not written as -1 beside +2.02e3."""
    if isinstance(formatter := axis.get_major_formatter(), ScalarFormatter):
        formatter.set_useOffset(False)


def legend(ax: Axes, handles: Sequence[Any], title: str | None = None, **options: Any) -> None:
    """One that would cover the picture is left out."""
    if not 0 < len(handles) <= _MOST_IN_LEGEND:
        return
    settings: Any = {"loc": "best", "ncols": -(-len(handles) // _LEGEND_ROWS), "edgecolor": "none"} | options
    box = ax.legend(handles=handles, title=title, fontsize="small", title_fontsize="small", **settings)
    for text in *box.get_texts(), box.get_title():
        text.set(**PLAIN)


def row_arguments(ax: Axes) -> dict[str, Any]:
    """Where a legend goes if the picture fills its axes. Only a layout engine makes room outside them."""
    has_room = ax.figure.figure.get_layout_engine() is not None
    return {"loc": "upper left", "bbox_to_anchor": (1, 1)} if has_room else {}


def note(ax: Axes, text: str) -> None:
    """Say what the picture leaves out, clear of a centred title."""
    ax.set_title(text, loc="right", fontsize="x-small", color=GREY, **PLAIN)
