"""Sequences that go on from the belief that an earlier block ended with."""

import pickle
from functools import cache

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latentmix as lm
from latentmix.numerics.batching import concatenate, take
from tests.helpers import assert_close, quiet_fit, slow_except
from tests.sequences import dense, normal_hmm, smoothed_normal

CHAIN = normal_hmm([0.6, 0.3, 0.1], [[0.8, 0.2, 0], [0.1, 0.7, 0.2], [0.3, 0, 0.7]], [[0, 0], [2, 1], [0, 3]])
SYSTEM = lm.LinearGaussianSSMParams(
    np.array([1.0, -1]),
    np.eye(2),
    np.array([[0.9, 0.3], [-0.3, 0.8]]),
    np.array([[0.3, 0.1], [0.1, 0.2]]),
    np.array([[1.0, 0.5], [0, 1]]),
    np.array([[0.5, 0.2], [0.2, 0.4]]),
    np.array([2.0, 0]),
)
MODELS = {"hmm": (lm.HMM(lm.Gaussian("diag"), 3), CHAIN), "state-space": (lm.LinearGaussianSSM(2), SYSTEM)}
both_models = pytest.mark.parametrize("kind", MODELS)


@cache
def known(kind):
    model, params = MODELS[kind]
    return lm.Fit.from_params(model, jax.tree.map(np.float32, params))


def steps(kind, n=24, seed=1):
    x = np.array(known(kind).sample(jax.random.key(seed), 2048)[0])[:n]
    x[5], x[8, 0] = np.nan, np.nan
    return x


def true_log_prob(kind, x):
    return smoothed_normal(CHAIN, x, [len(x)]).log_probs[0] if kind == "hmm" else dense(SYSTEM, x).log_prob


@both_models
@given(cuts=st.lists(st.integers(1, 24), max_size=5).map(sorted))
def test_blocks_of_any_size_equal_one_pass(kind, cuts):
    fit, x, belief, states, total = known(kind), steps(kind), None, [], 0.0
    for block in np.split(x, cuts):
        total += float(fit.log_prob(block, belief=belief)[0])
        filtered, belief = fit.filter(block, belief=belief, return_belief=True)
        states.append(jax.device_get(filtered))
    assert total == pytest.approx(true_log_prob(kind, x), rel=1e-5)
    assert_close(concatenate(states), fit.filter(x))
    assert_close(fit.forecast(None, 3, belief=belief), fit.forecast(x, 3))


@both_models
def test_every_method_gives_the_same_belief_and_filter_step_takes_it(kind):
    fit, x = known(kind), steps(kind)
    _, belief = fit.filter(x[:20], return_belief=True)
    assert_close(fit.log_prob(x[:20], return_belief=True)[1], belief)
    assert_close(fit.forecast(x[:20], 3, return_belief=True)[1], belief)
    after, log_prob = fit.filter_step(pickle.loads(pickle.dumps(belief)), x[20])
    assert float(log_prob) == pytest.approx(
        true_log_prob(kind, x[:21]) - true_log_prob(kind, x[:20]), abs=1e-4
    )
    assert_close(fit.forecast(x[21:], 3, belief=after), fit.forecast(x, 3))


@both_models
def test_a_filtered_state_serves_as_a_belief(kind):
    fit, x = known(kind), steps(kind)
    last = jax.tree.map(lambda leaf: np.asarray(leaf)[-1], fit.filter(x[:10]))
    as_json = last.tolist() if kind == "hmm" else [leaf.tolist() for leaf in last]
    expected = true_log_prob(kind, x) - true_log_prob(kind, x[:10])
    assert float(fit.log_prob(x[10:], belief=as_json)[0]) == pytest.approx(expected, rel=1e-5)
    assert_close(fit.forecast(None, 3, belief=as_json), fit.forecast(x[:10], 3))


@both_models
def test_each_of_several_sequences_goes_on_from_its_own_belief(kind):
    fit, (a, b, c) = known(kind), (steps(kind, seed=seed) for seed in (1, 2, 3))
    _, belief = fit.filter([a[:3], b[:10], c], return_belief=True)
    found, belief = fit.log_prob(np.r_[a[3:], b[10:]], lengths=[21, 14, 0], belief=belief, return_belief=True)
    expected = [true_log_prob(kind, x) - true_log_prob(kind, x[:n]) for x, n in ((a, 3), (b, 10), (c, 24))]
    assert_close(found, np.array(expected), atol=1e-4)
    assert_close(take(fit.forecast(None, 3, belief=belief), 1), fit.forecast(b, 3))


