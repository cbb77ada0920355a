"""The log-normal family: a Gaussian of the logarithms."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.continuous.on_logs import OnLogs
from latentmix.families.gaussian.default_scale import Flat
from latentmix.families.gaussian.family import Gaussian, GaussianParams
from latentmix.families.gaussian.low_rank import LowRank
from latentmix.families.gaussian.prior import NormalInverseWishart
from latentmix.families.gaussian.structure import Factored
from latentmix.families.profiles import Profile, from_scipy, variances
from latentmix.numerics.linalg import diagonal, inner
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.fixed import Fixed


class LogNormalParams(NamedTuple):
    """Parameters of k components over d positive columns.

    Attributes:
        log_means: (k, d) the means of the logarithms.
        log_covariances: those of the logarithms, in the shape of `GaussianParams.covariances`.
    """

    log_means: Float[Array, "k d"]
    log_covariances: Any


@final
class LogNormal(OnLogs):
    """Positive columns whose logarithms are Gaussian (Aitchison and Brown, 1957).

        log x ~ N(log_means[j], log_covariances[j])

    The density is that of x itself, so that it compares with other families'.

    Args:
        covariance, prior, min_variance: as for `Gaussian`, and all for the logarithms.
    """

    covariance: str | LowRank = static(default="full")
    prior: NormalInverseWishart | None = None
    min_variance: Any = None
    _columns: Columns = resolved()
    _flat: Flat | None = resolved()
    """Both are of the logarithms."""

    def __post_init__(self) -> None:
        vars(self)["min_variance"] = Gaussian(self.covariance, self.prior, self.min_variance).min_variance

    @property
    def _inner(self) -> Gaussian:
        return Gaussian(self.covariance)._replace(
            prior=self.prior, min_variance=self.min_variance, _columns=self._columns, _flat=self._flat
        )

    def _with_inner(self, gaussian: Gaussian) -> Self:
        return self._replace(prior=gaussian.prior, _columns=gaussian._columns, _flat=gaussian._flat)

    def _inner_paths(self, fixed: Fixed) -> Fixed:
        return Fixed(path.removeprefix("log_") for path in fixed)

    @property
    def _parameters(self) -> Any:
        return LogNormalParams(*self._inner._parameters)

    def _inspect(self, data: Inspection, params: Any) -> Self:
        return self._with_inner(self._inner._inspect(data, None))

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        return self._with_inner(self._resolved_inner(columns, rows, k))

    def _of_components(self, index: Any) -> Self:
        return self._with_inner(self._inner._of_components(index))

    def _to_working(self, params: LogNormalParams) -> Factored:
        return self._inner._to_working(GaussianParams(*params))

    def _publish(self, params: Factored) -> LogNormalParams:
        return LogNormalParams(*self._inner._publish(params))

    def _fill(self, params: Factored, block: Rows, resp: Array) -> Array:
        """exp(mean + variance / 2), with the moments of a missing logarithm given the observed ones."""
        logs, structure = self._inside(block), self._inner._structure
        means = params.means[:, :, None] + structure.expected_offsets(params, logs)
        covariances = self._inner._moments(params)[1]

        def explained(column: Array) -> Array:
            """C_mo inv(C_oo) C_om for one column m: its conditional mean, if the cells were C_om."""

            def of_component(own: Factored, of_column: Array) -> Array:
                own = own._replace(means=jnp.zeros_like(own.means), remainders=jnp.zeros_like(own.means))
                cells = logs.with_gaps_in(jnp.broadcast_to(of_column[:, None], logs.x.shape))
                return structure.expected_offsets(own, cells)[0, column]

            each = jax.tree.map(
                lambda leaf: jnp.broadcast_to(leaf, (len(means), *leaf.shape[1:]))[:, None], params
            )
            return jax.vmap(of_component)(each, covariances[:, column])

        left = diagonal(covariances)[:, :, None] - jax.lax.map(explained, jnp.arange(len(logs.x))).swapaxes(
            0, 1
        )
        is_counted = block.missing[None] & (resp[:, None] > 0)
        return inner(resp[:, None], jnp.exp(jnp.where(is_counted, means + jnp.maximum(left, 0) / 2, 0)), 0)

    def _draw_missing(self, key: Array, params: Factored, block: Rows, labels: Array) -> Array:
        return jnp.exp(self._inner._draw_missing(key, params, self._inside(block), labels))

    def _condition(self, params: Factored, row: Rows, kept: Array) -> tuple["LogNormal", LogNormalParams]:
        gaussian, given = self._inner._condition(params, self._inside(row), kept)
        return LogNormal(gaussian.covariance), LogNormalParams(*given)

    def _moments(self, params: Factored) -> tuple[Array, Array]:
        log_means, covariances = self._inner._moments(params)
        means = jnp.exp(log_means + diagonal(covariances) / 2)
        return means, means[:, :, None] * means[:, None] * jnp.expm1(covariances)

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        (of_logs,) = self._inner._profiles(GaussianParams(*published), k, n_columns)
        medians, spreads = np.exp(of_logs.centres), np.sqrt(variances(of_logs.scales))
        means = medians * np.exp(spreads**2 / 2)
        return [Profile("positive", means, lambda i: from_scipy("lognorm", spreads[:, i], 0, medians[:, i]))]
