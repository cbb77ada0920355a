"""Fits of data that is never whole in memory."""

import _thread
import signal
import threading
import time
from functools import partial

import h5py
import jax
import numpy as np
import optax
import pandas as pd
import pyarrow.parquet as pq
import pytest

import latentmix as lm
from latentmix.data.distributed.homogeneity import are_alike
from latentmix.data.layout.rows import Rows
from tests.cases import CASES
from tests.helpers import KEY, assert_close, clusters, inertia, quiet_fit, same_partition
from tests.spread import (
    LABELS,
    LENGTHS,
    PROBLEMS,
    STEPS,
    X,
    assert_same_fit,
    in_memory,
    in_small_parts,
    on_disk,
    problem,
)

pytestmark = pytest.mark.thorough

MODEL, _, OPTIONS = problem("mixture")
CHUNKS = np.split(X, [100, 100, 101, 700])
# The checks, an outline, a sample, and two for the start from a partition.
SETTING_UP = 5


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    in_small_parts(monkeypatch)


class Counted:
    """Chunks, of which `change` may spoil number 3 from some pass on."""

    def __init__(self, change=None, first_changed=0):
        self.change, self.first_changed, self.passes, self.open = change, first_changed, 0, 0

    def __iter__(self):
        self.passes += 1
        self.open += 1
        assert self.open == 1
        for number, chunk in enumerate(CHUNKS):
            yield (
                self.change(chunk)
                if self.change and number == 3 and self.passes > self.first_changed
                else chunk
            )
        self.open -= 1


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_streamed_fit_is_the_fit_in_memory(name, tmp_path):
    model, x, options = problem(name)
    file = on_disk(x, tmp_path)
    fit = quiet_fit(model, file, **options)
    assert_same_fit(fit, in_memory(name))
    row_arguments = {name: options[name] for name in ("lengths", "covariates") if name in options}
    for member in ["posterior", "predict", "log_prob", "impute"][: 4 if model._density else 2]:
        assert_close(
            getattr(fit, member)(file, **row_arguments), getattr(fit, member)(x, **row_arguments), 1e-4, 1e-4
        )


def test_every_kind_of_source_gives_the_same_fit(tmp_path):
    def through_one_buffer():
        buffer = np.empty((59, 3))
        for buffer[:] in np.split(X, 17):
            yield buffer

    frame = pd.DataFrame(X, columns=list("abc"), index=np.arange(len(X)) ** 2)
    frame.to_parquet(tmp_path / "x.parquet")
    shuffled_columns = [frame[:500], frame[500:][list("cab")]]
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for source in (
            file.create_dataset("x", data=X),
            CHUNKS,
            Counted(),
            through_one_buffer,
            lambda: X,
            [X[:5], pd.DataFrame(), frame[5:500], frame[500:][list("cab")]],
            [on_disk(X[:600], tmp_path), X[600:].tolist()],
            shuffled_columns,
            lambda: pq.ParquetFile(tmp_path / "x.parquet").iter_batches(300),
        ):
            fit = quiet_fit(MODEL, source, **OPTIONS)
            assert_same_fit(fit, in_memory("mixture"))
    for source in (chunk for chunk in [X[:0], *shuffled_columns]), through_one_buffer:
        assert (fit.predict(source) == in_memory("mixture").predict(X)).all()


def test_chunks_may_come_in_any_order_unless_something_runs_beside_them():
    rng, start = np.random.default_rng(0), in_memory("mixture").params

    def shuffled():
        return [CHUNKS[index] for index in rng.permutation(len(CHUNKS))]

    assert_same_fit(quiet_fit(MODEL, shuffled, init=start, **STEPS), quiet_fit(MODEL, X, init=start, **STEPS))
    with pytest.raises(ValueError, match=r"chunk \d.*differs from the first pass"):
        quiet_fit(MODEL, shuffled, init=start, weights=1 + LABELS)


@pytest.mark.slow
def test_all_restarts_share_each_pass():
    source = Counted()
    fit = quiet_fit(MODEL, source, restarts=200, **STEPS)
    # Three to set up, the start, four steps and the final score.
    assert (source.passes, len(fit.restart_objectives)) == (9, 200)


def unreadable(chunk):
    raise OSError("the disk has gone")


BAD_CHUNKS = {
    "2 column": lambda chunk: chunk[:, :2],
    "infinite value .* row 7, column 0": lambda chunk: np.where(np.arange(599)[:, None] == 7, np.inf, chunk),
    "the disk has gone": unreadable,
}


