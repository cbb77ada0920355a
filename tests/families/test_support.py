"""What each family refuses, and how it says so."""

import jax
import numpy as np
import pandas as pd
import pytest

import latentmix as lm
from tests.cases import CASES
from tests.helpers import KEY, assert_close, quiet_fit, warned_fit

BITS = np.random.default_rng(0).integers(2, size=(200, 4)).astype(float)


def with_cell(value, column=2):
    x = BITS.copy()
    x[:, 0] = 1
    x[5, column] = value
    return x


@pytest.mark.parametrize(
    ("family", "x", "message"),
    [
        (lm.Bernoulli(), with_cell(2), "the value 2 at row 5, column 2; Bernoulli"),
        (
            lm.Bernoulli(),
            pd.DataFrame(with_cell(0.5), columns=list("abcd")),
            r"0.5 at row 5, column 'c'",
        ),
        (
            lm.Bernoulli(),
            pd.DataFrame({"a": BITS[:, 0], "b": "yes"}),
            "only the category 'yes' in column 'b'",
        ),
        (lm.Poisson(), with_cell(-1), "the value -1 at row 5, column 2; Poisson"),
        (lm.Poisson(), jax.numpy.asarray(with_cell(1.5)), "the value 1.5 at row 5, column 2"),
        (lm.Multinomial(), with_cell(-3), "the value -3 at row 5, column 2; Multinomial"),
        (lm.Multinomial(), with_cell(np.nan), "missing .* row 5, column 2; Multinomial"),
        (lm.Multinomial(), BITS[:, 0], "two columns"),
        (lm.VonMisesFisher(), with_cell(np.nan), "missing .* row 5, column 2; VonMisesFisher"),
        (lm.VonMisesFisher(), with_cell(0, slice(None)), "the value 0 at row 5, column 0; .* zero vector"),
        (lm.Categorical(), with_cell(-1), "the value -1 at row 5, column 2; Categorical"),
        (lm.Categorical(2), with_cell(2), "the value 2 at row 5, column 2; .* no such category"),
        (lm.Categorical([2, 2]), BITS, "2 entries for 4 column"),
        (
            lm.Categorical(),
            np.c_[np.zeros(10**6), np.arange(10**6)],
            "value 10000 at row 10000, column 1.*identifier",
        ),
        (lm.Categorical(), np.c_[BITS, np.arange(200)], "column 4, so it is an identifier"),
        (lm.LinearRegression(), BITS, "needs covariates"),
        (lm.Gaussian(lm.LowRank(4)), BITS, "rank must be under the 4"),
        (lm.Gaussian(min_variance=[1, 2]), BITS, r"min_variance must .* \(4,\)"),
        (lm.Gaussian(prior=lm.NormalInverseWishart(dof=3)), BITS, "dof must be above 3"),
        (lm.Bernoulli(lm.Beta([1, 2], 1)), BITS, "the prior's a"),
        (
            lm.Product([([0, 1], lm.Gaussian()), ([3, 2], lm.Bernoulli())]),
            with_cell(7),
            "7 at row 5, column 2",
        ),
        (lm.Product([([0, 1], lm.Gaussian()), (3, lm.Bernoulli())]), BITS, "0 families to column 2"),
        (lm.Product([(range(4), lm.Gaussian()), (-1, lm.Bernoulli())]), BITS, "2 families to column 3"),
        (lm.Product([(range(5), lm.Gaussian())]), BITS, "names column 4"),
    ],
)
def test_bad_data_is_named(family, x, message):
    with pytest.raises(ValueError, match=message):
        lm.fit(KEY, lm.Mixture(family, 2), x)


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        (with_cell(np.nan)[:, 1:], "covariates has a missing .* row 5, column 1"),
        (with_cell(1), "column 0 is constant"),
        (np.c_[BITS, 1 - BITS[:, 1]], "column 4 is determined by those before"),
        (BITS[:100], "covariates has 100 row"),
    ],
)
def test_bad_covariates_are_named(covariates, message):
    with pytest.raises(ValueError, match=message):
        lm.fit(KEY, lm.Mixture(lm.LinearRegression(), 2), np.arange(200), covariates=covariates)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: lm.Bernoulli(lm.Dirichlet(2)), TypeError, "lm.Beta"),
        (lambda: lm.Dirichlet(0), ValueError, "concentration must be above 0"),
        (lambda: lm.StudentT(df=-1), ValueError, "df must be above 0"),
        (lambda: lm.NormalInverseWishart(scale=[[1, 2], [2, 1]]), ValueError, "positive definite"),
        (lambda: lm.Gaussian("VEV", min_variance=1), ValueError, "NormalInverseWishart"),
        (lambda: lm.Gaussian(lm.LowRank(1), lm.NormalInverseWishart()), ValueError, "min_variance"),
        (lambda: lm.Mixture(lm.Gaussian(), 4, min_weight=0.25), ValueError, "under 0.25"),
        (lambda: lm.Mixture(lm.Gaussian(), 4, lm.Dirichlet([1, 2])), ValueError, r"shape \(4,\)"),
        (lambda: lm.Product([lm.Gaussian()]), TypeError, "pairs"),
        (lambda: lm.Product([([True, False], lm.Gaussian())]), TypeError, "positions"),
        (lambda: lm.Product([([0, [1]], lm.Gaussian())]), TypeError, "positions"),
        (lambda: lm.Product([(slice("a", "b"), lm.Gaussian())]), TypeError, "positions"),
        (lambda: lm.NormalInverseWishart(scale=[[1, 2], [3]]), ValueError, "scale is not rectangular"),
    ],
)
def test_bad_models_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.slow
def test_codes_that_never_occur_are_not_categories():
    x = CASES["categorical"].draw()[0]
    model = lm.Mixture(lm.Categorical(), 2)
    plain, sparse = lm.fit(KEY, model, x), lm.fit(KEY, model, 2 * x + 1)
    assert plain.n_parameters == sparse.n_parameters == 1 + 2 * 6
    assert sparse.log_likelihood == pytest.approx(float(plain.log_likelihood), abs=0.01)
    assert plain.model.family.n_categories == (2, 3, 3, 2)
    for unseen in 2, 5:
        with pytest.raises(ValueError, match=f"the value {unseen} at row 0, column 3; .* no such category"):
            sparse.predict([[1, 1, 1, unseen]])
    assert np.isnan(sparse.model.log_prob(sparse.params, [[1, 1, 1, 2], [1, 1, 1, 9]])).all()
    assert_close(jax.jit(lambda: sparse.predict(2 * x + 1))(), sparse.predict(2 * x + 1))


