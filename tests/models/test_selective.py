"""The selective state-space model, against the joint Gaussian at the transitions that its network selects."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import latentmix as lm
from tests.helpers import KEY, assert_close, exact32, quiet_fit, warned_fit
from tests.models.test_gaussian_chain import Arrays, joint
from tests.models.test_state_space import holed, random_params
from tests.sequences import split

MODEL, LENGTHS = lm.SelectiveSSM(2, lags=2, hidden=(4,)), [20, 1, 11]


def selective_params(seed):
    rng, linear = np.random.default_rng(seed), random_params(seed)
    layers = [
        {"weights": rng.normal(size=shape) / 3, "biases": rng.normal(size=shape[1]) / 3}
        for shape in [(7, 4), (4, 6)]
    ]
    units = rng.normal(size=4), rng.uniform(1, 2, 4)
    return lm.SelectiveSSMParams(
        rng.uniform(0.1, 1, 2), *linear[4:7], rng.normal(size=(3, 1)), layers, *units
    )


def inputs(seed):
    return exact32(np.random.default_rng(seed).normal(size=(32, 1)))


def truth(params, x, u):
    """Of one sequence."""
    standard, recent, outputs = (np.c_[u, x] - params.input_mean) / params.input_scale, np.zeros((2, 3)), []
    (first, second), steps = params.network, len(x)
    for row in standard:
        hidden = np.r_[row[:1], recent.ravel()] @ first["weights"] + first["biases"]
        outputs.append((hidden * expit(hidden)) @ second["weights"] + second["biases"])
        recent = np.stack([np.where(np.isnan(row[1:]), recent[0], row[1:]), recent[0]])
    log_steps, targets, log_deviations = np.split(np.array(outputs), 3, 1)
    decays = np.exp(-params.rates * np.exp(log_steps)) * (np.arange(steps) > 0)[:, None]
    noise = ((1 - decays**2) * np.exp(2 * log_deviations))[:, None] * np.eye(2)
    emissions = (np.broadcast_to(own, (steps, *own.shape)) for own in params[1:3])
    residuals, offsets = x - params.emission_offset - u @ params.emission_inputs.T, (1 - decays) * targets
    return joint(
        Arrays(offsets[0], noise[0], decays[:, None] * np.eye(2), noise, offsets, residuals, *emissions),
        (False,) * 2,
    )


@pytest.mark.parametrize("parallel", [False, True])
@given(seed=st.integers(0, 999))
def test_the_likelihood_and_the_posterior_are_exact(parallel, seed):
    params, x, u = selective_params(seed), holed(seed), inputs(seed)
    model, options = lm.SelectiveSSM(2, 2, (4,), parallel=parallel), {"covariates": u, "lengths": LENGTHS}
    truths = [truth(params, *piece) for piece in zip(split(x, LENGTHS), split(u, LENGTHS), strict=True)]
    assert_close(model.log_prob(params, x, **options), np.array([own[0] for own in truths]), 2e-5)
    assert_close(model.predict(params, x, **options), np.concatenate([own[1] for own in truths]), 1e-4, 1e-4)


def test_with_its_network_switched_off_it_is_the_linear_model():
    params, x, u = selective_params(0), holed(0), inputs(0)
    decays, off = np.exp(-params.rates), params._replace(network=jax.tree.map(np.zeros_like, params.network))
    linear = lm.LinearGaussianSSMParams(
        np.zeros(2),
        np.eye(2),
        np.diag(decays),
        np.diag(1 - decays**2),
        *params[1:4],
        None,
        params.emission_inputs,
    )
    for member, others in (
        ("log_prob", {}),
        ("posterior", {}),
        ("forecast", {"steps": 3, "future_covariates": u[:3]}),
    ):
        pairs = (MODEL, off), (lm.LinearGaussianSSM(2), linear)
        found, expected = (getattr(model, member)(own, x, covariates=u, **others) for model, own in pairs)
        # A forecast's later steps are averaged over draws.
        assert_close(found, expected, *(0.1, 0.05) if others else (1e-4, 1e-4))


def test_a_sequence_continues_from_its_belief():
    params, x, u, belief, total = selective_params(1), holed(1), inputs(1), None, 0.0
    for step in range(3):
        belief, log_prob = MODEL.filter_step(params, belief, x[step], covariates=u[step])
        total += log_prob
    for block in slice(3, 4), slice(4, 32):
        log_prob, belief = MODEL.log_prob(
            params, x[block], covariates=u[block], belief=belief, return_belief=True
        )
        total += log_prob[0]
    expected, means, covariance = truth(params, x, u)
    assert_close(
        [total, belief.mean, belief.covariance], [expected, means[-1], covariance[-1, :, -1]], 1e-4, 1e-4
    )


def test_a_forecast_has_the_moments_of_samples():
    params, u = selective_params(2), inputs(2)[:4]
    x = np.asarray(
        jax.vmap(lambda key: MODEL.sample(key, params, 4, covariates=u)[0])(jax.random.split(KEY, 20_000))
    )
    first = MODEL.forecast(
        params,
        x[:2000, :1],
        3,
        covariates=np.tile(u[:1], (2000, 1)),
        future_covariates=np.tile(u[1:], (2000, 1)),
    )
    assert_close(np.mean(first.mean, 0), x[:, 1:].mean(0), atol=0.1)
    assert_close(np.einsum("stdd->td", first.covariance) / 2000 + np.var(first.mean, 0), x[:, 1:].var(0), 0.1)


def gated(seed, steps):
    """A gate says when the state takes on a new value. Until the next, it remembers that one."""
    rng = np.random.default_rng(seed)
    gates, values = rng.random(steps) < 0.1, rng.normal(size=steps)
    states = values[np.maximum.accumulate(np.where(gates, np.arange(steps), 0))]
    return states + 0.1 * rng.normal(size=steps), np.c_[gates, values]


@pytest.mark.slow
def test_it_learns_when_to_remember_and_when_to_forget():
    (x, u), (new, new_u) = gated(0, 1000), gated(1, 1000)
    fits = (
        lm.fit(KEY, lm.SelectiveSSM(2), x, covariates=u),
        quiet_fit(lm.LinearGaussianSSM(2), x, covariates=u, restarts=2),
    )
    selective, linear = (float(fit.log_prob(new, covariates=new_u)[0]) / 1000 for fit in fits)
    # With the state known, the noise alone would give 0.88.
    assert selective > 0.7 > linear + 1


def gate_network(key, u):
    return {"slope": jnp.zeros(())}


def apply_gate(weights, u):
    return weights["slope"] * u[:1], jnp.zeros(1), jnp.zeros(1)


@pytest.mark.slow
def test_a_network_of_ones_own_is_fitted_and_a_divergence_is_reported():
    (x, u), model = (
        gated(0, 300),
        lm.SelectiveSSM(1, lags=0, network=(gate_network, apply_gate), prior_scale=None),
    )
    fit = lm.fit(KEY, model, x, covariates=u[:, :1])
    assert fit.params.network["slope"] > 1
    assert fit.objective == fit.log_likelihood
    fit, text = warned_fit(model, x, covariates=u[:, :1], method=lm.Gradient(optax.sgd(1e6)))
    assert "learning rate" in text
    assert np.isfinite(fit.objective)


def test_bad_input_is_named():
    params, x, u = selective_params(0), holed(0), inputs(0)
    with pytest.raises(ValueError, match=r"the network must give shape \(6,\) for a state of 2, not \(3,\)"):
        lm.fit(KEY, lm.SelectiveSSM(2, network=(gate_network, apply_gate)), x)
    with pytest.raises(ValueError, match="must have the shapes"):
        lm.SelectiveSSM(2).log_prob(params, x, covariates=u)
    with pytest.raises(ValueError, match="future_covariates"):
        MODEL.forecast(params, x, 2, covariates=u)
    with pytest.raises(ValueError, match="has no M-step"):
        lm.fit(KEY, MODEL, x, method=lm.EM())
