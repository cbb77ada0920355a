"""`fit` under `jit` and `vmap`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import latentmix as lm
from tests.helpers import KEY, assert_close, clusters, mixture, random_params

X = clusters(gap=2.0)[0]


@pytest.fixture(scope="module")
def jitted_fit():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def fit(key, model, x, weights):
        return lm.fit(key, model, x, weights=weights)

    return fit


@pytest.mark.parametrize("seed", range(3))
def test_jit_equals_eager(jitted_fit, seed):
    x, key = clusters(seed, gap=1.5)[0], jax.random.key(seed)
    eager, compiled = lm.fit(key, mixture(), x), jitted_fit(key, mixture(), x, np.ones(600))
    assert_close(compiled.restart_objectives, eager.restart_objectives, 1e-4)
    assert_close(np.sort(compiled.params.weights), np.sort(eager.params.weights), atol=2e-3)
    assert_close((compiled.objective, compiled.trace[-1]), (eager.objective, eager.objective))
    assert compiled.converged
    assert jax.tree.structure(compiled) == jax.tree.structure(eager)
    chex.assert_trees_all_equal_shapes_and_dtypes(compiled, eager)


@pytest.mark.parametrize(
    ("cell", "weight", "others"),
    [(1e30, 1, 1), (0, 1e-37, 1e-37), (np.inf, 1, 1), (0, -1, 1), (0, np.nan, 1), (0, 0, 0), (0, 1, 0)],
)
def test_bad_values_under_jit_are_reported_as_data(jitted_fit, cell, weight, others):
    x, weights = X.copy(), np.full(600, float(others))
    x[5, 1], weights[5] = cell, weight
    fit = jitted_fit(KEY, mixture(), x, weights)
    assert fit.diagnostics.invalid_input
    assert not fit.converged
    assert np.isnan(fit.objective)
    assert np.isnan(fit.params.components.means).all()
    assert "invalid" in str(fit)


def test_constant_data_inside_jit_is_still_checked():
    x = jnp.asarray(X).at[3, 1].set(jnp.inf)
    with pytest.raises(ValueError, match="row 3, column 1"):
        jax.jit(lambda key: lm.fit(key, mixture(), x))(KEY)


@pytest.mark.slow
def test_vmap_over_starting_parameters():
    starts = [random_params("diag", seed) for seed in range(3)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
    fits = jax.vmap(lambda start: lm.fit(KEY, mixture("diag"), X, init=start))(stacked)
    for index, start in enumerate(starts):
        assert_close(fits.objective[index], lm.fit(KEY, mixture("diag"), X, init=start).objective)


@pytest.mark.parametrize("model", [mixture(k=2), lm.KMeans(2)], ids=str)
@pytest.mark.slow
def test_500_padded_groups_are_one_call(model):
    rng = np.random.default_rng(0)
    sizes = rng.integers(40, 65, size=500)
    present = np.arange(64) < sizes[:, None]
    x = rng.normal(size=(500, 64, 2)) + 12.0 * (np.arange(64) % 2)[:, None] + rng.normal(0, 50, (500, 1, 2))
    x[~present] = np.nan
    keys = jax.random.split(KEY, 500)

    fits = jax.jit(jax.vmap(lambda key, x, w: lm.fit(key, model, x, weights=w, restarts=2)))(keys, x, present)
    assert fits.converged.all()
    assert_close(np.sort(fits.diagnostics.effective_counts), np.transpose([sizes // 2, (sizes + 1) // 2]))
    for group in 0, 499:
        alone = lm.fit(keys[group], model, x[group, : sizes[group]], restarts=2)
        assert_close(fits.objective[group], alone.objective, 1e-4)
    labels = jax.vmap(lm.Fit.predict)(fits, x[:, :2])
    assert (labels[:, 0] != labels[:, 1]).all()
    assert "500 converged" in str(fits)
    with pytest.raises(ValueError, match="batch"):
        fits.predict(x[0, :2])