@pytest.mark.slow
def test_traced_categories_need_their_number_and_bad_ones_are_reported():
    def fit(family):
        return jax.jit(lambda x: lm.fit(KEY, lm.Mixture(family, 2), x, restarts=1))(with_cell(2))

    with pytest.raises(ValueError, match="n_categories"):
        fit(lm.Categorical())
    assert fit(lm.Categorical(2)).diagnostics.invalid_input


@pytest.mark.slow
def test_padding_in_a_traced_init_is_not_counted():
    case, model = CASES["categorical"], lm.Mixture(lm.Categorical(), 2)
    fit = jax.jit(lambda x, init: lm.fit(KEY, model, x, init=init))(case.draw()[0], case.params)
    assert fit.n_parameters == 1 + 2 * 6


@pytest.mark.parametrize("name", ["bernoulli", "categorical"])
@pytest.mark.parametrize("rows", [1, 100_000])
def test_the_pure_methods_give_nan_outside_the_support(name, rows):
    model, params, x = CASES[name].model, CASES[name].params, np.zeros((rows, 4))
    x[-1, 1:3] = 7, np.nan
    for score in model.log_prob, model.posterior, model.impute:
        assert np.flatnonzero(np.isnan(score(params, x)).reshape(rows, -1).any(1)).tolist() == [rows - 1]
    assert model.predict(params, x)[-1] == -1


def test_more_parameters_than_outcomes_warns():
    fit, text = warned_fit(lm.Mixture(lm.Bernoulli(), 2), BITS[:, :2])
    assert fit.diagnostics.overparameterized
    assert "more parameters" in text


def test_the_parts_of_a_product_unpack_as_they_were_given():
    pairs = [([0, 3], lm.Gaussian()), (slice(1, 3), lm.Poisson())]
    assert [tuple(part) for part in lm.Product(pairs).parts] == pairs


@pytest.mark.slow
def test_one_long_category_among_short_ones_takes_the_textbook_step():
    rng, sizes = np.random.default_rng(0), [150, *[2] * 12, 5]
    x, labels = rng.integers(sizes, size=(3000, len(sizes))), rng.integers(2, size=3000)
    model = lm.Mixture(lm.Categorical(), 2)
    start = quiet_fit(model, x, init_labels=labels, max_iter=0).params
    probs = np.float64(start.components.probs)
    joint = probs[:, np.arange(len(sizes)), x].prod(2).T * np.asarray(start.weights)
    resp = joint / joint.sum(1, keepdims=True)
    expected = np.einsum("nk,ndc->kdc", resp, np.eye(150)[x]) / resp.sum(0)[:, None, None]
    fit = quiet_fit(model, x, init=start, method=lm.EM(), max_iter=1)
    assert_close(model.log_prob(start, x), np.log(joint.sum(1)))
    assert_close(fit.params.components.probs, expected)
