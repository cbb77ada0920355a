"""The two mixtures, against scikit-learn's own from the same start."""

import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal, norm
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning

import latentmix as lm
from latentmix.estimators import BayesianGaussianMixture, GaussianMixture
from tests import datasets

X = datasets.iris()
USUAL = {
    "n_components": 3,
    "tol": 1e-3,
    "reg_covar": 1e-6,
    "max_iter": 100,
    "n_init": 1,
    "init_params": "kmeans",
    "random_state": 0,
}
FINITE = {"weight_concentration_prior_type": "dirichlet_distribution"}
# A start on few rows may end in a doubtful fit, of which scikit-learn says nothing.
pytestmark = pytest.mark.filterwarnings("ignore::latentmix.FitWarning")
slow = pytest.mark.slow
FORMS = ["full", *(pytest.param(form, marks=slow) for form in ("tied", "diag", "spherical"))]


def both(kind, **arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return [own(**USUAL | arguments).fit(X) for own in (kind, getattr(mixture, kind.__name__))]


def assert_same(ours, theirs, tolerance=1e-7, apart=()):
    if isinstance(ours, BayesianGaussianMixture):
        # scikit-learn's ELBO lacks its constants.
        apart = *apart, "lower_bound_", "lower_bounds_"
    names = [name for name in vars(theirs) if name.endswith("_")]
    assert all(hasattr(ours, name) for name in names)
    for name in set(names) - set(apart):
        mine, other = (np.asarray(getattr(own, name), float) for own in (ours, theirs))
        assert mine.shape == other.shape, name
        assert_allclose(mine, other, rtol=tolerance, atol=tolerance * np.abs(other).max(), err_msg=name)


@pytest.mark.parametrize("form", FORMS)
def test_every_attribute_and_method_matches(form):
    ours, theirs = both(GaussianMixture, covariance_type=form, reg_covar=0.02, tol=1e-5)
    assert_same(ours, theirs)
    for method in "predict", "predict_proba", "score_samples", "score", "aic", "bic":
        result = getattr(ours, method)(X)
        assert isinstance(result, np.ndarray | float)
        assert_allclose(result, getattr(theirs, method)(X), rtol=1e-7, atol=1e-9)
    for mine, other in zip(ours.sample(50), theirs.sample(50), strict=True):
        assert_allclose(mine, other, atol=1e-6)


@pytest.mark.parametrize(
    "arguments",
    [
        {"init_params": "k-means++"},
        {"init_params": "random", "tol": 1e-6, "max_iter": 30},
        {"init_params": "random_from_data"},
        {"init_params": "random", "n_init": 4},
        {"init_params": "random", "random_state": 5},
        {"tol": 0.1},
        {"tol": 0.05, "n_init": 8, "init_params": "random_from_data"},
        {"tol": 0.1, "max_iter": 10**12},
        {"tol": 0, "max_iter": 40},
        {"max_iter": 1},
        {"reg_covar": 0.5},
        {"weights_init": [0.1, 0.1, 0.8], "max_iter": 2},
        {"means_init": X[[0, 60, 120]]},
        {"precisions_init": np.linalg.inv(np.cov(X.T)) * np.arange(1, 4)[:, None, None]},
    ],
    ids=lambda arguments: "-".join(arguments),
)
def test_each_argument_has_its_meaning(arguments):
    ours, theirs = both(GaussianMixture, **arguments)
    # From single rows, scikit-learn's first weights do not sum to one, which shifts its first bound.
    is_from_rows = arguments.get("init_params") in ("k-means++", "random_from_data")
    assert_same(ours, theirs, 1e-6, apart=["lower_bounds_"] * is_from_rows)
    assert_allclose(ours.lower_bounds_[1:], theirs.lower_bounds_[1:], rtol=1e-6)
    _, usual = both(GaussianMixture)
    assert not np.array_equal(theirs.means_, usual.means_)


@pytest.mark.parametrize("form", FORMS[::-1][1:])
@pytest.mark.parametrize(
    ("column", "reg_covar"), [(3, 1e-9), (100 * (np.arange(150) < 50), 1e-6)], ids=["constant", "coarse"]
)
def test_no_floor_overrides_reg_covar(form, column, reg_covar):
    x, arguments = X.copy(), USUAL | {"covariance_type": form, "reg_covar": reg_covar}
    x[:, 1] = column
    ours, theirs = (kind(**arguments).fit(x) for kind in (GaussianMixture, mixture.GaussianMixture))
    assert_same(ours, theirs, 1e-4)


def test_without_steps_the_last_start_is_kept():
    assert_same(
        *both(GaussianMixture, init_params="random", n_init=3, max_iter=0),
        apart=["lower_bound_", "lower_bounds_"],
    )


def test_a_warm_start_takes_attributes_that_were_set_by_hand():
    _, fitted = both(GaussianMixture, max_iter=2)
    ours, theirs = (kind(**USUAL, warm_start=True) for kind in (GaussianMixture, mixture.GaussianMixture))
    for own in ours, theirs:
        vars(own).update({name: value for name, value in vars(fitted).items() if name.endswith("_")})
    assert_same(ours.fit(X[::-1]), theirs.fit(X[::-1]))


def test_a_whole_start_draws_nothing_and_no_step_returns_it():
    start = {"weights_init": [0.2, 0.3, 0.5], "means_init": X[:3], "precisions_init": [2 * np.eye(4)] * 3}
    rng = np.random.RandomState(0)
    fitted = GaussianMixture(**USUAL | start | {"max_iter": 0, "random_state": rng}).fit(X)
    for name, value in start.items():
        assert_allclose(getattr(fitted, name.removesuffix("init")), value)
    assert rng.rand() == np.random.RandomState(0).rand()


def test_a_warm_start_goes_on_step_by_step_until_it_converges():
    ours, theirs = both(GaussianMixture, warm_start=True, max_iter=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        while not theirs.converged_:
            assert_same(ours.fit(X), theirs.fit(X))
    with pytest.raises(ValueError, match="set warm_start=False"):
        ours.set_params(n_components=2).fit(X)


def test_stopping_short_warns_in_both_libraries_terms():
    with pytest.warns(ConvergenceWarning, match="Raise max_iter or tol") as caught:
        GaussianMixture(**USUAL | {"max_iter": 2}).fit(X)
    assert [(issubclass(w.category, lm.FitWarning), w.filename) for w in caught] == [(True, __file__)]


def test_verbose_prints_at_its_interval(capsys):
    GaussianMixture(**USUAL).fit(X)
    assert capsys.readouterr() == ("", "")
    steps = GaussianMixture(**USUAL, verbose=True, verbose_interval=3).fit(X).n_iter_
    printed = capsys.readouterr()
    assert printed.out.count("  step ") == steps // 3 > 0
    assert "objective=" in printed.err


def test_a_weight_repeats_a_row():
    weights = np.arange(150) % 3
    start = {"weights_init": [0.2, 0.3, 0.5], "means_init": X[::50], "precisions_init": [np.eye(4)] * 3}
    ours = GaussianMixture(**USUAL | start).fit(X, sample_weight=weights)
    repeated = np.repeat(X, weights, 0)
    theirs = mixture.GaussianMixture(**USUAL | start).fit(repeated)
    assert_same(ours, theirs)
    for method in "score", "aic", "bic":
        expected = getattr(theirs, method)(repeated)
        assert getattr(ours, method)(X, sample_weight=weights) == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["kmeans", "k-means++", "random", "random_from_data"])
def test_no_start_uses_a_row_of_zero_weight(kind):
    x, weights = np.where(np.arange(150)[:, None] < 100, 1e6, X), np.arange(150) >= 100
    fitted = GaussianMixture(**USUAL | {"init_params": kind, "max_iter": 0}).fit(x, sample_weight=weights)
    assert fitted.means_.max() < 10


@pytest.mark.parametrize("form", FORMS[::-1])
@pytest.mark.parametrize("kind", [GaussianMixture, BayesianGaussianMixture])
def test_what_is_assigned_predicts_as_in_scikit_learn(kind, form):
    arguments = FINITE if kind is BayesianGaussianMixture else {}
    pair = both(kind, covariance_type=form, tol=0, max_iter=5, **arguments)
    for own in pair:
        own.means_, own.precisions_cholesky_ = own.means_[::-1] + 0.1, own.precisions_cholesky_ / 3
    # The expectations of an axis-aligned posterior differ a little from scikit-learn's.
    tolerance = 0.02 if arguments and form in ("diag", "spherical") else 1e-6
    assert_allclose(*(own.predict_proba(X) for own in pair), atol=tolerance)


def test_attributes_are_what_scores_and_samples():
    fitted, _ = both(GaussianMixture)
    labels, order = fitted.predict(X), [2, 0, 1]
    fitted = pickle.loads(pickle.dumps(fitted))
    for name in "weights_", "means_", "covariances_":
        setattr(fitted, name, getattr(fitted, name)[order])
    assert_array_equal(np.take(order, fitted.predict(X)), labels)
    x, labels = fitted.sample(20_000)
    assert (np.diff(labels) >= 0).all()
    assert_allclose(np.bincount(labels) / len(x), fitted.weights_, atol=0.02)
    assert_allclose(x[labels == 1].mean(0), fitted.means_[1], atol=0.03)
    assert_allclose(np.cov(x[labels == 1].T), fitted.covariances_[1], atol=0.03)
    assert_array_equal(fitted.sample(20_000)[0], x)
    assert not np.array_equal(fitted.set_params(random_state=1).sample(20_000)[0], x)


@slow
def test_the_defaults_search_whatever_the_units_and_type():
    x = (X * 1e-5).astype(np.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fitted = GaussianMixture(3, random_state=0).fit(x)
    assert fitted.score(x) * 150 + 600 * np.log(1e-5) == pytest.approx(-180.186, abs=0.01)
    assert fitted.means_.dtype == fitted.predict_proba(x).dtype == np.float32
    assert len(fitted.fit_.restart_objectives) == 64
    assert not jax.config.jax_enable_x64


@slow
def test_a_component_that_only_reg_covar_holds_open_does_not_win():
    fitted = GaussianMixture(3, reg_covar=1e-6, n_init=200, random_state=0).fit(X)
    assert len(fitted.fit_.restart_objectives) == 200
    assert fitted.fit_.restart_objectives.max() > -170
    assert fitted.score(X) * 150 == pytest.approx(-180.186, abs=0.01)


@slow
def test_missing_cells_give_the_closed_form_of_a_monotone_pattern():
    x = X[:, 2:].copy()
    x[::3, 1] = np.nan
    fitted = GaussianMixture(tol=1e-13, init_params="kmeans").fit(x)
    slope, intercept = np.polyfit(*x[np.arange(150) % 3 > 0].T, 1)
    (mean,), (covariance,) = fitted.means_, fitted.covariances_
    assert_allclose(mean, [x[:, 0].mean(), intercept + slope * x[:, 0].mean()], rtol=1e-6)
    assert_allclose(covariance[0], x[:, 0].var() * np.array([1, slope]), rtol=1e-6)
    expected = norm(mean[0], covariance[0, 0] ** 0.5).logpdf(x[0, 0])
    assert_allclose(
        fitted.score_samples(x)[:2], [expected, multivariate_normal(mean, covariance).logpdf(x[1])]
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"weight_concentration_prior": 30},
        {"mean_precision_prior": 0.01},
        {"mean_prior": [1, 2, 3, 4]},
        {"degrees_of_freedom_prior": 20},
        {"covariance_prior": 0.1 * np.eye(4) + 0.05},
        {"reg_covar": 0.1},
        {"init_params": "random", "random_state": 3},
        {"init_params": "k-means++"},
        {"init_params": "random_from_data"},
        {"warm_start": True},
    ],
    ids=lambda arguments: "-".join(arguments),
)
def test_each_bayesian_argument_has_its_meaning(arguments):
    ours, theirs = both(BayesianGaussianMixture, tol=0, max_iter=12, **FINITE | arguments)
    with pytest.warns(ConvergenceWarning):
        assert_same(ours.fit(X), theirs.fit(X))
    for method in "predict", "predict_proba", "score_samples", "score":
        assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), rtol=1e-7, atol=1e-9)


