"""The estimators as steps of a pipeline, refitted, updated and aligned."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import mixture
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import latentmix as lm
from latentmix.estimators import BayesianGaussianMixture, Estimator, GaussianMixture, KMeans

RNG = np.random.default_rng(0)
GROUPS = np.tile([0, 1, 0, 2, 0, 1], 25)
# The groups lie so far apart that each row's component is certain, and a fit is the groups' own moments.
X = RNG.normal(size=(150, 4)) + 30 * GROUPS[:, None]
FRAME = pd.DataFrame({"a": X[:, 0], "kind": np.array(list("uvw"))[GROUPS], "b": X[:, 1]})
PARTS = lm.Product([(["a", "b"], lm.Gaussian("diag")), (["kind"], lm.Categorical())])
QUICK = {"method": lm.EM(), "restarts": 1, "random_state": 0}
NAMED = {"n_components": 3, "init_params": "kmeans", "tol": 1e-3, "random_state": 0}
MIXTURES = [
    GaussianMixture(**NAMED),
    BayesianGaussianMixture(**NAMED, covariance_prior=np.eye(4), mean_precision_prior=1e-9),
    Estimator(lm.Mixture(lm.Gaussian("diag"), 3), **QUICK),
]
CLUSTERS = KMeans(3, init="k-means++", random_state=0)
slow = pytest.mark.slow


def each(*estimators):
    return pytest.mark.parametrize("estimator", estimators, ids=lambda own: type(own).__name__)


def centers(estimator):
    if isinstance(estimator, Estimator):
        return estimator.params_.components.means
    return estimator.cluster_centers_ if isinstance(estimator, KMeans) else estimator.means_


def group_means(x, weights=None):
    weights = np.ones(150) if weights is None else weights
    return np.stack([np.average(x, 0, weights * (group == GROUPS)) for group in range(3)])


@each(*MIXTURES)
def test_a_mixture_is_a_middle_step_with_named_columns(estimator):
    frame = pd.DataFrame(X, columns=list("abcd"), index=np.arange(150)[::-1])
    pipeline = make_pipeline(clone(estimator), LogisticRegression()).set_output(transform="pandas")
    assert pipeline.fit(frame, GROUPS).score(frame, GROUPS) == 1
    shares = pipeline[0].transform(frame)
    assert shares.columns.tolist() == [f"{type(estimator).__name__.lower()}{j}" for j in range(3)]
    assert shares.index.equals(frame.index)
    assert_array_equal(shares, pipeline[0].predict_proba(frame))


@each(*MIXTURES, CLUSTERS)
def test_partial_fit_counts_every_row_with_its_weight(estimator):
    estimator, weights = clone(estimator), 1 + np.arange(150) % 4
    for rows in slice(100), slice(100, 101), slice(101, 150):
        estimator = pickle.loads(pickle.dumps(estimator.partial_fit(X[rows], sample_weight=weights[rows])))
    order = estimator.predict(X)[[0, 1, 3]]
    assert_allclose(centers(estimator)[order], group_means(X, weights), atol=1e-6)
    estimator.partial_fit(X + 1, forget=1 - 1e-9)
    assert_allclose(centers(estimator)[order], group_means(X + 1), atol=1e-6)
    centers(estimator)[0] += 1
    with pytest.raises(ValueError, match="has been changed since the fit"):
        estimator.partial_fit(X)


def test_partial_fit_keeps_reg_covar():
    ours = GaussianMixture(**NAMED, reg_covar=0.5).partial_fit(X[:100]).partial_fit(X[100:])
    theirs = mixture.GaussianMixture(**NAMED, reg_covar=0.5).fit(X)
    mine, other = (own.means_[:, 0].argsort() for own in (ours, theirs))
    for name in "weights_", "covariances_", "precisions_", "precisions_cholesky_":
        assert_allclose(getattr(ours, name)[mine], getattr(theirs, name)[other], atol=1e-8)


@slow
def test_kmeans_takes_gaps_in_a_later_batch():
    x = X.copy()
    x[100:, 2] = np.nan
    estimator = clone(CLUSTERS).partial_fit(x[:100]).partial_fit(x[100:])
    expected = [np.nanmean(x[group == GROUPS], 0) for group in range(3)]
    assert_allclose(estimator.cluster_centers_[estimator.predict(X)[[0, 1, 3]]], expected)
    assert_array_equal(estimator.labels_, estimator.predict(x[100:]))


@each(*MIXTURES, CLUSTERS)
def test_an_aligned_estimator_has_every_attribute_reordered_and_goes_on_in_that_order(estimator):
    fitted, order = clone(estimator).fit(X), [2, 0, 1]
    before = pickle.dumps(fitted)
    reference = KMeans(3, init=centers(fitted)[order]).fit(X)
    aligned = lm.align(fitted, reference, X)
    assert pickle.dumps(fitted) == before
    for name, value in vars(fitted).items():
        if name.endswith("_") and name != "lower_bounds_" and isinstance(value, np.ndarray | tuple):
            axis = {"weight_concentration_": 1}.get(name, 0)
            if name != "params_" and np.shape(value)[axis] == 3:
                assert_array_equal(getattr(aligned, name), np.take(value, order, axis), err_msg=name)
    # Between the groups, where the weights matter.
    between = np.linspace(X[0], X[3], 150)
    assert_allclose(aligned.transform(between), fitted.transform(between)[:, order], rtol=1e-9)
    assert_array_equal(getattr(aligned, "labels_", reference.labels_), reference.labels_)
    assert_array_equal(aligned.fit_.predict(X), reference.labels_)
    assert_array_equal(aligned.predict(X), reference.labels_)
    assert_array_equal(aligned.set_params(warm_start=True).fit(X + 1).predict(X), reference.labels_)
    assert_array_equal(aligned.partial_fit(X).predict(X), reference.labels_)


@slow
@pytest.mark.parametrize("kind", [GaussianMixture, BayesianGaussianMixture])
def test_a_tied_covariance_is_not_reordered(kind):
    x = X[:, :3]
    fitted = kind(**NAMED, covariance_type="tied").fit(x)
    aligned = lm.align(fitted, lm.Fit.from_params(lm.KMeans(3), lm.KMeansParams(fitted.means_[::-1])), x)
    assert_array_equal(aligned.covariances_, fitted.covariances_)
    assert_allclose(aligned.predict_proba(x), fitted.predict_proba(x)[:, ::-1])


def test_pipelines_are_aligned_through_their_own_steps():
    old = make_pipeline(FunctionTransformer(np.negative), clone(CLUSTERS)).fit(X)
    new = make_pipeline(StandardScaler(), "passthrough", clone(CLUSTERS).set_params(random_state=3)).fit(X)
    assert (new.predict(X) != old.predict(X)).any()
    assert_array_equal(lm.align(new, old, X).predict(X), old.predict(X))
    with pytest.raises(TypeError, match=r"ends in LogisticRegression; pass its steps"):
        lm.align(make_pipeline(new, LogisticRegression()), old, X)
    with pytest.raises(NotFittedError):
        lm.align(CLUSTERS, old, X)
    with pytest.raises(TypeError, match="another library's mixture"):
        lm.align(new, mixture.GaussianMixture(3).fit(X), X)


@slow
def test_settings_of_single_components_move_with_them():
    model = lm.Mixture(lm.Gaussian("diag"), 3, weights_prior=lm.Dirichlet([1.0, 2.0, 3.0]))
    fitted = Estimator(model, **QUICK).fit(X)
    reference = KMeans(3, init=centers(fitted)[::-1]).fit(X)
    aligned = lm.align(fitted, reference, X).set_params(warm_start=True)
    assert_allclose(aligned.fit(X).params_.weights, fitted.params_.weights[::-1])


@slow
def test_a_warm_start_matches_columns_and_categories_by_name():
    estimator = Estimator(lm.Mixture(PARTS, 3), **QUICK, warm_start=True).fit(FRAME)
    labels = estimator.predict(FRAME)
    # Read alone, these rows would give their categories other codes.
    later = FRAME.assign(kind=pd.Categorical(FRAME["kind"], list("wuv")), a=FRAME["a"] + 1).iloc[:, ::-1]
    assert_array_equal(estimator.fit(later).predict(FRAME), labels)
    means = estimator.params_.components[0].means[labels[[0, 1, 3]]]
    assert_allclose(means, group_means(X[:, :2]) + np.array([1, 0]))
    assert estimator.feature_names_in_.tolist() == ["a", "kind", "b"]
    with pytest.raises(ValueError, match="set warm_start=False"):
        estimator.set_params(model__k=2).fit(FRAME)


@slow
def test_an_unknown_category_can_count_as_missing_in_every_method():
    strict = Estimator(lm.Mixture(PARTS, 3), **QUICK, warm_start=True).fit(FRAME)
    lenient = pickle.loads(pickle.dumps(strict)).set_params(handle_unknown="ignore")
    new, blank = (FRAME.assign(kind=FRAME["kind"].where(FRAME.index != 7, cell)) for cell in ("new", None))
    with pytest.raises(ValueError, match='handle_unknown="ignore"'):
        strict.predict(new)
    for method in "transform", "predict", "score_samples", "bic", "impute":
        assert_array_equal(getattr(lenient, method)(new), getattr(strict, method)(blank))
    for method in "partial_fit", "fit":
        assert getattr(lenient, method)(new).score(FRAME) == getattr(strict, method)(blank).score(FRAME)


@slow
def test_an_array_stands_for_the_frame_in_the_frames_own_order():
    frame = FRAME.assign(kind=GROUPS)
    fitted, x = Estimator(lm.Mixture(PARTS, 3), **QUICK).fit(frame), frame.to_numpy(float, copy=True)
    x[0, 1] = np.nan
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert_array_equal(fitted.impute(x), frame)
    assert fitted.predict(frame.iloc[3].to_dict()) == fitted.predict(frame)[3]


def test_set_params_reaches_the_parts_of_a_product():
    estimator = clone(Estimator(lm.Mixture(PARTS, 3)))
    estimator.set_params(model__family__0__covariance="tied", model__family__1__prior=lm.Dirichlet())
    estimator.set_params(model__family__parts__1__prior__concentration=3)
    expected = [(["a", "b"], lm.Gaussian("tied")), (["kind"], lm.Categorical(prior=lm.Dirichlet(3)))]
    for copy in clone(estimator), pickle.loads(pickle.dumps(estimator)):
        assert repr(copy.model.family) == repr(lm.Product(expected))
    estimator.set_params(model__family__0=lm.StudentT(), model__family__0__df=4)
    assert repr(estimator.model.family.parts[0]) == repr(
        lm.Product([(["a", "b"], lm.StudentT(df=4))]).parts[0]
    )
    with pytest.raises(ValueError, match=r"no argument '2'; use one of \['0', '1'\]"):
        estimator.set_params(model__family__2__prior=None)


@slow
def test_a_grid_search_tunes_one_part():
    frame, name = FRAME.assign(b=FRAME["a"] + 0.1 * X[:, 2] - 3 * GROUPS), "model__family__0__covariance"
    estimator = Estimator(lm.Mixture(PARTS, 3), **QUICK)
    search = GridSearchCV(estimator, {name: ["diag", "full"]}, cv=2, error_score="raise").fit(frame)
    assert search.best_params_ == {name: "full"}
    with pytest.raises(TypeError, match=r"pass fit\.best_estimator_"):
        lm.align(search, search, frame)


def test_column_names_of_mixed_types_are_taken():
    frame = pd.DataFrame(X, columns=["a", 0, "c", 1])
    fitted = clone(MIXTURES[-1]).fit(frame.rename(columns=str)).fit(frame)
    assert (fitted.n_features_in_, hasattr(fitted, "feature_names_in_")) == (4, False)
    assert_array_equal(fitted.predict(frame.iloc[:, ::-1]), fitted.predict(X))
