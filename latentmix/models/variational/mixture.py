"""The variational mixture (Attias, 2000; with sticks, Blei and Jordan, 2006)."""

from functools import partial
from typing import Any, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.input.fixed import Fixed
from latentmix.data.input.parameters import check_range, check_type
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Change
from latentmix.families.conjugate import divergences
from latentmix.families.conjugate.base import is_held
from latentmix.families.conjugate.views import with_conjugate_prior
from latentmix.families.priors import Dirichlet, StickBreaking
from latentmix.models.base.scoring import Scorer
from latentmix.models.latent.weights import weights_change
from latentmix.models.mixture.base import Mixing, MixtureParams
from latentmix.models.mixture.model import Mixture
from latentmix.models.variational.base import Variational
from latentmix.models.variational.emitting import VariationalEmitting
from latentmix.models.variational.weights import Weights, weights_of
from latentmix.numerics.batching import select
from latentmix.numerics.coordinates import Cursor, Steps
from latentmix.numerics.probability import inverse_cdf

# Components whose counts nearly tie would otherwise change places at every step.
_LEAST_SORTING_GAIN = 1e-3


@final
class VariationalMixture(VariationalEmitting, Mixing, repr=False):
    def __post_init__(self) -> None:
        model = self.model
        if model.min_weight is not None or model.drop_below is not None:
            raise ValueError(
                "a posterior has no min_weight or drop_below; set weights_prior, and call prune on the fit."
            )
        if model.weights_on is not None:
            raise ValueError(
                "weights_on has no conjugate prior, so Variational cannot take it; fit the model itself."
            )
        vars(self)["model"] = model._replace(
            family=with_conjugate_prior(model.family), weights_prior=model.weights_prior or Dirichlet(1.0)
        )

    @property
    def _weights(self) -> Weights:
        return weights_of(self.model.weights_prior, self._n_used)

    def _as_params(self, params: Any, path: str) -> tuple[MixtureParams, int | None]:
        check_type(params, MixtureParams, path)
        weights = self._weights.as_params(params.weights, self.k, f"{path}.weights")
        components, n_columns = self._emission._as_params(params.components, self.k, f"{path}.components")
        return MixtureParams(weights, components), n_columns

    def _check_values(self, params: MixtureParams, path: str) -> None:
        for leaf in jax.tree.leaves(params.weights):
            check_range(leaf, f"{path}.weights", 0, strict=True)
        self._emission._check_values(params.components, f"{path}.components")

    def _to_working(self, params: MixtureParams) -> MixtureParams:
        return MixtureParams(
            self._weights.to_working(params.weights), self._emission._to_working(params.components)
        )

    def _publish(self, params: MixtureParams) -> MixtureParams:
        return MixtureParams(
            self._weights.publish(params.weights), self._emission._publish(params.components)
        )

    def _neutral(self, dtype: Any) -> MixtureParams:
        return MixtureParams(
            self._weights.given(jnp.zeros(self.k, dtype)), self._emission._neutral_params(self.k)
        )

    def _log_weights(self, params: MixtureParams) -> Array:
        return jnp.where(self._used, self._expected_logs(params.weights), -jnp.inf)

    def _expected_logs(self, table: Array) -> Float[Array, "k"]:
        return self._weights.compose(divergences.expected_logs(table))

    def _log_mean_weights(self, params: MixtureParams) -> Float[Array, "k"]:
        return jnp.where(self._used, self._weights.compose(divergences.log_means(params.weights)), -jnp.inf)

    def _mean_weights(self, params: MixtureParams) -> Float[Array, "k"]:
        return jnp.exp(self._log_mean_weights(params))

    def _penalty(self, params: MixtureParams) -> Array:
        return self._emission._log_prior(params.components, self._all) - self._divergence(params.weights)

    def _divergence(self, table: Array) -> Array:
        prior = self._weights.given(jnp.zeros(self.k, table.dtype))
        return divergences.dirichlet_divergence(table, prior).sum()

    def _maximize(self, params: MixtureParams, statistics: Any, fixed: Fixed) -> MixtureParams:
        held = is_held(fixed.under("weights"), '"weights"')
        return MixtureParams(
            params.weights if held else self._weights.given(statistics.counts),
            self._emission._update(params.components, statistics, fixed.under("components"), self._all),
        )

    def _rearrange(self, params: MixtureParams, counts: Array, sample: Rows, fixed: Fixed) -> MixtureParams:
        """Sticks favour large components first, and no step can make two change places."""
        if not isinstance(self.model.weights_prior, StickBreaking) or fixed or sample.labels is not None:
            return params

        def bound(counts: Array) -> Array:
            table = self._weights.given(counts)
            return (counts * self._expected_logs(table)).sum() - self._divergence(table)

        order = jnp.argsort(-counts)
        before, after = jax.vmap(bound)(jnp.stack([counts, counts[order]]))
        components = jax.tree.map(lambda leaf: leaf[order] if len(leaf) > 1 else leaf, params.components)
        sorted_params = MixtureParams(self._weights.given(counts[order]), components)
        return select(after > before + _LEAST_SORTING_GAIN, sorted_params, params)

    def _changes(self, old: MixtureParams, new: MixtureParams) -> list[Change]:
        before, after = self._mean_weights(old), self._mean_weights(new)
        return [
            weights_change(before, after),
            *self._emission._changes(old.components, new.components, after),
        ]

    def _apply_step(
        self, params: MixtureParams, cursor: Cursor, total_weight: Array, fixed: Fixed
    ) -> MixtureParams:
        steps = Steps(cursor, total_weight * self._mean_weights(params), total_weight / self.k)
        held = is_held(fixed.under("weights"), '"weights"')
        return MixtureParams(
            params.weights if held else divergences.moved_concentrations(params.weights, steps),
            self._emission._apply_step(params.components, steps, fixed.under("components")),
        )

    def _predictive(self, params: MixtureParams) -> Scorer:
        kernel = partial(self._emission.predictive, params.components)
        return self._scorer_of(params, kernel, lambda _: self._log_mean_weights(params)[:, None])

    def _sample(
        self, key: Array, params: MixtureParams, firsts: Array, covariates: Array | None
    ) -> tuple[Array, Array]:
        (label_key, row_key), weights = jax.random.split(key), self._mean_weights(params)
        labels = inverse_cdf(weights, jax.random.uniform(label_key, firsts.shape, weights.dtype))
        return self._emission._sample(row_key, params.components, labels, covariates), labels

    def _mean(self, params: MixtureParams) -> MixtureParams:
        return MixtureParams(self._mean_weights(params), self._emission.mean(params.components))

    def _draw(self, key: Array, params: MixtureParams) -> MixtureParams:
        weights_key, components_key = jax.random.split(key)
        weights = jnp.exp(self._weights.compose(divergences.draw_logs(weights_key, params.weights)))
        return MixtureParams(weights, self._emission.draw(components_key, params.components))

    def _subset(self, published: MixtureParams, index: Any, counts: Array) -> tuple[Self, MixtureParams]:
        pruned = self._replace(model=self.model._of_components(index))
        weights = pruned._weights.publish(pruned._weights.given(counts))
        return pruned, MixtureParams(weights, self._emission._subset(published.components, index, self.k))


Variational._for_model[Mixture] = VariationalMixture
