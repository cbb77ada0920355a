"""Transitions on covariates, a stationary first state and autoregressions, against enumeration and peers."""

import itertools

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import latentmix as lm
from latentmix.models.latent.stationary import stationary
from tests.helpers import KEY, assert_close, quiet_fit, slow_except

RNG = np.random.default_rng(0)


def forward(initial, transitions, log_likelihoods):
    """The log-likelihood and the predicted states, where transitions[t] leads into step t."""
    total, predicted = 0, []
    for t, logs in enumerate(log_likelihoods):
        predicted.append(initial if t == 0 else probs @ transitions[t])  # noqa: F821
        probs = predicted[-1] * np.exp(logs)
        total, probs = total + np.log(probs.sum()), probs / probs.sum()
    return total, np.array(predicted)


@pytest.mark.parametrize("parallel", slow_except([False], [False, True]))
def test_a_chain_with_a_matrix_for_each_step_agrees_with_enumeration(parallel):
    initial, transitions, logs = (
        RNG.dirichlet(np.ones(3)),
        RNG.dirichlet(np.ones(3), (6, 3)),
        RNG.normal(size=(6, 3)),
    )
    transitions[0], steps = np.nan, np.arange(6)
    paths = np.array(list(itertools.product(range(3), repeat=6)))
    joint = initial[paths[:, 0]] * transitions[steps[1:], paths[:, :-1], paths[:, 1:]].prod(1)
    joint = joint * np.exp(logs[steps, paths].sum(1))
    members, chain = np.eye(3)[paths], lm.MarkovChain(initial, transitions, parallel)
    pairs = np.einsum("p,pti,ptj->tij", joint / joint.sum(), members[:, :-1], members[:, 1:])
    assert_close(chain.log_prob(logs), np.log([joint.sum()]))
    assert_close(chain.posterior(logs), np.einsum("p,ptk->tk", joint / joint.sum(), members))
    assert_close(chain.pair_posterior(logs), np.r_[np.zeros((1, 3, 3)), pairs])
    assert np.array_equal(chain.predict(logs), paths[joint.argmax()])
    drawn = np.eye(3)[chain.sample_posterior(KEY, logs, 20_000)]
    assert_close(np.einsum("nti,ntj->tij", drawn[:, :-1], drawn[:, 1:]) / 20_000, pairs, 0, 0.015)
    slopes = jax.grad(lambda own: lm.MarkovChain(initial, own, parallel).log_prob(logs).sum())(
        np.float32(transitions)
    )
    assert_close(np.asarray(slopes)[1:] * transitions[1:], pairs, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [False, True])
def test_long_chains_with_a_matrix_for_each_step(parallel):
    initial, transitions, logs = (
        np.full(3, 1 / 3),
        RNG.dirichlet(np.ones(3), (3000, 3)),
        RNG.normal(size=(3000, 3)),
    )
    chain, parts = lm.MarkovChain(initial, transitions, parallel), (slice(1000), slice(1000, None))
    known = [forward(initial, transitions[own], logs[own])[0] for own in parts]
    assert_close(chain.log_prob(logs, lengths=[1000, 2000]), np.array(known), 1e-5)
    pairs, posterior = (
        np.asarray(own(logs, lengths=[1000, 2000])) for own in (chain.pair_posterior, chain.posterior)
    )
    assert_close(pairs[1:1000].sum(1), posterior[1:1000], 0, 1e-4)
    assert_close(pairs[1001:].sum(2), posterior[1000:-1], 0, 1e-4)
    constant = lm.MarkovChain(initial, transitions[0], parallel)
    assert_close(
        constant.pair_posterior(logs),
        lm.MarkovChain(initial, transitions[[0] * 3000]).pair_posterior(logs),
        0,
        1e-4,
    )


SPEED = pd.DataFrame({"speed": RNG.normal(10, 3, 600), "light": RNG.choice(["day", "night"], 600)})
TERMS = np.c_[SPEED["speed"], SPEED["light"] == "night"]
DRIVEN = lm.HMM(lm.Poisson(), 2, transitions_on=[0, 1])
TRUTH = lm.HMMParams(
    np.array([0.5, 0.5]),
    lm.SoftmaxParams(np.array([[0, -6.0], [2, 0]]), np.array([[[0, 0], [0.4, 1]], [[-0.4, 0], [0, 0]]])),
    lm.PoissonParams(np.array([[1.0], [6.0]])),
)