def test_the_bayesian_tol_is_about_the_total_bound_and_the_best_start_wins():
    for tol in 1.0, 1e-4:
        ours, theirs = both(BayesianGaussianMixture, tol=tol, max_iter=500, **FINITE)
        assert ours.converged_
        assert abs(ours.n_iter_ - theirs.n_iter_) <= 1
    arguments, rng = USUAL | FINITE | {"init_params": "random", "tol": 1.0}, np.random.RandomState(0)
    bounds = [
        BayesianGaussianMixture(**arguments | {"random_state": rng}).fit(X).lower_bound_ for _ in "abcd"
    ]
    assert BayesianGaussianMixture(**arguments | {"n_init": 4}).fit(X).lower_bound_ == max(bounds) > bounds[0]


def test_bayesian_weights_repeat_rows_in_the_default_priors_too():
    weights = np.arange(150) % 3
    ours = BayesianGaussianMixture(**USUAL | FINITE).fit(X, sample_weight=weights)
    repeated = np.repeat(X, weights, 0)
    assert_allclose(ours.mean_prior_, repeated.mean(0))
    assert_allclose(ours.covariance_prior_, np.cov(repeated.T))
    assert ours.mean_precision_.sum() == pytest.approx(3 + weights.sum())


@slow
@pytest.mark.parametrize(
    ("form", "prior", "tolerance"),
    [("tied", 0.2 * np.eye(4), 1e-7), ("diag", [0.1, 0.2, 0.3, 0.4], 0.01), ("spherical", 0.3, 0.01)],
)
def test_the_other_bayesian_covariances(form, prior, tolerance):
    """Each M-step is the same. Without correlations scikit-learn's E-step still takes a Wishart's moments."""
    arguments = {"covariance_type": form, "covariance_prior": prior, "tol": 0, **FINITE}
    ours, theirs = both(BayesianGaussianMixture, max_iter=0, **arguments)
    assert_same(ours, theirs)
    assert_same(*both(BayesianGaussianMixture, max_iter=30, **arguments), tolerance)


