"""Data as users hold it gives the clean data's result, or a message that names the cause."""

from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import latentmix as lm
from tests.helpers import KEY, assert_close, clusters, mixture, quiet_fit, random_params

X = clusters()[0]
WHOLE = np.round(5 * X + 110)
NAMES = ["a", "b", "c"]
PARAMS = random_params("full")


def changed(array, place, value):
    array = np.array(array, dtype=object if isinstance(value, str) else None)
    array[place] = value
    return array


def with_components(**changes):
    return PARAMS._replace(components=PARAMS.components._replace(**changes))


@pytest.mark.parametrize(
    "convert",
    [
        np.uint8,
        np.int64,
        np.float16,
        np.asfortranarray,
        np.ndarray.tolist,
        np.ma.masked_array,
        jnp.asarray,
        lambda x: jnp.asarray(x, jnp.bfloat16),
        lambda x: x.astype(">f8"),
        lambda x: np.vectorize(Decimal)(x),
        lambda x: pd.DataFrame(x, columns=NAMES),
        lambda x: pd.DataFrame(x).astype({0: "Int64", 1: "Float32"}),
    ],
)
def test_other_containers_and_types_give_the_same_fit(convert):
    expected, fit = (quiet_fit(mixture(), x, restarts=2) for x in (WHOLE, convert(WHOLE)))
    assert fit.objective.dtype == np.float32
    assert_close(fit.params, expected.params, rtol=0, atol=0)
    np.testing.assert_array_equal(fit.predict(convert(WHOLE)), expected.predict(WHOLE))


def test_inputs_are_not_changed():
    x, weights = changed(X, 5, np.nan).astype(np.float32), changed(np.ones(600, np.float32), 5, 0)
    copies = x.copy(), weights.copy()
    x.flags.writeable = weights.flags.writeable = False
    on_device = jnp.asarray(x)
    lm.fit(KEY, mixture(), x, weights=weights)
    lm.fit(KEY, mixture(), on_device, weights=weights)
    assert_close((x, on_device, weights), (copies[0], *copies), rtol=0, atol=0)


