import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import latentmix as lm
from latentmix import plot
from tests.plot.drawn import COLOURS, NAMES, line, quick_fit, rendered_text, ticks


def heights(bars):
    return np.array([bar.get_height() for bar in bars])


def area(ax):
    values, edges, _ = ax.patches[0].get_data()
    return values @ np.diff(edges)


def test_each_curve_holds_its_weight_and_the_total_and_the_histogram_hold_one(gaussian, frame):
    ax = plot.density(gaussian, frame.mask(frame > 4), NAMES[1])
    weights, (means, covariances) = gaussian.params
    for j in range(3):
        grid, curve = line(ax, f"{j} (")
        truth = float(weights[j]) * stats.norm.pdf(grid, means[j, 1], np.sqrt(covariances[j, 1, 1]))
        np.testing.assert_allclose(curve, truth, rtol=1e-4)
    assert np.trapezoid(*line(ax, "total")[::-1]) == pytest.approx(1, abs=0.002)
    assert area(ax) == pytest.approx(1)
    assert NAMES[1] in rendered_text(ax)


def test_sequences_are_weighed_whole_as_in_a_fit(chain, series):
    ax = plot.density(chain, [series[:100], series[100:]], bins=9, weights=[3, 1])
    values, edges, _ = ax.patches[0].get_data()
    repeated = np.repeat(series[NAMES[0]].to_numpy(), np.where(np.arange(300) < 100, 3, 1))
    np.testing.assert_allclose(values, np.histogram(repeated, edges, density=True)[0])


@pytest.mark.slow
def test_a_column_beside_a_regression_is_drawn(frame):
    x, inputs = frame.to_numpy()[:, :2], frame.to_numpy()[:, 2]
    model = lm.Mixture(lm.Product([(0, lm.Gaussian()), (1, lm.LinearRegression())]), 1)
    fit = quick_fit(model, x, covariates=inputs, restarts=1)
    grid, total = line(plot.density(fit, x, covariates=inputs), "total")
    np.testing.assert_allclose(total, stats.norm.pdf(grid, x[:, 0].mean(), x[:, 0].std()), rtol=1e-3)


def test_a_narrow_component_is_resolved(gaussian, frame):
    components = gaussian.params.components
    narrow = components._replace(covariances=components.covariances.at[0].multiply(1e-8))
    ax = plot.density(gaussian._replace(params=gaussian.params._replace(components=narrow)), frame)
    assert np.trapezoid(*line(ax, "total")[::-1]) == pytest.approx(1, abs=0.01)


def test_on_shared_axes_a_later_and_taller_density_is_not_cut_off(gaussian, frame):
    left, right = Figure().subplots(1, 2, sharey=True)
    plot.density(gaussian, frame, ax=left)
    plot.density(gaussian, frame / 10, ax=right)
    assert left.get_ylim()[0] == 0
    assert left.get_ylim()[1] > right.patches[0].get_data().values.max()


def test_a_far_outlier_is_left_out_and_counted(gaussian, frame):
    x = frame.to_numpy().copy()
    x[0, 0] = 1e9
    ax = plot.density(gaussian, x)
    assert ax.get_xlim()[1] < 20
    assert area(ax) == pytest.approx(599 / 600)
    assert ax.get_title("right") == "1 of 600 rows out of view"


def test_weights_count_as_repeated_rows(gaussian, frame):
    weights, edges = np.arange(600) % 3, np.linspace(-12, 12, 9)
    values, _, _ = plot.density(gaussian, frame, bins=edges, weights=weights).patches[0].get_data()
    np.testing.assert_allclose(
        values, np.histogram(np.repeat(frame[NAMES[0]], weights), edges, density=True)[0]
    )


def test_counts_are_bars_of_probability(mixed, survey):
    data, *stacks = plot.density(mixed, survey, "visits").containers
    counts, rates = np.arange(survey.visits.max() + 1), np.asarray(mixed.params.components[3].rates)
    np.testing.assert_allclose(heights(data), np.bincount(survey.visits) / 400)
    for stack, weight, rate in zip(stacks, mixed.params.weights.tolist(), rates[:, 0], strict=True):
        np.testing.assert_allclose(heights(stack), weight * stats.poisson.pmf(counts, rate), 1e-4, 1e-12)
    np.testing.assert_allclose([bar.get_y() for bar in stacks[1]], heights(stacks[0]), atol=1e-12)


