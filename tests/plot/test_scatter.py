import numpy as np
import pytest
from matplotlib import pyplot
from scipy import stats

import latentmix as lm
from latentmix import plot
from tests.helpers import KEY, mixture
from tests.plot.drawn import NAMES, legend, line, quick_fit, rendered_text


def holds(ellipse, points):
    return (ellipse.get_patch_transform().inverted().transform(points) ** 2).sum(1) <= 1


def test_ellipse_axes_are_the_eigenvectors_of_the_chosen_columns(gaussian, frame):
    ax = plot.clusters(gaussian, frame[NAMES[::-1]], [NAMES[2], NAMES[0]], level=0.8)
    means, covariances = (np.asarray(leaf, float) for leaf in gaussian.params.components)
    assert len(ax.patches) == 3
    for ellipse, mean, covariance in zip(ax.patches, means, covariances, strict=True):
        values, vectors = np.linalg.eigh(covariance[np.ix_([2, 0], [2, 0])])
        angle = np.radians(ellipse.angle)
        np.testing.assert_allclose(ellipse.center, mean[[2, 0]])
        np.testing.assert_allclose(
            [ellipse.height, ellipse.width], 2 * np.sqrt(stats.chi2.ppf(0.8, 2) * values)
        )
        assert abs(vectors[:, 1] @ [np.cos(angle), np.sin(angle)]) == pytest.approx(1)
    np.testing.assert_allclose(ax.collections[0].get_offsets(), frame.iloc[:, [2, 0]], rtol=1e-6)
    assert {NAMES[2], NAMES[0]} <= rendered_text(ax)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        *map(mixture, ["diag", "spherical", "tied", "EEI", "VEV", lm.LowRank(1)]),
        lm.Mixture(lm.StudentT("tied", df=3.0), 3),
        lm.Mixture(lm.Product([([2], lm.Gaussian()), ([1, 0], lm.Gaussian())]), 3),
        *(lm.Variational(mixture(covariance)) for covariance in ("full", "tied", "spherical", "diag")),
    ],
    ids=str,
)
def test_ellipses_and_densities_agree_with_the_models_own_draws_and_scores(model, frame):
    # With few rows, a posterior predictive is far from Gaussian. As k is d, shapes are ambiguous too.
    x = frame.to_numpy()[:45]
    fit = quick_fit(model, x)
    draws, labels = map(np.asarray, fit.sample(KEY, 200_000))
    ellipses = plot.clusters(fit, x, [0, 2], level=0.9).patches
    for ellipse, j in zip(ellipses, np.flatnonzero(~np.asarray(fit.diagnostics.inactive)), strict=True):
        assert holds(ellipse, draws[labels == j][:, [0, 2]]).mean() == pytest.approx(0.9, abs=0.007)
    grid, total = line(plot.density(fit, x, 1), "total")
    rows = np.where([False, True, False], grid[:, None], np.nan)
    np.testing.assert_allclose(total, np.exp(fit.log_prob(rows)), rtol=1e-3)


def test_points_take_their_components_colour_and_grow_with_doubt(gaussian, frame):
    ax = plot.clusters(gaussian, frame)
    weights, (means, covariances) = gaussian.params
    joint = np.array(
        [stats.multivariate_normal(*own).pdf(frame) for own in zip(means, covariances, strict=True)]
    )
    joint *= np.asarray(weights)[:, None]
    doubts, (points,) = 1 - joint.max(0) / joint.sum(0), ax.collections
    colours = np.array([ellipse.get_edgecolor()[:3] for ellipse in ax.patches])
    np.testing.assert_allclose(points.get_facecolors()[:, :3], colours[joint.argmax(0)])
    assert doubts.max() > 0.4
    assert np.corrcoef(points.get_sizes(), doubts)[0, 1] > 0.9999
    assert legend(ax) == [*(f"{j} ({weight:.0%})" for j, weight in enumerate(weights.tolist())), "uncertain"]


def test_a_row_with_one_of_the_two_cells_is_a_tick_on_that_axis(gaussian, frame):
    x = frame.to_numpy().copy()
    x[:5, 0] = x[3:12, 1] = np.nan
    ax = plot.clusters(gaussian, x)
    points, across, up = ax.collections
    assert len(points.get_offsets()) == len(x) - 12
    np.testing.assert_allclose([segment[0, 0] for segment in across.get_segments()], x[5:12, 0], rtol=1e-6)
    np.testing.assert_allclose([segment[0, 1] for segment in up.get_segments()], x[:3, 1], rtol=1e-6)


