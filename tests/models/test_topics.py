"""Latent Dirichlet allocation, against scikit-learn and float64 formulas."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.special import digamma
from sklearn.decomposition import LatentDirichletAllocation

import latentmix as lm
from latentmix.models.topics.concentration import best_concentration
from tests import datasets
from tests.helpers import KEY, assert_close, quiet_fit

RNG = np.random.default_rng(0)
MODEL = lm.LDA(3)
# The last 30 words are never used.
TOPICS = np.pad(RNG.dirichlet(np.full(270, 0.1), 3), [(0, 0), (0, 30)])


def corpus(documents, concentration=(0.3, 0.3, 0.3)):
    lengths = RNG.choice([5, 50, 1000], (documents, 1), p=[0.2, 0.75, 0.05])
    return RNG.poisson(lengths * RNG.dirichlet(concentration, documents) @ TOPICS)


X, HELD_OUT = np.vstack([np.zeros((1, 300), int), corpus(199)]), corpus(20)


@pytest.fixture(scope="module")
def fit():
    return lm.fit(KEY, MODEL, sparse.csr_array(X), restarts=1)


def of_peer(peer):
    sizes = peer.components_.sum(1)
    return lm.LDAParams(peer.components_ / sizes[:, None], sizes, np.full(len(sizes), peer.doc_topic_prior_))


def test_the_bound_and_a_step_match_scikit_learn():
    options = {"mean_change_tol": 1e-6, "max_doc_update_iter": 1000, "random_state": 0}
    before, after = (LatentDirichletAllocation(3, max_iter=n, **options).fit(X) for n in (4, 5))
    bound, statistics = lm.e_step(MODEL, of_peer(before), X)
    assert bound == pytest.approx(before.score(X), rel=2e-5)
    assert_close(lm.m_step(MODEL, statistics), of_peer(after), 2e-3, 1e-4)


def test_a_document_is_scored_at_its_fixed_point_and_under_the_exact_probability(fit):
    topics, prior = np.float64(fit.params.topics), np.full(3, 1 / 3)
    found = np.float64(fit.posterior(HELD_OUT)) * (1 + HELD_OUT.sum(1, keepdims=True))
    weights = np.exp(digamma(found))
    assert_close(found, prior + weights * (HELD_OUT / (weights @ topics) @ topics.T), 0.01, 0.01)
    short = HELD_OUT[HELD_OUT.sum(1) < 10]
    exact = np.log(np.exp(short @ np.log(RNG.dirichlet(prior, 50_000) @ topics).T).mean(1))
    assert_close(exact - fit.log_prob(short), 0.75, atol=0.77)


def test_the_topics_are_recovered_and_edge_cases_hold(fit):
    distances = np.abs(np.float64(fit.params.topics)[:, None] - TOPICS).sum(2)
    rows, columns = linear_sum_assignment(distances)
    assert distances[rows, columns].max() < 0.2
    assert_close(
        np.take_along_axis(np.asarray(fit.params.topics), np.array(fit.top_words()), 1),
        -np.sort(-fit.params.topics)[:, :10],
    )
    assert_close((fit.posterior(X)[0], fit.log_prob(X)[0]), (np.full(3, 1 / 3), 0))
    assert fit.perplexity(np.tile(HELD_OUT, (10, 1))) == pytest.approx(
        float(fit.perplexity(HELD_OUT)), rel=1e-4
    )
    assert np.isfinite(fit.log_prob(np.eye(300)[-1:])).all()
    assert "vocabulary of 300" in str(fit)


def test_no_documents_have_no_scores_and_one_undefined_perplexity(fit):
    assert (fit.posterior(X[:0]).shape, fit.log_prob(X[:0]).shape) == ((0, 3), (0,))
    assert fit.perplexity(X[:0]).shape == ()
    assert np.isnan(fit.perplexity(X[:0]))


@pytest.mark.parametrize("truth", [[0.002, 0.01, 0.05], [0.2, 0.5, 1.0], [0.3, 2.0, 5.0]])
def test_the_best_concentration_has_the_given_expected_logs(truth):
    mean_logs = np.float32(digamma(truth) - digamma(np.sum(truth)))
    found = np.full(3, 1 / 3, np.float32)
    for _ in range(10):
        found = jax.jit(best_concentration)(found, mean_logs)
    assert_close(found, np.array(truth), 1e-3)


@given(seed=st.integers(0, 1000), concentration=st.sampled_from([0.001, 0.05, 2.0]))
def test_the_bound_never_falls(seed, concentration):
    model = lm.LDA(3, concentration, concentration)
    fit = quiet_fit(model, X, jax.random.key(seed), restarts=1, max_iter=30, tol=0)
    assert np.diff(fit.trace).min() > 2e-6 * fit.objective


def test_every_form_of_the_counts_gives_the_same_fit(fit):
    names = [f"word {number}" for number in range(300)]
    rows, columns = np.nonzero(X)
    repeats = X[rows, columns]
    tokens = sparse.coo_matrix((np.ones(X.sum()), (rows.repeat(repeats), columns.repeat(repeats))), X.shape)
    for x in tokens, sparse.csc_array(X), np.float16(X).tolist(), pd.DataFrame(X, columns=names):
        other = lm.fit(KEY, MODEL, x, restarts=1)
        assert_close(other.params, fit.params)
    assert other.top_words(2) == fit.top_words(2, names)
    assert_close(other.posterior(pd.DataFrame(HELD_OUT, columns=names)[names[::-1]]), fit.posterior(HELD_OUT))


@pytest.mark.slow
def test_integer_weights_equal_repeated_documents(fit):
    weights = np.resize([0, 3, 1, 0], len(X))
    steps = (
        lm.e_step(MODEL, fit.params, X, weights=weights),
        lm.e_step(MODEL, fit.params, X.repeat(weights, 0)),
    )
    assert_close(*((value, lm.m_step(MODEL, statistics)) for value, statistics in steps), 1e-4)
    assert_close(fit.update(HELD_OUT).params.sizes.sum(), 300 + X.sum() + HELD_OUT.sum())


@pytest.mark.slow
def test_the_concentration_is_learned():
    fit = lm.fit(KEY, lm.LDA(3, learn_concentration=True), corpus(2000, [0.2, 0.5, 1]), restarts=1, tol=1e-5)
    assert np.diff(fit.trace).min() > 2e-6 * fit.objective
    assert_close(np.sort(fit.params.concentration), np.array([0.2, 0.5, 1]), 0.2)


@pytest.mark.slow
def test_minibatches_come_near_in_three_passes():
    x = corpus(3000)
    options = {"method": lm.MinibatchEM(100), "max_iter": 3, "tol": 0}
    stochastic, batch = (quiet_fit(MODEL, x, restarts=1, **own) for own in (options, {}))
    assert stochastic.perplexity(HELD_OUT) < 1.01 * batch.perplexity(HELD_OUT)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_one_pass_of_minibatches_is_as_good_as_scikit_learns():
    x, model = datasets.reuters(), lm.LDA(20)
    train, test = x[np.arange(x.shape[0]) % 5 > 0], x[::5]
    peer = LatentDirichletAllocation(20, learning_method="online", batch_size=32, max_iter=1, random_state=0)
    fit = quiet_fit(model, train, method=lm.MinibatchEM(32), restarts=1, max_iter=1)
    assert fit.perplexity(test) < model.perplexity(of_peer(peer.fit(train)), test)


@pytest.mark.slow
def test_jit_equals_eager(fit):
    traced = jax.jit(lambda x: lm.fit(KEY, MODEL, x, restarts=1))(np.float32(X))
    assert_close(traced.objective, fit.objective, 1e-4)
    assert_close(jax.jit(fit.log_prob)(np.float32(HELD_OUT)), fit.log_prob(HELD_OUT), 1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_held_out_news_is_explained_as_well_as_by_scikit_learn():
    x, model = datasets.reuters(), lm.LDA(10)
    train, test = x[np.arange(x.shape[0]) % 5 > 0], x[::5]
    peer = of_peer(LatentDirichletAllocation(10, random_state=0).fit(train))
    assert quiet_fit(model, train).perplexity(test) < model.perplexity(peer, test)


@pytest.mark.parametrize("value", [-1, 0.5, np.nan, np.inf])
def test_a_value_that_is_no_count_is_named(value):
    x = sparse.csr_array([[0, 0, 0], [1, 0, 2], [0, value, 1]])
    with pytest.raises(ValueError, match=f"value {value} at row 2, column 1; LDA takes counts"):
        lm.fit(KEY, MODEL, x)


def test_other_bad_input_is_refused(fit):
    for call, message in (
        (lambda: lm.fit(KEY, MODEL, 0 * X), "no words"),
        (lambda: lm.fit(KEY, MODEL, X, weights=[1]), "one per document"),
        (lambda: lm.fit(KEY, MODEL, X, method=lm.GeneralizedEM()), "cannot fit LDA"),
        (lambda: fit.posterior(X[:, :5]), "same vocabulary"),
        (lambda: fit.update(X[:, :5]), "same vocabulary"),
        (lambda: fit.impute(X), "has no impute"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
