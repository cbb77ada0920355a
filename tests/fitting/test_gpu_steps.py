"""Steps by the algorithms that are meant for a GPU, with its tensor cores emulated, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hmmlearn.hmm import GaussianHMM

import latentmix as lm
from latentmix.data.layout.rows import Rows
from latentmix.families.base import FastWith
from latentmix.numerics.devices import tensor_cores
from latentmix.problem.guard import needs_of
from tests import helpers
from tests.helpers import assert_close, exact32, mixture
from tests.tensor_cores import emulated, three_products

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("as_gpu")]


@pytest.fixture
def tensor_products(monkeypatch):
    """The subscripts of the products that have run on the emulated tensor cores."""
    calls = []

    def product(subscripts, left, right):
        jax.debug.callback(lambda: calls.append(subscripts))
        return emulated(subscripts, left, right)

    monkeypatch.setattr(tensor_cores, "_product", product)
    monkeypatch.setattr(
        tensor_cores, "_CAPABILITIES", [getattr(jax.devices()[0], "compute_capability", "9.0")]
    )
    monkeypatch.setattr("latentmix.fitting.plan._FAST_KERNEL_OPERATIONS", 0)
    return calls


def test_the_emulation_is_exact_for_short_numbers_and_truncates_long_sums():
    whole = np.float32(np.random.default_rng(0).integers(-3000, 3000, (3, 2)))
    assert (three_products("kt,tn->kn", whole, np.sign(whole.T)) == whole @ np.sign(whole.T)).all()
    terms = np.random.default_rng(0).uniform(1, 2, (50, 1024)).astype("float32")
    errors = three_products("kn,tn->kt", terms, terms) / (np.float64(terms) @ np.float64(terms).T) - 1
    assert -5e-5 < errors.min() < errors.max() < -5e-6


def far_along_last_column(k, d, distances, rows):
    """The worst case: the constant term comes first in a product, and the one that cancels it last."""
    rng, labels = np.random.default_rng(0), np.arange(rows) % k
    centres = rng.normal(size=(k, d)) / 4
    centres[: len(distances), -1] += distances
    return exact32(centres[labels] + rng.normal(size=(rows, d))), labels


@pytest.mark.parametrize(
    ("covariance", "d"), [("full", 7), ("full", 32), ("diag", 16), ("diag", 128), ("diag", 512)]
)
def test_the_guard_accounts_for_the_error_of_tensor_cores(covariance, d, tensor_products):
    x, labels = far_along_last_column(4, d, [-30, -10, 12, 33], 1024)
    fit = helpers.quiet_fit(mixture(covariance, 4), x, init_labels=labels, max_iter=1)
    working, rows = fit.model._to_working(fit.params), Rows(jnp.float32(x.T), jnp.ones(len(x)))
    found = fit.model.family._kernel(working[-1], FastWith(tensor_cores=True), 0).evaluate(rows).log_prob
    true = helpers.log_joint(covariance, fit.params, x) - np.log(fit.params.weights)
    errors = np.sqrt([np.mean((found[j] - true[:, j])[labels == j] ** 2) for j in range(4)])
    fast = fit.model._em.fast
    estimates = fast.error(working) * tensor_cores.error_growth(fast.tensor_core_terms(working))
    assert tensor_products
    assert 0.1 < np.max(errors / estimates) < 1


@pytest.mark.parametrize(("covariance", "d"), [pytest.param("diag", 16, marks=pytest.mark.slow), ("full", 7)])
def test_a_step_takes_tensor_cores_only_where_they_are_accurate(covariance, d, tensor_products):
    """At 60, a component needs float32. At 1,000 it needs the exact kernel, and leaves the others to them."""
    for distance, is_tried in (5, True), (60, False), (1000, True):
        x, labels = far_along_last_column(32, d, [distance], 6400)
        params = jax.tree.map(exact32, helpers.labelled_params(covariance, x, labels))
        tensor_products.clear()
        objective, statistics = lm.e_step(mixture(covariance, 32), params, x)
        assert float(objective) == pytest.approx(helpers.log_prob(covariance, params, x).sum(), rel=2e-6)
        stepped = lm.m_step(mixture(covariance, 32), statistics)
        assert_close(stepped, helpers.em_step(covariance, params, x), 1e-4, 1e-3 if distance == 60 else 1e-4)
        jax.effects_barrier()
        assert bool(tensor_products) == is_tried


def test_a_step_that_becomes_too_narrow_for_tensor_cores_is_redone(tensor_products):
    x, labels = far_along_last_column(32, 16, [300], 6400)
    weights, (means, variances) = helpers.labelled_params("diag", x, labels)
    variances[0, -1] = 900
    wide = jax.tree.map(exact32, lm.MixtureParams(weights, lm.GaussianParams(means, variances)))
    stepped = lm.m_step(mixture("diag", 32), lm.e_step(mixture("diag", 32), wide, x)[1])
    assert_close(stepped, helpers.em_step("diag", wide, x), 1e-4, 1e-4)
    assert tensor_products


@pytest.mark.parametrize("covariance", ["tied", "full"])
def test_the_exact_kernel_sums_groups_of_rows(covariance, tensor_products):
    for distances in [1e4], [1e4, 2e4, 3e4]:
        x, labels = far_along_last_column(4, 3, distances, 4096)
        params = jax.tree.map(exact32, helpers.labelled_params(covariance, x, labels))
        objective, statistics = lm.e_step(mixture(covariance, 4), params, x)
        assert float(objective) == pytest.approx(helpers.log_prob(covariance, params, x).sum(), rel=2e-6)
        assert_close(lm.m_step(mixture(covariance, 4), statistics), helpers.em_step(covariance, params, x))


def test_cards_whose_tensor_cores_gain_little_do_not_try_them(monkeypatch):
    x, labels = far_along_last_column(32, 16, [], 640)
    fit = helpers.quiet_fit(mixture("diag", 32), x, init_labels=labels, max_iter=1)
    for capability, is_tried in ("7.5", False), ("8.9", False), ("8.0", True):
        card = type("Card", (), {"compute_capability": capability})
        monkeypatch.setattr(tensor_cores, "default_device", lambda card=card: card)
        needs = needs_of(fit.model, fit.model._to_working(fit.params))
        assert (needs.plain_products is not None) == is_tried


@pytest.mark.parametrize(
    ("k", "rows"), [(40, 3000), (130, 1000), (130, 9001)], ids=["product", "segments", "sorted pieces"]
)
def test_a_lloyd_step_is_accurate_near_and_far(k, rows, tensor_products):
    for distance in 0, 1e4:
        x, weights = far_along_last_column(k, 32, [distance], rows)[0], np.arange(rows) % 3
        distances = ((x[:, None] - x[:k]) ** 2).sum(2)
        members = np.eye(k)[distances.argmin(1)] * (weights + 1)[:, None]
        objective, statistics = lm.e_step(lm.KMeans(k), lm.KMeansParams(x[:k]), x, weights=weights + 1)
        assert float(objective) == pytest.approx(-(weights + 1) @ distances.min(1), rel=2e-6)
        stepped = lm.m_step(lm.KMeans(k), statistics)
        assert_close(stepped.centers, members.T @ x / members.sum(0)[:, None], 1e-6, 1e-5)
    assert tensor_products


@pytest.mark.parametrize(
    "lengths", [[3000], [1, 700, 40, 2, 900] * 4, [150] * 64], ids=["one", "uneven", "many"]
)
@pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning:hmmlearn")
def test_sequences_in_many_short_tracks_match_hmmlearn(lengths):
    """The chain forgets slowly, so messages must pass through every track of a sequence."""
    x = exact32(np.random.default_rng(0).normal(size=(sum(lengths), 1)))
    peer = GaussianHMM(3, init_params="", n_iter=1, min_covar=0, covars_prior=0)
    peer.startprob_, peer.transmat_ = np.array([0.6, 0.3, 0.1]), 0.001 + 0.997 * np.eye(3)
    peer.means_, peer.covars_ = np.array([[-0.1], [0], [0.1]]), np.ones((3, 1))
    model = lm.HMM(lm.Gaussian("diag"), 3)
    params = lm.HMMParams(peer.startprob_, peer.transmat_, lm.GaussianParams(peer.means_, np.ones((3, 1))))
    assert_close(model.posterior(params, x, lengths=lengths), peer.predict_proba(x, lengths), 0, 1e-4)
    assert np.mean(model.predict(params, x, lengths=lengths) == peer.predict(x, lengths)) > 0.999
    objective, statistics = lm.e_step(model, params, x, lengths=lengths)
    assert float(objective) == pytest.approx(peer.score(x, lengths), rel=2e-6)
    peer.fit(x, lengths)
    stepped = lm.m_step(model, statistics)
    assert_close(stepped[:2], (peer.startprob_, peer.transmat_), 1e-3, 1e-6)
    assert_close(stepped[2].means, peer.means_, 0, 1e-4)
