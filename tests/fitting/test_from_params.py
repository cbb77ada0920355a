"""A fit that is made from parameters, against SciPy and the fits that gave them."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import latentmix as lm
from tests.helpers import KEY, assert_close
from tests.storage.cases import FITS, assert_identical, load

MODEL, PARAMS = lm.Mixture(lm.Poisson(), 2), lm.MixtureParams([0.7, 0.3], lm.PoissonParams([[1, 2], [9, 4]]))


def test_it_scores_frames_by_name_and_samples():
    fit = lm.Fit.from_params(MODEL, PARAMS, columns=["a", "b"])
    expected = np.log(stats.poisson.pmf([3, 5], [[1, 2], [9, 4]]).prod(1) @ [0.7, 0.3])
    assert_close(fit.log_prob(pd.DataFrame({"b": [5], "a": [3]}))[0], expected)
    assert_close(fit.sample(KEY, 20_000)[0].mean(0), np.array([3.4, 2.6]), 0.03)
    assert "made from parameters" in repr(fit)


def test_parameters_keep_their_digits(tmp_path):
    params = lm.MixtureParams([0.5, 0.5], lm.GaussianParams([[1.7e9], [1.7e9 + 20]], [[4.0], [4.0]]))
    lm.save(tmp_path / "fit.npz", lm.Fit.from_params(lm.Mixture(lm.Gaussian("diag"), 2), params))
    assert lm.load(tmp_path / "fit.npz").predict([1.7e9 + 9, 1.7e9 + 11]).tolist() == [0, 1]


WITH_LEVELS = ["grouped_regression", "transitions", "structural", "selective"]


@pytest.mark.parametrize("name", WITH_LEVELS)
def test_a_fits_model_brings_the_levels_of_its_covariates(name, tmp_path):
    case, fitted = FITS[name], load(name, 2)
    lm.save(tmp_path / "fit.npz", lm.Fit.from_params(fitted.model, fitted.params, columns=fitted._n_columns))
    known = fitted.model.log_prob(fitted.params, case.x, **case.extra)
    np.testing.assert_allclose(lm.load(tmp_path / "fit.npz").log_prob(case.x, **case.extra), known, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in FITS if name not in WITH_LEVELS])
def test_the_parameters_of_any_model_make_one_that_is_saved(name, tmp_path):
    case, fitted = FITS[name], load(name, 2)
    columns = None if name == "lda" else fitted.columns or fitted._n_columns
    fit = lm.Fit.from_params(case.model, fitted.params, columns=columns)
    assert_identical(fit.params, fitted.params)
    lm.save(tmp_path / "fit.npz", fit)
    assert_identical(case.load(tmp_path / "fit.npz"), fit)


def test_a_fits_model_brings_its_names_and_categories(tmp_path):
    fitted = load("frame", 2)
    lm.save(tmp_path / "fit.npz", lm.Fit.from_params(fitted.model, fitted.params))
    fit = lm.load(tmp_path / "fit.npz")
    assert (fit.columns, fit.categories) == (fitted.columns, fitted.categories)


@pytest.mark.parametrize("member", ["log_likelihood", "n_parameters", "aic", "bic", "update"])
def test_what_needs_rows_is_refused(member):
    with pytest.raises(ValueError, match="made from parameters"):
        getattr(lm.Fit.from_params(MODEL, PARAMS), member)([[1, 2]])


@pytest.mark.parametrize(
    ("params", "columns", "message"),
    [
        (PARAMS._replace(weights=[0.7, 0.7]), None, "params.weights"),
        (PARAMS, ["a"], "is for 2 column"),
        (PARAMS, ["a", "a"], "a name twice"),
    ],
)
def test_bad_parameters_and_columns_are_named(params, columns, message):
    with pytest.raises(ValueError, match=message):
        lm.Fit.from_params(MODEL, params, columns=columns)
