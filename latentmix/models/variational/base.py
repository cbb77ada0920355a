"""What every variational model offers its users."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from latentmix.data.frames.header import Headers
from latentmix.data.input.arrays import checked_count, checked_key
from latentmix.data.input.parameters import checked_setting
from latentmix.models.base.model import Model
from latentmix.numerics.batching import is_traced

_MOST_DRAWN = 2**28
_DRAWN_AT_ONCE = 2**20


class Variational(Model):
    """A model whose parameters are a mean-field posterior q(theta), and whose objective is the ELBO.

    The ELBO is complete, so it compares across k and across models. `log_prob`, `impute` and `sample`
    use the posterior predictive; `posterior` and `predict` use q(z).

    A posterior has the class of its prior, with a leading axis for the components. So the parameters of
    a mixture are `MixtureParams(weights, components)`, with a `Dirichlet` for the weights (a `Beta` of
    k - 1 sticks under `StickBreaking`) and, say, a `NormalInverseWishart` for the components.
    Those of an HMM have a `Dirichlet` for the first state and one for each row of the transitions.

    An HMM's predictive is intractable, so it takes the posterior mean for its parameters. Only `posterior`,
    `predict` and `sample_posterior` use q(z).

    Args:
        model: a `Mixture` or an `HMM` of Gaussian, Bernoulli, categorical, multinomial or Poisson
            components, or of a `Product` of them. A prior left out is weak, and scaled to the data.

    Example:
        >>> import jax, latentmix as lm
        >>> model = lm.Variational(lm.Mixture(lm.Bernoulli(lm.Beta(1, 1)), k=1))
        >>> fit = lm.fit(jax.random.key(0), model, [1, 1, 1, 0])
        >>> float(fit.params.components.a[0, 0]), round(float(jax.numpy.exp(fit.objective)), 4)
        (4.0, 0.05)
    """

    model: Any
    _is_bound: ClassVar[bool] = True
    _is_posterior: ClassVar[bool] = True
    _for_model: ClassVar[dict[type, type["Variational"]]] = {}

    def __new__(cls, model: Any = None) -> Any:
        if cls is Variational:
            if type(model) not in cls._for_model:
                error = ValueError if isinstance(model, Model) else TypeError
                raise error(
                    f"Variational takes a model such as lm.Mixture(lm.Gaussian(), k), not {model!r:.60}."
                )
            return object.__new__(cls._for_model[type(model)])
        return object.__new__(cls)

    def __repr__(self) -> str:
        return f"Variational({self.model})"

    def mean_params(self, params: Any) -> Any:
        """The posterior mean, as parameters of the plain `model`."""
        return _mean(self, self._checked_params(params, "params")[0])

    def sample_params(self, key: Array, params: Any, n: int) -> Any:
        """`n` draws from the posterior: parameters of the plain `model`, with a leading axis."""
        params, _ = self._checked_params(params, "params")
        size = sum(leaf.size for leaf in jax.tree.leaves(params))
        n = checked_count(n, "the number of draws", 1, max(_MOST_DRAWN // size, 1))
        return _draws(checked_key(key), self, params, n, max(_DRAWN_AT_ONCE // size, 1))

    def credible_intervals(self, params: Any, level: float = 0.95, *, draws: int = 10_000) -> tuple[Any, Any]:
        """The lower and upper ends of each parameter's central interval, as parameters of the plain `model`.

        They are quantiles of `draws` draws, which are the same at every call.
        """
        level = checked_setting(level, "level")
        if not is_traced(level) and level >= 1:
            raise ValueError(f"level must be a probability such as 0.95, not {level:g}.")
        return _quantiles(self.sample_params(jax.random.key(0), params, draws), level)

    @property
    def _fitted_headers(self) -> Headers:
        return self.model._fitted_headers

    def _with_headers(self, headers: Headers | None) -> Self:
        return self._replace(model=self.model._with_headers(headers))

    def _require_point_estimate(self, member: str) -> None:
        raise ValueError(
            f"{member} is undefined for a variational fit, whose parameters are a distribution. Compare such "
            "fits by their objective, the ELBO. Or pass fit.mean_params() to the methods of fit.model.model."
        )

    def _parameter_counts(self, params: Any, n_columns: int) -> dict[str, Any]:
        return {}

    @abstractmethod
    def _mean(self, params: Any) -> Any: ...

    @abstractmethod
    def _draw(self, key: Array, params: Any) -> Any: ...


@jax.jit
def _mean(model: Variational, params: Any) -> Any:
    return model._mean(model._to_working(params))


@partial(jax.jit, static_argnums=(3, 4))
def _draws(key: Array, model: Variational, params: Any, n: int, at_once: int) -> Any:
    draw = partial(model._draw, params=model._to_working(params))
    groups = -(-n // at_once)
    drawn = jax.lax.map(jax.vmap(draw), jax.random.split(key, (groups, -(-n // groups))))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:n], drawn)


@jax.jit
def _quantiles(drawn: Any, level: Any) -> tuple[Any, Any]:
    def ends(leaf: Array) -> Array:
        tail = (1 - jnp.asarray(level, leaf.dtype)) / 2
        return jnp.quantile(leaf, jnp.stack([tail, 1 - tail]), axis=0)

    both = jax.tree.map(ends, drawn)
    return jax.tree.map(lambda leaf: leaf[0], both), jax.tree.map(lambda leaf: leaf[1], both)
