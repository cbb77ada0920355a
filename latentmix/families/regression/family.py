"""Generalized linear models as components."""

from dataclasses import field
from typing import Any, NamedTuple, Self, final

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Emission, Separation
from latentmix.families.continuous.gamma import GammaFamily
from latentmix.families.continuous.student_t import StudentT
from latentmix.families.covariates import Covariates, is_separating
from latentmix.families.discrete.bernoulli import Bernoulli
from latentmix.families.discrete.binomial import Binomial
from latentmix.families.discrete.categorical import Categorical
from latentmix.families.discrete.negative_binomial import NegativeBinomial
from latentmix.families.discrete.poisson import Poisson
from latentmix.families.gaussian.family import Gaussian
from latentmix.families.regression import links
from latentmix.families.regression.base import RegressionFamily
from latentmix.families.regression.elliptical import Elliptical, check_structure
from latentmix.families.regression.lines import Lines, Sums
from latentmix.families.regression.response import Response
from latentmix.families.regression.sharing import PARTS, shared_in_part
from latentmix.numerics.pytree import static
from latentmix.parameters.description import Parameter

_LINKS: dict[type, Any] = {
    Poisson: links.PoissonResponse,
    NegativeBinomial: links.NegativeBinomialResponse,
    GammaFamily: links.GammaResponse,
    Bernoulli: links.BinomialResponse,
    Binomial: links.BinomialResponse,
    Categorical: links.CategoricalResponse,
}


class RegressionParams(NamedTuple):
    """Parameters of k regressions of d columns on p terms, on the scale of the link.

    A number is one term, and a categorical covariate has one for each of its levels but the first.
    Of the fields after the first two, those that the response does not have are None.

    Attributes:
        intercepts: (k, d); or for a categorical response (k, d, categories), with zeros for the first.
        coefficients: the same, with a last axis of p, in the order of `on`, or else of the table.
        covariances: of a Gaussian response's residuals, as in `GaussianParams`.
        scales: of a Student-t response's, as in `StudentTParams`.
        df: (k,) of a Student-t response.
        sizes: (k, d) of a negative binomial response.
        shapes: (k, d) of a gamma response.
    """

    intercepts: Float[Array, "k d *categories"]
    coefficients: Float[Array, "k d *categories p"]
    covariances: Any = None
    scales: Any = None
    df: Any = None
    sizes: Any = None
    shapes: Any = None


class LinearRegressionParams(NamedTuple):
    """Parameters of k regressions of d columns on p terms.

    Attributes:
        intercepts: (k, d).
        coefficients: (k, d, p).
        variances: (k, d) of the residuals.
    """

    intercepts: Float[Array, "k d"]
    coefficients: Float[Array, "k d p"]
    variances: Float[Array, "k d"]


@final
class Regression(RegressionFamily):
    """Components that are generalized linear models (Nelder and Wedderburn, 1972).

        link(mean of x[c]) = intercepts[j, c] + coefficients[j, c] @ covariates + offset

    An intercept is always added. Text and categorical covariates are treatment-coded.

    Args:
        family: of the response. `Gaussian` and `StudentT` have no link; `Poisson`, `NegativeBinomial` and
            `GammaFamily` have the logarithm; and `Bernoulli`, `Binomial` and `Categorical` the logit.
        on: the covariates, by name or by position. By default, those that no other part of the model names.
        shared: covariates whose coefficients are the same in every component. It may also hold
            "intercepts", or "coefficients" for all of those.
        offset: a covariate whose coefficient is one, such as the logarithm of an exposure; or one for each
            column.

    Example:
        >>> import jax, numpy as np, latentmix as lm
        >>> model = lm.Mixture(lm.Regression(lm.Poisson()), k=1)
        >>> fit = lm.fit(jax.random.key(0), model, [1, 3, 9] * 2, covariates=[0, 1, 2] * 2)
        >>> round(float(np.exp(fit.params.components.coefficients[0, 0, 0])), 2)
        3.0
    """

    family: Any
    on: Any = None
    shared: Any = static(default=())
    offset: Any = None

    def __post_init__(self) -> None:
        family, is_elliptical = self.family, isinstance(self.family, Gaussian | StudentT)
        if not (is_elliptical or type(family) in _LINKS) or getattr(family, "prior", None) is not None:
            kinds = ", ".join(kind.__name__ for kind in (Gaussian, StudentT, *_LINKS))
            raise TypeError(f"Regression takes one of {kinds}, without a prior, not {family!r:.60}.")
        if is_elliptical:
            check_structure(family.covariance, "Regression")
        if self.offset is not None and isinstance(family, Categorical):
            raise ValueError("an offset would add to every category alike, and change nothing; leave it out.")
        shared = Covariates.of(self.shared, "shared", may_be_empty=True).on or ()
        on = Covariates.of(self.on, "on", may_be_empty=True)
        if on.on is not None and on._positions is None:
            on = Covariates(tuple(dict.fromkeys(on.on + tuple(own for own in shared if own not in PARTS))))
        vars(self).update(
            on=on, shared=shared, offset=None if self.offset is None else Covariates.of(self.offset, "offset")
        )

    def __repr__(self) -> str:
        options = {
            "on": self.on.on is not None and self.on,
            "shared": list(self.shared),
            "offset": self.offset,
        }
        return (
            f"Regression({self.family}{''.join(f', {name}={own}' for name, own in options.items() if own)})"
        )

    @property
    def _response(self) -> Response:
        if type(self.family) in _LINKS:
            return _LINKS[type(self.family)](self.family)
        return Elliptical(self.family, self.family._parameters._fields[1])

    @property
    def _uses_covariates(self) -> bool:
        return True

    def _covariate_width(self, params: Any) -> int | None:
        takes_all = self.on.on is None and self.offset is None and not self.family._uses_covariates
        return self.on._n_covariates or (params.coefficients.shape[-1] if takes_all else None)

    def _n_inputs(self, d: int) -> int:
        return 1 if self.on.size is None else self.on.size

    def _design(self, covariates: Any, d: int, p: int | None = None) -> Array:
        return self.on.coded(covariates, p)

    @property
    def _positions(self) -> tuple[int, ...]:
        return self.on._positions or ()

    def _offsets(self, covariates: Any, d: int) -> Array | None:
        offsets = None if self.offset is None else self.offset.used(covariates)
        if offsets is not None and len(offsets) not in (1, d):
            raise ValueError(
                f"offset names {len(offsets)} covariates, but x has {d} column(s); name one, or one each."
            )
        return offsets

    def _is_shared(self, p: int) -> Bool[np.ndarray, "1+p"]:
        slopes = np.full(p, "coefficients" in self.shared) | self.on.is_shared(p)
        return np.append("intercepts" in self.shared, slopes)

    @property
    def _parameters(self) -> Any:
        return RegressionParams(*_coefficients(self, self.on), **self._response.parameters)

    def _inspect(self, data: Inspection, params: Any) -> Self:
        named = [own for own in self.shared if own not in PARTS]
        on = self.on.inspected(
            data, named, may_be_empty=self.offset is not None or self.family._uses_covariates
        )
        return self._replace(
            family=self.family._inspect(data, None),
            on=on,
            offset=self.offset and self.offset.of_numbers(data, "offset"),
        )

    def _of_components(self, index: Any) -> Self:
        return self._replace(family=self.family._of_components(index))

    def _to_working(self, params: RegressionParams) -> Lines:
        return _working(self, params)

    def _publish(self, params: Lines) -> RegressionParams:
        return _published(self, params, RegressionParams)

    def _separations(self, published: Any, statistics: Sums) -> list[Separation]:
        if self._overall is None or self._response.has_scale:
            return []
        k, d, c, size = statistics.gradient.shape
        spread, extents = np.asarray(self._units), np.asarray(self._overall.extents)
        slopes = np.asarray(published.coefficients).reshape(k * d, c, size - 1)
        gradient, curvature = (np.asarray(own).reshape(k * d, *own.shape[2:]) for own in statistics[1:3])
        counts = np.repeat(np.asarray(statistics.counts), d)
        found = is_separating(slopes * spread, extents / spread, gradient, curvature, counts)
        found = found.reshape(k, d * c, size - 1)
        terms = np.where(self._is_shared(size - 1)[1:], found.all(0), found.any(0)).any(0)
        return [Separation("the outcomes within a component", self.on.columns_of(terms))]


