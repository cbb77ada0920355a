"""The user's own loop, interruptions, and progress."""

import io
import itertools
import pickle
import sys

import jax
import pytest

import latentmix as lm
from latentmix.fitting import runners
from latentmix.numerics.programs import waiting
from tests.helpers import KEY, assert_close, clusters, em_step, log_prob, mixture, quiet_fit, random_params

X, MODEL, START = clusters(gap=2.0)[0], mixture(), random_params("full")


def assert_identical(fit, expected):
    assert_close(fit, expected, rtol=0, atol=0)


def test_the_states_are_the_steps_of_em():
    states = list(lm.iterate(KEY, MODEL, X, method=lm.EM(), init=START, max_iter=3, tol=0))
    assert [state.n_iter for state in states] == [0, 1, 2, 3]
    params = START
    for state in states:
        assert_close(state.params, params, 1e-4, 1e-4)
        assert_close(state.objective, log_prob("full", params, X).sum())
        params = em_step("full", params, X)
    assert "after 3 step(s)" in repr(state)
    assert not state.converged


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"init": START, "fixed": ["weights"]}, 600),
        pytest.param({"restarts": 1, "method": lm.MinibatchEM(100)}, 600, marks=pytest.mark.slow),
        ({"restarts": "auto"}, 600),
        pytest.param({"restarts": "auto"}, 20_000, marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_from_any_state_to_the_same_result(options, rows):
    x = clusters(gap=2.0, rows=rows)[0]
    expected, states = quiet_fit(MODEL, x, **options), list(lm.iterate(KEY, MODEL, x, **options))
    assert states[-1].converged
    for state in [*states[:9], states[-1]]:
        leaves, structure = jax.tree.flatten(pickle.loads(pickle.dumps(state)))
        restored = jax.tree.unflatten(structure, jax.device_put(leaves))
        assert_identical(quiet_fit(MODEL, x, **options, resume=restored), expected)


def test_max_iter_can_change_on_resuming():
    *_, state = lm.iterate(KEY, MODEL, X, init=START, max_iter=3)
    assert_identical(quiet_fit(MODEL, X, resume=state), quiet_fit(MODEL, X, init=START))
    assert quiet_fit(MODEL, X, resume=state, max_iter=3).n_iter == 3
    assert [later.n_iter for later in lm.iterate(KEY, MODEL, X, resume=state, max_iter=5)] == [4, 5]


def test_a_state_of_another_fit_is_refused():
    state = next(lm.iterate(KEY, MODEL, X, init=START))
    for model, x, options, message in (
        (mixture("diag"), X, {}, "another model"),
        (MODEL, X, {"method": lm.EM()}, "another method"),
        (MODEL, X[:590], {}, "total weight 600, not 590"),
        (MODEL, X, {"resume": START}, "resume must be a state"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            lm.iterate(KEY, model, x, **{"resume": state, **options})


def test_ctrl_c_leaves_the_last_state(monkeypatch):
    options, calls, run_steps = (
        {"init": START, "max_iter": 600, "tol": 0},
        itertools.count(),
        runners.run_steps,
    )

    def interrupted(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return run_steps(*arguments)

    uninterrupted = quiet_fit(MODEL, X, **options)
    monkeypatch.setattr(runners, "run_steps", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        quiet_fit(MODEL, X, **options)
    assert 0 < caught.value.state.n_iter < 600
    assert_identical(quiet_fit(MODEL, X, **options, resume=caught.value.state), uninterrupted)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("option", "screen", "is_long", "is_shown"),
    [
        (True, io.StringIO, False, True),
        (False, Terminal, True, False),
        (None, Terminal, True, True),
        (None, Terminal, False, False),
        (None, io.StringIO, True, False),
    ],
)
def test_a_bar_appears_when_asked_for_or_for_a_long_fit_that_is_watched(
    option, screen, is_long, is_shown, monkeypatch
):
    monkeypatch.setattr(sys, "stderr", screen())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(waiting, "_LONG_SECONDS", -1 if is_long else 1e6)
    fit = quiet_fit(MODEL, X, init=START, progress=option)
    assert bool(sys.stderr.getvalue()) == is_shown
    if option:
        assert f"step {fit.n_iter}," in sys.stderr.getvalue()
        assert f"objective={fit.trace[-1]:,.8g}" in sys.stderr.getvalue()