@pytest.mark.parametrize("cause", BAD_CHUNKS)
def test_a_bad_chunk_is_named_and_costs_no_completed_step(cause):
    with pytest.raises((ValueError, OSError), match=f"chunk 3, whose row 0 is row 101 .*{cause}"):
        quiet_fit(MODEL, Counted(BAD_CHUNKS[cause]), **OPTIONS)
    with pytest.raises((ValueError, OSError), match=f"chunk 3.*{cause}") as caught:
        quiet_fit(MODEL, Counted(BAD_CHUNKS[cause], SETTING_UP + 3), **OPTIONS)
    assert caught.value.state.n_iter == 2
    assert_same_fit(quiet_fit(MODEL, CHUNKS, **OPTIONS, resume=caught.value.state), in_memory("mixture"))


def test_a_source_must_give_the_same_rows_again():
    once = iter(CHUNKS)
    for source, message in (
        (iter(CHUNKS), "iterator, so chunk 0 cannot be replayed"),
        (lambda: once, "ended at chunk 0.*cannot be replayed"),
        (Counted(lambda chunk: chunk + 1, 2), "chunk 3.*differs from the first pass"),
        (Counted(lambda chunk: chunk[[0, *range(598, 0, -1)]], 2), "chunk 3.*differs from the first pass"),
    ):
        with pytest.raises(ValueError, match=message):
            quiet_fit(MODEL, source, **OPTIONS)
    with pytest.raises(ValueError, match=r"chunk 3.*differs from the first pass"):
        quiet_fit(MODEL, Counted(lambda chunk: chunk[:, ::-1], 2), init=in_memory("mixture").params, **STEPS)


def test_a_state_does_not_resume_on_other_rows():
    state = next(lm.iterate(KEY, MODEL, CHUNKS, **OPTIONS))
    for other in X[:, ::-1], X * [1, 1, 2]:
        with pytest.raises(ValueError, match="another range in column"):
            lm.fit(KEY, MODEL, other, **OPTIONS, resume=state)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([X[:0]], {}, "no rows"),
        ([X[:1], X[1:2]], {}, "fewer than k"),
        ([X * [1, np.nan, 1]], {}, "no observed value in column 1"),
        ([X * 1e-3, X * 1e30], {}, "cannot hold the square"),
        (CHUNKS, {"weights": np.ones(700)}, "chunk 4.*weights has ended"),
        (CHUNKS, {"weights": np.ones(2000)}, r"weights has shape \(2000,\), but x has 1003"),
        (CHUNKS, {"weights": np.zeros(1003)}, "all zero"),
        (CHUNKS, {"labels": LABELS + 1}, "chunk 0.*labels has 3"),
        (CHUNKS, {"init_labels": LABELS % 2}, "component 2 no rows"),
        (CHUNKS, {"lengths": LENGTHS}, "lengths are not used"),
        (lambda: iter(X), {}, "chunk 0.*may be a row or a column"),
        ("x.npy", {}, "a file or its name"),
        (lambda: [(X, LABELS)], {}, "chunk 0.*tuple of arrays"),
    ],
)
def test_the_checks_stream(x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lm.fit(KEY, MODEL, x, **options)


def test_what_needs_every_row_is_settled_from_every_chunk():
    codes = [np.zeros((9, 1)), np.full((1, 1), 4), np.ones((9, 1))]
    states = lm.iterate(KEY, lm.Mixture(lm.Categorical(), 1), codes)
    assert_close(list(states)[-1].params.components.probs[0, 0] * 19, np.array([9, 9, 0, 0, 1]))
    regression = CASES["regression"].model
    with pytest.raises(ValueError, match="covariates column 1 is determined"):
        lm.fit(KEY, regression, CHUNKS, covariates=X[:, :1] * [1, 2])
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda key: lm.fit(key, MODEL, CHUNKS))(KEY)


def test_ctrl_c_stops_a_pass_that_is_stuck(request):
    # A process that was started in the background ignores the signal.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    released = threading.Event()

    def stuck(chunk):
        _thread.interrupt_main()
        # The fit must stop without this chunk.
        assert released.wait(60)
        return chunk

    with pytest.raises(KeyboardInterrupt) as caught:
        quiet_fit(MODEL, Counted(stuck, SETTING_UP + 2), **OPTIONS)
    released.set()
    assert caught.value.state.n_iter == 1
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        _thread.interrupt_main()
        time.sleep(1)


