"""The default search ends at least as high as EM from the true partition, where plain starts do not."""

import jax
import numpy as np
import pytest

import latentmix as lm
from tests.helpers import KEY, assert_close, inertia, mixture, quiet_fit, warned_fit

pytestmark = pytest.mark.slow


def assert_reaches_the_truth(model, x, labels, fit=None):
    fit = fit or quiet_fit(model, x)
    assert fit.objective > quiet_fit(model, x, init_labels=labels).objective - 1


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_rare_narrow_component_that_the_sample_cannot_show(transform):
    rng, model = np.random.default_rng(1), mixture("diag", 3)
    labels = rng.permutation(np.repeat([0, 1, 2], [70_000, 50_000, 80]))
    means, deviations = np.array([[0, 0, 0, 0], [5, 5, 0, 0], [0, 0, 2, -2]]), np.array([1, 1.5, 0.05])
    x = means[labels] + deviations[labels, None] * rng.normal(size=(len(labels), 4))
    assert_reaches_the_truth(model, x, labels, transform(lambda x: quiet_fit(model, x))(x))


def test_a_short_spell_in_a_long_series():
    rng = np.random.default_rng(1)
    states = np.cumsum(rng.random(60_000) < 0.03) % 2
    states[41_000:41_060] = 2
    x = rng.poisson(np.array([2, 8, 25])[states])
    assert_reaches_the_truth(lm.HMM(lm.Poisson(), 3), x, states)


def test_a_quiet_spell_whose_steps_are_each_ordinary():
    rng = np.random.default_rng(0)
    states, first = np.cumsum(rng.random(60_000) < 0.02) % 2, rng.integers(59_800)
    states[first : first + 200] = 2
    x = rng.normal(np.array([0, 3, 1.5])[states], np.array([1, 1, 0.15])[states])
    assert_reaches_the_truth(lm.HMM(lm.Gaussian("diag"), 3), x, states)


def test_a_faint_clump_inside_a_large_component():
    rng = np.random.default_rng(1)
    labels = rng.permutation(np.repeat([0, 1, 2], [50_000, 50_000, 150]))
    x = rng.normal(np.array([[0, 0], [6, 0], [0, 1.5]])[labels], np.array([1, 1, 0.03])[labels, None])
    assert_reaches_the_truth(mixture(), x, labels)


def unequal_clusters(seed=1):
    rng = np.random.default_rng(seed)
    shares = rng.lognormal(size=80)
    labels = np.append(np.arange(1600) % 80, rng.choice(80, 18_400, p=shares / shares.sum()))
    return rng.normal(4 * rng.normal(size=(80, 10))[labels]), labels


def test_many_clusters_that_each_need_a_move():
    assert_reaches_the_truth(mixture("diag", 80), *unequal_clusters())


def test_k_means_finds_small_clusters_beside_large_ones():
    model = lm.KMeans(80)
    for x, labels in map(unequal_clusters, [1, 2, 3]):
        from_truth = -quiet_fit(model, x, init_labels=labels).objective
        for key in map(jax.random.key, range(4)):
            assert -quiet_fit(model, x, key).objective < 1.001 * from_truth


def test_a_narrow_component_among_gaps():
    rng = np.random.default_rng(1)
    labels = rng.choice(3, 2000, p=[0.6, 0.37, 0.03])
    x = np.array([0, 6, 0.5])[labels, None] + np.array([1, 1, 0.02])[labels, None] * rng.normal(
        size=(2000, 3)
    )
    x[rng.random(x.shape) < 0.4] = np.nan
    assert_reaches_the_truth(mixture("diag", 3), x, labels)


def test_wide_rows_that_em_would_leave_in_their_first_partition():
    rng, labels = np.random.default_rng(1), np.arange(240) % 3
    probs = np.clip(0.1 * np.exp(0.35 * rng.normal(size=(3, 4000))), 0, 1)
    assert_reaches_the_truth(lm.Mixture(lm.Bernoulli(), 3), rng.random((240, 4000)) < probs[labels], labels)


def test_a_large_fit_stops_once_it_is_level_and_raises_no_doubt():
    x, model = np.random.default_rng(1).normal(size=(20_000, 16)), lm.KMeans(128)
    fit, text = warned_fit(model, x)
    to_the_end = lm.fit(KEY, model, x, init=fit.params, tol=1e-9)
    assert fit.converged
    assert not text
    assert fit.n_iter < to_the_end.n_iter
    assert_close(-fit.objective, inertia(fit.params.centers, x))
    assert to_the_end.objective - fit.objective < 5e-3 * -fit.objective


def test_large_fits_under_vmap_are_those_of_a_loop():
    slices, keys = np.random.default_rng(1).normal(size=(2, 6000, 16)), jax.random.split(KEY, 2)

    def centers(key, x):
        return quiet_fit(lm.KMeans(256), x, key).params.centers

    for key, x, found in zip(keys, slices, jax.jit(jax.vmap(centers))(keys, slices), strict=True):
        assert_close(inertia(found, x), inertia(centers(key, x), x), rtol=1e-3)
