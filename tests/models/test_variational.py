"""Variational mixtures, against closed-form evidence, enumeration and SciPy."""

import pickle
from functools import cache

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import betaln, logsumexp, xlogy
from sklearn.datasets import make_blobs

import latentmix as lm
from tests import evidence
from tests.cases import CASES
from tests.evidence import CONJUGATES
from tests.helpers import (
    KEY,
    assert_close,
    clusters,
    exact32,
    mixture,
    quiet_fit,
    same_partition,
    slow_except,
)

NAMES = slow_except(["full"], CONJUGATES)
GRADIENT = lm.Gradient(optax.adam(0.02))
WEIGHTS_PRIOR = lm.Dirichlet([0.5, 2.0])
X, LABELS = clusters(gap=6.0, columns=2)


def of_partition(counts):
    return evidence.sequence(counts, np.array([0.5, 2.0]))


def partition_fit(name, x, labels, **options):
    """At k = 2, on 32 rows or fewer, so that all such fits of a family share their programs."""
    return quiet_fit(CONJUGATES[name].model(2, WEIGHTS_PRIOR), x, init_labels=labels, **options)


@cache
def sticks():
    return lm.fit(KEY, lm.Variational(lm.Mixture(lm.Gaussian(), 12, lm.StickBreaking())), X)


@pytest.mark.parametrize("name", slow_except(["full", "product"], CONJUGATES))
def test_one_component_gives_the_evidence_and_its_predictive(name):
    conjugate = CONJUGATES[name]
    x, _ = conjugate.draw(40)
    fit = lm.fit(KEY, conjugate.model(1), x[:30], restarts=1)
    known = conjugate.evidence([x[:30]])
    assert_close(fit.objective, known, rtol=2e-6, atol=2e-4)
    added = [conjugate.evidence([np.vstack([x[:30], row])]) - known for row in x[30:]]
    assert_close(fit.log_prob(x[30:]), np.array(added), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONJUGATES)
def test_two_components_against_enumeration(name):
    conjugate = CONJUGATES[name]
    x, labels = conjugate.draw(8)
    start, fit = (partition_fit(name, x, labels, max_iter=steps) for steps in (0, 1000))
    # For a given partition, the mean-field posterior is exact.
    known = conjugate.evidence([x[labels == 0], x[labels == 1]]) + of_partition(np.bincount(labels))
    assert_close(lm.elbo(start.model, start.params, x, np.eye(2)[labels]).value, known, atol=2e-4)
    assert known - 2e-4 < fit.objective < conjugate.enumerated(x, of_partition)
    for seed in range(5):
        x, _ = conjugate.draw(32, seed=seed)
        trace = partition_fit(
            name, x, np.random.default_rng(seed).permutation(32) % 2, tol=0, max_iter=40
        ).trace
        assert (np.diff(trace) > -3e-4).all()


@pytest.mark.slow
def test_sticks_against_enumeration():
    def of_counts(counts):
        return betaln(1 + counts[0], 3 + counts[1]) - betaln(1, 3)

    conjugate = CONJUGATES["poisson"]
    (x, labels), model = conjugate.draw(8), conjugate.model(2, lm.StickBreaking(3))
    start, fit = (quiet_fit(model, x, init_labels=labels, max_iter=steps) for steps in (0, 1000))
    known = conjugate.evidence([x[labels == 0], x[labels == 1]]) + of_counts(np.bincount(labels))
    assert_close(lm.elbo(model, start.params, x, np.eye(2)[labels]).value, known, atol=2e-4)
    assert known - 2e-4 < fit.objective < conjugate.enumerated(x, of_counts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scale"), [("poisson", 1e5), ("multinomial", 1e4), ("bernoulli", 1), ("full", 1)]
)
def test_float32_holds_the_evidence_of_much_data(name, scale):
    conjugate, rng = CONJUGATES[name], np.random.default_rng(0)
    x = (
        exact32(rng.poisson(scale * np.arange(1, 5), (200_000, 4)))
        if scale > 1
        else conjugate.draw(200_000)[0]
    )
    fit = lm.fit(KEY, conjugate.model(1), x, restarts=1)
    known = conjugate.evidence([x])
    assert_close(fit.objective, known, rtol=5e-6)
    assert_close(fit.log_prob(x[:1]), known - conjugate.evidence([x[1:]]), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "tied", "spherical", "bernoulli", "multinomial", "product"])
