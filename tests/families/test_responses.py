"""Every response of `Regression`, offsets, shared coefficients and coded covariates, against other fits."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import latentmix as lm
from tests.helpers import KEY, assert_close, quiet_fit, slow_except, warned_fit

RNG, N = np.random.default_rng(0), 400
TABLE = pd.DataFrame(
    {
        "dose": RNG.normal(5, 2, N),
        "site": RNG.choice(["north", "east", "west"], N),
        "log_hours": np.log(RNG.uniform(1, 20, N)),
        "trials": RNG.integers(1, 30, N),
    }
)
DESIGN = np.c_[np.ones(N), TABLE["dose"], TABLE["site"] == "north", TABLE["site"] == "west"]
LINEAR, OFFSET, ON = DESIGN @ [-1, 0.2, 0.5, -0.4], TABLE["log_hours"].to_numpy(), ["dose", "site"]
MEANS, LABELS = np.exp(LINEAR + OFFSET), RNG.integers(0, 2, N)
SUCCESSES = RNG.binomial(TABLE["trials"], special.expit(LINEAR))


def single(family, y, **options):
    model = lm.Mixture(lm.Regression(family, ON, **options), 1)
    return lm.fit(KEY, model, y, covariates=TABLE, restarts=1)


def gaussian():
    y = RNG.normal(LINEAR + OFFSET)
    known = sm.OLS(y - OFFSET, DESIGN).fit()
    return single(lm.Gaussian(), y, offset="log_hours"), known.params, known.llf, 5


def student():
    y = LINEAR + RNG.standard_t(3, N)
    best = optimize.minimize(
        lambda p: -stats.t.logpdf(y, np.exp(p[4]), DESIGN @ p[:4], np.exp(p[5])).sum(), [0, 0, 0, 0, 1, 0]
    )
    return single(lm.StudentT(), y), best.x[:4], -best.fun, 6


def negative_binomial():
    y = RNG.poisson(MEANS * RNG.gamma(2, 0.5, N))
    known = sm.NegativeBinomial(y, DESIGN, offset=OFFSET).fit(disp=False, method="newton")
    return single(lm.NegativeBinomial(), y, offset="log_hours"), known.params[:4], known.llf, 5


def gamma():
    y = MEANS * RNG.gamma(3, 1 / 3, N)
    known = sm.GLM(y, DESIGN, sm.families.Gamma(sm.families.links.Log()), offset=OFFSET).fit()
    best = optimize.minimize_scalar(lambda a: -stats.gamma.logpdf(y, a, 0, known.mu / a).sum(), bounds=(1, 9))
    return single(lm.GammaFamily(), y, offset="log_hours"), known.params, -best.fun, 5


def binomial():
    known = sm.GLM(np.c_[SUCCESSES, TABLE["trials"] - SUCCESSES], DESIGN, sm.families.Binomial()).fit()
    return single(lm.Binomial(trials_on="trials"), SUCCESSES), known.params, known.llf, 4


def categorical():
    y = 1 + np.argmax(RNG.gumbel(size=(N, 3)) + np.outer(LINEAR, [0, 1, -1]), axis=1)
    known = sm.MNLogit(y, DESIGN).fit(disp=False)
    return single(lm.Categorical(), y), np.r_[np.zeros((2, 4)), known.params.T], known.llf, 8


@pytest.mark.parametrize(
    "case", slow_except([binomial], [gaussian, student, negative_binomial, gamma, binomial, categorical])
)
def test_one_component_is_the_maximum_likelihood_regression(case):
    fit, coefficients, log_likelihood, n_parameters = case()
    own = fit.params.components
    found = np.concatenate([own.intercepts[0, 0][..., None], own.coefficients[0, 0]], axis=-1)
    assert_close(found, coefficients, 0, 3e-3)
    assert_close(fit.log_likelihood, log_likelihood, 0, 0.01)
    assert fit.n_parameters == n_parameters


@pytest.mark.parametrize("shared", slow_except(["site"], ["site", "intercepts", "coefficients"]))
def test_shared_coefficients_with_known_labels_are_one_regression_with_interactions(shared):
    y = RNG.poisson(MEANS * np.exp(LABELS * TABLE["dose"] / 10))
    model = lm.Mixture(lm.Regression(lm.Poisson(), ON, shared=shared, offset="log_hours"), 2)
    fit = lm.fit(KEY, model, y, covariates=TABLE, labels=LABELS, restarts=1)
    formula = {"site": "g * dose + site", "intercepts": "g:dose + dose + site + g:n + g:w"}.get(
        shared, "g + dose + site"
    )
    frame = TABLE.assign(y=y, g=LABELS, n=DESIGN[:, 2], w=DESIGN[:, 3])
    known = smf.poisson(f"y ~ {formula}", frame, offset=OFFSET).fit(disp=False)
    assert_close(fit.log_likelihood, known.llf + np.log(np.bincount(LABELS) / N)[LABELS].sum(), 0, 0.01)
    assert fit.n_parameters == len(known.params) + 1
    own = fit.params.components
    same = own.intercepts if shared == "intercepts" else own.coefficients[:, 0, 1:]
    assert np.array_equal(same[0], same[1])


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["tied", "spherical", "EEI", "full"])
def test_no_step_improves_on_shared_slopes_with_correlated_noise_and_gaps(covariance):
    noise = RNG.normal(size=(N, 2))
    y = (
        np.c_[LINEAR, -LINEAR]
        + 6 * LABELS[:, None]
        + np.where(LABELS[:, None], noise @ [[1, 0.9], [0, 0.4]], noise)
    )
    y[::7, 0] = y[3::7, 1] = np.nan
    model = lm.Mixture(lm.Regression(lm.Gaussian(covariance), ON, shared="dose"), 2)
    fit = lm.fit(KEY, model, y, covariates=TABLE, init_labels=LABELS, method=lm.EM(), tol=1e-9)
    assert (np.diff(fit.trace) > -1e-3).all()
    weights, own = jax.tree.map(np.float64, fit.params)
    given = own.covariances
    matrices = np.broadcast_to(
        given if covariance in ("tied", "full") else given.reshape(2, -1, 1) * np.eye(2), (2, 2, 2)
    )

    def log_likelihood(step):
        slopes = (
            own.coefficients
            + np.array([1, 0, 0]) * step[:2, None]
            + np.array([0, 1, 0]) * step[2:6].reshape(2, 2, 1)
        )
        residuals = y - own.intercepts[:, None] - np.einsum("kdp,np->knd", slopes, DESIGN[:, 1:])
        logs = np.zeros((2, N))
        for seen in [True, True], [True, False], [False, True]:
            rows = (~np.isnan(y) == seen).all(1)
            for j in range(2):
                scale = np.exp(step[6]) * matrices[j][np.ix_(seen, seen)]
                logs[j, rows] = stats.multivariate_normal.logpdf(residuals[j][np.ix_(rows, seen)], cov=scale)
        return special.logsumexp(logs + np.log(weights)[:, None], axis=0).sum()

    assert_close(fit.log_likelihood, log_likelihood(np.zeros(7)), 0, 0.01)
    assert -optimize.minimize(lambda step: -log_likelihood(step), np.zeros(7)).fun < fit.log_likelihood + 0.01


@pytest.fixture(scope="module")
def coded():
    return single(lm.Binomial(trials_on="trials"), SUCCESSES)


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.sampled_from(["category", "string", "object"]), st.permutations(list(TABLE)), st.booleans())
def test_a_table_gives_the_same_fit_however_it_is_held(coded, dtype, order, as_polars):
    table = TABLE[order].astype({"site": dtype}).assign(unused=pd.NaT, sparse=np.nan)
    table = pl.DataFrame(TABLE[order].to_dict("list")) if as_polars else table
    assert_close(lm.fit(KEY, coded.model, SUCCESSES, covariates=table, restarts=1).params, coded.params, 1e-4)
    assert_close(coded.log_prob(SUCCESSES, covariates=table).sum(), coded.log_likelihood)


def test_new_rows_take_the_fitted_levels_and_categoricals_of_numbers_are_levels(coded):
    west = (TABLE["site"] == "west").to_numpy()
    whole = coded.log_prob(SUCCESSES, covariates=TABLE)
    assert_close(coded.log_prob(SUCCESSES[west], covariates=TABLE[west]), whole[west])
    with pytest.raises(ValueError, match=r"'south' at row 0, column 'site', which is not among those fitted"):
        coded.log_prob(SUCCESSES, covariates=TABLE.assign(site="south"))
    numbers = pd.Categorical(TABLE["site"].map({"east": 1, "north": 2, "west": 7}), [1, 2, 5, 7])
    fit = lm.fit(KEY, coded.model, SUCCESSES, covariates=TABLE.assign(site=numbers), restarts=1)
    assert_close(fit.params, coded.params, 1e-4)
    assert "site=7" in repr(fit)


@pytest.mark.slow
def test_text_covariates_go_through_streams_selection_and_the_bootstrap(coded):
    chunks = [SUCCESSES[:150, None], SUCCESSES[150:, None]]
    streamed = lm.fit(KEY, coded.model, lambda: iter(chunks), covariates=TABLE, restarts=1)
    assert_close(streamed.params, coded.params, 1e-3, 1e-3)
    assert_close(coded.log_prob(lambda: iter(chunks), covariates=TABLE).sum(), coded.log_likelihood)
    plain = lm.Mixture(lm.Regression(lm.Binomial(trials_on="trials"), "dose"), 1)
    chosen = lm.select(KEY, [plain, coded.model], SUCCESSES, "cv", covariates=TABLE, restarts=1)
    assert chosen.table["rank"] == [2, 1]
    assert "site=west" in repr(chosen.best)
    errors = lm.bootstrap(KEY, coded, SUCCESSES, covariates=TABLE).standard_errors
    assert_close(errors, lm.standard_errors(coded, SUCCESSES, covariates=TABLE), 0.2, 1e-6)


@pytest.mark.parametrize("kind", slow_except(["level"], ["level", "threshold", "membership", "none"]))
def test_separation_is_named_and_gives_no_nan(kind):
    y = 1.0 * (np.random.default_rng(1).logistic(size=N) < 4 * LINEAR)
    model, options = lm.Mixture(lm.Regression(lm.Bernoulli(), ON), 1), {}
    if kind == "level":
        y[TABLE["site"] == "west"] = 0
    elif kind == "threshold":
        y = 1.0 * (TABLE["dose"] > 5)
    elif kind == "membership":
        model, options = lm.Mixture(lm.Gaussian(), 2, weights_on=ON), {"init_labels": 1 * (TABLE["dose"] > 5)}
        y = RNG.normal(10.0 * (TABLE["dose"] > 5))
    fit, warnings = warned_fit(model, y, covariates=TABLE, restarts=1, **options)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fit.params))
    if kind == "none":
        assert not warnings
        return
    name = "site" if kind == "level" else "dose"
    assert "separation" in warnings
    assert name in warnings


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: single(lm.GammaFamily(), 0 * MEANS), r"whether a value is zero by lm\.Regression"),
        (
            lambda: single(lm.Poisson(), np.where(DESIGN[:, 3], np.nan, SUCCESSES)),
            "site=west.*only where x is",
        ),
        (
            lambda: quiet_fit(lm.Mixture(lm.LinearRegression(), 1), TABLE[["dose"]], covariates=TABLE),
            "'dose' is the response itself",
        ),
        (
            lambda: quiet_fit(
                lm.Mixture(lm.LinearRegression(), 1), LINEAR, covariates=TABLE.assign(dose=DESIGN[:, 3])
            ),
            "level site=west of the covariates is determined",
        ),
        (lambda: lm.Regression(lm.VonMises()), "takes one of Gaussian, StudentT, Poisson"),
        (lambda: lm.Regression(lm.Gaussian("VEV")), "takes the covariance"),
        (lambda: lm.Regression(lm.Categorical(), offset=0), "every category alike"),
        (lambda: single(lm.Poisson(), SUCCESSES, offset="site"), "offset needs numbers.*'site'"),
        (lambda: single(lm.Poisson(), SUCCESSES, shared="age"), "no column 'age'"),
        (lambda: quiet_fit(lm.Mixture(lm.Poisson(), 2), SUCCESSES, covariates=TABLE), "weights_on="),
        (
            lambda: quiet_fit(lm.Mixture(lm.Poisson(), 2), SUCCESSES, lengths=[N]),
            "share a component.*groups=",
        ),
        (
            lambda: quiet_fit(
                lm.Mixture(lm.LinearRegression(), 1), LINEAR, covariates=TABLE.assign(w=DESIGN[:, 3])
            ),
            "column 'w' is determined by those before it",
        ),
        (
            lambda: quiet_fit(
                lm.Mixture(lm.LinearRegression(), 1), LINEAR, covariates=TABLE.shift()[["site"]]
            ),
            "row 0, column 'site'.*cannot be missing",
        ),
    ],
)
def test_what_cannot_work_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_levels_that_are_numbers_are_read_as_themselves_from_an_array():
    table = TABLE[["dose"]].assign(arm=pd.Categorical(LABELS + (LINEAR > 0), [2, 0, 1]))
    y = np.random.default_rng(0).normal(LINEAR + 3 * LABELS)
    fit = lm.fit(KEY, lm.Mixture(lm.LinearRegression(), 1), y, covariates=table, restarts=1)
    known = smf.ols("y ~ dose + arm", table.assign(y=y)).fit()
    for covariates in table, table.to_numpy(float), table.astype(float):
        assert_close(fit.log_prob(y, covariates=covariates).sum(), known.llf)
        assert_close(
            lm.fitted_values(fit, y, covariates=covariates)[:, 0], known.fittedvalues.values, 1e-3, 1e-3
        )
    assert_close(fit.model.log_prob(fit.params, y, covariates=table.to_numpy(float)).sum(), known.llf)
    with pytest.raises(ValueError, match="none of its levels"):
        fit.log_prob(y, covariates=table.to_numpy(float) + 1)
