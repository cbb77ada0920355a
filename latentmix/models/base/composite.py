"""A model that is made of parts: priors over its latent states, and a family for what each state emits.

A mixture is (weights, family), and an HMM (initial, transitions, family). Under `Variational` each part is
a posterior. What does not depend on how the states tie rows together is written here, once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Change, Cost, Doubt, Emission, Fast, Separation
from latentmix.families.health.collapse import floor_gains
from latentmix.families.health.degeneracy import judge
from latentmix.families.passes import log_densities, sum_statistics
from latentmix.families.priors import Beta, Dirichlet, Gamma
from latentmix.models.base.abilities import (
    Assignment,
    Components,
    Diagnosis,
    Draw,
    EMStep,
    FastKernel,
    InputSpec,
    Objective,
    ParameterSpec,
    Sharing,
    Starts,
    Unsupported,
    likelihood_margin,
    rough_margin,
)
from latentmix.models.base.composite_starts import Starter
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.model import NO_M_STEP, described, has_users_density
from latentmix.models.base.objective import Joint, change
from latentmix.models.latent.posteriors import Sticks
from latentmix.numerics.batching import namespace
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.coordinates import Cursor, Steps, at_origin
from latentmix.numerics.linalg import einsum
from latentmix.numerics.probability import log, normalise, one_hot
from latentmix.parameters.fixed import Fixed

_SOFTMAX_OPERATIONS = 40
EMPTY_ROWS = 1e-3
# In a variational fit, a component with fewer rows than this is unused. An unused one still gets a little of
# every row, whereas one that holds an outlier gets a whole row.
_UNUSED_ROWS = 0.5
_NO_POINT_ESTIMATE = (
    "is undefined for a variational fit, whose parameters are a distribution. Compare such fits by their "
    "objective, the ELBO. Or pass fit.mean_params() to the methods of fit.model.model."
)


@dataclass(frozen=True)
class Composite(ABC):
    """Its parameters are a named tuple with those of each prior, and last the family's."""

    model: Any
    """The `Mixture` or `HMM`, which holds the settings."""
    latents: tuple[Any, ...]
    """The `StatePrior`s."""
    kind: ClassVar[Any]
    """The type of the parameters."""

    # What depends on how the rows are tied together

    @abstractmethod
    def shares(self, params: Any) -> Float[Array, "k"]:
        """Of the rows in each state."""

    def logs_given(self, params: Any, block: Rows) -> Float[Array, "k #rows"]:
        """The log-probability of each state, for rows of which only the covariates are known."""
        return log(self.shares(params))[:, None]

    @abstractmethod
    def start(self, draw: Draw, sample: Rows, rows: Rows, base: Any, fixed: Fixed) -> Any: ...

    @abstractmethod
    def start_step(self, params: Any, statistics: Any, fixed: Fixed) -> Any:
        """The M-step for a partition."""

    @abstractmethod
    def e_step(self, params: Any, rows: Rows, fast: Fast, power: Any) -> tuple[Array, Any]:
        """Under the joint density to this power, which is one except while annealing."""

    @abstractmethod
    def collect(
        self, params: Any, rows: Rows, assign: Assignment, per_row: Any, fast: bool = False
    ) -> Any: ...

    @abstractmethod
    def maximize(self, params: Any, statistics: Any, fixed: Fixed) -> Any: ...

    @abstractmethod
    def recentred(self, statistics: Any, old: Any, new: Any) -> Any: ...

    @abstractmethod
    def statistics_of(self, statistics: Any, index: Any) -> Any: ...

    @abstractmethod
    def latent_changes(self, old: Any, new: Any, shares: Float[Array, "k"]) -> list[Change]: ...

    @abstractmethod
    def separations(self, published: Any, statistics: Any) -> list[Separation]: ...

    # The parts

    @property
    def family(self) -> Any:
        return self.model.family

    @property
    def k(self) -> int:
        return self.model.k

    @property
    def n_used(self) -> Any:
        return self.latents[0].n_used

    def map(self, function: Callable[..., Any], *per_part: Any) -> Any:
        """Parameters from a function of each part and of its entry in each argument."""
        return self.kind(*map(function, (*self.latents, self.family), *per_part))

    def fixed_by_part(self, fixed: Fixed) -> list[Fixed]:
        """What is fixed in each part."""
        return [fixed.under(name) for name in self.kind._fields]

    def with_family(self, params: Any, of_family: Any) -> Any:
        return self.kind(*params[:-1], of_family)

    def active(self, params: Any) -> Active:
        return self.latents[0].active(params[0])

    def to_working(self, published: Any) -> Any:
        return self.map(lambda part, own: part._to_working(own), published)

    def publish(self, params: Any) -> Any:
        return self.map(lambda part, own: part._publish(own), params)

    def mean(self, params: Any) -> Any:
        """Of a posterior, as published parameters of the plain model."""
        return self.map(lambda part, own: part.mean(own), params)

    def draw(self, key: Array, params: Any) -> Any:
        keys = jax.random.split(key, len(params))
        return self.map(lambda part, own_key, own: part.draw(own_key, own), keys, params)

    def resolved_family(self, columns: Columns, rows: Data) -> Emission:
        return self.family._resolve(columns, rows, self.k if self.family._is_posterior else self.n_used)

    def cost(self, n_columns: int) -> Cost:
        cost = self.family._cost(self.k, n_columns)
        operations = cost.operations + _SOFTMAX_OPERATIONS * self.k
        return cost._replace(parameters=cost.parameters + self.k, operations=operations)

    def expect(self, params: Any, rows: Rows, fast: Fast) -> tuple[Array, Any]:
        return self.e_step(params, rows, fast, 1)

    # What the model hands to the driver

    @property
    def inputs(self) -> InputSpec:
        family = self.family
        return InputSpec(
            family._violations,
            family._takes,
            family._takes_categories,
            family._measures,
            family._column_names,
            family._uses_covariates,
            lambda published: family._covariate_width(published[-1]),
        )

    @property
    def parameters(self) -> ParameterSpec:
        return ParameterSpec(
            self.map(lambda part: part._parameters),
            profiles=lambda published, n_columns: self.family._profiles(published[-1], self.k, n_columns),
        )

    @property
    def objective(self) -> Objective:
        is_posterior, is_rough = self.family._is_posterior, self.family._is_rough
        return Objective(
            self._penalty,
            unranked=lambda params: self.family._unranked(params[-1], self.active(params)),
            margin=rough_margin if is_rough else likelihood_margin,
            why_no_likelihood=_NO_POINT_ESTIMATE if is_posterior else None,
            is_posterior=is_posterior,
            is_rough=is_rough,
        )

    @property
    def starts(self) -> Starts:
        return Starts(self.neutral, self.start, repairs=self.starter.repairs)

    @property
    def diagnosis(self) -> Diagnosis:
        def doubts(published: Any, counts: np.ndarray, fixed: Fixed, n_columns: int) -> list[Doubt]:
            return self.family._doubts(published[-1], counts, self.fixed_by_part(fixed)[-1], n_columns)

        diagnose = self._diagnose_posterior if self.family._is_posterior else self._diagnose
        return Diagnosis(diagnose, doubts_of_components=doubts, separations=self.separations)

    @property
    def takes_newton_steps(self) -> bool:
        return self.family._takes_newton_steps

    @property
    def em(self) -> EMStep | Unsupported:
        if not self.family._has_update:
            return NO_M_STEP
        return EMStep(
            self.maximize,
            self.changes,
            self.recentred,
            lambda params, by: self.map(lambda part, *own: part._extrapolated(*own), params, by),
            may_overshoot=self.takes_newton_steps,
            fast=FastKernel(
                lambda params: self.family._fast_error(params[-1]),
                self._fast_constant,
                lambda params: self.family._tensor_core_terms(params[-1]),
            ),
            tempered=self._expect_tempered,
        )

    @property
    def for_optimizers(self) -> dict[str, Any]:
        """The optional fields of `Gradients`."""
        return {
            "interior_start": self._interior_start,
            "calibrated": self._calibrated,
            "obstacle": self.obstacle,
        }

    @property
    def obstacle(self) -> str | None:
        """A mode at zero is out of an optimizer's reach."""
        kinds = Dirichlet | Beta | Gamma
        for node in jax.tree.leaves(self.model, is_leaf=lambda node: isinstance(node, kinds)):
            if isinstance(node, kinds) and not self.family._is_posterior and node._is_unbounded:
                return (
                    f"cannot take the prior {node}, whose density is infinite at zero, so an optimizer would "
                    f"raise the objective without bound; {self.remedy}."
                )
        return None

    @property
    def remedy(self) -> str:
        return "use lm.EM()" if self.family._has_update else "leave it out"

    @property
    def components(self) -> Components:
        model = self.model
        # Private fields are skipped: they hold what a fit has resolved, such as which components are
        # labelled, and not the user's settings.
        settings = jax.tree.leaves(
            [getattr(model, name) for name in model._settings_by_component if name[0] != "_"]
        )
        return Components(
            n_used=self.n_used,
            is_exchangeable=self.family._is_exchangeable and not any(map(np.ndim, settings)),
            sharing=Sharing(
                lambda k: model._replace(k=k, _size=np.int32(self.n_used)),
                lambda: model._replace(family=self.family._generic()),
                lambda other: other._replace(
                    k=model.k, _size=model._size, family=self.family._resolved_like(other.family)
                ),
                lambda published: self.with_family(
                    published, self.family._params_from_generic(published[-1])
                ),
            ),
            subset=self._subset,
            statistics_of=self.statistics_of,
            collect=self.collect,
            from_partition=self.from_partition,
            n_active=lambda published: self.latents[0].n_active(published[0]),
            kinds=self.family._kinds_of_components(self.k),
            with_shares=lambda params, other: self.kind(other[0], *params[1:]),
            reordered=None if isinstance(self.latents[0], Sticks) else self._reordered,
        )

    # Starts

    def neutral(self, dtype: Any) -> Any:
        return self.kind(
            *(prior.neutral(dtype) for prior in self.latents), self.family._neutral_params(self.k)
        )

    @property
    def starter(self) -> Starter:
        return Starter(self)

    def from_partition(self, key: Array, base: Any, rows: Data, fixed: Fixed) -> Any:
        return self.starter.from_labels(key, base, rows, fixed, settle=True)

    # Steps

    def as_mixture(self, params: Any, fast: bool = False) -> Joint:
        of_components, floats_per_row = log_densities(partial(self.family._kernel, params[-1], fast))

        def scores(block: Rows) -> Array:
            return within_labels(of_components(block) + self.logs_given(params, block), block)

        return Joint(scores, normalise, floats_per_row)

    def log_likelihoods(self, params: Any, rows: Rows, fast: Fast) -> Float[Array, "k slots"]:
        """For rows that are tied together, and so are held all at once."""
        of_states, floats_per_row = log_densities(partial(self.family._kernel, params[-1], fast))

        @partial(jax.checkpoint, prevent_cse=False)
        def on_block(block: Rows) -> Array:
            return within_labels(jnp.where(block.weights[None] > 0, of_states(block), 0), block)

        return map_blocks(on_block, rows._replace(tracks=None), floats_per_row * rows.lanes, axis=-1)

    def family_statistics(
        self, params: Any, rows: Rows, fast: Fast, assign: Assignment, per_row: Array
    ) -> Any:
        def respond(_: Array, block: Rows, given: Array) -> tuple[None, Array]:
            return None, assign(given) * block.weights[None]

        return sum_statistics(self.family, params[-1], rows, fast, respond, per_row)[1]

    def _fast_constant(self, rows: Rows) -> Array:
        def on_block(block: Rows) -> Array:
            return (block.weights * self.family._fast_omitted(block)).sum()

        return rows.sum(on_block, per_lane=0, shared=2 * len(rows.x))

    def _expect_tempered(self, params: Any, rows: Rows, temperature: Array) -> tuple[Array, Any]:
        objective, statistics = self.e_step(params, rows, False, 1 / temperature)
        return temperature * objective, statistics

    def _penalty(self, params: Any) -> Array | float:
        of_priors = (prior.log_prior(own) for prior, own in zip(self.latents, params[:-1], strict=True))
        return sum(of_priors, self.family._log_prior(params[-1], self.active(params)))

    def changes(self, old: Any, new: Any, sample: Rows) -> list[Change]:
        shares = self.shares(new)
        changes = [*self.latent_changes(old, new, shares), *self.family._changes(old[-1], new[-1], shares)]
        if has_users_density(self.model) or self.takes_newton_steps:
            changes.append(change(self.as_mixture(old), self.as_mixture(new), sample))
        return changes

    def apply_step(self, params: Any, cursor: Cursor, total_weight: Array, fixed: Fixed) -> Any:
        steps = Steps(cursor, total_weight * self.shares(params), total_weight / self.k)
        return self.map(
            lambda part, own, held: part._apply_step(own, steps, held), params, self.fixed_by_part(fixed)
        )

    def _interior_start(self, params: Any, fixed: Fixed) -> Any:
        return self.map(
            lambda part, own, held: part._interior_start(own, held), params, self.fixed_by_part(fixed)
        )

    def _calibrated(self, params: Any, sample: Rows) -> Any:
        if not has_users_density(self.model):
            return params
        # The sample has no order, so even a chain's rows are weighed as a mixture's would be.
        joint = self.as_mixture(params)
        resp = at_origin(joint.assign(joint.scores(sample))[0])
        return self.with_family(params, self.family._calibrated(params[-1], sample, resp))

    # Results

    def _diagnose(self, params: Any, counts: Array, row_weight: Array) -> Diagnostics:
        empty, active = counts < EMPTY_ROWS * row_weight, self.active(params)
        rows = jnp.where(empty, 0, counts / row_weight)
        health = self.family._health(params[-1], rows)
        empty, found = empty & active & ~jnp.asarray(health.is_optional), judge(health, rows)
        return Diagnostics(effective_counts=counts, inactive=~active, empty=empty, **found._asdict())

    def _diagnose_posterior(self, params: Any, counts: Array, row_weight: Array) -> Diagnostics:
        unused = (counts < _UNUSED_ROWS * row_weight) & (counts < counts.max())
        rows = jnp.where(unused, 0, counts / row_weight)
        health, never = self.family._health(params[-1], rows), jnp.zeros_like(unused)
        # The ELBO is bounded and penalises each component, so none is flagged as small or spurious.
        gains = floor_gains(health.widths, rows)
        found = judge(health, rows)._replace(small=never, spurious=never, spurious_gain=gains)
        return Diagnostics(effective_counts=counts, inactive=unused, empty=never, **found._asdict())

    def _reordered(self, published: Any, order: Any) -> Any:
        *of_priors, of_family = described(self.model, published).of_components(order)
        pairs = zip(self.latents, of_priors, strict=True)
        return self.kind(*(prior.reordered(own) for prior, own in pairs), of_family)

    def _subset(self, published: Any, index: Any, counts: Array) -> tuple[Any, Any]:
        settings = {
            name: among(getattr(self.model, name), index) for name in self.model._settings_by_component
        }
        model = self.model._replace(
            family=self.family._of_components(index), k=len(index), _size=None, **settings
        )
        *of_priors, of_family = described(self.model, published).of_components(index)
        pairs = zip(model._parts.latents, of_priors, strict=True)
        return model, self.kind(*(prior.after_subset(own, counts) for prior, own in pairs), of_family)


def among(tree: Any, index: Any) -> Any:
    """Arrays whose every axis runs over the components, for some of those."""
    mesh = namespace(index).ix_
    return jax.tree.map(lambda leaf: leaf[mesh(*[index] * np.ndim(leaf))] if np.ndim(leaf) else leaf, tree)


def mixed_moments(
    means: Float[Array, "k d"], covariances: Float[Array, "k d d"], weights: Float[Array, "k"]
) -> tuple[Array, Array, Array]:
    """A mixture's mean, and the parts of its covariance within and between the components."""
    means = jnp.where(weights[:, None] > 0, means, 0)
    mean = means[weights.argmax()] + einsum("k,kd->d", weights, means - means[weights.argmax()][None])
    within = jnp.where(weights[:, None, None] > 0, weights[:, None, None] * covariances, 0).sum(0)
    return mean, within, einsum("kd,ke->de", weights[:, None] * (means - mean[None]), means - mean[None])


def within_labels(logits: Float[Array, "k rows"], block: Rows) -> Float[Array, "k rows"]:
    if block.labels is None:
        return logits
    return jnp.where((block.labels < 0)[None] | one_hot(block.labels, len(logits), bool), logits, -jnp.inf)
