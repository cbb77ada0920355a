"""The figures that go beside a paper's tables."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import latentmix as lm
from latentmix import plot
from tests.plot.drawn import NAMES, legend, line, quick_fit, rendered_text


def test_a_regression_curve_follows_a_square_and_holds_the_other_covariates():
    rng = np.random.default_rng(0)
    dose, age, is_high = rng.uniform(0, 4, 301), rng.normal(40, 5, 301), np.arange(301) % 3 == 0
    table = pd.DataFrame({NAMES[0]: dose, "square": dose**2, "age": age})
    y = rng.normal(np.where(is_high, 20 + dose**2, -dose) + 0.1 * age, 0.1)
    fit = quick_fit(lm.Mixture(lm.LinearRegression(), 2), y, covariates=table)
    ax = plot.regression(fit, y, covariates=table)
    (doses, low), (_, high) = line(ax, "0 ("), line(ax, "1 (")
    np.testing.assert_allclose(
        [low, high], 0.1 * np.median(age) + np.array([-doses, 20 + doses**2]), atol=0.1
    )
    assert [len(points.get_offsets()) for points in ax.collections] == [200, 101]
    assert {NAMES[0], "at typical age"} <= rendered_text(ax)
    with pytest.raises(ValueError, match="no covariate 'sex'"):
        plot.regression(fit, y, "sex", covariates=table)


def test_item_curves_and_information_follow_the_formulas(items):
    ax = plot.item_curves(items[0], NAMES[1])
    abilities = ax.lines[0].get_xdata()
    some, most = expit(2 * abilities + 2), expit(2 * abilities)
    probs = np.array([1 - some, some - most, most])
    np.testing.assert_allclose([own.get_ydata() for own in ax.lines], probs, atol=1e-6)
    ax = plot.information(items[0])
    total, *curves = (own.get_ydata() for own in ax.lines)
    known = (np.gradient(probs, abilities, axis=1, edge_order=2) ** 2 / probs).sum(0)
    np.testing.assert_allclose(curves[1], known, rtol=0.01)
    np.testing.assert_allclose(total, np.sum(curves, 0))
    assert len(legend(ax)) == 4


def test_profiles_draw_the_intervals_of_a_summary(mixed, survey):
    report = lm.summary(mixed, survey)
    ax = plot.profiles(mixed, "member", summary=report)
    ends = np.array([own.get_segments()[0][:, 1] for own in ax.collections])
    known = np.hstack([report.lower.components[2].probs, report.upper.components[2].probs])
    np.testing.assert_allclose(ends, known, rtol=1e-5)


def test_loadings_follow_a_rotation(factors):
    rotated = lm.rotate(factors[0], "promax")
    np.testing.assert_allclose(plot.loadings(rotated).images[0].get_array(), rotated.loadings, atol=1e-6)
