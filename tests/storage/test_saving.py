"""Round trips, the file itself, and a user's own code."""

import json
import os
import pickle
import signal
import stat
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import latentmix as lm
from latentmix import estimators
from latentmix.data.frames.header import Header
from tests.helpers import KEY, quiet_fit
from tests.storage.cases import (
    FITS,
    FRAME,
    REAL,
    STATES,
    V1,
    Laplace,
    apply_layer,
    assert_identical,
    draw_layer,
    fixture,
    load,
    mixture,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.npz"


def again(path, fit, model=None):
    lm.save(path, fit)
    return lm.load(path, model=model)


def in_another_process(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_loaded_fit_is_the_fit(path):
    fit = quiet_fit(lm.KMeans(2), REAL, init=lm.KMeansParams(REAL[[0, -1]]), fixed=["centers"], max_iter=0)
    loaded = again(path, fit)
    assert_identical(loaded, fit)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(loaded))
    assert repr(loaded) == repr(fit)


def test_numpy_alone_reads_the_file():
    with np.load(V1 / "gaussian.npz", allow_pickle=False) as file:
        description = json.loads(file["description"].tobytes())
        np.testing.assert_array_equal(
            file["params.components.means"], load("gaussian").params.components.means
        )
    assert (description["format"], description["version"]) == ("latentmix", 1)
    assert "latentmix" not in json.dumps(description["content"])


@pytest.mark.parametrize("name", ["frame", "own_family", "own_network", "variational_hmm"])
def test_a_batch_of_fits_stays_one(name, path):
    batch = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (3, 2, *leaf.shape)), load(name))
    assert_identical(again(path, batch, FITS[name].model), batch)


@pytest.mark.slow
def test_fits_under_vmap_load_even_if_one_was_invalid(path):
    model = mixture(lm.Gaussian("diag", lm.NormalInverseWishart(shrinkage=0.1)))
    groups = jnp.asarray(np.stack([REAL, np.where(REAL > 7, np.inf, REAL)]), jnp.float32)
    fits = jax.vmap(lambda x: lm.fit(KEY, model, x, method=lm.EM(), restarts=1))(groups)
    assert fits.diagnostics.invalid_input.tolist() == [False, True]
    assert_identical(again(path, fits), fits)


def test_float64_keeps_its_digits_whether_or_not_x64_is_on(path):
    with jax.enable_x64(True):
        fit = quiet_fit(lm.KMeans(2), 1e9 + REAL, method=lm.EM(), restarts=1)
        assert fit.params.centers.dtype == np.float64
        assert_identical(again(path, fit), fit)
    np.testing.assert_array_equal(lm.load(path).params.centers, np.asarray(fit.params.centers), strict=True)
    lm.save(path.with_name("later.npz"), fit)
    assert path.with_name("later.npz").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", ["gaussian_prior", "own_family", "state_gradient"])
def test_float32_stays_so_whether_or_not_x64_is_on(name, path):
    expected = load(name)
    with jax.enable_x64(True):
        loaded = load(name)
        assert loaded.objective.dtype == np.float32
        lm.save(path, loaded)
    assert_identical((FITS | STATES)[name].load(path), expected)


def with_names(names):
    return load("kmeans")._replace(_header=Header.of_numbers(names))


@pytest.mark.parametrize(
    "names", [('é\n"', 2**70, 1.0, False), (("a", 1), ("a", (2.5, None)), b"\xff", float("inf"))]
)
def test_names_keep_their_types(names, path):
    assert repr(again(path, with_names(names)).columns) == repr(names)


def test_numpy_names_become_pythons_and_others_are_refused(path):
    names = np.str_("a"), np.int64(3), np.float32(0.5), np.True_
    assert repr(again(path, with_names(names)).columns) == "('a', 3, 0.5, True)"
    with pytest.raises(TypeError, match=r"header.names.0 is Timestamp.*text, numbers or tuples"):
        lm.save(path, with_names(pd.date_range("2020", periods=4)))


