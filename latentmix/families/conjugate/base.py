"""A family seen through q(theta).

Its parameters are the posterior's, its kernel gives expected log-densities, its M-step is the
conjugate update, and its `_log_prior` is minus the divergence of the posterior from the prior. So
whatever climbs a MAP objective climbs the ELBO.
"""

from abc import abstractmethod
from typing import Any, ClassVar, Self

import jax
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.frames.header import CellKind
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Change, Cost, Emission, Evaluation, Kernel, Measure
from latentmix.families.health.degeneracy import Health
from latentmix.numerics.compiling import compiled
from latentmix.parameters.fixed import Fixed


class Conjugate(Emission):
    """A view of one plain family that has a prior."""

    family: Any
    _is_posterior: ClassVar[bool] = True

    def __repr__(self) -> str:
        return repr(self.family)

    @abstractmethod
    def predictive(self, params: Any, gaps: int) -> Kernel[Evaluation]:
        """The posterior predictive density. Its `sums` are not used."""

    @abstractmethod
    def draw(self, key: Array, params: Any) -> Any:
        """One draw of the parameters, as the plain family publishes them."""

    @abstractmethod
    def typical(self, params: Any) -> Any:
        """Working parameters of the plain family, at the centre of the posterior."""

    def _cost(self, k: int, n_columns: int) -> Cost:
        return self.family._cost(k, n_columns)

    def _takes(self, n_columns: int) -> list[CellKind]:
        return self.family._takes(n_columns)

    def _measures(self, n_columns: int) -> list[Measure]:
        return self.family._measures(n_columns)

    def _violations(self, x: Any) -> list[Violation]:
        return self.family._violations(x)

    def _inspect(self, data: Inspection, params: Any) -> Self:
        with jax.ensure_compile_time_eval():
            plain = None if params is None else _published_mean(self, params)
        return self._replace(family=self.family._inspect(data, plain))

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        return self._replace(family=self.family._resolve(columns, rows, k))

    @property
    def _is_exchangeable(self) -> bool:
        return self.family._is_exchangeable

    @property
    def _has_prior_locations(self) -> bool:
        return self.family._has_prior_locations

    def _of_components(self, index: Any) -> Self:
        return self._replace(family=self.family._of_components(index))

    def _start_coordinates(self, rows: Rows) -> Array:
        return self.family._start_coordinates(rows)

    def _fast_error(self, params: Any) -> Array:
        return self.family._fast_error(self.typical(params))

    def _fast_omitted(self, block: Rows) -> Array:
        return self.family._fast_omitted(block)

    @property
    def _uses_covariates(self) -> bool:
        return self.family._uses_covariates

    def _covariate_width(self, params: Any) -> int | None:
        return self.family._covariate_width(None) if self._uses_covariates else 0

    def _recentred(self, statistics: Any, old: Any, new: Any) -> Any:
        return self.family._recentred(statistics, self.typical(old), self.typical(new))

    def _changes(self, old: Any, new: Any, shares: Array) -> list[Change]:
        # The posterior's width is left out: it follows from the counts, and a change in those already shows
        # in the weights.
        return self.family._changes(self.typical(old), self.typical(new), shares)

    def _health(self, params: Any, rows: Array) -> Health:
        return self.family._health(self.typical(params), rows)

    def _fill(self, params: Any, block: Rows, resp: Float[Array, "k rows"]) -> Array:
        return self.family._fill(self.typical(params), block, resp)

    def mean(self, params: Any) -> Any:
        """The posterior mean, in the form of `draw`."""
        return self.family._publish(self.typical(params))


def is_held(fixed: Fixed, path: str = "its components") -> bool:
    """Whether a whole posterior is fixed. Its parts have no conjugate update of their own."""
    if fixed and "" not in fixed:
        raise ValueError(
            f"a posterior can only be fixed as a whole, not its {sorted(fixed)} alone; fix {path}, "
            "or fit the model without lm.Variational."
        )
    return bool(fixed)


@compiled()
def _published_mean(posterior: Conjugate, published: Any) -> Any:
    return posterior.mean(posterior._to_working(published))
