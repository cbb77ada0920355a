"""The variational hidden Markov model (MacKay, 1997; Beal, 2003)."""

from typing import Any, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array

from latentmix.data.columns import Columns
from latentmix.data.input.fixed import Fixed
from latentmix.data.input.observations import Inspection
from latentmix.data.input.parameters import check_range, check_type
from latentmix.data.layout.rows import Data
from latentmix.families.conjugate import divergences
from latentmix.families.conjugate.base import is_held
from latentmix.families.conjugate.views import with_conjugate_prior
from latentmix.families.priors import Dirichlet, spread_like
from latentmix.models.base.emitting import among
from latentmix.models.base.sequential import mean_length
from latentmix.models.hmm.base import HMMParams
from latentmix.models.hmm.chain import check_successors
from latentmix.models.hmm.model import HMM
from latentmix.models.hmm.scoring import HMMInference
from latentmix.models.variational.base import Variational
from latentmix.models.variational.emitting import VariationalEmitting
from latentmix.models.variational.weights import as_dirichlet, checked_dirichlet
from latentmix.numerics.coordinates import Cursor, Steps

_CHAIN = "initial", "transitions"


@final
class VariationalHMM(VariationalEmitting, HMMInference, repr=False):
    """The working chain is two tables of Dirichlet concentrations, with zeros where it is forbidden."""

    def __post_init__(self) -> None:
        model = self.model
        vars(self)["model"] = model._replace(
            family=with_conjugate_prior(model.family),
            initial_prior=model.initial_prior or Dirichlet(1.0),
            transitions_prior=model.transitions_prior or Dirichlet(1.0),
        )

    @property
    def _plain(self) -> HMM:
        return self.model

    def _priors(self, dtype: Any) -> tuple[Array, Array]:
        zeros = jnp.zeros((self.k, self.k), dtype)
        transitions = spread_like(self.model.transitions_prior.concentration, zeros)
        initial = spread_like(self.model.initial_prior.concentration, zeros[0])
        return jnp.where(self._used, initial, 0), jnp.where(self.model._allowed, transitions, 0)

    def _point(self, params: HMMParams) -> HMMParams:
        return self.model._to_working(self._mean(params))

    def _mean_chain(self, params: HMMParams) -> tuple[Array, Array]:
        return divergences.means(params.initial), divergences.means(params.transitions)

    def _log_chain(self, params: HMMParams) -> tuple[Array, Array]:
        initial, transitions = (
            jnp.where(table > 0, divergences.expected_logs(table), -jnp.inf) for table in params[:2]
        )
        return initial, transitions

    def _as_params(self, params: Any, path: str) -> tuple[HMMParams, int | None]:
        check_type(params, HMMParams, path)
        initial = checked_dirichlet(params.initial, (self.k,), f"{path}.initial")
        transitions = checked_dirichlet(params.transitions, (self.k, self.k), f"{path}.transitions")
        emissions, n_columns = self._emission._as_params(params.emissions, self.k, f"{path}.emissions")
        return HMMParams(initial, transitions, emissions), n_columns

    def _check_values(self, params: HMMParams, path: str) -> None:
        for name in _CHAIN:
            check_range(getattr(params, name).concentration, f"{path}.{name}", 0)
        check_successors(params.transitions.concentration, f"{path}.transitions")
        self._emission._check_values(params.emissions, f"{path}.emissions")

    def _inspect(self, data: Inspection, params: Any) -> Self:
        self.model._check_labels(data)
        return super()._inspect(data, params)

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        resolved = super()._resolve(columns, rows)
        return resolved._replace(model=resolved.model._replace(_mean_length=mean_length(rows)))

    def _to_working(self, params: HMMParams) -> HMMParams:
        transitions = jnp.where(self.model._allowed, params.transitions.concentration, 0)
        return HMMParams(
            params.initial.concentration, transitions, self._emission._to_working(params.emissions)
        )

    def _publish(self, params: HMMParams) -> HMMParams:
        emissions = self._emission._publish(params.emissions)
        return HMMParams(as_dirichlet(params.initial), as_dirichlet(params.transitions), emissions)

    def _neutral(self, dtype: Any) -> HMMParams:
        return HMMParams(*self._priors(dtype), self._emission._neutral_params(self.k))

    def _with_chain(self, params: HMMParams, initial: Array, transitions: Array, fixed: Fixed) -> HMMParams:
        priors = self._priors(initial.dtype)
        for name, prior, counts in zip(_CHAIN, priors, (initial, transitions), strict=True):
            if not is_held(fixed.under(name), f'"{name}"'):
                params = params._replace(**{name: jnp.where(getattr(params, name) > 0, prior + counts, 0)})
        return params

    def _widen_first_state(self, published: HMMParams, statistics: Any, fixed: Fixed) -> HMMParams:
        """The default prior already gives every state a sequence's worth. A sparse one does not."""
        if fixed.under("initial"):
            return published
        own = published.initial.concentration
        return published._replace(initial=as_dirichlet(jnp.maximum(own, statistics.visited(own > 0))))

    def _penalty(self, params: HMMParams) -> Array | float:
        of_chain = map(divergences.dirichlet_divergence, params[:2], self._priors(params.initial.dtype))
        return self._emission._log_prior(params.emissions, self._all) - sum(part.sum() for part in of_chain)

    def _apply_step(self, params: HMMParams, cursor: Cursor, total_weight: Array, fixed: Fixed) -> HMMParams:
        steps = Steps(cursor, total_weight * self._shares(params), total_weight / self.k)
        for name in _CHAIN:
            if not is_held(fixed.under(name), f'"{name}"'):
                moved = divergences.moved_concentrations(getattr(params, name), steps)
                params = params._replace(**{name: moved})
        emissions = self._emission._apply_step(params.emissions, steps, fixed.under("emissions"))
        return params._replace(emissions=emissions)

    def _mean(self, params: HMMParams) -> HMMParams:
        return HMMParams(*self._mean_chain(params), self._emission.mean(params.emissions))

    def _draw(self, key: Array, params: HMMParams) -> HMMParams:
        keys = jax.random.split(key, 3)
        initial, transitions = (jnp.exp(divergences.draw_logs(keys[i], params[i])) for i in range(2))
        return HMMParams(initial, transitions, self._emission.draw(keys[2], params.emissions))

    def _subset(self, published: HMMParams, index: Any, counts: Array) -> tuple[Self, HMMParams]:
        initial, transitions = among(published[:2], index)
        check_successors(transitions.concentration, "pruning")
        pruned = self._replace(model=self.model._of_components(index))
        emissions = self._emission._subset(published.emissions, index, self.k)
        return pruned, HMMParams(initial, transitions, emissions)


Variational._for_model[HMM] = VariationalHMM
