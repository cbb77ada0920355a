"""Inputs of the kinds that break EM in float32."""

from functools import partial

import jax
import numpy as np
import pytest

import latentmix as lm
from tests import helpers
from tests.helpers import (
    COVARIANCES,
    KEY,
    assert_matches_labelled_fit,
    assert_sound,
    clusters,
    exact32,
    mixture,
    quiet_fit,
    same_partition,
    slow_except,
    warned_fit,
)

pytestmark = pytest.mark.thorough

every_covariance = pytest.mark.parametrize("covariance", slow_except(["full"], COVARIANCES))


@every_covariance
@pytest.mark.parametrize(
    ("gap", "scale", "offset"),
    [(12, 1, 0), (1e4, 1, 0), (12, 1, 1e5), (12, 1e-12, 0), (12, 1e12, 0), (12, 100, -4e6), (1e5, 1e-6, 0)],
)
def test_offsets_and_scales(covariance, gap, scale, offset):
    x, labels = clusters(gap=gap)
    x = exact32(x * scale + offset)
    assert_matches_labelled_fit(lm.fit(KEY, mixture(covariance), x), x, labels)


@pytest.mark.parametrize("covariance", slow_except(["full"], ["full", "diag", "tied"]))
def test_the_widest_column_is_noise(covariance):
    x, labels = clusters()
    x[:, 2] = np.random.default_rng(1).normal(size=600)
    x = exact32(x * [1e-6, 1, 1e6])
    assert_matches_labelled_fit(lm.fit(KEY, mixture(covariance), x), x, labels)


def test_a_tight_cluster_far_from_the_median_keeps_its_detail():
    x, labels = clusters(gap=0.0)
    x = exact32(x * np.array([1e-3, 50, 50])[labels, None] + np.array([0, 1e6, 2e6])[labels, None])
    assert_matches_labelled_fit(lm.fit(KEY, mixture(), x), x, labels)


def test_a_slow_climb_does_not_stall_at_a_large_offset():
    x = np.round(clusters(gap=1.2)[0] * 16) / 16
    near, far = (
        lm.fit(KEY, mixture(), x + offset, init_labels=np.arange(600) % 3) for offset in (0, 2.0**17)
    )
    assert abs(far.objective - near.objective) < 0.1


@pytest.mark.parametrize("days_apart", [0, 3])
def test_timestamps_are_flagged_in_float32(days_apart):
    x, labels = clusters()
    x[:, 0] = 1.7e9 + 20 * x[:, 0] + 86400 * days_apart * labels
    fit, text = warned_fit(mixture(), x.astype(np.float32))
    assert fit.diagnostics.imprecise_columns.tolist() == [True, False, False]
    assert "cannot hold the detail of column 0" in text
    assert "pass float64 data" in text


@pytest.mark.slow
def test_timestamps_are_right_in_float64(x64):
    x, labels = clusters()
    x[:, 0] = 1.7e9 + 20 * x[:, 0]
    assert_matches_labelled_fit(lm.fit(KEY, mixture(), x), x, labels)


@every_covariance
@pytest.mark.parametrize("value", [0.0, 2024.0, 1e9])
def test_a_constant_column_is_flagged(covariance, value):
    x, labels = clusters()
    x[:, 2] = value
    fit, text = warned_fit(mixture(covariance), x)
    assert_sound(fit)
    assert fit.converged
    assert same_partition(fit.predict(x), labels)
    assert fit.diagnostics.constant_columns.tolist() == [False, False, True]
    assert text.startswith("constant in every row: column 2.")
    assert "\n" not in text


@pytest.mark.parametrize("covariance", slow_except(["full"], ["full", "tied"]))
@pytest.mark.parametrize("mix", [[1, 0], [1, 1], [0.3, -70]])
def test_collinear_columns_are_flagged(covariance, mix):
    x, labels = clusters()
    x[:, 2] = x[:, :2] @ mix
    fit, text = warned_fit(mixture(covariance), x)
    assert_sound(fit)
    assert fit.converged
    assert same_partition(fit.predict(x), labels)
    assert fit.diagnostics.collapsed.all()
    assert not fit.diagnostics.spurious.any()
    assert fit.diagnostics.collapsed_columns[:, 2].all()
    assert "rank-deficient" in text
    assert "Drop such a column" in text


def test_strong_correlation_is_not_a_collapse():
    x, labels = clusters()
    x[:, 2] = x[:, 0] + 0.01 * np.random.default_rng(1).normal(size=600)
    assert_matches_labelled_fit(lm.fit(KEY, mixture(), exact32(x)), exact32(x), labels)


