"""Inference on bare log-likelihoods, by both recursions and both foldings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax

import latentmix as lm
from latentmix.data.layout.tracks import ScanCosts, fold
from latentmix.models.hmm import logs, scaled
from latentmix.models.hmm.trellis import Trellis
from tests.helpers import KEY, assert_close, exact32
from tests.sequences import enumerated_marginals, every_path, forward_backward, log, split

LENGTHS = [5, 1, 6, 2, 4]
LONG = [700, 1, 299, 24]
ONE_WAY = np.array([1.0, 0, 0]), np.array([[0.875, 0.125, 0], [0, 0.875, 0.125], [0, 0, 1]])
both_foldings = pytest.mark.parametrize("parallel", [False, True])


def random_chain(seed, rows, k=3, spread=2.0):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.ones(k), k) * (np.eye(k) + (rng.random((k, k)) < 0.7) > 0)
    evidence = exact32(spread * rng.normal(size=(rows, k)))
    return rng.dirichlet(np.ones(k)), transitions / transitions.sum(1, keepdims=True), evidence


@both_foldings
@given(seed=st.integers(0, 999), spread=st.sampled_from([0.5, 3.0, 100.0]))
def test_inference_matches_enumeration(parallel, seed, spread):
    *chain, evidence = random_chain(seed, sum(LENGTHS), spread=spread)
    model, pieces = lm.MarkovChain(*chain, parallel), split(evidence, LENGTHS)
    tables = [every_path(*chain, piece) for piece in pieces]
    filtered = [enumerated_marginals(*chain, p[: t + 1])[t] for p in pieces for t in range(len(p))]
    smoothed = np.concatenate([enumerated_marginals(*chain, piece) for piece in pieces])
    assert_close(model.log_prob(pieces), np.array([logsumexp(s) for _, s in tables]), atol=1e-5 * spread)
    assert_close(model.filter(pieces), np.array(filtered))
    assert_close(model.posterior(evidence, lengths=LENGTHS), smoothed)
    assert model.predict(pieces).tolist() == np.concatenate([p[s.argmax()] for p, s in tables]).tolist()


@both_foldings
def test_paths_are_drawn_from_the_posterior(parallel):
    *chain, evidence = random_chain(1, 8, spread=0.7)
    drawn = lm.MarkovChain(*chain, parallel).sample_posterior(KEY, evidence, 20_000, lengths=[4, 4])
    codes = np.reshape(drawn, (-1, 2, 4)) @ 3 ** np.arange(3, -1, -1)
    for own, piece in zip(codes.T, split(evidence, [4, 4]), strict=True):
        probs, shares = softmax(every_path(*chain, piece)[1]), np.bincount(own, minlength=81) / len(own)
        assert (abs(shares - probs) <= 5 * np.sqrt(probs / len(own))).all()
    assert abs(np.corrcoef(codes.T)[0, 1]) < 0.03


@both_foldings
def test_gradients_match_finite_differences(parallel):
    _, transitions, evidence = random_chain(2, sum(LENGTHS))
    point = np.array([0.25, 0.75, 0]), transitions, evidence
    rng = np.random.default_rng(0)
    direction, mix = [rng.normal(size=a.shape) * (a != 0) for a in point], rng.normal(size=evidence.shape)

    def ours(initial, transitions, evidence):
        chain = lm.MarkovChain(initial, transitions, parallel)
        smoothed = (chain.posterior(evidence, lengths=LENGTHS) * np.float32(mix)).sum()
        return smoothed + chain.log_prob(evidence, lengths=LENGTHS) @ jnp.arange(5.0)

    def truth(step):
        found = forward_backward(*(a + step * b for a, b in zip(point, direction, strict=True)), LENGTHS)
        return (found.marginals * mix).sum() + found.log_probs @ np.arange(5.0)

    gradient = jax.jit(jax.grad(ours, (0, 1, 2)))(*map(np.float32, point))
    slope = sum((np.float64(a) * b).sum() for a, b in zip(gradient, direction, strict=True))
    assert slope == pytest.approx((truth(1e-6) - truth(-1e-6)) / 2e-6, rel=1e-4)


@both_foldings
@given(place=st.integers(0, sum(LONG) - 1), state=st.integers(0, 2), size=st.sampled_from([60, 800, 1e5]))
def test_an_impossible_looking_step_anywhere_in_a_one_way_chain(parallel, place, state, size):
    states = np.concatenate([np.arange(n) * 3 // n for n in LONG])
    evidence = exact32(
        -8.0 * (states[:, None] - np.arange(3)) ** 2 + np.random.default_rng(0).random((1024, 3))
    )
    evidence[place] = np.where(np.arange(3) == state, 0, -size)
    chain, expected = lm.MarkovChain(*ONE_WAY, parallel), forward_backward(*ONE_WAY, evidence, LONG)
    assert_close(chain.log_prob(evidence, lengths=LONG), expected.log_probs, rtol=1e-6, atol=1e-4)
    assert_close(chain.posterior(evidence, lengths=LONG), expected.marginals, atol=1e-3)


@both_foldings
def test_a_state_lost_at_both_ends_is_found_in_the_middle(parallel):
    evidence = np.zeros((1024, 3))
    evidence[[0, 350, 699], 1] = -200, 1000, -200
    chain = np.full(3, 1 / 3), np.eye(3)
    expected = forward_backward(*chain, evidence, LONG)
    assert_close(lm.MarkovChain(*chain, parallel).posterior(evidence, lengths=LONG), expected.marginals)
    assert_close(lm.MarkovChain(*chain, parallel).log_prob(evidence, lengths=LONG), expected.log_probs)


@both_foldings
@pytest.mark.parametrize("bad", [-np.inf, np.nan])
def test_an_undefined_sequence_leaves_the_others_alone(parallel, bad):
    *chain, evidence = random_chain(3, 1024)
    expected, model = forward_backward(*chain, evidence, LONG), lm.MarkovChain(*chain, parallel)
    evidence[690] = bad
    assert_close(model.log_prob(evidence, lengths=LONG), np.r_[bad, expected.log_probs[1:]])
    marginals = model.posterior(evidence, lengths=LONG)
    assert np.isnan(marginals[:700]).all()
    assert_close(marginals[700:], expected.marginals[700:])
    assert ((np.asarray(model.predict(evidence, lengths=LONG)) == -1) == (np.arange(1024) < 700)).all()


@pytest.mark.parametrize(("k", "cutting"), [(3, 0), (20, 0), (20, np.inf)])
def test_the_scaled_recursion_is_trusted_and_right_on_ordinary_chains(k, cutting):
    *chain, evidence = random_chain(4, 1024, k, spread=5.0)
    folding, weights = fold(np.int32(LONG), 1024, ScanCosts(8, cutting)), np.float32([1, 2, 0.5, 0])
    tracks = folding.tracks._replace(weights=folding.arranged(np.repeat(weights, LONG), 0))

    @jax.jit
    def both(initial, transitions, evidence):
        trellis = Trellis.of(initial, transitions, evidence, tracks)
        return *scaled.smooth(trellis), logs.smooth(trellis)

    fast, is_doubtful, exact = both(
        *(np.float32(a) for a in (*map(log, chain), folding.arranged(evidence).T))
    )
    expected = forward_backward(*chain, evidence, LONG, weights)
    assert not is_doubtful
    for found in fast, exact:
        assert_close(found.transitions, expected.pairs, atol=1e-4)
        assert_close(found.marginals.T[folding.slots], expected.marginals)


def test_long_paths_are_the_same_in_both_foldings():
    *chain, evidence = random_chain(5, 1024)
    paths = [lm.MarkovChain(*chain, parallel).predict(evidence, lengths=LONG) for parallel in (False, True)]
    assert paths[0].tolist() == paths[1].tolist()


@pytest.mark.slow
@both_foldings
def test_a_million_steps_keep_their_digits(parallel):
    """With identical rows in the transition matrix, the steps are independent and the truth is a sum."""
    probs, evidence = np.array([0.25, 0.75]), exact32(np.random.default_rng(0).normal(-2, 2, (10**6, 2)))
    chain = lm.MarkovChain(probs, np.tile(probs, (2, 1)), parallel)
    assert_close(chain.log_prob(evidence), logsumexp(evidence + np.log(probs), 1).sum(), rtol=1e-6)
    assert_close(chain.posterior(evidence), softmax(evidence + np.log(probs), 1))


def test_traced_lengths_work_and_wrong_ones_give_nan():
    *chain, evidence = random_chain(6, sum(LENGTHS))
    score = jax.jit(lambda lengths: lm.MarkovChain(*chain).log_prob(evidence, lengths=lengths))
    assert_close(score(np.array(LENGTHS)), forward_backward(*chain, evidence, LENGTHS).log_probs)
    assert np.isnan(score(np.array([5, 1, 6, 2, 3]))).all()


@given(st.lists(st.integers(1, 50) | st.integers(1, 5000), min_size=1, max_size=300), st.integers(1, 512))
def test_folding_keeps_order_and_pads_little(lengths, most_tracks):
    rows = sum(lengths)
    tracks, slots, sources = fold(np.int32(lengths), rows, ScanCosts(most_tracks))
    assert sources[slots].tolist() == list(range(rows))
    assert all((np.diff(own) == tracks.count).all() for own in split(slots, lengths))
    assert np.flatnonzero(tracks.starts[slots]).tolist() == [0, *np.cumsum(lengths)[:-1]]
    assert len(sources) <= 3.2 * rows + 32


def test_one_long_sequence_does_not_pad_thousands_of_short_ones():
    lengths = np.int32([100_000] + [10] * 5000)
    for cutting in 0, np.inf:
        assert len(fold(lengths, 150_000, ScanCosts(512, cutting)).sources) < 2 * 150_000