@final
class LinearRegression(RegressionFamily):
    """`Regression(Gaussian("diag"))`, whose residuals' spread is named `variances` (DeSarbo and Cron, 1988).

        x[c] ~ N(intercepts[j, c] + coefficients[j, c] @ covariates, variances[j, c])

    Pass the responses as `x` and the inputs as `covariates`, without a column of ones.
    """

    _on: Covariates = field(default=Covariates(None), init=False, repr=False, compare=False)

    _response = Elliptical(Gaussian("diag"), "variances")
    _uses_covariates = True

    def _covariate_width(self, params: Any) -> int | None:
        return self._on._n_covariates or params.coefficients.shape[-1]

    def _n_inputs(self, d: int) -> int:
        return self._on.size or 1

    def _design(self, covariates: Any, d: int, p: int | None = None) -> Array:
        return self._on.coded(covariates, p)

    @property
    def _positions(self) -> tuple[int, ...]:
        return self._on._positions or ()

    def _is_shared(self, p: int) -> Bool[np.ndarray, "1+p"]:
        return np.zeros(1 + p, bool)

    @property
    def _parameters(self) -> Any:
        return LinearRegressionParams(*_coefficients(self, self._on), **self._response.parameters)

    def _inspect(self, data: Inspection, params: Any) -> Self:
        return self._replace(_on=self._on.inspected(data))

    def _to_working(self, params: LinearRegressionParams) -> Lines:
        return _working(self, params)

    def _publish(self, params: Lines) -> LinearRegressionParams:
        return _published(self, params, LinearRegressionParams)

    def _condition(self, params: Lines, row: Rows, kept: Array) -> tuple[Emission, Any]:
        family = LinearRegression()._replace(_on=self._on)
        return family, jax.tree.map(lambda leaf: leaf[:, kept], self._publish(params))


def _coefficients(family: RegressionFamily, on: Covariates) -> tuple[Parameter, Parameter]:
    response, size = family._response, "terms" if on.size is None else on.size
    axes = ("k", "columns", *response.categories)
    names = ("k", "columns", *["categories"] * len(response.categories))
    intercepts = shared_in_part(
        axes,
        lambda _: family._is_shared(on.size or 0)[0],
        lambda d, value: response.n_predictors(d, value.shape),
        names=names,
    )
    slopes = shared_in_part(
        (*axes, size),
        lambda value: family._is_shared(value.shape[-1])[1:],
        lambda d, value: response.n_predictors(d, value.shape[:-1]),
        names=(*names, "terms"),
        terms=on,
    )
    return intercepts, slopes


def _working(family: RegressionFamily, published: Any) -> Lines:
    intercepts = published.intercepts.reshape(*published.intercepts.shape[:2], -1)
    slopes = published.coefficients
    return family._lines(intercepts, slopes.reshape(*intercepts.shape, slopes.shape[-1]), published._asdict())


def _published(family: RegressionFamily, params: Lines, kind: Any) -> Any:
    both = (own if family._response.categories else own[:, :, 0] for own in family._coefficients(params))
    return kind(*both, **family._response.publish(params.noise))