def test_bad_arguments_are_refused(path):
    fit = load("kmeans")
    with pytest.raises(TypeError, match="path comes first"):
        lm.save(fit, path)
    with pytest.raises(TypeError, match="must be a Fit"):
        lm.save(path, fit.params)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda fit: lm.save(path, fit))(fit)
    with pytest.raises(ValueError, match="is a folder"):
        lm.save(path.parent, fit)
    with pytest.raises(FileNotFoundError, match=r"nowhere.fit\.npz"):
        lm.save(path.parent / "nowhere" / "fit.npz", fit)
    with pytest.raises(ValueError, match=r"cannot save.*params.centers must have shape"):
        lm.save(path, fit._replace(params=lm.KMeansParams(np.zeros((3, 4), np.float32))))
    with pytest.raises(FileNotFoundError):
        lm.load(path)
    with pytest.raises(TypeError, match="model must be a model"):
        lm.load(V1 / "own_family.npz", model=Laplace())
    assert not list(path.parent.iterdir())


def test_the_path_is_used_as_given_with_the_usual_permissions(tmp_path):
    fit, plain, path, link = load("kmeans"), tmp_path / "plain", tmp_path / ("n" * 250), tmp_path / "link"
    plain.touch()
    lm.save(str(path), fit)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    lm.save(link, load("ppca"))
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert isinstance(lm.load(path).model, lm.PPCA)
    assert set(tmp_path.iterdir()) == {plain, path, link}


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("stage", [(np.lib.format, "write_array"), (os, "fsync"), (os, "replace")])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(stage, error, path, monkeypatch):
    def fail(*_, **__):
        raise error

    path.write_bytes(b"old")
    monkeypatch.setattr(*stage, fail)
    with pytest.raises(type(error)):
        lm.save(path, load("kmeans"))
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_a_killed_save_leaves_the_old_file(path):
    path.write_bytes(b"old")
    program = (
        "import os, signal, sys, numpy as np, latentmix as lm; fit = lm.load(sys.argv[1]);"
        "np.lib.format.write_array = lambda *_, **__: signal.raise_signal(signal.SIGKILL);"
        "lm.save(sys.argv[2], fit)"
    )
    assert in_another_process(program, V1 / "kmeans.npz", path).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"


def test_a_large_fit_that_would_compress_well_is_no_bomb(path):
    fit = load("kmeans")._replace(trace=np.zeros(2_000_000, np.float32))
    assert_identical(again(path, fit), fit)


def test_fits_and_states_are_unpickled_by_a_fresh_process(tmp_path):
    names = [name for name, case in (FITS | STATES).items() if not case.is_own]
    (tmp_path / "all").write_bytes(pickle.dumps({name: load(name) for name in names}))
    program = (
        "import pathlib, pickle, sys; folder = pathlib.Path(sys.argv[1]);"
        "loaded = pickle.loads((folder / 'all').read_bytes()); [repr(fit) for fit in loaded.values()];"
        "(folder / 'back').write_bytes(pickle.dumps((loaded, loaded['kmeans'].predict([[5, 3, 1, 0]]))))"
    )
    result = in_another_process(program, tmp_path)
    assert result.returncode == 0, result.stderr
    loaded, labels = pickle.loads((tmp_path / "back").read_bytes())
    assert_identical(loaded, {name: load(name) for name in names})
    assert labels == load("kmeans").predict(REAL)[0]


@pytest.mark.parametrize("name", ["own_family", "own_network", "state_own_family"])
def test_own_code_must_come_through_model(name):
    with pytest.raises(ValueError, match=r"your own family or networks.*model=model"):
        lm.load(fixture(name))


class Other(Laplace):
    pass


def laplace_with(**members):
    """Another class of the same name."""
    return mixture(type("Laplace", (Laplace,), members)())


def as_dict(self, params):
    return {"centres": "real"}


