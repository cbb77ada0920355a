"""A sparse matrix gives what its dense copy gives."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from sklearn import cluster

import latentmix as lm
from latentmix.data.layout.sparse import Sparse, dense, products, sums_by_label, weighted_sums
from latentmix.estimators import KMeans
from tests.helpers import KEY, assert_close, quiet_fit

MODELS = {
    "k-means": lm.KMeans(3),
    "cosine": lm.KMeans(3, metric="cosine"),
    "multinomial": lm.Mixture(lm.Multinomial(), 3),
    "bernoulli": lm.Mixture(lm.Bernoulli(), 3),
    "directions": lm.Mixture(lm.VonMisesFisher("tied"), 3),
}
TOPICS = np.arange(150) % 3


def documents(name="multinomial", words=60):
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(words, 10 / words), 3)
    counts = np.stack([rng.multinomial(rng.integers(20, 40), topics[topic]) for topic in TOPICS])
    return counts > 0 if name == "bernoulli" else counts


@given(st.integers(0, 1000), st.floats(0, 1))
def test_products_are_those_of_the_dense_matrix(seed, density):
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=(40, 30)) * (rng.random((40, 30)) < density * rng.random((40, 1))))
    matrix, labels = np.float32(rng.normal(size=(3, 30))), np.int32(rng.integers(3, size=40))
    cells = Sparse.of(sparse.csr_array(x), np.float32, np.ones(40, bool))
    members = np.eye(3, dtype="f4")[labels].T
    found = _all_products(cells, matrix, labels, members)
    assert_close(found, (x.T, matrix @ x.T, members @ x, members @ x), atol=1e-4)


@jax.jit
def _all_products(cells, matrix, labels, members):
    by_label = sums_by_label(labels, 3, members.sum(0), cells)
    return dense(cells), products(matrix, cells), weighted_sums(members, cells), by_label


@pytest.mark.parametrize("name", MODELS)
def test_fits_scores_and_updates_agree(name):
    x, weights = documents(name), np.arange(150) % 4
    start = np.where(np.arange(150) % 5, TOPICS, 0)
    ours, theirs = (
        quiet_fit(MODELS[name], own, init_labels=start, weights=weights) for own in (sparse.coo_matrix(x), x)
    )
    assert_close(ours.params, theirs.params, rtol=1e-3, atol=1e-4)
    assert_close(ours.objective, theirs.objective, rtol=1e-5)
    table = sparse.csr_array(x)
    assert np.array_equal(ours.predict(table), theirs.predict(x))
    assert ours.predict(table[:0]).shape == (0,)
    if isinstance(MODELS[name], lm.Mixture):
        assert_close(ours.log_prob(table), ours.log_prob(x), rtol=1e-5, atol=1e-3)
    assert_close(ours.update(table[:50]).params, theirs.update(x[:50]).params, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"), [("k-means", 60), ("cosine", 1500), ("multinomial", 1500), ("directions", 60)]
)
def test_the_search_ends_at_the_same_optimum(name, words):
    x = documents(name, words)
    ours = quiet_fit(MODELS[name], sparse.csr_array(x))
    assert_close(ours.objective, quiet_fit(MODELS[name], x, init_labels=TOPICS).objective, rtol=1e-5)


@pytest.mark.slow
def test_a_table_that_would_take_terabytes_is_fitted():
    rows, columns = 40_000, 2**20
    rng, topics = np.random.default_rng(0), np.arange(rows) % 2
    words = topics[:, None] * (columns - 50) + rng.integers(50, size=(rows, 10))
    x = sparse.coo_array((np.ones(words.size), (np.repeat(np.arange(rows), 10), words.ravel())))
    fit = lm.fit(KEY, lm.KMeans(2), x, init_labels=np.where(np.arange(rows) % 3, topics, 0))
    assert np.array_equal(fit.predict(x), topics)


def test_a_column_far_from_zero_is_fitted_in_more_digits():
    x = np.float32(np.c_[documents(), 30_000 + TOPICS])
    ours, theirs = (quiet_fit(lm.KMeans(3), own, init_labels=TOPICS) for own in (sparse.csr_array(x), x))
    assert_close(ours.objective, theirs.objective, rtol=1e-5)


def test_certain_outcomes_rule_a_row_out():
    x, probs = np.array([[1, 0, 1], [0, 0, 1], [1, 1, 0]]), np.array([[1, 0, 0.3]])
    params = lm.MixtureParams(np.ones(1), lm.BernoulliParams(probs))
    scores = lm.Mixture(lm.Bernoulli(), 1).log_prob(params, sparse.csr_array(x))
    assert_close(scores, stats.bernoulli.logpmf(x, probs).sum(1))


@pytest.mark.parametrize(
    ("name", "row", "options", "error", "text"),
    [
        ("cosine", 0, {}, ValueError, "row 7.*zero vector"),
        ("directions", 0, {}, ValueError, "row 7.*zero vector"),
        ("multinomial", 0.5, {}, ValueError, "0.5 at row 7.*whole numbers"),
        ("bernoulli", np.nan, {}, ValueError, "row 7.*cannot have gaps"),
        ("k-means", np.inf, {}, ValueError, "infinite.*row 7"),
        ("multinomial", 1, {"method": lm.Gradient(optax.adam(0.1))}, TypeError, "no gradients"),
    ],
)
def test_refusals_name_the_cause(name, row, options, error, text):
    x = np.float64(documents(name))
    x[7] = row
    with pytest.raises(error, match=text):
        lm.fit(KEY, MODELS[name], sparse.csr_array(x), **options)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_the_estimator_agrees_with_scikit_learn(init):
    x, options = sparse.csr_matrix(np.float64(documents())), {"n_init": 1, "random_state": 0, "tol": 1e-4}
    ours, theirs = (kind(3, init=init, **options).fit(x) for kind in (KMeans, cluster.KMeans))
    assert_close((ours.cluster_centers_, ours.inertia_), (theirs.cluster_centers_, theirs.inertia_))
    assert_close(ours.transform(x), theirs.transform(x))
    assert np.array_equal(ours.predict(x), theirs.labels_)
