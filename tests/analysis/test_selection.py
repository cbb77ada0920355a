"""Choosing among models."""

import time

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.metrics import silhouette_samples

import latentmix as lm
from latentmix.analysis import selection
from latentmix.analysis.criteria import draw_folds
from latentmix.analysis.dataset import Dataset
from tests import datasets
from tests.helpers import KEY, assert_close, clusters, log_joint, mixture, quiet_fit, slow_except

pytestmark = pytest.mark.filterwarnings("ignore:only one of")
X, LABELS = clusters(gap=4)
SWEEP = [mixture("diag", k) for k in range(1, 6)]


def by_index(selection, column):
    return selection.table.to_frame().sort_values("index")[column].to_numpy()


def test_the_criteria_match_their_formulas():
    chosen = {name: lm.select(KEY, iter(SWEEP), X, name) for name in ("bic", "aic", "icl")}
    for name, result in chosen.items():
        fit = result.fits[2]
        joint = log_joint("diag", fit.params, X)
        deviance, entropy = (
            -2 * special.logsumexp(joint, 1).sum(),
            special.entr(special.softmax(joint, 1)).sum(),
        )
        bic = deviance + 20 * np.log(600)
        expected = {"bic": bic, "aic": deviance + 40, "icl": bic + 2 * entropy}[name]
        assert_close(by_index(result, name)[2], expected)
    best = chosen["bic"].best
    assert best.model == SWEEP[2]
    assert_close(best.log_prob(X).sum(), best.log_likelihood)
    assert list(by_index(chosen["bic"], "n_parameters")) == [6, 13, 20, 27, 34]
    table = pd.DataFrame(chosen["bic"].table)
    assert table["k"].tolist() == [1, 2, 3, 4, 5]
    assert table["rank"].tolist() == table["bic"].rank().tolist()


def test_a_sweep_over_k_compiles_the_loop_once(compilations):
    models = [lm.Mixture(lm.Poisson(), k) for k in range(1, 7)]
    lm.select(KEY, models, np.arange(77) % 2 * 30 + np.arange(77) % 5)
    assert compilations.count("jit(run_steps)") == 1


def test_no_model_begins_after_an_interruption(monkeypatch):
    begun = []

    def enter(contest, model, rounds):
        begun.append(model)
        if len(begun) == 1:
            raise KeyboardInterrupt
        time.sleep(0.2)

    monkeypatch.setattr(selection._Contest, "enter", enter)
    with pytest.raises(KeyboardInterrupt):
        lm.select(KEY, [mixture(code, k) for code in ("VVV", "EEE", "VVI", "VEV") for k in range(1, 30)], X)
    assert len(begun) < 29


PRIOR = lm.Gaussian("tied", prior=lm.NormalInverseWishart())
PADDED = {
    "k-means": (lm.KMeans, "silhouette"),
    "priors": (lambda k: lm.Mixture(PRIOR, k, lm.Dirichlet(3.0), min_weight=0.05), "bic"),
    "axes": (lambda k: lm.Mixture(lm.StudentT("EVE", df=5), k), "bic"),
    "chain": (lambda k: lm.HMM(PRIOR, k, None, lm.Dirichlet(2.0), lm.Dirichlet(3.0)), "bic"),
    "variational": (lambda k: lm.Variational(mixture("tied", k)), "elbo"),
    "sticks": (lambda k: lm.Variational(lm.Mixture(lm.Gaussian("diag"), k, lm.StickBreaking(2.0))), "elbo"),
    "variational chain": (lambda k: lm.Variational(lm.HMM(lm.Gaussian("diag"), k)), "elbo"),
}


@pytest.mark.parametrize("name", slow_except(["k-means"], PADDED))
def test_a_padded_model_gives_the_fit_of_the_model_itself(name):
    make, criterion = PADDED[name]
    selection = lm.select(KEY, [make(3), make(5)], X, criterion)
    padded = selection.fits[0]
    own = quiet_fit(make(3), X, init=padded.params)
    assert selection.best is padded
    assert_close(padded.objective, own.objective, atol=0.01, rtol=0)
    assert_close(padded.params, own.params, rtol=0.02, atol=0.02)
    assert_close(padded.posterior(X), own.posterior(X), atol=0.01)
    assert padded._count() == own._count()