def test_optax_reaches_the_bound_of_coordinate_ascent(name):
    conjugate = CONJUGATES[name]
    x, labels = conjugate.draw(missing=0.1 * (name in ("spherical", "bernoulli", "product")))
    options = {"init_labels": labels, "weights": np.arange(len(x)) % 3, "max_iter": 5000}
    model = conjugate.model(2, lm.StickBreaking() if name == "tied" else None)
    closed, fit = (lm.fit(KEY, model, x, method=method, **options) for method in (lm.EM(), GRADIENT))
    assert abs(fit.objective - closed.objective) < 0.01
    assert (np.diff(closed.trace) > -0.003).all()
    assert_close(fit.mean_params(), closed.mean_params(), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bernoulli", "categorical", "poisson"])
def test_missing_cells_are_left_out_exactly(name):
    conjugate = CONJUGATES[name]
    x, _ = conjugate.draw(30, missing=0.3)
    assert_close(lm.fit(KEY, conjugate.model(1), x, restarts=1).objective, conjugate.evidence([x]), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["full", "tied", "diag", "spherical"])
def test_the_predictive_integrates_to_one_and_is_what_is_sampled(covariance):
    fit = quiet_fit(lm.Variational(mixture(covariance, 4)), X[:30], restarts=2)
    # A grid that reaches far into the tails.
    angles = (np.arange(500) + 0.5) / 500 * np.pi - np.pi / 2
    points, widths = 5 * np.tan(angles), 5 * np.pi / 500 / np.cos(angles) ** 2
    density = np.exp(np.float64(fit.log_prob(np.stack(np.meshgrid(points, points), 2).reshape(-1, 2))))
    masses = density.reshape(500, 500) * np.outer(widths, widths)
    assert abs(masses.sum() - 1) < 1e-3
    marginal = np.exp(fit.log_prob(np.c_[points, np.full(500, np.nan)]))
    assert_close(marginal * widths, masses.sum(0), atol=1e-5)
    drawn = np.asarray(fit.sample(KEY, 20_000)[0])
    assert (
        stats.kstest(
            drawn[:, 0], lambda v: np.interp(v, 5 * np.tan(angles + np.pi / 1001), masses.sum(0).cumsum())
        ).pvalue
        > 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["poisson", "multinomial"])
def test_predictive_counts_are_what_is_sampled(name):
    fit = lm.fit(KEY, CONJUGATES[name].model(1), CONJUGATES[name].draw(2)[0], restarts=1)
    drawn = np.asarray(fit.sample(KEY, 20_000)[0])[:, 0]
    posterior = jax.tree.map(lambda leaf: np.float64(leaf[0]), fit.params.components)
    if name == "poisson":
        known = stats.nbinom(posterior.shape[0], posterior.rate[0] / (1 + posterior.rate[0]))
    else:
        known = stats.betabinom(20, posterior.concentration[0], posterior.concentration[1:].sum())
    assert_close(np.array([drawn.mean(), drawn.var()]), np.array(known.stats()), rtol=0.05)


@pytest.mark.slow
def test_sticks_keep_three_components_of_twelve():
    fit = sticks()
    pruned = fit.prune()
    assert fit.converged
    assert np.flatnonzero(~fit.diagnostics.inactive).tolist() == [0, 1, 2]
    assert "9 of 12" in str(fit)
    assert pruned.model.k == len(pruned.diagnostics.effective_counts) == 3
    assert same_partition(pruned.predict(X), LABELS)
    assert_close(pruned.log_prob(X), fit.log_prob(X), atol=0.05)
    assert_close(fit.posterior(X).sum(0), fit.diagnostics.effective_counts, atol=0.01)
    assert fit.prune(0.9).model.k == 1
    assert pickle.loads(pickle.dumps(fit)).model.k == 12


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_no_spare_stick_stays_where_the_bound_is_higher_without_it(seed):
    x, labels = make_blobs(600, centers=[[0, 0], [7, 0], [0, 7]], random_state=seed)
    fit = lm.fit(KEY, lm.Variational(lm.Mixture(lm.Gaussian(), 12, lm.StickBreaking())), x)
    params = lm.m_step(fit.model, lm.e_step(fit.model, fit.params, x, responsibilities=np.eye(12)[labels])[1])
    assert fit.objective > lm.fit(KEY, fit.model, x, init=params).objective - 0.05


@pytest.mark.slow
def test_an_outlier_does_not_merge_the_clusters():
    x = np.vstack([X[:-1], [1e4, 1e4]])
    fit = lm.fit(KEY, lm.Variational(lm.Mixture(lm.Gaussian(), 12, lm.StickBreaking())), x)
    assert same_partition(fit.predict(x), [*LABELS[:-1], 3])


def far_apart(gap, columns=2):
    rng, labels = np.random.default_rng(0), np.arange(600) % 6
    return gap * rng.normal(size=(6, columns))[labels] + rng.normal(size=(600, columns)), labels


@pytest.mark.parametrize("gap", [30, 1000])
@pytest.mark.parametrize("covariance", slow_except(["full"], ["full", "tied", "diag", "spherical"]))
def test_the_default_prior_does_not_widen_clusters_by_their_gaps(covariance, gap):
    x, labels = far_apart(gap)
    fit = lm.fit(KEY, lm.Variational(mixture(covariance, 6)), x, init_labels=labels)
    found = np.asarray(fit.mean_params().components.covariances)
    variances = np.diagonal(found, axis1=-2, axis2=-1) if covariance in ("full", "tied") else found
    assert abs(variances.mean() - np.mean([x[labels == j].var(0) for j in range(6)])) < 0.05


@pytest.mark.slow
def test_the_default_prior_does_not_widen_many_clusters():
    rng = np.random.default_rng(0)
    labels = rng.permutation(144 * 40) % 144
    x = rng.normal(30 * np.c_[labels // 12, labels % 12])
    fit = lm.fit(KEY, lm.Variational(mixture("diag", 144)), x, init_labels=labels)
    assert abs(fit.mean_params().components.covariances.mean() - 1) < 0.07


@pytest.mark.slow
def test_the_prior_of_far_clusters_is_the_same_at_every_k():
    x, _ = far_apart(100)
    fits = [quiet_fit(lm.Variational(mixture("diag", k)), x, restarts=8) for k in (5, 6, 7)]
    for fit in fits[1:]:
        assert_close(fit.model.model.family.prior, fits[0].model.model.family.prior)
    assert fits[0].objective < fits[1].objective > fits[2].objective


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["spherical", "EEI", "diag"])
def test_an_axis_aligned_prior_does_not_shrink_wide_data(covariance):
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    x = rng.normal(size=(2, 1000))[labels] + rng.normal(size=(200, 1000))
    model = lm.Mixture(lm.Gaussian(covariance, prior=lm.NormalInverseWishart()), 2)
    mode = lm.fit(KEY, model, x, init_labels=labels).params
    mean = lm.fit(KEY, lm.Variational(model), x, init_labels=labels).mean_params()
    for params in mode, mean:
        assert 0.9 < np.median(params.components.covariances) < 1.05


@pytest.mark.slow
def test_chance_gaps_in_one_column_make_no_groups():
    def scale(x):
        fit = quiet_fit(lm.Variational(mixture()), x, restarts=1, max_iter=1)
        return fit.model.model.family.prior.scale.item()

    for seed in range(4):
        x = np.random.default_rng(seed).normal(size=1000)
        assert_close(scale(x), x.var(ddof=1) / 16, rtol=1e-3)
        assert 0.8 < scale(x + 100 * (np.arange(1000) % 5)) < 1.2


@pytest.mark.slow
def test_a_column_that_varies_in_one_row_has_a_proper_prior():
    x = np.c_[np.random.default_rng(0).normal(size=600), np.arange(600) == 0]
    fit = quiet_fit(lm.Variational(lm.Mixture(lm.Gaussian(), 12, lm.StickBreaking())), x)
    assert_close(fit.model.model.family.prior.scale, np.cov(x.T) / 4, rtol=1e-4)
    assert np.isfinite(fit.objective)


@pytest.mark.slow
def test_a_given_prior_that_sets_a_variance_warns():
    model = lm.Variational(lm.Mixture(lm.Gaussian(prior=lm.NormalInverseWishart(scale=1.0)), 3))
    with pytest.warns(lm.FitWarning, match="narrower than the prior.*column 0, column 1"):
        lm.fit(KEY, model, np.c_[X[:, 0], 2 * X[:, 0]], restarts=2)


@pytest.mark.slow
def test_the_bound_chooses_k_and_ignores_units():
    def bound(k, x):
        return float(lm.fit(KEY, lm.Variational(mixture("diag", k)), x, restarts=8).objective)

    assert bound(2, X) < bound(3, X) > bound(4, X)
    assert abs(bound(3, X * [1e-6, 1e4] + [0, 1e6]) - bound(3, X) - 600 * np.log(100)) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "tied", "diag", "spherical", "bernoulli", "poisson"])
