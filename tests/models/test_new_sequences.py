"""How a fit meets new sequences: where they start, and what one huge cell does to them."""

import jax
import numpy as np
import pytest

import latentmix as lm
from tests.helpers import KEY, assert_close, exact32, quiet_fit, warned_fit
from tests.sequences import dense, normal_hmm, smoothed_normal

pytestmark = pytest.mark.thorough

HMM, LEVEL = lm.HMM(lm.Gaussian("diag"), 2), lm.LinearGaussianSSM(1)
CHAIN = normal_hmm([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], [0, 4])
WALK = lm.LinearGaussianSSMParams([0.0], [[1.0]], [[1.0]], [[1.0]], [[1.0]], [[1.0]])
MATRICES = ["transition_matrix", "emission_matrix"]
NOISE = np.random.default_rng(0).normal(size=(2, 64, 1))
REGIMES = exact32(4.0 * (np.arange(64)[:, None] // 8 % 2) + NOISE[0])
LEVELS = exact32(np.cumsum(NOISE[1], 0) + 2 * NOISE[0])


def test_a_new_chain_starts_from_the_first_states_and_one_more_of_those_visited(tmp_path):
    fit, window = lm.fit(KEY, HMM, REGIMES, init=CHAIN), REGIMES[8:16]
    params = jax.tree.map(np.float64, fit.params)
    visited = smoothed_normal(params, REGIMES, [64]).marginals.mean(0)
    wide = params._replace(initial=(params.initial + visited) / 2)
    expected = smoothed_normal(wide, window, [8])
    assert params.initial[1] < 1e-6
    assert_close(fit.log_likelihood, smoothed_normal(params, REGIMES, [64]).log_probs)
    assert_close(HMM.log_prob(fit.params, window), smoothed_normal(params, window, [8]).log_probs)

    lm.save(tmp_path / "fit.npz", fit)
    for one in fit, lm.load(tmp_path / "fit.npz"):
        assert_close((one.log_prob(window), one.posterior(window)), expected[:2])
    assert_close(fit.filter_step(None, window[0])[1], smoothed_normal(wide, window[:1], [1]).log_probs)
    firsts = jax.vmap(lambda key: fit.sample(key, 1)[1][0])(jax.random.split(KEY, 4000))
    assert np.mean(firsts) == pytest.approx(wide.initial[1], abs=0.03)


def test_a_first_state_that_was_fixed_or_ruled_out_is_respected():
    for initial, fixed in ([1, 0], []), ([0.875, 0.125], ["initial"]):
        fit = lm.fit(KEY, HMM, REGIMES, init=CHAIN._replace(initial=np.float64(initial)), fixed=fixed)
        assert_close(fit.posterior([np.nan]), np.array([initial]))


def test_a_new_state_starts_from_the_moments_of_that_mixture():
    fit, window = lm.fit(KEY, LEVEL, LEVELS, init=WALK, fixed=MATRICES), LEVELS[-8:]
    params = jax.tree.map(np.float64, fit.params)
    means, variances = (leaf.ravel() for leaf in dense(params, LEVELS).marginals(slice(1)))
    mean = (params.initial_mean + means.mean()) / 2
    square = (params.initial_mean**2 + params.initial_covariance + np.mean(means**2 + variances)) / 2
    expected = dense(params._replace(initial_mean=mean, initial_covariance=square - mean**2), window)
    assert_close(fit.log_prob(window), expected.log_prob, 1e-4)
    assert_close(fit.posterior(window), expected.marginals(slice(1)), 1e-4)


def test_a_fixed_first_state_that_is_far_from_the_data_is_kept_and_named():
    known = [*MATRICES, "initial_mean", "initial_covariance"]
    fit, text = warned_fit(LEVEL, LEVELS + 1e4, init=WALK, fixed=known)
    assert "the first step is far from the fixed first state in column 0" in text
    assert_close(fit.posterior([np.nan]), (0, 1))
    assert "first step" not in warned_fit(LEVEL, LEVELS, init=WALK, fixed=known)[1]


@pytest.mark.parametrize(
    ("model", "params", "x"), [(LEVEL, WALK, LEVELS), (HMM, CHAIN, REGIMES)], ids=["state-space", "hmm"]
)
def test_a_huge_cell_spoils_its_own_step_alone(model, params, x):
    is_hit = np.arange(64) == 20
    huge, gap = (np.where(is_hit[:, None], value, x) for value in (1e20, np.nan))
    if model is HMM:
        expected = smoothed_normal(params, gap, [64]).marginals
    else:
        expected = dense(params, gap).marginals(slice(1))
    for found in model.posterior(params, huge), jax.jit(lambda x: model.posterior(params, x))(huge):
        assert all(np.isnan(leaf[20]).all() for leaf in jax.tree.leaves(found))
        assert_close(*jax.tree.map(lambda leaf: leaf[~is_hit], (found, expected)), 1e-4, 1e-4)
    assert np.isfinite(model.log_prob(params, huge, lengths=[32, 32])).tolist() == [False, True]

    belief, log_prob = model.filter_step(params, None, 1e20)
    assert log_prob == -np.inf
    assert np.isfinite(model.filter_step(params, belief, 1.0)[1])


@pytest.mark.slow
def test_a_variational_chain_survives_a_huge_cell_and_starts_anywhere():
    model = lm.Variational(lm.HMM(HMM.family, 2, initial_prior=lm.Dirichlet(1e-3)))
    fit = quiet_fit(model, REGIMES, restarts=1)
    path, spoiled = (np.asarray(fit.predict(np.r_[REGIMES[8:], [[value]]])) for value in (np.nan, 1e20))
    assert path[0] == fit.mean_params().emissions.means.argmax()
    assert spoiled.tolist() == [*path[:-1], -1]
