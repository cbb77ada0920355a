"""A state from a file goes on as the state itself would."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import latentmix as lm
from latentmix.storage.description import encoded
from latentmix.storage.outline import DataForm, outline_of
from tests.helpers import KEY, assert_close, quiet_fit, slow_except
from tests.storage.cases import ADAM, COUNTS, FITS, STATES, assert_identical, load, mixture

HELD = {"init": lm.MixtureParams([0.5, 0.5], lm.PoissonParams(COUNTS[[0, -1]] + 1)), "fixed": ["weights"]}
SCHEDULED = optax.chain(
    optax.clip(1.0),
    optax.inject_hyperparams(optax.adam, "mu_dtype")(optax.linear_schedule(0.1, 0, 9), mu_dtype=jnp.bfloat16),
)
CASES = STATES | {
    "fixed": FITS["poisson"]._replace(options=HELD),
    "scheduled": FITS["poisson"]._replace(options={"method": lm.Gradient(SCHEDULED, 16), "restarts": 2}),
    "search": FITS["poisson"]._replace(options={"method": lm.Gradient(ADAM), "restarts": "auto"}),
    "state_space": FITS["state_space"],
}


@pytest.mark.parametrize("name", slow_except(["state_em", "state_gradient"], CASES))
def test_every_state_resumes_to_the_identical_fit(name, tmp_path):
    case, path = CASES[name], tmp_path / "state.npz"
    expected, states = case.fit(), list(lm.iterate(KEY, case.model, case.x, **case.arguments))
    for state in [*states[:4], states[-1]]:
        lm.save(path, state)
        for loaded in case.load(path), pickle.loads(pickle.dumps(state)):
            assert_identical((loaded.params, loaded.n_iter), (state.params, state.n_iter))
            assert_identical(case.fit(resume=loaded), expected)


@pytest.mark.parametrize("restarts", slow_except([1], ["auto", 1]))
def test_a_checkpoint_of_topics_holds_nothing_of_each_document_and_resumes(restarts, tmp_path):
    case = FITS["lda"]._replace(options={"restarts": restarts, "max_iter": 300, "tol": 1e-6})
    expected, state = case.fit(), case.state(1)
    lm.save(tmp_path / "state.npz", state)
    for loaded in lm.load(tmp_path / "state.npz"), pickle.loads(pickle.dumps(state)):
        assert max(np.size(leaf) for leaf in jax.tree.leaves(loaded._runs.report)) < len(case.x)
        assert max(np.size(leaf) for leaf in jax.tree.leaves(loaded._runs.state[0])) < len(case.x)
        resumed = case.fit(resume=loaded)
        assert_close(resumed.objective, expected.objective)
        assert np.diff(resumed.trace).min() > -1e-3
    assert_identical(case.fit(resume=state), expected)


@pytest.mark.slow
def test_a_search_on_a_sample_resumes(tmp_path):
    x = np.random.default_rng(0).poisson(np.tile([[1, 9], [7, 2]], (20_000, 1)))
    model = mixture(lm.Poisson())
    options = {"method": lm.MinibatchEM(4096), "restarts": "auto", "max_iter": 6, "tol": 0}
    expected, states = quiet_fit(model, x, **options), list(lm.iterate(KEY, model, x, **options))
    assert states[-1]._position.leader is not None
    for state in states:
        lm.save(tmp_path / "state.npz", state)
        assert_identical(quiet_fit(model, x, **options, resume=lm.load(tmp_path / "state.npz")), expected)


@pytest.mark.parametrize(
    ("method", "message"),
    [(lm.Gradient(optax.sgd(0.1, 0.9)), "another optimizer.*ScaleByAdamState"), (lm.EM(), "another method")],
)
def test_another_method_is_refused(method, message):
    with pytest.raises(ValueError, match=message):
        STATES["state_gradient"].fit(method=method, resume=load("state_gradient"))


@pytest.mark.parametrize("name", FITS)
def test_the_working_parameters_of_every_model_can_be_saved(name):
    fit = load(name)
    working = outline_of(
        fit.model, fit.params, DataForm(fit._n_columns, fit.objective.dtype), whole=fit
    ).working
    _, arrays = encoded(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), working))
    assert len(arrays) == len(jax.tree.leaves(working))
