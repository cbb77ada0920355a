"""Batches of restarts are as wide as a GPU's free memory allows."""

import jax
import numpy as np
import pytest

import latentmix as lm
from latentmix.fitting import runners
from latentmix.fitting.plan import make_plan
from latentmix.numerics.devices import memory
from tests.families.test_custom import Normal
from tests.helpers import KEY, assert_close, clusters, mixture, quiet_fit

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("as_gpu")]

GIB = 2**30


def set_card(monkeypatch, total, used=0):
    monkeypatch.setattr(memory, "_statistics", lambda: {"bytes_limit": total, "bytes_in_use": used})


def test_the_batch_follows_the_memory_that_is_free(monkeypatch):
    def lanes(total, used):
        set_card(monkeypatch, total, used)
        return make_plan(lm.HMM(lm.Gaussian(), 16), 200_000, 8, 64).lanes

    assert lanes(60 * GIB, 0) == 64
    assert 64 > lanes(60 * GIB, 55 * GIB) == lanes(5 * GIB, 0) > lanes(60 * GIB, 60 * GIB) == 1


def test_the_layout_of_sequences_does_not_follow_it(monkeypatch):
    plans = []
    for used in 0, 57 * GIB:
        set_card(monkeypatch, 60 * GIB, used)
        plans.append(make_plan(lm.HMM(lm.Gaussian(), 16), 256_000, 8, 64))
    assert plans[0].lanes > plans[1].lanes
    assert plans[0].scan_costs == plans[1].scan_costs


def test_a_fit_that_is_placed_on_the_cpu_is_planned_for_it():
    assert make_plan(mixture(), 1000, 3, 256).lanes > 100
    with jax.default_device(jax.devices("cpu")[0]):
        assert make_plan(mixture(), 1000, 3, 256).lanes < 100


def test_a_split_batch_gives_the_same_fit(monkeypatch):
    x, fits = clusters(gap=2)[0], []
    for used, lanes in (0, 12), (GIB - 2**20, 6):
        set_card(monkeypatch, GIB, used)
        assert make_plan(mixture(k=9), *x.shape, 12).lanes <= lanes
        fits.append(quiet_fit(mixture(k=9), x, restarts=12, method=lm.EM(), max_iter=5))
    assert_close(fits[0].params, fits[1].params, 1e-3, 1e-3)


def test_a_callers_vmap_is_split_too(monkeypatch):
    def fits():
        return jax.jit(jax.vmap(lambda x: lm.fit(KEY, mixture("diag"), x, restarts=2, max_iter=20).objective))

    groups, found = np.float32([clusters(seed)[0] for seed in range(30)]), []
    for total in GIB, 2**22:
        set_card(monkeypatch, total)
        program = fits().lower(groups).compile()
        found.append((program(groups), program.memory_analysis().temp_size_in_bytes))
    assert_close(found[0][0], found[1][0])
    assert found[1][1] < found[0][1] / 4


@pytest.mark.parametrize("total", [2**16, GIB], ids=["one at a time", "together"])
def test_so_is_one_over_the_setting_of_a_users_family(monkeypatch, total):
    def mean(pull):
        model = lm.Mixture(Normal(pull), 1)
        return lm.fit(KEY, model, clusters()[0], restarts=1).params.components[0]

    set_card(monkeypatch, total)
    assert jax.eval_shape(jax.vmap(mean), np.float32([1, 2])).shape == (2, 1, 3)


def test_a_traced_fit_whose_diagnostics_have_an_empty_array_can_be_split(monkeypatch):
    set_card(monkeypatch, 2**16)
    counts = np.random.default_rng(0).poisson(2, (40, 9))
    assert make_plan(lm.LDA(2), *counts.shape, 3).lanes == 1
    assert jax.eval_shape(lambda key: lm.fit(key, lm.LDA(2), counts, restarts=3).objective, KEY).shape == ()


def test_running_out_of_memory_names_the_remedies(monkeypatch):
    def too_large(*_):
        return jax.numpy.zeros(2**50, "float32").block_until_ready()

    monkeypatch.setattr(runners, "run_steps", too_large)
    with pytest.raises(MemoryError, match=r"ran out of memory.*fewer restarts") as caught:
        lm.fit(KEY, mixture(), clusters()[0], restarts=2)
    assert "RESOURCE_EXHAUSTED" in str(caught.value.__cause__)
