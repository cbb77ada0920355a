"""Small fits of every model, on fifty irises. The fixtures are made from these."""

import itertools
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from sklearn.datasets import load_iris

import latentmix as lm
from tests.helpers import KEY, quiet_fit

FIXTURES = Path(__file__).parent / "fixtures"
V1 = FIXTURES / "v1"

REAL, SPECIES = load_iris().data[::3], load_iris().target[::3]
COUNTS = np.round(REAL)
CODES = np.digitize(REAL - REAL.mean(0), [-0.4, 0.4])
GAPS = np.where(np.arange(200).reshape(50, 4) % 11 == 3, np.nan, REAL)
FRAME = pd.DataFrame(
    {
        "species": np.array(["setosa", "versicolor", "virgínica"])[SPECIES],
        "length": GAPS[:, 0],
        "size": pd.Categorical.from_codes(CODES[:, 2], ["small", "medium", "large"], ordered=True),
        "width": GAPS[:, 1],
    }
)
ADAM = optax.adam(0.02)


class Spread(NamedTuple):
    centres: Any
    scales: Any


class Laplace(lm.Family):
    def __init__(self, floor=0.01, link="linear"):
        self.floor, self.link = floor, link

    def init(self, key, data, resp):
        centres = resp.T @ data / resp.sum(0)[:, None]
        return Spread(centres, jnp.ones_like(centres))

    def log_prob(self, params, data):
        scales = params.scales[None] + self.floor
        return (-jnp.abs(data[:, None] - params.centres[None]) / scales - jnp.log(2 * scales)).sum(2)

    def constraints(self, params):
        return Spread("real", "positive")


class Layer(NamedTuple):
    weights: Any


def draw_layer(key, row):
    return Layer(0.1 * jax.random.normal(key, (len(row), 2)))


def apply_layer(layer, row):
    return jnp.tanh(row @ layer.weights)