@pytest.mark.parametrize(("column", "values"), [("colour", COLOURS), ("member", ["no", "yes"])])
def test_at_the_optimum_the_stacks_of_categories_reach_the_datas_bars(mixed, survey, column, values):
    ax = plot.density(mixed, survey, column)
    data, *stacks = map(heights, ax.containers)
    np.testing.assert_allclose(data, survey[column].value_counts(normalize=True)[values])
    np.testing.assert_allclose(sum(stacks), data, atol=1e-3)
    assert ticks(ax.xaxis) == values
    assert set(values) <= rendered_text(ax)


def test_an_hmm_weighs_its_states_by_their_steps(chain, series):
    ax = plot.density(chain, series)
    areas = [np.trapezoid(*line(ax, f"{j} (")[::-1]) for j in range(2)]
    np.testing.assert_allclose(areas, np.asarray(chain.posterior(series)).mean(0), atol=0.002)


def test_a_factor_model_has_the_columns_own_mean_and_variance(factors):
    fit, x = factors
    grid, total = line(plot.density(fit, x, 4), "total")
    np.testing.assert_allclose(total, stats.norm.pdf(grid, x[:, 4].mean(), x[:, 4].std()), rtol=0.02)


class Exponential(lm.Family):
    def init(self, key, data, resp):
        return resp.sum(0) / (resp.T @ data)[:, 0]

    def log_prob(self, params, data):
        return jnp.log(params)[None] - data * params[None]

    def constraints(self, params):
        return "positive"


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [lm.Mixture(Exponential(), 2), lm.Variational(lm.Mixture(lm.Poisson(), 2))],
    ids=["own", "counts"],
)
def test_a_curve_over_wide_counts_is_the_fits_own_density(model):
    x = np.random.default_rng(0).poisson(np.repeat([30, 150], 5))
    fit = quick_fit(model, x, method=None)
    grid, total = line(plot.density(fit, x), "total")
    assert (grid == np.round(grid)).all()
    np.testing.assert_allclose(total, np.exp(fit.log_prob(grid)), rtol=1e-3)


def given_fit(family, components):
    return lm.Fit.from_params(lm.Mixture(family, 2), lm.MixtureParams([0.25, 0.75], components))


def test_areas_around_a_circle_are_probabilities_in_any_convention_of_angles():
    fit = given_fit(lm.VonMises(), lm.VonMisesParams([[3.0], [-1.0]], [[20.0], [2.0]]))
    angles = np.random.default_rng(0).vonmises(3, 2, 500)
    drawn = [
        plot.circular(fit, x, ax=Figure().add_subplot(projection="polar"))
        for x in (angles, angles % (2 * np.pi))
    ]
    np.testing.assert_allclose(heights(drawn[0].patches), heights(drawn[1].patches))
    assert (heights(drawn[0].patches) ** 2).mean() * 2 * np.pi == pytest.approx(1)
    grid, radii = line(drawn[0], "0 (")
    np.testing.assert_allclose(radii**2, 0.25 * stats.vonmises.pdf(grid, 20, 3), rtol=1e-5)
    with pytest.raises(ValueError, match="must be polar"):
        plot.circular(fit, angles, ax=Figure().subplots())
    with pytest.raises(ValueError, match=r"needs a column of angles.*plot\.density"):
        plot.circular(given_fit(lm.Poisson(), lm.PoissonParams([[1.0], [2.0]])), [1, 2])


def test_a_hurdle_s_zeros_are_counted_apart_and_its_pole_does_not_set_the_scale():
    gammas = lm.GammaFamilyParams([[1.0], [5.0]], [[0.3], [9.0]])
    fit = given_fit(lm.ZeroInflated(lm.GammaFamily()), lm.ZeroInflatedParams([[0.5], [0.1]], gammas))
    x = np.r_[np.zeros(100), np.random.default_rng(0).gamma(0.3, 3, 400)]
    ax = plot.density(fit, x, ax=Figure().subplots())
    assert "100 zero(s) left out" in ax.get_title("right")
    assert area(ax) == pytest.approx(0.8, abs=0.01)
    assert ax.get_ylim()[1] < 2 * ax.patches[0].get_data().values.max()
