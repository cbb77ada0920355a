"""Read back what was drawn."""

import io
from xml.etree import ElementTree

import matplotlib
import numpy as np

import latentmix as lm
from tests.helpers import quiet_fit, random_params

# As mathematics, the first would not even parse.
NAMES = [r"$\oops^$ & <b>", "cost in $ per $", "_third"]
COLOURS = [r"$\red^$", "<green>", "blue"]
TRUTH = random_params("full")


def quick_fit(model, x, **options):
    return quiet_fit(model, x, **{"restarts": 4, "method": lm.EM()} | options)


def line(ax, label):
    (found,) = (line for line in ax.lines if line.get_label().startswith(label))
    return found.get_xydata().T


def ticks(axis):
    """As they are shown: matplotlib draws an escaped dollar sign as a plain one."""
    return [label.get_text().replace(r"\$", "$") for label in axis.get_ticklabels()]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def band(ax, label):
    """Its lower and upper edge, in the order of time."""
    (found,) = (collection for collection in ax.collections if collection.get_label() == label)
    across, up = found.get_paths()[0].vertices.T
    return np.array([(up[across == at].min(), up[across == at].max()) for at in np.unique(across)]).T


def rendered_text(ax):
    """Every piece of text in the finished figure. Mathematics would be cut into its symbols."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(file := io.BytesIO(), format="svg")
    return {node.text for node in ElementTree.fromstring(file.getvalue()).findall(".//{*}text")}
