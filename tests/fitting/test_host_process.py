"""Signals, threads, standard error and forks, in the program that calls the library."""

import _thread
import asyncio
import io
import signal
import subprocess
import sys
import threading
from contextlib import redirect_stderr
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import latentmix as lm
from latentmix.analysis import refitting
from latentmix.fitting import runners
from latentmix.numerics.programs import threads
from tests.helpers import KEY, assert_close, clusters, labelled_params, mixture, quiet_fit

X, LABELS = clusters()
BEST = labelled_params("full", X, LABELS)
# A guard against a hang.
SECONDS = 120


@pytest.fixture(autouse=True)
def usual_handlers():
    # A process that was started in the background ignores Ctrl-C.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def signalling(number, sent):
    """Chunks that send a signal in every pass."""

    def chunks():
        yield X[:300]
        sent.append(number)
        signal.raise_signal(number)
        yield X[300:]

    return chunks


@pytest.mark.thorough
def test_signals_reach_asyncio_during_a_streamed_fit():
    loop, sent, seen = asyncio.new_event_loop(), [], []
    loop.add_signal_handler(signal.SIGUSR1, seen.append, signal.SIGUSR1)
    fit = quiet_fit(mixture(), signalling(signal.SIGUSR1, sent), init_labels=LABELS)
    loop.run_until_complete(asyncio.sleep(0.01))
    loop.close()
    assert seen == sent
    assert_close(fit.params, BEST, atol=1e-4)


@pytest.mark.thorough
def test_a_handler_can_end_a_streamed_fit():
    sent = []
    signal.signal(signal.SIGTERM, lambda *_: len(sent) == 8 and sys.exit(3))
    with pytest.raises(SystemExit, match="3"):
        quiet_fit(mixture(), signalling(signal.SIGTERM, sent), init_labels=LABELS, tol=0)
    assert len(sent) == 8


def test_ctrl_c_stops_the_fits_of_select(monkeypatch):
    calls, run_groups = [], runners._run_groups

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 1:
            _thread.interrupt_main()
            assert threads._cancelled.get().wait(SECONDS)
        return run_groups(*arguments)

    monkeypatch.setattr(runners, "_run_groups", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lm.select(KEY, [mixture(k=2), mixture(k=3)], X, restarts=1, tol=0, max_iter=5000)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "analysis",
    [
        lambda fit: lm.bootstrap(KEY, fit, X),
        lambda fit: lm.stability(KEY, fit, X),
        lambda fit: lm.likelihood_ratio_test(KEY, mixture(k=1), fit.model, X),
    ],
    ids=["bootstrap", "stability", "likelihood ratio"],
)
def test_ctrl_c_does_not_wait_for_a_batch_of_refits(analysis, monkeypatch):
    released, ended = threading.Event(), threading.Event()

    def long_batch(*_):
        _thread.interrupt_main()
        assert threading.current_thread() is not threading.main_thread()
        released.wait(SECONDS)
        ended.set()

    monkeypatch.setattr(refitting, "_refit", long_batch)
    with pytest.raises(KeyboardInterrupt):
        analysis(quiet_fit(mixture(), X, init_labels=LABELS))
    assert not ended.is_set()
    released.set()


def test_background_work_has_the_settings_of_its_caller():
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[1]), jax.disable_jit():
        found = threads.in_background(lambda: (dict(jax.config.values), np.geterr())).result(SECONDS)
        assert found == (dict(jax.config.values), np.geterr())


def test_standard_error_need_not_be_a_file():
    (closed := io.StringIO()).close()
    for stream in None, closed, SimpleNamespace(write=len, flush=lambda: None):
        with redirect_stderr(stream):
            assert_close(lm.fit(KEY, mixture(), X, init_labels=LABELS).params, BEST, atol=1e-4)


FORKING = """
import multiprocessing, sys, jax, latentmix as lm

def in_worker(work):
    def report():
        try:
            print(work())
        except RuntimeError as error:
            print(error)

    worker = multiprocessing.get_context("fork").Process(target=report)
    worker.start(), worker.join(60), worker.kill()

def score():
    return lm.load(sys.argv[1]).predict([[0.0, 0.0, 0.0]]).shape

in_worker(score)
fit, key = lm.load(sys.argv[1]), jax.random.key(0)
for work in score, lambda: fit.predict([[0.0] * 3]), lambda: fit.bic, lambda: lm.select(key, [fit.model], 0):
    in_worker(work)
print(score())
"""


@pytest.mark.thorough
def test_a_worker_that_is_forked_after_jax_started_is_told_so(tmp_path):
    lm.save(tmp_path / "fit.npz", quiet_fit(mixture(), X, init_labels=LABELS))
    command = [sys.executable, "-c", FORKING, tmp_path / "fit.npz"]
    early, *late, parent = subprocess.check_output(
        command, cwd=Path(__file__).parents[2], text=True
    ).splitlines()
    assert early == parent == "(1,)"
    assert ['get_context("spawn")' in message for message in late] == [True] * 4
