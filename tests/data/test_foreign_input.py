"""Keys, byte orders, views of dicts, arrays on disk and cursors, as other software makes them."""

import sqlite3
from contextlib import closing

import jax
import numpy as np
import pandas as pd
import pytest

import latentmix as lm
from tests.helpers import KEY, assert_close, clusters, labelled_params, mixture, quiet_fit
from tests.spread import STEPS, in_small_parts, on_disk

X, LABELS = clusters()
WEIGHTS, LENGTHS = 1 + LABELS, np.array([250, 350])
BEST = labelled_params("full", X, LABELS)
GIVEN = lm.Fit.from_params(mixture(), BEST)
CHAIN = lm.MarkovChain(np.full(3, 1 / 3), (np.eye(3) + 1) / 4)
HMM = lm.Fit.from_params(lm.HMM(lm.Gaussian(), 3), lm.HMMParams(CHAIN.initial, CHAIN.transitions, BEST[1]))
COUNTS = lm.Fit.from_params(lm.Mixture(lm.Poisson(), 1), lm.MixtureParams([1.0], lm.PoissonParams([[4.0]])))
GENERATORS = ["threefry2x32", "rbg", "unsafe_rbg"]


@pytest.mark.parametrize("generator", GENERATORS)
def test_every_kind_of_key_draws_counts(generator):
    typed = jax.random.key(1, impl=generator)
    counts, _ = COUNTS.sample(typed, 4000)
    assert abs(np.mean(counts) - 4) < 0.15
    assert (COUNTS.sample(jax.random.key(2, impl=generator), 4000)[0] != counts).any()
    assert (COUNTS.sample(jax.random.key_data(typed), 4000)[0] == counts).all()
    with jax.default_prng_impl(generator):
        assert (COUNTS.sample(jax.random.PRNGKey(1), 4000)[0] == counts).all()


def test_a_key_gives_the_same_draws_in_a_batch():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 2)
    assert_close(jax.vmap(lambda key: COUNTS.sample(key, 9))(keys)[0][1], COUNTS.sample(keys[1], 9)[0])
    with pytest.raises(ValueError, match=r"one key, not \(2,\)"):
        COUNTS.sample(jax.random.key_data(keys), 9)


def test_a_state_resumes_with_a_raw_key_of_another_generator(tmp_path):
    with jax.default_prng_impl("rbg"):
        key, options = jax.random.PRNGKey(0), {"method": lm.MinibatchEM(64), "restarts": 1, **STEPS}
        _, state, *_ = lm.iterate(key, mixture(), X, **options)
        lm.save(tmp_path / "state.npz", state)
        resumed = quiet_fit(mixture(), X, key, resume=lm.load(tmp_path / "state.npz"), **options)
        assert_close(resumed.params, quiet_fit(mixture(), X, key, **options).params)


def swapped(array):
    array = np.asarray(array)
    return array.astype(array.dtype.newbyteorder())


def as_view(values):
    return dict(enumerate(values)).values()


def fitted(x, **options):
    return quiet_fit(mixture(), x, **({"init_labels": LABELS} | options)).params


TAKE_ARRAYS = {
    "fit": lambda form: fitted(form(X), weights=form(WEIGHTS), init_labels=form(LABELS)),
    "labels": lambda form: fitted(X, labels=form(LABELS)),
    "impute": lambda form: GIVEN.impute(form(np.where(X > 13, np.nan, X))),
    "parameters": lambda form: mixture().log_prob(jax.tree.map(form, BEST), X),
    "e_step": lambda form: lm.e_step(mixture(), BEST, form(X), weights=form(WEIGHTS)),
    "update": lambda form: quiet_fit(mixture(), X, init_labels=LABELS).update(form(X)).params,
    "forecast": lambda form: HMM.forecast([form(X[:250]), form(X[250:])], 2),
    "chain": lambda form: lm.MarkovChain(form(CHAIN.initial), form(CHAIN.transitions)).posterior(
        form(X), lengths=form(LENGTHS)
    ),
    "silhouette": lambda form: lm.silhouette(form(X), LABELS, weights=form(WEIGHTS)),
}


