from itertools import pairwise

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.dates import date2num
from matplotlib.figure import Figure
from scipy import stats

import latentmix as lm
from latentmix import plot
from tests.models.test_structural import driven, peer_smoother
from tests.plot.drawn import NAMES, band, line, quick_fit, rendered_text, ticks
from tests.storage.cases import FITS, load


def ahead(fit, x, steps):
    """The states' probabilities, by powers of the transition matrix."""
    last, transitions = np.asarray(fit.filter(x), float)[-1], np.asarray(fit.params.transitions, float)
    return np.array([last @ np.linalg.matrix_power(transitions, step + 1) for step in range(steps)])


def test_the_background_is_the_path_and_the_strip_the_posterior(chain, series):
    ax = plot.states(chain, series)
    mesh, first, _ = ax.collections
    shades, path = np.asarray(mesh.get_array())[0], np.asarray(chain.predict(series))
    colours = np.array([handle.get_facecolor()[:3] for handle in ax.get_legend().legend_handles])
    paleness = (1 - shades) / (1 - colours[path])
    np.testing.assert_allclose(paleness, paleness[0, 0])
    np.testing.assert_allclose(mesh.get_coordinates()[0, :, 0], np.arange(301) - 0.5)
    height, posterior = mesh.get_coordinates()[0, 0, 1], np.asarray(chain.posterior(series))[:, 0]
    inside = [np.column_stack([np.arange(300), height * (posterior + gap)]) for gap in (-0.01, 0.01)]
    assert first.get_paths()[0].contains_points(inside[0])[posterior > 0.02].all()
    assert not first.get_paths()[0].contains_points(inside[1]).any()
    np.testing.assert_allclose(line(ax, "observed")[1], series[NAMES[0]], rtol=1e-6)
    assert NAMES[0] in rendered_text(ax)


@pytest.mark.slow
def test_no_line_joins_two_sequences_and_a_lone_step_is_a_dot(chain, series):
    ax = plot.states(chain, [series[:100], series[100:101], series[101:]], "n")
    _, values = line(ax, "observed")
    assert np.flatnonzero(np.isnan(values)).tolist() == [100, 102]
    assert ax.lines[0].get_markevery() == [101]
    assert [divider.get_xdata()[0] for divider in ax.lines[1:]] == [99.5, 100.5]


@pytest.mark.slow
def test_a_long_series_is_thinned_without_losing_a_spike(chain, series):
    x = np.tile(series.to_numpy(), (400, 1))
    x[77_777, 0], x[5:9] = 40, np.nan
    ax = plot.states(chain, x)
    times, values = line(ax, "observed")
    assert len(values) <= 8000
    assert values.max() == 40
    assert times[values.argmax()] == pytest.approx(77_777, abs=30)


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020-01-01", periods=300, name="day"),
        pd.date_range("2020-01-01", periods=300, name="day", tz="UTC"),
        pd.period_range("2020-01-01", periods=300, name="day", freq="D"),
    ],
    ids=["naive", "zoned", "periods"],
)
def test_an_index_of_dates_is_the_time_and_a_forecast_continues_it(chain, series, index):
    ax = plot.forecast(chain, series.set_index(index), 12, history=30)
    days = date2num(pd.date_range("2020-01-01", periods=312))
    np.testing.assert_allclose(line(ax, "observed")[0], days[270:300])
    np.testing.assert_allclose(line(ax, "forecast")[0], days[300:])
    assert {"day", "Oct"} <= rendered_text(ax)


@pytest.mark.parametrize("spacing", ["QS", "MS", "D", "h", "min"])
def test_dates_do_not_overlap_however_narrow_the_axes(chain, series, spacing):
    ax = Figure(layout="constrained").subplots()
    plot.states(chain, series, time=pd.date_range("1950", periods=300, freq=spacing), ax=ax)
    for inches in 3, 4.5, 6, 9:
        ax.figure.set_figwidth(inches)
        ax.figure.draw_without_rendering()
        low, high = ax.get_xlim()
        shown = [label for label in ax.get_xticklabels() if low <= label.get_position()[0] <= high]
        assert len(shown) >= inches // 2
        assert all(a.get_window_extent().x1 < b.get_window_extent().x0 for a, b in pairwise(shown))


def test_years_that_are_numbers_are_written_out(chain, series):
    ax = plot.states(chain, series, time=2019 + np.arange(300) / 156, ax=Figure((2, 2)).subplots())
    assert "2020" in ticks(ax.xaxis)


def test_times_must_increase_and_an_index_that_does_not_is_ignored(chain, series):
    assert plot.states(chain, series.set_index(np.arange(300) % 7)).get_xlabel() == "step"
    for time in np.arange(299), np.zeros(300), ["a"] * 300:
        with pytest.raises(ValueError, match="300 increasing numbers or dates"):
            plot.states(chain, series, time=time)


