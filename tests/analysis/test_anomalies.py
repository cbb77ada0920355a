import pickle
from functools import cache

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import latentmix as lm
from tests.helpers import KEY, quiet_fit

NAMES = ["height", "weight", "pulse", "age"]
SCALES = np.array([1e-2, 1, 1e2, 1])
COVARIANCE = np.outer(SCALES, SCALES) * np.array([[1, 0.9, 0, 0], [0.9, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@cache
def gaussian():
    params = lm.MixtureParams(np.ones(1), lm.GaussianParams(np.zeros((1, 4)), COVARIANCE[None]))
    return lm.Fit.from_params(lm.Mixture(lm.Gaussian(), 1), jax.tree.map(np.float32, params), columns=NAMES)


@cache
def detector():
    return lm.AnomalyDetector(KEY, gaussian())


@given(st.lists(st.booleans(), min_size=4, max_size=4).filter(any), st.floats(0.05, 3))
def test_the_score_is_the_p_value_of_the_observed_cells(seen, score):
    root = np.linalg.cholesky(COVARIANCE[np.ix_(seen, seen)])
    row = np.full(4, np.nan)
    row[seen] = root[:, 0] * stats.chi2.isf(10**-score, sum(seen)) ** 0.5
    # Four standard errors of a share among 2,048 rows.
    assert detector().score([row])[0] == pytest.approx(score, abs=4 * (10**score / 2048) ** 0.5 / np.log(10))


def test_an_empty_row_is_typical_and_scores_go_on_rising_beyond_the_reference():
    assert detector().score([[np.nan] * 4])[0] == pytest.approx(-np.log10(0.5))
    scores = detector().score([[0, 0, 0, age] for age in (0, 3, 6, 60, 1e30)])
    assert (np.diff(scores) > 0).all()
    assert scores[-1] == np.inf


def test_a_reference_calibrates_a_wrong_model_for_every_pattern_of_gaps():
    rng = np.random.default_rng(0)
    reference, x = np.split(rng.standard_t(3, size=(12_000, 4)) * SCALES, [2000])
    assert detector().is_anomaly(x).mean() > 0.2
    calibrated = lm.AnomalyDetector(KEY, gaussian(), reference, false_alarms=0.05)
    for seen in [1, 1, 1, 1], [0, 1, 0, 0], [1, 0, 1, 1]:
        assert calibrated.is_anomaly(np.where(seen, x, np.nan)).mean() == pytest.approx(0.05, abs=0.015)


def test_a_reference_may_have_gaps_and_a_score_does_not_depend_on_its_batch():
    rng = np.random.default_rng(0)
    x = np.where(rng.random((6000, 4)) < 0.3, np.nan, rng.multivariate_normal(np.zeros(4), COVARIANCE, 6000))
    calibrated = lm.AnomalyDetector(KEY, gaussian(), x[:2000], false_alarms=0.05)
    alone = pickle.loads(pickle.dumps(calibrated)).score(x[2000:2001])
    assert calibrated.is_anomaly(x[2000:]).mean() == pytest.approx(0.05, abs=0.015)
    assert calibrated.score(x[2000:])[0] == pytest.approx(alone[0], abs=1e-3)


def test_explain_names_the_columns_that_make_a_row_odd():
    rows = SCALES * [[0, 0, 1, 1], [0, 0, 9, 0], [0, np.nan, -7, 12], [5, 5, 0, 0], [9, -9, 9, 9]]
    found = detector().explain(pd.DataFrame(rows, columns=NAMES)[NAMES[::-1]])
    assert found[:3] == [(), ("pulse",), ("age", "pulse")]
    assert set(found[3]) == {"height", "weight"}
    assert len(found[4]) == 3
    # Each is ordinary alone, but not beside the other.
    assert detector().explain(SCALES * [[1.5, -1.5, 0, 0]]) in ([("height",)], [("weight",)])


def test_categories_have_ties_and_unknown_values():
    table = pd.DataFrame({"plan": ["basic"] * 700 + ["plus"] * 297 + ["trial"] * 3})
    fit = quiet_fit(lm.Mixture(lm.Categorical(), 1), table)
    found = lm.AnomalyDetector(KEY, fit, table, unknown="missing")
    rows = [{"plan": plan} for plan in ("basic", "plus", "trial", "gold")]
    assert 10 ** -found.score(rows) == pytest.approx(np.array([650.5, 152, 2, 500.5]) / 1001, rel=1e-3)
    assert found.explain(rows) == [(), (), ("plan",), ()]


@pytest.mark.slow
def test_a_regression_is_scored_given_its_covariates():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=500)
    x = 5 * inputs + rng.normal(size=500)
    fit = quiet_fit(lm.Mixture(lm.LinearRegression(), 1), x, covariates=inputs)
    assert lm.AnomalyDetector(KEY, fit, x, covariates=inputs).explain([5, 5], covariates=[1, -1]) == [
        (),
        (0,),
    ]
    with pytest.raises(ValueError, match="pass reference and its covariates"):
        lm.AnomalyDetector(KEY, fit)


def test_what_cannot_be_calibrated_is_refused():
    chain = lm.HMMParams([1.0], [[1.0]], lm.PoissonParams([[1.0]]))
    with pytest.raises(ValueError, match="use the log-density from filter_step"):
        lm.AnomalyDetector(KEY, lm.Fit.from_params(lm.HMM(lm.Poisson(), 1), chain))
    with pytest.raises(ValueError, match="not a probability model"):
        lm.AnomalyDetector(KEY, lm.Fit.from_params(lm.KMeans(1), lm.KMeansParams([[0.0]])))
    with pytest.raises(ValueError, match="reference has 5 usable"):
        lm.AnomalyDetector(KEY, gaussian(), np.zeros((5, 4)))
    with pytest.raises(ValueError, match="false_alarms is a share"):
        lm.AnomalyDetector(KEY, gaussian(), false_alarms=5)