def test_means_intervals_and_draws_match_scipy(name):
    fit = partition_fit(name, *CONJUGATES[name].draw(32))
    q, mean = jax.tree.map(np.float64, fit.params), fit.mean_params()
    alpha, c = q.weights.concentration, q.components
    known = [(lambda p: p.weights[0], stats.beta(*alpha))]
    if name == "bernoulli":
        known.append((lambda p: p.components.probs[1, 2], stats.beta(c.a[1, 2], c.b[1, 2])))
    elif name == "poisson":
        known.append((lambda p: p.components.rates[1, 2], stats.gamma(c.shape[1, 2], scale=1 / c.rate[1, 2])))
    else:
        at = {"full": (1, 2, 2), "tied": (2, 2), "diag": (1, 2), "spherical": 1}[name]
        df = np.broadcast_to(c.dof, 2)[1] - 3 * (name in ("full", "tied"))
        known.append((lambda p: p.components.covariances[at], stats.invgamma(df / 2, scale=c.scale[at] / 2)))
        known.append(
            (
                lambda p: p.components.means[1, 2],
                stats.t(df, c.mean[1, 2], np.sqrt(c.scale[at] / df / c.shrinkage[1])),
            )
        )
    ends, draws = fit.credible_intervals(0.9), fit.sample_params(KEY, 10_000)
    for pick, distribution in known:
        assert_close(pick(mean), distribution.mean())
        low, high = distribution.cdf([pick(end) for end in ends])
        if name == "bernoulli":
            # Four coins leave the assignments uncertain, for which the intervals are widened.
            assert 0.001 < low < 0.06
            assert 0.94 < high < 0.999
        else:
            assert_close(np.array([low, high]), np.array([0.05, 0.95]), atol=0.01)
        assert stats.kstest(np.asarray(jax.vmap(pick)(draws)), distribution.cdf).pvalue > 1e-4


