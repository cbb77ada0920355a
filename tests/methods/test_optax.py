"""`Gradient` and `GeneralizedEM`, against closed-form EM and float64 formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latentmix as lm
from tests import datasets
from tests.cases import CASES
from tests.helpers import KEY, assert_close, clusters, log_prob, mixture, quiet_fit, slow_except, warned_fit

ADAM = optax.adam(0.02)
GRADIENT, GENERALIZED = lm.Gradient(ADAM), lm.GeneralizedEM(ADAM)
LBFGS = lm.Gradient(optax.lbfgs())
X, LABELS = clusters(gap=2.5)
RECKLESS = optax.sgd(1e3)


def stretched(x, seed=0):
    """Clusters of unequal shapes, so that every covariance code has its own optimum."""
    maps = np.eye(3) + 0.3 * np.random.default_rng(seed).normal(size=(3, 3, 3))
    centres = np.array([x[j == LABELS].mean(0) for j in range(3)])[LABELS]
    return 2 * centres + np.einsum("nde,ne->nd", maps[LABELS], x - centres)


def assert_reaches_em(model, x, method, slack=0.01, **options):
    closed = lm.fit(KEY, model, x, tol=1e-8, max_iter=5000, **options)
    fit = lm.fit(KEY, model, x, method=method, max_iter=5000, **options)
    assert fit.converged
    assert abs(fit.objective - closed.objective) < slack
    return fit, closed


def never_falls(fit):
    return (np.diff(fit.trace) > -2e-6 * abs(float(fit.objective))).all()


@pytest.mark.parametrize(
    "method", slow_except([GRADIENT], [GRADIENT, GENERALIZED]), ids=["gradient", "generalized"]
)
def test_adam_reaches_the_closed_form_optimum(method):
    fit, closed = assert_reaches_em(mixture("diag"), X, method, init_labels=LABELS)
    assert_close(fit.params, closed.params, atol=2e-3)
    assert abs(fit.log_likelihood - log_prob("diag", fit.params, X).sum()) < 0.01
    assert never_falls(fit)


@given(st.floats(-6, 6), st.floats(-100, 100))
def test_the_learning_rate_is_free_of_units(log_scale, shift):
    scales = 10 ** (log_scale * np.array([1, 0, -1]))
    plain, scaled = (
        quiet_fit(mixture("diag"), x, method=GRADIENT, init_labels=LABELS, max_iter=10, tol=0)
        for x in (X, (X + shift) * scales)
    )
    assert_close(
        np.asarray(scaled.params.components.means) / scales - shift, plain.params.components.means, atol=0.05
    )
    assert abs(scaled.objective - plain.objective) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_family_with_weights_and_missing_cells(name):
    case = CASES[name]
    x, _, extra = case.draw(missing=0.1)
    weights = np.random.default_rng(0).integers(0, 3, len(x))
    options = {"init": case.params, "weights": weights, **extra}
    fit, _ = assert_reaches_em(case.model, x, lm.GeneralizedEM(), **options)
    assert never_falls(fit)


@pytest.mark.slow
@pytest.mark.parametrize("code", ["EII", "VEI", "EVI", "EEE", "VEE", "EVV", "EVE", "VEV"])
def test_covariance_codes_keep_their_constraint(code):
    model, x = mixture(code), stretched(X)
    fit, closed = assert_reaches_em(model, x, GRADIENT, init_labels=LABELS)
    assert_close(fit.params, closed.params, atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "method"),
    [
        (
            lm.Mixture(lm.Gaussian(prior=lm.NormalInverseWishart(dof=50)), 3, lm.Dirichlet([9, 50, 200])),
            LBFGS,
        ),
        (lm.Mixture(lm.Gaussian(min_variance=[1.5, 0.1, 0.8]), 3), GENERALIZED),
        (lm.Mixture(lm.Gaussian("diag", min_variance=1.0), 3, min_weight=0.333), GRADIENT),
        (lm.KMeans(3), lm.GeneralizedEM()),
    ],
    ids=["priors", "floor", "floors", "k-means"],
)
def test_priors_and_floors(model, method):
    fit, closed = assert_reaches_em(model, stretched(X), method, init_labels=LABELS)
    assert_close(fit.params, closed.params, atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "path"), [(GRADIENT, "components.means"), (GENERALIZED, "weights")])
def test_fixed_parameters_and_known_labels(method, path):
    case = CASES["full"]
    x, labels, _ = case.draw()
    options = {
        "init": case.params,
        "fixed": [path],
        "labels": np.where(np.arange(len(x)) % 5, -1, 1 - labels),
    }
    fit, closed = assert_reaches_em(case.model, x, method, **options)
    assert_close(fit.params, closed.params, atol=5e-3)
    held = [
        params.weights if path == "weights" else params.components.means
        for params in (fit.params, case.params)
    ]
    np.testing.assert_array_equal(*held)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        lm.GeneralizedEM(optax.lbfgs(), steps=2),
        lm.Gradient(
            optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(optax.cosine_decay_schedule(1, 500)))
        ),
        lm.Gradient(optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(0.5, min_scale=0.1))),
        lm.Gradient(optax.inject_hyperparams(optax.adamw)(0.02)),
    ],
    ids=["line search", "schedule", "plateau", "injected"],
)
def test_any_optimizer(method, x64):
    # Float32 data beside x64, where optimizers are apt to widen their state.
    fit, _ = assert_reaches_em(mixture("diag"), np.float32(X), method, init_labels=LABELS)
    assert fit.params.weights.dtype == np.float32


@pytest.mark.slow
def test_minibatches_respect_weights_and_the_key():
    x, labels = clusters(gap=2.5, rows=6000)
    order = np.argsort(labels)
    x, labels, weights = x[order], labels[order], np.where(np.arange(6000) % 7, 1.0 + labels[order], 0)
    x[weights == 0] = np.inf
    method = lm.Gradient(optax.adam(optax.cosine_decay_schedule(0.05, 1000)), batch_size=128)
    options = {"weights": weights, "restarts": 2}
    closed = lm.fit(KEY, mixture("diag"), x, **options)
    fit, again, other = (
        lm.fit(key, mixture("diag"), x, method=method, max_iter=25, tol=0.01, **options)
        for key in (KEY, KEY, jax.random.key(1))
    )
    assert 0 < closed.objective - fit.objective < 2e-4 * weights.sum()
    assert abs(fit.trace[-1] - fit.objective) < 0.1
    assert fit.objective == again.objective != other.objective


def test_a_diverging_optimizer_leaves_sound_parameters_and_a_warning():
    start = quiet_fit(mixture("diag"), X, init_labels=LABELS, max_iter=0)
    fit, text = warned_fit(mixture("diag"), X, init_labels=LABELS, method=lm.Gradient(RECKLESS))
    assert "diverged" in text
    assert "learning rate" in text
    assert fit.diagnostics.non_finite
    assert not fit.converged
    assert fit.objective >= start.objective - 0.01


@pytest.mark.slow
def test_steps_that_are_too_long_are_shortened():
    fit, _ = assert_reaches_em(mixture("diag"), X, lm.GeneralizedEM(RECKLESS), init_labels=LABELS)
    assert never_falls(fit)


@pytest.mark.slow
@pytest.mark.parametrize("stop_on", ["objective", "parameters"])
def test_rejected_steps_are_not_convergence(stop_on):
    uphill = lm.GeneralizedEM(optax.scale(1.0))
    fit, text = warned_fit(
        mixture("diag"), X, init_labels=LABELS, method=uphill, max_iter=30, stop_on=stop_on
    )
    assert "did not converge" in text
    assert (fit.n_iter, fit.converged) == (30, False)
    assert np.ptp(fit.trace) < 0.01


@pytest.mark.slow
def test_a_batch_under_jit_equals_eager_fits():
    def fit(x):
        return lm.fit(KEY, mixture("diag"), x, method=LBFGS, restarts=2)

    batch = jax.jit(jax.vmap(fit))(jnp.stack([X, stretched(X)]))
    assert batch.converged.all()
    assert_close(batch.objective, np.array([fit(X).objective, fit(stretched(X)).objective]))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "k"), [("faithful", 2), ("iris", 3)])
@pytest.mark.parametrize("kind", ["generalized EM", "gradient VB"])
def test_the_default_search_on_real_data_in_raw_units(name, k, kind):
    model, method = (
        (mixture(k=k), GENERALIZED) if kind == "generalized EM" else (lm.Variational(mixture(k=k)), GRADIENT)
    )
    assert_reaches_em(model, getattr(datasets, name)(), method, slack=0.5)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: lm.Gradient(optax.adam), TypeError, r"optax.adam\(0.02\)"),
        (lambda: lm.GeneralizedEM("adam"), TypeError, "optimizer"),
        (lambda: lm.GeneralizedEM(ADAM, steps=0), ValueError, "steps"),
        (lambda: lm.Gradient(ADAM, batch_size=0.5), TypeError, "batch_size"),
        (
            lambda: lm.fit(KEY, lm.Mixture(lm.Gaussian(), 3, drop_below=0.1), X, method=LBFGS),
            ValueError,
            "lm.EM",
        ),
        (
            lambda: lm.fit(KEY, lm.Mixture(lm.Gaussian(), 3, lm.Dirichlet(0.1)), X, method=LBFGS),
            ValueError,
            "lm.EM",
        ),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        make()
