"""Item response models, against dense quadrature in float64."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logsumexp, softmax

import latentmix as lm
from tests.helpers import KEY, assert_close, quiet_fit, warned_fit

GRID = np.linspace(-8, 8, 801)
MODEL = lm.ItemResponse("graded")
TRUTH = lm.ItemResponseParams(
    np.array([1.0, 2.0, -1.5, 0.7, 1.2]), np.array([[1.0, -1], [2, 0], [0.5, -0.5], [0, -2], [1, 0]])
)


def curves(params, abilities):
    """(abilities, items, categories)."""
    slopes, intercepts = np.float64(params.slopes), np.float64(params.intercepts)
    reaching = expit(np.multiply.outer(abilities, slopes)[:, :, None] + intercepts)
    return -np.diff(reaching, prepend=1, append=0)


def log_joint(params, x):
    """(rows, grid)."""
    probs = np.maximum(curves(params, GRID * float(params.latent_variance) ** 0.5), 1e-300)
    indicators = x[:, :, None] == np.arange(probs.shape[2])
    return np.tensordot(indicators, np.log(probs), ([1, 2], [1, 2])) - GRID**2 / 2 - logsumexp(-(GRID**2) / 2)


def log_likelihood(params, x):
    return logsumexp(log_joint(params, x), axis=1).sum()


def draw(params=TRUTH, seed=0, missing=0.2, rows=600):
    rng = np.random.default_rng(seed)
    probs = curves(params, rng.normal(size=rows) * params.latent_variance**0.5)
    x = (rng.random((*probs.shape[:2], 1)) > probs.cumsum(2)[:, :, :-1]).sum(2)
    return np.where(rng.random(x.shape) < missing, np.nan, x)


def test_inference_matches_dense_quadrature():
    params, x = TRUTH._replace(latent_variance=2.0), draw(rows=40)
    joint, abilities = log_joint(params, x), GRID * 2**0.5
    posterior = softmax(joint, axis=1)
    mean = posterior @ abilities
    assert_close(MODEL.log_prob(params, x), logsumexp(joint, axis=1))
    assert_close(MODEL.abilities(params, x), (mean, np.sqrt(posterior @ abilities**2 - mean**2)), 1e-4, 1e-4)
    modes = np.tensordot(posterior, curves(params, abilities), 1).argmax(2)
    assert_close(MODEL.impute(params, x), np.where(x == x, x, modes))
    assert np.isnan(MODEL.log_prob(params, [[3, 0, 0, 0, 0], [0.5, 0, 0, 0, 0]])).all()


def test_information_matches_finite_differences():
    params, at = TRUTH._replace(latent_variance=2.0), np.array([-3, 0, 0.5, 4])
    slopes = (curves(params, at + 1e-5) - curves(params, at - 1e-5)) / 2e-5
    assert_close(MODEL.item_information(params, at), (slopes**2 / curves(params, at)).sum(2), 1e-4)


def test_samples_follow_the_curves():
    x, abilities = map(np.float64, MODEL.sample(KEY, TRUTH, 100_000))
    errors = (x[:, :, None] == np.arange(3)) - curves(TRUTH, abilities[:, 0])
    assert_close((errors.mean(0), (errors * abilities[:, :, None]).mean(0)), (0, 0), atol=0.006)


@given(seed=st.integers(0, 1000))
def test_em_climbs_to_a_maximum_and_most_slopes_are_positive(seed):
    x = draw(seed=seed)
    fit = quiet_fit(MODEL, x, jax.random.key(seed), method=lm.EM(), restarts=1, max_iter=200, tol=0)
    best = log_likelihood(fit.params, x)
    assert np.diff(fit.trace).min() > 2e-6 * best
    assert fit.log_likelihood == pytest.approx(best, rel=1e-5)
    assert np.sign(fit.params.slopes).tolist() == np.sign(TRUTH.slopes).tolist()
    for name in "slopes", "intercepts":
        nudged = fit.params._replace(**{name: getattr(fit.params, name) * (0.99 + 0.02 * (seed % 2))})
        assert log_likelihood(nudged, x) < best


def test_unused_answers_and_an_item_answered_alike_change_nothing_else():
    x, options = draw(), {"method": lm.EM(), "restarts": 1, "max_iter": 200, "tol": 0}
    frame = pd.DataFrame(np.array([1, 2, 4, np.nan])[np.nan_to_num(x, nan=3).astype(int)]).assign(dull=2)
    (fit, text), plain = warned_fit(MODEL, frame, **options), quiet_fit(MODEL, x, **options)
    assert "everyone gives the same answer to column 'dull'" in text
    assert_close(fit.log_likelihood, plain.log_likelihood)
    assert_close(fit.params.slopes, np.append(plain.params.slopes, 0), atol=1e-3)
    assert fit.n_parameters == plain.n_parameters == 15
    assert np.isfinite(fit.log_prob([[0, 3, 3, 0, 1, 0]])).all()


@pytest.mark.slow
def test_integer_weights_equal_repeated_rows():
    x, weights = draw(), np.resize([0, 3, 1, 0], 600)
    steps = lm.e_step(MODEL, TRUTH, x, weights=weights), lm.e_step(MODEL, TRUTH, np.repeat(x, weights, 0))
    assert_close(*((value, lm.m_step(MODEL, statistics)) for value, statistics in steps), 1e-4)


@pytest.mark.slow
def test_a_long_test_gets_a_finer_grid_and_a_coarse_one_warns():
    rng, model = np.random.default_rng(1), lm.ItemResponse("2pl")
    truth = lm.ItemResponseParams(rng.uniform(1, 3, 200), rng.normal(size=(200, 1)))
    x = draw(truth, missing=0, rows=1000)
    fit = lm.fit(KEY, model, x)
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.params, x), abs=0.05)
    assert fit.log_likelihood > log_likelihood(truth, x) + 150
    assert "too coarse" in warned_fit(lm.ItemResponse("2pl", nodes=21), x, init=fit.params, max_iter=0)[1]


def test_the_grid_refines_itself_for_steep_items(tmp_path):
    truth = lm.ItemResponseParams(np.full(16, 6.0), np.linspace(-2, 2, 16)[:, None] + [2, -2])
    x = draw(truth, missing=0, rows=200)
    fit = quiet_fit(MODEL, x, init=truth, method=lm.EM(), max_iter=3)
    assert not fit.diagnostics.coarse_grid
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.params, x), abs=0.01)

    lm.save(tmp_path / "fit.npz", fit)
    posterior = softmax(log_joint(fit.params, x), axis=1)
    errors = np.sqrt(posterior @ GRID**2 - (posterior @ GRID) ** 2)
    for found in MODEL.abilities(fit.params, x), jax.jit(lm.load(tmp_path / "fit.npz").abilities)(x):
        assert_close(found.standard_error, errors, 1e-3)

    def first_slope(weights):
        return quiet_fit(
            MODEL, x, weights=weights, init=truth, method=lm.EM(), max_iter=1, tol=0
        ).params.slopes[0]

    # Only the weights' ratios matter.
    assert abs(jax.grad(first_slope)(np.ones(200, np.float32)).sum()) < 1e-3


@pytest.mark.slow
def test_an_update_takes_in_new_answers_and_a_rasch_model_keeps_to_its_form():
    model, x = (
        lm.ItemResponse("rasch"),
        draw(lm.ItemResponseParams(np.array([1, 1, -1, -1, 0]), np.zeros((5, 1)))),
    )
    fit, text = warned_fit(model, np.where(np.arange(5) == 4, 1, x), restarts=1)
    assert "same answer to column 4" in text
    with pytest.warns(lm.FitWarning, match="next to no spread"):
        assert fit.update(x).params.intercepts[4, 0] == pytest.approx(np.log(3.5), abs=0.3)
    with pytest.raises(ValueError, match="holds slopes at one"):
        lm.fit(KEY, model, x, init=fit.params._replace(slopes=np.arange(5)))


@pytest.mark.slow
def test_a_repeated_item_is_named():
    x = draw(missing=0)
    fit, text = warned_fit(MODEL, np.column_stack([x, x[:, 1]]))
    assert "the slope is at its limit for column 1, column 5" in text
    assert fit.converged


@pytest.mark.slow
def test_a_batch_under_jit_and_gradient_ascent_reach_the_same_rasch_fit():
    truth = lm.ItemResponseParams(np.ones(5), TRUTH.intercepts[:, :1], 2.0)
    model, batch = lm.ItemResponse("rasch"), np.float32([draw(truth, seed) for seed in range(2)])
    fits = jax.jit(jax.vmap(lambda x: lm.fit(KEY, model, x, restarts=1)))(batch)
    fit = lm.fit(KEY, model, batch[1], restarts=1, method=lm.Gradient(optax.lbfgs()))
    assert_close(jax.tree.map(lambda leaf: leaf[1], fits.params), fit.params, 0.01, 0.01)
    assert fit.log_likelihood > log_likelihood(truth, batch[1])


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("2pl", 2, "from 0 to 1"),
        ("rasch", -1, "from 0 to 1"),
        ("graded", 0.5, "whole"),
        ("graded", 99, "to 31"),
    ],
)
def test_answers_out_of_range_are_refused(kind, value, message):
    with pytest.raises(ValueError, match=f"row 1, column 2; .*{message}"):
        lm.fit(KEY, lm.ItemResponse(kind), [[0, 1, 0], [1, 0, value]])


def test_an_answer_beyond_unused_codes_is_refused_unless_it_is_declared():
    x, options = draw(), {"method": lm.EM(), "restarts": 1, "max_iter": 0}
    x[7, 3] = 5
    with pytest.raises(ValueError, match="answer 5 in column 3, but no item has any from 3 to 4"):
        lm.fit(KEY, MODEL, x)
    assert quiet_fit(lm.ItemResponse("graded", 6), x, **options).params.intercepts.shape == (5, 5)
    assert quiet_fit(MODEL, x, weights=np.arange(600) != 7, **options).model.n_categories == 3
    with pytest.raises(ValueError, match="answer 5 in column 3"):
        lm.fit(KEY, MODEL, pd.DataFrame(x).astype("category"))
    declared = pd.DataFrame(x).astype(pd.CategoricalDtype([0, 1, 2, 5, 6]))
    assert np.isfinite(quiet_fit(MODEL, declared, **options).log_prob([[6, 0, 0, 0, 0]]))


@pytest.mark.parametrize("keys", [[1, 1, 1, 1, 1, 1], [1, -1, 1, 1, -1, 1]], ids=["alike", "reversed"])
def test_the_reversed_items_of_a_rasch_model_are_named(keys):
    x = draw(lm.ItemResponseParams(np.array(keys), np.zeros((6, 1)), 2.0))
    text = warned_fit(lm.ItemResponse("rasch"), x, restarts=1)[1]
    assert "items rise: column 1, column 4." in text if -1 in keys else not text
