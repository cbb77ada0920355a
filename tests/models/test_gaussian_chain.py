"""Kalman inference on bare arrays, against the joint Gaussian written out in float64."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

import latentmix as lm
from tests.helpers import KEY, assert_close, exact32, slow_except
from tests.sequences import kalman_log_prob, split

LENGTHS, N, D = [37, 1, 2, 24], 3, 2
ROWS = sum(LENGTHS)
both_ways = pytest.mark.parametrize("parallel", [False, True])


class Arrays(NamedTuple):
    """The first two are for every sequence, and the others for each step."""

    initial_mean: Any
    initial_covariance: Any
    transition_matrix: Any
    transition_covariance: Any
    transition_offset: Any
    x: Any
    matrix: Any
    covariance: Any

    def call(self, member, *others, lengths=LENGTHS, **settings):
        method = getattr(lm.GaussianChain(*self[:5], **settings), member)
        return method(*others[:1], self.x, *others[1:], self.matrix, self.covariance, lengths=lengths)

    def pieces(self, lengths=LENGTHS):
        return [Arrays(*self[:2], *own) for own in zip(*(split(a, lengths) for a in self[2:]), strict=True)]

    def until(self, steps):
        return Arrays(*self[:2], *(array[:steps] for array in self[2:]))


def random_arrays(seed, rank=N, rows=ROWS):
    rng = np.random.default_rng(seed)

    def covariances(*shape):
        roots = rng.normal(size=shape)
        return roots @ roots.mT / shape[-1]

    x = exact32(2 * rng.normal(size=(rows, D)))
    x[(rng.random(x.shape) < 0.15) | (rng.random((rows, 1)) < 0.1)] = np.nan
    turns = np.linalg.qr(rng.normal(size=(rows, N, N)))[0] * rng.uniform(0.7, 1.05, (rows, 1, N))
    first, noise = (rng.normal(size=N), covariances(N, rank)), covariances(rows, N, rank)
    return Arrays(
        *first,
        turns,
        noise,
        rng.normal(size=(rows, N)),
        x,
        rng.normal(size=(rows, D, N)),
        covariances(rows, D, 8),
    )


def joint(arrays, diffuse=(False,) * N):
    """The log-density, and the states' mean and covariance. Least squares handles the diffuse entries."""
    start, first, turns, noise, offsets, x, matrix, errors = arrays
    (steps, n), flat = offsets.shape, np.array(diffuse)
    moves = np.eye(steps * n) - np.pad(linalg.block_diag(*turns[1:], np.zeros((0, 0))), [(n, 0), (0, n)])
    paths = np.linalg.inv(moves)
    mean, slopes = paths @ np.r_[start, offsets[1:].ravel()], paths[:, :n][:, flat]
    covariance = paths @ linalg.block_diag(first * np.outer(~flat, ~flat), *noise[1:]) @ paths.T
    seen = ~np.isnan(x.ravel())
    design = linalg.block_diag(*matrix)[seen]
    spread = design @ covariance @ design.T + linalg.block_diag(*errors)[np.ix_(seen, seen)]
    precision, residual, effects = np.linalg.inv(spread), x.ravel()[seen] - design @ mean, design @ slopes
    information = effects.T @ precision @ effects
    shift = np.linalg.solve(information, effects.T @ precision @ residual)
    residual, gain = residual - effects @ shift, covariance @ design.T @ precision
    volumes = np.linalg.slogdet(2 * np.pi * spread)[1] + np.linalg.slogdet(information / (2 * np.pi))[1]
    loose = slopes - gain @ effects
    covariance = covariance - gain @ design @ covariance + loose @ np.linalg.solve(information, loose.T)
    mean = (mean + slopes @ shift + gain @ residual).reshape(steps, n)
    return -(volumes + residual @ precision @ residual) / 2, mean, covariance.reshape(steps, n, steps, n)


def moments_of(truths):
    def lag_one(covariance):
        return np.r_[np.zeros((1, N, N)), np.einsum("tatb->tab", covariance[1:, :, :-1])]

    parts = [
        (mean, np.einsum("tatb->tab", covariance), lag_one(covariance)) for _, mean, covariance in truths
    ]
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


@both_ways
@given(seed=st.integers(0, 999), rank=st.sampled_from([1, N]))
def test_inference_matches_the_joint_gaussian(parallel, seed, rank):
    arrays = random_arrays(seed, rank)
    truths = [joint(piece) for piece in arrays.pieces()]
    assert_close(arrays.call("log_prob", parallel=parallel), np.array([truth[0] for truth in truths]), 2e-5)
    assert_close(arrays.call("moments", parallel=parallel), moments_of(truths), 1e-4, 2e-4)
    filtered = arrays.call("filter", parallel=parallel)
    for step in 0, 15, 16, 36:
        _, mean, covariance = joint(arrays.until(step + 1))
        assert_close([leaf[step] for leaf in filtered], [mean[-1], covariance[-1, :, -1]], 1e-4, 2e-4)