@pytest.mark.slow
def test_a_batch_of_padded_groups_equals_repeated_rows():
    model = CONJUGATES["diag"].model(2)
    (x, labels), weights = CONJUGATES["diag"].draw(32), np.random.default_rng(0).integers(0, 3, (2, 32))
    fits = jax.jit(jax.vmap(lambda w: lm.fit(KEY, model, x, weights=w, init_labels=labels)))(weights)
    alone = lm.fit(KEY, model, np.repeat(x, weights[1], 0), init_labels=np.repeat(labels, weights[1]))
    assert_close(
        jax.tree.map(lambda leaf: leaf[1], (fits.params, fits.objective)),
        (alone.params, alone.objective),
        1e-3,
        1e-3,
    )


@pytest.mark.slow
def test_a_posterior_restarts_a_fit_and_can_be_fixed():
    x, labels = CONJUGATES["product"].draw(32)
    fit = partition_fit("product", x, labels)
    rebuilt = jax.tree.map(np.asarray, fit.params)._replace(weights=lm.Dirichlet([100, 1]))
    again = lm.fit(KEY, fit.model, x, init=rebuilt, fixed=["components.0"])
    assert_close(again.params, fit.params, atol=0.01)
    objective, statistics = lm.e_step(fit.model, fit.params, x)
    assert_close((objective, lm.m_step(fit.model, statistics)), (fit.objective, fit.params), atol=0.01)
    with pytest.raises(ValueError, match="as a whole"):
        lm.fit(KEY, fit.model, x, init=rebuilt, fixed=["components.0.mean"])


