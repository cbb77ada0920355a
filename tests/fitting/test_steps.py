import jax
import jax.numpy as jnp
import numpy as np
import pytest

import latentmix as lm
from tests import helpers
from tests.cases import CASES
from tests.helpers import assert_close, clusters, mixture, quiet_fit, random_params, slow_except

X, LABELS = clusters(gap=2.0)
MODEL = mixture()
SPLITS = slice(40), slice(40, None), slice(None)
CODES = np.digitize(X, [-1, 1])
# The first part lacks an answer, and is constant in a column.
CODES[:40, 0] = 0
OTHERS = {
    "k-means": (X, lm.KMeans(3)),
    "variational": (X, lm.Variational(mixture("diag"))),
    "factors": (X, lm.FactorAnalysis(1)),
    "classes": (CODES, lm.Mixture(lm.Categorical(), 2)),
    "items": (CODES, lm.ItemResponse("graded")),
    "hmm": (X, lm.HMM(lm.Gaussian("diag"), 2)),
    "state space": (X, lm.LinearGaussianSSM(1)),
    "topics": (CODES + 1, lm.LDA(2)),
}


def test_a_loop_of_ones_own_under_jit_and_vmap():
    def run(params):
        def step(params, _):
            objective, statistics = lm.e_step(MODEL, params, X)
            return lm.m_step(MODEL, statistics), objective

        return jax.lax.scan(step, params, length=4)

    starts = [random_params("full", seed) for seed in range(2)]
    ends, objectives = jax.jit(jax.vmap(run))(jax.tree.map(lambda *leaves: np.stack(leaves), *starts))
    for index, params in enumerate(starts):
        for step in range(4):
            assert_close(objectives[index, step], helpers.log_prob("full", params, X).sum())
            params = helpers.em_step("full", params, X)
        assert_close(jax.tree.map(lambda leaf, i=index: leaf[i], ends), params, 1e-4, 1e-4)


def test_given_responsibilities_replace_the_posterior():
    rng = np.random.default_rng(0)
    resp, weights, params = rng.dirichlet(np.ones(3), 600), rng.integers(0, 3, 600), random_params("full")
    objective, statistics = lm.e_step(MODEL, params, X, weights=weights, responsibilities=resp)
    assert_close(objective, weights @ helpers.log_prob("full", params, X))
    assert_close(statistics.effective_counts, weights @ resp)
    assert_close(lm.m_step(MODEL, statistics), helpers.best_params("full", X, resp * weights[:, None]))


def test_misuse_is_named():
    params = random_params("full")
    result = lm.e_step(MODEL, params, X)
    with pytest.raises(TypeError, match="second result"):
        lm.m_step(MODEL, result)
    with pytest.raises(ValueError, match="same model"):
        lm.m_step(mixture("diag"), result[1])
    with pytest.raises(ValueError, match=r"responsibilities must have shape \(600, 3\)"):
        lm.e_step(MODEL, params, X, responsibilities=np.ones((3, 600)))
    with pytest.raises(ValueError, match="negative at row 0"):
        lm.e_step(MODEL, params, X, responsibilities=-np.eye(3)[LABELS])


def halves(name):
    """A model, its parameters, and the arguments of `e_step` for two unequal parts and for the whole."""
    if name in CASES:
        (x, _, extra), model, params = CASES[name].draw(missing=0.1), CASES[name].model, CASES[name].params
        parts = [jax.tree.map(lambda leaf, at=at: leaf[at], {"x": x, **extra}) for at in SPLITS]
        return model, params, parts
    x, model = OTHERS[name]
    # A fit's model holds its default priors, which would otherwise be read from each part.
    fit = quiet_fit(model, x, restarts=1, max_iter=0)
    if not isinstance(model, lm.HMM | lm.LinearGaussianSSM):
        return fit.model, fit.params, [{"x": x[at]} for at in SPLITS]
    lengths = [40], [560], [40, 560]
    return fit.model, fit.params, [{"x": x[at], "lengths": n} for at, n in zip(SPLITS, lengths, strict=True)]


@pytest.mark.parametrize("name", slow_except(["full"], [*CASES, *OTHERS]))
def test_statistics_add_up_leaf_by_leaf(name):
    model, params, parts = halves(name)
    first, second, whole = (lm.e_step(model, params, **part)[1] for part in parts)
    assert_close(lm.m_step(model, jax.tree.map(jnp.add, first, second)), lm.m_step(model, whole), 2e-4, 2e-4)


def test_parts_with_covariates_of_other_spreads_add_up_to_least_squares():
    rng, model = np.random.default_rng(0), lm.Mixture(lm.LinearRegression(), 1)
    covariates = rng.normal(size=(2, 40, 2)) * [[[1e-6, 1]], [[1e-5, 300]]]
    y = covariates @ [1e5, 0.01] + rng.normal(size=(2, 40))
    line = lm.LinearRegressionParams(np.zeros((1, 1)), np.zeros((1, 1, 2)), np.ones((1, 1)))
    params = lm.MixtureParams(np.ones(1), line)
    parts = [lm.e_step(model, params, y[part], covariates=covariates[part])[1] for part in range(2)]
    line = lm.m_step(model, jax.tree.map(jnp.add, *parts)).components
    known = np.linalg.lstsq(np.c_[np.ones(80), covariates.reshape(80, 2)], y.ravel())[0]
    assert_close(np.r_[line.intercepts[0], line.coefficients[0, 0]], known, 1e-4, 0)


def test_a_sum_of_many_parts_keeps_the_digits_of_its_parameters():
    x, params = helpers.exact32(X + 1e4), random_params("full")
    params = params._replace(components=params.components._replace(means=params.components.means + 1e4))
    params, parts = jax.tree.map(np.float32, params), np.float32(x).reshape(75, 8, 3)
    statistics = jax.vmap(lambda rows: lm.e_step(MODEL, params, rows)[1])(parts)
    total = jax.tree.map(lambda leaf: leaf.sum(0), statistics)
    assert_close(lm.m_step(MODEL, total), helpers.em_step("full", params, x), 0, 1e-3)
    assert_close(lm.m_step(MODEL, total, fixed=["weights"]).weights, params.weights, 0, 0)