def test_an_hmms_bands_are_quantiles_of_its_mixture(chain, series):
    ax, probs = plot.forecast(chain, series, 12, levels=[0.5, 0.9]), ahead(chain, series, 12)
    means, variances = (np.asarray(leaf, float).ravel() for leaf in chain.params.emissions[0])
    for label, tails in ("50%", [0.25, 0.75]), ("90%", [0.05, 0.95]):
        below = (stats.norm.cdf(band(ax, label)[..., None], means, np.sqrt(variances)) * probs).sum(2)
        np.testing.assert_allclose(below, np.tile(tails, (12, 1)).T, atol=1e-5)
    np.testing.assert_allclose(line(ax, "forecast")[1], probs @ means, rtol=1e-4, atol=1e-5)


def test_bands_of_counts_are_whole(chain, series):
    ax, rates = plot.forecast(chain, series, 12, "n", levels=0.9), np.asarray(chain.params.emissions[1].rates)
    cumulative = ahead(chain, series, 12) @ stats.poisson.cdf(np.arange(60), rates)
    np.testing.assert_array_equal(band(ax, "90%"), [(cumulative < tail).sum(1) for tail in (0.05, 0.95)])
    with pytest.raises(ValueError, match="2 sequences; pass the one"):
        plot.forecast(chain, [series[:100], series[100:]], 12)


def test_a_local_levels_bands_are_those_of_the_joint_gaussian():
    start = lm.LinearGaussianSSMParams([0.0], [[9.0]], [[1.0]], [[0.5]], [[2.0]], [[3.0]], [10.0])
    x = 10 + np.random.default_rng(0).normal(size=40).cumsum() * 2
    x[15:20] = np.nan
    known = [name for name in start._fields if name != "emission_covariance"]
    fit = quick_fit(lm.LinearGaussianSSM(1), x, init=start, fixed=known, restarts=1)
    noise, steps, seen = float(fit.params.emission_covariance[0, 0]), np.arange(45), np.flatnonzero(x == x)
    prior = 4 * (9 + 0.5 * np.minimum.outer(steps, steps))
    gain = np.linalg.solve(prior[np.ix_(seen, seen)] + noise * np.eye(35), prior[seen]).T
    mean, variance = 10 + gain @ (x[seen] - 10), np.diag(prior - gain @ prior[seen])

    smoothed = stats.norm.interval(0.8, mean[:40], np.sqrt(variance[:40]))
    np.testing.assert_allclose(band(plot.states(fit, x, level=0.8), "80%"), smoothed, atol=1e-3)
    future = stats.norm.interval(0.95, mean[40:], np.sqrt(variance[40:] + noise))
    np.testing.assert_allclose(band(plot.forecast(fit, x, 5), "95%"), future, atol=1e-3)
    assert plot.loadings(fit).images[0].get_array().tolist() == [[2.0]]


@pytest.mark.slow
def test_a_variational_hmm_with_unused_states_has_bands_close_to_the_plain_ones(chain, series):
    x = series[[NAMES[0]]]
    fit = quick_fit(lm.Variational(lm.HMM(lm.Gaussian(), 4)), x, restarts=8)
    assert fit.diagnostics.inactive.any()
    drawn, plain = (band(plot.forecast(*own, 2), "50%") for own in ((fit, x), (chain, series)))
    np.testing.assert_allclose(drawn, plain, atol=0.3)
    assert len(plot.states(fit, x).get_legend().get_texts()) == (~fit.diagnostics.inactive).sum()


def test_bands_follow_the_inputs_and_regimes_are_drawn_behind_their_series():
    params, x, u = driven()
    fit = lm.Fit.from_params(lm.LinearGaussianSSM(2), jax.tree.map(np.float32, params))
    peer = peer_smoother(params, np.r_[x[:55], np.full((5, 3), np.nan)], u)
    expected = stats.norm.interval(0.95, peer.forecasts[1, 55:], np.sqrt(peer.forecasts_error_cov[1, 1, 55:]))
    ax = plot.forecast(fit, x[:55], 5, 1, covariates=u[:55], future_covariates=u[55:])
    np.testing.assert_allclose(band(ax, "95%"), expected, atol=1e-3)

    fit, x = load("switching"), FITS["switching"].x
    assert plot.states(fit, x).get_legend().get_title().get_text() == "regime"
    ahead = fit.forecast(x, 3)
    expected = stats.norm.interval(0.5, ahead.mean[:, 0], np.sqrt(ahead.covariance[:, 0, 0]))
    np.testing.assert_allclose(band(plot.forecast(fit, x, 3), "50%"), expected, atol=1e-3)