def matrices(transitions, terms=TERMS):
    return special.softmax(
        transitions.intercepts + np.einsum("ijp,tp->tij", transitions.coefficients, terms), axis=2
    )


@pytest.fixture(scope="module")
def driven():
    x = np.array(DRIVEN.sample(KEY, TRUTH, 600, covariates=TERMS)[0])
    x[50:60] = x[::13] = np.nan
    return x, lm.fit(KEY, DRIVEN, x, covariates=SPEED, init=TRUTH)


def driven_log_likelihood(params, x):
    params = jax.tree.map(np.float64, params)
    logs = np.nan_to_num(stats.poisson.logpmf(x, params.emissions.rates.T))
    return forward(params.initial, matrices(params.transitions), logs)[0]


@pytest.mark.slow
def test_covariates_drive_the_move_into_their_own_step_even_if_it_is_missing(driven):
    x, fit = driven
    assert_close(fit.log_likelihood, driven_log_likelihood(fit.params, x), 0, 0.005)
    assert fit.n_parameters == 9
    assert_close(
        fit.params.transitions.coefficients[:, :, 0], TRUTH.transitions.coefficients[:, :, 0], 0, 0.2
    )
    climbed = quiet_fit(DRIVEN, x, covariates=SPEED, init=TRUTH, method=lm.Gradient(optax.lbfgs()))
    assert_close(climbed.log_likelihood, fit.log_likelihood, 0, 0.01)
    with pytest.raises(ValueError, match=r"row 55, column 'speed'.*cannot be missing"):
        lm.fit(KEY, DRIVEN, x, covariates=SPEED.assign(speed=SPEED["speed"].mask(SPEED.index == 55)))


@pytest.mark.slow
def test_blocks_forecasts_and_streams_with_transitions_on_covariates(driven):
    x, fit = driven
    _, belief = fit.filter(x[:55], covariates=SPEED[:55], return_belief=True)
    whole = np.asarray(fit.filter(x, covariates=SPEED))
    assert_close(fit.filter(x[55:], covariates=SPEED[55:], belief=belief), whole[55:], 0, 1e-5)
    assert_close(fit.filter_step(belief, x[55], covariates=SPEED[55:56])[0].probs, whole[55], 0, 1e-5)
    ahead = fit.forecast(x[:50], 10, covariates=SPEED[:50], future_covariates=SPEED[50:60])
    assert_close(ahead.latent, whole[50:60], 0, 1e-5)
    with pytest.raises(ValueError, match="pass 10 row"):
        fit.forecast(x, 10, covariates=SPEED)
    streamed = lm.fit(
        KEY, DRIVEN, lambda: iter([x[:200], x[200:]]), lengths=[600], covariates=SPEED, init=TRUTH
    )
    assert_close(streamed.log_likelihood, fit.log_likelihood, 0, 0.01)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.sampled_from([1, 1e-3, 1e-10]))
def test_the_stationary_distribution_keeps_its_digits_in_a_sticky_chain(seed, leaving):
    moves = np.random.default_rng(seed).uniform(0.01, 0.25, (4, 4)) * (1 - np.eye(4))
    known = np.linalg.lstsq(np.r_[(moves - np.diag(moves.sum(1))).T, np.ones((1, 4))], np.eye(5)[4])[0]
    transitions = leaving * moves + np.diag(1 - leaving * moves.sum(1))
    assert_close(jax.jit(stationary)(np.float32(transitions))[0], known, 1e-5, 0)


@pytest.mark.slow
def test_a_stationary_first_state_counts_in_the_transitions_of_many_short_sequences():
    states = np.c_[RNG.random(300) < 0.8, RNG.random((300, 2)) < 0.4]
    x, model = RNG.poisson(1 + 5 * states)[:, :, None], lm.HMM(lm.Poisson(), 2, initial="stationary")
    fit = lm.fit(KEY, model, x, init_labels=1 * states, method=lm.EM())

    def loss(p):
        (a, b), logs = special.expit(p[:2]), stats.poisson.pmf(x, np.exp(p[2:]))
        probs = np.array([b, a]) / (a + b) * logs[:, 0]
        for t in 1, 2:
            probs = probs @ [[1 - a, a], [b, 1 - b]] * logs[:, t]
        return -np.log(probs.sum(1)).sum()

    assert_close(fit.log_likelihood, -optimize.minimize(loss, [0, 0, 0, 2]).fun, 0, 0.01)
    assert_close(fit.params.initial @ fit.params.transitions, fit.params.initial)
    assert fit.n_parameters == 4
    assert (np.diff(fit.trace) > -1e-3).all()


