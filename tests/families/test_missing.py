"""Missing cells, and the conditional distributions behind them."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.test_util import check_grads
from scipy.special import softmax

import latentmix as lm
from tests import helpers
from tests.cases import CASES, CONDITIONED, REGRESSIONS, matrix
from tests.helpers import (
    COVARIANCES,
    KEY,
    assert_close,
    clusters,
    exact32,
    mixture,
    random_params,
    slow_except,
)


def with_gaps(x, share=0.25, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def completed(mean, covariance, x):
    """For one Gaussian, each row's log-density, conditional mean and conditional covariance."""
    log_prob, filled, spread = np.zeros(len(x)), x.copy(), np.zeros((len(x), *covariance.shape))
    patterns, which = np.unique(np.isnan(x), axis=0, return_inverse=True)
    for index, gap in enumerate(patterns):
        rows, inner = np.flatnonzero(which == index), covariance[np.ix_(~gap, ~gap)]
        offsets, slopes = x[rows][:, ~gap] - mean[~gap], np.linalg.solve(inner, covariance[np.ix_(~gap, gap)])
        squares = (offsets * np.linalg.solve(inner, offsets.T).T).sum(1)
        log_prob[rows] = -(squares + np.linalg.slogdet(2 * np.pi * inner)[1]) / 2
        filled[np.ix_(rows, gap)] = mean[gap] + offsets @ slopes
        spread[np.ix_(rows, gap, gap)] = covariance[np.ix_(gap, gap)] - covariance[np.ix_(gap, ~gap)] @ slopes
    return log_prob, filled, spread


def textbook(covariance, params, x):
    """The imputed rows, and one EM step."""
    pairs = zip(params.components.means, helpers.dense_covariances(covariance, params), strict=True)
    log_prob, filled, spread = map(np.array, zip(*(completed(*pair, x) for pair in pairs), strict=True))
    resp = softmax(log_prob + np.log(params.weights)[:, None], axis=0)
    imputed, resp = np.einsum("kn,knd->nd", resp, filled), resp * ~np.isnan(x).all(1)
    shares = resp / resp.sum(1, keepdims=True)
    means = np.einsum("kn,knd->kd", shares, filled)
    offsets = filled - means[:, None]
    full = np.einsum("kn,knd,kne->kde", shares, offsets, offsets) + np.einsum("kn,knde->kde", shares, spread)
    diag, weights = np.einsum("kdd->kd", full), resp.sum(1) / resp.sum()
    shaped = {"full": full, "tied": np.average(full, 0, weights), "diag": diag, "spherical": diag.mean(1)}
    return imputed, lm.MixtureParams(weights, lm.GaussianParams(means, shaped[covariance]))


@pytest.mark.parametrize("covariance", slow_except(["full", "diag"], COVARIANCES))
@pytest.mark.parametrize("rows", [600, pytest.param(250_003, marks=pytest.mark.slow)])
def test_a_step_is_textbook_em(covariance, rows):
    """On many rows, the first half is complete and takes the fast kernel."""
    x, model, params = clusters(gap=2, rows=rows)[0], mixture(covariance), random_params(covariance)
    x[rows // 2 :] = with_gaps(x[rows // 2 :])
    imputed, stepped = textbook(covariance, params, x)
    assert_close(lm.m_step(model, lm.e_step(model, params, x)[1]), stepped, 3e-5, 3e-5)
    assert_close(model.impute(params, x), imputed, 1e-4, 1e-4)


def test_many_gaps_under_strong_correlation_at_a_large_offset():
    rng = np.random.default_rng(0)
    covariance = exact32(0.999 ** np.abs(np.arange(24)[:, None] - np.arange(24)))
    x = with_gaps(exact32(rng.multivariate_normal(np.full(24, 1e3), covariance, 64)), rng.random((64, 1)))
    params = lm.MixtureParams([1.0], lm.GaussianParams(np.full((1, 24), 1e3), covariance[None]))
    log_prob, filled, _ = completed(np.full(24, 1e3), covariance, x)
    assert_close(mixture(k=1).log_prob(params, x), log_prob, 0, 2e-3)
    assert_close(mixture(k=1).impute(params, x), filled, 0, 2e-4)


def test_separated_clusters_with_gaps_and_an_empty_row():
    x, labels = clusters()
    x = with_gaps(x, 0.2)
    x[0] = np.nan
    fit, seen = lm.fit(KEY, mixture("diag"), x), ~np.isnan(x).all(1)
    found = np.asarray(fit.predict(x))
    assert helpers.same_partition(found[seen], labels[seen])
    assert_close(
        fit.params.components.means, np.array([np.nanmean(x[found == j], 0) for j in range(3)]), 0, 1e-3
    )
    assert_close(fit.posterior(x)[0], fit.params.weights)
    assert fit.diagnostics.effective_counts.sum() == pytest.approx(seen.sum())


def test_impute_keeps_observed_cells_and_the_frames_order():
    x = with_gaps(clusters()[0] + 1e-9)
    frame = pd.DataFrame(x, columns=["a", "b", "c"]).astype("Float64")
    fit = lm.fit(KEY, mixture("diag"), frame)
    filled = fit.impute(frame).to_numpy(float)
    assert np.isfinite(filled).all()
    assert (filled == x)[~np.isnan(x)].all()
    assert (fit.impute(frame[["c", "a", "b"]]).to_numpy(float) == filled[:, [2, 0, 1]]).all()
    assert (fit.impute(np.ma.masked_equal(np.nan_to_num(x, nan=99), 99)) == filled).all()
    assert_close(jax.jit(fit.impute)(jnp.asarray(x)), filled)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "t low rank"])
