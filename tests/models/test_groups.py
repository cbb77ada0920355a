"""Groups of rows and classes by name, against sums in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import latentmix as lm
from tests.helpers import KEY, assert_close, quiet_fit, slow_except

RNG = np.random.default_rng(0)
SIZES = RNG.integers(1, 9, 80)
OWNERS, AGES = np.repeat(np.arange(80), SIZES), RNG.normal(size=80)
CLASSES = 1 * (RNG.logistic(size=80) < AGES)
X = RNG.poisson(np.array([2.0, 5.0])[CLASSES][OWNERS]).astype(float)
X[[0, 11, 12]] = np.nan
IDS = np.array([f"patient {79 - number}" for number in OWNERS], object)
TABLE, SHUFFLE = pd.DataFrame({"age": AGES[OWNERS]}), RNG.permutation(len(X))
MODEL = lm.Mixture(lm.Poisson(), 2, weights_on="age")
GIVEN = {"groups": IDS, "covariates": TABLE}


def log_joint(params):
    (intercepts, slopes), (rates,) = jax.tree.map(np.float64, params)
    of_rows = np.nan_to_num(stats.poisson.logpmf(X[:, None], rates.T))
    totals = np.stack([np.bincount(OWNERS, own) for own in of_rows.T], 1)
    return totals + special.log_softmax(intercepts + AGES[:, None] * slopes.T, axis=1)


@pytest.fixture(scope="module")
def fit():
    return lm.fit(KEY, MODEL, X, init_labels=CLASSES[OWNERS], **GIVEN)


def test_a_group_shares_its_component_and_no_optimizer_does_better(fit):
    def log_likelihood(p):
        weights = lm.SoftmaxParams(np.array([0, p[0]]), np.array([[0], [p[1]]]))
        return special.logsumexp(log_joint((weights, (p[2:, None],))), 1).sum()

    best = optimize.minimize(lambda p: -log_likelihood(p), [0, 1, 2, 5])
    assert_close(fit.log_likelihood, -best.fun, 0, 0.005)
    assert_close(fit.log_prob(X, **GIVEN), special.logsumexp(log_joint(fit.params), 1), 1e-5, 1e-4)
    posterior = special.softmax(log_joint(fit.params), 1)[OWNERS]
    assert_close(fit.posterior(X, **GIVEN), posterior, 0, 1e-4)
    assert np.array_equal(fit.predict(X, **GIVEN), posterior.argmax(1))
    assert_close(fit.impute(X, **GIVEN)[[0, 11]], (posterior @ fit.params.components.rates)[[0, 11], 0], 1e-4)
    observed = len(np.unique(OWNERS[~np.isnan(X)]))
    assert_close(fit.bic, 2 * best.fun + 4 * np.log(observed), 0, 0.02)


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.sampled_from([list, np.array, pd.Series, pd.Categorical]))
def test_the_order_of_the_rows_and_the_type_of_the_ids_change_nothing(fit, seed, kind):
    order = np.random.default_rng(seed).permutation(len(X))
    given = {"groups": kind(list(IDS[order])), "covariates": TABLE.iloc[order].reset_index(drop=True)}
    again = lm.fit(KEY, MODEL, X[order], init_labels=CLASSES[OWNERS][order], **given)
    assert_close(again.params, fit.params, 2e-3, 2e-3)
    assert_close(fit.posterior(X[order], **given), np.asarray(fit.posterior(X, **GIVEN))[order])


@pytest.mark.slow
def test_a_weight_counts_a_group_twice_however_it_is_given(fit):
    weights = 1 + (np.arange(80) < 30)
    rows = np.r_[np.arange(len(X)), np.flatnonzero(OWNERS < 30)]
    ids = np.r_[OWNERS, 100 + OWNERS[OWNERS < 30]]
    doubled = lm.fit(KEY, MODEL, X[rows], init=fit.params, groups=ids, covariates=TABLE.iloc[rows])
    by_id = pd.Series(weights[OWNERS]).groupby(IDS).first()
    for own in weights, weights[OWNERS], by_id, by_id.to_dict():
        weighted = lm.fit(KEY, MODEL, X, init=fit.params, weights=own, **GIVEN)
        assert_close((weighted.params, weighted.bic), (doubled.params, doubled.bic), 2e-3, 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["optimizer", "minibatch", "jit", "steps", "update", "search", "stream"])
def test_every_way_to_fit_reaches_the_optimum(way, fit):
    start = quiet_fit(MODEL, X, init_labels=CLASSES[OWNERS], max_iter=0, **GIVEN).params
    half = SIZES[:40].sum()
    if way == "steps":
        params = start
        for _ in range(40):
            params = lm.m_step(fit.model, lm.e_step(fit.model, params, X, **GIVEN)[1])
    elif way == "jit":
        params = jax.jit(lambda x: lm.fit(KEY, MODEL, x, init=start, **GIVEN).params)(X)
    elif way == "update":
        first = quiet_fit(MODEL, X[:half], init=start, groups=IDS[:half], covariates=TABLE[:half])
        params = first.update(X[half:], groups=IDS[half:], covariates=TABLE[half:]).params
    elif way == "stream":
        chunks = [X[:100, None], X[100:, None]]
        params = lm.fit(KEY, MODEL, lambda: iter(chunks), init=start, **GIVEN).params
        assert_close(fit.posterior(lambda: iter(chunks), **GIVEN), fit.posterior(X, **GIVEN))
    else:
        method = {"optimizer": lm.Gradient(optax.lbfgs()), "minibatch": lm.MinibatchEM(16)}.get(way)
        params = quiet_fit(MODEL, X, method=method, init=None if way == "search" else start, **GIVEN).params
    shortfall = fit.log_likelihood - special.logsumexp(log_joint(params), 1).sum()
    assert shortfall < (1.0 if way in ("minibatch", "update") else 0.01)


@pytest.mark.slow
def test_groups_are_the_units_of_folds_and_of_resampling(fit):
    given = {"groups": IDS[SHUFFLE], "covariates": TABLE.iloc[SHUFFLE]}
    exact = lm.standard_errors(fit, X[SHUFFLE], **given).components.rates
    for parametric in False, True:
        refits = lm.bootstrap(KEY, fit, X[SHUFFLE], parametric=parametric, **given)
        assert_close(refits.standard_errors.components.rates, exact, 0.25)
    models = [lm.Mixture(lm.Poisson(), k) for k in (1, 2)]
    chosen = lm.select(KEY, models, X[SHUFFLE], "cv", groups=IDS[SHUFFLE], restarts=2)
    assert chosen.best.model.k == 2
    assert chosen.table["objective"][1] - 8 < chosen.table["cv"][1] < chosen.table["objective"][1]


@pytest.mark.parametrize(
    "model", slow_except([], [lm.LinearGaussianSSM(1), lm.HMM(lm.Poisson(), 2)]), ids=repr
)
def test_for_a_model_of_sequences_a_group_is_one(model):
    # The groups are interleaved, and each keeps the order of its own rows.
    order = np.argsort(np.arange(len(X)) - (np.cumsum(SIZES) - SIZES)[OWNERS], stable=True)
    known = quiet_fit(model, X, lengths=SIZES, restarts=1, max_iter=20)
    fit = quiet_fit(model, X[order], groups=IDS[order], restarts=1, max_iter=20)
    assert_close(fit.params, known.params)
    assert_close(fit.log_prob(X[order], groups=IDS[order]), known.log_prob(X, lengths=SIZES))
    for member in "predict", "impute":
        whole = np.asarray(getattr(known, member)(X, lengths=SIZES))
        assert_close(getattr(fit, member)(X[order], groups=IDS[order]), whole[order])


@pytest.mark.parametrize("kind", [list, pd.Series, lambda own: pd.Series(own, dtype="category")])
def test_classes_by_name_come_back_under_their_names(kind):
    x, codes = np.nan_to_num(X), np.where(OWNERS % 3, CLASSES[OWNERS], -1)
    model, names = lm.Mixture(lm.Poisson(), 2), np.array(["calm", "restless", None], object)
    fit, known = (lm.fit(KEY, model, x, labels=own, restarts=1) for own in (kind(list(names[codes])), codes))
    assert_close(fit.params, known.params)
    assert fit.classes == ("calm", "restless")
    assert fit.predict(x).tolist() == names[known.predict(x)].tolist()
    assert "restless" in repr(fit)
    only_one = fit.update(x[:2], labels=["restless"] * 2)
    assert_close(only_one.params, known.update(x[:2], labels=[1, 1]).params)


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["bic", "cv"])
def test_labels_by_name_go_through_select_and_bootstrap(criterion):
    names = np.array(["calm", "restless", None], object)[np.where(OWNERS % 3, CLASSES[OWNERS], -1)]
    models, given = [lm.Mixture(lm.Poisson(), k) for k in (1, 2)], {"labels": names, "groups": IDS}
    chosen, known = (
        lm.select(KEY, models, X, criterion, restarts=1, **given),
        quiet_fit(models[1], X, **given),
    )
    assert chosen.table["status"][0].startswith("failed: labels has 2 classes")
    assert chosen.best.classes == ("calm", "restless")
    assert_close((chosen.best.params, chosen.table["bic"][1]), (known.params, float(known.bic)), 1e-3)
    errors = lm.bootstrap(KEY, known, X, **given).standard_errors
    assert_close(errors, lm.standard_errors(known, X, **given), 0.35, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": IDS[1:]}, f"groups has {len(X) - 1} id"),
        ({"groups": [None, *IDS[1:]]}, "groups is missing at row 0"),
        ({"groups": "id"}, "one id for each row"),
        ({"lengths": SIZES}, "pass only one"),
        ({"weights": np.arange(len(X))}, "weights differ within the group 'patient 79'"),
        ({"labels": np.arange(len(X)) % 2}, "labels differ within a group"),
        ({"labels": IDS}, "labels has 80 classes"),
        ({"covariates": pd.DataFrame({"age": np.arange(len(X))})}, "'age' varies within a group"),
    ],
)
def test_what_cannot_work_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lm.fit(KEY, MODEL, X, **GIVEN | options)


def test_groups_are_not_left_out_or_scattered_in_silence(fit):
    with pytest.raises(ValueError, match="fitted with groups"):
        lm.standard_errors(fit, X, covariates=TABLE)
    with pytest.raises(ValueError, match="fitted with groups"):
        fit.update(X, covariates=TABLE)
    for resample in lm.bootstrap, lm.stability:
        with pytest.raises(ValueError, match="fitted with groups"):
            resample(KEY, fit, X, covariates=TABLE)
    with pytest.raises(ValueError, match="sort them by group"):
        lm.fit(KEY, MODEL, lambda: iter([X[:, None]]), groups=IDS[SHUFFLE], covariates=TABLE)
    with pytest.raises(ValueError, match="groups are not used by KMeans"):
        lm.fit(KEY, lm.KMeans(2), X, groups=IDS)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda ids: fit.log_prob(X, groups=ids, covariates=TABLE))(jnp.asarray(OWNERS))
