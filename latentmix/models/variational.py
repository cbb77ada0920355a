"""Mean-field variational Bayes for mixtures (Attias, 2000; Blei and Jordan, 2006) and HMMs (MacKay, 1997).

It has no code of its own for a fit: it is the same model, with a posterior in place of each part.
"""

from functools import partial
from typing import Any, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import checked_count, checked_key
from latentmix.data.input.observations import Inspection
from latentmix.data.input.parameters import checked_setting
from latentmix.data.layout.rows import Data
from latentmix.families.conjugate.views import plain_of, posterior_of
from latentmix.models.base.abilities import Components
from latentmix.models.base.input import with_headers
from latentmix.models.base.model import Model, checked_params, forwarded, sharing_of
from latentmix.models.hmm.model import HMM
from latentmix.models.linear_response import stretched, widening
from latentmix.models.mixture.model import Mixture
from latentmix.numerics.batching import is_traced, take, to_host
from latentmix.numerics.compiling import compiled

_MOST_DRAWN = 2**28
_DRAWN_AT_ONCE = 2**20


@final
class Variational(Model):
    """Variational Bayes for a mixture or an HMM (Attias, 2000; Bishop, 2006, chapter 10).

        ELBO = E_q log p(x, z | theta) + entropy(q(z)) - KL(q(theta), p(theta)) <= log p(x)

    The fitted parameters are those of the posterior q(theta). The ELBO includes every constant,
    so it compares across k and across models. `log_prob`, `impute` and `sample`
    use the posterior predictive; `posterior` and `predict` use q(z).

    A posterior has the class of its prior, with a leading axis for the components. So the parameters of
    a mixture are `MixtureParams(weights, components)`, with a `Dirichlet` for the weights (a `Beta` of
    k - 1 sticks under `StickBreaking`) and, say, a `NormalInverseWishart` for the components.
    Those of an HMM have a `Dirichlet` for the first state and one for each row of the transitions.

    An HMM's predictive is intractable, so it takes the posterior mean for its parameters. Only `posterior`,
    `predict` and `sample_posterior` use q(z).

    Args:
        model: a `Mixture` or an `HMM` of Gaussian, log-normal, Bernoulli, binomial, categorical, multinomial
            or Poisson components, or of a `Product` of them. A prior left out is weak, and scaled to the
            data.

    Example:
        >>> import jax, latentmix as lm
        >>> model = lm.Variational(lm.Mixture(lm.Bernoulli(lm.Beta(1, 1)), k=1))
        >>> fit = lm.fit(jax.random.key(0), model, [1, 1, 1, 0])
        >>> float(fit.params.components.a[0, 0]), round(float(jax.numpy.exp(fit.objective)), 4)
        (4.0, 0.05)
    """

    model: Any

    def __post_init__(self) -> None:
        if not isinstance(model := self.model, Mixture | HMM):
            error = ValueError if isinstance(model, Model) else TypeError
            raise error(f"Variational takes a model such as lm.Mixture(lm.Gaussian(), k), not {model!r:.60}.")
        vars(self).update(model=model._with_conjugate_priors(), _headers=model._headers)

    def __repr__(self) -> str:
        return f"Variational({self.model})"

    def log_prob(self, params: Any, x: Any, **options: Any) -> Array:
        """The posterior predictive log-density of each row or sequence. `options` are the plain model's."""
        return self._over_posteriors.log_prob(params, x, **options)

    def posterior(self, params: Any, x: Any, **options: Any) -> Array:
        """q(z): the probability of each component or state, for each row."""
        return self._over_posteriors.posterior(params, x, **options)

    def predict(self, params: Any, x: Any, **options: Any) -> Array:
        """The most probable component of each row, or path of each sequence, under q(z)."""
        return self._over_posteriors.predict(params, x, **options)

    def impute(self, params: Any, x: Any, *, key: Array | None = None, **options: Any) -> Array:
        """`x` with each missing cell at its posterior predictive mean, or for a category its mode.

        With `key`, the parameters are drawn once, and the cells given those.
        """
        if key is None:
            return self._over_posteriors.impute(params, x, **options)
        params_key, key = jax.random.split(checked_key(key))
        drawn = take(to_host(self.sample_params(params_key, params, 1)), 0)
        return self.model.impute(drawn, x, key=key, **options)

    def _entropy(self, params: Any, x: Any, **options: Any) -> Array:
        return self._over_posteriors._entropy(params, x, **options)

    def __getattr__(self, name: str) -> Any:
        """The methods that only a model of sequences has."""
        of_sequences = (
            "filter",
            "filter_step",
            "forecast",
            "_brief_forecast",
            "sample_posterior",
            "_inference",
        )
        if name in of_sequences and isinstance(self.model, HMM):
            return getattr(self._over_posteriors, name)
        raise AttributeError(f"Variational has no {name} for this model.")

    def mean_params(self, params: Any) -> Any:
        """The posterior mean, as parameters of the plain `model`."""
        return _mean(self, checked_params(self, params))

    def sample_params(self, key: Array, params: Any, n: int) -> Any:
        """`n` draws from the posterior: parameters of the plain `model`, with a leading axis."""
        params = checked_params(self, params)
        size = sum(leaf.size for leaf in jax.tree.leaves(params))
        n = checked_count(n, "the number of draws", 1, max(_MOST_DRAWN // size, 1))
        return _draws(checked_key(key), self, params, n, max(_DRAWN_AT_ONCE // size, 1))

    def credible_intervals(self, params: Any, level: float = 0.95, *, draws: int = 10_000) -> tuple[Any, Any]:
        """The lower and upper ends of each parameter's central interval, as parameters of the plain `model`.

        They are quantiles of `draws` draws, which are the same at every call. Mean field takes the rows'
        components as known, so the intervals are then widened by linear response, as for complete and
        unlabelled rows. `lm.summary` makes that correction from the rows themselves.
        """
        level = checked_setting(level, "level")
        if not is_traced(level) and level >= 1:
            raise ValueError(f"level must be a probability such as 0.95, not {level:g}.")
        if self._inputs.uses_covariates:
            raise ValueError(
                "these intervals depend on the covariates; use lm.summary(fit, x, covariates=...)."
            )
        params, model = checked_params(self, params), with_headers(self, None)
        return _intervals(model, params, self.sample_params(jax.random.key(0), params, draws), level)

    def _posterior_mean(self, params: Any) -> Any:
        """From working parameters to published ones of the plain model."""
        return self._over_posteriors._parts.mean(params)

    @property
    def _over_posteriors(self) -> Any:
        """The plain model with a posterior for its family, which makes its other parts posteriors too."""
        return self.model._replace(family=posterior_of(self.model.family))

    def _wrapping(self, over_posteriors: Any) -> Self:
        return self._replace(model=over_posteriors._replace(family=plain_of(over_posteriors.family)))

    k = _n_components = forwarded("model.k")

    _score = forwarded("_over_posteriors._score")
    _inputs = forwarded("_over_posteriors._inputs")
    _parameters = forwarded("_over_posteriors._parameters")
    _cost = forwarded("_over_posteriors._cost")
    _to_working = forwarded("_over_posteriors._to_working")
    _starts = forwarded("_over_posteriors._starts")
    _expect = forwarded("_over_posteriors._expect")
    _objective = forwarded("_over_posteriors._objective")
    _diagnosis = forwarded("_over_posteriors._diagnosis")
    _publish = forwarded("_over_posteriors._publish")
    _density = forwarded("_over_posteriors._density")
    _em = forwarded("_over_posteriors._em")
    _gradients = forwarded("_over_posteriors._gradients")

    def _inspect(self, data: Inspection, params: Any) -> Self:
        return self._wrapping(self._over_posteriors._inspect(data, params))

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        return self._wrapping(self._over_posteriors._resolve(columns, rows))

    @property
    def _components(self) -> Components:
        components = self._over_posteriors._components

        def subset(published: Any, index: Any, counts: Array) -> tuple[Self, Any]:
            smaller, params = components.subset(published, index, counts)
            return self._wrapping(smaller), params

        sharing = components.sharing._replace(
            padded=lambda k: self._wrapping(components.sharing.padded(k)),
            generic=lambda: self,
            resolved_like=lambda other: other._replace(
                model=sharing_of(self.model).resolved_like(other.model)
            ),
        )
        return components._replace(sharing=sharing, subset=subset)


def without_posterior(model: Model) -> Model:
    return model.model if isinstance(model, Variational) else model


@compiled()
def _mean(model: Variational, params: Any) -> Any:
    return model._posterior_mean(model._to_working(params))


@compiled("n", "at_once")
def _draws(key: Array, model: Variational, params: Any, n: int, at_once: int) -> Any:
    draw = partial(model._over_posteriors._parts.draw, params=model._to_working(params))
    groups = -(-n // at_once)
    drawn = jax.lax.map(jax.vmap(draw), jax.random.split(key, (groups, -(-n // groups))))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:n], drawn)


@compiled()
def _intervals(model: Variational, params: Any, drawn: Any, level: Any) -> tuple[Any, Any]:
    def ends(leaf: Array) -> Array:
        tail = (1 - jnp.asarray(level, leaf.dtype)) / 2
        return jnp.quantile(leaf, jnp.stack([tail, 1 - tail]), axis=0)

    both = jax.tree.map(ends, drawn)
    lower, upper, working = take(both, 0), take(both, 1), model._to_working(params)
    if model.k == 1:
        return lower, upper
    means, variances = model._posterior_mean(working), jax.tree.map(lambda leaf: leaf.var(0), drawn)
    n_rows = model._over_posteriors._parts.latents[-1].total_count(working[-2])
    factors = widening(jax.random.key(1), model.model, means, variances, n_rows)
    return stretched(model.model, means, lower, factors), stretched(model.model, means, upper, factors)
