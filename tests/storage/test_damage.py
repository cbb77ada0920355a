"""A bad file raises `ValueError`, quickly and in little memory."""

import io
import json
import pickle
import sys
import time
import tracemalloc
import zipfile

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import latentmix as lm
from latentmix.storage.tags import RECORDS, VERSION
from tests.storage.cases import FITS, STATES, V1, assert_identical, fixture, load

pytestmark = pytest.mark.thorough

CASES = FITS | STATES
WHOLE = (V1 / "frame.npz").read_bytes()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damage") / "bad.npz"


def opened(name, version=None):
    with np.load(fixture(name, version)) as file:
        arrays = dict(file)
    return json.loads(arrays.pop("description").tobytes()), arrays


def write(path, description, arrays, save=np.savez):
    text = description if isinstance(description, bytes) else json.dumps(description).encode()
    save(path, description=np.frombuffer(text, np.uint8), **arrays)


def places(node):
    """Every container in a description, with each of its keys."""
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield node, key
        yield from places(node[key])


def assert_refused(path, message):
    tracemalloc.start()
    began = time.process_time()
    try:
        with pytest.raises(ValueError, match=message) as refusal:
            lm.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert time.process_time() - began < 5
    assert str(refusal.value).startswith(f"cannot load {str(path)!r}: ")


@pytest.mark.parametrize(
    "content", [b"", b"a,b\n1,2\n", pickle.dumps({"a": 1}), WHOLE[:-1], WHOLE[9:]], ids=len
)
def test_what_is_no_archive_is_refused(content, path):
    path.write_bytes(content)
    assert_refused(path, "truncated, damaged or no .npz")


def test_another_programs_archive_is_refused(path):
    np.savez(path, x=np.zeros(3))
    assert_refused(path, "lm.save did not write it")
    for description in b"\xff", b"[1]", b'{"format": "other", "version": 1}':
        write(path, description, {})
        assert_refused(path, "lm.save did not write it")


def test_a_newer_file_says_so_whatever_it_holds(path):
    write(path, {"format": "latentmix", "version": VERSION + 1}, {"text": np.array(["a"])})
    assert_refused(path, f"newer format version {VERSION + 1}.*upgrade latentmix")


class Alarm:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize("array", [np.array([Alarm()]), np.array(["a"]), np.zeros(1, [("a", "f4")])])
def test_only_numbers_are_read(array, path):
    description, arrays = opened("kmeans")
    write(path, description, arrays | {"trace": array})
    assert_refused(path, "only numbers are read")


