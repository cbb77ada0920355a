"""What a mixture does with its rows, whether its parameters are points or distributions."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.input.cells import broken_rows
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Change, Fast, Separation
from latentmix.families.passes import log_densities, sum_statistics
from latentmix.models.base.abilities import (
    Assignment,
    Density,
    Diagnosis,
    Draw,
    EMStep,
    Gradients,
    InputSpec,
    ParameterSpec,
    Unsupported,
    by_component,
    exceeds_outcomes,
)
from latentmix.models.base.composite import Composite, within_labels
from latentmix.models.base.independent import gradients_of
from latentmix.models.base.objective import terms
from latentmix.models.base.scoring import Scorer
from latentmix.models.latent.base import StatePrior
from latentmix.models.latent.posteriors import Sticks
from latentmix.numerics.batching import select
from latentmix.numerics.linalg import inner
from latentmix.numerics.probability import normalise
from latentmix.parameters.fixed import Fixed

# Components whose counts nearly tie would otherwise change places at every step.
_LEAST_SORTING_GAIN = 1e-3


class MixtureParams(NamedTuple):
    """Parameters of a mixture.

    Attributes:
        weights: (k,) mixing proportions that sum to one; or with `weights_on`, `SoftmaxParams`.
        components: the family's parameters, such as `GaussianParams`, for all k components.

    Under `Variational` both are distributions: see there.
    """

    weights: Any
    components: Any


class WithWeights(NamedTuple):
    """The statistics of a mixture whose weights need more than the counts. Others have the family's alone."""

    components: Any
    weights: Any

    @property
    def counts(self) -> Float[Array, "k"]:
        return self.components.counts


class GroupSums(NamedTuple):
    """What the weights need, if groups of rows share a component."""

    counts: Float[Array, "k"]
    """Of the groups."""
    sums: Any


def group_counts(statistics: Any) -> Float[Array, "k"] | None:
    """Of any model's statistics. None unless they are those of a mixture of groups."""
    of_weights = apart(statistics).weights
    return of_weights.counts if isinstance(of_weights, GroupSums) else None


def _for_weights(statistics: Any) -> GroupSums:
    of_weights = apart(statistics).weights
    return of_weights if isinstance(of_weights, GroupSums) else GroupSums(statistics.counts, of_weights)


def _with_weight_sums(statistics: Any, of_components: Any, new: GroupSums) -> Any:
    return joined(of_components, new.sums if group_counts(statistics) is None else new)


def joined(of_components: Any, of_weights: Any) -> Any:
    return of_components if of_weights is None else WithWeights(of_components, of_weights)


def apart(statistics: Any) -> WithWeights:
    return statistics if isinstance(statistics, WithWeights) else WithWeights(statistics, None)


