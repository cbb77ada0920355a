import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import latentmix as lm
from tests.helpers import KEY, mixture
from tests.plot.drawn import COLOURS, NAMES, TRUTH, quick_fit

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def closed_figures(monkeypatch):
    monkeypatch.setattr(pyplot, "show", lambda *_, **__: pytest.fail("a plot called show"))
    yield
    pyplot.close("all")


@pytest.fixture(scope="session")
def frame():
    return pd.DataFrame(np.asarray(mixture().sample(KEY, TRUTH, 600)[0], float), columns=NAMES)


@pytest.fixture(scope="session")
def gaussian(frame):
    return quick_fit(mixture(), frame)


@pytest.fixture(scope="session")
def kmeans(frame):
    return quick_fit(lm.KMeans(16), frame)


@pytest.fixture(scope="session")
def survey():
    """Two classes that differ in every column. The parts' columns are interleaved."""
    rng = np.random.default_rng(0)
    high = rng.random(400) < 0.3
    columns = {
        "colour": np.array(COLOURS)[np.where(rng.random(400) < 0.7, 2 * high, 1)],
        "size": rng.normal(6 * high),
        "visits": rng.poisson(2 + 9 * high),
        "member": np.where(rng.random(400) < 0.2 + 0.6 * high, "yes", "no"),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="session")
def mixed(survey):
    parts = [(1, lm.Gaussian()), (0, lm.Categorical()), (3, lm.Bernoulli()), (2, lm.Poisson())]
    return quick_fit(lm.Mixture(lm.Product(parts), 2), survey)


@pytest.fixture(scope="session")
def series():
    rng = np.random.default_rng(0)
    regimes = np.cumsum(rng.random(300) < 0.05) % 2
    return pd.DataFrame({NAMES[0]: rng.normal(8 * regimes, 1 + regimes), "n": rng.poisson(2 + 9 * regimes)})


@pytest.fixture(scope="session")
def chain(series):
    return quick_fit(lm.HMM(lm.Product([(0, lm.Gaussian()), (1, lm.Poisson())]), 2), series)


@pytest.fixture(scope="session")
def factors():
    rng = np.random.default_rng(0)
    x = (np.repeat(rng.normal(size=(500, 2)), 3, 1) + 0.6 * rng.normal(size=(500, 6))) * 10.0 ** np.arange(6)
    return quick_fit(lm.FactorAnalysis(2), x, restarts=1), x


@pytest.fixture(scope="session")
def items():
    params = lm.ItemResponseParams(
        np.float32([1, 2, 0.5]), np.float32([[1, -1], [2, 0], [0, -3]]), np.float32(1)
    )
    fit = lm.Fit.from_params(lm.ItemResponse("graded"), params, columns=NAMES)
    return fit, np.asarray(fit.sample(KEY, 50)[0])