@slow
def test_the_dirichlet_process():
    """Here the last component takes all that is left, so its weight is a little higher."""
    arguments = {"n_components": 4, "tol": 0, "max_iter": 300, "weight_concentration_prior": 0.1}
    ours, theirs = both(BayesianGaussianMixture, **arguments | {"max_iter": 0})
    assert_same(ours, theirs, apart=["weights_"])
    assert_allclose(ours.weights_, theirs.weights_, atol=2e-3)
    ours = BayesianGaussianMixture(**USUAL | arguments | {"tol": 1e-9}).fit(X)
    theirs.set_params(warm_start=True, max_iter=300, tol=1e-9)
    vars(theirs).update({name: getattr(ours, name) for name in vars(theirs) if name.endswith("_")})
    assert_allclose(theirs.fit(X).means_, ours.means_, atol=0.01)
    assert_allclose(theirs.weights_, ours.weights_, atol=2e-3)
    assert (ours.score_samples(X) < ours.fit_.log_prob(X)).all()


@slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_dirichlet_process_keeps_the_numbering_of_its_start(seed):
    ours, theirs = both(BayesianGaussianMixture, tol=0, max_iter=20, random_state=seed)
    assert_allclose(ours.means_, theirs.means_, atol=0.02)
    assert_allclose(ours.weights_, theirs.weights_, atol=0.01)


