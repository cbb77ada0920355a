import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans

import latentmix as lm
from tests.helpers import (
    KEY,
    assert_close,
    clusters,
    exact32,
    inertia,
    mixture,
    quiet_fit,
    same_partition,
    warned_fit,
)

MODEL = lm.KMeans(3)
X = clusters(gap=1.5)[0]


@given(seed=st.integers(0, 10_000))
def test_lloyd_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    start, weights = X[rng.choice(600, 3, replace=False)], rng.uniform(0.5, 2, 600)
    peer = KMeans(3, init=start, n_init=1, tol=0).fit(X, sample_weight=weights)
    fit = lm.fit(KEY, MODEL, X, init=lm.KMeansParams(start), weights=weights, tol=1e-10)
    assert_close((fit.params.centers, -fit.objective), (peer.cluster_centers_, peer.inertia_))
    np.testing.assert_array_equal(fit.predict(X), peer.labels_)
    np.testing.assert_array_equal(fit.posterior(X), np.eye(3)[peer.labels_])
    assert np.diff(fit.trace).min() > -1e-6 * peer.inertia_


def test_em_becomes_lloyd_as_the_shared_variance_vanishes():
    lloyd = lm.m_step(MODEL, lm.e_step(MODEL, lm.KMeansParams(X[:3]), X)[1]).centers

    def gap(variance):
        start = lm.MixtureParams([0.2, 0.3, 0.5], lm.GaussianParams(X[:3], variance * np.eye(3)))
        stepped = lm.m_step(mixture("tied"), lm.e_step(mixture("tied"), start, X)[1])
        return np.abs(stepped.components.means - lloyd).max()

    assert gap(1.0) > gap(1e-2) > 1e-5 > gap(1e-8)


@pytest.mark.parametrize(
    ("gap", "scale", "offset"), [(1e4, 1, 0), (12, 1e-12, 0), (12, 1e12, 0), (12, 1, 1e5)]
)
def test_offsets_and_scales(gap, scale, offset):
    x, labels = clusters(gap=gap)
    x = exact32(x * scale + offset)
    fit = lm.fit(KEY, MODEL, x)
    assert same_partition(fit.predict(x), labels)
    expected = inertia([x[labels == j].mean(0) for j in range(3)], x)
    assert float(-fit.objective) == pytest.approx(expected, rel=1e-4, abs=0)


def test_stopping_does_not_depend_on_the_units():
    steps = [
        lm.fit(KEY, MODEL, X * s, init=lm.KMeansParams(X[:3] * s)).n_iter for s in (2.0**-30, 1, 2.0**30)
    ]
    assert steps[0] == steps[1] == steps[2] > 3


@pytest.mark.parametrize("start", [np.zeros((3, 3)), np.array([[0.0] * 3, [1e3] * 3, [2e3] * 3])])
def test_empty_clusters_are_put_to_use(start):
    x, labels = clusters()
    fit = lm.fit(KEY, MODEL, x, init=lm.KMeansParams(start))
    assert same_partition(fit.predict(x), labels)
    assert np.diff(fit.trace).min() >= 0


def test_fewer_distinct_rows_than_clusters_terminates():
    x = np.array([[0.1, 0.2, 0.3], [0.7, 0.9, 1.1]])[np.arange(600) % 2]
    fit, text = warned_fit(MODEL, x)
    assert fit.converged
    assert fit.objective == 0
    assert sorted(fit.diagnostics.effective_counts.tolist()) == [0, 300, 300]
    assert "fewer distinct rows than k" in text


def test_a_partition_starts_at_its_means():
    labels = np.arange(600) % 3
    fit = quiet_fit(MODEL, X, init_labels=labels, max_iter=0)
    assert_close(fit.params.centers, np.array([X[labels == j].mean(0) for j in range(3)]))


