"""A mixture as the prior of an autoencoder's codes, fitted by the mixture's own EM."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import summarise
from latentmix.data.layout.rows import Rows
from latentmix.families.continuous.student_t import StudentT
from latentmix.families.gaussian.family import Gaussian
from latentmix.models.base.abilities import Draw
from latentmix.models.base.input import with_headers
from latentmix.models.base.model import is_exchangeable
from latentmix.models.mixture.base import MixtureParams
from latentmix.models.mixture.model import Mixture
from latentmix.models.starts.moves import Parent
from latentmix.numerics.batching import select, take
from latentmix.parameters.fixed import Fixed

# The steps of EM after each epoch.
_STEPS = 10
_STANDARD_ROWS = 1024

Codes = Float[Array, "rows n"]


class MixturePrior(NamedTuple):
    """Its methods take published parameters."""

    model: Any

    def resolved(self, n: int, dtype: Any) -> Mixture:
        """Its floors and default priors are for codes of about unit scale."""
        rows = Rows.unweighted(jax.random.normal(jax.random.key(0), (n, _STANDARD_ROWS), dtype))
        return self.model._resolve(summarise(rows, None), rows)

    def neutral(self, dtype: Any) -> MixtureParams:
        return self.model._publish(self.model._starts.neutral(dtype))

    def log_prob(self, params: MixtureParams, z: Codes) -> Float[Array, "rows"]:
        return self._assigned(params, z)[1]

    def posterior(self, params: MixtureParams, z: Codes) -> Float[Array, "rows k"]:
        return self._assigned(params, z)[0].T

    def draw(self, key: Array, params: MixtureParams, firsts: Array) -> Codes:
        return self.model._density.sample(key, self.model._to_working(params), firsts, None)[0]

    def largest_first(self, params: MixtureParams) -> MixtureParams:
        reordered = self.model._components.reordered
        if reordered is None or not is_exchangeable(self.model):
            return params
        return reordered(params, jnp.argsort(-params.weights))

    def refitted(self, key: Array, params: MixtureParams, codes: Rows, fixed: Fixed) -> MixtureParams:
        """The better of EM from where it was, and from a new start or a move of one component.

        Early codes have no clusters, so the optimum that EM finds then may be a poor one later.
        """
        if "" in fixed:
            return params
        model, codes = self.model, jax.lax.stop_gradient(codes)
        base = model._to_working(fixed.restore(params, self.neutral(codes.x.dtype)))
        current, (key, kind_key) = model._to_working(params), jax.random.split(key)
        parent = Parent(current, current, jax.random.bernoulli(kind_key))
        other = model._starts.draw(Draw(key, jnp.int32(0), parent), codes, codes, base, fixed)

        def climbed(start: Any) -> tuple[Any, Array]:
            def step(working: Any, _: None) -> tuple[Any, Array]:
                objective, statistics = model._expect(working, codes, False)
                return model._em.maximize(working, statistics, fixed), objective + model._objective.penalty(
                    working
                )

            working, objectives = jax.lax.scan(step, start, length=_STEPS)
            return fixed.restore(params, model._publish(working)), objectives[-1]

        starts = jax.tree.map(lambda *leaves: jnp.stack(leaves), current, other)
        both, objectives = jax.vmap(climbed)(starts)
        return select(objectives[1] > objectives[0], take(both, 1), take(both, 0))

    def _assigned(self, params: MixtureParams, z: Codes) -> tuple[Array, Array]:
        joint = self.model._parts.as_mixture(self.model._to_working(params))
        return joint.assign(joint.scores(Rows.unweighted(z.T)))


def checked_prior(latent: Any) -> Mixture | None:
    if latent is None:
        return None
    if (
        not isinstance(latent, Mixture)
        or not isinstance(latent.family, Gaussian | StudentT)
        or latent.weights_on
    ):
        raise TypeError(
            "latent must be a mixture of a Gaussian or StudentT family without covariates, such as "
            f'lm.Mixture(lm.Gaussian("diag"), 10), not {latent!r:.80}.'
        )
    return with_headers(latent, None)