@pytest.mark.slow
def test_the_default_markov_switching_fit_and_its_errors_are_the_best_of_statsmodels():
    x = sm.datasets.macrodata.load_pandas().data["tbilrate"].to_numpy()
    # From its own start, statsmodels ends 63 nats lower.
    peer = sm.tsa.MarkovRegression(x[1:], 2, exog=x[:-1], switching_variance=True)
    known = peer.fit([0.95, 0.1, 0, 1, 1, 0.8, 0.2, 4], em_iter=0)
    fit = lm.fit(KEY, lm.HMM(lm.Autoregression(1), 2, initial="stationary"), x)
    assert_close(fit.log_likelihood, known.llf, 0, 0.005)
    assert fit.n_parameters == 8
    report = lm.summary(fit, x)
    errors = report.to_frame().query("parameter in ['intercepts', 'coefficients', 'covariances']")["error"]
    assert_close(np.sort(errors), np.sort(known.bse[2:]), 0.01)
    assert_close(np.sort(report.indices["dwell_times"]), np.sort(known.expected_durations), 0.01)
    assert_close(report.indices["eigenvalues"], np.array([1, known.params[0] - known.params[1]]), 0.01)
    assert_close(report.indices["stationary"], fit.params.initial, 1e-4)


VAR = lm.HMM(lm.Autoregression(2), 2)
VAR_PARAMS = lm.HMMParams(
    np.array([0.3, 0.7]),
    np.array([[0.9, 0.1], [0.2, 0.8]]),
    lm.AutoregressionParams(
        np.array([[1.0, 0], [-2, 1]]),
        RNG.normal(0, 0.25, (2, 2, 2, 2)),
        np.array([[[1, 0.6], [0.6, 1]], [[0.3, 0], [0, 2]]]),
    ),
)


def means_and_logs(x):
    own = VAR_PARAMS.emissions
    means = own.intercepts + np.einsum("kide,ite->tkd", own.coefficients, [x[1:-1], x[:-2]])
    logs = [stats.multivariate_normal.logpdf(x[2:] - means[:, j], cov=own.covariances[j]) for j in range(2)]
    return means, np.array(logs).T


@pytest.fixture(scope="module")
def series():
    return np.float64(VAR.sample(KEY, VAR_PARAMS, 4000)[0])


def test_an_autoregression_is_conditional_on_the_first_steps_and_blocks_equal_one_pass(series):
    x = series[:60]
    known, _ = forward(VAR_PARAMS.initial, [VAR_PARAMS.transitions] * 60, means_and_logs(x)[1])
    assert_close(VAR.log_prob(VAR_PARAMS, x), np.array([known]))
    first, belief = VAR.log_prob(VAR_PARAMS, x[:20], return_belief=True)
    belief, one = VAR.filter_step(VAR_PARAMS, belief, x[20])
    assert_close(first + one + VAR.log_prob(VAR_PARAMS, x[21:], belief=belief), np.array([known]))
    assert VAR.predict(VAR_PARAMS, x).shape == (60,)
    holed, logs = x.copy(), means_and_logs(x)[1]
    holed[30], logs[28:31] = np.nan, 0
    assert_close(
        VAR.log_prob(VAR_PARAMS, holed)[0],
        forward(VAR_PARAMS.initial, [VAR_PARAMS.transitions] * 60, logs)[0],
    )


def test_holding_steps_back_is_dropping_them(series):
    x, held = series[:60], lm.HMM(lm.Autoregression(2, hold_back=5), 2)
    assert_close(held.log_prob(VAR_PARAMS, x), VAR.log_prob(VAR_PARAMS, x[3:]))
    assert_close(held.forecast(VAR_PARAMS, x, 3), VAR.forecast(VAR_PARAMS, x[3:], 3))


@pytest.mark.slow
def test_the_order_that_select_chooses_does_not_depend_on_the_units(series):
    models = [lm.HMM(lm.Autoregression(order), 2) for order in (1, 2, 4)]
    small, large = (lm.select(KEY, models, unit * series[:1000], restarts=4) for unit in (1e-6, 1e6))
    assert small.best.model.family.order == large.best.model.family.order == 2
    assert_close(np.diff(small.table["bic"]), np.diff(large.table["bic"]), 0, 0.2)
    assert np.isfinite(small.best.sample(KEY, 20)[0]).all()
    with pytest.raises(ValueError, match="conditional on its first 4 step"):
        lm.select(KEY, [*models, lm.HMM(lm.Gaussian(), 2)], series)


