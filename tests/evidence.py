"""Closed-form evidence of conjugate models in float64, from the textbook formulas."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaln, gammaln, logsumexp, multigammaln

import latentmix as lm
from tests.cases import CASES

MEAN, SHRINKAGE, DOF = np.array([1.0, 0, 3, 2]), 0.3, 5.5
SCALE = np.diag([2.0, 3, 1, 4]) + 0.5
NIW = lm.NormalInverseWishart(MEAN, SHRINKAGE, DOF, SCALE)
A, B, SHAPE, RATE, ALPHA = (
    np.array([0.5, 1, 2, 3]),
    1.5,
    np.array([0.5, 2, 1, 9]),
    0.25,
    np.array([0.7, 2, 1, 3]),
)


def gaussian(covariance, groups, at=slice(None)):
    """Of rows in known components."""
    mean, scale = MEAN[at], SCALE[at][:, at]
    d, total, scatters = len(mean), 0.0, []
    for x in groups:
        n, centre = len(x), x.sum(0) / max(len(x), 1)
        shift = SHRINKAGE * n / (SHRINKAGE + n) * np.outer(centre - mean, centre - mean)
        scatters.append((n, (x - centre).T @ (x - centre) + shift))
        total += d / 2 * np.log(SHRINKAGE / (SHRINKAGE + n)) - n * d / 2 * np.log(np.pi)

    def wishart(n, scatter, prior):
        def normaliser(dof, matrix):
            return multigammaln(dof / 2, len(matrix)) - dof / 2 * np.linalg.slogdet(matrix)[1]

        return normaliser(DOF + n, np.atleast_2d(prior + scatter)) - normaliser(DOF, np.atleast_2d(prior))

    if covariance in ("tied", "EEI", "EII"):
        scatters = [tuple(map(sum, zip(*scatters, strict=True)))]
    for n, scatter in scatters:
        if covariance in ("full", "tied"):
            total += wishart(n, scatter, scale)
        elif covariance in ("diag", "EEI"):
            total += sum(wishart(n, scatter[j, j], scale[j, j]) for j in range(d))
        else:
            total += wishart(n * d, np.trace(scatter), np.trace(scale) / d)
    return total


def sequence(tallies, alpha):
    """The probability of one order of outcomes under a Dirichlet."""
    return (
        (gammaln(alpha + tallies) - gammaln(alpha)).sum()
        - gammaln((alpha + tallies).sum())
        + gammaln(alpha.sum())
    )


def bernoulli(x):
    return (betaln(A + (x == 1).sum(0), B + (x == 0).sum(0)) - betaln(A, B)).sum()


def categorical(x, sizes=(2, 3, 3, 2)):
    return sum(sequence((x[:, j, None] == np.arange(n)).sum(0), ALPHA[:n]) for j, n in enumerate(sizes))


def multinomial(x):
    return sequence(x.sum(0), ALPHA) + gammaln(x.sum(1) + 1).sum() - gammaln(x + 1).sum()


def poisson(x, shape=SHAPE):
    shapes, rates = shape + np.nansum(x, 0), RATE + (x == x).sum(0)
    of_priors = shape * np.log(RATE) - gammaln(shape)
    return (of_priors + gammaln(shapes) - shapes * np.log(rates)).sum() - np.nansum(gammaln(x + 1))


def product(groups):
    of_others = sum(poisson(x[:, 1:2], 2.0) + categorical(x[:, 2:3], [3]) for x in groups)
    return gaussian("full", [x[:, [3, 0]] for x in groups], [3, 0]) + of_others


class Conjugate(NamedTuple):
    family: Any
    data: str
    evidence: Callable
    """From the rows of each component."""

    def model(self, k, weights_prior=None):
        return lm.Variational(lm.Mixture(self.family, k, weights_prior))

    def draw(self, *arguments, **options):
        return CASES[self.data].draw(*arguments, **options)[:2]

    def enumerated(self, x, of_counts):
        """At k = 2, over every partition. `of_counts` gives a partition's log prior."""
        partitions = map(np.array, itertools.product([False, True], repeat=len(x)))
        return logsumexp(
            [self.evidence([x[~z], x[z]]) + of_counts(np.array([(~z).sum(), z.sum()])) for z in partitions]
        )


def each(evidence):
    return lambda groups: sum(map(evidence, groups))


PARTS = [
    (
        [3, 0],
        lm.Gaussian(prior=lm.NormalInverseWishart(MEAN[[3, 0]], SHRINKAGE, DOF, SCALE[[3, 0]][:, [3, 0]])),
    ),
    (1, lm.Poisson(lm.Gamma(2.0, RATE))),
    (2, lm.Categorical(3, lm.Dirichlet(ALPHA[:3]))),
]
CONJUGATES = {
    **{
        name: Conjugate(lm.Gaussian(name, NIW), "full", lambda groups, name=name: gaussian(name, groups))
        for name in ("full", "tied", "diag", "spherical", "EEI")
    },
    "bernoulli": Conjugate(lm.Bernoulli(lm.Beta(A, B)), "bernoulli", each(bernoulli)),
    "categorical": Conjugate(
        lm.Categorical([2, 3, 3, 2], lm.Dirichlet(ALPHA[:3])), "categorical", each(categorical)
    ),
    "multinomial": Conjugate(lm.Multinomial(lm.Dirichlet(ALPHA), 20), "multinomial", each(multinomial)),
    "poisson": Conjugate(lm.Poisson(lm.Gamma(SHAPE, RATE)), "poisson", each(poisson)),
    "product": Conjugate(lm.Product(PARTS), "product", product),
}
