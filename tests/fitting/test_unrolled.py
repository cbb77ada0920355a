"""Derivatives of fits that are cut short, and of the pure functions, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import ive

import latentmix as lm
from tests.cases import CASES
from tests.families.test_custom import Normal
from tests.fitting.test_gradients import LABELS, X, assert_matches_differences, difference, summary
from tests.helpers import KEY, assert_close, mixture, quiet_fit

START = lm.MixtureParams(np.full(3, 1 / 3), lm.GaussianParams(X[:3], np.ones((3, 2))))
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, len(X))
WIDE = np.c_[X, X @ [[1, 0.5], [-1, 2]] + np.random.default_rng(1).normal(size=X.shape)]
GAPPY = np.where(np.random.default_rng(2).random(WIDE.shape) < 0.1, np.nan, WIDE)
COUNTS = np.random.default_rng(3).poisson(np.where(LABELS[:, None] == np.arange(6)[None] % 3, 4, 1))


def started_at(means):
    return START._replace(components=START.components._replace(means=means))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "steps"), [(None, 9), (lm.EM(), 0), (lm.EM(), 2)])
def test_a_set_number_of_steps_has_its_own_derivative_in_the_start_too(method, steps, x64):
    def result(point):
        x, weights, means = point
        options = {"weights": weights, "method": method, "max_iter": steps, "tol": 0}
        fit = quiet_fit(mixture("diag"), x, init=started_at(means), **options)
        return summary(fit.params, fit.objective, fit.diagnostics.effective_counts)

    assert assert_matches_differences(result, (X, WEIGHTS, X[:3]))[2].all()


DRAWN = {
    "full with gaps": (mixture("full", 2), GAPPY),
    "t": (lm.Mixture(lm.StudentT("diag"), 2), X),
    "hmm": (lm.HMM(lm.Gaussian("diag"), 2), X),
    "variational": (lm.Variational(mixture("diag", 2)), X),
    "factors": (lm.FactorAnalysis(1), WIDE),
    "state space": (lm.LinearGaussianSSM(1), X),
    "k-means": (lm.KMeans(3), X),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAWN)
def test_a_start_that_is_drawn_follows_the_data(name, x64):
    model, x = DRAWN[name]
    assert_matches_differences(
        lambda x: summary(quiet_fit(model, x, restarts=1, max_iter=4, tol=0).params), x
    )


ADAM, MOMENTUM = optax.adam(0.05), optax.sgd(0.3, 0.5)
OPTIMIZED = {
    "full": (mixture("full", 2), X, lm.Gradient(ADAM)),
    "turned": (mixture("VEV", 2), X, lm.Gradient(MOMENTUM)),
    "t": (lm.Mixture(lm.StudentT("diag"), 2), X, lm.GeneralizedEM(MOMENTUM, 2)),
    "hmm": (lm.HMM(lm.Gaussian("diag"), 2), X, lm.Gradient(MOMENTUM)),
    "variational": (lm.Variational(mixture("diag", 2)), X, lm.Gradient(MOMENTUM)),
    "factors": (lm.FactorAnalysis(1), WIDE, lm.Gradient(MOMENTUM)),
    "state space": (lm.LinearGaussianSSM(1), X, lm.Gradient(MOMENTUM)),
    "k-means": (lm.KMeans(3), X, lm.Gradient(MOMENTUM)),
    "own": (lm.Mixture(Normal(), 2), X, lm.Gradient(MOMENTUM)),
    "diag": (mixture("diag", 2), X, lm.GeneralizedEM(ADAM, 2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZED)
def test_an_optimizers_steps_have_their_own_derivative(name, x64):
    model, x, method = OPTIMIZED[name]

    def result(point):
        options = {"method": method, "restarts": 1, "max_iter": 3, "tol": 0}
        weights = None if model._inputs.is_sequential else point[1]
        return summary(quiet_fit(model, point[0], weights=weights, **options).params)

    assert_matches_differences(result, (x, WEIGHTS))


@pytest.mark.slow
def test_probabilities_of_zero_leave_the_derivative_finite(x64):
    case = CASES["categorical"]
    x, labels, _ = case.draw(len(X))

    def result(weights):
        return summary(
            quiet_fit(case.model, x, weights=weights, init_labels=labels, max_iter=4, tol=0).params
        )

    assert_matches_differences(result, WEIGHTS)


@pytest.mark.slow
def test_steps_long_past_the_optimum_have_its_derivative_in_float32():
    def result(x, **options):
        return summary(quiet_fit(mixture("diag"), x, init_labels=LABELS, **options).params)

    x = X + LABELS[:, None]
    gradient = jax.grad(result)(x, max_iter=300, tol=0)
    with jax.enable_x64(True):
        known = difference(lambda x: result(x, tol=1e-22, max_iter=20_000), x, np.cos(x))
        assert_close((np.asarray(gradient) * np.cos(x)).sum(), known, rtol=2e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [{"max_iter": 2}, {"tol": 10.0}], ids=str)
def test_a_fit_that_stopped_short_of_its_optimum_has_no_derivative(stop, x64):
    def result(x):
        return summary(quiet_fit(mixture("diag"), x, init_labels=LABELS, **stop).params.components.means)

    assert np.isnan(jax.jvp(result, (X,), (X,))[1])


def test_a_step_of_k_means_follows_the_rows_and_the_one_that_revives_a_cluster():
    def centers(x):
        model = lm.KMeans(3)
        return lm.m_step(model, lm.e_step(model, lm.KMeansParams([[0.0], [10], [99]]), x)[1]).centers[:, 0]

    jacobian = jax.jacrev(centers)(jnp.array([0.0, 1, 9, 10, 17]))
    assert_close(jacobian, np.array([[1 / 2, 1 / 2, 0, 0, 0], [0, 0, 1 / 3, 1 / 3, 1 / 3], [0, 0, 0, 0, 1]]))


@pytest.mark.slow
def test_the_bound_of_a_document_has_a_reverse_derivative(x64):
    fit = quiet_fit(lm.LDA(2), COUNTS, restarts=1, max_iter=3)
    assert_matches_differences(lambda params: fit.model.log_prob(params, COUNTS).sum(), fit.params)


@pytest.mark.parametrize("d", [2, 50, 3])
def test_draws_of_directions_give_the_derivative_of_their_mean(d):
    model, kappa = lm.Mixture(lm.VonMisesFisher(), 1), np.float32(d / 2)

    def mean_cosine(kappa):
        params = lm.MixtureParams(np.ones(1), lm.VonMisesFisherParams(np.eye(d)[:1], kappa[None]))
        return model.sample(KEY, params, 50_000)[0][:, 0].mean()

    mean, slope = jax.value_and_grad(mean_cosine)(jnp.asarray(kappa))
    length = ive(d / 2, d / 2) / ive(d / 2 - 1, d / 2)
    assert float(mean) == pytest.approx(length, abs=0.01)
    assert float(slope) == pytest.approx(1 - length**2 - (d - 1) * length / (d / 2), rel=0.02)
