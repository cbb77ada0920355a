"""Fixed parameters and known labels."""

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import latentmix as lm
from tests import helpers
from tests.cases import CASES
from tests.helpers import KEY, assert_close, clusters, leaf_paths, mixture, quiet_fit, random_params

X, LABELS = clusters(gap=2)


def test_covariances_are_taken_about_fixed_means():
    params = random_params("full")
    stepped = lm.m_step(mixture(), lm.e_step(mixture(), params, X)[1], fixed=["components.means"])
    resp, offsets = (
        softmax(helpers.log_joint("full", params, X), axis=1),
        X[:, None] - params.components.means,
    )
    assert (stepped.components.means == np.float32(params.components.means)).all()
    assert_close(
        stepped.components.covariances, np.einsum("nk,nkd,nke->kde", resp / resp.sum(0), offsets, offsets)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("full", "weights"),
        ("full", "components.covariances"),
        ("low rank", "components.means"),
        ("low rank", "components.covariances.loadings"),
        ("low rank", "components.covariances.noise"),
        ("t", "components.locations"),
        ("t", "components.scales"),
        ("t", "components.df"),
        ("direction", "components.directions"),
        ("direction", "components.concentrations"),
        ("regression", "components.intercepts"),
        ("regression", "components.coefficients"),
        ("regression", "components.variances"),
        ("product", "components.0.means"),
        ("product", "components.1.rates"),
    ],
)
def test_the_free_parameters_are_best_given_the_fixed_one(name, path):
    case = CASES[name]
    x, _, extra = case.draw(missing=0.1)
    params = case.params
    for _ in range(150):
        params = lm.m_step(case.model, lm.e_step(case.model, params, x, **extra)[1], fixed=path)
    (leaves, structure), truth = (
        jax.tree.flatten(jax.tree.map(np.float64, params)),
        jax.tree.leaves(case.params),
    )

    def total(index, step):
        moved = [leaf + (i == index) * step * (truth[i] - leaf) for i, leaf in enumerate(leaves)]
        return np.float64(case.model.log_prob(structure.unflatten(moved), x, **extra)).sum()

    held = leaf_paths(params).index(path)
    assert (leaves[held] == np.float32(truth[held])).all()
    assert all(total(i, step) < total(0, 0) + 1e-3 for i in range(len(leaves)) for step in (-0.05, 0.05))


@pytest.mark.slow
def test_restarts_redraw_the_free_parameters_and_fixed_ones_are_not_counted():
    x, labels = clusters()
    truth = helpers.labelled_params("full", x, labels)
    start = truth._replace(components=truth.components._replace(means=np.zeros((3, 3))))
    fit = lm.fit(KEY, mixture(), x, init=start, fixed=["weights", "components.covariances"], restarts=16)
    assert helpers.same_partition(fit.predict(x), labels)
    assert (fit.params.components.covariances == np.float32(truth.components.covariances)).all()
    assert fit.n_parameters == 9


def test_fixed_centres_stay_even_when_empty():
    centers = np.float32([[0, 0, 0], [1, 1, 1], [1e3, 0, 0]])
    fit = quiet_fit(lm.KMeans(3), X, init=lm.KMeansParams(centers), fixed=["centers"])
    assert (fit.params.centers == centers).all()


def test_a_semi_supervised_step():
    params, labels = random_params("full"), np.where(np.arange(600) % 4 == 0, LABELS, -1)
    joint = helpers.log_joint("full", params, X)
    joint[(labels[:, None] >= 0) & (labels[:, None] != np.arange(3))] = -np.inf
    objective, statistics = lm.e_step(mixture(), params, X, labels=labels)
    assert objective == pytest.approx(logsumexp(joint, axis=1).sum())
    assert_close(lm.m_step(mixture(), statistics), helpers.best_params("full", X, softmax(joint, axis=1)))


def test_all_labels_give_the_supervised_fit():
    assert_close(
        lm.fit(KEY, mixture(), X, labels=LABELS).params, helpers.labelled_params("full", X, LABELS), 1e-4
    )


@pytest.mark.parametrize("rows", [600, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("classes", [(0, 1, 2), (1, 2)])
def test_one_label_names_each_component(rows, classes):
    x, truth = clusters(rows=rows)
    labels = np.full(rows, np.nan)
    for j in classes:
        labels[np.flatnonzero(truth == j)[7]] = j
    for seed in range(4):
        fit = lm.fit(jax.random.key(seed), mixture(), x, labels=labels, restarts=1)
        assert (fit.predict(x) == truth).all()
