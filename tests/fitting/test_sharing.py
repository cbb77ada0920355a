"""Calls that differ in a size share their programs, and give what they would give alone."""

import itertools
import warnings

import jax
import numpy as np
import pytest

import latentmix as lm
from latentmix.analysis import refitting
from latentmix.families.gaussian.spectra import CODES
from latentmix.fitting import driver
from tests.cases import CASES, CONDITIONED
from tests.helpers import KEY, assert_close, clusters, mixture, quiet_fit, slow_except
from tests.storage.cases import FITS

pytestmark = pytest.mark.thorough

X = clusters(gap=3.0, rows=120)[0] * [1, 2, 0.5]
COUNTS = np.round(np.exp(X / 4))
COVARIATES = {"covariates": X[:, :1]}


def test_a_loop_over_k_and_rows_compiles_once(compilations):
    quiet_fit(mixture("diag", 3), X)
    compilations.clear()
    for k, rows in (1, 120), (2, 70), (4, 100):
        fit = quiet_fit(mixture("diag", k), X[:rows])
        assert fit.model == mixture("diag", k)
        assert fit.params.components.covariances.shape == (k, 3)
    assert compilations == []


@pytest.mark.parametrize(
    "codes", [CODES[:6], pytest.param(CODES[7:13], marks=pytest.mark.slow)], ids=" ".join
)
def test_like_covariance_structures_compile_once(codes, compilations):
    quiet_fit(mixture(codes[0]), X)
    compilations.clear()
    for code in codes[1:]:
        assert quiet_fit(mixture(code), X).model.family.covariance == code
    assert compilations == []


def test_sequences_of_other_lengths_compile_once(compilations):
    model = lm.HMM(lm.Poisson(), 3)
    quiet_fit(model, COUNTS, lengths=[30] * 4, restarts=1)
    compilations.clear()
    quiet_fit(model, COUNTS[:80], lengths=[20, 31, 29], restarts=1)
    quiet_fit(lm.HMM(lm.Poisson(), 2), COUNTS[:90], lengths=[25, 25, 32, 8], restarts=1)
    assert compilations == []


PRIOR = lm.Gaussian("tied", prior=lm.NormalInverseWishart())
STAND_INS = {
    **{code: (mixture(code), X, {}) for code in CODES},
    "seven": (mixture("EII", 7), X, {}),
    "k-means": (lm.KMeans(3), X, {}),
    "priors": (lm.Mixture(PRIOR, 3, lm.Dirichlet(3.0), min_weight=0.05), X, {}),
    "chain": (lm.HMM(lm.Poisson(), 3, None, lm.Dirichlet(2.0), lm.Dirichlet(3.0)), COUNTS, {}),
    "weights on": (lm.Mixture(lm.Poisson(), 3, weights_on=[0]), COUNTS, COVARIATES),
    **{name: (CASES[name].model, None, None) for name in CASES},
}


@pytest.mark.parametrize("name", slow_except(["VII", "k-means"], STAND_INS))
def test_a_shared_form_draws_the_same_starts_and_takes_the_same_steps(name, monkeypatch):
    model, x, options = STAND_INS[name]
    if x is None:
        x, _, options = CASES[name].draw(rows=128)
    options = options | {"restarts": 4, "method": lm.EM(), "max_iter": 6, "tol": 0}
    shared = quiet_fit(model, x, **options)
    monkeypatch.setattr(driver, "_shared_k", lambda *_: None)
    alone = quiet_fit(model, x, **options)
    assert_close(shared.restart_objectives, alone.restart_objectives, rtol=1e-4)
    assert jax.tree.structure(shared) == jax.tree.structure(alone)
    assert jax.tree.map(np.shape, shared.params) == jax.tree.map(np.shape, alone.params)
    if shared.restart_objectives.argmax() == alone.restart_objectives.argmax():
        assert_close(shared.params, alone.params, 5e-3, 5e-3)


@pytest.mark.parametrize(
    "model", slow_except([mixture("VII")], [mixture("VII"), lm.HMM(lm.Gaussian("VEI"), 3)])
)
def test_a_checkpoint_of_a_shared_form_has_the_models_own_shapes_and_resumes(model, tmp_path):
    state = next(itertools.islice(lm.iterate(KEY, model, X, restarts=2), 3, None))
    whole = quiet_fit(model, X, restarts=2)
    lm.save(tmp_path / "state.npz", state)
    loaded = lm.load(tmp_path / "state.npz")
    assert jax.tree.map(np.shape, state.params) == jax.tree.map(np.shape, whole.params)
    assert_close(loaded.params, state.params)
    assert_close(quiet_fit(model, X, restarts=2, resume=loaded).params, whole.params, 0, 0)
    # As if the driver's own records had changed since.
    extra = loaded._position.extra
    outdated = extra._replace(layout=(*extra.layout[:-1], "runs.renamed"))
    loaded = loaded._replace(_position=loaded._position._replace(extra=outdated))
    assert_close(quiet_fit(model, X, restarts=2, resume=loaded).objective, whole.objective, rtol=1e-4)


