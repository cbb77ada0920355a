"""The fast kernels, and the guard that decides when they may be used."""

import math
import re

import jax
import numpy as np
import pytest

import latentmix as lm
from latentmix.fitting.plan import make_plan
from tests import helpers
from tests.families.test_custom import Correlated
from tests.helpers import COVARIANCES, KEY, assert_close, clusters, exact32, mixture, random_params

ROWS = 250_003
WEIGHTS = exact32(np.random.default_rng(0).uniform(0, 2, ROWS))


def step(model, params, x):
    assert make_plan(model, *x.shape, restarts=1).try_fast
    objective, statistics = lm.e_step(model, params, x, weights=WEIGHTS)
    return float(objective), lm.m_step(model, statistics)


@pytest.mark.parametrize("covariance", COVARIANCES)
@pytest.mark.parametrize(("gap", "offset"), [(2, 0), (2, 1e3), (1e4, 0)])
def test_a_step_is_accurate_near_and_far(covariance, gap, offset):
    x, labels = clusters(gap=gap, rows=ROWS)
    x = exact32(x + offset)
    means = exact32(helpers.labelled_params("diag", x, labels).components.means + 0.25)
    params = random_params(covariance)
    params = params._replace(components=params.components._replace(means=means))
    objective, stepped = step(mixture(covariance), params, x)
    assert objective == pytest.approx(WEIGHTS @ helpers.log_prob(covariance, params, x), rel=2e-6)
    assert_close(stepped, helpers.em_step(covariance, params, x, WEIGHTS), 2e-5, 2e-5)


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_a_step_that_becomes_unsafe_is_redone(covariance):
    """Wide components pass the guard going in. The narrow ones that come out do not."""
    x, labels = clusters(gap=1e3, rows=ROWS)
    weights, (means, covariances) = helpers.labelled_params(covariance, x, labels)
    wide = lm.MixtureParams(weights, lm.GaussianParams(exact32(means), covariances * 100**2))
    assert_close(
        step(mixture(covariance), wide, x)[1], helpers.em_step(covariance, wide, x, WEIGHTS), 1e-4, 1e-4
    )


@pytest.mark.parametrize(("gap", "k"), [(2, 8), (1e4, 8), (2, 67)])
def test_a_lloyd_step_is_accurate_near_and_far(gap, k):
    x = clusters(gap=gap, rows=ROWS)[0]
    centers = x[:k]
    distances = ((x[:, None] - centers) ** 2).sum(2)
    members = np.eye(k)[distances.argmin(1)] * WEIGHTS[:, None]
    objective, stepped = step(lm.KMeans(k), lm.KMeansParams(centers), x)
    assert objective == pytest.approx(-WEIGHTS @ distances.min(1), rel=2e-6)
    assert_close(stepped.centers, members.T @ x / members.sum(0)[:, None], 1e-6, 2e-4)


@pytest.mark.parametrize("model", [*map(mixture, COVARIANCES), lm.KMeans(8)], ids=str)
def test_the_program_for_cuda_has_exact_products_and_no_whole_posterior(model):
    check_program_for_cuda(lambda x: jax.tree.leaves(lm.fit(KEY, model, x)), model.k)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [mixture("VVE", 5), mixture(lm.LowRank(1), 5), lm.Variational(mixture(k=5)), lm.Mixture(Correlated(), 5)],
    ids=["axes", "low rank", "variational", "own"],
)
def test_so_have_optimizers_and_gradients(model):
    def objective(x):
        return lm.fit(KEY, model, x, method=lm.GeneralizedEM()).log_prob(x[:2]).sum()

    check_program_for_cuda(jax.grad(objective), 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [lm.HMM(lm.Gaussian(), 7, parallel=p) for p in (False, True)] + [lm.LinearGaussianSSM(3)],
    ids=str,
)
def test_so_have_models_of_sequences_and_no_table_of_transitions_for_each_step(model):
    def use(x):
        fit = lm.fit(KEY, model, x, restarts=1)
        return fit.filter(x), fit.predict(x), fit.sample_posterior(KEY, x, 1), fit.forecast(x, 2)

    shapes = re.findall(r"tensor<((?:\d+x)+)", program_for_cuda(use, 100_003))
    if isinstance(model, lm.HMM) and not model.parallel:
        assert max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes) < 100_003 * 7 * 7 / 2


def program_for_cuda(function, rows):
    exported = jax.export.export(jax.jit(function), platforms=["cuda"])(
        jax.ShapeDtypeStruct((rows, 2), "float32")
    )
    lines = exported.mlir_module().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line or "stablehlo.convolution" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    return "\n".join(lines)


def check_program_for_cuda(function, k):
    rows = 1_000_003
    text = program_for_cuda(function, rows)
    assert f"{rows}x2x" in text
    assert f"{k}x{rows}x" not in text
    assert f"{rows}x{k}x" not in text
    assert "callback" not in text


def test_scoring_many_rows_needs_little_beyond_its_result():
    model, params = mixture(k=64), random_params("full", k=64)
    x = jax.ShapeDtypeStruct((10**7, 3), "float32")
    for method in model.predict, model.log_prob, model.posterior:
        memory = jax.jit(method).lower(params, x).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 10**7 * 64 * 4 / 2


def test_blocked_scores_match_the_formula():
    x, params = clusters(gap=2, rows=ROWS)[0], random_params("full")
    assert_close(mixture().log_prob(params, x), helpers.log_prob("full", params, x))
