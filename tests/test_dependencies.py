"""A use of each dependency. `make test-floors` runs these on the oldest versions that are admitted."""

import io
from contextlib import redirect_stderr

import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import latentmix as lm
from latentmix import estimators, plot
from latentmix.numerics.programs import disk
from tests.helpers import KEY, assert_close, clusters, labelled_params, mixture, same_partition

X, LABELS = clusters()
ANSWERS, ORDER = ["yes", "no", "yes", "yes"] * 10, ["yes", "no"]


def test_a_fit_shows_its_progress_and_is_saved_and_drawn(tmp_path):
    with redirect_stderr(io.StringIO()) as shown:
        lm.save(tmp_path / "fit.npz", lm.fit(KEY, mixture(), X, init_labels=LABELS, progress=True))
    fit, ax = lm.load(tmp_path / "fit.npz"), Figure().subplots()
    assert "fit" in shown.getvalue()
    assert_close(fit.params, labelled_params("full", X, LABELS), atol=1e-4)
    plot.clusters(fit, X, ax=ax).figure.draw_without_rendering()
    assert len(ax.get_legend().get_texts()) == 3


def test_programs_have_a_folder(monkeypatch):
    monkeypatch.delenv(disk.VARIABLE)
    assert disk.folder().name == "latentmix"


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"answer": pd.Categorical(ANSWERS, ORDER)}),
        pa.table({"answer": pa.DictionaryArray.from_arrays([0, 1, 0, 0] * 10, ORDER, ordered=True)}),
        pl.DataFrame({"answer": pl.Series(ANSWERS, dtype=pl.Enum(ORDER))}),
    ],
    ids=["pandas", "arrow", "polars"],
)
def test_declared_categories_keep_their_order(frame):
    fit = lm.fit(KEY, lm.Mixture(lm.Categorical(), 1), frame, restarts=1)
    assert fit.categories == {"answer": tuple(ORDER)}
    assert_close(fit.params.components.probs.ravel(), np.array([0.75, 0.25]))


def test_an_optimizer_reaches_the_mean():
    fit = lm.fit(
        KEY, lm.Mixture(lm.Poisson(), 1), [1, 2, 9] * 10, method=lm.Gradient(optax.lbfgs()), restarts=1
    )
    assert_close(fit.params.components.rates, 4, rtol=1e-3)


def test_sparse_rows_are_clustered():
    fit = lm.fit(KEY, lm.KMeans(3), sparse.csr_array(X), restarts=2)
    assert same_partition(fit.predict(X), LABELS)


def test_an_estimator_ends_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), estimators.GaussianMixture(3, n_init=2, random_state=0))
    assert same_partition(pipeline.fit(X).predict(X), LABELS)