@pytest.mark.slow
def test_a_search_copes_with_a_file_sorted_by_cluster(monkeypatch, tmp_path):
    in_small_parts(monkeypatch, 4096)
    x, labels = clusters(rows=60_000)
    x = np.concatenate([x[labels.argsort()], 500 + x[labels == 0][:5]])
    labels = np.append(np.sort(labels), [3] * 5)
    best = inertia([x[labels == j].mean(0) for j in range(4)], x)
    for method in None, lm.MinibatchEM(512):
        fit = lm.fit(KEY, lm.KMeans(4), on_disk(x, tmp_path), method=method)
        assert same_partition(fit.predict(x), labels)
        assert -fit.objective < 1.002 * best


@pytest.mark.parametrize(
    ("method", "part_rows"),
    [
        (lm.MinibatchEM(256), 2048),
        pytest.param(lm.MinibatchEM(256), 16_384, marks=pytest.mark.slow),
        pytest.param(lm.Gradient(optax.adam(0.02), 256), 2048, marks=pytest.mark.slow),
    ],
    ids=["some rows", "all rows", "gradient"],
)
def test_minibatches_are_right_on_chunks_sorted_by_cluster(method, part_rows, monkeypatch):
    in_small_parts(monkeypatch, part_rows)
    labels, centres = np.repeat([0, 1, 2], [30_000, 20_000, 10_000]), np.array([[0, 0], [4, 0], [0, 4.0]])
    x = np.random.default_rng(0).normal(size=(60_000, 2)) + centres[labels]
    fit = quiet_fit(MODEL, lambda: np.array_split(x, 9), method=method, init_labels=labels, tol=0, max_iter=5)
    assert np.abs(fit.params.weights - np.array([3, 2, 1]) / 6).max() < 0.02
    assert np.abs(fit.params.components.means - centres).max() < 0.1


@pytest.mark.slow
def test_minibatches_are_right_on_sequences_that_drift(monkeypatch):
    in_small_parts(monkeypatch, 1024)
    rng, switching = np.random.default_rng(0), np.repeat([0.02, 0.4], 150)
    states = np.cumsum(rng.random((300, 60)) < switching[:, None], axis=1) % 2
    x = (6.0 * states + rng.normal(size=states.shape) + np.linspace(0, 0.5, 300)[:, None])[..., None]
    model = lm.HMM(lm.Gaussian("diag"), 2)
    fit = lm.fit(
        KEY, model, lambda: np.array_split(x, 10), method=lm.MinibatchEM(16), restarts=1, max_iter=20
    )
    assert (
        abs(fit.params.transitions[0, 1] - (np.diff(states) > 0).sum() / (states[:, :-1] == 0).sum()) < 0.03
    )


@pytest.mark.parametrize("difference", ["none", "share", "spread", "correlation", "gaps"])
def test_parts_are_told_apart_by_more_than_their_means(difference):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 8192))
    last = x[:, -2048:]
    if difference == "share":
        x[0] += 5 * (rng.random(8192) < np.linspace(0.4, 0.6, 8192))
    elif difference == "spread":
        last *= 1.3
    elif difference == "correlation":
        last[1] = 0.8 * last[0] + 0.6 * last[1]
    elif difference == "gaps":
        last[2, ::3] = np.nan
    assert are_alike(Rows(x, np.ones(8192)), 4) == (difference == "none")


@pytest.mark.slow
def test_each_chunk_is_a_sequence_unless_lengths_say_otherwise(tmp_path):
    model, x, options = problem("hmm")
    pieces, rest = np.split(x, np.cumsum(LENGTHS)[:-1]), {**options, "lengths": None}
    fit = quiet_fit(model, lambda: pieces, **rest)
    assert_same_fit(fit, in_memory("hmm"))
    assert_same_fit(quiet_fit(model, lambda: np.array_split(x, 3), **options), fit)
    assert_close(fit.log_prob(iter(pieces)), fit.log_prob(pieces))
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match="has 100,000 steps"):
        lm.fit(KEY, lm.HMM(lm.Gaussian("diag"), 400), on_disk(np.arange(1e5), tmp_path))


@pytest.mark.slow
def test_float64_streams(x64):
    fits = [quiet_fit(MODEL, x, **OPTIONS) for x in (CHUNKS, X)]
    assert_same_fit(*fits, rtol=1e-11)
