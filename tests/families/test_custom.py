"""Families that users write, against SciPy's optimizer and the library's own families."""

import dataclasses
import pickle
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import stats as densities
from scipy import optimize, special, stats

import latentmix as lm
from tests.cases import CASES
from tests.helpers import KEY, assert_close, clusters, mixture, quiet_fit, warned_fit
from tests.manual import class_in_manual

X, LABELS = clusters(gap=3.0)


@cache
def manual():
    """A fit of the manual's zero-inflated Poisson, and its data."""
    rng = np.random.default_rng(0)
    x = rng.poisson(rng.choice([3, 20], (1000, 1)), (1000, 2)) * (rng.random((1000, 2)) > 0.3)
    family = class_in_manual("extending/own-family.md", "ZeroInflatedPoisson")()
    return {"fit": lm.fit(KEY, lm.Mixture(family, k=2), x), "x": x}


class Normal(lm.Family):
    takes_missing = True

    def __init__(self, pull=0.0, label="unused"):
        self.pull, self.label = pull, label

    def init(self, key, data, resp):
        seen, filled = (~jnp.isnan(data)).astype(data.dtype), jnp.nan_to_num(data)
        means = resp.T @ filled / (resp.T @ seen)
        squares = (resp[:, :, None] * seen[:, None] * (filled[:, None] - means[None]) ** 2).sum(0)
        return means, jnp.sqrt(squares / (resp.T @ seen))

    def log_prob(self, params, data):
        cells = densities.norm.logpdf(jnp.nan_to_num(data)[:, None], params[0][None], params[1][None])
        return jnp.where(jnp.isnan(data)[:, None], 0, cells).sum(2)

    def constraints(self, params):
        return "real", "positive"

    def log_prior(self, params):
        return -self.pull * (params[0] ** 2).sum() / 2

    def sample(self, key, params, labels):
        return params[0][labels] + params[1][labels] * jax.random.normal(key, params[0][labels].shape)

    def impute(self, params, data, resp):
        return resp @ params[0]


class Correlated(lm.Family):
    def init(self, key, data, resp):
        means = resp.T @ data / resp.sum(0)[:, None]
        return {"means": means, "matrices": jnp.tile(jnp.eye(data.shape[1]), (len(means), 1, 1))}

    def log_prob(self, params, data):
        with jax.numpy_rank_promotion("allow"):
            return densities.multivariate_normal.logpdf(data[:, None], params["means"], params["matrices"])

    def constraints(self, params):
        return {"means": "real", "matrices": "covariance"}


class Codes(lm.Family):
    """Its parameters are a bare array."""

    def init(self, key, data, resp):
        return jnp.full((resp.shape[1], 3), 1 / 3)

    def log_prob(self, params, data):
        return jnp.log(params.T[data[:, 0].astype(int)])

    def constraints(self, params):
        return "simplex"


class Logistic(lm.Family):
    takes_covariates = True

    def __init__(self, first):
        self.first = first

    def init(self, key, data, resp, covariates):
        return {
            "direction": jnp.full((resp.shape[1], covariates.shape[1]), self.first),
            "length": jnp.ones(resp.shape[1]),
        }

    def log_prob(self, params, data, covariates):
        return jax.nn.log_sigmoid(
            (2 * data - 1) * (covariates @ params["direction"].T) * params["length"][None]
        )

    def constraints(self, params):
        return {"direction": "unit_vector", "length": "positive"}


@pytest.mark.thorough
def test_the_manuals_zero_inflated_poisson_finds_the_maximum():
    fit, x = manual()["fit"], manual()["x"]

    def log_likelihood(weight, rates, zeros):
        cells = zeros * (x[:, None] == 0) + (1 - zeros) * stats.poisson.pmf(x[:, None], rates)
        return np.log(cells.prod(2) @ [weight, 1 - weight]).sum()

    def loss(v):
        return -log_likelihood(
            special.expit(v[0]), np.exp(v[1:5]).reshape(2, 2), special.expit(v[5:]).reshape(2, 2)
        )

    best = -optimize.minimize(loss, [0, 1, 1, 3, 3, -1, -1, -1, -1]).fun
    found = jax.tree.map(np.float64, fit.params)
    assert fit.converged
    assert fit.n_parameters == 9
    assert abs(fit.log_likelihood - best) < 0.01
    assert abs(fit.log_likelihood - log_likelihood(found.weights[0], **found.components)) < 0.01
    assert abs(fit.log_prob(x).sum() - best) < 0.01
    assert (np.diff(fit.trace) > -0.01).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, lm.Gradient(optax.adam(0.02))], ids=["default", "adam"])
