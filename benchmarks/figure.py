"""Draw every ratio to a peer from the tables of the manual's page, so that the two cannot disagree."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

Row = dict[str, str]
Ratios = list[tuple[str, float]]
_PAGE = Path(__file__).parents[1] / "docs" / "reference" / "benchmarks.md"
_FASTER, _SLOWER = "#0072b2", "#d55e00"
_TICKS = 0.1, 1, 10, 100


def table(heading: str) -> list[Row]:
    """The first under a heading."""
    section = _PAGE.read_text("utf-8").split(f"## {heading}\n")[1].replace("`", "")
    lines = re.findall(r"(?m)(?:^\|.*\n)+", section)[0].splitlines()
    names, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(names, row, strict=True)) for row in rows]


def ratios(heading: str, label: str, ours: str, *peers: str) -> Iterator[tuple[str, float]]:
    """The fastest peer's time over ours, in rows that have a peer. `label` is a format of their cells."""
    for row in table(heading):
        own, *others = (float(row[name].replace(",", "")) for name in (ours, *peers) if row[name])
        starts = "" if row.get("restarts", "1") == "1" else f", {row['restarts']} starts"
        if others:
            yield label.format_map(row) + starts, min(others) / own


def steps() -> Ratios:
    shape, length = "{rows} x {columns}, k={k}", "{sequences} x {steps} x {columns}, k={k}"
    return [
        *ratios("Time per step", "{model}, " + shape, "ms", "scikit-learn, ms", "faiss, ms"),
        *ratios("Real data", "full, {data}", "step, ms", "scikit-learn, ms"),
        *ratios("Variational Bayes", "variational", "variational, ms", "BayesianGaussianMixture, ms"),
        *ratios("Other families", "{family}, " + shape, "ms", "StepMix, ms"),
        *ratios("Sequences", "{model}, " + length, "ms", "hmmlearn or statsmodels, ms", "dynamax, ms"),
        *ratios(
            "State-space models", "state-space, {steps}, {missing} missing", "step, ms", "statsmodels, ms"
        ),
    ]


def calls() -> Ratios:
    fits, shape, search = "Whole k-means fits", "{rows} x {columns}, k={k}", "search against one start, "
    return [
        *ratios("Whole fits of real data", "{model}, {data}", "seconds", "scikit-learn, s"),
        *ratios("Whole fits of real data", "{model} against faiss, {data}", "seconds", "faiss, s"),
        *ratios("Many small fits", "{groups} small fits", "seconds", "scikit-learn"),
        *ratios("After the fit", "{job}", "seconds", "peer, s"),
        *ratios("Covariates and errors", "switching, {series}", "seconds", "statsmodels, s"),
        *ratios("Factors and topics", "{model}, {data}", "seconds", "scikit-learn"),
        *ratios(fits, "k-means, one start, " + shape, "one start, s", "scikit-learn, s"),
        *ratios(fits, "k-means, predict, " + shape, "predict, ms", "scikit-learn, ms"),
        *ratios(fits, "k-means, " + search + shape, "search, s", "scikit-learn, s"),
        *ratios("Real data", "full, " + search + "{data}", "fit, s", "scikit-learn, s"),
        *ratios("A whole process", "first process, {job}", "empty cache, s", "peer, s"),
        *ratios("A whole process", "second process, {job}", "second process, s", "peer, s"),
    ]


def draw(axes: Any, title: str, pairs: Ratios) -> None:
    names, values = zip(*sorted(pairs, key=lambda pair: pair[1]), strict=True)
    colours = [_FASTER if value >= 1 else _SLOWER for value in values]
    bars = axes.barh(names, [value - 1 for value in values], left=1, color=colours)
    axes.bar_label(bars, [f"{value:.2g}" if value < 10 else f"{value:.0f}" for value in values], padding=3)
    axes.set(xscale="log", xlim=(_TICKS[0] / 3, 3 * _TICKS[-1]), ylim=(-0.7, len(names) - 0.3))
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--png", type=Path, default=_PAGE.parents[1] / "figures" / "benchmarks.png")
    path, panels = arguments.parse_args().png, {"A whole call": calls(), "One step": steps()}
    heights = [len(pairs) for pairs in panels.values()]
    figure, axes = plt.subplots(
        2, figsize=(10, 0.22 * sum(heights) + 1.5), height_ratios=heights, layout="constrained"
    )
    for own, (title, pairs) in zip(axes, panels.items(), strict=True):
        draw(own, title, pairs)
        own.set_xlabel("the peer's time over ours: under 1, we lose")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
