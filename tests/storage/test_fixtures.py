"""Files of every released format must go on opening, and giving what they gave."""

import json
import pickle

import jax
import numpy as np
import pytest

import latentmix as lm
from latentmix.models.autoencoder import roles
from latentmix.models.base import sequential
from latentmix.models.base.model import Model
from latentmix.storage.tags import RECORDS, TAGS, VERSION, fields_of
from tests.storage.cases import FITS, FIXTURES, FRAME, STATES, assert_identical, load

VERSIONS = range(1, VERSION + 1)
RECORDED = {
    version: json.loads((FIXTURES / f"v{version}" / "expected.json").read_text()) for version in VERSIONS
}
EXPECTED = RECORDED[1]


def in_every_version(names, quick=None):
    """Each case in each format that had it."""
    cases = [
        pytest.param(name, version, marks=() if quick is None or name in quick else pytest.mark.slow)
        for name in names
        for version in VERSIONS
        if name in RECORDED[version]
    ]
    return pytest.mark.parametrize(("name", "version"), cases)


def assert_as_recorded(found, name, version, tolerance=1e-4):
    for member, values in found.items():
        np.testing.assert_allclose(
            values, RECORDED[version][name][member], tolerance, tolerance, err_msg=member
        )


@pytest.fixture
def first_states_as_fitted(name, version, monkeypatch, request):
    """The release of version 1 did not widen the first state of a new sequence."""
    if version == 1 and FITS[name].model._inputs.is_sequential:
        request.getfixturevalue("own_programs")
        monkeypatch.setattr(sequential, "_widened", lambda model, published, *_: published)


@pytest.fixture
def no_rows_held_out(name, version, monkeypatch, request):
    """The release of version 1 trained a VAE on all its rows."""
    if version == 1 and isinstance(STATES[name].model, lm.VAE):
        request.getfixturevalue("own_programs")
        monkeypatch.setattr(roles, "_HELD_SHARE", 0.0)


def test_the_saved_fields_are_those_of_this_version_of_the_format():
    recorded = json.loads((FIXTURES / f"v{VERSION}" / "records.json").read_text())
    present = {tag: list(fields_of(kind)) for tag, kind in RECORDS.items()}
    assert present == recorded, "a saved record changed: see 'Changing it' in docs/reference/file-format.md"
    assert len(TAGS) == len(RECORDS)


def test_every_model_and_family_has_a_fixture():
    found = set()
    for name in FITS:
        jax.tree.leaves(load(name), is_leaf=lambda node: found.add(type(node)))
    public = [kind for kind in map(vars(lm).get, lm.__all__) if isinstance(kind, type)]
    for kind in public:
        if issubclass(kind, Model | lm.Family) or kind.__name__.endswith("Params"):
            assert any(issubclass(own, kind) for own in found), kind


@in_every_version(FITS | STATES)
def test_a_fixture_opens_and_survives_another_save_and_pickle(name, version, tmp_path):
    case, loaded = (FITS | STATES)[name], load(name, version)
    assert isinstance(loaded, lm.Fit if name in FITS else lm.State)
    assert repr(case.model).split("(")[0] in repr(loaded)
    lm.save(tmp_path / "again.npz", loaded)
    assert_identical(case.load(tmp_path / "again.npz"), loaded)
    assert_identical(pickle.loads(pickle.dumps(loaded)), loaded)


@in_every_version(FITS, quick=["kmeans", "gaussian", "frame", "hmm", "own_family"])
def test_a_fixture_scores_as_it_did(name, version, first_states_as_fitted):
    assert_as_recorded(FITS[name].results(load(name, version)), name, version)


@in_every_version([name for name in FITS if "updated" in RECORDED[VERSION][name]], quick=["poisson"])
def test_a_fixture_updates_as_it_did(name, version, first_states_as_fitted):
    assert_as_recorded({"updated": FITS[name].updated(load(name, version))}, name, version, 1e-3)


@in_every_version(STATES, quick=["state_em"])
def test_a_fixture_resumes_to_a_result_as_good(name, version, no_rows_held_out):
    """A method that keeps more than the parameters starts afresh from an older version's."""
    case, state = STATES[name], load(name, version)
    resumed = case.fit(resume=state)
    # The M-step of a user's family is an optimizer's, which differs between versions.
    if version == VERSION or (isinstance(case.arguments["method"], lm.EM) and not case.is_own):
        found = case.results(resumed)
        if version == 1 and "predict" in found:
            # That release did not number the components by their size, so only the partitions must agree.
            labels, recorded = np.asarray(found.pop("predict")), np.array(RECORDED[1][name]["predict"])
            assert ((labels[:, None] == labels) == (recorded[:, None] == recorded)).all()
        assert_as_recorded(found, name, version, 1e-3)
    recorded = RECORDED[version][name]["objective"]
    assert resumed.objective >= recorded - 1e-3 * abs(recorded)


def test_a_fit_on_a_frame_keeps_its_names_and_categories():
    fit = load("frame")
    assert fit.columns == ("width", "length", "species", "size")
    assert fit.categories == {
        "species": ("setosa", "versicolor", "virgínica"),
        "size": ("small", "medium", "large"),
    }
    np.testing.assert_array_equal(fit.predict(FRAME[FRAME.columns[::-1]])[::10], EXPECTED["frame"]["predict"])
    with pytest.raises(ValueError, match="'daisy' at row 0, column 'species'"):
        fit.predict(FRAME.assign(species="daisy"))


def test_topics_keep_their_words():
    fit = load("lda")
    words = np.array(["sepal", "leaf", "petal", "stem"])
    assert fit.top_words(1) == words[np.argmax(fit.params.topics, axis=1)][:, None].tolist()