def test_it_matches_the_built_in_family_in_any_units_with_gaps_and_weights(method):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(X.shape) < 0.1, np.nan, X * [1e-5, 1, 1e5] + [0, 100, 0])
    options = {"weights": rng.integers(0, 3, len(x)), "init_labels": LABELS}
    closed = lm.fit(KEY, mixture("diag"), x, **options)
    fit = lm.fit(KEY, lm.Mixture(Normal(), 3), x, method=method, **options)
    assert abs(fit.bic - closed.bic) < 0.02
    assert_close((fit.impute(x) - closed.impute(x)) / [1e-5, 1, 1e5], np.zeros(x.shape), atol=0.02)
    drawn, labels = fit.sample(KEY, 3000)
    assert_close(drawn[labels == 0].std(0), fit.params.components[1][0], rtol=0.1, atol=0)


@pytest.mark.slow
def test_covariances_and_simplexes_in_a_product():
    x, labels, _ = CASES["product"].draw()
    own = lm.Product([([3, 0], Correlated()), (1, lm.Poisson()), (2, Codes())])
    closed, fit = (
        lm.fit(KEY, model, x, init_labels=labels) for model in (CASES["product"].model, lm.Mixture(own, 2))
    )
    assert abs(fit.bic - closed.bic) < 0.02
    assert_close(lm.Mixture(own, 2).posterior(fit.params, x), closed.posterior(x), atol=0.01)


@pytest.mark.slow
def test_a_fixed_bare_array_stays():
    model = lm.Mixture(Codes(), 2)
    init = lm.MixtureParams([0.5, 0.5], np.array([[0.5, 0.25, 0.25], [0.25, 0.25, 0.5]]))
    fit = lm.fit(KEY, model, np.repeat([0, 1, 2], [45, 25, 30]), init=init, fixed=["components"], tol=1e-8)
    assert_close(fit.params.weights, np.array([0.8, 0.2]), atol=1e-3)
    assert fit.n_parameters == 1


@pytest.mark.slow
@pytest.mark.parametrize("first", [1.0, 0.0])
def test_covariates_and_unit_vectors(first):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(600, 3))
    y = rng.random(600) < special.expit(inputs @ [2, -1, 0.5])
    fit = lm.fit(KEY, lm.Mixture(Logistic(first), 1), y, covariates=inputs, restarts=1)
    best = optimize.minimize(lambda b: -special.log_expit((2 * y - 1) * (inputs @ b)).sum(), np.zeros(3))
    found = fit.params.components
    assert_close(found["direction"][0] * found["length"][0], best.x, atol=5e-3)
    assert abs(fit.log_prob(y, covariates=inputs).sum() + best.fun) < 0.01
    assert fit.n_parameters == 3
    with pytest.raises(ValueError, match=r"covariates has 2 column\(s\), but the model has 3"):
        lm.fit(KEY, fit.model, y, covariates=inputs[:, :2], init=fit.params)


@pytest.mark.slow
def test_a_setting_is_a_leaf_that_can_be_batched_and_differentiated():
    x = X[:, :1] + 2

    def mean(family):
        init = lm.MixtureParams([1.0], (np.zeros((1, 1)), np.ones((1, 1))))
        fit = lm.fit(KEY, lm.Mixture(family, 1), x, init=init, fixed=["components.1"])
        return fit.params.components[0][0, 0]

    pulls = jnp.array([10.0, 600.0])
    means, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda pull: mean(Normal(pull)))))(pulls)
    assert_close(means, x.sum() / (600 + np.float64(pulls)), rtol=1e-3)
    assert_close(slopes, -x.sum() / (600 + np.float64(pulls)) ** 2, rtol=1e-3, atol=0)


def test_settings_in_slots_survive_and_show_through_the_model():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Slotted(Codes):
        pull: float
        size: int

    family = jax.tree.map(lambda leaf: 2 * leaf, lm.Mixture(Slotted(1.5, 4), 2)).family
    assert (family.pull, family.size) == (3.0, 4)
    assert isinstance(lm.Gaussian(), lm.Family)