@both_ways
@given(seed=st.integers(0, 999), gap=st.sampled_from([0, 3, 18]))
def test_a_diffuse_start_is_the_limit_that_least_squares_gives(parallel, seed, gap):
    """The longest gap carries the diffuse entries across a cut."""
    arrays, lengths, diffuse = random_arrays(seed), [40, 24], (True, False, True)
    arrays.x[:gap] = np.nan
    truths = [joint(piece, diffuse) for piece in arrays.pieces(lengths)]
    options = {"lengths": lengths, "diffuse": diffuse, "parallel": parallel}
    assert_close(arrays.call("log_prob", **options), np.array([truth[0] for truth in truths]), 1e-4)
    assert_close(arrays.call("moments", **options), moments_of(truths), 5e-3, 5e-3)


def test_what_no_evidence_settles_has_an_infinite_variance():
    trend = lm.GaussianChain(np.zeros(2), np.eye(2), [[1, 1], [0, 1]], np.zeros((2, 2)), diffuse=True)
    x, lengths, evidence = [np.nan, 5, np.nan, 1, 3, 5], [3, 3], ([[1, 0]], [[1]])
    filtered, smoothed = (method(x, *evidence, lengths=lengths) for method in (trend.filter, trend.posterior))
    inf = np.inf
    assert_close(
        np.einsum("tnn->nt", filtered.covariance),
        np.array([[inf, 1, inf, 1, 1, 5 / 6], [inf] * 4 + [2, 0.5]]),
    )
    assert_close(
        np.einsum("tnn->nt", smoothed.covariance),
        np.array([[inf, 1, inf, 5 / 6, 1 / 3, 5 / 6], [inf] * 3 + [0.5] * 3]),
    )
    assert_close(smoothed.mean[3:], np.array([[1, 2], [3, 2], [5, 2]]))


@both_ways
def test_draws_have_the_joint_distribution(parallel):
    arrays = random_arrays(0)
    paths = np.asarray(arrays.call("sample_posterior", KEY, 4000, parallel=parallel))
    _, mean, covariance = joint(arrays.pieces()[0])
    covariance = covariance.reshape(mean.size, -1)
    white = linalg.solve_triangular(
        np.linalg.cholesky(covariance), (paths[:, :37] - mean).reshape(4000, -1).T, lower=True
    )
    assert_close(white.mean(1), np.zeros(mean.size), atol=0.07)
    assert_close(np.cov(white), np.eye(mean.size), atol=0.09)


@pytest.mark.parametrize("parallel", slow_except([False], [False, True]))
def test_gradients_match_finite_differences(parallel, x64):
    arrays, rng = random_arrays(1), np.random.default_rng(0)
    weights = [rng.normal(size=shape) for shape in [(ROWS, N), (ROWS, N, N), (ROWS, N, N)]]

    def loss(arrays):
        pairs = zip(weights, arrays.call("moments", parallel=parallel), strict=True)
        return arrays.call("log_prob", parallel=parallel).sum() + sum((a * b).sum() for a, b in pairs)

    def truth(arrays):
        truths = [joint(piece) for piece in arrays.pieces()]
        pairs = zip(weights, moments_of(truths), strict=True)
        return sum(own[0] for own in truths) + sum((a * b).sum() for a, b in pairs)

    for name, slopes in jax.jit(jax.grad(loss))(arrays)._asdict().items():
        step = 1e-6 * rng.normal(size=slopes.shape)
        step = step + step.mT if name.endswith("covariance") else step
        up, down = (truth(arrays._replace(**{name: getattr(arrays, name) + sign * step})) for sign in (1, -1))
        assert (slopes * step).sum() == pytest.approx((up - down) / 2, rel=1e-4), name


