"""Fits on four simulated devices."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import latentmix as lm
from latentmix.fitting import loop, runners
from tests.helpers import KEY, assert_close, clusters, mixture, quiet_fit, same_partition
from tests.spread import (
    LABELS,
    PROBLEMS,
    STEPS,
    X,
    assert_same_fit,
    four_devices,
    in_memory,
    in_small_parts,
    problem,
)

MESH = four_devices()
MODEL, _, OPTIONS = problem("mixture")


def collectives(compiled):
    """The kind of each, and how many numbers it carries."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|collective-broadcast|reduce-scatter"
    found = re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text())
    return [
        (
            kind,
            sum(
                int(np.prod(np.int64(re.findall(r"\d+", shape)))) for shape in re.findall(r"\[.*?\]", result)
            ),
        )
        for result, kind in found
    ]


@pytest.fixture
def loops(monkeypatch):
    """The compiled loops that fits run."""
    compiled = []

    def run_steps(*arguments):
        compiled.append(jax.jit(loop.run_steps.__wrapped__, static_argnums=5).lower(*arguments).compile())
        return compiled[-1](*arguments[:5])

    monkeypatch.setattr(runners, "run_steps", run_steps)
    return compiled


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_sharded_fit_is_the_fit_on_one_device(name):
    model, x, options = problem(name)
    assert_same_fit(quiet_fit(model, x, mesh=MESH, **options), in_memory(name))


@pytest.mark.slow
def test_a_stream_is_dealt_out_to_the_devices(monkeypatch):
    in_small_parts(monkeypatch, 96)
    assert_same_fit(quiet_fit(MODEL, np.array_split(X, 5), mesh=MESH, **OPTIONS), in_memory("mixture"))


def test_a_device_may_have_no_row_that_counts():
    weights = np.arange(len(X)) > 300
    options = {**OPTIONS, "weights": weights}
    fit = quiet_fit(MODEL, np.where(weights[:, None], X, np.nan), mesh=MESH, **options)
    assert_same_fit(fit, quiet_fit(MODEL, X, **options))


@pytest.mark.parametrize("spec", [("a", None), (("a", "b"), None), ("b", "a"), (None, "a"), ()], ids=str)
@pytest.mark.slow
def test_a_sharded_array_just_works(spec):
    x, labels = clusters(gap=3.0, rows=1000, columns=4)
    expected = quiet_fit(mixture("diag"), x, init_labels=labels, weights=1 + labels, **STEPS)
    for kind in AxisType.Auto, AxisType.Explicit:
        mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))
        sharded = jax.device_put(x, NamedSharding(mesh, jax.P(*spec)))
        weights = jax.device_put(1 + labels, NamedSharding(mesh, jax.P("b")))
        with jax.set_mesh(mesh if kind == AxisType.Explicit else None):
            fit = quiet_fit(mixture("diag"), sharded, init_labels=labels, weights=weights, **STEPS)
            posterior = fit.posterior(sharded)
        assert_same_fit(fit, expected)
        assert_close(fit.update(sharded).params, fit.update(x).params)
        assert_close(posterior, expected.posterior(x), atol=1e-4)
        assert posterior.sharding.shard_shape(posterior.shape)[0] == sharded.sharding.shard_shape(x.shape)[0]


@pytest.mark.slow
def test_a_step_is_one_all_reduce_of_statistics(loops):
    x = jax.device_put(clusters(rows=40_000)[0], NamedSharding(MESH, jax.P("rows")))
    quiet_fit(MODEL, x, restarts=2, **STEPS)
    # For two starts: the objective, and each component's count, mass, first and second moments.
    assert collectives(loops[0]) == [("all-reduce", 2 * (1 + 3 * (2 + 3 + 9)))]


@pytest.mark.slow
def test_sharded_restarts_tell_each_other_nothing(loops):
    fit = quiet_fit(MODEL, X, restarts=7, mesh=MESH, shard="restarts", **STEPS)
    assert collectives(loops[0]) == []
    assert len(loops[0].output_shardings[1].device_set) == 4
    assert_close(fit.restart_objectives, quiet_fit(MODEL, X, restarts=7, **STEPS).restart_objectives)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "is_set"),
    [(AxisType.Auto, False), (AxisType.Explicit, False), (AxisType.Explicit, True)],
    ids=str,
)
def test_under_jit_no_device_gathers_the_rows(kind, is_set):
    mesh, (x, labels) = (
        jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices("cpu")),
        clusters(rows=2**19),
    )
    sharded = jax.device_put(x, NamedSharding(mesh, jax.P("rows")))
    options = {"mesh": mesh} if kind == AxisType.Auto else {}
    with jax.set_mesh(mesh if is_set else None):
        traced = jax.jit(lambda x: lm.fit(KEY, lm.KMeans(3), x, restarts=2, **options))
        compiled = traced.lower(sharded).compile()
    # Only the bounded sample for the starts is gathered.
    assert 0 < max(size for _, size in collectives(compiled)) < x.size / 8
    assert same_partition(compiled(sharded).predict(x), labels)


def test_a_fit_on_constants_works_inside_a_transformation():
    value = jax.grad(lambda factor: factor * quiet_fit(MODEL, X, **OPTIONS).log_prob(X).sum())(1.0)
    assert_close(value, in_memory("mixture").objective)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"shard": "restarts"}, {"method": lm.MinibatchEM(500)}], ids=str)
def test_the_search_runs_on_a_mesh(options):
    x, labels = clusters(rows=30_001)
    x, labels = x[labels.argsort()], np.sort(labels)
    fit = lm.fit(KEY, lm.KMeans(3), x, mesh=MESH, **options)
    assert same_partition(fit.predict(x), labels)
    assert_close(
        -fit.objective, sum(x[labels == j].var(0).sum() * (labels == j).sum() for j in range(3)), 1e-3
    )


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X, {"mesh": jax.devices()}, "mesh must be a mesh"),
        (X, {"shard": "restarts"}, "needs the devices"),
        (X, {"mesh": MESH, "shard": "columns"}, "shard must be"),
        ([X, X], {"mesh": MESH, "shard": "restarts"}, "load x whole"),
        (X * np.inf, {"mesh": MESH}, "^x has an infinite value"),
        (X, {"mesh": MESH, "labels": LABELS[:5]}, "labels"),
    ],
)
def test_bad_placements_are_refused(x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lm.fit(KEY, MODEL, x, **options)
