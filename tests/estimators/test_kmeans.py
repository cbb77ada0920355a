"""K-means, against scikit-learn's own from the same start."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning

from latentmix.estimators import KMeans
from tests import datasets

X = datasets.iris() + np.random.default_rng(0).normal(0, 0.01, (150, 4))
USUAL = {"n_clusters": 8, "init": "k-means++", "tol": 1e-4, "random_state": 0}


def some_rows(x, k, random_state):
    return x[random_state.permutation(len(x))[:k]]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"random_state": 1},
        {"n_init": 10},
        {"init": "random"},
        {"init": "random", "n_init": 2},
        {"init": X[::19]},
        {"init": some_rows},
        {"init": X[::19], "tol": 0.05},
        {"init": X[::19], "tol": 0},
        {"init": X[::19], "max_iter": 2},
        {"copy_x": False, "algorithm": "elkan", "max_iter": 10**12},
        {"n_clusters": 3, "n_init": 10, "tol": 0.05, "random_state": 2},
    ],
    ids=lambda arguments: "-".join(arguments),
)
@pytest.mark.parametrize("weights", [None, 1 + np.arange(150) % 3], ids=["plain", "weighted"])
def test_each_argument_has_its_meaning(arguments, weights):
    x = X.copy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if "max_iter" in arguments else "error", ConvergenceWarning)
        ours = KMeans(**USUAL | arguments).fit(x, sample_weight=weights)
    assert_array_equal(x, X)
    theirs = cluster.KMeans(**USUAL | arguments).fit(x, sample_weight=weights)
    for name in vars(theirs):
        if name.endswith("_"):
            assert_allclose(getattr(ours, name), getattr(theirs, name), err_msg=name)
    for method in "predict", "transform":
        assert_allclose(getattr(ours, method)(X + 0.1), getattr(theirs, method)(X + 0.1))
    assert ours.score(X, sample_weight=weights) == pytest.approx(theirs.score(X, sample_weight=weights))
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())


def test_tol_follows_the_variances_without_the_weights():
    arguments, weights = USUAL | {"tol": 0.02, "random_state": 1}, np.where(np.arange(150) < 50, 100, 1)
    ours, theirs = (kind(**arguments).fit(X, sample_weight=weights) for kind in (KMeans, cluster.KMeans))
    assert ours.n_iter_ == theirs.n_iter_
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_)


@pytest.mark.parametrize("kind", [cluster.KMeans, KMeans])
def test_too_few_distinct_rows_give_a_convergence_warning(kind):
    with pytest.warns(ConvergenceWarning, match="distinct"):
        kind(**USUAL).fit(np.tile(np.arange(20.0).reshape(5, 4), (30, 1)))


def test_given_centres_are_one_start_and_verbose_tells_of_each(capsys):
    with pytest.warns(RuntimeWarning, match="one start and not 5"):
        KMeans(**USUAL | {"init": X[::19]}, n_init=5, verbose=1).fit(X)
    assert capsys.readouterr().out.count("Converged") == 1
    KMeans(**USUAL, n_init=3, verbose=1).fit(X)
    assert capsys.readouterr().out.count("Converged") == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:only one of")
def test_the_default_search_is_as_good_as_many_starts():
    x = X.astype(np.float32)
    ours = KMeans(random_state=0).fit(x)
    assert ours.inertia_ <= cluster.KMeans(n_init=100, random_state=0).fit(x).inertia_ * (1 + 1e-5)
    assert ours.cluster_centers_.dtype == ours.transform(x).dtype == np.float32


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [{}, {"init": "k-means++", "n_init": 5, "tol": 0}])
def test_with_gaps_centres_are_the_means_of_the_observed_cells(arguments):
    rng = np.random.default_rng(0)
    groups = np.arange(150) % 3
    x = rng.normal(size=(150, 4)) + 10 * groups[:, None]
    x[:, 1:][rng.random((150, 3)) < 0.4] = np.nan
    fitted = KMeans(3, random_state=0, **arguments).fit(x)
    order = fitted.labels_[:3]
    assert_array_equal(fitted.labels_, order[groups])
    assert_array_equal(fitted.fit_.predict(x), fitted.labels_)
    centers = np.stack([np.nanmean(x[groups == group], 0) for group in range(3)])
    assert_allclose(fitted.cluster_centers_[order], centers)
    inertia = np.nansum((x - centers[groups]) ** 2)
    assert_allclose(
        [fitted.inertia_, -fitted.fit_.objective, (fitted.transform(x).min(1) ** 2).sum()], inertia
    )


def test_a_frames_bad_cell_is_named():
    frame = pd.DataFrame({"width": [1.0, pd.NA, 2.0], "depth": ["1", "3,5", "2"]})
    with pytest.raises(ValueError, match="'3,5' at row 1, column 'depth'"):
        KMeans(2).fit(frame)
