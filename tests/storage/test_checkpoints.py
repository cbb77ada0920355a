"""A state from a file goes on as the state itself would."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import latentmix as lm
from latentmix.storage.tags import VERSION
from tests.helpers import KEY, assert_close, quiet_fit, slow_except
from tests.storage.cases import (
    ADAM,
    CODES,
    COUNTS,
    FITS,
    FIXTURES,
    REAL,
    STATES,
    Case,
    assert_identical,
    load,
    mixture,
)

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
    **{name: FITS[name] for name in ("structural", "selective", "vae_mixture")},
}

NOISY = "state_own_network", "scheduled", "vae_mixture"
# The release of version 1 wrote these, for the cases in `FITS` and one more, and gave their `params`.
RELEASED = FIXTURES / "v1_checkpoints"
RELEASED_PARAMS = json.loads((RELEASED / "params.json").read_text())
TIED = Case(
    lm.Variational(
        mixture(
            lm.Product([([0, 1], lm.Gaussian("tied")), (2, lm.Bernoulli()), (3, lm.Gaussian("spherical"))])
        )
    ),
    np.c_[REAL[:, :2], CODES[:, 2] > 0, REAL[:, 3]],
)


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
        # Only the histories of the objective and of the steps are longer.
        sizes = {np.shape(leaf)[1:] for leaf in jax.tree.leaves(loaded._position) if np.ndim(leaf) > 2}
        assert max(map(np.prod, sizes)) < len(case.x)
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
    [
        (lm.Gradient(optax.sgd(0.1, 0.9)), "another optimizer"),
        (lm.Gradient(optax.adam(0.02, mu_dtype=jnp.bfloat16)), "another optimizer"),
        (lm.EM(), "another method"),
    ],
)
def test_another_method_is_refused(method, message):
    with pytest.raises(ValueError, match=message):
        STATES["state_gradient"].fit(method=method, resume=load("state_gradient", VERSION))


def without_extra(state, path):
    """As a later release would find it, whose methods keep other things."""
    lm.save(path, state._for_file()._replace(_position=state._for_file()._position._replace(extra=None)))
    return path


@pytest.mark.parametrize("name", slow_except(["state_search"], [name for name in CASES if name not in NOISY]))
def test_a_state_resumes_from_its_parameters_alone_to_a_result_as_good(name, tmp_path):
    case = CASES[name]._replace(options=CASES[name].options | {"max_iter": 1000})
    expected, state = case.fit(), case.state(1) if name == "state_search" else case.state(0)
    resumed = case.fit(resume=case.load(without_extra(state, tmp_path / "state.npz")))
    assert resumed.objective >= state.objective - 1e-3
    assert resumed.objective >= expected.objective - 1e-3 * abs(expected.objective)


def test_an_extra_that_no_longer_suits_the_driver_is_passed_over():
    case, state = STATES["state_em"], load("state_em", VERSION)
    saved, expected = state._position, case.fit()
    stale = saved.extra._replace(
        leaves=tuple(np.repeat(leaf[..., None], 3, -1) for leaf in saved.extra.leaves)
    )
    for extra in (
        stale,
        saved.extra._replace(layout=("runs.renamed",)),
        saved.extra._replace(name="position 0"),
    ):
        resumed = case.fit(resume=state._replace(_position=saved._replace(extra=extra)))
        assert_close((resumed.params, resumed.trace), (expected.params, expected.trace))


@pytest.mark.parametrize("name", RELEASED_PARAMS)
def test_a_checkpoint_of_version_1_has_the_parameters_that_it_had(name):
    params = lm.load(RELEASED / f"{name}.npz").params
    found = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])
    np.testing.assert_allclose(found, RELEASED_PARAMS[name], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED_PARAMS)
def test_a_checkpoint_of_version_1_climbs_on(name):
    state = lm.load(RELEASED / f"{name}.npz")
    case = (FITS | {"variational_tied": TIED})[name]
    resumed = case.fit(resume=state, max_iter=30)
    from_params = case.fit(init=state.params, max_iter=30 - int(state.n_iter))
    assert resumed.n_iter >= state.n_iter
    assert resumed.objective >= from_params.objective - 1e-2 * abs(from_params.objective)


def test_a_run_that_had_converged_stays_so_without_the_extra(tmp_path):
    case = STATES["state_em"]._replace(options={"max_iter": 100})
    *_, last = lm.iterate(KEY, case.model, case.x, **case.arguments)
    resumed = case.fit(resume=lm.load(without_extra(last, tmp_path / "state.npz")), max_iter=int(last.n_iter))
    assert (resumed.converged, resumed.n_iter) == (True, last.n_iter)
    assert_close(resumed.trace, case.fit().trace[: last.n_iter])