class Case(NamedTuple):
    model: Any
    x: Any
    extra: dict = {}  # noqa: RUF012
    """What goes with the rows, in every call."""
    options: dict = {}  # noqa: RUF012
    is_own: bool = False

    @property
    def arguments(self):
        method = None if isinstance(self.model, lm.VAE | lm.SelectiveSSM) else lm.EM()
        return {"method": method, "restarts": 1, "max_iter": 5} | self.options | self.extra

    def fit(self, **changes):
        return quiet_fit(self.model, self.x, **self.arguments | changes)

    def state(self, steps=2):
        return next(itertools.islice(lm.iterate(KEY, self.model, self.x, **self.arguments), steps, None))

    def load(self, path):
        return lm.load(path, model=self.model if self.is_own else None)

    def results(self, fit):
        """What a user would see of a fit, for the first few rows."""
        predicted = fit.predict(self.x, **self.extra)[::10]
        if fit.classes:
            predicted = np.array([fit.classes.index(name) for name in predicted])
        found = {"objective": fit.objective, "predict": predicted}
        if self.model._density:
            found["log_prob"] = fit.log_prob(self.x, **self.extra)[::10]
        return found

    def updated(self, fit):
        """The parameters after an update, which uses the statistics and all that the model resolved."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", lm.FitWarning)
            params = fit.update(self.x, forget=0.5, **self.extra).params
        return np.concatenate([np.ravel(leaf)[:2] for leaf in jax.tree.leaves(params)])


def mixture(family, **settings):
    return lm.Mixture(family, 2, **settings)


BY_NAME = lm.Product([(["width", "length"], lm.Gaussian()), (["species", "size"], lm.Categorical())])
BY_PLACE = lm.Product([([0], lm.Gaussian("diag")), (slice(1, 3), lm.Poisson()), (-1, lm.Categorical())])
POSITIVE = lm.Product([(0, lm.GammaFamily()), (1, lm.BetaFamily()), ([2, 3], lm.LogNormal())])
OVERDISPERSED = lm.Product([([0, 1], lm.Binomial(8)), ([2, 3], lm.ZeroInflated(lm.NegativeBinomial()))])
CURVED = lm.Product(
    [([0, 1], lm.Watson()), ([2, 3], lm.DirichletFamily()), (slice(4, 8), lm.Wishart()), (8, lm.VonMises())]
)
WITH_POSTERIORS = lm.Product([([0, 1], lm.LogNormal()), (2, lm.Binomial(8))])
WITH_LINKS = lm.Product(
    [
        ([0, 1], lm.Regression(lm.StudentT(), on="size", shared="depth")),
        (2, lm.Regression(lm.GammaFamily(), on="size")),
        (3, lm.Regression(lm.NegativeBinomial(), on=[], offset="log")),
    ]
)
FITS = {
    "kmeans": Case(lm.KMeans(2), REAL),
    "kmeans_with_gaps": Case(lm.KMeans(2)._replace(_takes_gaps=True), GAPS),
    "gaussian": Case(mixture(lm.Gaussian()), REAL),
    "gaussian_prior": Case(
        mixture(lm.Gaussian("VEI", lm.NormalInverseWishart()), weights_prior=lm.Dirichlet([2, 3])), GAPS
    ),
    "low_rank": Case(mixture(lm.Gaussian(lm.LowRank(1), min_variance=0.01), min_weight=0.1), REAL),
    "student_t": Case(mixture(lm.StudentT("tied")), REAL),
    "bernoulli": Case(mixture(lm.Bernoulli(lm.Beta(2, 2))), CODES > 0),
    "multinomial": Case(mixture(lm.Multinomial(lm.Dirichlet(2), trials=10)), COUNTS),
    "poisson": Case(mixture(lm.Poisson(lm.Gamma(2))), COUNTS),
    "von_mises_fisher": Case(mixture(lm.VonMisesFisher()), REAL / np.linalg.norm(REAL, axis=1)[:, None]),
    "regression": Case(
        mixture(lm.LinearRegression()),
        REAL[:, :1],
        {"covariates": pd.DataFrame(REAL[:, 2:], columns=["a", "b"])},
    ),
    "grouped_regression": Case(
        mixture(WITH_LINKS),
        np.c_[REAL[:, :3], COUNTS[:, 3]],
        {"covariates": FRAME.assign(log=np.log(REAL[:, 0]), depth=REAL[:, 3]), "groups": np.arange(50) % 10},
        {"labels": np.array(["old", "new", *[None] * 48])},
    ),
    "autoregression": Case(lm.HMM(lm.Autoregression(2, "tied"), 2, initial="stationary"), REAL[:, :2]),
    "transitions": Case(lm.HMM(lm.Poisson(), 2, transitions_on="size"), COUNTS, {"covariates": FRAME}),
    "poisson_regression": Case(
        mixture(lm.Regression(lm.Poisson()), weights_on="b"),
        COUNTS[:, :1],
        {"covariates": pd.DataFrame(REAL[:, 2:], columns=["a", "b"])},
    ),
    "frame": Case(mixture(BY_NAME), FRAME),
    "positive": Case(mixture(POSITIVE), REAL / 8),
    "counts": Case(mixture(OVERDISPERSED), COUNTS),
    "curved": Case(mixture(CURVED), np.c_[REAL, REAL[:, [0, 3, 3, 1, 2]]]),
    "noise": Case(lm.Mixture(lm.Union([(None, lm.Gaussian("diag")), (1, lm.Uniform())]), 3), REAL),
    "gmm_hmm": Case(lm.HMM(mixture(lm.Gaussian("diag")), 2), REAL),
    "variational_logs": Case(lm.Variational(mixture(WITH_POSTERIORS)), np.c_[REAL[:, :2], COUNTS[:, 2]]),
    "flow": Case(mixture(lm.Flow(layers=1, hidden=2, bins=2)), REAL[:, :2]),
    "own_family": Case(mixture(Laplace()), REAL, is_own=True),
    "hmm": Case(lm.HMM(lm.Gaussian("diag"), 2, allowed=[[1, 1], [0, 1]]), REAL, {"lengths": [30, 20]}),
    "variational_mixture": Case(lm.Variational(mixture(BY_PLACE, weights_prior=lm.StickBreaking(1))), COUNTS),
    "variational_hmm": Case(lm.Variational(lm.HMM(lm.Poisson(), 2)), COUNTS),
    "state_space": Case(lm.LinearGaussianSSM(1), REAL[:, :2]),
    "structural": Case(
        lm.LinearGaussianSSM(season=3, emissions_on="size"), REAL[:, :1], {"covariates": FRAME}
    ),
    "inputs": Case(lm.LinearGaussianSSM(1), REAL[:, :2], {"covariates": REAL[:, 2:]}),
    "switching": Case(lm.SwitchingSSM(2, 1), GAPS[:, :2], {"lengths": [30, 20]}),
    "selective": Case(lm.SelectiveSSM(1, hidden=(2,), on="size"), REAL[:, :2], {"covariates": FRAME}),
    "vae_mixture": Case(lm.VAE(1, hidden=(2,), latent=mixture(lm.Gaussian("diag"))), REAL),
    "factor_analysis": Case(lm.FactorAnalysis(1), REAL),
    "ppca": Case(lm.PPCA(2), GAPS),
    "lda": Case(lm.LDA(2), pd.DataFrame(COUNTS, columns=["sepal", "leaf", "petal", "stem"])),
    "item_response": Case(lm.ItemResponse("graded", nodes=15), CODES),
    "vae": Case(lm.VAE(1, hidden=(2,)), REAL),
    "own_network": Case(lm.VAE(1, hidden=(), encoder=(draw_layer, apply_layer)), REAL, is_own=True),
}
STATES = {
    "state_em": Case(lm.KMeans(2), REAL),
    "state_search": Case(lm.KMeans(2), REAL, options={"restarts": "auto", "max_iter": 100}),
    "state_accelerated": FITS["poisson"]._replace(options={"method": lm.AcceleratedEM()}),
    "state_minibatch": FITS["poisson"]._replace(options={"method": lm.MinibatchEM(16)}),
    "state_gradient": FITS["poisson"]._replace(options={"method": lm.Gradient(ADAM)}),
    "state_safeguarded": FITS["poisson_regression"]._replace(options={"method": lm.AcceleratedEM()}),
    "state_own_family": FITS["own_family"],
    "state_own_network": FITS["own_network"],
}


def fixture(name, version=None):
    """By default, in the oldest format that had this case."""
    return min(FIXTURES.glob(f"v{version or '[0-9]'}/{name}.npz"))


def load(name, version=None):
    return (FITS | STATES)[name].load(fixture(name, version))


def assert_identical(tree, expected):
    """In structure, static fields, types and bits."""
    assert jax.tree.structure(tree) == jax.tree.structure(expected)
    for leaf, other in zip(jax.tree.leaves(tree), jax.tree.leaves(expected), strict=True):
        assert jax.dtypes.result_type(leaf) == jax.dtypes.result_type(other)
        np.testing.assert_array_equal(leaf, other)
        assert np.shape(leaf) == np.shape(other)
