"""`OutlierDetector`, against the Mahalanobis distance and on planted outliers."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.covariance import EmpiricalCovariance

import latentmix as lm
from latentmix.estimators import OutlierDetector
from tests import datasets

X = datasets.iris()


def test_a_gaussian_flags_the_share_of_rows_that_is_farthest():
    detector = OutlierDetector(lm.Gaussian(), contamination=0.1, random_state=0)
    flags, distances = detector.fit_predict(X), EmpiricalCovariance().fit(X).mahalanobis(X)
    assert_array_equal(np.flatnonzero(flags == -1), np.sort(distances.argsort()[-15:]))
    assert_array_equal([len(columns) > 0 for columns in detector.explain(X)], flags == -1)
    assert np.isfinite(detector.score_samples(X * 1e200)).all()
    detector.offset_ = -np.inf
    assert not any(detector.explain(X))


@pytest.mark.slow
def test_the_false_alarms_do_not_depend_on_which_cells_are_missing():
    x, new = np.random.default_rng(0).normal(size=(2, 2000, 4)) * [1, 100, 0.01, 1]
    detector = OutlierDetector(lm.Gaussian("diag"), contamination=0.05, random_state=0).fit(x)
    for hidden in [], [1], [2, 3]:
        rows = np.where(np.isin(np.arange(4), hidden), np.nan, new)
        assert (detector.predict(rows) == -1).mean() == pytest.approx(0.05, abs=0.02)


@pytest.mark.slow
def test_the_default_finds_outliers_that_lie_together_and_names_their_columns():
    rng, group = np.random.default_rng(0), np.arange(300) % 2
    frame = pd.DataFrame({"kind": np.array(["a", "b"])[group], "size": rng.normal(10 * group), "flag": group})
    frame.loc[:8, "size"] = rng.normal(30, 0.5, 9)
    detector = pickle.loads(pickle.dumps(OutlierDetector(contamination=0.03, random_state=0).fit(frame)))
    assert_array_equal(np.flatnonzero(detector.predict(frame) == -1), np.arange(9))
    assert set(detector.explain(frame[:9])) == {("size",)}
    row = {"kind": "a", "size": 0, "flag": 0}
    ordinary, contradictory, unheard_of = detector.score_samples(
        [row, row | {"kind": "b"}, row | {"flag": 7}]
    )
    assert ordinary > -0.5 > -1.3 > max(contradictory, unheard_of)
    detector.set_params(handle_unknown="ignore")
    assert detector.score_samples(row | {"kind": "c"}) == detector.score_samples(row | {"kind": None})
