import jax
import numpy as np
import pytest

import latentmix as lm
from tests import helpers
from tests.helpers import assert_close, clusters, mixture, random_params

X, LABELS = clusters(gap=2.0)
MODEL = mixture()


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