@pytest.mark.parametrize("covariance", slow_except(["full"], ["full", "diag", "spherical"]))
def test_a_repeated_row_is_kept_and_flagged(covariance):
    x, labels = clusters()
    x[labels == 2] = x[labels == 2][0]
    fit, text = warned_fit(mixture(covariance), x)
    component = int(fit.predict(x)[labels.argmax()])
    assert_sound(fit)
    assert same_partition(fit.predict(x), labels)
    assert np.flatnonzero(fit.diagnostics.collapsed).tolist() == [component]
    assert not fit.diagnostics.spurious.any()
    assert not fit.diagnostics.imprecise_columns.any()
    assert f"component {component}" in text


@pytest.mark.parametrize("is_traced", slow_except([False], [True, False]))
@pytest.mark.parametrize("covariance", slow_except(["full"], ["diag", "full"]))
def test_a_dead_column_is_fitted_as_a_constant_one(covariance, is_traced):
    x, labels = clusters()
    call = partial(quiet_fit, mixture(covariance))
    dead, zero = ((jax.jit(call) if is_traced else call)(x * [1, 1, size]) for size in (1e-32, 0))
    assert dead.diagnostics.constant_columns.tolist() == [False, False, True]
    assert same_partition(dead.predict(x * [1, 1, 1e-32]), labels)
    np.testing.assert_allclose(dead.log_likelihood, zero.log_likelihood, rtol=1e-5)


@every_covariance
def test_fewer_distinct_rows_than_components(covariance):
    labels = clusters()[1] % 2
    x = np.array([[1.0, 2.0, 0.0], [5.0, 9.0, 3.0]])[labels]
    fit, text = warned_fit(mixture(covariance), x)
    assert_sound(fit)
    assert same_partition(fit.predict(x), labels)
    assert (fit.diagnostics.empty | fit.diagnostics.duplicate).any()
    assert "Lower k" in text


@pytest.mark.parametrize("covariance", slow_except(["full"], ["full", "diag", "spherical"]))
@pytest.mark.parametrize("sentinel", [-9999.0, 1e9, 1e17])
def test_a_gross_outlier_sits_alone(covariance, sentinel):
    x, labels = clusters()
    x, labels = x[labels < 2].repeat(2, axis=0)[:600], labels[labels < 2].repeat(2)[:600]
    x[17], labels[17] = sentinel, 2
    fit, text = warned_fit(mixture(covariance), x)
    predicted = np.asarray(fit.predict(x))
    assert same_partition(predicted, labels)
    assert f"component {predicted[17]}" in text
    assert fit.diagnostics.small[predicted[17]]
    expected = helpers.labelled_params(covariance, x, predicted).components.covariances
    others = np.arange(3) != predicted[17]
    np.testing.assert_allclose(fit.params.components.covariances[others], expected[others], atol=1e-3)


@pytest.mark.slow
def test_a_gross_outlier_among_more_rows_than_the_sample():
    x, labels = clusters(rows=100_000)
    x[17], labels[17] = 1e9, 3
    fit, _ = warned_fit(mixture(k=4), x)
    assert same_partition(fit.predict(x), labels)


@pytest.mark.slow
def test_more_columns_than_rows():
    x, labels = clusters(rows=45, columns=100)
    fit, text = warned_fit(mixture(), x)
    assert_sound(fit)
    assert same_partition(fit.predict(x), labels)
    assert "rank-deficient" in text
    assert fit.converged
    assert_matches_labelled_fit(lm.fit(KEY, mixture("diag"), x), x, labels)


@pytest.mark.slow
def test_more_rows_than_float32_can_count():
    in_second = np.arange(2**24 + 2**21 + 2**20) % 19 == 0
    x = np.random.default_rng(7).standard_normal(len(in_second), np.float32) + np.float32(3 + 20 * in_second)
    groups = [np.float64(x[~in_second]), np.float64(x[in_second])]
    start = lm.MixtureParams([0.5, 0.5], lm.GaussianParams([[2.0], [22.0]], np.ones((2, 1, 1))))
    weights, (means, variances) = lm.fit(KEY, mixture(k=2), x, init=start).params
    np.testing.assert_allclose(weights, [len(group) / len(x) for group in groups], atol=1e-6)
    np.testing.assert_allclose(means.ravel(), [group.mean() for group in groups], atol=1e-4)
    np.testing.assert_allclose(variances.ravel(), [group.var() for group in groups], rtol=1e-3)
    kmeans = lm.fit(KEY, lm.KMeans(2), x, init=lm.KMeansParams(start.components.means))
    assert float(-kmeans.objective) == pytest.approx(
        sum(len(group) * group.var() for group in groups), rel=1e-5
    )