@pytest.mark.parametrize("name", TAKE_ARRAYS)
def test_the_byte_order_does_not_matter(name):
    assert_close(TAKE_ARRAYS[name](swapped), TAKE_ARRAYS[name](np.asarray), 0, 0)


def test_a_frame_or_a_file_may_have_either_byte_order(tmp_path, x64):
    x = swapped(np.float32(X))
    for form in x, pd.DataFrame(x), on_disk(x, tmp_path):
        params = fitted(form)
        assert params.weights.dtype == np.float32
        assert_close(params, BEST, atol=1e-4)


PIECES = np.split(X, LENGTHS[:1])
TAKE_LISTS = {
    "fit": lambda form: fitted(X, weights=form(WEIGHTS), init_labels=form(LABELS)),
    "iterate": lambda form: next(lm.iterate(KEY, mixture(), X, init_labels=form(LABELS))).params,
    "chunks": lambda form: GIVEN.predict(form(PIECES)),
    "lengths": lambda form: HMM.log_prob(X, lengths=form(LENGTHS)),
    "forecast": lambda form: HMM.forecast(form(PIECES), 2),
    "pure": lambda form: HMM.model.log_prob(HMM.params, form(PIECES)),
    "chain": lambda form: CHAIN.posterior(form(PIECES)),
    "select": lambda form: lm.select(KEY, form([mixture()]), X, weights=form(WEIGHTS), restarts=4).best.bic,
    "silhouette": lambda form: lm.silhouette(X, form(LABELS)),
}


@pytest.mark.parametrize("name", TAKE_LISTS)
def test_the_values_of_a_dict_are_a_list(name):
    assert_close(TAKE_LISTS[name](as_view), TAKE_LISTS[name](list), 0, 0)


class Sliced:
    def __init__(self, array):
        self._array, self.shape, self.ndim, self.dtype = array, array.shape, array.ndim, array.dtype

    def __getitem__(self, place):
        assert isinstance(place, slice)
        return self._array[place]


class LikeZarr(Sliced):
    """It has no `len`."""

    def __array__(self, dtype=None, copy=None):
        return self._array


class LikePyTables(Sliced):
    """It has no `__array__`, and is its own iterator."""

    def __iter__(self):
        return self

    def __next__(self):
        pytest.fail("an array was read row by row")


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [LikeZarr, LikePyTables])
def test_an_array_on_disk_is_read_as_one_in_memory(kind):
    for name in "fit", "impute", "e_step", "update", "forecast":
        assert_close(TAKE_ARRAYS[name](kind), TAKE_ARRAYS[name](np.asarray), 1e-4, 1e-3)
    fit = quiet_fit(lm.Mixture(lm.LinearRegression(), 1), X[:, :1], covariates=X[:, 1:], restarts=1)
    assert_close(
        fit.log_prob(kind(X[:, :1]), covariates=kind(X[:, 1:])), fit.log_prob(X[:, :1], covariates=X[:, 1:])
    )


@pytest.mark.thorough
def test_rows_come_from_a_database_that_is_bound_to_its_thread(monkeypatch):
    in_small_parts(monkeypatch)
    with closing(sqlite3.connect(":memory:")) as base:
        pd.DataFrame(X, columns=list("abc")).to_sql("t", base, index=False)
        cursor, query = base.cursor(), "select * from t"
        for source in lambda: pd.read_sql(query, base, chunksize=100), lambda: cursor.execute(query):
            fit = quiet_fit(mixture(), source, init_labels=LABELS)
            assert fit.columns == tuple("abc")
            assert_close(fit.params, BEST, atol=1e-4)
            assert (fit.predict(source) == LABELS).all()
        holed = fit.log_prob(base.execute("select c, null as b, a from t"))
        assert_close(holed, fit.log_prob(X * [1, np.nan, 1]))
        assert_close(HMM.log_prob(base.execute(query)), HMM.log_prob(X))
