"""The Gaussian mixture, by maximum likelihood."""

from collections.abc import Iterator
from typing import Any, cast

import jax
import numpy as np

from latentmix.estimators import inputs, scores
from latentmix.estimators.inputs import Training
from latentmix.estimators.mixture import BaseMixture
from latentmix.estimators.running import Run, is_higher
from latentmix.estimators.starts import Groups
from latentmix.families.gaussian.family import GaussianParams
from latentmix.fitting.result.record import Fit
from latentmix.models.base.model import n_parameters
from latentmix.models.mixture.base import MixtureParams
from latentmix.models.mixture.model import Mixture
from latentmix.parameters.fixed import NOTHING

_SUM_TOLERANCE = 1e-6


class GaussianMixture(BaseMixture):
    """`sklearn.mixture.GaussianMixture`, with the search, `sample_weight` and missing cells.

    It also has `partial_fit`, and a `transform` that makes it a middle step of a pipeline.

    Args:
        n_components: the number of components.
        covariance_type: "full", "tied", "diag" or "spherical".
        tol: stop once a step changes the mean log-likelihood by less. None stops on the estimated gain
            still to come, as `lm.fit` does.
        reg_covar: added to every variance in each step. With None or zero, floors follow the data's scale.
        max_iter: the most steps that a start may take.
        n_init: the number of starts. "auto" is the search, or one start if another argument describes it.
        init_params: "kmeans", "k-means++", "random" or "random_from_data". "auto" takes starts of varied
            kinds, or "kmeans" to complete the next three.
        weights_init: (n_components,) the weights to start from.
        means_init: (n_components, columns) the means to start from.
        precisions_init: the inverse covariances to start from, in the shape of `covariances_`.
        random_state: None, an integer or a `RandomState`, for the starts and for `sample`.
        warm_start: let each later `fit` go on from the last, in one run.
        verbose: if not zero, show a progress bar, and print the course of each run when it ends.
        verbose_interval: the steps between those lines.

    Attributes:
        weights_: (n_components,).
        means_: (n_components, columns).
        covariances_: shaped as in `lm.GaussianParams`.
        precisions_: their inverses.
        precisions_cholesky_: upper triangular roots of those.
        converged_: whether the best start met `tol`.
        n_iter_: its steps.
        lower_bound_: the last of `lower_bounds_`.
        lower_bounds_: the mean log-likelihood of the training rows before each step, or after each if the
            starts were latentmix's own.
        n_features_in_: the number of columns.
        feature_names_in_: their names, after a fit to a data frame.
        fit_: the `lm.Fit`, with its diagnostics and `impute`.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float | None = None,
        max_iter: int = 1000,
        n_init: int | str = "auto",
        init_params: str = "auto",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components, self.covariance_type, self.reg_covar = n_components, covariance_type, reg_covar
        self.tol, self.max_iter, self.n_init, self.init_params = tol, max_iter, n_init, init_params
        self.weights_init, self.means_init, self.precisions_init = weights_init, means_init, precisions_init
        self.random_state, self.warm_start = random_state, warm_start
        self.verbose, self.verbose_interval = verbose, verbose_interval

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """-2 log-likelihood + parameters * log(total weight), on these rows. Lower is better."""
        x = inputs.new_rows(self, X)
        return scores.bic(self._scores_for_criteria(X), sample_weight, self._n_parameters(), x)

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """-2 log-likelihood + 2 * parameters, on these rows. Lower is better."""
        return scores.aic(self._scores_for_criteria(X), sample_weight, self._n_parameters())

    def _scores_for_criteria(self, X: Any) -> np.ndarray:
        """Without what the default floors give. With `reg_covar`, the criteria are scikit-learn's."""
        log_densities = self.score_samples(X)
        if self.reg_covar is not None or not hasattr(self, "fit_"):
            return log_densities
        return log_densities - self.fit_._spurious_gains(inputs.new_rows(self, X))

    def _n_parameters(self) -> int:
        model, params = self._plain()
        return int(n_parameters(model, params, NOTHING))

    def _model(self, data: Training) -> Mixture:
        return Mixture(self._family(), self.n_components)

    def _unit_of_bound(self, total_weight: float) -> float:
        return total_weight

    def _improves(self, data: Training, run: Run, best: Run) -> bool:
        # Without a step there is no bound, and scikit-learn keeps the last start.
        if not (run.fit.n_iter and best.fit.n_iter):
            return True
        return is_higher(*(_bounds_before_steps(own, data)[-1] for own in (run, best)))

    def _note_bounds(self, run: Run, data: Training, is_warm: bool) -> None:
        if run.start is None:
            super()._note_bounds(run, data, is_warm)
        else:
            self.lower_bounds_ = _bounds_before_steps(run, data).tolist()
            self.lower_bound_ = self._bound_before = [-np.inf, *self.lower_bounds_][-1]

    def _has_given_start(self) -> bool:
        return any(given is not None for given in (self.weights_init, self.means_init, self.precisions_init))

    def _starts(self, model: Mixture, data: Training, groups: Iterator[Groups]) -> Iterator[MixtureParams]:
        given = self._given(model, data.x.shape[1])
        # A start that is given whole would only be repeated.
        for drawn in groups if len(given) < len(Groups._fields) else [Groups(**given)]:
            counts, means, covariances = drawn._replace(**given)
            yield MixtureParams(counts / counts.sum(), GaussianParams(means, covariances))

    def _given(self, model: Mixture, d: int) -> dict[str, np.ndarray]:
        k, given = model.k, {}
        if self.weights_init is not None:
            given["counts"] = weights = inputs.checked_array(self.weights_init, "weights_init", (k,))
            if (weights < 0).any() or abs(weights.sum() - 1) > _SUM_TOLERANCE:
                raise ValueError(f"weights_init must be shares that sum to 1, not {weights}.")
        if self.means_init is not None:
            given["means"] = inputs.checked_array(self.means_init, "means_init", (k, d))
        if self.precisions_init is not None:
            shape = model.family._rooted.parameters.shape({"k": k, "columns": d})
            precisions = inputs.checked_spread(self.precisions_init, "precisions_init", shape, self._is_dense)
            given["covariances"] = np.linalg.inv(precisions) if self._is_dense else 1 / precisions
        return given

    def _published(self, fit: Fit) -> tuple[Any, Any, Any]:
        return fit.params.weights, *fit.params.components

    def _fitted(self) -> tuple[Mixture, MixtureParams]:
        return self._plain()


def _bounds_before_steps(run: Run, data: Training) -> np.ndarray:
    """The mean log-likelihoods that scikit-learn records, which are those of its E-steps."""
    fit = run.fit
    with jax.enable_x64(True):
        start = jax.tree.map(lambda leaf: np.asarray(leaf, data.x.dtype), run.start)
        first = scores.total(np.asarray(cast(Mixture, fit.model).log_prob(start, data.x)), data.weights)
    bounds = np.hstack([first, fit.trace[: fit.n_iter]])[:-1]
    return (bounds / data.weights.sum()).astype(data.x.dtype)