@pytest.mark.parametrize("angle", [0, 0.7])
def test_the_parallel_scan_is_as_accurate_for_a_precise_sensor_under_a_vague_prior(angle):
    rng, turn = (
        np.random.default_rng(3),
        np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]),
    )
    x = exact32(np.cumsum(np.cumsum(1e-3 * rng.normal(size=200))) + 1e-2 * rng.normal(size=200))[:, None]
    params = (
        np.zeros(2),
        1e6 * np.eye(2),
        np.array([[1, 1], [0, 1]]),
        np.diag([1e-8, 1e-6]),
        np.eye(1, 2),
        [[1e-4]],
    )
    turned, evidence = (
        (*params[:2], *(turn @ own @ turn.T for own in params[2:4])),
        (params[4] @ turn.T, params[5]),
    )
    chain = lm.GaussianChain(*turned, parallel=True)
    assert (
        abs(chain.log_prob(x, *evidence)[0] - kalman_log_prob(lm.LinearGaussianSSMParams(*params), x)) < 0.02
    )
    found, expected = (
        own.posterior(x, *evidence) for own in (chain, lm.GaussianChain(*turned, parallel=False))
    )
    assert_close(found.mean, expected.mean, atol=1e-4)
    assert_close(found.covariance, expected.covariance, 0.01, 1e-8)


def test_a_large_offset_changes_nothing_under_a_diffuse_start():
    x, chain = (
        np.random.default_rng(0).normal(size=20),
        lm.GaussianChain([0.0], [[1.0]], [[1.0]], [[0.5]], diffuse=True),
    )
    assert_close(chain.log_prob(x + 1e9), chain.log_prob(x))


def test_a_negative_variance_under_jit_gives_nan():
    def log_prob(variance):
        return lm.GaussianChain([0.0], [[1.0]], [[1.0]], variance.reshape(1, 1)).log_prob([1.0, 2.0])[0]

    assert np.isfinite(jax.jit(jax.vmap(log_prob))(np.float32([0.5, -0.5]))).tolist() == [True, False]


def test_growth_that_gets_no_noise_is_exact_on_a_long_sequence():
    x = exact32(np.random.default_rng(0).normal(size=3000))

    def exact(rate):
        """A regression of x on the powers of the rate, with a standard normal coefficient."""
        powers = rate ** np.arange(len(x))
        precision = 1 + powers @ powers
        return -(len(x) * np.log(2 * np.pi) + np.log(precision) + x @ x - (powers @ x) ** 2 / precision) / 2

    def of_chain(rate):
        return lm.GaussianChain([0.0], [[1.0]], rate * np.ones((1, 1), "f4"), [[0.0]]).log_prob(x)[0]

    def of_model(rate):
        params = lm.LinearGaussianSSMParams(
            [0.0], [[1.0]], rate * np.ones((1, 1), "f4"), [[0.0]], [[1.0]], [[1.0]]
        )
        return lm.LinearGaussianSSM(1).log_prob(params, x)[0]

    for log_prob in of_chain, jax.jit(of_chain), jax.jit(of_model):
        for rate in 1.0, 1.01, 1.1:
            assert_close(log_prob(rate), exact(rate))


def test_a_sequence_that_overflows_spoils_no_other():
    arrays = random_arrays(2)
    wild = arrays._replace(
        transition_matrix=arrays.transition_matrix * np.where(np.arange(ROWS) < 37, 1e30, 1)[:, None, None]
    )
    found, expected = (np.asarray(own.call("log_prob", parallel=True)) for own in (wild, arrays))
    assert not np.isfinite(found[0])
    assert_close(found[1:], expected[1:])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("transition_matrix", lambda a: a[1:], r"transition_matrix is for 63 step\(s\), but x has 64"),
        ("transition_covariance", lambda a: -a, r"transition_covariance\[1\] is not symmetric and positive"),
        ("covariance", lambda a: 0 * a[0], "covariance is singular"),
        ("matrix", lambda a: a.mT, r"matrix must have shape \(rows, 2, 3\)"),
        ("matrix", lambda a: None, r"pass a matrix of shape \(2, 3\)"),
        ("transition_offset", lambda a: a * np.nan, "transition_offset has a value that is not finite"),
        ("x", lambda a: a + np.inf, "x has an infinite value"),
    ],
)
def test_bad_input_is_named(name, change, message):
    arrays = random_arrays(0)
    with pytest.raises(ValueError, match=message):
        arrays._replace(**{name: change(getattr(arrays, name))}).call("log_prob")


@pytest.mark.parametrize("is_noise_traced", [False, True])
def test_values_that_need_float64_are_refused_under_grad(is_noise_traced):
    x = np.array([1, 1.2, np.nan, 4, 3.8])

    def log_prob(variance, x):
        chain = lm.GaussianChain([0.0], [[1.0]], [[1.0]], variance * jnp.eye(1), diffuse=True)
        return chain.log_prob(x, covariance=variance * jnp.eye(1) if is_noise_traced else [[0.1]])[0]

    assert_close(log_prob(0.5, x + 1e7), jax.value_and_grad(log_prob)(0.5, x)[0])
    with pytest.raises(ValueError, match="float32 cannot resolve x"):
        jax.grad(log_prob)(0.5, x + 1e7)
