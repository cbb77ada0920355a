"""The switching state-space model, against the enumeration of its regimes."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

import latentmix as lm
from tests.helpers import KEY, assert_close, exact32, quiet_fit, warned_fit
from tests.models.test_gaussian_chain import Arrays, joint
from tests.models.test_state_space import holed, random_params

MODEL = lm.SwitchingSSM(2, 2)


def turning_params(angle=0.25, push=0.1, noise=0.3, stay=0.98):
    turns = np.array([[[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in (angle, -angle)])
    chain, eye = np.array([[stay, 1 - stay], [1 - stay, stay]]), np.eye(2)
    dynamics = 0.99 * turns, np.zeros((2, 2)), push**2 * np.stack([eye, eye])
    return lm.SwitchingSSMParams(
        np.full(2, 0.5), chain, eye[0], eye, *dynamics, eye, np.zeros(2), noise**2 * eye
    )


def simulated(params, steps, seed=0):
    rng = np.random.default_rng(seed)
    regimes, states = np.cumsum(rng.random(steps) < params.transitions[0, 1]) % 2, [params.initial_mean]
    for regime in regimes[1:]:
        states.append(
            rng.multivariate_normal(
                params.transition_matrix[regime] @ states[-1], params.transition_covariance[regime]
            )
        )
    return exact32(states + rng.multivariate_normal(np.zeros(2), params.emission_covariance, steps)), regimes


def varied_params(seed):
    rng, first, second = np.random.default_rng(seed), random_params(seed), random_params(seed + 1)
    return lm.SwitchingSSMParams(
        rng.dirichlet([3, 3]),
        rng.dirichlet([3, 3], 2),
        *first[:2],
        np.stack([first.transition_matrix, second.transition_matrix]),
        rng.normal(size=(2, 2)),
        np.stack([first.transition_covariance, second.transition_covariance]),
        first.emission_matrix,
        first.emission_offset,
        first.emission_covariance,
    )


def enumerated(params, x):
    """Every path of the regimes, its log joint density with x, and the states' moments given both."""
    paths = np.array(list(itertools.product(range(2), repeat=len(x))))
    emissions = [
        np.broadcast_to(own, (len(x), *own.shape))
        for own in (params.emission_matrix, params.emission_covariance)
    ]
    truths = []
    for path in paths:
        dynamics = (
            own[path]
            for own in (params.transition_matrix, params.transition_covariance, params.transition_offset)
        )
        truths.append(
            joint(Arrays(*params[2:4], *dynamics, x - params.emission_offset, *emissions), (False, False))
        )
    log_probs, means, covariances = map(np.array, zip(*truths, strict=True))
    log_priors = np.log(params.initial[paths[:, 0]]) + np.log(
        params.transitions[paths[:, :-1], paths[:, 1:]]
    ).sum(1)
    return paths, log_priors + log_probs, means, covariances


def mean_field_bound(params, x):
    """Structured mean field on the dense Gaussians: the bound at which it settles from each path."""
    _, scores, means, covariances = enumerated(params, x)
    means, precisions = (
        means.reshape(len(means), -1),
        np.linalg.inv(covariances.reshape(len(means), 2 * len(x), -1)),
    )
    bounds = []
    for shares in np.eye(len(scores)):
        for _ in range(60):
            covariance = np.linalg.inv(np.tensordot(shares, precisions, 1))
            gaps = covariance @ np.einsum("p,pab,pb->a", shares, precisions, means) - means
            products = precisions @ covariance
            divergences = (
                np.einsum("pa,pab,pb->p", gaps, precisions, gaps) + np.trace(products, 0, 1, 2) - len(gaps.T)
            )
            logits = scores - (divergences - np.linalg.slogdet(products)[1]) / 2
            shares = np.exp(logits - logsumexp(logits))
        bounds.append(logsumexp(logits))
    return np.array(bounds)


@given(seed=st.integers(0, 999))
def test_the_bound_is_that_of_mean_field_and_lies_under_the_enumerated_likelihood(seed):
    params, x = varied_params(seed), holed(seed)[:5]
    x[-1] = np.nan_to_num(x[-1])
    bound = float(MODEL.log_prob(params, x)[0])
    assert bound < logsumexp(enumerated(params, x)[1]) + 1e-4
    assert np.abs(mean_field_bound(params, x) - bound).min() < 2e-3


def test_missing_steps_at_the_end_change_nothing_and_a_gap_follows_the_chain():
    params, lengths = turning_params(stay=0.9), [150, 1, 249]
    x = simulated(params, 400)[0]
    x[60:151], x[200:350] = np.nan, np.nan
    bounds = MODEL.log_prob(params, x, lengths=lengths)
    posterior = MODEL.posterior(params, x, lengths=lengths)
    assert_close(bounds[:2], np.append(MODEL.log_prob(params, x[:60]), 0), atol=2e-3)
    assert_close(posterior[70], posterior[60] @ np.linalg.matrix_power(params.transitions, 10), atol=1e-3)
    assert_close(posterior[np.array([149, 150, 275])], np.full((3, 2), 0.5), atol=1e-3)


@pytest.mark.slow
def test_padding_leaves_a_fit_as_it_was_and_long_gaps_are_named():
    x, options = simulated(turning_params(), 1000)[0], {"init": turning_params()}
    plain = quiet_fit(MODEL, x[:400], **options)
    x[400:-1] = np.nan
    assert "60% of the steps lie in long gaps" in warned_fit(MODEL, x, **options)[1]
    x[-1] = np.nan
    padded = lm.fit(KEY, MODEL, x, **options)
    assert_close(padded.objective, plain.objective, atol=0.05)
    assert_close(padded.params.transitions, plain.params.transitions, atol=1e-3)


