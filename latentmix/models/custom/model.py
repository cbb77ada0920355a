"""The base class of a user's own model."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax
from jaxtyping import Array, Float

from latentmix.families.custom.parameters import is_nested_list
from latentmix.families.custom.subclassing import UserClass


class Model(UserClass, ABC):
    """Subclass this to write a model of independent rows.

    Give it `init`, and then `e_step` and `m_step` to be fitted by EM, or `log_prob` to be fitted by optax
    steps. The parameters are any pytree of arrays, or one number. The methods are traced by JAX and see a
    block of rows at a time. An instance is a pytree, as that of a `Family` is.

    Attributes:
        takes_missing: set this if the methods handle NaN cells. Otherwise those are refused.
        takes_covariates: set this to receive `covariates=`, (rows, p), in every method that gets `data`,
            and in `sample`.

    Example:
        Lifetimes are exponential, and the second column says whether one ended or was cut short.

        >>> import jax, jax.numpy as jnp, latentmix as lm
        >>> class Censored(lm.Model):
        ...     def init(self, key, data, weights):
        ...         return jax.random.exponential(key) / jnp.average(data[:, 0], weights=weights)
        ...
        ...     def e_step(self, rate, data, weights):
        ...         times, ended = data.T
        ...         lifetimes = times + (1 - ended) / rate
        ...         log_prob = ended * jnp.log(rate) - rate * times
        ...         return weights @ log_prob, (weights.sum(), weights @ lifetimes)
        ...
        ...     def m_step(self, rate, statistics):
        ...         return statistics[0] / statistics[1]
        >>> fit = lm.fit(jax.random.key(0), Censored(), [[1.0, 1], [2.0, 1], [3.0, 0], [4.0, 0]])
        >>> round(float(fit.params), 2)
        0.2
    """

    takes_missing: ClassVar[bool] = False
    takes_covariates: ClassVar[bool] = False

    @abstractmethod
    def init(self, key: Array, data: Float[Array, "rows columns"], weights: Float[Array, "rows"]) -> Any:
        """The parameters of one random start, from a weighted sample of the rows."""

    def e_step(
        self, params: Any, data: Float[Array, "rows columns"], weights: Float[Array, "rows"]
    ) -> tuple[Float[Array, ""], Any]:
        """With `m_step`: the log-likelihood and any pytree of expected statistics, both as weighted sums."""
        raise NotImplementedError

    def m_step(self, params: Any, statistics: Any) -> Any:
        """With `e_step`: new parameters. It must heed `log_prior`."""
        raise NotImplementedError

    def log_prob(self, params: Any, data: Float[Array, "rows columns"]) -> Float[Array, "rows"]:
        """The log-density of each row. A model with an `e_step` need not have this."""
        raise NotImplementedError

    def constraints(self, params: Any) -> Any:
        """A tree like `params` that names the domain of each array, as for a `Family`. By default, "real"."""
        return jax.tree.map(lambda _: "real", params, is_leaf=is_nested_list)

    def log_prior(self, params: Any) -> Float[Array, ""] | float:
        """Optional: the log prior, which makes the fit MAP."""
        return 0.0

    def posterior(self, params: Any, data: Float[Array, "rows columns"]) -> Any:
        """Optional: what `Fit.posterior` gives, as a pytree of arrays with rows on their first axis."""
        raise TypeError(f"{type(self).__name__} has no posterior; give it posterior(params, data).")

    def predict(self, params: Any, data: Float[Array, "rows columns"]) -> Any:
        """Optional: what `Fit.predict` gives, likewise."""
        raise TypeError(f"{type(self).__name__} cannot predict; give it predict(params, data).")

    def impute(self, params: Any, data: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        """Optional: the best guess of each missing cell."""
        raise TypeError(f"{type(self).__name__} cannot fill cells; give it impute(params, data).")

    def sample(self, key: Array, params: Any, n: int) -> tuple[Float[Array, "n columns"], Any]:
        """Optional: `n` rows, and their latent variables or None."""
        raise TypeError(f"{type(self).__name__} cannot draw rows; give it sample(key, params, n).")
