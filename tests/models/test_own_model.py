"""Models that users write, against SciPy's fits of censored data and closed forms."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import stats

import latentmix as lm
from latentmix.estimators import Estimator
from tests.helpers import KEY, assert_close, quiet_fit
from tests.manual import class_in_manual

RNG = np.random.default_rng(0)
LIFETIMES, WEIGHTS = RNG.exponential(5, 400), RNG.integers(0, 4, 400)
X = np.float32(np.c_[np.minimum(LIFETIMES, 0.5), LIFETIMES < 0.5])


def best_rate(weights=1):
    return (weights * X[:, 1]).sum() / (weights * X[:, 0]).sum()


class Lifetimes(lm.Model):
    """Nine in ten are censored, so EM is slow. The parameters are one number."""

    def init(self, key, data, weights):
        return jax.random.exponential(key, dtype=data.dtype) / jnp.average(data[:, 0], weights=weights)

    def e_step(self, rate, data, weights):
        times, ended = data.T
        lifetimes = self.predict(rate, data)
        return weights @ (ended * jnp.log(rate) - rate * times), (weights.sum(), weights @ lifetimes)

    def m_step(self, rate, statistics):
        return statistics[0] / statistics[1]

    def predict(self, rate, data):
        return data[:, 0] + (1 - data[:, 1]) / rate

    def sample(self, key, rate, n):
        lifetimes = jax.random.exponential(key, (n,)) / rate
        return jnp.stack([jnp.minimum(lifetimes, 0.5), jnp.where(lifetimes < 0.5, 1.0, 0)], 1), lifetimes


class Line(lm.Model):
    takes_covariates = True

    def init(self, key, data, weights, covariates):
        return {"slopes": jax.random.normal(key, covariates.shape[1:]), "sd": data.std()}

    def log_prob(self, params, data, covariates):
        return norm.logpdf(data[:, 0], covariates @ params["slopes"], params["sd"])

    def constraints(self, params):
        return {"slopes": "real", "sd": "positive"}


def changed(**methods):
    return type("Changed", (Lifetimes,), methods)()


def test_a_default_fit_finds_the_optimum_and_scores_rows():
    fit = lm.fit(KEY, Lifetimes(), X, weights=WEIGHTS)
    rate = best_rate(WEIGHTS)
    log_prob = X[:, 1] * np.log(rate) - rate * X[:, 0]
    assert_close(fit.params, rate, 2e-3)
    assert_close(fit.bic, -2 * WEIGHTS @ log_prob + np.log(WEIGHTS.sum()), 1e-5)
    assert_close((fit.log_prob(X), fit.predict(X)), (log_prob, X[:, 0] + (1 - X[:, 1]) / rate), 3e-3)
    assert fit.sample(KEY, 7)[0].shape == (7, 2)
    assert "Fit of Lifetimes()" in repr(fit)
    with pytest.raises(TypeError, match=r"give it posterior\(params, data\)"):
        fit.posterior(X)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["em", "minibatch", "optimizer", "stream", "shards", "jit"])
def test_every_way_to_fit_gives_the_optimum(way):
    methods = {"em": lm.EM(), "minibatch": lm.MinibatchEM(400), "optimizer": lm.GeneralizedEM()}
    options = {"restarts": 2, "method": methods.get(way), "tol": 1e-8}
    if way == "shards":
        options["mesh"] = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))

    def fitted(x):
        return quiet_fit(Lifetimes(), x, **options).params

    found = (jax.jit(fitted) if way == "jit" else fitted)(np.split(X, 4) if way == "stream" else X)
    assert_close(found, best_rate(), 0.03 if way == "minibatch" else 1e-3)


@pytest.mark.slow
def test_it_is_stepped_saved_resumed_and_updated(tmp_path):
    states = lm.iterate(KEY, Lifetimes(), X, init=1.0, method=lm.EM())
    state = [next(states) for _ in range(2)][-1]
    assert_close(state.params, len(X) / (X[:, 0] + 1 - X[:, 1]).sum())
    assert_close(lm.m_step(Lifetimes(), lm.e_step(Lifetimes(), 1.0, X)[1]), state.params)
    lm.save(tmp_path / "state.npz", state)
    loaded = lm.load(tmp_path / "state.npz", model=Lifetimes())
    fit = lm.fit(KEY, Lifetimes(), X, method=lm.EM(), resume=loaded)
    lm.save(tmp_path / "fit.npz", fit)
    with pytest.raises(ValueError, match="pass the model that was fitted"):
        lm.load(tmp_path / "fit.npz")
    assert_close(lm.load(tmp_path / "fit.npz", model=Lifetimes()).update(X).params, best_rate(), 5e-3)


@pytest.mark.slow
def test_gradients_resampling_and_an_estimator_take_it():
    gradient = jax.grad(lambda x: lm.fit(KEY, Lifetimes(), x, restarts=1).params)(X)
    assert_close(gradient, np.tile([-best_rate(), 1] / X[:, 0].sum(), (len(X), 1)), 5e-3, 0)
    fit = lm.fit(KEY, Lifetimes(), X, restarts=1)
    error = lm.bootstrap(KEY, fit, X, n=200).standard_errors
    assert_close(error, best_rate() / X[:, 1].sum() ** 0.5, 0.2)
    assert_close(Estimator(Lifetimes(), restarts=1).fit(X).score(X), fit.log_likelihood / len(X), 1e-4)


@pytest.mark.slow
def test_the_manuals_model_gives_scipys_fit():
    names = manual()
    truth = names["truth"]
    known = stats.norm.fit(
        stats.CensoredData(uncensored=truth[truth <= 11], right=np.full((truth > 11).sum(), 11))
    )
    assert_close((names["fit"].params["mean"], names["fit"].params["sd"]), known, 1e-3)


@pytest.mark.slow
def test_raw_moments_far_from_zero_get_the_digits_of_float64():
    names = manual()
    truth = names["truth"]
    fit = lm.fit(KEY, names["Censored"](), np.c_[1500 + np.minimum(truth, 11), truth > 11], restarts=2)
    assert_close((fit.params["mean"] - 1500, fit.params["sd"]), names["fit"].params, 1e-3)


@cache
def manual():
    kind = class_in_manual("extending/own-model.md", "Censored")
    truth = np.random.default_rng(0).normal(10, 2, 2000)
    fit = lm.fit(KEY, kind(), np.c_[np.minimum(truth, 11), truth > 11])
    return {"Censored": kind, "truth": truth, "fit": fit}


@pytest.mark.slow
def test_a_log_prob_alone_is_climbed_by_an_optimizer(tmp_path):
    covariates = np.c_[np.ones(300), RNG.normal(3, 1, 300), 1e3 * RNG.normal(size=300)]
    y = covariates @ [1, -2, 1e-3] + RNG.normal(size=300)
    fit = lm.fit(KEY, Line(), y, covariates=covariates, restarts=2)
    slopes, (squares,), *_ = np.linalg.lstsq(covariates, y)
    assert_close(fit.params, {"slopes": slopes, "sd": (squares / 300) ** 0.5}, 0.01, 0)
    assert fit.n_parameters == 4
    lm.save(tmp_path / "fit.npz", fit)
    loaded = lm.load(tmp_path / "fit.npz", model=Line())
    assert_close(loaded.log_prob(y, covariates=covariates).sum(), fit.log_likelihood)
    with pytest.raises(ValueError, match=r"covariates has 2 column\(s\), but the model has 3"):
        lm.fit(KEY, fit.model, y, covariates=covariates[:, :2], init=fit.params)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"e_step": lambda self, rate, data, weights: (weights, 0)}, r"Changed\.e_step must give a pair"),
        ({"m_step": lambda self, rate, statistics: statistics}, r"Changed\.m_step must give parameters like"),
        (
            {
                "e_step": lambda self, rate, data, weights: (
                    data.mean(),
                    (weights.sum(), weights @ data[:, 0]),
                )
            },
            r"Changed\.e_step do not add up over rows",
        ),
    ],
)
def test_a_faulty_method_is_named(methods, message):
    with pytest.raises(ValueError, match=message):
        lm.fit(KEY, changed(**methods), X, restarts=1)


@pytest.mark.slow
def test_an_m_step_that_lowers_the_objective_is_named():
    model = changed(m_step=lambda self, rate, statistics: 1.2 * statistics[0] / statistics[1])
    with pytest.warns(lm.FitWarning, match=r"Changed\.m_step lowered the objective"):
        lm.fit(KEY, model, X, init=best_rate())


def test_a_model_needs_a_way_to_be_fitted():
    with pytest.raises(TypeError, match="Bare cannot be fitted"):
        lm.fit(KEY, type("Bare", (lm.Model,), {"init": Lifetimes.init})(), X)
    assert isinstance(lm.KMeans(2), lm.Model)
