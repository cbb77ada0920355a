"""Tell whether the rows that update a fit still look like those of the first fit, whatever the model."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.rows import Rows, representatives
from latentmix.data.layout.sparse import dense
from latentmix.numerics.linalg import inner, tiny
from latentmix.numerics.probability import safe_counts

# In standard deviations. An outlier is no drift.
_CLIP = 3
# The least variance of a feature, which few rows or a constant column may put too low.
_LEAST_VARIANCE = 0.25
# A shift is drift if its squared z-score exceeds this, plus a correction for testing many columns.
_SIGNIFICANT = 16
_SPARSE_ROWS = 32


class DriftMonitor(NamedTuple):
    """Two features of each column and covariate: the standardised value, and its size."""

    centre: Float[Array, "columns"]
    scale: Float[Array, "columns"]
    means: Float[Array, "2 columns"]
    variances: Float[Array, "2 columns"]
    n_rows: Float[Array, ""]
    """All five describe the first fit's rows."""
    shifts: Float[Array, "2 columns"]
    """The mean of the latest rows' features, less `means`."""
    has_drifted: Bool[Array, ""]

    @classmethod
    def of(cls, sample: Rows, n_rows: Float[Array, ""]) -> "DriftMonitor":
        sample = _as_dense(sample)
        x, weights = jax.lax.stop_gradient((_columns(sample), sample.weights))
        centre = _mean(x, weights)
        scale = 1.25 * _mean(jnp.abs(x - centre[:, None]), weights) + tiny(x) ** 0.5
        features = _features(x, centre, scale)
        means = _mean(features, weights)
        variances = jnp.maximum(_mean((features - means[..., None]) ** 2, weights), _LEAST_VARIANCE)
        n_rows = jnp.minimum(n_rows, len(weights))
        return cls(centre, scale, means, variances, n_rows, jnp.zeros_like(means), jnp.array(False))

    def seeing(self, rows: Rows, rate: Array, n_latest: Array, dependence: float) -> "DriftMonitor":
        """With new rows, a share `rate` of the latest. `dependence` rows are worth one independent row."""
        if rows.is_sparse:
            n_latest = jnp.minimum(n_latest, _SPARSE_ROWS / rate)
        rows = _as_dense(rows)
        x, weights, rate, n_latest = jax.lax.stop_gradient((_columns(rows), rows.weights, rate, n_latest))
        found = _mean(_features(x, self.centre, self.scale) - self.means[..., None], weights)
        shifts = self.shifts + rate * (found - self.shifts)
        errors = dependence * self.variances * (1 / self.n_rows + 1 / n_latest)
        drifts = (shifts**2 > (_SIGNIFICANT + 2 * math.log(shifts.size)) * errors).any()
        return self._replace(shifts=shifts, has_drifted=self.has_drifted | drifts)


def _as_dense(rows: Rows) -> Rows:
    """A few rows stand for sparse ones."""
    if not rows.is_sparse:
        return rows
    drawn = rows.take(representatives(rows.weights, _SPARSE_ROWS))
    return Rows.unweighted(dense(drawn.x), covariates=drawn.covariates)


def _columns(rows: Rows) -> Float[Array, "columns rows"]:
    return rows.x if rows.covariates is None else jnp.vstack([rows.x, rows.covariates])


def _features(x: Array, centre: Array, scale: Array) -> Float[Array, "2 columns rows"]:
    z = jnp.where(jnp.isnan(x), jnp.nan, jnp.clip((x - centre[:, None]) / scale[:, None], -_CLIP, _CLIP))
    return jnp.stack([z, jnp.abs(z)])


def _mean(values: Array, weights: Float[Array, "rows"]) -> Array:
    """Over the observed cells along the last axis, or zero if there are none."""
    shares = jnp.where(jnp.isnan(values), 0, jnp.broadcast_to(weights / weights.sum(), values.shape))
    return inner(jnp.where(shares > 0, values, 0), shares, values.ndim - 1) / safe_counts(shares.sum(-1))