@pytest.mark.slow
def test_a_long_block_that_is_cut_into_tracks_continues():
    model, x = lm.HMM(lm.Gaussian("diag"), 3, parallel=True), steps("hmm", 2048)
    _, belief = model.log_prob(known("hmm").params, x[:1000], return_belief=True)
    expected = true_log_prob("hmm", x) - true_log_prob("hmm", x[:1000])
    assert_close(model.log_prob(known("hmm").params, x[1000:], belief=belief)[0], expected)


@pytest.mark.parametrize("kind", slow_except(["hmm"], MODELS))
def test_blocks_continue_under_scan_and_have_gradients(kind):
    (model, _), params, x = MODELS[kind], known(kind).params, steps(kind)

    def in_blocks(params):
        first, belief = model.log_prob(params, x[:4], return_belief=True)
        step = lambda belief, block: model.log_prob(params, block, belief=belief, return_belief=True)[::-1]  # noqa: E731
        return first.sum() + jax.lax.scan(step, belief, x[4:].reshape(5, 4, 2))[1].sum()

    whole = jax.jit(jax.value_and_grad(lambda params: model.log_prob(params, x).sum()))(params)
    assert_close(jax.jit(jax.value_and_grad(in_blocks))(params), whole, rtol=2e-3, atol=2e-3)


def test_an_update_counts_the_transition_between_blocks_and_no_new_first_state():
    fit, x = known("hmm"), steps("hmm", 40)
    first = quiet_fit(fit.model, x[:30], init=fit.params, max_iter=0, fixed=["initial"])
    _, belief = first.filter(x[:30], return_belief=True)
    updated = first.update(x[30:], belief=belief)
    # The same chain, started one step early at the belief.
    after = smoothed_normal(
        CHAIN._replace(initial=belief.probs), np.r_[np.full((1, 2), np.nan), x[30:]], [11]
    )
    pairs = smoothed_normal(CHAIN, x[:30], [30]).pairs + after.pairs
    assert_close(updated.params.transitions, pairs / pairs.sum(1, keepdims=True), atol=1e-4)
    assert_close(updated.objective, true_log_prob("hmm", x) - true_log_prob("hmm", x[:30]))
    assert_close(updated._statistics.initial, first._statistics.initial)


@pytest.mark.parametrize(
    ("kind", "size"), [("hmm", 4), pytest.param("state-space", 16, marks=pytest.mark.slow)]
)
def test_updates_by_short_blocks_end_near_the_fit_of_the_whole(kind, size):
    (model, _), x = MODELS[kind], steps(kind, 1000)
    fit, whole = (quiet_fit(model, x[:n], init=known(kind).params, max_iter=30) for n in (600, 1000))
    first, (_, belief) = fit, fit.filter(x[:600], return_belief=True)
    for start in range(600, 1000, size):
        fit, belief = fit.update(x[start : start + size], belief=belief, return_belief=True)
    lost = lambda fit: float(whole.log_prob(x)[0] - fit.log_prob(x)[0])  # noqa: E731
    assert lost(fit) < lost(first) / 2
    assert_close(fit.forecast(None, 1, belief=belief).mean, fit.forecast(x, 1).mean, atol=0.02)


def test_an_impossible_block_leaves_only_its_own_sequence_undefined():
    params = lm.HMMParams([1.0, 0], np.eye(2), lm.BernoulliParams([[0.0], [1.0]]))
    fit = lm.Fit.from_params(lm.HMM(lm.Bernoulli(), 2), jax.tree.map(np.float32, params))
    _, belief = fit.filter([0, 1, 0], lengths=[2, 1], return_belief=True)
    assert_close(fit.log_prob([0, 0], lengths=[1, 1], belief=belief), np.array([np.nan, 0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit, x: fit.filter(x, belief=[0.5, 0.5]), r"belief must have shape \(3,\)"),
        (lambda fit, x: fit.filter(x, belief=[1, 1, 1]), "belief must be at least 0 and sum to 1"),
        (lambda fit, x: fit.filter([x, x[:3]], belief=[1, 0, 0]), r"belief must have shape \(2, 3\)"),
        (lambda fit, x: fit.filter(iter([x]), belief=[1, 0, 0]), "pass each in turn"),
        (
            lambda _, x: known("state-space").filter(x, belief=([0, 0], -np.eye(2))),
            "not symmetric and positive",
        ),
        (lambda _, x: known("state-space").filter(x, belief=0.5), r"or be \(mean, covariance\)"),
        (
            lambda _, x: lm.Fit.from_params(lm.KMeans(1), lm.KMeansParams([[0.0, 0]])).log_prob(
                x, belief=[1]
            ),
            "belief is for a model of sequences",
        ),
    ],
)
def test_a_belief_that_does_not_suit_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(known("hmm"), steps("hmm"))
