"""From a plain family to its posterior."""

from typing import Any, ClassVar, final

import jax
from jaxtyping import Array

from latentmix.families.base import Emission, Evaluation, Kernel
from latentmix.families.combinators.product import Product
from latentmix.families.conjugate.counts import PoissonPosterior
from latentmix.families.conjugate.gaussian import GaussianPosterior
from latentmix.families.conjugate.logs import LogNormalPosterior
from latentmix.families.conjugate.tables import TablePosterior
from latentmix.families.continuous.log_normal import LogNormal
from latentmix.families.discrete.bernoulli import Bernoulli
from latentmix.families.discrete.binomial import Binomial
from latentmix.families.discrete.categorical import Categorical
from latentmix.families.discrete.multinomial import Multinomial
from latentmix.families.discrete.poisson import Poisson
from latentmix.families.gaussian.family import Gaussian
from latentmix.families.gaussian.low_rank import LowRank
from latentmix.families.gaussian.prior import NormalInverseWishart
from latentmix.families.priors import Beta, Dirichlet, Gamma

_POSTERIOR_AND_DEFAULT: dict[type, tuple[Any, Any]] = {
    Gaussian: (GaussianPosterior, NormalInverseWishart()),
    LogNormal: (LogNormalPosterior, NormalInverseWishart()),
    Binomial: (TablePosterior, Beta(1.0, 1.0)),
    Bernoulli: (TablePosterior, Beta(1.0, 1.0)),
    Categorical: (TablePosterior, Dirichlet(1.0)),
    Multinomial: (TablePosterior, Dirichlet(1.0)),
    Poisson: (PoissonPosterior, Gamma(1.0)),
}


@final
class _ProductPosterior(Product):
    _is_posterior: ClassVar[bool] = True

    def predictive(self, params: Any, gaps: int) -> Kernel[Evaluation]:
        return self._combined(params, gaps, lambda family, own, gaps: family.predictive(own, gaps))

    def mean(self, params: Any) -> tuple[Any, ...]:
        return tuple(family.mean(own) for family, own in self._with(params))

    def draw(self, key: Array, params: Any) -> tuple[Any, ...]:
        parts = self._with(params, jax.random.split(key, len(self.parts)))
        return tuple(family.draw(own_key, own) for family, own, own_key in parts)


def with_conjugate_prior(family: Any) -> Emission:
    """The family with a default prior if it has none, or an error if no prior is conjugate."""
    if isinstance(family, Product):
        return family._of([with_conjugate_prior(part.family) for part in family.parts])
    if type(family) not in _POSTERIOR_AND_DEFAULT:
        choices = ", ".join(kind.__name__ for kind in _POSTERIOR_AND_DEFAULT)
        raise ValueError(
            f"{family} has no conjugate prior, which Variational needs; fit the Mixture itself, "
            f"or use one of {choices}."
        )
    if isinstance(family, Gaussian | LogNormal):
        if isinstance(family.covariance, LowRank) or Gaussian(family.covariance)._rooted.code.is_mixed:
            raise ValueError(
                f"the covariance {family.covariance!r} has no conjugate prior, which Variational needs; "
                'fit the Mixture itself, or use "full", "tied", "diag" or "spherical".'
            )
        if family.min_variance is not None:
            raise ValueError(
                "lm.Variational does not support min_variance; "
                "set the scale of lm.NormalInverseWishart instead."
            )
    _, default = _POSTERIOR_AND_DEFAULT[type(family)]
    return family if family.prior is not None else family._replace(prior=default)


def posterior_of(family: Any) -> Emission:
    if isinstance(family, Product):
        return _ProductPosterior(family._of([posterior_of(part.family) for part in family.parts]).parts)
    return _POSTERIOR_AND_DEFAULT[type(family)][0](family)


def plain_of(posterior: Any) -> Emission:
    if isinstance(posterior, Product):
        return Product(posterior._of([plain_of(part.family) for part in posterior.parts]).parts)
    return posterior.family