@pytest.mark.slow
def test_families_that_read_their_sizes_from_the_data_compete_with_others():
    inputs = np.random.default_rng(0).normal(size=(600, 1))
    models = [lm.Mixture(family, k) for family in (lm.Categorical(), lm.Bernoulli()) for k in (1, 2)]
    selection = lm.select(KEY, models, (X > 0) * 1, restarts=4)
    assert list(by_index(selection, "n_parameters")) == [3, 7, 3, 7]
    models = [lm.Mixture(family, 1) for family in (lm.Gaussian("diag"), lm.LinearRegression())]
    selection = lm.select(KEY, models, X, covariates=inputs, restarts=4)
    assert list(by_index(selection, "n_parameters")) == [6, 9]


@pytest.mark.slow
def test_cross_validation_scores_what_was_held_out():
    x = np.random.default_rng(0).poisson(4, 32)
    selection = lm.select(KEY, [lm.Mixture(lm.Poisson(), 1)], x, "cv", folds=32)
    assert_close(by_index(selection, "cv"), stats.poisson.logpmf(x, (x.sum() - x) / 31).sum())

    selection = lm.select(KEY, [lm.HMM(lm.Poisson(), 1)], x, "cv", folds=4)
    stretches = x.reshape(4, 8)
    rates = (x.sum() - stretches.sum(1, keepdims=True)) / 24
    assert_close(by_index(selection, "cv"), stats.poisson.logpmf(stretches, rates).sum())


def test_folds_deal_out_each_unit_of_weight_once():
    weights = np.array([100.0, 1, 2, 3, 1, 7])
    folds = draw_folds(np.random.default_rng(0), Dataset(np.zeros((6, 1)), weights, None, None), 4)
    assert (folds.sum(0) == weights).all()
    assert np.ptp(folds.sum(1)) <= 1


@pytest.mark.slow
def test_failed_and_degenerate_models_are_marked_and_passed_over():
    x = pd.DataFrame({"a": np.repeat([0.5, 1.5, 2.5], 20)})
    selection = lm.select(KEY, [lm.Mixture(lm.Poisson(), 2), mixture(k=3), mixture(k=1)], x)
    statuses = by_index(selection, "status")
    assert "column 'a'" in statuses[0]
    assert "collapsed" in statuses[1]
    assert (selection.best.model.k, selection.fits[0]) == (1, None)


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ([], {}, "from 1 to"),
        ([lm.KMeans(2)], {}, "use criterion='silhouette'"),
        ([lm.Variational(mixture())], {}, "use criterion='elbo'"),
        (SWEEP, {"criterion": "BIC"}, "must be one of"),
        ([lm.Mixture(lm.Poisson(), 2)], {}, "every model failed"),
        ([mixture(), lm.HMM(lm.Gaussian(), 2)], {}, "each kind"),
    ],
)
def test_bad_input_is_named(models, options, message):
    with pytest.raises(ValueError, match=message):
        lm.select(KEY, models, X, **options)


@pytest.mark.slow
def test_the_best_bic_is_at_least_that_of_mclust():
    models = [mixture(code, k) for code in ("EEE", "VVI") for k in range(1, 10)]
    assert lm.select(jax.random.key(1), models, datasets.faithful()).best.bic < 2314.3163 + 0.02


def test_the_silhouette_matches_scikit_learn_anywhere_and_with_weights():
    labels = np.where(np.arange(600) == 5, 7, LABELS)
    expected = silhouette_samples(X, labels)
    assert_close(lm.silhouette(X, labels), expected)
    assert_close(lm.silhouette((X + 1e8) * 1e30, labels), expected)

    assert_close(lm.silhouette(X, pd.Series(labels).astype(str)), expected)

    weights = np.arange(600) % 3
    rows = np.repeat(np.arange(600), weights)
    values = np.asarray(lm.silhouette(np.where(weights[:, None] > 0, X, np.nan), labels, weights=weights))
    assert_close(values[rows], silhouette_samples(X[rows], labels[rows]))
    with pytest.raises(ValueError, match="two clusters"):
        lm.silhouette(X, 0 * labels)


def test_the_printed_table_tells_products_with_many_columns_apart():
    names = [f"a long name for column {j}" for j in range(3)]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 3)), columns=names)
    models = [lm.Mixture(lm.Product([(names, lm.Gaussian(code))]), 1) for code in ("full", "diag")]
    text = str(lm.select(KEY, models, frame, restarts=1).table)
    assert "'full'" in text
    assert "'diag'" in text
