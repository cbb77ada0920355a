"""Stepwise EM, and updates of a fit."""

import jax
import numpy as np
import optax
import pytest

import latentmix as lm
from latentmix.fitting.pure import steps
from latentmix.models.base.abilities import supported
from latentmix.parameters.fixed import NOTHING
from tests.cases import CASES
from tests.helpers import (
    KEY,
    assert_close,
    best_params,
    clusters,
    labelled_params,
    log_prob,
    mixture,
    quiet_fit,
    random_params,
    slow_except,
)
from tests.spread import LENGTHS, STEPS, problem

X, LABELS = clusters(gap=3.0)
OTHERS = {
    "tied": (mixture("tied"), X, {"init": random_params("tied")}),
    **{name: problem(name) for name in ("k-means", "variational", "hmm", "state space")},
}


@pytest.mark.parametrize("name", slow_except(["full"], [*CASES, *OTHERS]))
def test_statistics_give_the_same_step_about_any_parameters(name):
    if name in CASES:
        x, _, options = CASES[name].draw(missing=0.1)
        model, params = CASES[name].model, CASES[name].params
        options["weights"] = np.linspace(0, 1, len(x)) < 0.05
    else:
        model, x, options = OTHERS[name]
        params = options.get("init") or quiet_fit(model, x, **options | {"max_iter": 0}).params
        options = {"lengths": options.get("lengths")}
    found = lm.e_step(model, params, x, **options)[1]

    @jax.jit
    def both_steps(model, old, sums):
        new = supported(model._em).maximize(old, sums, NOTHING)
        again = supported(model._em).maximize(new, supported(model._em).recentred(sums, old, new), NOTHING)
        return model._publish(new), model._publish(again)

    model = steps._with_constant_flipped(found._context.mean().model)
    once, twice = both_steps(model, model._to_working(found._context.mean().params), found._sums)
    if name in ("t", "t low rank"):
        # Its M-step is one of Newton's.
        once, twice = (params._replace(components=params.components[:2]) for params in (once, twice))
    if name == "negative binomial":
        # So is that of its sizes.
        once, twice = (params._replace(components=params.components.means) for params in (once, twice))
    if name == "count regression":
        once, twice = (params._replace(components=params.components[:2]) for params in (once, twice))
    assert_close(twice, once, 2e-4, 2e-4)


def test_one_batch_of_all_the_rows_is_plain_em():
    start = random_params("full")
    fit = quiet_fit(mixture(), X, method=lm.MinibatchEM(10**6), init=start, **STEPS)
    assert_close(fit.params, quiet_fit(mixture(), X, method=lm.EM(), init=start, **STEPS).params, 1e-3, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        mixture(),
        lm.Mixture(lm.StudentT(lm.LowRank(1)), 3),
        lm.Variational(lm.Mixture(lm.Gaussian("diag"), 3, lm.StickBreaking())),
    ],
    ids=["full", "t", "sticks"],
)
def test_three_epochs_come_near_the_optimum(model):
    x, labels = clusters(gap=1.5, rows=30_000)
    x, start = x[labels.argsort()], np.where(np.arange(len(x)) % 4, np.arange(len(x)) % 3, np.sort(labels))
    weights = np.where(np.sort(labels) == 2, 3, 1)
    best = quiet_fit(model, x, init_labels=start, weights=weights)
    fit = quiet_fit(model, x, init_labels=start, weights=weights, method=lm.MinibatchEM(64), max_iter=3)
    assert abs(best.objective - fit.objective) < 0.01 * weights.sum()
    assert abs(fit.trace[-1] - fit.objective) < 0.01 * weights.sum()
    assert_close(fit.diagnostics.effective_counts.sum(), weights.sum(), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hmm", "state space"])
def test_sequences_are_drawn_whole(name):
    model, x, options = problem(name)
    options = {**options, "lengths": np.full(59, 17), "weights": None, "max_iter": 300, "tol": None}
    best, fit = (quiet_fit(model, x, **options, method=method) for method in (None, lm.MinibatchEM(8)))
    assert fit.converged
    assert abs(best.objective - fit.objective) < 0.01 * len(x)


@pytest.mark.slow
def test_an_optimizer_takes_minibatches_of_a_stream():
    method, start = lm.Gradient(optax.adam(0.02), 50), {"init": random_params("diag"), "max_iter": 60}
    fit = quiet_fit(mixture("diag"), [X[:250], X[250:]], method=method, **start)
    assert abs(fit.objective - quiet_fit(mixture("diag"), X, init_labels=LABELS).objective) < 0.01 * len(X)


def test_settings_are_checked():
    for arguments, message in ((0,), "batch_size must be"), ((8, 0.2), "decay must be"):
        with pytest.raises(ValueError, match=message):
            lm.MinibatchEM(*arguments)


def test_updates_add_up_to_the_fit_of_all_the_rows():
    x = X + 1000
    fit = quiet_fit(mixture(), x[:100], labels=LABELS[:100], init_labels=LABELS[:100])
    for rows in slice(100, 101), slice(101, 101), slice(101, 600):
        before, fit = fit, fit.update(x[rows], labels=LABELS[rows])
    assert_close(fit.params, labelled_params("full", np.float32(x).astype(float), LABELS), 1e-4, 1e-4)
    assert_close(fit.diagnostics.effective_counts, np.bincount(LABELS))
    assert_close(before.update(x[rows]).objective, log_prob("full", before.params, x[rows]).sum(), 1e-4)
    assert_close(fit.update(np.full((1, 3), np.nan)).params, fit.params, 0, 0)
    assert "latest rows" in repr(fit)
    with pytest.raises(ValueError, match="an updated fit"):
        _ = fit.bic
    with pytest.raises(ValueError, match="infinite value"):
        fit.update([[np.inf, 0, 0]])


def test_forgetting_weights_the_earlier_rows_down():
    fit = quiet_fit(mixture(), X[:100], labels=LABELS[:100], init_labels=LABELS[:100])
    # The statistics must follow the components to their new places.
    order = np.array([2, 0, 1])
    fit = fit._of_components(order).update(X[100:], labels=order.argsort()[LABELS[100:]], forget=0.75)
    resp = np.eye(3)[LABELS][:, order] * np.where(np.arange(600) < 100, 0.25, 1)[:, None]
    assert_close(fit.params, best_params("full", X, resp), 1e-4, 1e-4)


@pytest.mark.slow
def test_a_variational_chain_is_updated_under_scan():
    model, (x, labels) = lm.Variational(lm.HMM(lm.Gaussian("diag"), 3)), clusters(rows=sum(LENGTHS))
    fit = lm.fit(KEY, model, x, lengths=LENGTHS, init_labels=labels)
    later, _ = jax.lax.scan(
        lambda fit, x: (fit.update(x), None), fit, np.float32(x[:1000]).reshape(10, 100, 3)
    )
    gained = later.params.transitions.concentration - fit.params.transitions.concentration
    pairs = np.eye(3)[labels[:1000]].reshape(10, 100, 3)
    assert_close(gained, np.einsum("sti,stj->ij", pairs[:, :-1], pairs[:, 1:]), 1e-4)
