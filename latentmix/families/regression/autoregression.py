"""Vector autoregressions as the states of an HMM."""

from typing import Any, NamedTuple, Self, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.input.arrays import checked_choice, checked_count
from latentmix.families.gaussian.family import Gaussian
from latentmix.families.regression.base import RegressionFamily
from latentmix.families.regression.elliptical import Elliptical, check_structure
from latentmix.families.regression.lines import Lines
from latentmix.families.regression.sharing import PARTS, shared_in_part
from latentmix.numerics.linalg import einsum, gram
from latentmix.numerics.pytree import static

_HIGHEST_ORDER = 1000


class AutoregressionParams(NamedTuple):
    """Parameters of k autoregressions of d columns.

    Attributes:
        intercepts: (k, d).
        coefficients: (k, order, d, d). The matrix `coefficients[j, i]` multiplies the step i + 1 before.
        covariances: of the noise, as in `GaussianParams`.
    """

    intercepts: Float[Array, "k d"]
    coefficients: Float[Array, "k order d d"]
    covariances: Any


@final
class Autoregression(RegressionFamily):
    """States that are vector autoregressions, which makes an HMM a Markov-switching one (Hamilton, 1989).

        x[t] ~ N(intercepts[j] + sum over i of coefficients[j, i] @ x[t - 1 - i], covariances[j])

    The likelihood is conditional on each sequence's first `order` steps, and the chain starts after them.
    It is also conditional on the `order` steps that follow a missing cell.

    Args:
        order: the number of lags.
        covariance: of the noise: "full", "tied", "diag" or "spherical".
        shared: "intercepts", "coefficients" or both, if those are the same in every state.
        hold_back: condition on this many steps, if it is more than `order`, so that the likelihood compares
            with that of a higher order.

    Example:
        >>> import jax, latentmix as lm
        >>> x = [8.0, 4.1, 1.9, 1.0, 0.6, 0.2, 0.1]
        >>> fit = lm.fit(jax.random.key(0), lm.HMM(lm.Autoregression(1), k=1), x)
        >>> round(fit.params.emissions.coefficients.item(), 1)
        0.5
    """

    order: int = static()
    covariance: str = static(default="full")
    shared: Any = static(default=())
    hold_back: int = static(default=0)

    def __post_init__(self) -> None:
        check_structure(self.covariance, "Autoregression")
        named = [self.shared] if isinstance(self.shared, str) else self.shared
        shared = {checked_choice(part, "shared", PARTS) for part in named}
        vars(self).update(
            order=checked_count(self.order, "order", 1, _HIGHEST_ORDER),
            shared=tuple(sorted(shared)),
            hold_back=checked_count(self.hold_back, "hold_back", 0, _HIGHEST_ORDER),
        )

    def __repr__(self) -> str:
        shared = f", shared={list(self.shared)}" * bool(self.shared)
        held = f", hold_back={self.hold_back}" * bool(self.hold_back)
        return f"Autoregression({self.order}, covariance={self.covariance!r}{shared}{held})"

    @property
    def _lags(self) -> int:
        """How many earlier steps each one is given."""
        return max(self.order, self.hold_back)

    def _for_components(self, k: int) -> Self:
        raise TypeError(
            "an Autoregression must be the whole family of an lm.HMM. To cluster whole sequences, "
            "give that allowed=np.eye(k)."
        )

    @property
    def _response(self) -> Elliptical:
        return Elliptical(Gaussian(self.covariance), "covariances")

    def _n_inputs(self, d: int) -> int:
        return self.order * d

    def _design(self, covariates: Any, d: int, p: int | None = None) -> Array:
        return covariates[-self._lags * d :][: self.order * d]

    def _is_shared(self, p: int) -> Bool[np.ndarray, "1+p"]:
        return np.array(["intercepts" in self.shared] + ["coefficients" in self.shared] * p)

    @property
    def _parameters(self) -> Any:
        return AutoregressionParams(
            shared_in_part(("k", "columns"), lambda _: "intercepts" in self.shared, lambda d, _: d),
            shared_in_part(
                ("k", self.order, "columns", "columns"),
                lambda _: "coefficients" in self.shared,
                lambda d, _: self.order * d * d,
                names=("k", "lags", "columns", "columns"),
            ),
            **self._response.parameters,
        )

    def _to_working(self, params: AutoregressionParams) -> Lines:
        k, d = params.intercepts.shape
        slopes = params.coefficients.swapaxes(1, 2).reshape(k, d, 1, -1)
        return self._lines(params.intercepts[:, :, None], slopes, params._asdict())

    def _publish(self, params: Lines) -> AutoregressionParams:
        (intercepts, slopes), (k, d, _) = self._coefficients(params), params.levels.shape
        coefficients = slopes.reshape(k, d, self.order, d).swapaxes(1, 2)
        return AutoregressionParams(intercepts[:, :, 0], coefficients, **self._response.publish(params.noise))

    def _typical_history(self, params: Lines, shares: Float[Array, "k"]) -> Float[Array, "lags*d"]:
        """What a drawn sequence follows: the fitted data's median, or else the mean line's fixed point."""
        if self._columns is not None:
            return jnp.tile(self._columns.centre, self._lags)
        intercepts, coefficients, _ = self._publish(params)
        pull = jnp.eye(intercepts.shape[1], dtype=shares.dtype) - (
            shares[:, None, None] * coefficients.sum(1)
        ).sum(0)
        point = jnp.linalg.solve(pull, (shares[:, None] * intercepts).sum(0))
        return jnp.tile(jnp.where(jnp.isfinite(point).all(), point, 0), self._lags)

    def _advanced(self, params: Lines, means: Float[Array, "k p"], covariances: Float[Array, "k p p"]) -> Any:
        """From the moments of the last `order` steps in each state, to those a step later."""
        slopes, (k, d, _, p) = params.slopes[:, :, 0], params.slopes.shape
        ages = jnp.broadcast_to(jnp.eye(p - d, p, dtype=means.dtype), (k, p - d, p))
        companions = jnp.concatenate([slopes, ages], axis=1)
        noise = jnp.pad(gram(params.noise.roots), [(0, 0), (0, p - d), (0, p - d)])
        moved = einsum("kap,kpq,kbq->kab", companions, covariances, companions)
        return jnp.concatenate([params.at(means)[:, :, 0], means[:, : p - d]], axis=1), moved + noise