def test_a_users_method_sees_the_models_own_shapes():
    shapes = set()

    class Watching(lm.Method):
        def step(self, problem, params, state):
            shapes.add((params.weights.shape, params.components.covariances.shape))
            return problem.m_step(problem.e_step(params)[1]), state

    quiet_fit(mixture("spherical", 2), X, method=Watching(), restarts=1)
    assert shapes == {((2,), (2,))}


def test_minibatches_take_the_models_own_steps(monkeypatch):
    options = {"method": lm.MinibatchEM(16), "restarts": 1, "max_iter": 3}
    fit = quiet_fit(mixture("diag", 5), X, **options)
    monkeypatch.setattr(driver, "_shared_k", lambda *_: None)
    assert_close(fit.params, quiet_fit(mixture("diag", 5), X, **options).params)


def test_padding_does_not_change_a_bootstrap(monkeypatch):
    x = clusters(rows=90)[0]
    fit = lm.fit(KEY, mixture("spherical"), x)
    padded = lm.bootstrap(KEY, fit, x, n=8)
    monkeypatch.setattr(refitting, "with_spare_rows", lambda model, data, restarts: data)
    monkeypatch.setattr(refitting, "can_be_padded", lambda *_: False)
    assert_close(padded.params, lm.bootstrap(KEY, fit, x, n=8).params, 1e-4, 1e-4)


def test_bootstraps_of_other_sizes_compile_once(compilations):
    def errors(k, rows, n):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", lm.FitWarning)
            fit = lm.fit(KEY, lm.Mixture(lm.Poisson(), k), COUNTS[:rows], restarts=1)
            return lm.bootstrap(KEY, fit, COUNTS[:rows], n=n).standard_errors

    errors(3, 120, 40)
    compilations.clear()
    assert errors(2, 90, 50).components.rates.shape == (2, 3)
    assert "jit(_refit)" not in compilations


def answers(fit, case, rows, as_array):
    """Of every member that scores rows."""
    x = case.x[:rows]
    x = as_array(x) if isinstance(x, np.ndarray) else x
    options = {name: value[:rows] for name, value in case.extra.items() if name == "covariates"}
    if fit.model._inputs.documents:
        return [member(x) for member in (fit.log_prob, fit.posterior, fit.predict, fit.perplexity)]
    members = [fit.predict, fit.posterior, *[fit.entropy] * bool(fit.model._components)]
    if fit.model._density:
        members += [fit.log_prob] if fit.model._inputs.lags else [fit.log_prob, fit.impute]
    if fit.model._inputs.is_sequential:
        options["lengths"] = [rows - 20, 20]
        ahead = {"future_covariates": options["covariates"][:4]} if "covariates" in options else {}
        members += [fit.filter, lambda x, **own: fit.forecast(x, 2, **own, **ahead)]
        members += [lambda x, **own: fit.sample_posterior(KEY, x, 2, **own)]
    if isinstance(fit.model, lm.ItemResponse):
        members += [fit.abilities]
    if isinstance(fit.model, lm.VAE):
        members += [lambda x: fit.decode(fit.predict(x))]
    return [member(x, **options) for member in members]


@pytest.mark.parametrize("name", slow_except(["gaussian", "hmm", "lda"], FITS))
def test_scoring_compiles_nothing_for_another_size_in_a_bucket(name, compilations):
    case = FITS[name]
    fit = case.fit()
    answers(fit, case, 50, np.asarray)
    compilations.clear()
    for rows, as_array in (49, np.asarray), (41, jax.device_put), (37, np.asarray):
        assert len(answers(fit, case, rows, as_array)[0]) == rows
    assert compilations == []


@pytest.mark.parametrize("name", slow_except(["full"], CONDITIONED))
def test_a_new_pattern_of_gaps_compiles_nothing(name, compilations):
    case, (x, _, options) = CASES[name], CASES[name].draw(rows=1)

    def answer(known):
        case.model.impute(case.params, np.where(np.isin(range(4), known), x, np.nan), **options)
        return case.model.conditional(case.params, {column: x[0, column] for column in known}, **options)

    answer([0, 1])
    compilations.clear()
    # Of a product, these leave parts of the same sizes.
    for known in [[3, 1]] if name == "product" else [[2, 3], [0, 2], [1, 3]]:
        answer(known)
    assert compilations == []
