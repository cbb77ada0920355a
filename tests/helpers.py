"""Data for the tests, and float64 formulas that share no code with the library."""

import warnings

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import latentmix as lm

KEY = jax.random.key(0)
COVARIANCES = ["full", "diag", "spherical", "tied"]


def slow_except(quick, values):
    """Parameters for a test that compiles a program for each. Only some run with the quick tests."""
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]


def mixture(covariance="full", k=3):
    return lm.Mixture(lm.Gaussian(covariance), k)


def quiet_fit(model, x, key=KEY, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lm.FitWarning)
        return lm.fit(key, model, x, **options)


def warned_fit(model, x, key=KEY, **options):
    """A fit, and the text of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", lm.FitWarning)
        fit = lm.fit(key, model, x, **options)
    return fit, "\n".join(str(warning.message) for warning in caught)


def clusters(seed=0, gap=12.0, rows=600, columns=3):
    """Three shuffled unit-variance clusters, `gap` or more apart in each column, exact in float32."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(rows) % 3
    centres = gap * ((labels[:, None] + np.arange(columns)) % 3 - 1)
    return exact32(centres + rng.normal(size=(rows, columns))), labels


def exact32(x):
    return np.float64(np.float32(x))


def same_partition(a, b):
    a, b = np.asarray(a).tolist(), np.asarray(b).tolist()
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


def random_params(covariance, seed=0, k=3, columns=3):
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(k, columns, columns))
    full = roots @ roots.mT / columns + np.eye(columns)
    shaped = {"full": full, "tied": full[0], "diag": np.einsum("kdd->kd", full), "spherical": full[:, 0, 0]}
    components = lm.GaussianParams(2 * rng.normal(size=(k, columns)), shaped[covariance])
    return lm.MixtureParams(rng.dirichlet(np.full(k, 5.0)), components)


def dense_covariances(covariance, params):
    (k, d), stored = params.components.means.shape, np.asarray(params.components.covariances, float)
    if covariance in ("full", "tied"):
        return np.broadcast_to(stored, (k, d, d))
    return stored.reshape(k, -1, 1) * np.eye(d)


def log_joint(covariance, params, x):
    """(rows, k) of log weight plus log density."""
    terms = []
    means = np.asarray(params.components.means, float)
    for mean, matrix in zip(means, dense_covariances(covariance, params), strict=True):
        scale = np.sqrt(np.diag(matrix))
        correlation, z = matrix / np.outer(scale, scale), (x - mean) / scale
        distances = (z * np.linalg.solve(correlation, z.T).T).sum(1)
        terms.append(-0.5 * (distances + np.linalg.slogdet(2 * np.pi * correlation)[1]) - np.log(scale).sum())
    with np.errstate(divide="ignore"):
        return np.transpose(terms) + np.log(np.asarray(params.weights, float))


def log_prob(covariance, params, x):
    return logsumexp(log_joint(covariance, params, x), axis=1)


def best_params(covariance, x, resp):
    """The textbook M-step."""
    counts = resp.sum(0)
    means = resp.T @ x / counts[:, None]
    full = np.array(
        [(r * (x - mean).T) @ (x - mean) / r.sum() for r, mean in zip(resp.T, means, strict=True)]
    )
    diag = np.einsum("kdd->kd", full)
    shaped = {"full": full, "tied": np.average(full, 0, counts), "diag": diag, "spherical": diag.mean(1)}
    return lm.MixtureParams(counts / counts.sum(), lm.GaussianParams(means, shaped[covariance]))


def em_step(covariance, params, x, weights=1.0):
    joint = log_joint(covariance, params, x)
    resp = np.exp(joint - logsumexp(joint, axis=1, keepdims=True))
    return best_params(covariance, x, resp * np.reshape(weights, (-1, 1)))


def labelled_params(covariance, x, labels):
    return best_params(covariance, x, np.eye(labels.max() + 1)[labels])


def assert_matches_labelled_fit(fit, x, labels):
    covariance = fit.model.family.covariance
    expected = log_prob(covariance, labelled_params(covariance, x, labels), x).mean()
    assert same_partition(fit.predict(x), labels)
    assert abs(float(fit.log_likelihood) / len(x) - expected) < 1e-3
    assert abs(log_prob(covariance, fit.params, x).mean() - expected) < 1e-3


def assert_sound(fit):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((fit.params, fit.objective)))
    for matrix in dense_covariances(fit.model.family.covariance, fit.params):
        np.linalg.cholesky(matrix)


def assert_close(actual, expected, rtol=1e-5, atol=1e-5):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol)


def inertia(centers, x):
    return ((x[:, None] - np.asarray(centers, float)) ** 2).sum(2).min(1).sum()


def leaf_paths(params):
    return [
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, _ in jax.tree.leaves_with_path(params)
    ]
