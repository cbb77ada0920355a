"""The base class of a user's own family."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from jaxtyping import Array, Float, Int

from latentmix.families.custom.subclassing import UserClass


class Family(UserClass, ABC):
    """Subclass this to say what one component emits.

    With `statistics` and `update` it is fitted by EM, and without them by optax steps.

    The parameters of all k components are one pytree of arrays, such as a dict. The methods are
    traced by JAX and see a block of rows at a time, so a row's density must not depend on the others.

    An instance is a pytree. Attributes that are floats or arrays are its leaves: a new value compiles
    nothing, and a fit can be differentiated in them. Any other attribute is static.

    Attributes:
        takes_missing: set this if `log_prob` leaves NaN cells out. Otherwise they are refused.
        takes_covariates: set this to receive `covariates=`, (rows, p), in every method that gets
            `data` or `labels`.

    Example:
        >>> import jax, jax.numpy as jnp, latentmix as lm
        >>> class Exponential(lm.Family):
        ...     def init(self, key, data, resp):
        ...         return {"rates": resp.sum(0) / (resp * data).sum(0)}
        ...
        ...     def log_prob(self, params, data):
        ...         return jnp.log(params["rates"][None]) - params["rates"][None] * data
        ...
        ...     def constraints(self, params):
        ...         return {"rates": "positive"}
        ...
        ...     def statistics(self, params, data, resp):
        ...         return resp.sum(0), (resp * data).sum(0)
        ...
        ...     def update(self, params, statistics):
        ...         return {"rates": statistics[0] / statistics[1]}
        >>> fit = lm.fit(jax.random.key(0), lm.Mixture(Exponential(), k=1), [1.0, 2.0, 3.0, 4.0, 10.0])
        >>> round(float(fit.params.components["rates"][0]), 3)
        0.25
    """

    takes_missing: ClassVar[bool] = False
    takes_covariates: ClassVar[bool] = False

    @abstractmethod
    def init(self, key: Array, data: Float[Array, "rows columns"], resp: Float[Array, "rows k"]) -> Any:
        """Rough parameters to start from, where `resp` is each row's weight in each component."""

    @abstractmethod
    def log_prob(self, params: Any, data: Float[Array, "rows columns"]) -> Float[Array, "rows k"]:
        """The normalised log-density of each row under each component."""

    @abstractmethod
    def constraints(self, params: Any) -> Any:
        """A tree like `params` that names the domain of each array.

        The names are "real", "positive", "probability" (each between 0 and 1), "simplex" and
        "unit_vector" (along the last axis), and "covariance" (along the last two).
        """

    def statistics(
        self, params: Any, data: Float[Array, "rows columns"], resp: Float[Array, "rows k"]
    ) -> Any:
        """Optional, with `update`: any pytree of sums over the rows, each weighted by `resp`."""
        raise NotImplementedError

    def update(self, params: Any, statistics: Any) -> Any:
        """Optional, with `statistics`: the M-step, which gives new parameters. It must heed `log_prior`."""
        raise NotImplementedError

    def log_prior(self, params: Any) -> Float[Array, ""] | float:
        """Optional: the total log prior, which makes the fit MAP."""
        return 0.0

    def sample(self, key: Array, params: Any, labels: Int[Array, "n"]) -> Float[Array, "n columns"]:
        """Optional: one row from each of the components in `labels`."""
        raise TypeError(f"{type(self).__name__} cannot draw rows; give it sample(key, params, labels).")

    def impute(
        self, params: Any, data: Float[Array, "rows columns"], resp: Float[Array, "rows k"]
    ) -> Float[Array, "rows columns"]:
        """Optional: the best guess of each missing cell, given each row's posterior over the components."""
        raise TypeError(f"{type(self).__name__} cannot fill cells; give it impute(params, data, resp).")
