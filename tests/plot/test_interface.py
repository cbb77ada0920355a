"""What all plots have in common."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist

from latentmix import plot
from latentmix.plot.style import PALETTE
from tests.plot.drawn import NAMES

ROOT = Path(__file__).parents[2]


def arguments(name, x, n_columns):
    with_rows = dict.fromkeys(["clusters", "pairs", "density", "states"], (x,))
    return (with_rows | {"forecast": (x, 12), "images": ((1, n_columns),)}).get(name, ())


@pytest.fixture
def cases(gaussian, kmeans, frame, mixed, survey, chain, series, factors, items):
    return [(gaussian, frame), (kmeans, frame), (mixed, survey), (chain, series), factors, items]


@pytest.mark.parametrize("name", sorted(set(plot.__all__) - {"circular", "criterion", "pairs", "regression"}))
def test_a_plot_draws_on_the_given_axes_or_names_others_that_do(name, cases):
    drawn = 0
    for fit, x in cases:
        ax, advised = Figure().subplots(), []
        try:
            assert getattr(plot, name)(fit, *arguments(name, x, x.shape[1]), ax=ax) is ax
        except ValueError as error:
            advised = re.findall(r"plot\.(\w+)", str(error).rpartition("; use")[2])
        assert ax.has_data() != bool(advised)
        assert name not in advised
        assert not pyplot.get_fignums()
        for other in set(advised) - {"pairs"}:
            assert getattr(plot, other)(
                fit, *arguments(other, x, x.shape[1]), ax=Figure().subplots()
            ).has_data()
        drawn += not advised
    assert drawn


def test_bad_arguments_are_refused_before_a_figure_is_opened(gaussian, frame, mixed, survey):
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), gaussian)
    refusals = {
        r"no column 'nope'.*'_third'": lambda: plot.density(gaussian, frame, "nope"),
        "no column 3": lambda: plot.density(gaussian, frame, 3),
        "each once": lambda: plot.clusters(gaussian, frame, [0, NAMES[0]]),
        "plot.pairs for more": lambda: plot.clusters(gaussian, frame, NAMES),
        r"cannot draw 'colour'; choose from 'size', 'visits', or use plot.density": lambda: plot.clusters(
            mixed, survey, ["size", "colour"]
        ),
        "level must be a probability": lambda: plot.clusters(gaussian, frame, level=95),
        "increasing edges": lambda: plot.density(gaussian, frame, bins=[1, 0]),
        "no observed value": lambda: plot.density(gaussian, frame * [np.nan, 1, 1]),
        "no rows": lambda: plot.clusters(gaussian, frame[:0]),
        "rows in memory": lambda: plot.clusters(gaussian, [frame, frame]),
        "must list the 3 columns": lambda: plot.profiles(gaussian, names=["a"]),
        "is a batch": lambda: plot.trace(batch),
        "cannot be traced": lambda: jax.jit(plot.trace)(gaussian),
        "must be a Fit": lambda: plot.clusters(gaussian.model, frame),
        "result of lm.select": lambda: plot.criterion(gaussian),
        "one matplotlib Axes": lambda: plot.trace(gaussian, ax=Figure()),
    }
    for message, call in refusals.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    "vision",
    [
        # Machado, Oliveira and Fernandes (2009), in linear RGB.
        [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
        [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
        [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
    ],
    ids=["protanopia", "deuteranopia", "tritanopia"],
)
def test_the_palette_stays_apart_without_one_kind_of_cone(vision):
    seen = (np.array([to_rgb(colour) for colour in PALETTE]) ** 2.2 @ np.transpose(vision)).clip(0, 1)
    assert pdist(seen ** (1 / 2.2)).min() > 0.15


def test_without_matplotlib_the_import_names_the_extra():
    program = "import sys; sys.modules['matplotlib'] = None; import latentmix; import latentmix.plot"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert "latentmix[plot]" in result.stderr.splitlines()[-1]


def test_every_plot_is_in_the_manual():
    manual = (ROOT / "docs" / "guides" / "plots.md").read_text("utf-8")
    assert [name for name in plot.__all__ if f"`{name}(" not in manual] == []
