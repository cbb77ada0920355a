"""Derivatives through `fit`, against finite differences of whole fits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import latentmix as lm
from tests.cases import CASES
from tests.helpers import KEY, assert_close, clusters, mixture, quiet_fit

X, LABELS = clusters(gap=2.0, rows=96, columns=2)
EXACT = {"tol": 1e-22, "max_iter": 20_000}


def summary(*trees):
    """One number that depends on every leaf."""
    flat = ravel_pytree(trees)[0]
    return (flat * jnp.cos(jnp.arange(len(flat), dtype=flat.dtype))).sum()


def direction_like(point):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: np.asarray(rng.normal(size=np.shape(leaf))), point)


def difference(function, point, direction, step=1e-5):
    above, below = (
        function(jax.tree.map(lambda p, v, h=h: p + h * v, point, direction)) for h in (step, -step)
    )
    return (above - below) / (2 * step)


def assert_matches_differences(function, point, direction=None, step=1e-5):
    direction = direction_like(point) if direction is None else direction
    gradient = jax.grad(function)(point)
    along = ravel_pytree(gradient)[0] @ ravel_pytree(direction)[0]
    np.testing.assert_allclose(along, difference(function, point, direction, step), rtol=1e-5)
    return gradient


def test_the_derivatives_of_a_centre_are_its_weights():
    def centre(x, weights):
        return lm.fit(KEY, lm.KMeans(2), x, weights=weights, init_labels=[0, 0, 1, 1, 1]).params.centers[0, 0]

    of_x, of_weights = jax.grad(centre, (0, 1))(
        jnp.array([0, 4, 50, 52, jnp.inf]), jnp.array([1.0, 3, 1, 1, 0])
    )
    assert_close(of_x, np.array([0.25, 0.75, 0, 0, 0]), atol=1e-4)
    assert_close(of_weights, np.array([-0.75, 0.25, 0, 0, 0]), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("diag", "t low rank")])
def test_data_and_weights_in_every_family(name, x64):
    case = CASES[name]
    x, _, extra = case.draw(160, missing=0.1 * (name in ("full", "t diag", "bernoulli")))
    point = {"weights": np.random.default_rng(0).uniform(0.5, 2, len(x)), **extra}
    if name in (
        "full",
        "low rank",
        "t",
        "t diag",
        "direction",
        "regression",
        "gamma",
        "log-normal",
        "beta",
        "angles",
        "axes",
        "dirichlet",
    ):
        point["x"] = x

    def result(arguments):
        fit = quiet_fit(case.model, **{"x": x, **arguments}, init=case.params, **EXACT)
        # Loadings are determined only up to their sign.
        return summary(jax.tree.map(jnp.square, fit.params), fit.objective, fit.diagnostics.effective_counts)

    # Added zeros are weakly determined, so a short step would measure where each fit happened to stop.
    gradient = assert_matches_differences(result, point, step=1e-4 if name == "inflated" else 1e-5)
    if "x" in point:
        assert not np.asarray(gradient["x"])[np.isnan(x)].any()


@pytest.mark.slow
@pytest.mark.parametrize("code", ["spherical", "tied", "VEI", "EVV", "VVE", "VEV"])
def test_covariance_structures(code, x64):
    stretched = X * np.array([[1, 2], [2, 1], [0.5, 1]])[LABELS] @ [[1, 0.3], [0, 1]] + 3 * LABELS[:, None]
    assert_matches_differences(
        lambda x: summary(quiet_fit(mixture(code), x, init_labels=LABELS, **EXACT).params), stretched
    )


@pytest.mark.slow
@pytest.mark.parametrize("variational", [False, True])
def test_hyperparameters_and_defaults_from_the_data(variational, x64):
    def result(point):
        x, shrinkage, dof, concentration = point
        of_weights = (lm.StickBreaking if variational else lm.Dirichlet)(concentration)
        model = lm.Mixture(
            lm.Gaussian(prior=lm.NormalInverseWishart(shrinkage=shrinkage, dof=dof)), 3, of_weights
        )
        fit = quiet_fit(lm.Variational(model) if variational else model, x, init_labels=LABELS, **EXACT)
        return summary(fit.params, fit.objective, fit.log_prob(X[:3]), 0.0 if variational else fit.bic)

    assert_matches_differences(result, (X + 2 * LABELS[:, None], 0.5, 6.0, 1.5))


@pytest.mark.slow
def test_fixed_values_count_and_the_start_does_not(x64):
    start = quiet_fit(mixture(), X, init_labels=LABELS, max_iter=0).params

    def result(point):
        init = start._replace(components=lm.GaussianParams(point[0], start.components.covariances * point[1]))
        return summary(quiet_fit(mixture(), X, init=init, fixed=["components.means"], **EXACT).params)

    _, of_start = assert_matches_differences(result, (np.asarray(start.components.means), 1.0))
    assert of_start == 0


@pytest.mark.slow
def test_a_parameter_on_a_floor_follows_it(x64):
    def fit(point):
        x, least, share = point
        model = lm.Mixture(lm.Gaussian(min_variance=least), 3, min_weight=share)
        return quiet_fit(model, x, init_labels=LABELS, weights=1.0 + LABELS, **EXACT)

    point = X + 2 * LABELS[:, None], np.array([0.9, 0.8]), 0.25
    params = fit(point).params
    assert params.weights.min() == pytest.approx(0.25)
    assert np.linalg.eigvalsh(params.components.covariances - np.diag(point[1])[None]).min() < 1e-9
    assert_matches_differences(lambda point: summary(fit(point).params), point)


@pytest.mark.slow
def test_a_loose_fit_forward_mode_and_second_order(x64):
    def means(x, **options):
        return summary(quiet_fit(mixture("diag"), x, init_labels=LABELS, **options).params.components.means)

    def exact(x):
        return means(x, **EXACT)

    direction = direction_like(X)
    value, slope = jax.jvp(lambda x: means(x, tol=1e-2), (X,), (direction,))
    assert value == means(X, tol=1e-2) != exact(X)
    np.testing.assert_allclose(slope, difference(exact, X, direction), rtol=1e-5)

    def first(x):
        return jax.jvp(exact, (x,), (direction,))[1]

    np.testing.assert_allclose(
        jax.jvp(first, (X,), (direction,))[1], difference(first, X, direction), rtol=1e-5
    )


@pytest.mark.slow
def test_the_second_derivative_of_the_objective(x64):
    x = jnp.array([1.0, 2, 3, 4, 10])

    def objective(shift):
        return lm.fit(KEY, mixture("diag", 1), x.at[0].add(shift), restarts=1).objective

    known = jax.hessian(lambda shift: -2.5 * jnp.log(x.at[0].add(shift).var()))(0.0)
    np.testing.assert_allclose(jax.hessian(objective)(0.0), known, rtol=1e-6)


@pytest.mark.slow
def test_float32_under_jit_and_vmap_with_restarts():
    def spread(x):
        return jnp.sin(lm.fit(KEY, mixture("diag"), x, restarts=4).params.components.means).sum()

    groups = np.stack([X + 2 * LABELS[:, None], 2 * X + 5 * LABELS[:, None]])
    batched = jax.jit(jax.vmap(jax.grad(spread)))(groups)
    with jax.enable_x64(True):
        direction = direction_like(X)
        known = [
            difference(
                lambda x: jnp.sin(
                    quiet_fit(mixture("diag"), x, init_labels=LABELS, **EXACT).params.components.means
                ).sum(),
                x,
                direction,
            )
            for x in groups
        ]
        known = np.array(known)
    assert_close((np.asarray(batched) * direction[None]).sum((1, 2)), known, rtol=5e-3, atol=1e-3)


@pytest.mark.slow
def test_float32_gradients_are_finite_where_a_fit_degenerates():
    x = np.c_[X + 4 * LABELS[:, None], np.ones(96), X[:, 0] > 0]
    x[:8] = 40
    labels = np.where(np.arange(96) < 8, 3, LABELS)
    gradient = jax.grad(
        lambda x: quiet_fit(mixture(k=4), x, init_labels=labels).params.components.means.sum()
    )(x)
    assert np.isfinite(gradient).all()
    assert_close(gradient.sum(0), np.full(4, 4), atol=0.01)


@pytest.mark.slow
def test_memory_grows_with_neither_the_steps_nor_the_components():
    def temporaries(max_iter):
        def loss(x):
            return lm.fit(KEY, mixture("diag", 64), x, restarts=1, max_iter=max_iter).params.weights[0]

        lowered = jax.jit(jax.grad(loss)).lower(jax.ShapeDtypeStruct((10**6, 2), "float32"))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    # One array of rows by components would be 256 MB, as would 32 copies of the data.
    with jax.default_device(jax.devices("cpu")[0]):
        assert temporaries(100_000) < 200e6


def test_a_fit_that_is_not_differentiated_traces_no_derivative(monkeypatch):
    monkeypatch.setattr("latentmix.fitting.gradients.differentiation._follower", pytest.fail)
    fit = jax.eval_shape(lambda x: lm.fit(KEY, lm.KMeans(2), x, restarts=1), X)
    assert fit.params.centers.shape == (2, 2)


def test_a_stochastic_fit_refuses_a_gradient():
    method = lm.Gradient(optax.adam(0.02), batch_size=16)
    with pytest.raises(ValueError, match=r"batch_size out, or use method=lm\.EM"):
        jax.eval_shape(jax.grad(lambda x: lm.fit(KEY, lm.KMeans(2), x, method=method).objective), X)
