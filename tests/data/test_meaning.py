"""Input keeps its meaning: masks, names, categories, digits and indexes, and a buffer that is reused."""

from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import latentmix as lm
from latentmix import estimators
from latentmix.data.frames.filling import with_observed_cells
from tests.helpers import KEY, assert_close, quiet_fit

pytestmark = pytest.mark.thorough

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal([0, 5], size=(64, 2)))
MASK = np.arange(128).reshape(64, 2) % 10 == 0
MASKED = np.ma.masked_array(np.where(MASK, np.float32(-999), X), MASK)
ONE = lm.Mixture(lm.Gaussian("diag"), 1)
CLASSES = lm.Mixture(lm.Categorical(), 1)
ANSWERS = pd.DataFrame({"a": RNG.choice(["no", "unsure", "yes"], 64), "b": RNG.choice(["no", "yes"], 64)})


@pytest.fixture(scope="module")
def fit():
    return lm.fit(KEY, ONE, pd.DataFrame(X, columns=["a", "b"]), restarts=1)


def on_disk(folder):
    np.save(folder / "x.npy", MASKED.data)
    return np.ma.masked_array(np.load(folder / "x.npy", mmap_mode="r"), MASK)


@pytest.mark.parametrize("kind", ["rows", "minibatches", "disk"])
def test_a_masked_cell_is_missing_wherever_it_is_held(kind, tmp_path):
    x = list(MASKED) if kind == "rows" else on_disk(tmp_path)
    method = lm.MinibatchEM(64) if kind == "minibatches" else None
    fit = quiet_fit(ONE, x, restarts=1, method=method)
    assert_close(fit.params.components.means[0], MASKED.mean(0).data, atol=2e-3)
    assert_close(fit.log_prob(x), fit.log_prob(MASKED.filled(np.nan)))


@pytest.mark.parametrize("kind", ["mixture", "wrapper", "k-means"])
def test_an_estimator_takes_a_masked_cell_as_missing(kind):
    means = {
        "mixture": lambda: estimators.GaussianMixture(covariance_type="diag", n_init=1).fit(MASKED).means_,
        "wrapper": lambda: estimators.Estimator(ONE, restarts=1).fit(MASKED).params_.components.means,
        "k-means": lambda: estimators.KMeans(1, n_init=1).fit(MASKED).cluster_centers_,
    }[kind]()
    assert_close(means[0], MASKED.mean(0).data, atol=2e-3)


def test_no_program_reads_the_callers_buffer(fit, monkeypatch):
    """JAX reads its arguments after a call has returned, so a race would show only now and then."""
    passed, params = [], jax.tree.map(np.array, fit.params)
    monkeypatch.setattr("latentmix.models.base.scoring.score_blocks", lambda *given: passed.extend(given[3:]))
    monkeypatch.setattr(
        "latentmix.fitting.online.update._stepped", lambda fit, *given: passed.append(given) or fit
    )
    weights = np.ones(len(X), np.float32)
    fit.model.log_prob(params, X)
    fit.update(X, weights=weights)
    arrays = [leaf for leaf in jax.tree.leaves(passed) if isinstance(leaf, np.ndarray)]
    assert len(arrays) >= 5
    assert not any(np.shares_memory(a, b) for a in arrays for b in (X, weights, *jax.tree.leaves(params)))


@pytest.mark.parametrize("kind", ["chunks", "loaded", "frame"])
def test_a_fits_model_matches_columns_to_init_by_name(fit, kind, tmp_path):
    swapped = pd.DataFrame({"other": 0.0, "b": X[:, 1], "a": X[:, 0]}).astype("float32")
    if kind == "loaded":
        lm.save(tmp_path / "fit.npz", fit)
        fit = lm.load(tmp_path / "fit.npz")
    x = [swapped[:30], swapped[30:]] if kind == "chunks" else swapped
    again = quiet_fit(fit.model, x, init=fit.params, max_iter=0)
    assert again.columns == ("a", "b")
    assert_close(again.objective, fit.objective)
    assert_close(lm.e_step(fit.model, fit.params, swapped)[0], fit.objective)
    assert_close(fit.model.log_prob(fit.params, swapped[["b", "a"]]).sum(), fit.objective)
    with pytest.raises(ValueError, match="has no column 'a'"):
        lm.fit(KEY, fit.model, swapped[["other", "b"]], init=fit.params)


def test_a_fits_model_matches_covariates_by_name():
    inputs = pd.DataFrame(X, columns=["u", "v"])
    y = X @ np.float32([1, -2]) + np.float32(RNG.normal(size=64))
    fit = lm.fit(KEY, lm.Mixture(lm.LinearRegression(), 1), y, covariates=inputs, restarts=1)
    assert_close(lm.e_step(fit.model, fit.params, y, covariates=inputs[["v", "u"]])[0], fit.objective)


