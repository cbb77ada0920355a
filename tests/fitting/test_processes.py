"""Fits by two real processes, over loopback."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import latentmix as lm
from tests.helpers import quiet_fit
from tests.spread import X, in_memory

pytestmark = pytest.mark.slow


def run_both(task):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    command = [sys.executable, "-m", "tests.fitting.process", port]
    options = {
        "cwd": Path(__file__).parents[2],
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    with (
        subprocess.Popen([*command, "0", task], **options) as first,
        subprocess.Popen([*command, "1", task], **options) as second,
    ):
        try:
            return [(*process.communicate(timeout=600), process.returncode) for process in (first, second)]
        finally:
            first.kill()
            second.kill()


def test_each_process_supplies_its_own_rows():
    outcomes = run_both("fit")
    assert [code for *_, code in outcomes] == [0, 0], outcomes
    first, second = (json.loads(output.splitlines()[-1]) for output, *_ in outcomes)
    assert first.pop("error").startswith("process 1 stopped with ValueError: x has an infinite value")
    assert second.pop("error").startswith("x has an infinite value")
    assert first == second
    mixture, hmm = (in_memory(name).objective for name in ("mixture", "hmm"))
    k_means = quiet_fit(lm.KMeans(3), X[:1000], restarts=4).objective
    expected = {
        "mixture": mixture,
        "streamed": mixture,
        "hmm": hmm,
        "global array": k_means,
        "restarts": k_means,
    }
    assert first == pytest.approx(jax.tree.map(float, expected) | {"own labels": 250}, rel=1e-5)


def test_a_process_that_dies_makes_the_other_fail():
    (_, errors, code), _ = run_both("die")
    assert code != 0
    assert "this exception's `state`" in errors
