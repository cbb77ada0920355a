"""A mixture of every family, with its density from SciPy. All have two components and four columns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import stats
from scipy.special import gammaln, hyp1f1, logsumexp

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
LOG_LINES = exact32(np.log(RATES + 1)), LINES.coefficients / 8
SIZES = np.array([[2, 4, 0.5, 8], [3, 1, 2, 6]])
SHAPES = np.array([[4, 20, 0.75, 8], [12, 2, 3, 30]])
ZEROS = np.array([[0.25, 0.125, 0.25, 0.375], [0.125, 0.375, 0.25, 0.125]])
ANGLES = np.array([[3.0, 0, 1, -2], [0.5, 2, -1, -2.5]])
MATRICES = np.array([[[1, 0.5], [0.5, 2]], [[4, -1], [-1, 0.75]]])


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
        extra = (
            {"covariates": exact32(rng.normal(3, 2, (rows, 2)))} if self.model.family._uses_covariates else {}
        )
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


def linear(own, covariates):
    return own.intercepts + own.coefficients @ covariates


def correlated_regression(own, x, seen, covariates):
    means, scales = linear(own, covariates)[seen], own.scales[np.ix_(seen, seen)]
    return stats.multivariate_t.logpdf(x, means, scales, own.df)


def count_regression(own, x, seen, covariates):
    means, sizes = np.exp(linear(own, covariates))[seen], own.sizes[seen]
    return stats.nbinom.logpmf(x, sizes, sizes / (sizes + means)).sum()


def gamma_regression(own, x, seen, covariates):
    shapes = own.shapes[seen]
    return stats.gamma.logpdf(x, shapes, 0, np.exp(linear(own, covariates))[seen] / shapes).sum()


def mixed(own, x, seen, _):
    row = np.full(4, np.nan)
    row[seen] = x
    parts = zip(([3, 0], [1], [2]), (gaussian, poisson, categorical), own, strict=True)
    return sum(f(part, row[at][seen[at]], seen[at], None) for at, f, part in parts if seen[at].any())


def gamma(own, x, seen, _):
    return stats.gamma.logpdf(x, own.shapes[seen], scale=(own.means / own.shapes)[seen]).sum()


def log_normal(own, x, seen, _):
    return gaussian(lm.GaussianParams(*own), np.log(x), seen, None) - np.log(x).sum()


def beta(own, x, seen, _):
    means, total = own.means[seen], own.concentrations[seen]
    return stats.beta.logpdf(x, means * total, (1 - means) * total).sum()


def dirichlet(own, x, *_):
    return stats.dirichlet.logpdf(x / x.sum(), own.concentrations * own.means / own.means.sum())


def negative_binomial(own, x, seen, _):
    return stats.nbinom.logpmf(x, own.sizes[seen], (own.sizes / (own.sizes + own.means))[seen]).sum()


def binomial(own, x, seen, _):
    return stats.binom.logpmf(x, 10, own.probs[seen]).sum()


def von_mises(own, x, seen, _):
    return stats.vonmises.logpdf(x, own.concentrations[seen], own.means[seen]).sum()


def watson(own, x, *_):
    kappa, half = own.concentrations, len(x) / 2
    surface = np.log(2) + half * np.log(np.pi) - gammaln(half)
    return (
        kappa * (own.axes @ x) ** 2 / (x @ x) / (own.axes @ own.axes)
        - np.log(hyp1f1(0.5, half, kappa))
        - surface
    )


def wishart(own, x, *_):
    return stats.wishart.logpdf(x.reshape(own.means.shape), own.df, own.means / own.df)


def inflated_poisson(own, x, seen, _):
    zeros = own.zero_probs[seen]
    return np.log(zeros * (x == 0) + (1 - zeros) * stats.poisson.pmf(x, own.family.rates[seen])).sum()


def hurdle_gamma(own, x, seen, _):
    positive = seen.copy()
    positive[seen] = x > 0
    return stats.bernoulli.logpmf(x == 0, own.zero_probs[seen]).sum() + gamma(
        own.family, x[x > 0], positive, None
    )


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
    "t regression": Case(
        lm.Regression(lm.StudentT(df=6.0)),
        lm.RegressionParams(*LINES[:2], scales=FULL / 4, df=np.full(2, 6.0)),
        correlated_regression,
    ),
    "count regression": Case(
        lm.Regression(lm.NegativeBinomial()), lm.RegressionParams(*LOG_LINES, sizes=SIZES), count_regression
    ),
    "gamma regression": Case(
        lm.Regression(lm.GammaFamily()), lm.RegressionParams(*LOG_LINES, shapes=SHAPES), gamma_regression
    ),
    "gamma": Case(lm.GammaFamily(), lm.GammaFamilyParams(RATES, SHAPES), gamma),
    "log-normal": Case(lm.LogNormal(), lm.LogNormalParams(MEANS / 4, FULL / 16), log_normal),
    "beta": Case(lm.BetaFamily(), lm.BetaFamilyParams(PROBS, 8 + SHAPES), beta),
    "dirichlet": Case(
        lm.DirichletFamily(), lm.DirichletFamilyParams(SHARES, np.array([12.0, 40])), dirichlet, True
    ),
    "negative binomial": Case(
        lm.NegativeBinomial(), lm.NegativeBinomialParams(2 * RATES, SIZES), negative_binomial
    ),
    "binomial": Case(lm.Binomial(10), lm.BinomialParams(PROBS), binomial),
    "angles": Case(lm.VonMises(), lm.VonMisesParams(ANGLES, SIZES + 1), von_mises),
    "axes": Case(lm.Watson(), lm.WatsonParams(DIRECTIONS, np.array([-30.0, 20])), watson, True),
    "wishart": Case(lm.Wishart(), lm.WishartParams(MATRICES, np.array([6.0, 20])), wishart, True),
    "inflated": Case(
        lm.ZeroInflated(lm.Poisson()),
        lm.ZeroInflatedParams(ZEROS, lm.PoissonParams(RATES + 2)),
        inflated_poisson,
    ),
    "hurdle": Case(
        lm.ZeroInflated(lm.GammaFamily()),
        lm.ZeroInflatedParams(ZEROS, lm.GammaFamilyParams(RATES, SHAPES)),
        hurdle_gamma,
    ),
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


def mixture_of_gaussians(own, x, seen, _):
    each = [gaussian(lm.GaussianParams(*one), x, seen, None) for one in zip(*own.components, strict=True)]
    return logsumexp(each, b=own.weights)


# A `Regression` cannot be conditioned on some of its columns.
REGRESSIONS = [name for name, case in CASES.items() if isinstance(case.family, lm.Regression)]
CONDITIONED = [name for name, case in CASES.items() if not case.whole_rows and name not in REGRESSIONS]

# The parameters of these are not arrays with one row for each Gaussian or noise component.
NESTED = {
    "union": Case(
        lm.Union([(None, lm.Gaussian("diag")), (1, lm.Uniform())]),
        (lm.GaussianParams(MEANS[:1], VARIANCES[:1]), lm.UniformParams(MEANS[:1], np.full((1, 4), 16.0))),
        None,
    ),
    "mixture": Case(
        lm.Mixture(lm.Gaussian("diag"), 2),
        lm.MixtureParams(
            np.array([[0.5, 0.5], [0.25, 0.75]]),
            lm.GaussianParams(
                np.stack([4 * MEANS, 4 * MEANS + 4], 1), np.stack([VARIANCES, VARIANCES / 2], 1)
            ),
        ),
        mixture_of_gaussians,
    ),
}
