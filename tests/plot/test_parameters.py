import numpy as np
import pytest
from matplotlib.cbook import is_math_text
from matplotlib.figure import Figure

import latentmix as lm
from latentmix import plot
from tests.helpers import KEY, mixture
from tests.plot.drawn import COLOURS, NAMES, line, quick_fit, rendered_text, ticks


def tiles(ax, shape):
    """The blocks of the mosaic, in reading order."""
    mosaic = ax.images[0].get_array().filled(np.nan)
    filled = np.pad(~np.isnan(mosaic), ((1, 0), (1, 0)))
    corners = np.argwhere(filled[1:, 1:] & ~filled[:-1, 1:] & ~filled[1:, :-1])
    return np.array([mosaic[top : top + shape[0], left : left + shape[1]] for top, left in corners])


def test_profiles_give_each_category_a_place(mixed):
    ax = plot.profiles(mixed)
    _, colours, members, _ = mixed.params.components
    assert ticks(ax.xaxis) == [*(f"colour = {colour}" for colour in COLOURS), "member = yes"]
    for j in range(2):
        # The line breaks after a column of several categories.
        places, values = line(ax, f"{j} (")
        np.testing.assert_allclose(values, [*colours.probs[j, 0], np.nan, *members.probs[j]], rtol=1e-6)
        np.testing.assert_array_equal(places[~np.isnan(values)], ax.get_xticks())
    assert ax.get_ylabel() == "probability"


def test_profiles_hold_one_quantity(mixed):
    ax = plot.profiles(mixed, "visits")
    assert line(ax, "1 (")[1] == pytest.approx(mixed.params.components[3].rates[1])
    assert ax.get_ylabel() == "rate"
    with pytest.raises(ValueError, match="mixes a rate with a probability"):
        plot.profiles(mixed, ["visits", "member"])


def test_gaussian_profiles_are_in_the_datas_standard_units(gaussian, frame):
    ax = plot.profiles(gaussian)
    truth = (np.asarray(gaussian.params.components.means) - frame.mean().to_numpy()) / frame.std(
        ddof=0
    ).to_numpy()
    np.testing.assert_allclose([own.get_ydata() for own in ax.lines], truth, atol=1e-3)
    assert set(NAMES) <= rendered_text(ax)


def test_images_are_the_components_in_rows_of_pixels(kmeans, factors):
    centres = np.asarray(kmeans.params.centers)
    np.testing.assert_allclose(tiles(plot.images(kmeans, (1, 3)), (1, 3))[:, 0], centres)
    truth = np.asarray(factors[0].params.loadings).T.reshape(2, 2, 3)
    np.testing.assert_allclose(tiles(plot.images(factors[0], (2, 3)), (2, 3)), truth)
    for shape in None, (2, 2), 3:
        with pytest.raises(ValueError, match=r"pass shape=\(height, width\), or use plot.profiles"):
            plot.images(kmeans, shape)


def test_images_of_categories_show_the_likeliest(mixed):
    likeliest = np.asarray(mixed.params.components[1].probs)[:, 0].argmax(1)
    assert sorted(likeliest) == [0, 2]
    np.testing.assert_array_equal(tiles(plot.images(mixed), (2, 2))[:, 0, 0], likeliest)


def test_standardised_loadings_are_the_correlations_of_columns_with_factors(factors):
    fit, _ = factors
    ax = plot.loadings(fit, names=[*NAMES, "d", "e", "f"])
    correlations = np.corrcoef(*fit.sample(KEY, 100_000), rowvar=False)[:6, 6:]
    np.testing.assert_allclose(ax.images[0].get_array(), correlations, atol=0.015)
    assert ax.images[0].get_clim() == (-1, 1)
    assert set(NAMES) <= rendered_text(ax)
    raw = plot.loadings(fit, [5, 1], standardize=False)
    np.testing.assert_allclose(raw.images[0].get_array(), np.asarray(fit.params.loadings)[[5, 1]])
    assert ticks(raw.yaxis) == ["column 5", "column 1"]


@pytest.mark.slow
def test_loadings_of_one_component_and_of_items(frame):
    fit = quick_fit(mixture(lm.LowRank(1)), frame)
    drawn = plot.loadings(fit, component=2, standardize=False).images[0].get_array()
    np.testing.assert_allclose(drawn, fit.params.components.covariances.loadings[2])
    items = quick_fit(lm.ItemResponse("2pl"), 1 * (frame > frame.median()), restarts=1, max_iter=20)
    np.testing.assert_allclose(plot.loadings(items).images[0].get_array()[:, 0], items.params.slopes)


@pytest.mark.slow
def test_a_long_vocabulary_is_cut_to_each_topics_likeliest_words():
    rng, words = np.random.default_rng(0), [f"w{index}" for index in range(200)]
    topics = rng.dirichlet(np.full(200, 0.05), 2)
    fit = quick_fit(lm.LDA(2), rng.multinomial(80, topics[np.arange(60) % 2]), restarts=1)
    ax = plot.profiles(fit, names=words)
    first, second = fit.top_words(8, words)
    assert ticks(ax.xaxis) == list(dict.fromkeys(first + second))
    assert line(ax, "0 (")[1][0] == pytest.approx(float(fit.params.topics[0].max()))


@pytest.mark.slow
def test_variational_profiles_are_posterior_means(survey):
    family = lm.Product([(0, lm.Categorical()), (1, lm.Bernoulli())])
    fit = quick_fit(lm.Variational(lm.Mixture(family, 1)), survey[["colour", "member"]][:20])
    colours, members = survey.colour[:20].value_counts()[COLOURS], (survey.member[:20] == "yes").sum()
    laplace = [*(colours + 1) / 23, np.nan, (members + 1) / 22]
    np.testing.assert_allclose(line(plot.profiles(fit), "0 (")[1], laplace, rtol=1e-5)


def test_dollar_signs_are_plain_on_axes_that_share_the_ticks(frame):
    names = ["spend_$_2023_$", r"a\$b$", "$"]
    fit = quick_fit(mixture(), frame.set_axis(names, axis=1))
    top, bottom = Figure().subplots(2, sharex=True)
    plot.profiles(fit, ax=top)
    later = top.figure.add_axes((0, 0, 1, 1), sharex=top)
    top.figure.draw_without_rendering()
    for ax in bottom, later:
        assert ticks(ax.xaxis) == names
        assert not any(is_math_text(label.get_text()) for label in ax.get_xticklabels())
