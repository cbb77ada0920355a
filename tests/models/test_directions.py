"""Spherical k-means, and the mixture with one concentration that it is the limit of."""

import faiss
import jax
import numpy as np
import optax
import pytest
from scipy import optimize, special
from sklearn.datasets import load_digits
from sklearn.metrics import silhouette_score
from sklearn.preprocessing import normalize

import latentmix as lm
from tests.helpers import KEY, assert_close, quiet_fit

X = np.float32(load_digits().data[:600] - 4)
UNIT = X / np.linalg.norm(X, axis=1, keepdims=True)


def test_steps_are_those_of_faiss():
    peer = faiss.Kmeans(64, 6, niter=8, spherical=True)
    peer.train(UNIT, init_centroids=UNIT[:6].copy())
    fit = quiet_fit(lm.KMeans(6, metric="cosine"), X, init=lm.KMeansParams(X[:6]), max_iter=8, tol=0)
    cosines, labels = peer.index.search(UNIT, 1)
    assert_close(fit.params.centers, peer.centroids, atol=1e-5)
    assert_close(-fit.objective, (1 - cosines).sum(), rtol=1e-4)
    assert np.array_equal(fit.predict(X), labels[:, 0])


@pytest.mark.slow
def test_a_row_counts_by_its_direction_alone():
    lengths = np.float32(np.random.default_rng(0).lognormal(0, 4, (600, 1)))
    plain, stretched = (quiet_fit(lm.KMeans(4, metric="cosine"), x) for x in (X, X * lengths))
    assert_close(plain.objective, stretched.objective, rtol=1e-3)
    assert_close(np.linalg.norm(stretched.params.centers, axis=1), np.ones(4))
    assert np.array_equal(
        stretched.predict(X * lengths), (UNIT @ np.asarray(stretched.params.centers).T).argmax(1)
    )


def test_a_zero_row_is_refused_by_its_number_unless_it_is_absent():
    x, model = np.where(np.arange(600)[:, None] == 17, 0, X), lm.KMeans(2, metric="cosine")
    with pytest.raises(ValueError, match=r"row 17.*zero vector"):
        lm.fit(KEY, model, x)
    assert np.isfinite(quiet_fit(model, x, weights=np.arange(600) != 17, restarts=1).objective)
    with pytest.raises(ValueError, match="metric must be one of"):
        lm.KMeans(2, metric="manhattan")


@pytest.mark.parametrize("method", [None, lm.Gradient(optax.lbfgs())], ids=["em", "gradient"])
def test_a_tied_concentration_solves_the_pooled_equation(method, tmp_path):
    model = lm.Mixture(lm.VonMisesFisher(concentration="tied"), 3)
    fit = quiet_fit(model, X, init_labels=np.arange(600) % 10 % 3, method=method)
    length = np.linalg.norm(np.float64(fit.posterior(X)).T @ UNIT, axis=1).sum() / 600
    kappa = optimize.brentq(lambda kappa: special.ive(32, kappa) / special.ive(31, kappa) - length, 1, 1e4)
    assert_close(fit.params.components.concentrations, np.full(3, kappa), rtol=1e-3)
    assert fit.n_parameters == 2 + 3 * 63 + 1
    lm.save(tmp_path / "fit.npz", fit)
    assert lm.load(tmp_path / "fit.npz").model == fit.model

    unequal = jax.tree.map(np.array, fit.params)
    unequal.components.concentrations[0] *= 2
    with pytest.raises(ValueError, match="make them equal"):
        lm.fit(KEY, model, X, init=unequal)


@pytest.mark.slow
def test_a_silhouette_under_the_cosine_ignores_the_lengths_of_rows():
    rng, labels = np.random.default_rng(0), np.arange(150) % 3
    x = np.eye(8)[labels] + 0.1 * rng.normal(size=(150, 8))
    models = [lm.KMeans(k, metric="cosine") for k in (2, 3, 4)]
    selection = lm.select(KEY, models, x * rng.lognormal(0, 1.5, (150, 1)), "silhouette", restarts=4)
    assert selection.best.model.k == 3
    best = selection.table.to_frame()["silhouette"].max()
    assert best == pytest.approx(silhouette_score(normalize(x), labels), abs=1e-4)
