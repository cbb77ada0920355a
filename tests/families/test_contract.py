"""What every family must do. The data has gaps throughout, so that one program serves each family."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy.special import softmax

import latentmix as lm
from latentmix import plot
from tests.cases import CASES, NESTED, ROWS, matrix
from tests.helpers import KEY, assert_close, leaf_paths, quiet_fit, slow_except

every_family = pytest.mark.parametrize("name", slow_except(["t", "categorical", "poisson"], CASES))
WITHOUT_COVARIATES = [name for name, case in CASES.items() if not case.family._uses_covariates]


def comparable(params, order=(0, 1)):
    """In the given order, free of the sign of loadings and axes, and with 1 / df, which data tells."""

    def plain(node):
        if isinstance(node, lm.StudentTParams):
            return node.locations, plain(node.scales), 1 / node.df
        if isinstance(node, lm.LowRankCovariances):
            return np.array([matrix(lm.LowRankCovariances(*own)) for own in zip(*node, strict=True)])
        if isinstance(node, lm.WatsonParams):
            return node.axes[:, None] * node.axes[:, :, None], node.concentrations
        return node

    kinds = lm.StudentTParams, lm.LowRankCovariances, lm.WatsonParams
    params = jax.tree.map(lambda leaf: np.asarray(leaf)[list(order)], params)
    return jax.tree.map(plain, params, is_leaf=lambda node: isinstance(node, kinds))


@every_family
@pytest.mark.parametrize("missing", [0, 0.3])
def test_the_density_matches_scipy(name, missing):
    case = CASES[name]
    x, _, extra = case.draw(missing=missing)
    x, extra = x[:64], {key: value[:64] for key, value in extra.items()}
    assert_close(
        case.model.log_prob(case.params, x, **extra), case.log_prob(case.params, x, **extra), 1e-5, 1e-5
    )


@every_family
@given(seed=st.integers(0, 1000), missing=st.sampled_from([0.01, 0.3]))
def test_em_never_lowers_the_objective(name, seed, missing):
    case = CASES[name]
    x, _, extra = case.draw(missing=missing, seed=seed)
    fit = quiet_fit(case.model, x, jax.random.key(seed), restarts=4, max_iter=30, tol=0, **extra)
    # The terms of a log-density can cancel, and are rounded all the same.
    assert np.diff(fit.trace).min() > -2e-6 * max(abs(fit.objective), len(x))
    assert fit.objective == pytest.approx(float(fit.trace[-1]), rel=1e-5)


@every_family
def test_a_fit_is_a_maximum_of_the_observed_likelihood(name):
    """Along the line to other parameters, a small step either way loses. Mean filling would fail this."""
    case = CASES[name]
    x, _, extra = case.draw(missing=0.3)
    fit = lm.fit(KEY, case.model, x, restarts=4, tol=1e-9, **extra)
    order = np.argsort(fit.params.weights)
    fitted = jax.tree.map(lambda leaf: np.float64(leaf)[order], fit.params)
    leaves, structure = jax.tree.flatten(fitted)

    def total(index, step):
        moved = list(leaves)
        moved[index] = leaves[index] + step * (jax.tree.leaves(case.params)[index] - leaves[index])
        return np.float64(case.model.log_prob(structure.unflatten(moved), x, **extra)).sum()

    best = total(0, 0)
    assert fit.log_likelihood == pytest.approx(best, rel=1e-5)
    assert all(total(index, step) < best + 1e-3 for index in range(len(leaves)) for step in (-0.05, 0.05))


@every_family
def test_integer_weights_equal_repeated_rows(name):
    case = CASES[name]
    x, _, extra = case.draw(missing=0.1)
    weights = np.resize([0, 3, 1, 0], ROWS)
    repeated = {key: np.repeat(value, weights, 0) for key, value in {"x": x, **extra}.items()}
    x[weights == 0] = -np.inf
    weighted = lm.e_step(case.model, case.params, x, weights=weights, **extra)
    plain = lm.e_step(case.model, case.params, **repeated)
    assert weighted[0] == pytest.approx(float(plain[0]), rel=1e-5)
    assert_close(lm.m_step(case.model, weighted[1]), lm.m_step(case.model, plain[1]), 1e-4, 1e-5)


@every_family
@pytest.mark.slow
def test_sampled_data_recovers_its_parameters(name):
    """Half of the rows are complete, so that the kernels with and without gaps both take part."""
    case = CASES[name]
    x, labels, extra = case.draw(100_000, 0.2)
    x[::2] = case.draw(100_000)[0][::2]
    fit = lm.fit(KEY, case.model, x, **extra)
    order = np.argsort(fit.params.weights)
    assert_close(comparable(fit.params, order), comparable(case.params), 0.04, 0.04)
    assert (np.argsort(order)[fit.predict(x, **extra)] == labels).mean() > 0.8
    # The loop ran on the fast kernel, and the objective comes from the exact one.
    assert fit.objective == pytest.approx(float(fit.trace[-1]), rel=1e-5)
    # A log-normalizer rounds by about 1e-6 in every row, even where the rows' log-densities sum to zero.
    assert np.diff(fit.trace[: fit.n_iter + 1]).min(initial=0) > -2e-6 * max(abs(fit.objective), len(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("full", "diag", "t diag", "t low rank")]
)
def test_jit_and_vmap_equal_eager(name):
    case = CASES[name]
    draws = [case.draw(missing=missing, seed=seed) for seed, missing in enumerate([0, 0.2])]
    options = {"restarts": 4, "max_iter": 30, "tol": 0}
    arguments = [{"x": np.float32(x), **extra} for x, _, extra in draws]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *arguments)
    fits = jax.jit(jax.vmap(lambda given: lm.fit(KEY, case.model, **given, **options)))(batch)
    for index, own in enumerate(arguments):
        eager = quiet_fit(case.model, **own, **options)
        assert_close(fits.restart_objectives[index], eager.restart_objectives, 1e-4)
        assert fits.n_parameters == eager.n_parameters


@every_family
def test_the_posterior_of_an_empty_row_is_the_weights(name):
    case = CASES[name]
    x, _, extra = case.draw(missing=0.3)
    x, extra = x[:64].copy(), {key: value[:64] for key, value in extra.items()}
    x[0] = np.nan
    posterior = case.model.posterior(case.params, x, **extra)
    assert_close(posterior[0], case.params.weights)
    assert_close(posterior, softmax(case.log_joint(case.params, x, **extra), axis=1), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*WITHOUT_COVARIATES, *NESTED])
def test_every_use_of_a_family(name, tmp_path):
    """From the default call to a plot. The tests above and those of each model go deeper."""
    case, rng = (CASES | NESTED)[name], np.random.default_rng(1)
    model, (x, truth, _) = case.model, case.draw(missing=0.05)
    at_truth = float(np.sum(model.log_prob(case.params, x), dtype=float))

    chosen = lm.select(KEY, [model, lm.Mixture(case.family, 3)], x)
    fit = lm.align(chosen.best, case.params, x)
    assert fit.model.k == 2
    assert fit.converged
    # The noise's box is set by the rows, and is not the likeliest.
    assert at_truth - 20 * (name == "union") < fit.log_likelihood < at_truth + 2 * fit.n_parameters + 20
    assert (fit.predict(x) == truth).mean() > 0.85

    errors = lm.bootstrap(KEY, fit, x, n=32).standard_errors.weights
    assert_close(errors, np.full(2, np.sqrt(np.prod(case.params.weights) / ROWS)), 0.6, 0)
    filled = np.asarray(fit.impute(x))
    assert np.isfinite(filled).all()
    assert (filled == np.float32(x))[~np.isnan(x)].all()
    drawn = fit.log_prob(np.where(np.isnan(x), np.nan, fit.sample(KEY, ROWS)[0]))
    assert drawn.mean() == pytest.approx(float(fit.log_likelihood) / ROWS, abs=0.4)
    lm.save(tmp_path / "fit.npz", fit)
    assert (lm.load(tmp_path / "fit.npz").log_prob(x) == fit.log_prob(x)).all()
    assert len(plot.profiles(fit, ax=Figure().subplots()).lines) == 2
    if name not in ("bernoulli", "categorical"):
        assert plot.clusters(fit, x, ax=Figure().subplots()).collections

    # Weights, labels and a fixed parameter, wherever the rows are.
    held = leaf_paths(case.params)[1]
    labels, weights = np.where(rng.random(ROWS) < 0.1, truth, -1), rng.integers(0, 3, ROWS)
    options = {
        "init": case.params,
        "fixed": held,
        "labels": labels,
        "weights": weights,
        "max_iter": 4,
        "tol": 0,
    }
    whole = quiet_fit(model, x, method=lm.EM(), **options)
    assert (jax.tree.leaves(whole.params)[1] == np.float32(jax.tree.leaves(case.params)[1])).all()
    assert np.diff(whole.trace).min() > -2e-3
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "rows")
    sharded = jax.device_put(np.float32(x), jax.sharding.NamedSharding(mesh, jax.P("rows")))
    for source in sharded, lambda: iter(np.array_split(x, 3)):
        assert_close(quiet_fit(model, source, method=lm.EM(), **options).params, whole.params, 2e-3, 2e-3)

    # As one part of a product, in an HMM, from the library's own starts.
    wider = np.c_[x, rng.poisson(1 + 4 * truth)][np.argsort(truth, kind="stable")]
    family = lm.Product([(slice(0, 4), case.family), (4, lm.Poisson())])
    states = quiet_fit(lm.HMM(family, 2), wider, restarts=4).predict(wider)
    assert abs((states == np.sort(truth)).mean() - 0.5) > 0.49


@pytest.mark.parametrize("name", CASES)
def test_no_rows_give_no_results(name):
    case = CASES[name]
    extra = {"covariates": np.zeros((0, 2))} if case.family._uses_covariates else {}
    model, params, x = case.model, case.params, np.zeros((0, 4))

    def results():
        scores = model.log_prob, model.predict, model.posterior, model.impute
        return *(score(params, x, **extra) for score in scores), model.sample(KEY, params, 0, **extra)[0]

    assert [result.shape for result in jax.eval_shape(results)] == [(0,), (0,), (0, 2), (0, 4), (0, 4)]


def test_categories_for_another_number_of_columns_are_refused():
    params = lm.MixtureParams([1.0], lm.CategoricalParams(np.full((1, 2, 2), 0.5)))
    with pytest.raises(ValueError, match="3 entries for 2 column"):
        lm.Mixture(lm.Categorical([2, 2, 2]), 1).sample(KEY, params, 2)
