"""Restarts, weights and the result."""

import pickle

import jax
import numpy as np
import pytest
from sklearn.datasets import load_iris

import latentmix as lm
from tests import helpers
from tests.helpers import KEY, assert_close, clusters, mixture, quiet_fit

X, LABELS = clusters(gap=2.0)


def test_the_same_key_gives_the_same_fit_and_another_gives_other_starts():
    first, again, raw = (lm.fit(key, mixture(), X) for key in (KEY, KEY, jax.random.PRNGKey(0)))
    assert_close(first, again, 0, 0)
    assert_close(first, raw, 0, 0)
    assert (first.restart_objectives != lm.fit(jax.random.key(1), mixture(), X).restart_objectives).any()


def test_new_data_of_a_similar_size_and_new_options_compile_nothing(compilations):
    lm.fit(KEY, mixture(), X)
    compilations.clear()
    lm.fit(KEY, mixture(), clusters(seed=5, rows=590)[0], weights=np.full(590, 2), max_iter=77, tol=1e-4)
    assert compilations == []
    quiet_fit(mixture(), X[:5], init=helpers.random_params("full"))
    assert compilations


def test_rows_of_zero_weight_are_absent_from_the_starts_too():
    garbage = np.resize([np.nan, np.inf, -1e300, 0.0], (40, 3))
    places = np.arange(0, 560, 14)
    x, weights = np.insert(X[:560], places, garbage, axis=0), np.insert(np.ones(560), places, 0)
    options = {"max_iter": 3, "tol": 0}
    padded, clean = (
        quiet_fit(mixture(), x, weights=weights, **options),
        quiet_fit(mixture(), X[:560], **options),
    )
    assert_close((padded.restart_objectives, padded.bic), (clean.restart_objectives, clean.bic))


@pytest.mark.parametrize("scale", [1e-10, 1 / 600, 1e10])
def test_the_scale_of_the_weights_changes_only_totals(scale):
    plain, fit = lm.fit(KEY, mixture(), X), lm.fit(KEY, mixture(), X, weights=np.full(600, scale))
    assert float(fit.objective) / scale == pytest.approx(float(plain.objective), rel=1e-5)
    assert float(fit.diagnostics.effective_counts.sum()) == pytest.approx(600 * scale, rel=1e-5)


def test_a_partition_starts_at_its_labelled_fit():
    fit = quiet_fit(mixture(), X, init_labels=LABELS, max_iter=0)
    assert_close(fit.params, helpers.labelled_params("full", X, LABELS))
    assert fit.restart_objectives.shape == (1,)


@pytest.mark.slow
def test_a_spurious_optimum_loses_to_a_sound_one():
    x = load_iris().data
    fits = [lm.fit(jax.random.key(seed), mixture(), x, restarts=200) for seed in range(3)]
    for fit in fits:
        assert float(fit.log_likelihood) == pytest.approx(-180.185477, abs=0.02)
        better = fit.restart_objectives > fit.objective + 0.02
        assert fit.diagnostics.restart_spurious[better].all()
    assert max(fit.restart_objectives.max() for fit in fits) > -180


def test_a_spurious_component_is_flagged_when_there_is_no_other_start():
    x = X.copy()
    x[:4] = x[0]
    start = helpers.labelled_params("full", X, np.where(np.arange(600) < 4, 2, LABELS % 2))
    start.components.means[2], start.components.covariances[2] = x[0], 1e-4 * np.eye(3)
    fit, text = helpers.warned_fit(mixture(), x, init=start)
    assert fit.diagnostics.spurious.tolist() == [False, False, True]
    assert "spurious" in text


@pytest.mark.slow
def test_regrouping_stragglers_changes_no_restart():
    x = clusters(gap=1.5, rows=20_000, columns=8)[0]
    many, few = (quiet_fit(mixture(k=4), x, restarts=count, max_iter=300, tol=1e-4) for count in (70, 3))
    assert many.restart_objectives.shape == (70,)
    assert_close(many.restart_objectives[:3], few.restart_objectives, 2e-5)
    assert_close(many.trace[many.n_iter - 1], many.objective)
    assert np.diff(many.trace).min() > -1e-5 * abs(many.objective)


def test_the_members_agree_with_each_other():
    fit = lm.fit(KEY, mixture(), X)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(fit))
    assert fit.model == mixture()
    assert fit.n_parameters == 2 + 9 + 18
    assert_close(fit.log_prob(X).sum(), fit.log_likelihood)
    assert_close(fit.posterior(X).sum(0), fit.diagnostics.effective_counts)
    assert_close(fit.restart_objectives.max(), fit.objective)
    np.testing.assert_array_equal(fit.predict(X), fit.posterior(X).argmax(1))
    assert [part.shape for part in fit.sample(KEY, 5)] == [(5, 3), (5,)]
    assert_close(pickle.loads(pickle.dumps(fit)).log_prob(X), fit.log_prob(X), 0, 0)


def test_printing_gives_a_short_summary():
    fit = lm.fit(KEY, mixture(), X)
    lines = str(fit).splitlines()
    assert len(lines) < 20
    assert lines[7].split() == ["weights", *(f"{weight:.3f}" for weight in fit.params.weights)]
    assert lines[0] == "Fit of Mixture(family=Gaussian(covariance='full'), k=3)"
    assert f"{float(fit.log_likelihood):,.3f}" in lines[2]
    assert f"converged after {fit.n_iter} steps, best of 64 starts" in str(fit)


def test_one_column_and_one_component():
    fit = lm.fit(KEY, mixture("diag", k=1), X[:, 0], restarts=1)
    assert_close(fit.params, (1.0, X[:, 0].mean(), X[:, 0].var()))
    assert fit.log_prob([0.0, 1.0]).shape == (2,)


@pytest.mark.slow
def test_float32_data_stays_float32_with_x64_on(x64):
    fit = lm.fit(KEY, mixture(), np.float32(X), restarts=2)
    assert {leaf.dtype for leaf in jax.tree.leaves(fit) if leaf.dtype.kind == "f"} == {np.dtype("float32")}
    assert fit.log_prob(X).dtype == fit.sample(KEY, 5)[0].dtype == np.float32
