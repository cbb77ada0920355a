"""Optimizers that differ from Adam in what they hold or ask for, on a problem whose optimum is the mean."""

import jax
import numpy as np
import optax
import pytest
from optax import contrib

import latentmix as lm
from tests.helpers import KEY, assert_close, clusters, quiet_fit, slow_except
from tests.spread import four_devices, in_small_parts

X = np.random.default_rng(0).poisson(4.0, (600, 1))
MODEL, START = lm.Mixture(lm.Poisson(), 1), lm.MixtureParams([1.0], lm.PoissonParams([[2.0]]))
SGD = optax.sgd(0.5)
OPTIMIZERS = {
    "key": optax.noisy_sgd(0.5, eta=1e-8, key=0),
    "rbg key": optax.noisy_sgd(0.5, eta=1e-8, key=jax.random.key(0, impl="rbg")),
    "zoom": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10)),
    "accumulated": optax.MultiSteps(optax.chain(SGD, contrib.reduce_on_plateau(patience=100)), 2),
    "schedule-free": contrib.schedule_free_sgd(0.5),
    "sam": contrib.sam(SGD, optax.chain(contrib.normalize(), optax.sgd(1e-4))),
}


def assert_reaches_the_mean(method, x=X, rtol=2e-3, **options):
    fit = quiet_fit(MODEL, x, method=method, init=START, max_iter=100, **options)
    assert_close(fit.params.components.rates, X.mean(), rtol)


@pytest.mark.parametrize("method", slow_except([lm.Gradient], [lm.Gradient, lm.GeneralizedEM]))
@pytest.mark.parametrize("name", slow_except(["key", "accumulated", "sam"], OPTIMIZERS))
def test_an_optimizer_reaches_the_optimum(name, method):
    assert_reaches_the_mean(method(OPTIMIZERS[name]))


@pytest.mark.thorough
@pytest.mark.parametrize("where", ["stream", "shards", pytest.param("both", marks=pytest.mark.slow)])
def test_a_line_search_passes_over_rows_that_are_elsewhere(where, monkeypatch):
    in_small_parts(monkeypatch, 64)
    x, mesh = X if where == "shards" else np.split(X, 3), None if where == "stream" else four_devices()
    assert_reaches_the_mean(lm.Gradient(OPTIMIZERS["zoom"]), x, mesh=mesh)


def test_the_key_of_an_optimizer_is_saved_with_a_state(tmp_path):
    noisy = optax.noisy_sgd(0.1, eta=0.1, key=jax.random.key(0, impl="rbg"))
    options = {"method": lm.Gradient(noisy, 100), "init": START, "max_iter": 4, "tol": 0}
    _, state, *_ = lm.iterate(KEY, MODEL, X, **options)
    lm.save(tmp_path / "state.npz", state)
    resumed = quiet_fit(MODEL, X, resume=lm.load(tmp_path / "state.npz"), **options)
    assert_close(resumed.params, quiet_fit(MODEL, X, **options).params, 0, 0)


@pytest.mark.slow
def test_a_vae_under_an_optimizer_without_noise_takes_the_steps_of_sgd():
    noisy, plain = (
        quiet_fit(lm.VAE(1), clusters()[0], method=lm.Gradient(optimizer, 64), max_iter=2)
        for optimizer in (optax.noisy_sgd(0.01, eta=0.0, key=0), optax.sgd(0.01))
    )
    assert_close(noisy.params, plain.params, atol=1e-4)


@pytest.mark.parametrize("method", [lm.Gradient, lm.GeneralizedEM])
@pytest.mark.parametrize(
    ("optimizer", "cause"),
    [
        (optax.chain(optax.clip(1.0), optax.lookahead(SGD, 5, 0.5)), "lookahead needs a fast and a slow"),
        (contrib.sophia(0.1), "obj_fn.*no extra argument but"),
        (contrib.dpsgd(0.1, 1.0, 0.1, key=0), "gradients of single rows"),
        (optax.masked(SGD, {"weights": True}), "one flat vector"),
    ],
    ids=["lookahead", "sophia", "dpsgd", "masked"],
)
def test_an_optimizer_that_needs_more_is_refused(optimizer, cause, method):
    with pytest.raises(TypeError, match=f"(?s){cause}"):
        lm.fit(KEY, MODEL, X, method=method(optimizer), init=START)