def test_frames_are_matched_by_column_name():
    frame = pd.DataFrame(X, columns=NAMES)
    fit = lm.fit(KEY, mixture(), frame)
    np.testing.assert_array_equal(fit.log_prob(frame[["c", "a", "b"]]), fit.log_prob(X))
    np.testing.assert_array_equal(fit.log_prob(frame.assign(note="text")), fit.log_prob(X))
    with pytest.raises(ValueError, match="no column 'b'"):
        fit.predict(frame.rename(columns={"b": "B"}))
    with pytest.raises(ValueError, match="'a' is not unique"):
        fit.predict(frame[["a", "a", "b", "c"]])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": changed(X, (41, 2), -np.inf)}, ValueError, r"infinite .* row 41, column 2"),
        ({"x": jnp.asarray(changed(X, (41, 2), np.inf))}, ValueError, r"infinite .* row 41, column 2"),
        ({"x": changed(X, (7, 1), np.nan), "model": lm.KMeans(3)}, ValueError, r"missing .* row 7, column 1"),
        (
            {
                "x": pd.DataFrame(changed(WHOLE, (7, 1), np.nan), columns=NAMES).astype("Int64"),
                "model": lm.KMeans(3),
            },
            ValueError,
            r"missing .* row 7, column 'b'",
        ),
        ({"x": changed(X, (slice(None), 1), np.nan)}, ValueError, "no observed value in column 1"),
        ({"x": WHOLE.astype(int).astype("timedelta64[s]")}, TypeError, "timedelta"),
        ({"covariates": X}, ValueError, "covariates are not used"),
        ({"labels": np.full(600, 3)}, ValueError, "labels has 3 at row 0"),
        ({"labels": np.zeros(600), "model": lm.KMeans(3)}, ValueError, "labels is undefined for KMeans"),
        ({"fixed": ["weights"]}, ValueError, "pass init too"),
        ({"fixed": ["components.mean"], "init": PARAMS}, ValueError, "unknown path.*components.means"),
        ({"x": changed(X, (3, 0), "3,5")}, TypeError, r"'3,5' at row 3, column 0"),
        ({"x": changed(X, (3, 1), 1e30)}, ValueError, r"column 1.*sentinel"),
        ({"x": X * 1e-25}, ValueError, r"column 0.*rescale"),
        ({"x": X + 1j}, TypeError, "complex"),
        ({"x": X.astype("datetime64[s]")}, TypeError, "datetime"),
        ({"x": scipy.sparse.csr_array(X)}, TypeError, "toarray"),
        ({"x": None}, TypeError, "x must be an array"),
        ({"x": [[1, 2], [3]]}, ValueError, "not rectangular"),
        ({"x": X[:0]}, ValueError, "no rows"),
        ({"x": X[:, :0]}, ValueError, "no columns"),
        ({"x": X[:2]}, ValueError, r"2 row.*fewer than k=3"),
        ({"x": X[None]}, ValueError, "vmap"),
        ({"x": np.zeros((5, 100_000), np.float32)}, ValueError, r"memory.*diag"),
        ({"weights": np.ones(5)}, ValueError, r"weights must have shape \(600,\)"),
        ({"weights": changed(np.ones(600), 9, -1)}, ValueError, r"weights has -1.0 at row 9"),
        ({"weights": changed(np.ones(600), 9, np.nan)}, ValueError, r"weights has nan at row 9"),
        ({"weights": np.zeros(600)}, ValueError, "all zero"),
        ({"weights": np.full(600, 1e-200)}, ValueError, "divide them"),
        ({"weights": np.arange(600) < 2}, ValueError, "positive weight, fewer than k"),
        ({"key": 0}, TypeError, r"jax.random.key\(seed\)"),
        ({"key": np.random.default_rng(0)}, TypeError, r"jax.random.key\(seed\)"),
        ({"key": jax.random.split(KEY)}, ValueError, "one key"),
        ({"model": lm.Gaussian()}, TypeError, "model must be"),
        ({"method": "em"}, TypeError, "method must be"),
        ({"restarts": 0}, ValueError, "restarts must be from 1"),
        ({"restarts": 2.5}, TypeError, "restarts must be an integer"),
        ({"restarts": "many"}, ValueError, "auto"),
        ({"max_iter": -1}, ValueError, "max_iter must be from 0"),
        ({"tol": -1.0}, ValueError, "tol must be"),
        ({"tol": np.nan}, ValueError, "tol must be"),
        ({"stop_on": "labels"}, ValueError, "stop_on must be"),
        ({"init": PARAMS, "restarts": 4}, ValueError, "only repeat"),
        ({"init": PARAMS, "init_labels": np.zeros(600)}, ValueError, "only one"),
        ({"init": PARAMS.components}, TypeError, "init must be lm.MixtureParams"),
        (
            {"init": random_params("diag")},
            ValueError,
            r"init.components.covariances must have shape \(3, 3, 3\)",
        ),
        ({"init": random_params("full", columns=2)}, ValueError, "init is for 2 column"),
        ({"init": PARAMS._replace(weights=np.ones(3))}, ValueError, "sum to 1"),
        ({"init": with_components(means=np.full((3, 3), np.nan))}, ValueError, "means has a value"),
        (
            {"init": with_components(covariances=changed(PARAMS.components.covariances, 1, 0))},
            ValueError,
            "positive definite for component 1",
        ),
        ({"init_labels": np.arange(600) % 4}, ValueError, "has 3 at row 3"),
        ({"init_labels": np.arange(600) % 3 / 2}, ValueError, "has 0.5 at row 1"),
        ({"init_labels": np.arange(600) % 2}, ValueError, "component 2 no rows"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        lm.fit(**{"key": KEY, "model": mixture(), "x": X, **arguments})


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: lm.Gaussian("banded"), ValueError, "one of"),
        (lambda: lm.Mixture(lm.Gaussian, 3), TypeError, "family must be"),
        (lambda: mixture(k=0), ValueError, "k must be from 1"),
        (lambda: lm.KMeans(2.0), TypeError, "k must be an integer"),
        (lambda: jax.jit(lm.KMeans)(2), TypeError, "static"),
    ],
)
def test_bad_models_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("method", ["predict", "posterior", "log_prob"])
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[:, :2], "2 column.*the model has 3"),
        (X[0], r"single row, pass shape \(1, columns\)"),
        (changed(X, (4, 1), np.inf), "row 4, column 1"),
        (changed(X, (4, 1), 1e300), "column 1 that are too large"),
    ],
)
def test_new_rows_are_checked(method, x, message):
    with pytest.raises(ValueError, match=message):
        getattr(lm.fit(KEY, mixture(), X), method)(x)


def test_no_new_rows_give_no_results():
    fit = lm.fit(KEY, mixture(), X)
    assert fit.predict(X[:0]).shape == (0,)
    assert fit.posterior(X[:0]).shape == (0, 3)


@pytest.mark.slow
def test_a_lone_nan_in_a_large_device_array_is_found():
    # On a CPU, XLA's min and max drop a NaN once the array is large.
    x = jnp.asarray(changed(np.tile(X, (200, 1)), (70_001, 1), np.nan), jnp.float32)
    with pytest.raises(ValueError, match="row 70001, column 1"):
        lm.fit(KEY, lm.KMeans(3), x)
    assert jax.jit(lambda x: lm.fit(KEY, lm.KMeans(3), x, restarts=1))(x).diagnostics.invalid_input


def test_integer_column_names_are_matched_too():
    frame = pd.DataFrame(X)
    fit = lm.fit(KEY, mixture(), frame)
    assert (fit.predict(frame[[2, 0, 1]]) == fit.predict(X)).all()
    assert (fit.predict(pd.DataFrame(X, columns=NAMES)) == fit.predict(X)).all()
