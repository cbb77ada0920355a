"""Weights as counts, or as relative weights that stand for Kish's effective number of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latentmix as lm
from latentmix.estimators import Estimator
from tests.helpers import KEY, assert_close, clusters, log_prob, mixture, slow_except

X, LABELS = clusters()
WEIGHTS = np.random.default_rng(0).lognormal(0, 0.7, len(X))
PRIOR = lm.NormalInverseWishart(mean=0.0, shrinkage=30.0)
WITH_PRIOR = lm.Mixture(lm.Gaussian("diag", prior=PRIOR), 3)


def effective_rows(weights):
    return weights.sum() ** 2 / (weights**2).sum()


def fitted(weights, model=WITH_PRIOR, x=X, **options):
    return lm.fit(KEY, model, x, weights=weights, init_labels=LABELS, **options)


def shrunk_means(rows):
    """The posterior mode, when each row counts this many times."""
    members = np.eye(3)[LABELS] * rows[:, None]
    return members.T @ X / (members.sum(0) + 30)[:, None]


@given(st.floats(-9, 9))
def test_relative_weights_stand_for_their_effective_number_at_any_scale(power):
    weights = WEIGHTS * 10**power
    fit, rows = fitted(weights), weights * effective_rows(weights) / weights.sum()
    assert_close(fit.params.components.means, shrunk_means(rows), 1e-4, 1e-4)
    scores = log_prob("diag", fit.params, X)
    np.testing.assert_allclose(fit.log_likelihood, weights @ scores, rtol=1e-5)
    np.testing.assert_allclose(fit.diagnostics.effective_counts, np.bincount(LABELS, weights), rtol=1e-4)
    np.testing.assert_allclose(fit.bic, -2 * rows @ scores + 20 * np.log(rows.sum()), rtol=1e-5)
    np.testing.assert_allclose(fit.aic, -2 * rows @ scores + 40, rtol=1e-5)


def test_whole_numbers_are_counts_and_weighting_says_otherwise():
    whole = np.ceil(WEIGHTS)
    for weights, weighting, rows in [
        (whole, "auto", whole),
        (whole, "relative", whole * effective_rows(whole) / whole.sum()),
        (WEIGHTS, "counts", WEIGHTS),
    ]:
        assert_close(
            fitted(weights, weighting=weighting).params.components.means, shrunk_means(rows), 1e-4, 1e-4
        )
    with pytest.raises(ValueError, match="weighting must be one of"):
        fitted(whole, weighting="frequency")


def test_the_objective_is_for_the_weights_as_given():
    model, weights = mixture("diag"), WEIGHTS / WEIGHTS.sum()
    fit, (*_, state) = fitted(weights, model), lm.iterate(KEY, model, X, weights=weights, init_labels=LABELS)
    expected = weights @ log_prob("diag", fit.params, X)
    of_step = lm.e_step(model, fit.params, X, weights=weights)[0]
    found = [fit.objective, fit.trace[-1], fit.restart_objectives[0], state.objective, of_step]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_row_with_nothing_observed_has_no_say():
    x, weights = np.r_[X[:-1], np.full((1, 3), np.nan)], np.r_[np.ceil(WEIGHTS[:-1]), 1000.5]
    assert_close(
        fitted(weights, x=x).params.components.means, shrunk_means(np.r_[weights[:-1], 0]), 1e-4, 1e-4
    )


@pytest.mark.parametrize("is_traced", slow_except([True], [False, True]))
def test_traced_and_streamed_weights_are_read_alike(is_traced):
    fit = jax.jit(fitted)(WEIGHTS) if is_traced else fitted(WEIGHTS, x=np.split(X, 3))
    expected = fitted(WEIGHTS)
    assert_close(
        (fit.params, fit.bic, fit.objective), (expected.params, expected.bic, expected.objective), 1e-4, 1e-4
    )


@pytest.mark.slow
def test_a_bound_is_that_of_the_effective_rows():
    model, rows = lm.Variational(mixture("diag")), WEIGHTS * effective_rows(WEIGHTS) / WEIGHTS.sum()
    relative, counted = fitted(WEIGHTS / 1e4, model), fitted(rows, model, weighting="counts")
    assert_close((relative.params, relative.objective), (counted.params, counted.objective), 1e-4, 1e-4)
    assert_close(relative.prune().params, counted.prune().params, 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_streamed", [True, False])
def test_sequences_count_as_their_effective_number(is_streamed):
    weights, lengths = np.array([0.1, 0.2, 0.7]), [100, 200, 300]
    x, model = np.split(X, [100, 300]), lm.HMM(lm.Gaussian("diag"), 3)
    fit = fitted(weights, model, (lambda: iter(x)) if is_streamed else x)
    counts = weights * effective_rows(weights) / weights.sum()
    total = counts @ model.log_prob(fit.params, x)
    np.testing.assert_allclose(fit.bic, -2 * total + fit.n_parameters * np.log(counts @ lengths), rtol=1e-5)


def test_an_update_keeps_the_reading_and_the_scale_of_the_first_fit(tmp_path):
    weights = WEIGHTS / 1e4
    lm.save(tmp_path / "fit.npz", fitted(weights))
    fit, rows = lm.load(tmp_path / "fit.npz"), weights * effective_rows(weights) / weights.sum()
    twice = fit.update(X, weights=weights)
    assert_close(twice.params.components.means, shrunk_means(2 * rows), 1e-3, 1e-3)
    np.testing.assert_allclose(twice.diagnostics.effective_counts.sum(), 2 * weights.sum(), rtol=1e-5)
    assert_close(fit.update(X).params.components.means, shrunk_means(rows + 1), 1e-3, 1e-3)
    counted = fitted(np.ceil(WEIGHTS)).update(X, weights=WEIGHTS)
    assert_close(counted.params.components.means, shrunk_means(np.ceil(WEIGHTS) + WEIGHTS), 1e-3, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("is_whole", [True, False])
def test_the_reading_is_constant_under_grad(is_whole):
    weights, direction = (
        np.ceil(WEIGHTS) if is_whole else WEIGHTS,
        np.random.default_rng(1).uniform(size=len(X)),
    )

    def exact(step):
        moved = weights + step * direction
        return shrunk_means(moved if is_whole else moved * effective_rows(moved) / moved.sum())[0, 0]

    def outputs(step):
        fit = fitted(jnp.float32(weights) + step * jnp.float32(direction))
        return fit.params.components.means[0, 0], fit.diagnostics.effective_counts.sum()

    slopes = jax.jvp(outputs, (0.0,), (1.0,))[1]
    np.testing.assert_allclose(slopes, [(exact(1e-5) - exact(-1e-5)) / 2e-5, direction.sum()], rtol=2e-3)


@pytest.mark.slow
def test_errors_and_choices_do_not_depend_on_the_scale():
    whole, model = 100 * np.ceil(WEIGHTS), mixture("diag")
    fit = fitted(whole, model, weighting="relative")
    errors = lm.bootstrap(KEY, fit, X, weights=whole, n=64).standard_errors.components.means
    np.testing.assert_allclose(errors.mean(), (effective_rows(whole) / 3) ** -0.5, rtol=0.2)
    models = [mixture("diag", k) for k in (2, 3, 5)]
    for weights, weighting in (whole, "relative"), (WEIGHTS / WEIGHTS.sum(), "auto"):
        assert lm.select(KEY, models, X, weights=weights, weighting=weighting, restarts=4).best.model.k == 3


@pytest.mark.slow
def test_an_estimators_sample_weight_is_a_count():
    estimator = Estimator(WITH_PRIOR, restarts=4, random_state=0).fit(np.float32(X), sample_weight=WEIGHTS)
    means = estimator.params_.components.means
    assert_close(np.sort(means, 0), np.sort(shrunk_means(WEIGHTS), 0), 1e-3, 1e-3)
