"""The building blocks that only a GPU takes, against NumPy in float64. Any device can run them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy.special import logsumexp, softmax

from latentmix.numerics import linalg
from latentmix.numerics.blocks import block_rows
from latentmix.numerics.devices.compaction import replaced_where
from latentmix.numerics.devices.factorisations import principal_axes, qr
from latentmix.numerics.devices.memory import in_limited_batches
from latentmix.numerics.devices.segments import added_at, in_pieces
from latentmix.numerics.probability import count_at_most, first_minimum, inverse_cdf, normalise
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("as_gpu")

LABELS = st.lists(st.integers(0, 6), min_size=37, max_size=37).map(np.int32)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


@given(LABELS, st.booleans())
def test_sums_by_label_match_numpy_and_drop_labels_past_the_end(labels, are_sorted):
    labels, values, expected = np.sort(labels) if are_sorted else labels, normal(37, 2), np.ones((7, 2))
    np.add.at(expected, labels, values)
    assert_close(
        added_at(jnp.ones((5, 2)), jnp.asarray(labels), jnp.asarray(values), are_sorted), expected[:5]
    )


def test_sums_by_label_have_a_gradient():
    labels, slopes = jnp.arange(20, dtype="int32") % 3, jnp.asarray(normal(4))
    gradient = jax.grad(lambda values: added_at(jnp.zeros(4), labels, values) @ slopes)(jnp.ones(20))
    assert_close(gradient, slopes[labels])


@given(LABELS)
def test_pieces_hold_every_row_once_under_its_label(labels):
    rows, is_row, owners = map(np.asarray, in_pieces(jnp.asarray(labels), 7, 4))
    assert sorted(rows[is_row]) == list(range(37))
    assert (labels[rows] == owners[:, None])[is_row].all()


@pytest.mark.parametrize("n", [50, 2**20])
def test_counts_and_draws_match_a_search(n):
    ascending, targets = np.arange(n, dtype="int32") // 3, np.arange(-1, 63, dtype="int32")
    assert (count_at_most(ascending, targets) == np.searchsorted(ascending, targets, "right")).all()
    drawn = inverse_cdf(jnp.asarray(np.arange(n) % 2, "float32"), (jnp.arange(25.0) + 0.25) / 25)
    assert (np.asarray(drawn) == 2 * np.floor((np.arange(25) + 0.25) / 25 * (n // 2)) + 1).all()


def test_a_softmax_in_one_read_and_its_gradient():
    logits = 100 * normal(5, 9)
    logits[1:, 0], logits[0, 1], logits[:, 2] = -np.inf, -np.inf, 1e30
    resp, totals = normalise(jnp.asarray(logits))
    assert_close((resp, totals), (softmax(logits, 0), logsumexp(np.float64(logits), 0)))
    assert_close(jax.grad(lambda logits: normalise(logits)[1].sum())(logits), softmax(logits, 0))
    assert normalise(jnp.full((3, 1), -jnp.inf))[1] == -np.inf
    assert np.isnan(normalise(jnp.array([[0], [np.nan], [1]]))[1])


@pytest.mark.parametrize("first_argument", [0, 1])
def test_a_softmax_has_its_second_derivatives_in_a_loop(first_argument, x64):
    """JAX drops a custom rule that the first derivative did not use. Two logits tie."""

    def total(softmax, logits, slopes):
        return jax.lax.scan(lambda sum_, own: (sum_ + (softmax(own) * slopes).sum(), None), 0.0, logits)[0]

    def second(softmax):
        return jax.jacfwd(jax.grad(partial(total, softmax), first_argument))(logits, slopes)

    logits, slopes = np.float64(normal(2, 3, 2)), np.float64(normal(3, 2))
    logits[0, :2] = 5
    assert_close(second(lambda own: normalise(own)[0]), second(partial(jax.nn.softmax, axis=0)), 0, 1e-12)


def test_a_minimum_in_one_read_takes_the_first_of_ties_and_shows_a_nan():
    values = jnp.array([[2, 1, np.inf, 0], [1, 1, np.inf, np.nan], [1, 3, np.inf, 1]])
    assert_close(first_minimum(values), (np.array([1, 0, 0, 3]), np.array([1, 1, np.inf, np.nan])))
    gradient = jax.grad(lambda values: first_minimum(values)[1].sum())(values[:, :2])
    assert gradient.tolist() == [[0, 0.5], [0.5, 0.5], [0.5, 0]]


def test_a_long_product_keeps_its_digits_on_a_device_that_adds_in_sequence():
    def in_sequence(subscripts, left, right):
        return np.cumsum(np.einsum(subscripts.replace("->", "->n"), left, right), 0, "float32")[-1]

    resp, squares = np.ones((1, 2**18 + 5), "float32"), (50 + normal(1, 2**18 + 5) / 10) ** 2
    true = squares.sum(dtype=float)
    assert abs(in_sequence("kn,tn->kt", resp, squares) / true - 1) > 1e-4
    assert abs(linalg.einsum_in_pieces(in_sequence, "kn,tn->kt", resp, squares) / true - 1) < 5e-7


@given(st.integers(2**16 + 1, 10**8), st.integers(1, 10**4))
def test_long_blocks_are_whole_pieces_and_fit_the_card(rows, floats_per_row):
    size = block_rows(rows, floats_per_row)
    assert size <= rows
    assert size % linalg.SUMMED_AT_ONCE == 0
    assert 4 * size * floats_per_row < 2**31 / 8


def test_qr_and_its_gradient():
    matrices = normal(3, 7, 4)
    matrices[1, :, 2] = 0
    q, r = qr(jnp.asarray(matrices))
    assert_close((q @ r, q.mT @ q), (matrices, np.broadcast_to(np.eye(4), r.shape)))
    assert not np.tril(r, -1).any()
    check_grads(qr, (jnp.asarray(normal(2, 5, 3)),), 1, ["fwd", "rev"], 2e-2, 2e-2, 1e-3)


@pytest.mark.parametrize(("d", "m"), [(3, 40), (35, 35)])
def test_principal_axes_keep_the_narrow_ones(d, m):
    left, right = np.linalg.qr(np.float64(normal(2, d, d)))[0], np.linalg.qr(np.float64(normal(2, m, d)))[0]
    values = np.geomspace(1, 1e-4, d)
    roots = np.float32(left * values @ right.mT)
    axes = np.float64(principal_axes(jnp.asarray(roots)))
    assert_close(np.linalg.norm(axes @ roots, axis=2), np.tile(values, (2, 1)), 2e-3, 0)
    assert_close(axes @ axes.mT, np.tile(np.eye(d), (2, 1, 1)), 0, 2e-5)


def test_principal_axes_have_a_gradient(x64):
    check_grads(lambda roots: principal_axes(roots) ** 2, (np.float64(normal(2, 3, 40)),), 1, ["fwd", "rev"])


@pytest.mark.parametrize("data_axis", [None, 0], ids=["common data", "own data"])
def test_chosen_items_are_replaced_in_every_lane(data_axis):
    def function(item, data):
        return item * data.sum(), item * data[0]

    def replaced(is_chosen, items, data):
        return replaced_where(is_chosen, function, items, data, (-items, jnp.ones(1)))

    items, is_chosen = normal(2, 9, 4), np.random.default_rng(1).random((2, 9, 4)) < 0.4
    data = normal(9, 3) if data_axis == 0 else normal(3)
    each, common = jax.vmap(jax.vmap(replaced, (0, 0, data_axis)), (0, 0, None))(is_chosen, items, data)
    assert_close(each, np.where(is_chosen, items * data.sum(-1, keepdims=True), -items))
    assert_close(common, 1 + (is_chosen * items * data[..., :1]).sum(2, keepdims=True))


@pytest.mark.parametrize("most", [1, 4, 100])
def test_limited_batches_give_what_a_vmap_gives(most):
    def function(values):
        return jnp.outer(*values)

    def over_lanes(function, values):
        return jax.vmap(jax.vmap(function, ((0, None),)), ((0, 0),))(values)

    values = normal(3, 7, 11), normal(3, 13)
    limited = partial(over_lanes, in_limited_batches(function, most))
    assert_close(limited(values), over_lanes(function, values))
    products = [line for line in str(jax.make_jaxpr(limited)(values)).splitlines() if "= mul" in line]
    sizes = [np.prod([int(n) for n in line.split("[")[1].split("]")[0].split(",")]) for line in products]
    assert max(sizes) <= most * 11 * 13
