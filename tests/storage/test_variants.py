"""Every setting that changes a fit's structure. The fits are only traced, and filled with any numbers."""

import jax
import numpy as np
import pytest

import latentmix as lm
from latentmix.families.gaussian.spectra import CODES as COVARIANCES
from tests.helpers import KEY
from tests.storage.cases import CODES, COUNTS, GAPS, REAL, SPECIES, Case, assert_identical, mixture

NORMAL = lm.NormalInverseWishart
HOLED_COUNTS, HOLED_CODES = (np.where(np.isnan(GAPS), np.nan, x) for x in (COUNTS, CODES))
NO_OFFSET = lm.LinearGaussianSSMParams(np.zeros(1), *[np.eye(1)] * 3, np.ones((4, 1)), np.eye(4), None)
NESTED = lm.Product(
    [([0, 1], lm.Product([(0, lm.Poisson()), (1, lm.StudentT())])), ([2, 3], lm.LinearRegression())]
)
VARIANTS = [
    *(Case(mixture(lm.Gaussian(code, NORMAL())), REAL) for code in COVARIANCES),
    *(Case(mixture(lm.StudentT(kind, [3, 4], 0.1)), GAPS) for kind in ("full", "spherical", lm.LowRank(2))),
    *(
        Case(lm.Variational(mixture(lm.Gaussian(kind, NORMAL(np.ones(4), 1, 9, 2.0)))), GAPS)
        for kind in ("full", "tied", "diag", "spherical")
    ),
    *(
        Case(lm.Variational(mixture(family)), HOLED_CODES % 2)
        for family in (lm.Bernoulli(), lm.Categorical())
    ),
    Case(lm.Variational(mixture(lm.Multinomial())), COUNTS),
    Case(mixture(lm.Gaussian(lm.LowRank(2)), drop_below=0.1), GAPS, {"labels": SPECIES - 1}),
    Case(mixture(lm.Categorical([3, 4, 3, 5], lm.Dirichlet(np.full(5, 2)))), HOLED_CODES),
    Case(mixture(NESTED), HOLED_COUNTS, {"covariates": REAL[:, :3]}),
    Case(lm.HMM(lm.Poisson(), 3, None, lm.Dirichlet(2), lm.Dirichlet(np.eye(3) + 1), True), HOLED_COUNTS),
    Case(lm.KMeans(3), REAL, {"weights": SPECIES}),
    Case(lm.LinearGaussianSSM(1), GAPS, options={"init": NO_OFFSET, "fixed": ["emission_matrix"]}),
    Case(lm.FactorAnalysis(2), GAPS),
    Case(lm.LDA(3, [1, 2, 3], 0.5, learn_concentration=True), COUNTS),
    *(Case(lm.ItemResponse(kind), HOLED_CODES % 2) for kind in ("rasch", "2pl")),
    Case(lm.VAE(2, "poisson", (3, 2)), HOLED_COUNTS),
    Case(lm.VAE(2, shared_noise=True), REAL),
]


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(VARIANTS)), ids=lambda index: repr(VARIANTS[index].model)[:70])
def test_a_variant_survives(index, tmp_path):
    case, rng = VARIANTS[index], np.random.default_rng(0)

    def filled(leaf):
        return np.asarray(1 + rng.random(leaf.shape), leaf.dtype)

    with jax.enable_x64(index % 2 == 1):
        fit = jax.eval_shape(lambda: lm.fit(KEY, case.model, case.x, **case.arguments))
        fit = jax.tree.map(filled, fit)
        lm.save(tmp_path / "fit.npz", fit)
        assert_identical(lm.load(tmp_path / "fit.npz", model=case.model), fit)