def test_gradients_through_gaps_match_finite_differences(name, x64):
    case = CASES[name]
    x = case.draw(8, missing=0.3)[0]
    check_grads(jax.jit(lambda params: case.model.log_prob(params, x)), (case.params,), order=2, eps=1e-6)


@pytest.mark.parametrize("name", slow_except(["categorical"], CONDITIONED))
def test_a_conditional_is_the_joint_over_the_marginal(name):
    case = CASES[name]
    one = {name: value[:1] for name, value in case.draw()[2].items()}
    x, labels = case.model.sample(KEY, case.params, 64, **{name: v.repeat(64, 0) for name, v in one.items()})
    x, extra = np.float64(x)[labels == 0][:4], {name: value.repeat(4, 0) for name, value in one.items()}
    x[:, [1, 3]] = x[0, [1, 3]]
    model, params = case.model.conditional(case.params, {3: x[0, 3], 1: x[0, 1]}, **one)
    marginal = case.log_prob(case.params, x * [np.nan, 1, np.nan, 1], **extra)
    expected = case.log_prob(case.params, x, **extra) - marginal
    assert_close(model.log_prob(params, x[:, [0, 2]], **extra), expected, 1e-4, 1e-4)
    if name not in ("categorical", "product", "regression", "angles"):
        filled = case.model.impute(case.params, x * [np.nan, 1, np.nan, 1])
        assert_close(model.moments(params).mean, filled[0, ::2], 1e-4, 1e-4)


@pytest.mark.parametrize("name", slow_except([], REGRESSIONS))
def test_a_regression_refuses_a_conditional_and_moments(name):
    case, (x, _, options) = CASES[name], CASES[name].draw(rows=1)
    with pytest.raises(ValueError, match="cannot be conditioned on some of its columns"):
        case.model.conditional(case.params, {0: x[0, 0]}, **options)
    with pytest.raises(ValueError, match=r"moments|mean"):
        case.model.moments(case.params)


def test_a_missing_category_is_the_posterior_mode():
    case = CASES["categorical"]
    x = case.draw(missing=0.3)[0][:64]
    resp = softmax(case.log_joint(case.params, x), axis=1)
    modes = np.einsum("nk,kdc->ndc", resp, case.components.probs).argmax(2)
    assert (case.model.impute(case.params, x) == np.where(np.isnan(x), modes, x)).all()


# A sample's variance is too noisy under heavy tails.
WITHOUT_MOMENTS = {"t", "categorical", "regression", "product", "angles"}


@pytest.mark.parametrize(
    "name",
    slow_except(["poisson"], [name for name in CASES if not set(name.split()) & WITHOUT_MOMENTS]),
)
def test_moments_match_a_sample(name):
    case = CASES[name]
    (x, labels, _), moments = case.draw(100_000), case.model.moments(case.params)
    within = sum(np.cov(x[labels == j].T) * (labels == j).mean() for j in range(2))
    scale = np.outer(x.std(0), x.std(0))
    assert_close(moments.mean / x.std(0), x.mean(0) / x.std(0), 0, 0.02)
    assert_close(
        (moments.covariance / scale, moments.within / scale), (np.cov(x.T) / scale, within / scale), 0, 0.02
    )
    assert_close(moments.within + moments.between, moments.covariance)


def test_student_moments():
    case = CASES["t"]
    covariances = [matrix(scale) * df / (df - 2) for _, scale, df in zip(*case.components, strict=True)]
    assert_close(case.model.moments(case.params).within, np.average(covariances, 0, case.params.weights))
    cauchy = case.params._replace(components=case.components._replace(df=np.array([1.0, 6.0])))
    assert not np.isfinite(case.model.moments(cauchy).covariance).any()
