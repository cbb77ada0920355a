from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from scipy.special import ive

from latentmix.families.directional.bessel import bessel
from latentmix.numerics import linalg
from latentmix.numerics.batching import any_lane
from latentmix.numerics.blocks import block_rows, map_blocks, sum_blocks
from latentmix.numerics.probability import first_minimum, inverse_cdf, normalise
from latentmix.numerics.reducing import apart, lowest_row
from latentmix.numerics.special import stirling_error

WIDE = 2**20


@pytest.mark.parametrize("rows", [1, 385, 1000, 4097])
def test_blocks_cover_every_row_once(rows):
    values = np.arange(rows, dtype=np.float32)
    assert sum_blocks(lambda block, fresh: jnp.where(fresh, block, 0).sum(), values, WIDE) == values.sum()
    np.testing.assert_array_equal(map_blocks(lambda block: 2 * block, values, WIDE), 2 * values)


def test_block_sums_are_compensated():
    values = np.full(2**20, 1e-2, np.float32)
    values[0] = 1e9
    assert block_rows(len(values), WIDE) * 1e-2 < np.spacing(values[0]) / 2
    total = sum_blocks(lambda block, fresh: jnp.where(fresh, block, 0).sum(), values, WIDE)
    assert abs(float(total) - values.sum(dtype=float)) <= np.spacing(values[0])


def test_any_lane_keeps_a_cond_a_cond_under_nested_vmap():
    def choose(flag):
        return jax.lax.cond(any_lane(flag), lambda: 1, lambda: 0)

    nested, flags = jax.vmap(jax.vmap(choose)), jnp.zeros((2, 3), bool)
    assert "cond" in str(jax.make_jaxpr(nested)(flags))
    assert not nested(flags).any()
    assert nested(flags.at[1, 2].set(True)).all()


def test_cholesky_mends_only_what_rounding_broke():
    matrices = jnp.array([[[4.0, 2.0], [2.0, 2.0]], [[1.0, 1.000001], [1.000001, 1.0]]])
    factors = np.asarray(linalg.cholesky(matrices, linalg.diagonal(matrices)))
    np.testing.assert_array_equal(factors[0], [[2, 0], [1, 1]])
    np.testing.assert_allclose(factors[1] @ factors[1].T, matrices[1], atol=1e-3)


def test_first_minimum_breaks_ties_low():
    labels, lowest = first_minimum(jnp.array([[2.0, 1.0], [0.0, 1.0], [0.0, 3.0]]))
    assert labels.tolist() == [1, 0]
    assert lowest.tolist() == [0, 1]


def test_an_impossible_row_has_log_probability_minus_infinity():
    assert normalise(jnp.full((2, 1), -jnp.inf))[1][0] == -jnp.inf


def test_inverse_cdf_never_draws_zero_mass():
    drawn = inverse_cdf(jnp.array([0.0, 1.0, 0.0, 3.0, 0.0]), jnp.array([0.0, 0.24, 0.26, 1.0]))
    assert drawn.tolist() == [1, 1, 3, 3]


def test_inverse_cdf_never_draws_zero_mass_from_a_long_rounded_sum():
    rng = np.random.default_rng(0)
    masses = np.float32(rng.random(1_000_000) * (rng.random(1_000_000) < 0.5))
    quantiles = np.float32(rng.random(200_000))
    drawn = np.asarray(inverse_cdf(jnp.asarray(masses), jnp.asarray(quantiles)))
    assert masses[drawn].min() > 0
    np.testing.assert_allclose(np.cumsum(masses, dtype=float)[drawn] / masses.sum(), quantiles, atol=1e-5)


@pytest.mark.parametrize("order", [0, 0.5, 5.5, 6, 30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bessel_functions_hold_to_rounding(order, dtype, x64):
    x, eps = np.float64(np.geomspace(0.01, 100, 200, dtype=np.float32)), np.finfo(dtype).eps
    log_scaled, ratio, _ = jax.jit(bessel, static_argnums=0)(order, dtype(x))
    tolerance = max(8 * eps, 1e-13)
    np.testing.assert_allclose(log_scaled, np.log(ive(order, x) / x**order), tolerance, 2 * tolerance)
    np.testing.assert_allclose(ratio, ive(order + 1, x) / ive(order, x), tolerance)


@pytest.mark.parametrize("k", [1, 5, 131, 4161])
def test_the_lowest_row_is_the_first_of_its_ties(k):
    rng = np.random.default_rng(k)
    values, offsets = rng.integers(k, size=(k, 200)), rng.integers(3, size=k)
    found = jax.jit(partial(apart, lowest_row))(np.float32(values), np.float32(offsets))
    np.testing.assert_array_equal(found, (values + offsets[:, None]).argmin(0))


def test_stirling_error_matches_scipy():
    x = np.geomspace(1e-6, 1e3, 200, dtype=np.float32)
    wide = np.float64(x)
    expected = scipy.special.gammaln(wide) - (wide - 0.5) * np.log(wide) + wide - np.log(2 * np.pi) / 2
    np.testing.assert_allclose(stirling_error(jnp.asarray(x)), expected, rtol=1e-6, atol=1e-6)
