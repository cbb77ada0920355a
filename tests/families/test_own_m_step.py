"""A user's family with `statistics` and `update`, against the library's own Poisson and float64 formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln

import latentmix as lm
from tests.helpers import KEY, assert_close, quiet_fit, slow_except, warned_fit

RNG = np.random.default_rng(0)
LABELS = np.repeat(RNG.integers(0, 2, 60), 10)
X = RNG.poisson(np.array([[2.0, 5, 3], [4, 3, 3]])[LABELS]).astype(np.float32)
RATES = np.array([[1.0, 6, 3], [5, 2, 3]])


class Counts(lm.Family):
    def init(self, key, data, resp):
        return {"rates": resp.T @ data / resp.sum(0)[:, None]}

    def log_prob(self, params, data):
        rates = params["rates"]
        return data @ jnp.log(rates).T - rates.sum(1)[None] - gammaln(data + 1).sum(1, keepdims=True)

    def constraints(self, params):
        return {"rates": "positive"}

    def statistics(self, params, data, resp):
        return resp.sum(0), resp.T @ data, resp.sum()

    def update(self, params, statistics):
        return {"rates": statistics[1] / statistics[0][:, None]}


def changed(**methods):
    return lm.Mixture(type("Changed", (Counts,), methods)(), 2)


def start(kind, components):
    if kind is lm.HMM:
        return lm.HMMParams(np.full(2, 0.5), 0.2 + 0.6 * np.eye(2), components)
    return lm.MixtureParams(np.full(2, 0.5), components)


def pair(kind=lm.Mixture):
    """The user's model and the library's, each with the same start."""
    own, known = start(kind, {"rates": RATES}), start(kind, lm.PoissonParams(RATES))
    return (kind(Counts(), 2), own), (kind(lm.Poisson(), 2), known)


@pytest.mark.parametrize("kind", slow_except([lm.Mixture], [lm.HMM, lm.Mixture]))
def test_its_steps_and_updates_are_those_of_em(kind):
    own, known = (
        quiet_fit(model, X, init=init, method=lm.EM(), max_iter=3, tol=0) for model, init in pair(kind)
    )
    assert_close((own.params, own.trace), (known.params, known.trace), 1e-4)
    assert_close(own.update(X[:100]).params, known.update(X[:100]).params, 1e-4)


def test_the_halves_of_a_step_add_up_over_parts():
    (model, params), (library, same) = pair()
    parts = [lm.e_step(model, params, part)[1] for part in (X[:300], X[300:])]
    expected = lm.m_step(library, lm.e_step(library, same, X)[1])
    assert_close(lm.m_step(model, jax.tree.map(jnp.add, *parts)), expected, 1e-4)


@pytest.mark.slow
def test_the_default_fit_is_accelerated_and_reaches_the_optimum(tmp_path):
    (model, init), (library, _) = pair()
    fit, known = lm.fit(KEY, model, X), lm.fit(KEY, library, X)
    assert_close((fit.log_likelihood, fit.bic), (known.log_likelihood, known.bic), 0, 0.02)
    assert_close(lm.align(fit, known, X).params, known.params, 0.02)
    fast, plain = (lm.fit(KEY, model, X, init=init, method=method) for method in (None, lm.EM()))
    assert 2 * fast.n_iter < plain.n_iter
    assert_close(plain.log_likelihood, known.log_likelihood, 0, 0.02)
    lm.save(tmp_path / "fit.npz", fit)
    assert_close(lm.load(tmp_path / "fit.npz", model=model).update(X).params, fit.update(X).params, 0, 0)


@pytest.mark.slow
def test_minibatches_streams_and_a_product_reach_the_optimum():
    (model, init), (library, same) = pair()
    best = lm.fit(KEY, library, X, init=same).log_likelihood
    assert lm.fit(KEY, model, X, init=init, method=lm.MinibatchEM(100)).log_likelihood > best - 2
    assert lm.fit(KEY, model, lambda: iter(np.split(X, 3)), init=init).log_likelihood > best - 0.02
    product = lm.Mixture(lm.Product([([0, 2], Counts()), ([1], lm.Poisson())]), 2)
    assert lm.fit(KEY, product, X, init_labels=LABELS).log_likelihood > best - 0.02


@pytest.mark.slow
def test_select_and_gradients_take_it():
    assert lm.select(KEY, [lm.Mixture(Counts(), k) for k in (1, 2)], X, restarts=2).best.model.k == 2

    def rate(x):
        return lm.fit(KEY, lm.Mixture(Counts(), 1), x, restarts=1).params.components["rates"][0, 0]

    assert_close(jax.grad(rate)(X), np.tile([1 / len(X), 0, 0], (len(X), 1)), 1e-3, 1e-6)


@pytest.mark.slow
def test_an_empty_component_keeps_its_parameters_and_twins_are_named():
    model = lm.Mixture(Counts(), 2)
    fit, text = warned_fit(model, X, init=start(lm.Mixture, {"rates": RATES * [[1], [1e3]]}))
    assert "empty" in text
    assert_close(fit.params.components["rates"], np.array([X.mean(0), 1e3 * RATES[1]]), 1e-4)
    assert "identical" in warned_fit(model, X, init=start(lm.Mixture, {"rates": RATES[[0, 0]]}))[1]


WRONG = {
    "means": {"statistics": lambda self, params, data, resp: (jnp.ones(2), resp.T @ data / resp.sum())},
    "unweighted": {"statistics": lambda self, params, data, resp: (resp.sum(0), data.sum(0)[None])},
    "scatter": {
        "statistics": lambda self, params, data, resp: (
            resp.sum(0),
            resp.T @ (data - data.mean(0)[None]) ** 2,
        )
    },
    "rows": {"statistics": lambda self, params, data, resp: (resp.sum(0), resp.T @ data, resp)},
}


@pytest.mark.parametrize("fault", slow_except(["means", "rows"], WRONG))
def test_statistics_that_do_not_add_up_are_named(fault):
    with pytest.raises(ValueError, match=r"Changed\.statistics .* add up"):
        lm.fit(KEY, changed(**WRONG[fault]), X, restarts=1)


@pytest.mark.slow
def test_they_are_named_by_e_step_too_and_void_a_traced_fit():
    model = changed(**WRONG["means"])
    with pytest.raises(ValueError, match=r"Changed\.statistics do not add up"):
        lm.e_step(model, pair()[0][1], X)
    assert not jax.jit(lambda x: lm.fit(KEY, model, x, restarts=1).converged)(X)


@pytest.mark.slow
def test_residuals_serve_em_but_are_not_added_over_steps():
    def statistics(self, params, data, resp):
        return resp.sum(0), resp.T @ data - resp.sum(0)[:, None] * params["rates"]

    def update(self, params, statistics):
        return {"rates": params["rates"] + statistics[1] / statistics[0][:, None]}

    model, (library, same) = changed(statistics=statistics, update=update), pair()[1]
    fit = lm.fit(KEY, model, X, init_labels=LABELS)
    assert_close(fit.log_likelihood, lm.fit(KEY, library, X, init=same).log_likelihood, 0, 0.02)
    with pytest.raises(ValueError, match="over steps, as update needs"):
        fit.update(X)
    with pytest.raises(ValueError, match="over steps, as MinibatchEM needs"):
        lm.fit(KEY, model, X, method=lm.MinibatchEM(100))


@pytest.mark.slow
def test_only_statistics_that_depend_on_the_parameters_bar_an_update():
    def halfway(self, params, sums):
        return {"rates": (params["rates"] + sums[1] / sums[0][:, None]) / 2}

    def squares(self, params, data, resp):
        return (
            resp.sum(0),
            resp.T @ data,
            jnp.einsum("nk,nkd->kd", resp, (data[:, None] - params["rates"][None]) ** 2),
        )

    def from_squares(self, params, sums):
        means = sums[1] / sums[0][:, None]
        return {"rates": sums[2] / sums[0][:, None] - (means - params["rates"]) ** 2}

    fit = lm.fit(KEY, changed(update=halfway), X, init_labels=LABELS)
    assert_close(fit.update(X).params, fit.params, 0.01)
    with pytest.raises(ValueError, match="over steps"):
        quiet_fit(changed(statistics=squares, update=from_squares), X, restarts=1, max_iter=0).update(X)


@pytest.mark.slow
def test_parameters_that_leave_their_domain_are_refused():
    model = changed(constraints=lambda self, params: {"rates": "simplex"})
    with pytest.raises(ValueError, match=r"Changed\.update gave parameters outside their domain: .*rates"):
        lm.fit(KEY, model, X, restarts=1)


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [1, "auto"])
def test_an_m_step_that_lowers_the_objective_is_named(restarts):
    model = changed(update=lambda self, params, sums: {"rates": 1.3 * sums[1] / sums[0][:, None]})
    with pytest.warns(lm.FitWarning, match=r"Changed\.update lowered the objective"):
        assert not lm.fit(KEY, model, X, restarts=restarts).converged


def test_a_wrong_shape_and_a_lone_method_are_named():
    with pytest.raises(ValueError, match=r"Changed\.update must give .* \(2, 3\)}, not .*\(3,\)"):
        lm.fit(KEY, changed(update=lambda self, params, sums: {"rates": sums[1][0]}), X)
    lone = type("Lone", (lm.Family,), {name: vars(Counts)[name] for name in vars(Counts) if name != "update"})
    with pytest.raises(TypeError, match="Lone has statistics but no update"):
        lm.fit(KEY, lm.Mixture(lone(), 2), X)
    methods = {name: vars(Counts)[name] for name in ("init", "log_prob", "constraints")}
    misnamed = type(
        "Misnamed", (lm.Family,), methods | {"e_step": Counts.statistics, "m_step": Counts.update}
    )
    with pytest.raises(TypeError, match="would be ignored; for EM, give it statistics and update"):
        lm.fit(KEY, lm.Mixture(misnamed(), 2), X)


@pytest.mark.slow
def test_em_fixes_all_of_its_parameters_or_none():
    class Two(Counts):
        def init(self, key, data, resp):
            return super().init(key, data, resp) | {"spare": jnp.zeros(2)}

        def constraints(self, params):
            return {"rates": "positive", "spare": "real"}

        def update(self, params, statistics):
            return params | super().update(params, statistics)

    model, init = lm.Mixture(Two(), 2), start(lm.Mixture, {"rates": RATES, "spare": np.zeros(2)})
    with pytest.raises(ValueError, match=r"Two\.update .* cannot fix only some"):
        lm.fit(KEY, model, X, init=init, fixed=["components.rates"])
    known = lm.fit(KEY, pair()[1][0], X, init=pair()[1][1], fixed=["components"])
    assert_close(lm.fit(KEY, model, X, init=init, fixed=["components"]).params[0], known.params[0], 1e-3)


@pytest.mark.parametrize(
    ("parent", "method", "base"),
    [(lm.Gaussian, "log_prob", "Family"), (lm.Mixture, "m_step", "Model"), (lm.EM, "step", "Method")],
)
def test_an_override_that_would_be_ignored_is_refused(parent, method, base):
    with pytest.raises(
        TypeError, match=rf"Mine\.{method} would be ignored.* {parent.__name__}; .* lm\.{base}"
    ):
        type("Mine", (parent,), {method: lambda *arguments: None})