def test_a_fits_model_matches_categories_by_value():
    fit, part = lm.fit(KEY, CLASSES, ANSWERS, restarts=1), ANSWERS[ANSWERS.a != "no"]
    again = lm.fit(KEY, fit.model, part, init=fit.params)
    assert again.categories == fit.categories
    assert_close(
        again.params.components.probs[0, 0], np.array([(part.a == a).mean() for a in fit.categories["a"]])
    )


@pytest.mark.parametrize("values", [[0, 1, 2, 3], ["no", "unsure", "yes", "refused"]])
def test_a_declared_category_that_training_lacked_is_scored_and_not_counted(values, tmp_path):
    frame = pd.DataFrame({"a": pd.Categorical.from_codes(np.arange(64) % 3, values)})
    lm.save(tmp_path / "fit.npz", lm.fit(KEY, CLASSES, frame, restarts=1))
    fit = lm.load(tmp_path / "fit.npz")
    scores = fit.log_prob(pd.DataFrame({"a": [values[0], values[3]]}))
    assert_close(scores, np.log([22 / 64, np.finfo(np.float32).eps]))
    assert fit.n_parameters == 2


def test_categories_that_are_numbers_keep_their_digits(x64):
    days = pd.DataFrame({"day": pd.Categorical([20240101, 20240103, 20240105] * 20)})
    assert_close(quiet_fit(ONE, days, restarts=1).params.components.covariances, np.array([[8 / 3]]))


def test_only_the_same_labels_in_another_order_are_refused():
    repeated, pairs = np.arange(64) % 32, pd.MultiIndex.from_product([range(8), range(8)])

    def fitted(own, other):
        return lm.fit(KEY, ONE, pd.DataFrame(X, own), weights=pd.Series(np.ones(64), other), restarts=1)

    for own, other in (repeated, range(64)), (pairs, range(64)), (range(64), pairs), (repeated, repeated):
        assert_close(fitted(own, other).params.components.means[0], X.mean(0))
    with pytest.raises(ValueError, match=r"another order; pass weights.loc\[x.index\]"):
        fitted(pairs, pairs[::-1])
    with pytest.raises(ValueError, match="another order; put its rows"):
        fitted(repeated, np.sort(repeated))


@pytest.mark.parametrize("kind", ["objects", "large integers", "arrow", "arrow-backed", "polars"])
def test_imputing_keeps_every_observed_digit(fit, kind):
    cell = 2**60 + 1 if kind == "large integers" else Decimal("0.123456789012345678")
    table = pa.table({"a": pa.array([Decimal("0.123456789012345678"), None], pa.decimal128(38, 18))})
    table = table.append_column("b", pa.array([5.0, 5.0]))
    frame = {
        "arrow": table,
        "arrow-backed": table.to_pandas(types_mapper=pd.ArrowDtype),
        "polars": pl.from_arrow(table),
    }.get(kind, pd.DataFrame({"a": pd.Series([cell, None], dtype=object), "b": 5.0}))
    column = fit.impute(frame)["a"]
    kept, filled = column.to_pylist() if kind == "arrow" else list(column)
    assert kept == cell
    assert float(filled) == pytest.approx(X[:, 0].mean(), abs=1e-5)


def test_the_pure_method_keeps_every_observed_digit_too(fit):
    filled = fit.model.impute(fit.params, np.array([[np.nan, 0.1 + 1e-12]]))
    assert filled[0, 1] == 0.1 + 1e-12
    assert np.isfinite(filled[0, 0])


def test_an_imputed_array_stays_in_integers_if_floats_would_change_it():
    x = np.ma.masked_array([2**60 + 1, 0], [False, True])
    assert with_observed_cells(x, np.array([2.0**60, 2.6]), x.mask).tolist() == [2**60 + 1, 3]
    assert with_observed_cells(x // 2**30, np.array([2.0**30, 2.6]), x.mask).tolist() == [2**30, 2.6]


@pytest.mark.parametrize("kind", ["chunks", "sequences", "chunks of sequences", "mesh", "frame"])
def test_the_text_of_an_absent_row_is_no_category(kind):
    x = ANSWERS.copy()
    x.loc[0] = "consent withdrawn"
    model, options = CLASSES, {"weights": np.arange(64) > 0, "restarts": 1}
    if "sequences" in kind:
        model, options = lm.HMM(lm.Categorical(), 1), options | {"weights": [0, 1], "lengths": [1, 63]}
    if kind == "mesh":
        options["mesh"] = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    fit = lm.fit(KEY, model, (lambda: iter([x[:9], x[9:]])) if "chunks" in kind else x, **options)
    assert fit.categories == {"a": ("no", "unsure", "yes"), "b": ("no", "yes")}
    assert_close(
        fit.params[-1].probs[0, 0], ANSWERS.a[1:].value_counts(normalize=True).sort_index().to_numpy()
    )
    if kind == "frame":
        assert_close(lm.fit(KEY, fit.model, x, init=fit.params, **options).objective, fit.objective)