@pytest.mark.parametrize("node", [{"type": "this.s", "fields": {}}, {"class": "this.s"}, {"type": "this"}])
def test_a_name_in_the_file_is_never_imported(node, path):
    description, arrays = opened("kmeans")
    description["content"]["fields"]["header"] = node
    write(path, description, arrays)
    assert_refused(path, "header is of an unknown kind")
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2**30,), "not what it holds"), ((2**40,), "limit"), ((0, 2**40), "limit"), ((-1, -1), "limit")],
)
def test_a_declared_size_is_checked_before_it_is_allocated(shape, path, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    path.write_bytes(WHOLE)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("large.npy", header.getvalue() + bytes(4))
    assert_refused(path, message)


def test_the_limits_hold(path):
    description, arrays = opened("kmeans")
    write(path, description, arrays | {"trace": np.zeros(2**23, np.float32)}, np.savez_compressed)
    assert_refused(path, "would unpack to 33,5")
    write(path, json.dumps(description).encode() + b" " * 2**25, arrays)
    assert_refused(path, "description is over the limit")
    for depth in 60, 100_000:
        write(path, b'{"format":"latentmix","version":1,"content":%b}' % (b"[" * depth + b"]" * depth), {})
        assert_refused(path, "nested")


@pytest.mark.parametrize(
    ("name", "field", "value", "message"),
    [
        ("gaussian", "k", 3, "params.weights must have shape"),
        ("gaussian", "k", 10**12, "k must be from"),
        ("gaussian", "covariance", "diag", "covariances must have shape"),
        ("gaussian", "n_columns", 3, "params is for 4 column"),
        ("gaussian", "n_columns", 2**31, "not those of 2147483648 column"),
        ("gaussian", "min_weight", 0.75, "must be under 0.5"),
        ("poisson", "shape", -2.0, "shape must be above 0"),
        ("gaussian", "fixed", {"paths": ["nothing"]}, "unknown path"),
        ("frame", "categories", [None, None, ["a", "a", "b"], None], "without repeats"),
        ("frame", "categories", [["a"], None, None, None], "where the model takes numbers"),
        ("frame", "ordered", [False], "header must describe 4 column"),
        ("frame", "n_seen", [3, 2], "n_seen must count"),
        ("frame", "is_slice", None, "must be flags"),
        ("regression", "n_covariates", 3, r"must have shape \(2, 1, 3\)"),
        ("lda", "vocabulary", ["a"], "must list 4 words"),
        ("vae", "hidden", [2] * 5000, "5,000 hidden layers"),
        ("state_search", "is_searching", 0, "must be a checkpoint"),
        ("state_em", "origin", [], "origin must list"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_setting_that_the_arrays_belie_is_refused(name, field, value, message, path):
    description, arrays = opened(name, VERSION if name in STATES else None)
    for node, key in list(places(description)):
        if key == field:
            node[key] = value
    write(path, description, arrays)
    assert_refused(path, f"inconsistent: .*{message}")


@pytest.mark.parametrize("name", ["frame", "state_gradient"])
def test_no_field_and_no_array_can_be_left_out(name, path):
    description, arrays = opened(name, VERSION if name in STATES else None)
    for node, key in list(places(description)):
        if isinstance(node, dict):
            value = node.pop(key)
            write(path, description, arrays)
            node[key] = value
            with pytest.raises(ValueError, match="cannot load"):
                lm.load(path)
    for left_out in arrays:
        write(path, description, {key: array for key, array in arrays.items() if key != left_out})
        with pytest.raises(ValueError, match="is missing"):
            lm.load(path)


def is_free(key):
    """Whether nothing else in a file says how long this array is."""
    return key.endswith(("trace", "traces")) or ".definition." in key


@pytest.mark.parametrize(
    "name",
    [
        *("kmeans", "state_em"),
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("frame", "hmm", "own_family", "state_search")),
    ],
)
def test_no_array_can_have_another_shape_or_kind(name, path):
    description, arrays = opened(name, VERSION if name in STATES else None)
    # A state's extra is checked when a fit resumes, and is passed over if it does not suit.
    # The migration from version 1 drops a family's units and signatures.
    unread = ".extra.", ".neutral.units", ".neutral.signatures"
    for key, array in arrays.items():
        if any(part in key for part in unread):
            continue
        longer = np.repeat(array[..., None] if array.ndim == 0 else array, 2, -1)
        for other in [longer] * (not is_free(key)) + [
            array.astype(np.int32 if array.dtype.kind in "bf" else bool)
        ]:
            write(path, description, arrays | {key: other})
            try:
                CASES[name].load(path)
            except ValueError:
                continue
            pytest.fail(f"{key} loaded as {other.dtype} of shape {other.shape}")


@settings(max_examples=100)
@given(st.integers(0, len(WHOLE) - 1))
def test_any_truncated_file_is_refused(path, length):
    path.write_bytes(WHOLE[:length])
    with pytest.raises(ValueError, match="cannot load"):
        lm.load(path)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(WHOLE)), st.integers(0, 4), st.binary(max_size=4)), max_size=3))
def test_damaged_bytes_are_refused_or_change_nothing(path, edits):
    content = bytearray(WHOLE)
    for start, length, new in edits:
        content[start : start + (length or len(new))] = new
    path.write_bytes(content)
    try:
        loaded = lm.load(path)
    except ValueError:
        return
    assert_identical(loaded, load("frame"))


JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.sampled_from(list(RECORDS)),
    lambda own: (
        st.lists(own, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "fields", "array", "dict", "class", "float"]), own, max_size=2
        )
    ),
    max_leaves=4,
)


@settings(max_examples=250)
@given(st.sampled_from(["kmeans", "frame", "regression", "lda", "state_gradient"]), st.data())
def test_a_damaged_description_is_refused_or_still_makes_sense(path, name, data):
    description, arrays = opened(name)
    spots = list(places(description))
    (node, key), (source, at) = (spots[data.draw(st.integers(0, len(spots) - 1))] for _ in range(2))
    if data.draw(st.booleans()):
        node[key] = data.draw(JUNK)
    else:
        node[key], source[at] = json.loads(json.dumps([source[at], node[key]]))
    write(path, description, arrays)
    try:
        loaded = lm.load(path)
    except ValueError:
        return
    assert jax.tree.map(np.shape, loaded.params) == jax.tree.map(np.shape, load(name).params)
    assert repr(loaded).startswith(("Fit of", "State of"))
