"""Families that give only what `ExponentialFamily` asks for, against SciPy and EM in float64."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import latentmix as lm
from latentmix.families.base import Measure
from latentmix.families.discrete.tallies import not_counts
from latentmix.families.exponential import ExponentialFamily
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import POSITIVE, PROBABILITY
from tests.helpers import KEY, quiet_fit


class GeometricParams(NamedTuple):
    probs: Any


class Geometric(ExponentialFamily):
    _parameters = GeometricParams(Parameter(("k", "columns"), PROBABILITY))

    def _violations(self, x):
        return [not_counts(x, "Geometric")]

    def _measures(self, n_columns):
        return [Measure.PROBABILITY] * n_columns

    def _cell_log_prob(self, params, x):
        return jnp.log(params.probs) + x * jnp.log1p(-params.probs)

    def _from_means(self, means):
        return GeometricParams(1 / (1 + jnp.maximum(means, 1e-6)))

    def _cell_moments(self, params):
        return 1 / params.probs - 1, (1 - params.probs) / params.probs**2

    def _draw(self, key, params):
        return jax.random.geometric(key, params.probs) - 1


class WaldParams(NamedTuple):
    means: Any
    shapes: Any


class Wald(ExponentialFamily):
    _parameters = WaldParams(*[Parameter(("k", "columns"), POSITIVE)] * 2)

    def _cell_log_prob(self, params, x):
        means, shapes = params
        return (jnp.log(shapes / (2 * np.pi * x**3)) - shapes * (x - means) ** 2 / (means**2 * x)) / 2

    def _sufficient(self, x):
        return x, 1 / x

    def _from_means(self, means):
        return WaldParams(means[0], 1 / jnp.maximum(means[1] - 1 / means[0], 1e-6))

    def _cell_moments(self, params):
        return params.means, params.means**3 / params.shapes

    def _draw(self, key, params):
        return params.shapes * jax.random.wald(key, params.means / params.shapes)


RNG = np.random.default_rng(0)
LABELS = RNG.integers(0, 2, 400)
PROBS = np.array([[0.6, 0.05], [0.08, 0.5]])
WAITS = np.where(RNG.random((400, 2)) < 0.1, np.nan, RNG.geometric(PROBS[LABELS]) - 1)
START = lm.MixtureParams(np.array([0.5, 0.5]), GeometricParams(PROBS))


def em_in_float64(steps):
    weights, probs = START.weights, PROBS
    for _ in range(steps):
        scores = np.nansum(stats.geom.logpmf(WAITS[:, None] + 1, probs[None]), 2) + np.log(weights)
        resp = special.softmax(scores, 1)
        seen = resp.T @ ~np.isnan(WAITS)
        weights, probs = resp.mean(0), seen / (seen + resp.T @ np.nan_to_num(WAITS))
    return probs, special.logsumexp(scores, 1).sum()


@pytest.mark.parametrize("method", [pytest.param(lm.GeneralizedEM(), marks=pytest.mark.slow), None])
def test_a_fit_with_missing_cells_reaches_the_optimum_of_em(method):
    fit = quiet_fit(lm.Mixture(Geometric(), 2), WAITS, init=START, method=method)
    probs, log_likelihood = em_in_float64(500)
    assert fit.converged
    assert fit.n_parameters == 5
    np.testing.assert_allclose(fit.params.components.probs, probs, rtol=5e-3)
    np.testing.assert_allclose(fit.log_likelihood, log_likelihood, atol=5e-3)


def test_draws_moments_and_guesses_are_those_of_the_distribution():
    model = lm.Mixture(Geometric(), 2)
    means = stats.geom.mean(PROBS) - 1
    np.testing.assert_allclose(model.moments(START).mean, means.mean(0), rtol=1e-5)
    np.testing.assert_allclose(model.sample(KEY, START, 20_000)[0].mean(0), means.mean(0), rtol=0.05)
    resp = stats.geom.pmf(4, PROBS[:, 0])
    np.testing.assert_allclose(
        model.impute(START, [[3, np.nan]]), [[3, resp @ means[:, 1] / resp.sum()]], 1e-5
    )


def test_parameters_are_checked_by_their_description():
    model = lm.Mixture(Geometric(), 2)
    with pytest.raises(ValueError, match=r"init.components.probs must have shape \(2, columns\)"):
        lm.fit(KEY, model, WAITS, init=START._replace(components=GeometricParams(PROBS[0])))
    with pytest.raises(ValueError, match=r"init.components.probs has the value 1.2"):
        lm.fit(KEY, model, WAITS, init=START._replace(components=GeometricParams(2 * PROBS)))


@pytest.mark.slow
def test_two_parameters_are_fitted_from_the_library_s_own_starts():
    x = RNG.wald(np.array([[1.0], [30.0]])[LABELS], np.array([[8.0], [900.0]])[LABELS])
    fit = quiet_fit(lm.HMM(Wald(), 2), x, restarts=2)
    order = np.argsort(fit.params.emissions.means[:, 0])
    for state, label in zip(order, (0, 1), strict=True):
        mean, _, shape = stats.invgauss.fit(x[label == LABELS, 0], floc=0)
        found = [leaf[state, 0] for leaf in fit.params.emissions]
        np.testing.assert_allclose(found, [mean * shape, shape], rtol=1e-2)
    with pytest.raises(ValueError, match="cannot fix only some"):
        lm.fit(KEY, fit.model, x, init=fit.params, fixed=["emissions.means"])


def test_a_column_s_marginal_is_known_to_plots():
    (profile,) = Geometric()._profiles(START.components, 2, 2)
    counts = np.arange(5)[:, None]
    np.testing.assert_allclose(profile.marginal(1).pmf(counts), stats.geom.pmf(counts + 1, PROBS[:, 1]))
