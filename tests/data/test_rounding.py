"""Finding each column's step."""

import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from latentmix.data.columns import summarise
from latentmix.data.layout.rows import Rows
from latentmix.data.rounding import find_rounding

ROWS = 5000


def rounding_of(column, weights=None):
    weights = np.ones(ROWS) if weights is None else weights
    rows = Rows(jnp.asarray(column[None], "float32"), jnp.asarray(weights, "float32"), gaps=1)
    step, variance = find_rounding(rows, summarise(rows, jnp.zeros(1, bool)))
    return step.item(), variance.item()


@given(
    st.sampled_from([1e-6, 0.01, 0.1, 1 / 3, 0.5, 1, 25, 1e6]),
    st.sampled_from([0.5, 3, 50]),
    st.floats(-1000, 1000),
    st.integers(0, 100),
)
def test_a_step_is_found_at_any_scale_and_offset(step, spread, offset, seed):
    rng = np.random.default_rng(seed)
    column = step * (np.round(rng.normal(0, spread, ROWS)) + offset)
    column[rng.random(ROWS) < 0.1] = np.nan
    np.testing.assert_allclose(rounding_of(column), [step, step**2 / 12], rtol=1e-3)


@given(st.sampled_from([1e-6, 1, 1e6]), st.sampled_from([0, 3, 1000]), st.integers(0, 100))
def test_a_continuous_column_has_no_step(scale, offset, seed):
    assert rounding_of(scale * np.random.default_rng(seed).normal(offset, 1, ROWS)) == (0, 0)


def test_a_constant_column_has_no_step():
    assert rounding_of(np.full(ROWS, 3.0)) == (0, 0)


def test_a_rare_flag_keeps_its_own_weighted_variance():
    column, weights = 1.0 * (np.arange(ROWS) % 1700 == 7), np.random.default_rng(0).uniform(1, 2, ROWS)
    share = np.average(column, weights=weights)
    np.testing.assert_allclose(rounding_of(column, weights), [1, share * (1 - share)], rtol=1e-5)


def test_whole_numbers_have_a_step_of_one_if_their_smallest_gap_is_none():
    assert rounding_of(np.array([0.0, 10, 25])[np.arange(ROWS) % 3])[0] == 1


def test_stray_and_imputed_cells_leave_the_step_as_it_is():
    for every in 10, 1000:
        column = np.where(np.arange(ROWS) % every == 1, 1.37, np.arange(ROWS) % 4)
        assert rounding_of(column)[0] == 1


def test_many_values_off_the_steps_rule_them_out_unless_they_have_no_weight():
    rng = np.random.default_rng(0)
    is_off = rng.random(ROWS) < 0.1
    column = np.where(is_off, rng.uniform(0, 3, ROWS), np.arange(ROWS) % 4)
    assert rounding_of(column) == (0, 0)
    assert rounding_of(column, 1.0 * ~is_off)[0] == 1
