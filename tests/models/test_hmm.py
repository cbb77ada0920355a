"""Fits of hidden Markov models."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import gammaln, logsumexp

import latentmix as lm
from tests.cases import CASES
from tests.helpers import KEY, assert_close, exact32, quiet_fit, same_partition, warned_fit
from tests.sequences import (
    draw_states,
    every_path,
    forward_backward,
    normal_hmm,
    normal_log_likelihoods,
    smoothed_normal,
    split,
)

LENGTHS = [150, 1, 60, 89, 100]
MODEL = lm.HMM(lm.Gaussian("diag"), 3)
TRUTH = normal_hmm(
    [0.5, 0.25, 0.25], [[0.75, 0.25, 0], [0.125, 0.75, 0.125], [0.125, 0, 0.875]], [[0, 0], [3, 0], [0, 3]]
)
START = normal_hmm([0.25, 0.5, 0.25], 0.25 + np.eye(3) / 4, [[0.5, -0.5], [2, 1], [1, 2]], 2.0)
ONE_WAY = normal_hmm([1, 0, 0], [[0.875, 0.125, 0], [0, 0.875, 0.125], [0, 0, 1]], [[0, 0], [20, 0], [40, 0]])


def draw(params=TRUTH, seed=0, lengths=LENGTHS):
    rng = np.random.default_rng(seed)
    states = draw_states(rng, *params[:2], lengths)
    return exact32(params.emissions.means[states] + rng.normal(size=(len(states), 2))), states


X, STATES = draw()


def fitted(x=X, init=START, model=MODEL, lengths=LENGTHS, **options):
    return quiet_fit(model, x, init=init, lengths=lengths, **options)


def baum_welch(params, x, weights=None, pseudo=(0, 0)):
    _, marginals, firsts, pairs = smoothed_normal(params, x, LENGTHS, weights)
    seen = ~np.isnan(x[:, 0])
    resp = (marginals * np.repeat(np.ones(5) if weights is None else weights, LENGTHS)[:, None])[seen]
    means = resp.T @ x[seen] / resp.sum(0)[:, None]
    variances = np.einsum("nk,nkd->kd", resp, (x[seen, None] - means) ** 2) / resp.sum(0)[:, None]
    firsts, pairs = firsts + pseudo[0], (pairs + pseudo[1]) * (params.transitions > 0)
    return normal_hmm(firsts / firsts.sum(), pairs / pairs.sum(1, keepdims=True), means, variances)


@given(seed=st.integers(0, 99), weights=st.lists(st.sampled_from([0.5, 1, 3]), min_size=5, max_size=5))
def test_a_step_is_baum_welch_with_weights_and_missing_steps(seed, weights):
    x = np.where(np.random.default_rng(seed).random((400, 1)) < 0.2, np.nan, draw(seed=seed)[0])
    fit, expected = fitted(x, weights=weights, max_iter=1), baum_welch(START, x, weights)
    assert_close(fit.params, expected)
    assert_close(fit.objective, smoothed_normal(expected, x, LENGTHS).log_probs @ weights)


@given(seed=st.integers(0, 99))
def test_the_objective_never_falls(seed):
    trace = fitted(draw(seed=seed)[0], max_iter=40, tol=0).trace
    assert np.diff(trace).min() > -1e-3


@given(scale=st.sampled_from([2.0**-20, 1, 2.0**20]), shift=st.sampled_from([0, 1000]))
def test_a_fit_follows_the_units(scale, shift):
    def moved(params):
        means, variances = map(np.float64, params.emissions)
        return params._replace(emissions=lm.GaussianParams((means + shift) * scale, variances * scale**2))

    fit = fitted((X + shift) * scale, moved(START), max_iter=10, tol=0)
    assert_close(fit.params, moved(fitted(max_iter=10, tol=0).params), rtol=1e-3, atol=1e-3 * min(scale, 1))


def test_the_default_fit_is_as_good_as_one_from_the_truth():
    fit = lm.fit(KEY, MODEL, split(X, LENGTHS))
    assert fit.converged
    assert fit.log_likelihood > fitted(init=TRUTH).log_likelihood - 0.01
    assert fit.n_parameters == 2 + 6 + 12
    assert_close(fit.bic, -2 * smoothed_normal(fit.params, X, LENGTHS).log_probs.sum() + 20 * np.log(400))


def test_every_form_of_input_gives_the_same_fit():
    expected, frames = fitted(), [pd.DataFrame(x, columns=["a", "b"]) for x in split(X, LENGTHS)]
    frames[2] = frames[2][["b", "a"]].astype("Float64")
    for x in split(X, LENGTHS), [x.tolist() for x in split(X, LENGTHS)], frames:
        fit = fitted(x, lengths=None)
        assert_close(fit.params, expected.params, 0, 0)
    assert_close(fit.log_prob([frame[["b", "a"]] for frame in frames]), expected.log_prob(X, lengths=LENGTHS))
    assert_close(expected.log_prob(X.reshape(4, 100, 2)), expected.log_prob(X, lengths=np.full(4, 100.0)))


def test_weights_equal_repetition_and_zero_is_absence():
    pieces = split(X, LENGTHS)
    spoiled = [*pieces[:4], np.full((100, 2), np.inf)]
    weighted = fitted(spoiled, lengths=None, weights=[1, 2, 2, 1, 0], max_iter=5, tol=0)
    repeated = fitted([*pieces[:4], *pieces[1:3]], lengths=None, max_iter=5, tol=0)
    assert_close((weighted.params, weighted.bic), (repeated.params, repeated.bic), atol=1e-4)


def test_a_missing_step_is_not_padding():
    x = X[:6].copy()
    x[2:4], x[5, 0] = np.nan, np.nan
    evidence = normal_log_likelihoods(TRUTH.emissions, x)
    assert_close(MODEL.log_prob(TRUTH, x), logsumexp(every_path(*TRUTH[:2], evidence)[1]))
    assert abs(MODEL.log_prob(TRUTH, x) - MODEL.log_prob(TRUTH, x[[0, 1, 4, 5]])) > 0.01
    guesses = smoothed_normal(TRUTH, x, [6]).marginals @ TRUTH.emissions.means
    assert_close(MODEL.impute(TRUTH, x), np.where(np.isnan(x), guesses, x))


def test_priors_leave_forbidden_transitions_at_zero():
    allowed, concentrations = TRUTH.transitions > 0, 2.0 + 5 * np.eye(3)
    model = lm.HMM(MODEL.family, 3, allowed, lm.Dirichlet(3.0), lm.Dirichlet(concentrations))
    fit = fitted(init=TRUTH, model=model, max_iter=1)
    expected = baum_welch(TRUTH, X, pseudo=(2, concentrations - 1))
    assert_close(fit.params, expected)
    assert ((np.asarray(fit.params.transitions) > 0) == allowed).all()
    rows = zip(expected.transitions, concentrations, allowed, strict=True)
    prior = sum(stats.dirichlet.logpdf(p[on], a[on]) for p, a, on in rows)
    prior += stats.dirichlet.logpdf(expected.initial, [3] * 3)
    assert_close(fit.objective - fit.log_likelihood, prior, atol=1e-3)
    assert fit.n_parameters == 2 + 4 + 12


def test_zeros_in_init_stay_zero_and_a_glitch_is_survived():
    x, states = draw(ONE_WAY)
    fit = fitted(x, ONE_WAY)
    assert ((np.asarray(fit.params.transitions) == 0) == (ONE_WAY.transitions == 0)).all()
    assert fit.params.initial.tolist() == [1, 0, 0]
    assert fit.predict(x, lengths=LENGTHS).tolist() == states.tolist()
    x[0, 0], x[140, 0] = 40, 0
    assert_close(fitted(x, ONE_WAY, max_iter=1).params, baum_welch(ONE_WAY, x), rtol=1e-3, atol=1e-4)
    assert_close(
        MODEL.log_prob(ONE_WAY, x, lengths=LENGTHS), smoothed_normal(ONE_WAY, x, LENGTHS).log_probs, 1e-6
    )


def test_an_unvisited_state_is_kept_sound_and_named():
    far = START._replace(emissions=START.emissions._replace(means=np.array([[0, 0], [2, 2], [1000.0, 0]])))
    fit, text = warned_fit(MODEL, X, init=far, lengths=LENGTHS)
    assert "empty, with no rows: state 2" in text
    assert fit.diagnostics.empty.tolist() == [False, False, True]
    assert fit.converged
    assert_close(fit.params.transitions.sum(1), np.ones(3))


def test_sequences_of_one_step_are_a_mixture():
    fit = fitted(lengths=[1] * 400, max_iter=3, tol=0)
    start = lm.MixtureParams(START.initial, START.emissions)
    mixture = quiet_fit(lm.Mixture(MODEL.family, 3), X, init=start, max_iter=3, tol=0)
    assert_close(
        (fit.params.initial, fit.params.emissions, fit.objective), (mixture.params, mixture.objective)
    )
    assert_close(fit.params.transitions, START.transitions)


def test_labels_and_fixed_values():
    labels = np.where(np.arange(400) % 3 == 0, STATES, -1)
    x = np.where(np.arange(400)[:, None] % 9 == 0, np.nan, X)
    fit = fitted(x, labels=split(labels, LENGTHS), fixed=["initial", "emissions.covariances"], max_iter=1)
    ruled_out = np.where((labels[:, None] < 0) | (labels[:, None] == np.arange(3)), 0, -np.inf)
    evidence = normal_log_likelihoods(START.emissions, x) + ruled_out
    pairs = forward_backward(*START[:2], evidence, LENGTHS).pairs
    assert_close(fit.params.transitions, pairs / pairs.sum(1, keepdims=True))
    assert_close((fit.params.initial, fit.params.emissions.covariances), (START.initial, 2.0), 0, 0)
    assert fit.n_parameters == 6 + 6


def test_the_steps_and_the_bound():
    objective, statistics = lm.e_step(MODEL, START, X, lengths=LENGTHS)
    assert_close(lm.m_step(MODEL, statistics), baum_welch(START, X))
    assert_close(objective, smoothed_normal(START, X, LENGTHS).log_probs.sum())

    resp = np.random.default_rng(0).dirichlet(np.ones(3), 5)
    paths, scores = every_path(*START[:2], normal_log_likelihoods(START.emissions, X[:5]))
    for given_resp, q in (
        (resp, resp[np.arange(5), paths].prod(1)),
        (None, np.exp(scores - logsumexp(scores))),
    ):
        bound = lm.elbo(MODEL, START, X[:5], given_resp)
        assert_close((bound.expected_log_joint, bound.entropy), (q @ scores, stats.entropy(q)))
        assert_close(bound.value + bound.latent_kl, logsumexp(scores))


def test_soft_responsibilities_need_their_pairs_and_a_path_does_not():
    x, path = X[:6], np.array([0, 0, 1, 1, 2, 0])
    paths, scores = every_path(*START[:2], normal_log_likelihoods(START.emissions, x))
    members, probs = np.eye(3)[paths], np.exp(scores - logsumexp(scores))
    resp = np.tensordot(probs, members, 1)
    pairs = np.einsum("p,pti,ptj->tij", probs, np.roll(members, 1, axis=1), members)

    def stepped(resp, pairs=None):
        statistics = lm.e_step(MODEL, START, x, responsibilities=resp, pair_responsibilities=pairs)[1]
        return lm.m_step(MODEL, statistics)

    counts = pairs[1:].sum(0)
    assert_close(stepped(resp, pairs).transitions, counts / counts.sum(1, keepdims=True))
    assert_close(stepped(np.eye(3)[path]).transitions, np.array([[0.5, 0.5, 0], [0, 0.5, 0.5], [1, 0, 0]]))
    with pytest.raises(ValueError, match="pass pair_responsibilities too"):
        stepped(resp)
    with pytest.raises(ValueError, match="pair_responsibilities at row 1"):
        stepped(resp, pairs.mT)
    assert np.isnan(jax.jit(stepped)(resp).emissions.means).all()


def test_the_online_filter_and_the_forecast():
    fit, x, belief, total = fitted(), X[:20].copy(), None, 0.0
    x[7] = np.nan
    for row, expected in zip(x, fit.filter(x), strict=True):
        belief, log_prob = fit.filter_step(belief, row)
        total += log_prob
        assert_close(belief.probs, expected)
    assert_close(total, fit.log_prob(x)[0])

    _, transitions, (means, variances) = jax.tree.map(np.float64, fit.params)
    probs = np.array([belief.probs @ np.linalg.matrix_power(transitions, h) for h in range(1, 5)])
    forecast = fit.forecast(x, 4)
    assert_close((forecast.latent, forecast.mean), (probs, probs @ means))
    assert_close(
        np.einsum("tdd->td", forecast.covariance), probs @ (variances + means**2) - (probs @ means) ** 2
    )
    assert_close(fit.forecast([X[:3], x], 4).mean[1], forecast.mean)


def test_simulation_follows_the_chain():
    x, states = map(np.asarray, MODEL.sample(KEY, TRUTH, 30_000))
    counts = np.histogram2d(states[:-1], states[1:], 3)[0]
    assert_close(counts / counts.sum(1, keepdims=True), TRUTH.transitions, atol=0.02)
    assert counts[0, 2] == 0
    assert_close(np.std(x - TRUTH.emissions.means[states]), 1, atol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [100, 100]}, "lengths sum to 200, but x has 400"),
        ({"lengths": [400, 0]}, "sequence 1 is empty"),
        ({"lengths": [401, -1]}, "lengths has -1 for sequence 1"),
        ({"lengths": [199.5, 200.5]}, "whole numbers"),
        ({"x": [X, X[:0]], "lengths": None}, "sequence 1 of x is empty"),
        ({"x": X[:0], "lengths": None}, "empty sequence"),
        ({"x": [X, X[:5, :1]], "lengths": None}, "sequence 1 of x has 1 column"),
        ({"x": [X[:, 0], X[:, 1]], "lengths": None}, "could be steps or sequences"),
        ({"x": [X, X]}, "already split"),
        ({"weights": np.ones(400)}, "one per sequence"),
        ({"labels": [np.zeros(n + 1) for n in LENGTHS]}, "labels has 151 step"),
        ({"init": START._replace(transitions=np.diag([1.0, 0, 1]))}, "state 1 no successor"),
        ({"init": START._replace(transitions=np.diag([1.0, 1, 2]))}, "row 2 of init.transitions"),
        ({"model": lm.HMM(MODEL.family, 3, np.eye(3))}, "from state 0 to 1, which allowed forbids"),
        ({"model": lm.Mixture(MODEL.family, 3)}, "lengths are not used"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fitted(**options)


def test_frames_and_their_rows_are_matched_by_name():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal([0, 9], size=(64, 2)), columns=["a", "b"])
    fit = quiet_fit(lm.HMM(lm.Gaussian("diag"), 2), frame, restarts=1, max_iter=2)
    other = frame.assign(id="s")[["b", "id", "a"]]
    assert fit.filter_step(None, other.iloc[0])[1] == fit.filter_step(None, frame.to_numpy()[0])[1]
    expected = fit.log_prob([frame] * 3)
    assert_close(fit.log_prob([frame.to_numpy(), frame, other]), expected)
    assert_close(fit.log_prob(pd.Series([frame.to_numpy()] * 3)), expected)
    with pytest.raises(TypeError, match="pass a list"):
        fit.log_prob(other.groupby("id"))


def test_labels_that_the_chain_forbids_are_named():
    model, x = lm.HMM(lm.Poisson(), 2, allowed=[[1, 1], [0, 1]]), np.ones((2, 3, 1))
    with pytest.raises(ValueError, match="from state 1 to 0 at row 4, in sequence 1"):
        lm.fit(KEY, model, x, labels=np.array([[0, 1, 1], [0, 1, 0]]))


def test_bad_models_are_named():
    with pytest.raises(ValueError, match="allowed gives state 1 no successor"):
        lm.HMM(lm.Poisson(), 2, allowed=[[1, 1], [0, 0]])
    with pytest.raises(ValueError, match="allowed must hold booleans"):
        lm.HMM(lm.Poisson(), 2, allowed=np.full((2, 2), 0.5))
    with pytest.raises(ValueError, match="no conjugate prior"):
        lm.Variational(lm.HMM(lm.StudentT(), 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_family_scores_and_climbs_with_gaps(name):
    case, lengths = CASES[name], [400, 240]
    x, _, extra = case.draw(missing=0.1)
    chain = np.array([0.25, 0.75]), np.array([[0.75, 0.25], [0.5, 0.5]])
    start = lm.HMMParams(*chain, case.components)
    fit = fitted(x, start, lm.HMM(case.family, 2), lengths, max_iter=10, tol=0, **extra)

    def log_likelihood(params):
        evidence = case.log_joint(lm.MixtureParams(np.ones(2), params.emissions), x, **extra)
        return forward_backward(*params[:2], evidence, lengths).log_probs.sum()

    assert_close(fit.log_likelihood, log_likelihood(fit.params))
    assert np.diff(np.r_[log_likelihood(start), fit.trace]).min() > -2e-3


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["line", "cycle"])
def test_default_starts_fit_the_order_of_a_constrained_chain(shape):
    k, lengths = 6, [120] * 8
    transitions = 0.9 * np.eye(k) + 0.1 * np.roll(np.eye(k), 1, axis=1)
    transitions[-1] = transitions[-1] if shape == "cycle" else np.eye(k)[-1]
    truth = normal_hmm(
        np.eye(k)[0], transitions, 7 * np.array([[2, 0], [0, 1], [1, 1], [0, 0], [2, 1], [1, 0]])
    )
    x, states = draw(truth, lengths=lengths)
    fit = lm.fit(KEY, lm.HMM(MODEL.family, k, transitions > 0), x, lengths=lengths, restarts=4)
    assert same_partition(fit.predict(x, lengths=lengths), states)


@pytest.mark.slow
def test_a_partition_starts_a_fit_in_either_folding():
    expected = fitted(init=TRUTH._replace(transitions=START.transitions)).objective
    for parallel in False, True:
        model = lm.HMM(MODEL.family, 3, parallel=parallel)
        assert_close(fitted(init=None, model=model, init_labels=split(STATES, LENGTHS)).objective, expected)


@pytest.mark.slow
def test_jit_and_vmap_equal_eager_with_traced_lengths():
    def run(x, lengths):
        return lm.fit(KEY, MODEL, x, lengths=lengths, init=START, max_iter=5, tol=0)

    fits = jax.jit(jax.vmap(run))(np.stack([X, X]), np.array([LENGTHS, [150, 1, 60, 89, 99]]))
    assert_close(jax.tree.map(lambda leaf: leaf[0], fits.params), fitted(max_iter=5, tol=0).params, atol=1e-4)
    assert fits.diagnostics.invalid_input.tolist() == [False, True]
    assert not fits.converged[1]


@pytest.mark.slow
def test_large_data_takes_the_fast_kernels_and_agrees():
    lengths = [30_000] + [10] * 1000
    x, _ = draw(lengths=lengths)
    fit = lm.fit(KEY, MODEL, x, lengths=lengths, restarts=4)
    assert_close(fit.trace[-1], smoothed_normal(fit.params, x, lengths).log_probs.sum())
    assert fit.log_likelihood > smoothed_normal(TRUTH, x, lengths).log_probs.sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "slack"),
    [
        (lm.Gradient(optax.lbfgs()), 0.02),
        (lm.GeneralizedEM(optax.adam(0.02)), 0.02),
        (lm.Gradient(optax.adam(optax.exponential_decay(0.05, 200, 0.5)), batch_size=5), 1.0),
    ],
    ids=["lbfgs", "generalized", "minibatch"],
)
def test_optax_methods_reach_the_optimum_of_em(method, slack):
    model, lengths = lm.HMM(MODEL.family, 3, TRUTH.transitions > 0), [20] * 20
    start = TRUTH._replace(emissions=START.emissions)
    fit = fitted(X, start, model, lengths, method=method)
    assert abs(fit.objective - fitted(X, start, model, lengths).objective) < slack
    assert ((np.asarray(fit.params.transitions) == 0) == (TRUTH.transitions == 0)).all()


class Exponential(lm.Family):
    def init(self, key, data, resp):
        return resp.sum(0) / (data[:, 0] @ resp)

    def log_prob(self, params, data):
        return jax.numpy.log(params)[None] - data * params[None]

    def constraints(self, params):
        return "positive"


@pytest.mark.slow
def test_a_users_family_with_missing_steps():
    rng = np.random.default_rng(0)
    states = draw_states(rng, [0.5, 0.5], np.array([[0.9, 0.1], [0.1, 0.9]]), [600])
    x = np.where(rng.random(600) < 0.1, np.nan, exact32(rng.exponential(np.array([1.0, 10])[states])))
    fit = lm.fit(KEY, lm.HMM(Exponential(), 2), x, restarts=2)
    rates = np.float64(fit.params.emissions)
    found = forward_backward(*fit.params[:2], np.nan_to_num(np.log(rates) - x[:, None] * rates), [600])
    resp = found.marginals[~np.isnan(x)]
    assert_close(fit.model.log_prob(fit.params, x), found.log_probs)
    assert_close(rates, resp.sum(0) / (x[~np.isnan(x)] @ resp), rtol=5e-3)


def log_beta(concentrations):
    return gammaln(concentrations).sum(-1) - gammaln(concentrations.sum(-1))


def test_the_variational_bound_is_exact_for_known_states_and_below_the_evidence_otherwise():
    x, allowed = np.array([0, 0, 1, 0, 1, 1, 1, 1]), np.array([[1, 1], [0, 1]])
    model = lm.Variational(lm.HMM(lm.Bernoulli(lm.Beta(1, 1)), 2, allowed, None, lm.Dirichlet(2.0)))

    def log_joint(path):
        moves, outcomes = (
            np.histogram2d(a, b, 2, [(0, 1)] * 2)[0] for a, b in ((path[:-1], path[1:]), (path, x))
        )
        return np.log(0.5) + log_beta(2 + moves[0]) - log_beta(np.full(2, 2)) + log_beta(1 + outcomes).sum()

    paths = (np.arange(8) >= np.arange(9)[:, None]).astype(int)
    known = quiet_fit(model, x, labels=paths[4], restarts=1)
    assert_close(known.objective, log_joint(paths[4]))
    assert_close(known.params.transitions.concentration, np.array([[5, 3], [0, 5]]))
    free = quiet_fit(model, x, labels=np.full(8, -1), restarts=1)
    assert log_joint(paths[4]) < free.objective < logsumexp([log_joint(path) for path in paths])
    assert np.diff(free.trace).min() > -1e-5


@pytest.mark.slow
def test_a_variational_fit_prunes_scores_and_draws():
    fit = lm.fit(KEY, lm.Variational(lm.HMM(MODEL.family, 5)), X, lengths=LENGTHS).prune(0.02)
    mean = fit.mean_params()
    assert fit.model.k == 3
    assert_close(fit.log_prob(X, lengths=LENGTHS), smoothed_normal(mean, X, LENGTHS).log_probs)
    assert_close(fit.sample_params(KEY, 4000).transitions.mean(0), mean.transitions, atol=0.01)
    assert same_partition(fit.predict(TRUTH.emissions.means[:, None]), [0, 1, 2])


@pytest.mark.slow
def test_a_variational_fit_reaches_the_same_bound_by_gradients():
    model = lm.Variational(lm.HMM(MODEL.family, 3, TRUTH.transitions > 0))
    fits = [fitted(X, None, model, init_labels=STATES, method=m) for m in (None, lm.Gradient(optax.lbfgs()))]
    assert abs(fits[0].objective - fits[1].objective) < 0.05


@pytest.mark.slow
def test_a_gradient_through_a_fit_matches_finite_differences(x64):
    def outcome(x, weights):
        fit = lm.fit(KEY, MODEL, x, lengths=LENGTHS, weights=weights, init=TRUTH, tol=1e-15)
        return fit.params.transitions[1, 0] + fit.params.emissions.means[2, 1] + fit.objective / 400

    rng = np.random.default_rng(0)
    point, direction = (X, np.ones(5)), (rng.normal(size=X.shape), rng.normal(size=5))
    ends = [outcome(*(a + h * b for a, b in zip(point, direction, strict=True))) for h in (1e-4, -1e-4)]
    slope = sum((a * b).sum() for a, b in zip(jax.grad(outcome, (0, 1))(*point), direction, strict=True))
    assert float(slope) == pytest.approx(float(ends[0] - ends[1]) / 2e-4, rel=1e-4)
