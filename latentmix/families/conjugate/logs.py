"""The posterior of log-normal components, which is that of Gaussians of the logarithms."""

from typing import Any, ClassVar, Self, final

from jaxtyping import Array

from latentmix.data.columns import Columns
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Evaluation, Kernel
from latentmix.families.conjugate.gaussian import GaussianPosterior
from latentmix.families.continuous.log_normal import LogNormalParams
from latentmix.families.continuous.on_logs import OnLogs
from latentmix.families.profiles import Profile


@final
class LogNormalPosterior(OnLogs):
    """It has the members of a `Conjugate`."""

    family: Any
    _is_posterior: ClassVar[bool] = True

    def __repr__(self) -> str:
        return repr(self.family)

    @property
    def _inner(self) -> GaussianPosterior:
        return GaussianPosterior(self.family._inner)

    @property
    def _parameters(self) -> Any:
        return self._inner._parameters

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        return self._replace(family=self.family._with_inner(self._resolved_inner(columns, rows, k).family))

    def _inspect(self, data: Inspection, params: Any) -> Self:
        return self._replace(family=self.family._inspect(data, None))

    def _of_components(self, index: Any) -> Self:
        return self._replace(family=self.family._of_components(index))

    def _fill(self, params: Any, block: Rows, resp: Array) -> Array:
        return self.family._fill(self.typical(params), block, resp)

    def _to_working(self, params: Any) -> Any:
        return self._inner._to_working(params)

    def _publish(self, params: Any) -> Any:
        return self._inner._publish(params)

    def typical(self, params: Any) -> Any:
        return self._inner.typical(params)

    def mean(self, params: Any) -> LogNormalParams:
        return LogNormalParams(*self._inner.mean(params))

    def draw(self, key: Array, params: Any) -> LogNormalParams:
        return LogNormalParams(*self._inner.draw(key, params))

    def predictive(self, params: Any, gaps: int) -> Kernel[Evaluation]:
        return self._around(self._inner.predictive(params, gaps), False)

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        """At the centre of the posterior, as the predictive distribution has no mean."""
        covariances = self._inner._times(published.scale, 1 / published.dof.reshape(-1))
        return self.family._profiles(LogNormalParams(published.mean, covariances), k, n_columns)
