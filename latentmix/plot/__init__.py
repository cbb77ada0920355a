"""Pictures of fits, with matplotlib.

Each function draws on `ax`, or on a new figure, and returns its axes. None shows or saves anything.
"""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'latentmix.plot needs matplotlib; run pip install "latentmix[plot]".', name="matplotlib"
    ) from error

from latentmix.plot.angles import circular
from latentmix.plot.histograms import density
from latentmix.plot.items import information, item_curves
from latentmix.plot.parameters import images, loadings, profiles
from latentmix.plot.regressions import regression
from latentmix.plot.runs import criterion, restarts, trace
from latentmix.plot.scatter import clusters, pairs
from latentmix.plot.series import forecast, states

__all__ = [
    "circular",
    "clusters",
    "criterion",
    "density",
    "forecast",
    "images",
    "information",
    "item_curves",
    "loadings",
    "pairs",
    "profiles",
    "regression",
    "restarts",
    "states",
    "trace",
]