@pytest.mark.slow
def test_draws_roll_forward_and_a_fit_finds_their_parameters(series):
    fit = lm.fit(KEY, VAR, series, init=VAR_PARAMS)
    assert_close(fit.params[1:], VAR_PARAMS[1:], 0.1, 0.1)
    assert fit.n_parameters == 1 + 2 + 2 * (2 + 8 + 3)
    errors = lm.bootstrap(KEY, fit, series, n=64).standard_errors.emissions
    with pytest.warns(lm.FitWarning, match="on a boundary.*initial"):
        assert_close(errors, lm.standard_errors(fit, series).emissions, 0.35, 0)


@pytest.mark.slow
def test_the_forecast_of_an_autoregression_has_the_moments_of_simulated_futures(series):
    x, own, n = series[:40], VAR_PARAMS.emissions, 200_000
    ahead, rng = VAR.forecast(VAR_PARAMS, x, 4), np.random.default_rng(1)
    states, history = (
        1 * (rng.random(n) < float(VAR.filter(VAR_PARAMS, x)[-1, 1])),
        np.tile(x[:-3:-1], (n, 1, 1)),
    )
    for step in range(4):
        states = 1 * (rng.random(n) < VAR_PARAMS.transitions[states, 1])
        noise = np.einsum("nde,ne->nd", np.linalg.cholesky(own.covariances)[states], rng.normal(size=(n, 2)))
        rows = own.intercepts[states] + np.einsum("nide,nie->nd", own.coefficients[states], history) + noise
        history = np.stack([rows, history[:, 0]], 1)
        assert_close((ahead.mean[step], ahead.covariance[step]), (rows.mean(0), np.cov(rows.T)), 0.02, 0.02)


@pytest.mark.slow
def test_pseudo_residuals_and_fitted_values_follow_the_formula(series):
    x, fit = series[:200], lm.Fit.from_params(VAR, VAR_PARAMS)
    means, logs = means_and_logs(x)
    _, predicted = forward(VAR_PARAMS.initial, [VAR_PARAMS.transitions] * 200, logs)
    levels = stats.norm.cdf(x[2:, None], means, np.einsum("kdd->kd", VAR_PARAMS.emissions.covariances) ** 0.5)
    residuals, fitted = lm.pseudo_residuals(fit, x), lm.fitted_values(fit, x, by_component=True)
    assert_close(residuals[2:], stats.norm.ppf(np.einsum("tk,tkd->td", predicted, levels)), 0, 1e-3)
    assert_close(fitted[2:], means, 0, 1e-4)
    assert np.isnan(residuals[:2]).all()
    assert np.isnan(fitted[:2]).all()
    counts = lm.Fit.from_params(lm.HMM(lm.Poisson(), 2), VAR_PARAMS._replace(emissions=TRUTH.emissions))
    first = VAR_PARAMS.initial @ (stats.poisson.cdf(3, [1, 6]) - stats.poisson.pmf(3, [1, 6]) / 2)
    assert_close(lm.pseudo_residuals(counts, [3, 0])[0, 0], stats.norm.ppf(first), 1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lm.HMM(lm.Poisson(), 2, transitions_on=0, initial="stationary"), "no one stationary"),
        (lambda: lm.HMM(lm.Poisson(), 2, allowed=[[1, 1], [0, 1]], initial="stationary"), "reachable"),
        (lambda: lm.HMM(lm.Poisson(), 2, initial="steady"), "initial must be one of"),
        (lambda: lm.Variational(DRIVEN), "no conjugate prior"),
        (lambda: lm.Mixture(lm.Autoregression(1), 2), "whole family of an lm.HMM"),
        (lambda: lm.Autoregression(1, shared="variances"), "shared must be one of"),
        (lambda: lm.fit(KEY, VAR, np.arange(9.0), lengths=[7, 2]), "sequence 1 has 2 step"),
        (lambda: lm.fit(KEY, VAR, lambda: iter([np.ones((9, 1))])), "in memory"),
        (lambda: lm.MarkovChain([1, 0], np.ones((3, 2, 2)) / 2).log_prob(np.zeros((4, 2))), "has 3 matrices"),
        (lambda: lm.MarkovChain([1, 0], np.ones((3, 2, 2))).log_prob(np.zeros((3, 2))), r"transitions\[1\]"),
    ],
)
def test_what_cannot_work_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
