"""Every pure function of every model has a reverse derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import latentmix as lm
from tests.helpers import KEY
from tests.storage.cases import FITS, load

NAMES = [name for name in reversed(FITS) if name != "frame"]


def total(tree):
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]
    return sum(jnp.where(jnp.isfinite(leaf), leaf, 0).sum() for leaf in floats)


def all_results(name):
    """One function that depends on all the pure functions of a fitted model, and a point to take it at."""
    fit, case = load(name), FITS[name]
    model, extra = fit.model, dict(case.extra)
    rows, drawn = np.float32(case.x), {"covariates": extra.get("covariates")}
    ahead = {"future_covariates": extra["covariates"][:2]} if "covariates" in extra else {}

    def results(params, x):
        x = rows if isinstance(model, lm.LDA) else x
        members = [member for member in ("posterior", "predict", "filter") if hasattr(model, member)]
        if model._density:
            members += [member for member in ("log_prob", "impute") if hasattr(model, member)]
        members = [member for member in members if (member, name) != ("impute", "autoregression")]
        found = [getattr(model, member)(params, x, **extra) for member in members]
        if model._density and name != "own_family":
            found.append(model.sample(KEY, params, len(rows), **drawn))
        if model._em:
            objective, statistics = lm.e_step(model, params, x, **extra)
            found += [objective, lm.m_step(model, statistics)]
        if hasattr(model, "forecast"):
            found.append(model.forecast(params, x, 2, **extra, **ahead))
            found.append(model.sample_posterior(KEY, params, x, 2, **extra))
        if isinstance(model, lm.Variational):
            found += [model.mean_params(params), model.sample_params(KEY, params, 2)]
        if isinstance(model, lm.PPCA):
            found.append(fit._replace(params=params).varimax().params)
        return total(found)

    return results, (fit.params, rows)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_the_gradient_of_every_pure_function_is_finite(name):
    results, point = all_results(name)
    gradient = jax.jit(jax.grad(results, (0, 1)))(*point)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert any(leaf.any() for leaf in jax.tree.leaves(gradient))
