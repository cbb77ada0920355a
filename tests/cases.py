"""A mixture of every family, with its density from SciPy. All have two components and four columns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import stats
from scipy.special import logsumexp

import latentmix as lm
from tests.helpers import exact32

ROWS = 640
WEIGHTS = np.array([0.375, 0.625])
RNG = np.random.default_rng(7)
MEANS = np.array([[0.0, 1, 2, 3], [5, -4, 6, 0]])
ROOTS = RNG.normal(size=(2, 4, 4))
FULL = exact32(ROOTS @ ROOTS.mT / 4 + np.eye(4) / 2)
VARIANCES = np.array([[1, 2, 0.5, 1], [0.25, 1, 3, 2]])
LOW_RANK = lm.LowRankCovariances(np.array([[1, 1, 1.5, -1], [1, -1.5, 1, 2]])[:, :, None], VARIANCES / 2)
PROBS = np.array([[0.875, 0.75, 0.125, 0.875], [0.125, 0.125, 0.75, 0.25]])
TABLES = np.array(
    [
        [[0.75, 0.25, 0], [0.75, 0.125, 0.125], [0.125, 0.75, 0.125], [0.875, 0.125, 0]],
        [[0.125, 0.875, 0], [0.125, 0.125, 0.75], [0.625, 0.125, 0.25], [0.25, 0.75, 0]],
    ]
)
RATES = np.array([[1, 8, 0.25, 30], [6, 2, 2, 20]])
SHARES = np.array([[0.5, 0.25, 0.125, 0.125], [0.125, 0.125, 0.25, 0.5]])
DIRECTIONS = np.array([[0.5, 0.5, 0.5, 0.5], [0, -1, 0, 0]])
LINES = lm.LinearRegressionParams(MEANS, exact32(RNG.normal(size=(2, 4, 2))), VARIANCES / 4)


class Case(NamedTuple):
    family: Any
    components: Any
    density: Callable
    """From one component's parameters, a row's observed cells, their mask and its covariates."""
    whole_rows: bool = False
    """Whether a row must have all its cells or none."""

    @property
    def model(self):
        return lm.Mixture(self.family, 2)

    @property
    def params(self):
        return lm.MixtureParams(WEIGHTS, self.components)

    def draw(self, rows=ROWS, missing=0.0, seed=0):
        """The rows, their components, and the keyword arguments that go with them."""
        rng = np.random.default_rng(seed)
        extra = {"covariates": exact32(rng.normal(3, 2, (rows, 2)))} if self.family._uses_covariates else {}
        x, labels = self.model.sample(jax.random.key(seed), self.params, rows, **extra)
        gaps = rng.random((rows, 1 if self.whole_rows else 4)) < missing
        return np.where(gaps, np.nan, np.float64(x)), np.asarray(labels), extra

    def log_joint(self, params, x, covariates=None):
        params = jax.tree.map(np.float64, params)
        joint = np.tile(np.log(params.weights), (len(x), 1))
        for j in range(2):
            own = jax.tree.map(lambda leaf, j=j: leaf[j], params.components)
            for i, row in enumerate(x):
                if (seen := ~np.isnan(row)).any():
                    joint[i, j] += self.density(
                        own, row[seen], seen, None if covariates is None else covariates[i]
                    )
        return joint

    def log_prob(self, params, x, covariates=None):
        return logsumexp(self.log_joint(params, x, covariates), axis=1)


def matrix(covariance):
    if isinstance(covariance, lm.LowRankCovariances):
        return covariance.loadings @ covariance.loadings.T + np.diag(covariance.noise)
    return covariance if covariance.ndim == 2 else covariance * np.eye(4)


def gaussian(own, x, seen, _):
    return stats.multivariate_normal.logpdf(x, own.means[seen], matrix(own.covariances)[np.ix_(seen, seen)])


def student(own, x, seen, _):
    return stats.multivariate_t.logpdf(x, own.locations[seen], matrix(own.scales)[np.ix_(seen, seen)], own.df)


def bernoulli(own, x, seen, _):
    return stats.bernoulli.logpmf(x, own.probs[seen]).sum()


def categorical(own, x, seen, _):
    return np.log(own.probs[seen, x.astype(int)]).sum()


def poisson(own, x, seen, _):
    return stats.poisson.logpmf(x, own.rates[seen]).sum()


def multinomial(own, x, *_):
    return stats.multinomial.logpmf(x, x.sum(), own.probs / own.probs.sum())


def direction(own, x, *_):
    mean = own.directions / np.linalg.norm(own.directions)
    return stats.vonmises_fisher.logpdf(x / np.linalg.norm(x), mean, own.concentrations)


def regression(own, x, seen, covariates):
    means = own.intercepts + own.coefficients @ covariates
    return stats.norm.logpdf(x, means[seen], np.sqrt(own.variances[seen])).sum()


def mixed(own, x, seen, _):
    row = np.full(4, np.nan)
    row[seen] = x
    parts = zip(([3, 0], [1], [2]), (gaussian, poisson, categorical), own, strict=True)
    return sum(f(part, row[at][seen[at]], seen[at], None) for at, f, part in parts if seen[at].any())


def student_params(scales):
    return lm.StudentTParams(2 * MEANS, scales, np.array([3.0, 6.0]))


CASES = {
    "full": Case(lm.Gaussian("full"), lm.GaussianParams(MEANS, FULL), gaussian),
    "diag": Case(lm.Gaussian("diag"), lm.GaussianParams(MEANS, VARIANCES), gaussian),
    "low rank": Case(lm.Gaussian(lm.LowRank(1)), lm.GaussianParams(MEANS, LOW_RANK), gaussian),
    "t": Case(lm.StudentT(), student_params(FULL), student),
    "t diag": Case(lm.StudentT("diag", df=[3, 6]), student_params(VARIANCES), student),
    "t low rank": Case(lm.StudentT(lm.LowRank(1)), student_params(LOW_RANK), student),
    "bernoulli": Case(lm.Bernoulli(), lm.BernoulliParams(PROBS), bernoulli),
    "categorical": Case(lm.Categorical([2, 3, 3, 2]), lm.CategoricalParams(TABLES), categorical),
    "poisson": Case(lm.Poisson(), lm.PoissonParams(RATES), poisson),
    "multinomial": Case(lm.Multinomial(trials=20), lm.MultinomialParams(SHARES), multinomial, True),
    "direction": Case(
        lm.VonMisesFisher(), lm.VonMisesFisherParams(DIRECTIONS, np.array([5.0, 40])), direction, True
    ),
    "regression": Case(lm.LinearRegression(), LINES, regression),
    "product": Case(
        lm.Product([([3, 0], lm.Gaussian()), (1, lm.Poisson()), (slice(2, 3), lm.Categorical(3))]),
        (
            lm.GaussianParams(MEANS[:, :2], FULL[:, :2, :2]),
            lm.PoissonParams(RATES[:, :1]),
            lm.CategoricalParams(TABLES[:, 1:2]),
        ),
        mixed,
    ),
}