@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("own_family", mixture(Other()), r"saved as Laplace\(floor, link='linear'\), not Other"),
        ("own_family", mixture(Laplace(link="log")), "link='log'"),
        ("own_family", lm.Mixture(Laplace(), 3), "model.k was saved as 2, not 3"),
        ("own_family", lm.HMM(Laplace(), 2), "not HMM"),
        ("own_family", mixture(lm.Gaussian()), "not Gaussian"),
        ("own_family", laplace_with(constraints=as_dict), "constraints must be a tree like"),
        ("own_network", lm.VAE(1, hidden=()), "model.encoder was saved as network"),
        ("own_network", lm.VAE(1, hidden=(), encoder=(lambda *a: draw_layer(*a)[0], jnp.dot)), "does not"),
        ("vae", lm.VAE(1, hidden=(2,), encoder=(draw_layer, apply_layer)), "model.encoder was saved as None"),
        ("gaussian", mixture(lm.Gaussian("diag")), "covariance was saved as 'full', not 'diag'"),
        ("poisson", mixture(lm.Poisson()), "prior was saved as Gamma"),
    ],
)
def test_another_model_is_refused(name, model, message):
    with pytest.raises(ValueError, match="model= does not match") as refusal:
        lm.load(fixture(name), model=model)
    assert refusal.match(message)


@pytest.mark.parametrize("name", FITS)
def test_the_model_as_it_was_given_always_matches(name):
    assert_identical(lm.load(fixture(name), model=FITS[name].model), load(name))


def test_the_numbers_of_a_family_come_from_the_file():
    fit = lm.load(V1 / "own_family.npz", model=mixture(Laplace(floor=5.0)))
    assert fit.model.family.floor == np.float32(0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["KMeans", "BayesianGaussianMixture", "GaussianMixture"])
def test_the_fit_of_an_estimator(name, path):
    size = {"n_clusters" if name == "KMeans" else "n_components": 2}
    fit = getattr(estimators, name)(**size, random_state=0).fit(REAL).fit_
    assert_identical(again(path, fit), fit)


@pytest.mark.slow
def test_networks_of_equinox_and_flax(path):
    def make(key):
        return eqx.partition(eqx.nn.MLP(4, 2, 3, 1, key=key), eqx.is_array)

    module, static = nn.Sequential([nn.Dense(3), nn.relu, nn.Dense(4)]), make(KEY)[1]
    encoder = (lambda key, row: make(key)[0]), (lambda params, row: eqx.combine(params, static)(row))
    model = lm.VAE(1, encoder=encoder, decoder=(module.init, module.apply))
    states = list(lm.iterate(KEY, model, REAL, max_iter=4))
    fit = quiet_fit(model, REAL, max_iter=4)
    loaded = again(path, fit, model)
    assert_identical((loaded, loaded.log_prob(REAL)), (fit, fit.log_prob(REAL)))
    state = again(path, states[2], model)
    assert_identical(state.params, states[2].params)
    assert_identical(quiet_fit(model, REAL, max_iter=4, resume=state), fit)


@pytest.mark.slow
def test_two_families_of_ones_own_in_a_product(path):
    parts = [(["length"], Laplace(0.1)), (["species"], lm.Categorical()), (["width"], Laplace(0.2, "log"))]
    model, frame = lm.HMM(lm.Product(parts), 2), FRAME.dropna()
    fit = quiet_fit(model, frame, restarts=1, max_iter=2)
    assert_identical(again(path, fit, model), fit)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::latentmix.FitWarning")
def test_fits_that_were_changed_afterwards(path):
    selected = lm.select(KEY, [lm.Mixture(lm.Gaussian("diag"), k) for k in (1, 2, 9)], REAL, restarts=1).best
    for fit in (
        selected,
        lm.align(load("hmm"), load("hmm"), REAL),
        load("variational_mixture").prune(0.9),
        load("variational_hmm").prune(0.9),
        load("ppca").varimax(),
        load("frame").update(FRAME),
    ):
        assert_identical(again(path, fit), fit)