def test_lost_detail_is_flagged():
    fit, text = warned_fit(MODEL, np.float32(clusters()[0] * [20, 1, 1] + [1.7e9, 0, 0]))
    assert fit.diagnostics.imprecise_columns.tolist() == [True, False, False]
    assert "column 0" in text


@pytest.mark.parametrize(
    "use",
    [
        lambda f: f.log_likelihood,
        lambda f: f.aic,
        lambda f: f.bic,
        lambda f: f.log_prob(X),
        lambda f: f.sample(KEY, 2),
    ],
)
def test_there_is_no_likelihood(use):
    fit = lm.fit(KEY, MODEL, X)
    assert fit.n_parameters == 9
    assert "inertia" in str(fit)
    with pytest.raises(ValueError, match=r"undefined for KMeans.*spherical"):
        use(fit)


def test_a_row_that_cannot_be_scored_gets_no_label():
    labels = jax.jit(MODEL.predict)(lm.KMeansParams(X[:3]), np.array([X[1], [np.nan, 0, 0]]))
    assert labels.tolist() == [1, -1]


@pytest.mark.parametrize("outlier", [0, 1e9])
@pytest.mark.slow
def test_small_distant_clusters_are_found_among_many_rows(outlier):
    x = np.r_[np.random.default_rng(0).normal(size=100_000), np.repeat([1000, 2000, 3000], 3), outlier]
    centers = np.sort(lm.fit(KEY, lm.KMeans(5), x, restarts=1).params.centers[:, 0])
    assert {1000, 2000, 3000} <= set(np.round(centers).tolist())


def test_distant_rows_get_their_nearest_centre():
    params = lm.KMeansParams([[0.0, 5], [10, 0], [-10, 0]])
    assert lm.KMeans(3).predict(params, [[1e9, 0], [-1e9, 0], [0, 1e9]]).tolist() == [1, 2, 0]


def many_centres(rng, spread):
    """Enough coordinates for products to screen the centres, in two groups that are `spread` apart."""
    centers = rng.normal(size=(40, 16)) + spread * rng.integers(2, size=(40, 1))
    x = centers[rng.integers(40, size=1500)] + rng.normal(size=(1500, 16))
    return exact32(centers), exact32(x)


@given(seed=st.integers(0, 10_000), spread=st.sampled_from([0, 30, 1e3, 1e5]))
def test_screened_centres_give_the_exact_nearest(seed, spread):
    centers, x = many_centres(np.random.default_rng(seed), spread)
    centers[7], model = centers[3], lm.KMeans(40)
    distances = ((x[:, None] - centers) ** 2).sum(2)
    labels = np.asarray(model.predict(lm.KMeansParams(centers), x))
    assert (distances[np.arange(len(x)), labels] < distances.min(1) * (1 + 1e-6)).all()
    assert 7 not in labels
    fit = quiet_fit(model, x, init=lm.KMeansParams(centers), max_iter=0)
    assert float(-fit.objective) == pytest.approx(distances.min(1).sum(), rel=1e-5)


def test_screening_keeps_to_rows_that_can_be_scored():
    centers, x = many_centres(np.random.default_rng(0), 0)
    x[0, 0], x[1] = np.nan, 1e9 * np.eye(16)[2]
    labels = jax.jit(jax.vmap(lm.KMeans(40).predict, (None, 0)))(lm.KMeansParams(centers), x[None])
    assert labels[0, :2].tolist() == [-1, centers[:, 2].argmax()]


@pytest.mark.parametrize("spread", [0, 1e5])
def test_seeds_chosen_by_products_find_every_cluster(spread):
    rng = np.random.default_rng(0)
    centers = 100 * rng.normal(size=(40, 16)) + spread * rng.integers(2, size=(40, 1))
    labels = np.arange(1500) % 40
    x = centers[labels] + rng.normal(size=(1500, 16))
    assert same_partition(quiet_fit(lm.KMeans(40), x, restarts=1, max_iter=0).predict(x), labels)