def test_ticks_for_missing_cells_do_not_stretch_the_axes(gaussian, frame):
    components = gaussian.params.components
    moved = gaussian.params._replace(components=components._replace(means=components.means + 1000))
    x = frame.to_numpy() + 1000
    x[0, 0] = x[1, 1] = np.nan
    ax = plot.clusters(gaussian._replace(params=moved), x)
    assert min(*ax.get_xlim(), *ax.get_ylim()) > 980


def test_many_rows_are_sampled_from_end_to_end_and_the_plot_says_so(gaussian):
    x = np.linspace([-5, -5, -5], [5, 5, 5], 1_000_000)
    ax = plot.clusters(gaussian, x, max_points=600)
    across = ax.collections[0].get_offsets()[:, 0]
    assert len(across) == 600
    assert stats.kstest(across, stats.uniform(-5, 10).cdf).pvalue > 0.01
    assert ax.get_title("right") == "600 of 1,000,000 rows"


def test_more_clusters_than_colours_stay_distinct_and_are_numbered_at_their_centres(kmeans, frame):
    ax = plot.clusters(kmeans, frame)
    handles = ax.get_legend().legend_handles
    assert len({handle.get_color() for handle in handles}) == 16
    assert len({handle.get_marker() for handle in handles}) == 3
    assert sum(len(points.get_offsets()) for points in ax.collections) == len(frame)
    assert [text.get_text() for text in ax.texts] == list(map(str, range(16)))
    np.testing.assert_allclose([text.xy for text in ax.texts], np.asarray(kmeans.params.centers)[:, :2])
    assert not ax.patches


def test_a_products_numeric_columns_are_the_default_and_independent(mixed, survey):
    ax = plot.clusters(mixed, survey)
    sizes, _, _, visits = mixed.params.components
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("size", "visits")
    for j, ellipse in enumerate(ax.patches):
        box = ellipse.get_path().get_extents(ellipse.get_patch_transform())
        variances = np.array([sizes.covariances[j, 0, 0], visits.rates[j, 0]])
        np.testing.assert_allclose(box.size, 2 * np.sqrt(stats.chi2.ppf(0.95, 2) * variances), rtol=1e-4)
        assert ellipse.angle % 90 == 0


def test_pairs_give_each_column_one_range_and_one_name(gaussian, frame):
    grid = plot.pairs(gaussian, frame)
    assert [ax.get_xlabel() for ax in grid[-1]] == NAMES
    assert [ax.get_ylabel() for ax in grid[1:, 0]] == NAMES[1:]
    np.testing.assert_allclose(grid[2, 1].collections[0].get_offsets(), frame.iloc[:, [1, 2]], rtol=1e-6)
    assert grid[1, 0].get_ylim() == grid[1, 1].get_xlim() == grid[2, 1].get_xlim()
    np.testing.assert_array_equal(line(grid[1, 1], "total"), line(plot.density(gaussian, frame, 1), "total"))
    assert set(NAMES) <= rendered_text(grid[0, 0])


def test_pairs_of_kmeans_stack_a_histogram_on_the_given_grid(kmeans, frame):
    grid = pyplot.subplots(2, 2)[1]
    assert (plot.pairs(kmeans, frame, [2, 0], ax=grid) == grid).all()
    stacks = [patch.get_data() for patch in grid[0, 0].patches]
    counts = [(stack.values - stack.baseline).sum() for stack in stacks]
    np.testing.assert_array_equal(counts, np.bincount(kmeans.predict(frame)))
    with pytest.raises(ValueError, match="3 by 3 grid"):
        plot.pairs(kmeans, frame, ax=grid)


@pytest.mark.slow
def test_unused_variational_components_are_left_out(frame):
    fit = quick_fit(lm.Variational(lm.Mixture(lm.Gaussian(), 12, lm.Dirichlet(0.01))), frame)
    used = np.flatnonzero(~np.asarray(fit.diagnostics.inactive))
    ax, pruned = plot.clusters(fit, frame), plot.clusters(fit.prune(), frame)
    assert len(used) < 12
    assert [text.get_text() for text in ax.texts] == list(map(str, used))
    assert [own.get_edgecolor() for own in ax.patches] == [own.get_edgecolor() for own in pruned.patches]
