"""Methods that users write, against EM and the enumeration of tempered posteriors."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import latentmix as lm
from tests.helpers import (
    KEY,
    assert_close,
    best_params,
    clusters,
    log_joint,
    mixture,
    quiet_fit,
    random_params,
)

X, LABELS = clusters(gap=2.0)
MODEL, START = mixture("diag"), random_params("diag")


class Annealed(lm.Method):
    def __init__(self, temperature=2.0, cooling=0.9):
        self.temperature, self.cooling = temperature, cooling

    def init(self, problem, params):
        return self.temperature

    def step(self, problem, params, temperature):
        statistics = problem.e_step(params, temperature)[1]
        return problem.m_step(statistics), jnp.maximum(self.cooling * temperature, 1)

    def may_stop(self, temperature):
        return temperature == 1


class Plain(lm.Method):
    def step(self, problem, params, state):
        # Copies, so that they are converted as a user's own parameters are.
        return jax.tree.map(jnp.copy, problem.m_step(problem.e_step(params)[1])), state


class Averaged(lm.Method):
    """Its state has statistics, a count and a key."""

    def __init__(self, key):
        self.key = key

    def init(self, problem, params):
        return problem.e_step(params)[1], 0, self.key

    def step(self, problem, params, state):
        average = problem.blend(state[0], problem.e_step(params)[1], 0.5)
        return problem.m_step(average), (average, state[1] + 1, jax.random.split(state[2])[0])


def test_a_step_of_a_mixture_takes_the_tempered_posterior():
    fit = quiet_fit(MODEL, X, init=START, method=Annealed(3.0), max_iter=1, tol=0)
    assert_close(fit.params, best_params("diag", X, softmax(log_joint("diag", START, X) / 3, axis=1)), 1e-4)


@pytest.mark.slow
def test_a_step_of_a_chain_takes_the_tempered_posterior_over_paths():
    x, initial, transitions = np.array([0, 1, 5, 4, 1, 6, 0]), [0.3, 0.7], np.array([[0.9, 0.1], [0.4, 0.6]])
    rates, paths = np.array([1.0, 4]), np.array(list(itertools.product([0, 1], repeat=7)))
    logs = np.log(initial)[paths[:, 0]] + np.log(transitions)[paths[:, :-1], paths[:, 1:]].sum(1)
    members = np.eye(2)[paths]
    posterior = softmax((logs + stats.poisson.logpmf(x, rates[paths]).sum(1)) / 2.5)
    marginals = np.einsum("p,ptk->tk", posterior, members)
    pairs = np.einsum("p,pti,ptj->ij", posterior, members[:, :-1], members[:, 1:])
    init = lm.HMMParams(initial, transitions, lm.PoissonParams(rates[:, None]))
    fit = quiet_fit(lm.HMM(lm.Poisson(), 2), x, init=init, method=Annealed(2.5), max_iter=1, tol=0)
    new_rates = (x @ marginals / marginals.sum(0))[:, None]
    assert_close(fit.params, (marginals[0], pairs / pairs.sum(1, keepdims=True), new_rates), 1e-4)


@pytest.mark.slow
def test_a_search_ends_at_the_optimum_and_not_before_the_schedule():
    fit = lm.fit(KEY, MODEL, X, method=Annealed(1.3, 0.995))
    assert int(fit.n_iter) > np.log(1.3) / -np.log(0.995)
    assert_close(fit.log_likelihood, lm.fit(KEY, MODEL, X, init_labels=LABELS).log_likelihood, 0, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [lm.KMeans(3), lm.LDA(2), lm.Variational(MODEL), lm.FactorAnalysis(1)], ids=repr
)
def test_a_plain_step_is_em_on_any_model(model):
    x = np.round(np.abs(X))
    own, known = (quiet_fit(model, x, restarts=1, method=m, max_iter=3, tol=0) for m in (Plain(), lm.EM()))
    assert_close(own.objective, known.objective, 0.01 if isinstance(model, lm.LDA) else 1e-5)


@pytest.mark.slow
def test_blended_statistics_are_those_of_the_blended_posteriors_and_resume_from_a_file(tmp_path):
    options = {"init": START, "method": Averaged(KEY), "max_iter": 2, "tol": 0}
    first = softmax(log_joint("diag", START, X), axis=1)
    second = softmax(log_joint("diag", best_params("diag", X, first), X), axis=1)
    lm.save(tmp_path / "state.npz", next(lm.iterate(KEY, MODEL, X, **options)))
    state = lm.load(tmp_path / "state.npz")
    fit = quiet_fit(MODEL, X, resume=state, **options)
    assert_close(fit.params, best_params("diag", X, (first + second) / 2), 1e-4)
    with pytest.raises(ValueError, match="another method"):
        lm.fit(KEY, MODEL, X, resume=state, **options | {"method": Annealed()})


@pytest.mark.slow
def test_fixed_parameters_stay_whatever_a_step_returns():
    class Shifting(lm.Method):
        def step(self, problem, params, state):
            new = problem.m_step(problem.e_step(params)[1])
            return new._replace(components=new.components._replace(means=new.components.means + 1)), state

    own, known = (
        quiet_fit(MODEL, X, init=START, fixed=["components.means"], method=method, max_iter=3, tol=0)
        for method in (Shifting(), lm.EM())
    )
    assert_close(own.params, known.params, 1e-4)


@pytest.mark.slow
def test_a_set_number_of_steps_has_a_gradient_in_the_methods_settings(x64):
    def weight(temperature, tol=0):
        return quiet_fit(MODEL, X, init=START, method=Annealed(temperature), max_iter=2, tol=tol).params[0][0]

    assert_close(jax.grad(weight)(3.0), (weight(3.0001) - weight(2.9999)) / 2e-4, 1e-5, 0)
    with pytest.raises(ValueError, match="need not stop at an optimum"):
        jax.grad(weight)(3.0, None)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self, problem, params, state: params, r"Faulty\.step must give a pair"),
        (
            lambda self, problem, params, state: (params.weights, state),
            r"Faulty\.step.* parameters with the shapes",
        ),
        (
            lambda self, problem, params, state: (params, 1.0),
            r"Faulty\.step must give a state like that of init",
        ),
    ],
)
def test_a_faulty_step_is_named(step, message):
    with pytest.raises(ValueError, match=message):
        lm.fit(KEY, MODEL, X, init=START, method=type("Faulty", (lm.Method,), {"step": step})())


@pytest.mark.slow
def test_a_step_that_leaves_the_simplex_is_refused():
    class Inflating(lm.Method):
        def step(self, problem, params, state):
            new = problem.m_step(problem.e_step(params)[1])
            return new._replace(weights=1.1 * new.weights), state

    with pytest.raises(ValueError, match=r"Inflating\.step gave parameters outside their domain"):
        lm.fit(KEY, MODEL, X, init=START, method=Inflating())


def test_a_model_that_cannot_take_the_step_says_so():
    with pytest.raises(ValueError, match="no M-step for Plain"):
        lm.fit(KEY, lm.Mixture(lm.Flow(), 2), X, method=Plain())
    with pytest.raises(ValueError, match="takes no temperature"):
        lm.fit(KEY, lm.KMeans(3), X, init=lm.KMeansParams(X[:3]), method=Annealed())