@given(st.integers(0, 2**32 - 1), st.sampled_from([0.05, 1.0, 20.0]))
def test_the_log_likelihood_is_the_bound_plus_a_divergence(seed, concentration):
    case, rng = CASES["full"], np.random.default_rng(seed)
    x, _, _ = case.draw(32)
    resp, weights = rng.dirichlet([concentration] * 2, 32), rng.integers(0, 3, 32)
    joint = case.log_joint(case.params, x)
    bound, log_likelihood = (
        lm.elbo(case.model, case.params, x, resp, weights=weights),
        logsumexp(joint, axis=1),
    )
    assert_close(bound.expected_log_joint, weights @ (resp * joint).sum(1), atol=1e-3)
    assert_close(bound.entropy, -weights @ xlogy(resp, resp).sum(1), atol=1e-3)
    assert_close(bound.value + bound.latent_kl, weights @ log_likelihood, atol=5e-3)
    assert bound.latent_kl > 0 == bound.parameter_kl == bound.log_prior


@pytest.mark.slow
def test_the_parts_of_a_variational_bound():
    conjugate = CONJUGATES["poisson"]
    x, labels = conjugate.draw(32)
    fit = partition_fit("poisson", x, labels)
    bound, q = lm.elbo(fit.model, fit.params, x), jax.tree.map(np.float64, fit.params)
    rates, share = (
        stats.gamma(q.components.shape, scale=1 / q.components.rate),
        stats.beta(*q.weights.concentration),
    )
    quantiles = (np.arange(100_000) + 0.5) / 100_000
    drawn, shares = rates.ppf(quantiles[::10, None, None] + 4.5e-5), share.ppf(quantiles)
    of_rates = (
        (rates.logpdf(drawn) - stats.gamma.logpdf(drawn, evidence.SHAPE, scale=1 / evidence.RATE))
        .mean(0)
        .sum()
    )
    assert_close(
        bound.parameter_kl,
        of_rates + (share.logpdf(shares) - stats.beta.logpdf(shares, 0.5, 2)).mean(),
        atol=0.01,
    )
    assert_close((bound.value, bound.latent_kl), (fit.objective, 0), atol=1e-3)


def one_component():
    return lm.fit(KEY, CONJUGATES["full"].model(1), CONJUGATES["full"].draw(30)[0], restarts=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: lm.Variational(lm.Mixture(lm.StudentT(), 2)),
            "no conjugate prior.*Gaussian, LogNormal, Binomial, Bernoulli",
        ),
        (
            lambda: lm.Variational(lm.Mixture(lm.Product([(0, lm.LinearRegression())]), 2)),
            "no conjugate prior",
        ),
        (lambda: lm.Variational(mixture("VEV")), '"full", "tied"'),
        (lambda: lm.Variational(mixture(lm.LowRank(1))), '"full", "tied"'),
        (lambda: lm.Variational(lm.Mixture(lm.Gaussian(min_variance=1), 2)), "NormalInverseWishart"),
        (lambda: lm.Variational(lm.Mixture(lm.Gaussian(), 2, drop_below=0.1)), "prune"),
        (lambda: lm.Variational(lm.KMeans(2)), "lm.Mixture"),
        (lambda: lm.fit(KEY, lm.Mixture(lm.Gaussian(), 2, lm.StickBreaking()), X), "lm.Variational"),
        (lambda: lm.elbo(lm.KMeans(2), lm.KMeansParams(X[:2]), X), "lm.Mixture"),
        (lambda: one_component().bic, "bic is undefined.*ELBO"),
        (lambda: one_component().aic, "ELBO"),
        (lambda: one_component().log_likelihood, "ELBO"),
        (lambda: one_component().moments(), "mean_params"),
        (lambda: one_component().credible_intervals(95), "0.95"),
        (lambda: one_component().sample_params(KEY, 10**9), "number of draws"),
        (lambda: one_component().prune(5), "share of the rows"),
    ],
)
def test_what_cannot_work_names_what_does(call, message):
    with pytest.raises(ValueError, match=message):
        call()
