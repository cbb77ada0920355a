"""The fast kernels, and the guard that decides when they may be used."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import latentmix as lm
from latentmix.data.layout.rows import Rows
from latentmix.fitting.plan import make_plan
from latentmix.problem.guard import expect, needs_of
from tests import helpers
from tests.helpers import (
    COVARIANCES,
    assert_close,
    clusters,
    exact32,
    mixture,
    random_params,
    slow_except,
)

pytestmark = pytest.mark.thorough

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


def with_far_clusters(covariance, n_far):
    """Seven clusters, of which the last few are too far out for the fast kernel. One has only five rows."""
    rng = np.random.default_rng(0)
    centres = 2 * rng.normal(size=(7, 3)) + 1e4 * np.arange(7)[:, None] * (np.arange(7) >= 7 - n_far)[:, None]
    labels = np.where(np.arange(ROWS) < 5, 6, np.arange(ROWS) % 6)
    x = exact32(centres[labels] + rng.normal(size=(ROWS, 3)))
    params = random_params(covariance, k=7)
    return x, params._replace(components=params.components._replace(means=exact32(centres + 0.25)))


@pytest.mark.parametrize("covariance", slow_except(["tied", "diag"], COVARIANCES))
def test_a_step_is_accurate_with_any_number_of_components_on_the_exact_kernel(covariance):
    """Two of seven can be exceptions. With three, all take the exact kernel."""
    for n_far in range(4):
        x, params = with_far_clusters(covariance, n_far)
        objective, stepped = step(mixture(covariance, 7), params, x)
        assert objective == pytest.approx(WEIGHTS @ helpers.log_prob(covariance, params, x), rel=2e-6)
        assert_close(stepped, helpers.em_step(covariance, params, x, WEIGHTS), 1e-4, 1e-4)


def test_only_the_components_that_need_it_take_the_exact_kernel():
    x, params = with_far_clusters("diag", 2)
    fit = helpers.quiet_fit(mixture("diag", 7), x[:600], init=params, max_iter=1)
    assert needs_of(fit.model, fit.model._to_working(fit.params)).exact.tolist() == [False] * 5 + [True] * 2


FAMILIES = {
    "low rank": lm.Gaussian(lm.LowRank(1)),
    "student": lm.StudentT("diag"),
    "product": lm.Product([([0, 1], lm.Gaussian()), (2, lm.Poisson())]),
    "gaps": lm.Gaussian("diag"),
}


@pytest.mark.parametrize("name", slow_except(["gaps"], FAMILIES))
def test_each_restart_has_its_own_exceptions(name):
    """The guarded E-step against the exact one, with the components in another order in each lane."""
    model, (x, _) = lm.Mixture(FAMILIES[name], 7), with_far_clusters("diag", 2)
    x = x[:3000]
    x[:, 2] = np.random.default_rng(0).poisson(3, len(x))
    if name == "gaps":
        x[10::7, 1] = np.nan
    labels = np.where(np.arange(3000) < 5, 6, np.arange(3000) % 6)
    fit = helpers.quiet_fit(model, x, init_labels=labels, max_iter=1)
    model, rows = fit.model, Rows.unweighted(jnp.asarray(x.T, "float32"), gaps=int(name == "gaps"))
    orders = np.array([np.arange(7), np.arange(7)[::-1]])
    lanes = jax.vmap(model._to_working)(jax.tree.map(lambda leaf: leaf[orders], fit.params))

    def guarded(params):
        needs = needs_of(model, params)
        return needs.exact.sum(), expect(model, params, rows, model._em.fast.constant(rows), needs)

    counts, found = jax.jit(jax.vmap(guarded))(lanes)
    assert counts.tolist() == [2, 2]
    assert_close(
        found, jax.jit(jax.vmap(lambda params: model._expect(params, rows, False)))(lanes), 1e-4, 0.05
    )


def test_a_step_with_exceptions_has_a_gradient():
    x, params = with_far_clusters("diag", 2)
    means, variances = params.components

    def objective(means):
        return lm.e_step(
            mixture("diag", 7), params._replace(components=lm.GaussianParams(means, variances)), x
        )[0]

    resp = softmax(helpers.log_joint("diag", params, x), axis=1)
    expected = (resp.T @ x - resp.sum(0)[:, None] * means) / variances
    assert_close(jax.grad(objective)(jnp.asarray(means, "float32")), expected, 1e-3, 0.1)


@pytest.mark.parametrize(("gap", "k"), [(2, 8), (1e4, 8), (2, 67)])
def test_a_lloyd_step_is_accurate_near_and_far(gap, k):
    x = clusters(gap=gap, rows=ROWS)[0]
    centers = x[:k]
    distances = ((x[:, None] - centers) ** 2).sum(2)
    members = np.eye(k)[distances.argmin(1)] * WEIGHTS[:, None]
    objective, stepped = step(lm.KMeans(k), lm.KMeansParams(centers), x)
    assert objective == pytest.approx(-WEIGHTS @ distances.min(1), rel=2e-6)
    assert_close(stepped.centers, members.T @ x / members.sum(0)[:, None], 1e-6, 2e-4)


def test_scoring_many_rows_needs_little_beyond_its_result():
    model, params = mixture(k=64), random_params("full", k=64)
    x = jax.ShapeDtypeStruct((10**7, 3), "float32")
    for method in model.predict, model.log_prob, model.posterior:
        memory = jax.jit(method).lower(params, x).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 10**7 * 64 * 4 / 2


def test_blocked_scores_match_the_formula():
    x, params = clusters(gap=2, rows=ROWS)[0], random_params("full")
    assert_close(mixture().log_prob(params, x), helpers.log_prob("full", params, x))
