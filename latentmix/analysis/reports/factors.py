"""What is reported of a factor model: standardized loadings, their rotations, and a test of fit."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Float

from latentmix.analysis.arguments import check_fit
from latentmix.analysis.dataset import Dataset
from latentmix.analysis.table import Table
from latentmix.data.input.arrays import checked_choice
from latentmix.families.gaussian.family import Gaussian
from latentmix.fitting.driver import quiet_fit
from latentmix.fitting.request import Request
from latentmix.fitting.result.estimates import column_names
from latentmix.fitting.result.record import Fit
from latentmix.models.factors import oblique
from latentmix.models.factors.model import FactorModel
from latentmix.models.mixture.model import Mixture
from latentmix.numerics.precision import in_own_precision


@dataclass(frozen=True, repr=False, eq=False)
class Rotation:
    """The result of `rotate`, in NumPy arrays. Factors come in the order of the variance that they explain.

    Attributes:
        fit: the fit whose factors were rotated.
        method: the name of the rotation.
        loadings: (d, rank) the pattern: each standardized column's regression on the factors.
        correlations: (rank, rank) of the factors.
    """

    fit: Fit
    method: str
    loadings: Float[np.ndarray, "d rank"]
    correlations: Float[np.ndarray, "rank rank"]
    _turn: Float[np.ndarray, "rank rank"]

    @property
    def structure(self) -> Float[np.ndarray, "d rank"]:
        """The correlation of each column with each factor."""
        return self.loadings @ self.correlations

    @property
    def communalities(self) -> Float[np.ndarray, "d"]:
        """The share of each column's variance that the factors explain."""
        return (self.loadings * self.structure).sum(1)

    @property
    def variance_explained(self) -> Float[np.ndarray, "rank"]:
        """Each factor's share of the standardized columns' total variance."""
        return (self.loadings * self.structure).mean(0)

    @property
    def table(self) -> Table:
        """The loadings and the communality of each column."""
        loadings = {f"factor {j}": own.tolist() for j, own in enumerate(self.loadings.T)}
        return Table(
            {"column": column_names(self.fit)} | loadings | {"communality": self.communalities.tolist()}
        )

    def scores(self, x: Any) -> Float[np.ndarray, "rows rank"]:
        """Each row's posterior mean of the rotated factors."""
        return np.asarray(self.fit.predict(x), float) @ self._turn

    def __repr__(self) -> str:
        return f"Loadings after {self.method}\n{self.table!r}\n\n{self._factors!r}"

    def _repr_html_(self) -> str:
        return self.table._repr_html_() + self._factors._repr_html_()

    @property
    def _factors(self) -> Table:
        table = {
            "factor": list(range(len(self._turn))),
            "variance explained": self.variance_explained.tolist(),
        }
        if self.method != "varimax":
            table |= {f"correlation with {j}": own.tolist() for j, own in enumerate(self.correlations)}
        return Table(table)


@in_own_precision
def rotate(fit: Fit, method: Literal["oblimin", "promax", "varimax"] = "oblimin") -> Rotation:
    """Rotate a factor model's standardized loadings, so that each column loads on few factors.

    Args:
        fit: of `FactorAnalysis` or `PPCA`.
        method: "oblimin" is direct quartimin (Jennrich and Sampson, 1966), without Kaiser's normalization.
            "promax" has the power 4 (Hendrickson and White, 1964). Both let the factors correlate, and
            "varimax" (Kaiser, 1958) does not.

    Returns:
        A record that prints as a table, of `loadings`, `structure`, `correlations`, `communalities` and
            `variance_explained`. Its `scores(x)` follow the rotation, and `plot.loadings` takes it.
    """
    check_fit(fit)
    checked_choice(method, "method", ("oblimin", "promax", "varimax"))
    fit._model_of(FactorModel, "rotate is for lm.FactorAnalysis and lm.PPCA.")
    unrotated, simple = (standardized(own.params) for own in (fit, fit.varimax()))
    if np.linalg.matrix_rank(unrotated, 1e-4) < unrotated.shape[1]:
        raise ValueError("a factor has no loadings, so there is nothing to rotate it by; lower the rank.")
    left, _, right = np.linalg.svd(unrotated.T @ simple)
    turn = left @ right
    if method != "varimax":
        turn = turn @ (oblique.quartimin if method == "oblimin" else oblique.promax)(unrotated @ turn)
    loadings = unrotated @ np.linalg.inv(turn).T
    order = np.argsort(-(loadings * (unrotated @ turn)).sum(0))
    turn = (turn * np.where((loadings**3).sum(0) < 0, -1, 1))[:, order]
    return Rotation(fit, method, unrotated @ np.linalg.inv(turn).T, turn.T @ turn, turn)


def standardized(params: Any) -> Float[np.ndarray, "d rank"]:
    loadings, noise = np.asarray(params.loadings, float), np.asarray(params.noise, float)
    return loadings / np.sqrt((loadings**2).sum(1) + noise)[:, None]


def factor_indices(fit: Fit, data: Dataset) -> dict[str, Any]:
    """The test against any covariance, with Bartlett's (1950) correction, and the RMSEA (Steiger, 1990)."""
    from scipy.special import chdtrc

    loadings, n = standardized(fit.params), float(fit._total_weight)
    (d, rank), squares = loadings.shape, loadings**2
    found = {
        "standardized_loadings": loadings,
        "communalities": squares.sum(1),
        "variance_explained": squares.mean(0),
    }
    df, corrected = d * (d + 3) // 2 - fit.n_parameters, n - 1 - (2 * d + 5) / 6 - 2 * rank / 3
    if df <= 0 or corrected <= d or not math.isfinite(discrepancy := _discrepancy(fit, data)):
        return found
    statistic = corrected * max(discrepancy, 0)
    rmsea = math.sqrt(max(statistic - df, 0) / (df * (n - 1)))
    return found | {
        "chi_squared": statistic,
        "df": df,
        "p_value": float(chdtrc(df, statistic)),
        "rmsea": rmsea,
    }


def _discrepancy(fit: Fit, data: Dataset) -> float:
    """Twice the log-likelihood ratio for each row, against a Gaussian with any mean and covariance."""
    data = data.present()
    if np.isnan(data.x).any():
        request = Request(
            jax.random.key(0), Mixture(Gaussian(), 1), data.x, data.weights, data.weighting, restarts=1
        )
        gap = quiet_fit(request).fit._log_likelihood_for_criteria - fit._log_likelihood_for_criteria
        return 2 * float(gap) / float(fit._total_weight)
    mean, loadings, noise = (np.asarray(leaf, float) for leaf in fit.params)
    x, shares = data.x.astype(float), data.weights / data.weights.sum(dtype=float)
    scatter, offset = np.cov(x.T, aweights=shares, bias=True), shares @ x - mean
    covariance = loadings @ loadings.T + noise * np.eye(len(mean))
    sign, log_ratio = np.linalg.slogdet(np.linalg.solve(covariance, scatter))
    trace = np.trace(np.linalg.solve(covariance, scatter + np.outer(offset, offset)))
    return float(trace - log_ratio - len(mean)) if sign > 0 else math.inf