class Mixing(Composite):
    kind: ClassVar[Any] = MixtureParams

    @property
    @abstractmethod
    def density(self) -> Density: ...

    @property
    @abstractmethod
    def gradients(self) -> Gradients: ...

    @abstractmethod
    def draw_labels(self, key: Array, params: MixtureParams, firsts: Array, covariates: Any) -> Array: ...

    @property
    def weights(self) -> StatePrior:
        return self.latents[0]

    @property
    def takes_newton_steps(self) -> bool:
        return self.model.weights_on is not None or self.family._takes_newton_steps

    @property
    def inputs(self) -> InputSpec:
        spec, on = super().inputs._replace(takes_sparse=self.family._takes_sparse), self.model.weights_on
        if on is None:
            return spec
        return spec._replace(
            uses_covariates=True,
            n_covariates=lambda published: spec.n_covariates(published) or on._n_covariates,
        )

    @property
    def parameters(self) -> ParameterSpec:
        def shares(published: MixtureParams) -> Array:
            return self.weights.probs(self.weights._to_working(published.weights))

        return super().parameters._replace(shares=None if self.model.weights_on else shares)

    @property
    def diagnosis(self) -> Diagnosis:
        diagnosis = super().diagnosis._replace(can_drop=self.family._has_update)
        if self.inputs.uses_covariates or self.family._is_posterior:
            return diagnosis
        return diagnosis._replace(
            is_overparameterized=lambda n_free, d, _: exceeds_outcomes(n_free, self.family._n_outcomes(d))
        )

    @property
    def em(self) -> EMStep | Unsupported:
        em = super().em
        return em._replace(rearranged=self._sorted) if em and isinstance(self.weights, Sticks) else em

    @property
    def obstacle(self) -> str | None:
        if self.model.drop_below is not None:
            return f"cannot remove components during a fit, which drop_below requires; {self.remedy}."
        return super().obstacle

    def shares(self, params: MixtureParams) -> Array:
        return self.weights.probs(params.weights)

    def logs_given(self, params: MixtureParams, block: Rows) -> Array:
        return self.weights.logs_given(params.weights, block)

    def start(self, draw: Draw, sample: Rows, rows: Rows, base: MixtureParams, fixed: Fixed) -> Any:
        return self.starter.from_move(draw, self.starter.move(draw, sample, fixed), sample, base, fixed)

    def start_step(self, params: MixtureParams, statistics: Any, fixed: Fixed) -> MixtureParams:
        # `drop_below` does not act on a start, so every component is still there when the fit begins.
        weights = params.weights if fixed.under("weights") else self.weights.start(statistics.counts)
        sums, everyone = apart(statistics).components, self.weights.used
        return MixtureParams(
            weights, self.family._start(params.components, sums, fixed.under("components"), everyone)
        )

    def maximize(self, params: MixtureParams, statistics: Any, fixed: Fixed) -> MixtureParams:
        sums, held = apart(statistics), self.fixed_by_part(fixed)
        weights = self.weights.update(params.weights, *_for_weights(statistics), held[0])
        active = self.weights.active(weights)
        return MixtureParams(
            weights, self.family._update(params.components, sums.components, held[1], active)
        )

    def recentred(self, statistics: Any, old: MixtureParams, new: MixtureParams) -> Any:
        counts, sums = _for_weights(statistics)
        of_components = self.family._recentred(apart(statistics).components, old.components, new.components)
        of_weights = GroupSums(counts, self.weights.recentred(sums, old.weights, new.weights))
        return _with_weight_sums(statistics, of_components, of_weights)

    def statistics_of(self, statistics: Any, index: Any) -> Any:
        counts, sums = _for_weights(statistics)
        of_weights = GroupSums(counts[index], self.weights.sums_of(sums, index))
        return _with_weight_sums(statistics, by_component(apart(statistics).components, index), of_weights)

    def separations(self, published: MixtureParams, statistics: Any) -> list[Separation]:
        counts, sums = _for_weights(statistics)
        of_family = self.family._separations(published.components, apart(statistics).components)
        return [*self.weights.separations(published.weights, sums, counts), *of_family]

    def latent_changes(self, old: MixtureParams, new: MixtureParams, shares: Array) -> list[Change]:
        return self.weights.changes(old.weights, new.weights)

    def _sorted(self, params: MixtureParams, counts: Array, sample: Rows, fixed: Fixed) -> MixtureParams:
        """Sticks favour large components first, and no step can make two change places."""
        if fixed or sample.labels is not None:
            return params
        order = jnp.argsort(-counts)
        before, after = jax.vmap(self.latents[0].best_bound)(jnp.stack([counts, counts[order]]))
        components = jax.tree.map(lambda leaf: leaf[order] if len(leaf) > 1 else leaf, params.components)
        sorted_params = MixtureParams(self.weights.start(counts[order]), components)
        return select(after > before + _LEAST_SORTING_GAIN, sorted_params, params)

    def scorer(self, params: MixtureParams, is_predictive: bool) -> Scorer:
        """Under a posterior, the density of a new row differs from what the E-step uses."""
        is_predictive &= self.family._is_posterior
        of_components, floats_per_row = log_densities(
            partial(self.family.predictive, params.components)
            if is_predictive
            else partial(self.family._kernel, params.components, False)
        )

        def both(block: Rows) -> tuple[Array, Array]:
            logs = (
                self.latents[0].log_means(params.weights)[:, None]
                if is_predictive
                else self.logs_given(params, block)
            )
            if block.is_sparse:
                # Sparse cells are never traced, so they have already been checked.
                return of_components(block), logs
            outside = broken_rows(self.family._violations(block.x), block.x)
            return jnp.where(outside[None], jnp.nan, of_components(block)), logs

        def draw(key: Array, block: Rows, labels: Array) -> Array:
            return self.family._draw_missing(key, params.components, block, labels)

        fill = partial(self.family._fill, params.components)
        return Scorer(
            lambda block: jnp.add(*both(block)), normalise, fill, floats_per_row, draw=draw, apart=both
        )

    def _sample(
        self, key: Array, params: MixtureParams, firsts: Array, covariates: Any
    ) -> tuple[Array, Array]:
        label_key, row_key = jax.random.split(key)
        labels = self.draw_labels(label_key, params, firsts, covariates)
        return self.family._sample(row_key, params.components, labels, covariates), labels


@final
class ByRow(Mixing):
    """Each row has a component of its own."""

    @property
    def density(self) -> Density:
        return Density(self._sample, lambda params, rows, given: terms(self.as_mixture(params), rows, given))

    @property
    def gradients(self) -> Gradients:
        return gradients_of(self.as_mixture, self.apply_step, **self.for_optimizers)

    def e_step(self, params: MixtureParams, rows: Rows, fast: Fast, power: Any) -> tuple[Array, Any]:
        def respond(log_prob: Array, block: Rows) -> tuple[tuple[Array, Any], Array]:
            scores = power * (log_prob + self.logs_given(params, block))
            resp, log_prob = normalise(within_labels(scores, block), block.weights)
            return (inner(block.weights, log_prob, 0), self.weights.sums(params.weights, block, resp)), resp

        (objective, of_weights), sums = sum_statistics(self.family, params.components, rows, fast, respond)
        return objective, joined(sums, of_weights)

    def collect(
        self, params: MixtureParams, rows: Rows, assign: Assignment, per_row: Any, fast: bool = False
    ) -> Any:
        def respond(_: Array, block: Rows, given: Array) -> tuple[Any, Array]:
            resp = assign(given) * block.weights[None]
            return self.weights.sums(params.weights, block, resp), resp

        of_weights, sums = sum_statistics(self.family, params.components, rows, fast, respond, per_row)
        return joined(sums, of_weights)

    def draw_labels(self, key: Array, params: MixtureParams, firsts: Array, covariates: Any) -> Array:
        return self.weights.draw_states(key, params.weights, len(firsts), covariates)
