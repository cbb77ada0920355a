"""The time axis of a series, and the series itself."""

import datetime
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num

from latentmix.plot import style
from latentmix.plot.subject import Subject

# A screen shows no more, and matplotlib takes minutes over a million jagged steps.
_MOST_STEPS = 4000


class Clock(NamedTuple):
    times: np.ndarray
    """Of the steps, in matplotlib's numbers."""
    name: str
    are_dates: bool = False

    @classmethod
    def of(cls, time: Any, x: Any, n_steps: int) -> "Clock":
        """From the given times, or else a pandas index that would do as such, or else by counting."""
        if time is None:
            index = getattr(x, "index", None)
            found = _read(index, n_steps) if hasattr(index, "dtype") else None
            count = np.arange(n_steps, dtype=float)
            return cls(count, "step") if found is None or np.array_equal(found.times, count) else found
        if (found := _read(time, n_steps)) is None:
            raise ValueError(f"time must be {n_steps:,} increasing numbers or dates, one for each step of x.")
        return found

    @property
    def spacing(self) -> float:
        return np.ptp(self.times) / (len(self.times) - 1) if len(self.times) > 1 else 1.0

    @property
    def edges(self) -> np.ndarray:
        """Between the steps, and around the first and the last."""
        times, half = self.times, self.spacing / 2
        return np.concatenate([[times[0] - half], (times[1:] + times[:-1]) / 2, [times[-1] + half]])


class _DateTicks(AutoDateLocator):
    """As many as the axis has room for when it is drawn. matplotlib's own take no notice of its width."""

    def get_locator(self, dmin: Any, dmax: Any) -> Any:
        axis: Any = self.axis
        # The space is counted in labels of three letters, and "Jan-01" is wider.
        most = int(np.clip(0.75 * axis.get_tick_space(), 3, 11))
        # Each time unit's longest tick interval is half of the next unit, so some unit always gives a number
        # of ticks in this range.
        self.minticks, self.maxticks = (most - 1) // 2, dict.fromkeys(self.maxticks, most)
        return super().get_locator(dmin, dmax)


def _read(time: Any, n_steps: int) -> Clock | None:
    name = getattr(time, "name", None) or "time"
    # pandas' periods stand at their starts.
    values = np.asarray(getattr(time, "start_time", time))
    if values.shape != (n_steps,):
        return None
    are_dates = values.dtype.kind == "M" or all(isinstance(value, datetime.date) for value in values)
    if not are_dates and values.dtype.kind not in "iuf":
        return None
    times = np.asarray(date2num(values) if are_dates else values, float)
    is_increasing = np.isfinite(times).all() and (np.diff(times) > 0).all()
    return Clock(times, str(name), are_dates) if is_increasing else None


def stretches(n_steps: int) -> np.ndarray:
    """The first step of each of at most `_MOST_STEPS` even stretches."""
    return np.arange(0, n_steps, -(-n_steps // _MOST_STEPS))


def draw_series(
    ax: Axes, subject: Subject, column: int, clock: Clock, values: np.ndarray, firsts: Any = ()
) -> Any:
    """The observed cells, with a break before each of the `firsts`. Returns the line."""
    times, values = clock.times, values.astype(float)
    if len(values) > _MOST_STEPS:
        # Each stretch keeps its lowest and highest value, so no spike is lost.
        starts = stretches(len(values))
        values = np.stack([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)], 1).ravel()
        times = np.repeat(times[starts], 2)
    else:
        times, values = (np.insert(array, np.asarray(firsts, int), np.nan) for array in (times, values))
    # A value between two missing ones has no line segment, so it is drawn as a dot.
    is_gap = np.isnan(np.pad(values, 1, constant_values=np.nan))
    alone = np.flatnonzero(is_gap[:-2] & ~is_gap[1:-1] & is_gap[2:]).tolist()
    dots: dict[str, Any] = {"marker": ".", "markersize": 3, "markevery": alone} if alone else {}
    width = 0.9 if len(values) <= _MOST_STEPS // 8 else 0.5
    (line,) = ax.plot(times, values, color=style.INK, linewidth=width, label="observed", **dots)
    style.name_axes(ax, clock.name, subject.name(column))
    if categories := subject.categories(column):
        style.name_ticks(ax.yaxis, range(len(categories)), [str(value) for value in categories])
    if clock.are_dates:
        ax.xaxis_date()
        ax.xaxis.set_major_locator(locator := _DateTicks())
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    style.without_offset(ax.xaxis)
    return line
