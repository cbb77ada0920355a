"""Draw every ratio to a peer, from the results that the other benchmarks have written."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.common import RESULTS

Ratios = list[tuple[str, float]]
_FASTER, _SLOWER = "#0072b2", "#d55e00"
_TICKS = 0.01, 0.1, 1, 10, 100


def results(name: str) -> list[dict[str, Any]]:
    return json.loads((RESULTS / f"{name}.json").read_text("utf-8"))["results"]


def shape(row: dict[str, Any]) -> str:
    rows = f"{row['rows']:,}" if "rows" in row else f"{row['sequences']} x {row['steps']:,}"
    starts = f", {row['restarts']} starts" if row.get("restarts", 1) > 1 else ""
    return f"{rows} x {row['columns']}, k={row['k']}{starts}"


def steps() -> Ratios:
    def best_peer(row: dict[str, Any], *names: str) -> float:
        return min(row[name] for name in names if not math.isnan(row[name])) / row["ms"]

    return [
        *(
            (f"{r['model']}, {shape(r)}", best_peer(r, "sklearn_ms", "faiss_ms"))
            for r in results("iteration")
        ),
        *((f"full, {r['data']}", r["times_faster"]) for r in results("real")),
        *((f"variational, {shape(r)}", r["times_faster"]) for r in results("variational")),
        *(
            (f"{r['family']}, {shape(r)}", r["times_faster"])
            for r in results("families")
            if r["baseline"] == "StepMix"
        ),
        *((f"{r['model']}, {shape(r)}", best_peer(r, "peer_ms", "dynamax_ms")) for r in results("sequences")),
    ]


def calls() -> Ratios:
    clustering = results("clustering")
    return [
        *((f"{r['groups']:,} small fits", r["times_faster"]) for r in results("groups")),
        *((f"factor analysis, {r['data']}", r["ratio"]) for r in results("factors")),
        *((f"LDA, {r['data']}, against {r['sklearn_steps']} steps", r["ratio"]) for r in results("topics")),
        *((f"k-means, one start, {shape(r)}", r["sklearn_s"] / r["one_start_s"]) for r in clustering),
        *((f"k-means, predict, {shape(r)}", r["sklearn_predict_ms"] / r["predict_ms"]) for r in clustering),
        *(
            (f"k-means, search against one start, {shape(r)}", r["sklearn_s"] / r["search_s"])
            for r in clustering
        ),
        *(
            (f"full, search against one start, {r['data']}", r["sklearn_fit_s"] / r["fit_s"])
            for r in results("real")
        ),
        *(
            (f"small data, with import and compilation, k={r['k']}", 1 / r["times_as_long"])
            for r in results("startup")
        ),
    ]


def draw(axes: Any, title: str, ratios: Ratios) -> None:
    names, values = zip(*sorted(ratios, key=lambda pair: pair[1]), strict=True)
    colours = [_FASTER if value >= 1 else _SLOWER for value in values]
    bars = axes.barh(names, [value - 1 for value in values], left=1, color=colours)
    axes.bar_label(bars, [f"{value:.2g}" if value < 10 else f"{value:.0f}" for value in values], padding=3)
    axes.set(xscale="log", xlim=(_TICKS[0], 2 * _TICKS[-1]), ylim=(-0.7, len(names) - 0.3))
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--png", type=Path, default=RESULTS / "benchmarks.png")
    path, panels = arguments.parse_args().png, {"One step": steps(), "A whole call": calls()}
    heights = [len(ratios) for ratios in panels.values()]
    figure, axes = plt.subplots(
        2, figsize=(10, 0.22 * sum(heights) + 1.5), height_ratios=heights, layout="constrained"
    )
    for own, (title, ratios) in zip(axes, panels.items(), strict=True):
        draw(own, title, ratios)
    axes[-1].set_xlabel("the fastest peer's time over ours: under 1, we lose")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
