"""The evidence lower bound at any responsibilities, and its parts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from latentmix.data.input.groups import with_unit_weights
from latentmix.data.layout.table import Table
from latentmix.fitting.binding import make_problem
from latentmix.fitting.inputs import checked_model
from latentmix.fitting.plan import Plan
from latentmix.fitting.pure.steps import Responsibilities, checked_step
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import Model
from latentmix.numerics.compiling import compiled
from latentmix.numerics.precision import in_own_precision
from latentmix.parameters.fixed import NOTHING


class Bound(NamedTuple):
    """value = expected_log_joint + entropy - parameter_kl + log_prior. All are weighted totals.

    Attributes:
        expected_log_joint: E log p(x, z | theta), under q(z), and under q(theta) for a variational model.
        entropy: of q(z).
        parameter_kl: KL(q(theta) || prior) for a variational model, else zero.
        log_prior: for a MAP model, else zero.
        latent_kl: KL(q(z) || the best q(z)). Added to `value`, it gives the model's objective.
    """

    value: Float[Array, ""]
    expected_log_joint: Float[Array, ""]
    entropy: Float[Array, ""]
    parameter_kl: Float[Array, ""]
    log_prior: Float[Array, ""]
    latent_kl: Float[Array, ""]


@in_own_precision
def elbo(
    model: Model,
    params: Any,
    x: Any,
    responsibilities: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    groups: Any = None,
    labels: ArrayLike | None = None,
    covariates: Any = None,
) -> Bound:
    """The bound that every method climbs. It is pure, and works under `jit`, `vmap` and `grad`.

    Args:
        model, params, x, weights, lengths, groups, labels, covariates: as for `e_step`.
        responsibilities: (rows, k) q(z). By default, the best for these parameters. For a chain,
            given ones make its steps independent under q.

    Example:
        >>> import latentmix as lm
        >>> model = lm.Mixture(lm.Bernoulli(), k=2)
        >>> params = lm.MixtureParams([0.5, 0.5], lm.BernoulliParams([[0.2], [0.8]]))
        >>> bound = lm.elbo(model, params, [1], [[0.5, 0.5]])
        >>> round(float(bound.value), 3), round(float(bound.value + bound.latent_kl), 3)
        (-0.916, -0.693)
    """
    lengths, weights = with_unit_weights(x, lengths, groups, weights)
    model = checked_model(model)
    supported(model._density, "elbo")
    return _evaluate(*checked_step(model, params, x, weights, lengths, labels, covariates, responsibilities))


@compiled("plan")
def _evaluate(model: Model, params: Any, table: Table, given: Responsibilities | None, plan: Plan) -> Bound:
    problem = make_problem(model, table, plan._replace(try_fast=False), NOTHING)
    model, working = problem.model, problem.model._to_working(params)
    terms = supported(supported(model._density).terms, "elbo")
    expected, entropy, latent_kl = terms(working, problem.rows.outline, given and given.marginals)
    penalty, zero = model._objective.penalty(working) + jnp.zeros_like(entropy), jnp.zeros_like(entropy)
    of_parameters = (-penalty, zero) if model._objective.is_bound else (zero, penalty)
    bound = Bound(expected + entropy + penalty, expected, entropy, *of_parameters, latent_kl)
    return jax.tree.map(lambda leaf: jnp.where(problem.valid, leaf, jnp.nan), bound)