def test_a_family_is_a_pytree_and_pickles():
    model = pickle.loads(pickle.dumps(lm.Mixture(Normal(2.0, "kept"), 2)))
    assert jax.tree.leaves(model) == [2.0]
    assert (
        jax.tree.structure(Normal(1.0))
        == jax.tree.structure(Normal(2.0))
        != jax.tree.structure(Normal(1.0, 3))
    )
    assert repr(model) == "Mixture(family=Normal(), k=2)"


@pytest.mark.slow
def test_a_value_outside_the_support_is_not_a_success():
    x = np.where(np.arange(1000)[:, None] == 7, -1, manual()["x"])
    fit, text = warned_fit(manual()["fit"].model, x)
    assert "outside the family's support" in text
    assert not fit.converged


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, lm.Gradient(optax.adam(0.02))], ids=["default", "adam"])
def test_a_density_that_loses_digits_still_converges(method):
    rng = np.random.default_rng(1)
    labels = rng.integers(0, 2, 1000)
    x = rng.poisson(np.array([[300], [2000]])[labels], (1000, 2)) * (rng.random((1000, 2)) > 0.3)
    fit = lm.fit(KEY, manual()["fit"].model, x, method=method, init_labels=labels)
    known = [
        [x[labels == j, column].sum() / np.count_nonzero(x[labels == j, column]) for column in (0, 1)]
        for j in (0, 1)
    ]
    assert_close(fit.params.components["rates"], np.array(known), rtol=1e-4)


@pytest.mark.slow
def test_a_collapsing_start_does_not_win():
    x = np.round(np.random.default_rng(0).normal(size=200) * 0.8 + 6 * (np.arange(200) % 2))
    fit = quiet_fit(lm.Mixture(Normal(), 3), x, restarts=8, max_iter=300)
    assert fit.restart_objectives.max() > fit.objective + 10
    assert fit.converged
    assert fit.params.components[1].min() > 0.1


def broken(**methods):
    return lm.Mixture(type("Broken", (Correlated,), methods)(), 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: lm.fit(KEY, broken(), np.where(X > 5, np.nan, X)),
            ValueError,
            "Broken cannot take missing cells",
        ),
        (
            lambda: lm.fit(KEY, broken(log_prob=lambda s, p, x: x[:, :, None]), X),
            ValueError,
            r"shape \(rows, k\)",
        ),
        (lambda: lm.fit(KEY, broken(log_prob=lambda s, p, x: x[:, :1]), X), ValueError, r"shape \(rows, 3\)"),
        (lambda: lm.fit(KEY, broken(constraints=lambda s, p: {"means": "real"}), X), ValueError, "tree like"),
        (
            lambda: lm.fit(KEY, broken(constraints=lambda s, p: {"means": ">0"}), X),
            ValueError,
            "'>0' for 'means'",
        ),
        (
            lambda: lm.fit(
                KEY,
                broken(),
                X,
                init=lm.MixtureParams([0.5, 0.25, 0.25], {"means": X[:3], "matrices": -np.ones((3, 3, 3))}),
            ),
            ValueError,
            "components.matrices is not",
        ),
        (lambda: lm.Variational(broken()), ValueError, "no conjugate prior"),
        (lambda: lm.e_step(broken(), None, X), ValueError, "lm.fit"),
        (lambda: lm.Product([(slice(2), Codes())]), TypeError, "range"),
        (lambda: type("Partial", (lm.Family,), {})(), TypeError, "constraints"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


class SharedScale(lm.Family):
    def init(self, key, data, resp):
        return {"means": resp.T @ data / resp.sum(0)[:, None], "scales": jnp.ones(data.shape[1])}

    def log_prob(self, params, data):
        return jax.scipy.stats.norm.logpdf(
            data[:, None], params["means"][None], params["scales"][None, None]
        ).sum(2)

    def constraints(self, params):
        return {"means": "real", "scales": "positive"}


def test_a_shared_parameter_is_counted_whole_when_its_length_is_k_and_a_component_is_dropped():
    x = np.random.default_rng(0).normal(size=(40, 3))
    init = lm.MixtureParams([0.5, 0.5, 0.0], {"means": x[:3], "scales": np.ones(3)})
    fit = quiet_fit(lm.Mixture(SharedScale(), 3, lm.Dirichlet(1.0)), x, init=init, max_iter=0)
    assert fit.n_parameters == 1 + 2 * 3 + 3