def test_one_regime_is_the_linear_model():
    linear, x, lengths = (
        random_params(0)._replace(transition_offset=np.array([0.3, -1])),
        holed(0),
        [12, 1, 19],
    )
    params = varied_params(0)._replace(
        initial=[1],
        transitions=[[1]],
        **{name: getattr(linear, name)[None] for name in lm.SwitchingSSMParams._fields[4:7]},
    )
    pairs = (lm.SwitchingSSM(1, 2), params), (lm.LinearGaussianSSM(2), linear)
    found, expected = (
        quiet_fit(model, x, lengths=lengths, init=own, method=lm.EM(), max_iter=3) for model, own in pairs
    )
    assert_close([found.trace, found.log_likelihood], [expected.trace, expected.log_likelihood], 1e-4)
    assert found.n_parameters == expected.n_parameters
    assert_close(
        lm.smoothed_states(found, x, lengths=lengths), expected.posterior(x, lengths=lengths), 1e-3, 1e-3
    )
    assert_close(found.forecast(x, 3)[1:], expected.forecast(x, 3)[1:], 1e-3, 1e-3)


def test_the_filter_and_a_forecast_are_exact_where_nothing_was_merged():
    """Both regimes share the first state, so two steps need no merging."""
    params, x = varied_params(3), holed(3)[1:3]
    paths, scores, means, covariances = enumerated(params, np.r_[x, np.full((3, 3), np.nan)])
    shares = np.exp(scores - logsumexp(scores))
    probs, mean = np.einsum("p,ptk->tk", shares, np.eye(2)[paths]), np.tensordot(shares, means, 1)
    gaps, matrix = means - mean, params.emission_matrix
    spread = np.einsum("p,ptatb->tab", shares, covariances) + np.einsum("p,pta,ptb->tab", shares, gaps, gaps)
    observed = (
        mean @ matrix.T + params.emission_offset,
        matrix @ spread @ matrix.T + params.emission_covariance,
    )
    assert_close(MODEL.forecast(params, x, 3), [own[2:] for own in (probs, *observed)], 1e-4, 1e-4)
    belief, first = MODEL.filter_step(params, None, x[0])
    belief, second = MODEL.filter_step(params, belief, x[1])
    assert_close([belief.probs, first + second], [probs[1], logsumexp(scores)], 1e-4)
    assert_close(MODEL.forecast(params, x[:0], 3, belief=belief).mean, observed[0][2:], 1e-4, 1e-4)


def test_samples_have_the_enumerated_moments():
    params = varied_params(1)
    x, regimes = jax.vmap(lambda key: MODEL.sample(key, params, 3))(jax.random.split(KEY, 20_000))
    paths, scores, means, _ = enumerated(params, np.full((3, 3), np.nan))
    assert_close(np.mean(regimes, 0), np.exp(scores) @ paths, atol=0.015)
    expected = np.tensordot(np.exp(scores), means, 1) @ params.emission_matrix.T + params.emission_offset
    assert_close(np.mean(x, 0), expected, atol=0.1)


@pytest.mark.parametrize("method", [lm.EM(), pytest.param(None, marks=pytest.mark.slow)], ids=str)
def test_the_bound_never_falls_on_ragged_sequences_with_gaps(method):
    x, lengths = simulated(turning_params(), 400)[0], [150, 1, 249]
    x[np.random.default_rng(0).random(x.shape) < 0.15], x[40:50] = np.nan, np.nan
    start = turning_params(0.1, 0.3, 0.6, 0.8)
    fit = quiet_fit(MODEL, x, lengths=lengths, weights=[1, 1, 2], init=start, method=method, max_iter=60)
    assert np.diff(fit.trace).min() > -2e-3
    assert fit.trace[-1] > fit.trace[0] + 100
    assert fit.objective > fit.trace[-1] - 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_keys", "missing", "least"),
    [(10, slice(0), 0.93), (1, slice(None, None, 3), 0.9)],
    ids=["complete", "every third step missing"],
)
def test_the_default_fit_finds_which_way_a_state_turns(n_keys, missing, least):
    x, regimes = simulated(turning_params(), 3000)
    x[missing] = np.nan
    shares = np.array(
        [np.mean(quiet_fit(MODEL, x, key).predict(x) == regimes) for key in jax.random.split(KEY, n_keys)]
    )
    assert np.mean(np.maximum(shares, 1 - shares) > least) >= 0.9


def test_bad_input_is_named():
    params, x = turning_params(), np.zeros((4, 2))
    with pytest.raises(ValueError, match=r"transition_matrix must have shape \(2, 2, 2\)"):
        MODEL.log_prob(params._replace(transition_matrix=np.eye(2)), x)
    with pytest.raises(ValueError, match=r"transition_covariance\[0\] is singular"):
        lm.fit(KEY, MODEL, x, init=params._replace(transition_covariance=np.zeros((2, 2, 2))))
    with pytest.raises(ValueError, match="covariates are not used"):
        lm.fit(KEY, MODEL, x, covariates=x)
    with pytest.raises(ValueError, match="use criterion='cv' or 'silhouette'"):
        lm.select(KEY, [lm.SwitchingSSM(1, 2), MODEL], x, criterion="elbo")
