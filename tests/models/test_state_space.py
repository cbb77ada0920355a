"""The linear-Gaussian state-space model, against the dense joint Gaussian."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import latentmix as lm
from tests.helpers import KEY, assert_close, exact32, quiet_fit, warned_fit
from tests.sequences import dense, kalman_log_prob, split

MODEL, LENGTHS = lm.LinearGaussianSSM(2), [12, 1, 9, 10]
STATE, SEEN = slice(2), slice(2, None)
KNOWN = ["initial_mean", "initial_covariance", "transition_matrix", "emission_matrix"]
TRACKING = lm.LinearGaussianSSMParams(
    np.zeros(2),
    1e6 * np.eye(2),
    np.array([[1.0, 1], [0, 1]]),
    np.diag([1e-8, 1e-6]),
    np.eye(1, 2),
    np.array([[1e-4]]),
)


def random_params(seed, singular=False):
    rng = np.random.default_rng(seed)

    def covariance(n, rank):
        root = rng.normal(size=(n, rank))
        return root @ root.T / rank

    noise = (covariance(2, 1 if singular else 6) for _ in range(2))
    transition, emission = 0.9 * np.linalg.qr(rng.normal(size=(2, 2)))[0], rng.normal(size=(3, 2))
    leaves = (
        rng.normal(size=2),
        next(noise),
        transition,
        next(noise),
        emission,
        covariance(3, 8),
        rng.normal(size=3),
    )
    return lm.LinearGaussianSSMParams(*leaves)


def holed(seed):
    rng = np.random.default_rng(seed)
    x = exact32(2 * rng.normal(size=(32, 3)))
    x[(rng.random(x.shape) < 0.2) | (rng.random((32, 1)) < 0.1)] = np.nan
    x[0], x[1, 0], x[2] = np.nan, np.nan, 1.0
    return x


def joined(marginals):
    return tuple(np.concatenate(parts) for parts in zip(*marginals, strict=True))


@given(seed=st.integers(0, 999), singular=st.booleans())
def test_inference_matches_the_dense_gaussian(seed, singular):
    params, x = random_params(seed, singular), holed(seed)
    pieces = split(x, LENGTHS)
    truths = [dense(params, piece) for piece in pieces]
    prefixes = [dense(params, piece[: t + 1]).marginals(STATE) for piece in pieces for t in range(len(piece))]
    smoothed = joined(truth.marginals(STATE) for truth in truths)
    assert_close(MODEL.log_prob(params, pieces), np.array([truth.log_prob for truth in truths]))
    assert_close(MODEL.filter(params, pieces), joined((m[-1:], c[-1:]) for m, c in prefixes), atol=1e-4)
    assert_close(MODEL.posterior(params, x, lengths=LENGTHS), smoothed, atol=1e-4)
    assert_close(
        MODEL.impute(params, pieces), joined(truth.marginals(SEEN) for truth in truths)[0], atol=1e-4
    )


def test_forecasts_and_the_online_filter():
    params, x, belief, total = random_params(0), holed(0)[:12], None, 0.0
    ahead = dense(params, np.r_[x, np.full((3, 3), np.nan)])
    expected = jax.tree.map(lambda leaf: leaf[12:], (ahead.marginals(STATE), ahead.marginals(SEEN)))
    assert_close(MODEL.forecast(params, x, 3), expected)
    for row in x:
        belief, log_prob = MODEL.filter_step(params, belief, row)
        total += log_prob
    assert_close((belief.mean, belief.covariance), tuple(leaf[11] for leaf in ahead.marginals(STATE)))
    assert_close(total, ahead.log_prob)


def test_draws_have_the_joint_distribution():
    params, x = random_params(1), holed(1)[:4]
    paths, truth = np.reshape(MODEL.sample_posterior(KEY, params, x, 40_000), (-1, 8)), dense(params, x)
    assert_close(paths.mean(0), truth.mean[:, STATE].ravel(), atol=0.03)
    assert_close(np.cov(paths.T), truth.covariance[:, STATE, :, STATE].reshape(8, 8), atol=0.04)

    x, states = jax.vmap(lambda key: MODEL.sample(key, params, 3))(jax.random.split(KEY, 40_000))
    both, truth = np.concatenate([states, x], axis=2).reshape(-1, 15), dense(params, np.full((3, 3), np.nan))
    assert_close(both.mean(0), truth.mean.ravel(), atol=0.06)
    assert_close(np.cov(both.T), truth.covariance.reshape(15, 15), rtol=0.05, atol=0.1)


def em_step(params, x, weights):
    """Each M-step is a regression, with moments from the dense Gaussian."""
    first, pair, emitted = np.zeros((3, 3)), np.zeros((4, 4)), np.zeros((6, 6))
    n_pairs = np.dot(weights, np.subtract(LENGTHS, 1))
    for piece, weight in zip(split(x, LENGTHS), weights, strict=True):
        _, mean, covariance = dense(params, piece)
        mean = np.r_[mean.ravel(), 1]
        square = weight * (np.pad(covariance.reshape(len(mean) - 1, -1), (0, 1)) + np.outer(mean, mean))
        first += square[np.ix_(*[[0, 1, -1]] * 2)]
        for t, row in enumerate(piece):
            pair += square[np.ix_(*[5 * t + np.array([0, 1, -5, -4])] * 2)] * (t > 0)
            emitted += (
                square[np.ix_(*[np.r_[5 * t + np.array([2, 3, 4, 0, 1]), -1]] * 2)] * (row == row).any()
            )

    def regress(square, d):
        slopes = np.linalg.solve(square[d:, d:], square[d:, :d]).T
        return slopes, square[:d, :d] - slopes @ square[d:, :d]

    (start, spread), (a, q), (c, r) = regress(first, 2), regress(pair, 2), regress(emitted, 3)
    leaves = start[:, 0], spread / first[-1, -1], a, q / n_pairs, c[:, :2], r / emitted[-1, -1], c[:, 2]
    return lm.LinearGaussianSSMParams(*leaves)


@given(seed=st.integers(0, 999), weights=st.lists(st.sampled_from([0.5, 1, 2]), min_size=4, max_size=4))
def test_a_step_of_em_matches_the_dense_gaussian_and_the_rest_climb(seed, weights):
    params, x = random_params(seed), holed(seed)
    fit = quiet_fit(MODEL, x, lengths=LENGTHS, weights=weights, init=params, max_iter=1)
    assert_close(fit.params, em_step(params, x, weights), rtol=1e-3, atol=1e-3)
    fit = quiet_fit(MODEL, x, lengths=LENGTHS, weights=weights, init=params, max_iter=30, tol=0)
    assert np.diff(fit.trace).min() > -1e-4


def track(steps=200):
    rng = np.random.default_rng(3)
    return exact32(np.cumsum(np.cumsum(1e-3 * rng.normal(size=steps))) + 1e-2 * rng.normal(size=steps))[
        :, None
    ]


@pytest.mark.parametrize("angle", [0, 0.7])
def test_a_precise_sensor_under_a_vague_prior(angle):
    turn, x = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]), track()
    params = TRACKING._replace(
        transition_matrix=turn @ TRACKING.transition_matrix @ turn.T,
        transition_covariance=turn @ TRACKING.transition_covariance @ turn.T,
        emission_matrix=TRACKING.emission_matrix @ turn.T,
    )
    assert abs(MODEL.log_prob(params, x)[0] - kalman_log_prob(TRACKING, x)) < 1e-4 * len(x)
    filtered, smoothed = (
        np.asarray(method(params, x).covariance) for method in (MODEL.filter, MODEL.posterior)
    )
    for covariances in filtered, smoothed:
        assert (covariances == covariances.mT).all()
        assert np.einsum("tnn->tn", covariances).min() > 0
    # Under so vague a prior, the first step knows as much of the position as the last.
    variances = (turn.T @ smoothed @ turn)[:, 0, 0]
    assert variances[0] == pytest.approx(variances[-1], rel=0.01)


def test_a_tracking_model_learns_its_noise_and_keeps_the_rest():
    x, start = track(), TRACKING._replace(emission_covariance=np.array([[1.0]]))
    fit = lm.fit(KEY, MODEL, x, init=start, fixed=[*KNOWN, "transition_covariance"])
    best = fit.params.emission_covariance
    nearby = [kalman_log_prob(TRACKING._replace(emission_covariance=best * f), x) for f in (0.98, 1, 1.02)]
    assert np.argmax(nearby) == 1
    assert_close(fit.log_likelihood, nearby[1])
    assert_close(fit.params._replace(emission_covariance=1.0), jax.tree.map(np.float32, start), 0, 0)
    assert fit.n_parameters == 1


@pytest.mark.parametrize("speed", [100, 1000])
@pytest.mark.slow
def test_a_steep_trend_does_not_inflate_the_noise(speed, x64):
    rng, start = np.random.default_rng(0), TRACKING._replace(transition_covariance=np.diag([0, 0.01]))
    x = np.cumsum(speed + np.cumsum(0.1 * rng.normal(size=10_000))) + 2 * rng.normal(size=10_000)
    fit = lm.fit(KEY, MODEL, x, init=start, fixed=[*KNOWN, "transition_covariance"])
    assert fit.params.emission_covariance.item() == pytest.approx(3.97, abs=0.01)


@pytest.mark.slow
def test_a_variance_that_starts_far_too_small_is_raised():
    rng, model = np.random.default_rng(0), lm.LinearGaussianSSM(1)
    x = 1000 * (np.cumsum(rng.normal(size=300)) + 2 * rng.normal(size=300))
    for pushes, noise in (1, x.var()), (1e-6, x.var()), (1e6, 1e-2), (1, 1), (1e9, 1e9):
        start = lm.LinearGaussianSSMParams([0], [[1e10]], [[1]], [[pushes]], [[1]], [[noise]])
        fit = lm.fit(KEY, model, x, init=start, fixed=KNOWN)
        assert float(fit.log_likelihood) == pytest.approx(-2796.6, abs=0.1)
        assert np.diff(fit.trace).min() > -2e-3


def simulated(params, lengths):
    rng, rows = np.random.default_rng(0), []
    for length in lengths:
        state = rng.multivariate_normal(params.initial_mean, params.initial_covariance)
        for _ in range(length):
            rows.append(rng.multivariate_normal(params.emission_matrix @ state, params.emission_covariance))
            state = rng.multivariate_normal(params.transition_matrix @ state, params.transition_covariance)
    return exact32(np.array(rows) + params.emission_offset)


@pytest.mark.slow
def test_the_default_fit_beats_the_truth_in_any_units():
    params, lengths = random_params(2), [40] * 16
    x, scales = simulated(params, lengths), np.array([2.0**-20, 1, 2.0**20])
    fit, scaled = (lm.fit(KEY, MODEL, data, lengths=lengths) for data in (x, (x + 1024) * scales))
    assert fit.log_likelihood > sum(kalman_log_prob(params, piece) for piece in split(x, lengths))
    assert_close(fit.log_likelihood, sum(kalman_log_prob(fit.params, piece) for piece in split(x, lengths)))
    assert abs(fit.log_likelihood - scaled.log_likelihood) < 0.05
    assert fit.n_parameters == 2 + 3 + 4 + 3 + 6 + 6 + 3 - 4

    x[:, 2] = x[:, 0]
    fit, text = warned_fit(MODEL, x, lengths=lengths)
    assert "along column 0, column 2" in text
    assert np.isfinite(fit.objective)


@pytest.mark.slow
def test_gradient_ascent_reaches_the_optimum_of_em():
    params, lengths = random_params(2), [40] * 16
    x = np.where(np.random.default_rng(1).random((640, 3)) < 0.1, np.nan, simulated(params, lengths))
    fits = [
        quiet_fit(MODEL, x, lengths=lengths, init=params, method=m)
        for m in (None, lm.Gradient(optax.lbfgs()))
    ]
    assert abs(fits[0].objective - fits[1].objective) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": np.zeros(200)}, "latent variable is continuous"),
        ({"init_labels": np.zeros(200)}, "latent variable is continuous"),
        ({"method": lm.GeneralizedEM()}, "use lm.EM"),
        ({"init": TRACKING._replace(emission_covariance=[[0.0]])}, "emission_covariance is singular"),
        ({"init": TRACKING._replace(transition_covariance=[[1, 2], [2, 1]])}, "transition_covariance is not"),
        (
            {"init": TRACKING._replace(emission_matrix=[1, 0])},
            r"emission_matrix must have shape \(columns, 2\)",
        ),
        ({"init": TRACKING, "fixed": ["A"]}, "unknown path 'A'"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        lm.fit(KEY, MODEL, track(), **options)


@pytest.mark.parametrize(
    ("name", "narrow"),
    [
        ("transition_covariance", np.diag([1.0, 0])),
        ("emission_covariance", np.ones((2, 2)) + 1e-5 * np.eye(2)),
        ("emission_covariance", np.diag([1, 1e-8])),
    ],
)
@pytest.mark.parametrize("seed", [1, 7, 13])
def test_a_fit_leaves_one_narrow_direction(name, narrow, seed):
    rng, eye = np.random.default_rng(seed), np.eye(2)
    x = exact32(np.cumsum(rng.normal(size=(100, 2)), 0) + 2 * rng.normal(size=(100, 2)))
    truth = lm.LinearGaussianSSMParams(np.zeros(2), eye, eye, eye, eye, 4 * eye)
    fit = lm.fit(KEY, MODEL, x, init=truth._replace(**{name: narrow}), fixed=KNOWN)
    assert kalman_log_prob(fit.params, x) > kalman_log_prob(truth, x)
    assert_close(fit.log_likelihood, lm.fit(KEY, MODEL, x, init=truth, fixed=KNOWN).log_likelihood, atol=0.01)


@pytest.mark.parametrize("slope", [0.5, 20])
def test_a_straight_line_converges_to_least_squares(slope):
    times = np.arange(200)
    x = exact32(100 + slope * times + np.random.default_rng(1).normal(size=200))
    start = TRACKING._replace(
        initial_covariance=np.eye(2), transition_covariance=np.eye(2), emission_covariance=np.eye(1)
    )
    fit = lm.fit(KEY, MODEL, x, init=start, fixed=["transition_matrix", "emission_matrix"])
    variance = np.var(x - np.polyval(np.polyfit(times, x, 1), times))
    assert fit.converged
    assert kalman_log_prob(fit.params, x[:, None]) > -100 * (np.log(2 * np.pi * variance) + 1) - 0.2


def test_a_first_step_that_is_met_with_no_noise_earns_nothing_by_it():
    x, model = exact32(np.cumsum(np.random.default_rng(0).normal(size=200))), lm.LinearGaussianSSM(1)
    spike = lm.LinearGaussianSSMParams(x[:1], [[0]], [[1]], [[1]], [[1]], [[1e-10]])
    fit, text = warned_fit(model, x, init=spike, max_iter=0)
    assert "noise of the observations has collapsed" in text
    as_a_later_step = stats.norm.logpdf(np.diff(x, prepend=x[0])).sum()
    assert_close(fit.aic, -2 * as_a_later_step + 2 * fit.n_parameters)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "held"),
    [(1.0, np.asarray), (1.0, lambda x: lambda: iter([x[:, None]])), (1.004, np.asarray)],
    ids=["found by the fit", "streamed", "given"],
)
def test_a_long_fit_with_growth_that_gets_no_noise_runs_in_sequence(start, held):
    curve = 1e-3 * 1.004 ** np.arange(2500)
    x = curve + np.random.default_rng(0).normal(size=2500)
    init = lm.LinearGaussianSSMParams([0.0], [[1.0]], [[start]], [[1e-7]], [[1.0]], [[1.0]])
    options = {"init": init, "fixed": ["transition_covariance", "emission_matrix", "initial_covariance"]}
    fit, in_sequence = (
        quiet_fit(lm.LinearGaussianSSM(1, parallel=own), held(x), **options) for own in (None, False)
    )
    assert fit.model.parallel is False
    assert_close(fit.log_likelihood, in_sequence.log_likelihood)
    assert_close(fit.params.transition_matrix, [[1.004]], atol=3e-4)
