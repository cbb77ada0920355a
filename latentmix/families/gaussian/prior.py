"""The conjugate prior of a Gaussian, which acts as some more rows in each component."""

import math
from typing import Any, NamedTuple, Self, final

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import numeric_array
from latentmix.data.input.parameters import check_setting_shape, checked_setting, is_positive_definite
from latentmix.data.layout.rows import Data
from latentmix.families.base import Active
from latentmix.families.gaussian.default_scale import default_scale
from latentmix.families.gaussian.rooted import Moments, Rooted
from latentmix.families.gaussian.spectra import Code
from latentmix.families.gaussian.structure import LOG_ROOT_2PI, Factored
from latentmix.numerics import linalg
from latentmix.numerics.batching import is_traced
from latentmix.numerics.pytree import Record

_DEFAULT_SHRINKAGE = 0.01


class _Form(NamedTuple):
    """The density of one covariance C is exp(constant - trace(root root' / C) / 2) / det(C) ** (rows / 2)."""

    root: Array
    rows: Array
    constant: Array


@final
class NormalInverseWishart(Record):
    """A prior on Gaussian components, which keeps every covariance away from collapse.

    covariance ~ inverse-Wishart(dof, scale), and mean ~ N(mean, covariance / shrinkage). Each variance
    of an axis-aligned or spherical covariance is inverse-gamma(dof / 2, scale / 2) instead. The
    defaults are those of Fraley and Raftery (2007), except for `dof` in that case.

    Args:
        mean: a number, (d,), or (k, d) for one for each component. By default, the columns' means.
        shrinkage: how many rows the prior mean is worth. By default, 0.01.
        dof: by default, d + 2, or 3 for an axis-aligned or spherical covariance: each of its variances has
            the prior of a single column.
        scale: a number, (d,) variances or a (d, d) matrix. By default, the data's covariance over
            k ** (2 / d). `Variational` takes k as 4, and follows the spread within any groups of rows
            that lie far apart.
    """

    mean: Any = None
    shrinkage: Any = None
    dof: Any = None
    scale: Any = None

    def __post_init__(self) -> None:
        is_matrix = self.scale is not None and numeric_array(self.scale, "scale").ndim >= 2
        # In a posterior, all four have an axis for the components. Its model checks the scale.
        extra = int(self.mean is not None and numeric_array(self.mean, "mean").ndim == 2)
        # What each must be above, and the most axes that it may have.
        rules = {
            "mean": (None, 1 + extra),
            "shrinkage": (0, extra),
            "dof": (0, extra),
            "scale": (None if is_matrix else 0, 2 + extra),
        }
        for name, rule in rules.items():
            if getattr(self, name) is not None:
                vars(self)[name] = checked_setting(getattr(self, name), name, *rule)
        if is_matrix and not extra and not is_traced(self.scale):
            _check_definite(self.scale)

    def _check_fit(self, code: Code, d: int) -> None:
        check_setting_shape(self.mean, (*np.shape(self.mean)[:-1], d), "the prior's mean")
        if np.ndim(self.shrinkage) or np.ndim(self.dof) or np.ndim(self.scale) > 2:
            raise ValueError(
                "only the mean of a prior can differ between components; give one shrinkage, dof and scale, "
                "or to move a whole fit toward new rows use lm.adapt."
            )
        if np.ndim(self.mean) == 2 and np.shape(self.scale) == (d, d) and not is_traced(self.scale):
            _check_definite(self.scale)
        check_setting_shape(self.scale, (d,) * max(np.ndim(self.scale), 1), "the prior's scale")
        known = self.dof is not None and not is_traced(self.dof)
        if known and code.orientation != "I" and float(self.dof) <= d - 1:
            raise ValueError(
                f"the prior's dof must be above {d - 1} for {d} columns, not {float(self.dof):g}."
            )

    def _resolve(self, code: Code, columns: Columns, rows: Data, k: int) -> Self:
        """With every default filled in, and `scale` in the form that the structure uses."""
        d, dtype, is_dense = len(columns.centre), columns.centre.dtype, code.orientation != "I"
        mean = rows.means() if self.mean is None else jnp.asarray(self.mean, dtype)
        scale = default_scale(rows, columns, code, k).value if self.scale is None else self.scale
        scale = jnp.asarray(scale, dtype)
        variances = jnp.diagonal(scale) if scale.ndim == 2 else jnp.broadcast_to(scale, (d,))
        if is_dense:
            scale = scale if scale.ndim == 2 else jnp.diag(variances)
        else:
            scale = variances.mean() if code.shape == "I" else variances
        return self._replace(
            mean=jnp.broadcast_to(mean, (*mean.shape[:-1], d)),
            shrinkage=jnp.asarray(_DEFAULT_SHRINKAGE if self.shrinkage is None else self.shrinkage, dtype),
            dof=jnp.asarray(((d if is_dense else 1) + 2) if self.dof is None else self.dof, dtype),
            scale=scale,
        )

    def _add_to(self, moments: Moments, structure: Rooted, params: Factored, active: Active) -> Moments:
        form, present = self._form(), active.astype(params.means.dtype)
        copies = _copies(structure, present)
        of_mean = structure.moments(
            self._white(structure, params), present[:, None], self.shrinkage * present[:, None]
        )
        roots = structure.compose(params.whiteners, form.root)
        roots = roots.reshape(*roots.shape[:2], -1)
        weighted = roots if structure.shared else copies[:, None, None] * roots
        return Moments(
            moments.counts + of_mean.counts + copies * form.rows,
            moments.mass + of_mean.mass,
            moments.first + of_mean.first,
            moments.second + of_mean.second + structure.second_moments(weighted, roots),
        )

    def _log_density(self, structure: Rooted, params: Factored, active: Active) -> Array:
        form, present, d = self._form(), active.astype(params.means.dtype), self.mean.shape[-1]
        log_normalisers = structure.log_normalisers(params.whiteners)
        squares = self._squared_distances(structure, params)
        of_means = log_normalisers + (d * jnp.log(self.shrinkage) - self.shrinkage * squares) / 2
        traces = structure.trace(params.whiteners, form.root)
        of_covariances = form.constant + form.rows * (log_normalisers + d * LOG_ROOT_2PI) - traces / 2
        return jnp.where(active, of_means + _copies(structure, present) * of_covariances, 0).sum()

    def _means_of(self, k: int) -> Float[Array, "#k d"]:
        if self.mean.ndim == 2 and len(self.mean) != k:
            raise ValueError(f"the prior has {len(self.mean)} means, but k is {k}; make them agree.")
        return jnp.atleast_2d(self.mean)

    def _white(self, structure: Rooted, params: Factored) -> Array:
        offsets = (self._means_of(len(params.means)) - params.means) - params.remainders
        return structure.whiten(params.whiteners, offsets[:, :, None])

    def _squared_distances(self, structure: Rooted, params: Factored) -> Array:
        """Of the prior's means from the components."""
        return (self._white(structure, params) ** 2).sum((1, 2))

    def _form(self) -> _Form:
        d, half = self.mean.shape[-1], self.dof / 2
        if self.scale.ndim == 2:
            root = linalg.cholesky(self.scale[None], jnp.diagonal(self.scale)[None])
            of_gammas = gammaln(half - jnp.arange(d, dtype=half.dtype) / 2).sum()
            log_gamma = of_gammas + d * (d - 1) / 4 * math.log(math.pi)
            constant = half * jnp.log(linalg.diagonal(root) ** 2 / 2).sum() - log_gamma
            return _Form(root, self.dof + d + 1, constant)
        # One variance for all the columns gives each a share.
        share = self.scale.size / d
        constant = (half * jnp.log(self.scale / 2) - gammaln(half)).sum()
        return _Form(jnp.broadcast_to(jnp.sqrt(share * self.scale), (1, d)), share * (self.dof + 2), constant)


def _check_definite(scale: Any) -> None:
    if len(set(scale.shape)) > 1 or not is_positive_definite(np.asarray(scale, float)[None])[0]:
        raise ValueError("scale is not symmetric and positive definite; add to its diagonal.")


def _copies(structure: Rooted, present: Array) -> Array:
    """A covariance that all components have gets the prior once."""
    return present / present.sum() if structure.code.is_common else present