@slow
def test_the_bayesian_defaults_find_the_groups_despite_gaps_and_a_copied_column():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 4)) + 12 * (np.arange(150)[:, None] < 50)
    x[::7, 0] = np.nan
    fitted = BayesianGaussianMixture(n_components=4, random_state=0).fit(x)
    assert_allclose(fitted.weights_[:2], [2 / 3, 1 / 3], atol=0.02)
    x[:, 3] = x[:, 2]
    assert_allclose(fitted.fit(x).weights_[:2], [2 / 3, 1 / 3], atol=0.02)
    assert_allclose(np.diag(fitted.covariance_prior_), np.nanvar(x, 0, ddof=1), rtol=0.01)


@slow
@pytest.mark.parametrize("form", ["spherical", "diag"])
def test_the_bayesian_defaults_do_not_shrink_wide_data(form):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 500))[np.arange(200) % 2] + rng.normal(size=(200, 500))
    fitted = BayesianGaussianMixture(**USUAL | {"n_components": 2}, covariance_type=form).fit(x)
    assert 0.9 < np.median(fitted.covariances_) < 1.1


def test_warnings_name_a_frames_columns():
    frame = pd.DataFrame(X * [1, 1, 0, 1], columns=list("abcd"))
    with pytest.warns(lm.FitWarning, match="constant in every row: column 'c'"):
        assert GaussianMixture(**USUAL).fit(frame).fit_.columns == tuple("abcd")
