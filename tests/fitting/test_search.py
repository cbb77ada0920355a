"""The default search: its moves, its use of a sample, and what it reports."""

import jax
import numpy as np
import pytest
from sklearn.datasets import load_wine

import latentmix as lm
from latentmix.fitting.plan import make_plan
from tests.helpers import (
    KEY,
    assert_close,
    clusters,
    inertia,
    labelled_params,
    log_prob,
    mixture,
    quiet_fit,
    warned_fit,
)

ROWS = 40_000


def test_agreeing_starts_are_counted_and_a_lone_best_is_doubted():
    fit = lm.fit(KEY, mixture(), clusters()[0])
    assert fit.n_best_starts == np.sum(np.abs(fit.restart_objectives - fit.objective) < 0.5) > 8
    assert f"reached by {fit.n_best_starts}" in repr(fit)

    fit, text = warned_fit(mixture("diag", 12), np.random.default_rng(0).random((600, 3)), restarts=6)
    assert fit.n_best_starts == 1
    assert "only one of 6 starts" in text


@pytest.mark.slow
def test_swaps_find_every_cluster_of_a_grid_that_restarts_miss():
    rng = np.random.default_rng(0)
    centres = 4.5 * np.stack(np.divmod(np.arange(64), 8), axis=1)
    x = np.repeat(centres, 20, 0) + rng.normal(size=(1280, 2))
    best = -lm.fit(KEY, lm.KMeans(64), x, init=lm.KMeansParams(centres)).objective
    assert -quiet_fit(lm.KMeans(64), x, restarts=8).objective > 1.01 * best
    assert inertia(quiet_fit(lm.KMeans(64), x).params.centers, x) < 1.002 * best


@pytest.mark.slow
def test_a_component_on_one_ordinary_row_does_not_win_by_its_floor():
    for seed in range(3):
        fit = quiet_fit(mixture("diag", 6), load_wine().data, jax.random.key(seed))
        assert fit.diagnostics.effective_counts.min() > 5
        assert fit.log_likelihood > -3062


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_large_data_is_explored_on_a_sample_and_finished_on_all_rows(transform):
    model, (x, labels) = mixture("diag", 4), clusters(gap=3, rows=ROWS)
    x[:20], labels[:20] = x[:20] + 50, 3
    assert make_plan(model, *x.shape, None).sample_operations
    fit = transform(lambda x: lm.fit(KEY, model, x))(x)
    polished = lm.fit(KEY, model, x, init=labelled_params("diag", x, labels))
    assert fit.converged
    assert_close(fit.objective, log_prob("diag", polished.params, x).sum(), rtol=2e-6)
    assert_close((fit.trace[-1], fit.restart_objectives.max()), (fit.objective, fit.objective))


@pytest.mark.slow
def test_a_long_sequence_is_explored_in_stretches():
    model, rng = lm.HMM(lm.Poisson(), 3), np.random.default_rng(0)
    # The third state appears only at the end.
    states = np.where(np.arange(ROWS) < 0.9 * ROWS, np.cumsum(rng.random(ROWS) < 0.05) % 2, 2)
    x = rng.poisson(np.array([2, 6, 12])[states]).astype(float)
    x[rng.random(ROWS) < 0.05] = np.nan
    fit = lm.fit(KEY, model, x)
    assert fit.objective > quiet_fit(model, x, init_labels=states).objective - 0.1


@pytest.mark.slow
def test_a_long_one_way_chain_gets_its_states_in_order():
    model, states = (
        lm.HMM(lm.Gaussian("diag"), 3, np.triu(np.ones((3, 3)))),
        np.repeat([0, 1, 2], [1000, 50_000, 9000]),
    )
    x = states + np.random.default_rng(0).normal(size=len(states))
    assert_close(quiet_fit(model, x).params.emissions.means[:, 0], np.arange(3), atol=0.1)
