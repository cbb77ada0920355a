"""K-means."""

import copy
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, Self, cast

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin

from latentmix.data.input.arrays import checked_choice
from latentmix.estimators import inputs, scores
from latentmix.estimators.inputs import Training
from latentmix.estimators.running import Run, Runner, ends_higher
from latentmix.estimators.starts import random_seeds, spread_seeds
from latentmix.estimators.stopping import UntilSmallShift
from latentmix.estimators.updating import check_unedited, updated
from latentmix.fitting.result.record import Fit
from latentmix.models.kmeans import model as core
from latentmix.numerics.batching import to_host

_SEEDS = {"k-means++": spread_seeds, "random": random_seeds}
# What `n_init="auto"` means for starts that are not spread out.
_RANDOM_STARTS = 10


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """`sklearn.cluster.KMeans`, with the search and missing cells.

    Distances leave out the cells that a row lacks, and a centre is the mean of the cells that are observed.

    Args:
        n_clusters: the number of clusters.
        init: "k-means++", "random", (n_clusters, columns) centres, or a function of
            `(X, n_clusters, random_state)` that gives them. "auto" is k-means++ for all starts at once.
        n_init: the number of starts. "auto" is the search if `init` is too; else 10 for "random" or a
            function, and otherwise 1.
        max_iter: the most steps that a start may take.
        tol: stop once the centres' squared moves sum to less than this times the columns' mean variance.
            None stops on the estimated gain still to come, as `lm.fit` does.
        verbose: if not zero, show a progress bar, and print the course of each run when it ends.
        random_state: None, an integer or a `RandomState`, for the starts.
        copy_x: False allows `X` to be changed during the fit. It never is.
        algorithm: "lloyd" or "elkan". They reach the same clusters, so both run Lloyd's algorithm.
        warm_start: let each later `fit` go on from `cluster_centers_`, in one run.

    Attributes:
        cluster_centers_: (n_clusters, columns).
        labels_: (rows,) the cluster of each training row.
        inertia_: their weighted sum of squared distances to the nearest centre.
        n_iter_: the steps of the best start.
        n_features_in_: the number of columns.
        feature_names_in_: their names, after a fit to a data frame.
        fit_: the `lm.Fit`, with its diagnostics.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "auto",
        n_init: int | str = "auto",
        max_iter: int = 1000,
        tol: float | None = None,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        warm_start: bool = False,
    ) -> None:
        self.n_clusters, self.init, self.n_init = n_clusters, init, n_init
        self.max_iter, self.tol, self.verbose = max_iter, tol, verbose
        self.random_state, self.copy_x, self.algorithm = random_state, copy_x, algorithm
        self.warm_start = warm_start

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster (rows, columns) `X`, with NaN in missing cells.

        Args:
            X: the data, dense or sparse. The fit is in float32 if this is, and otherwise in float64.
            y: unused, as in every unsupervised estimator.
            sample_weight: (rows,) a weight of 2 counts a row twice.
        """
        checked_choice(self.algorithm, "algorithm", ("lloyd", "elkan"))
        inputs.checked_flag(self.copy_x, "copy_x")
        is_warm = inputs.checked_flag(self.warm_start, "warm_start") and hasattr(self, "cluster_centers_")
        max_iter = inputs.checked_max_iter(self.max_iter, 1)
        tol, n_init = inputs.checked_number(self.tol, "tol"), inputs.checked_n_init(self.n_init)
        data = inputs.training_rows(self, X, sample_weight, "n_clusters", reset=not is_warm)
        model = core.KMeans(self.n_clusters)._replace(_takes_gaps=inputs.has_gaps(data.x) or None)
        stopping = None
        if tol is not None:
            # At zero the run still ends, when the centres stand still.
            least = np.finfo(data.x.dtype).tiny
            # scikit-learn takes these variances without the weights.
            variances = data._replace(weights=np.ones_like(data.weights)).variances()
            stopping = UntilSmallShift(max(tol * float(variances.mean()), float(least)))
        runner = Runner(model, data, stopping, max_iter, self.verbose)
        if is_warm:
            run = runner.from_each([self._warm_params()])
        elif isinstance(self.init, str) and self.init == "auto":
            run = runner.from_own_starts(n_init, self.random_state)
        else:
            run = runner.from_each(
                map(core.KMeansParams, self._starts(data, n_init)), partial(_improves, data.x)
            )
        self.n_iter_ = int(run.fit.n_iter)
        self._adopt(run.fit, data.x, data.weights)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, forget: float = 0.0) -> Self:
        """Count these rows too, by `Fit.update`. An estimator that is not yet fitted is fitted to them.

        `labels_` and `inertia_` are then those of these rows, as in scikit-learn's `MiniBatchKMeans`.

        Args:
            X, y, sample_weight: as for `fit`.
            forget: the share by which the weight of all earlier rows is lowered first, to follow a drift.
        """
        if not hasattr(self, "fit_"):
            return self.fit(X, sample_weight=sample_weight)
        check_unedited(vars(self), {"cluster_centers_": self.fit_.params.centers})
        x = inputs.new_rows(self, X)
        fit = self.fit_._replace(model=self.fit_.model._replace(_takes_gaps=inputs.has_gaps(x) or None))
        self._adopt(updated(fit, x, sample_weight, forget=forget), x, sample_weight)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """(rows,) the nearest centre of each row."""
        return scores.nearest(inputs.new_rows(self, X), self.cluster_centers_)[0]

    def transform(self, X: Any) -> np.ndarray:
        """(rows, n_clusters) the distance to each centre."""
        x = inputs.new_rows(self, X)
        return np.sqrt(scores.squared_distances(x, self.cluster_centers_)).astype(x.dtype)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """`fit`, then `labels_`."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """`fit`, then `transform` on the same rows."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of these rows."""
        _, squares = scores.nearest(inputs.new_rows(self, X), self.cluster_centers_)
        return -scores.total(squares, sample_weight)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cluster_centers_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _adopt(self, fit: Fit, x: Any, sample_weight: Any) -> None:
        self.fit_, self.cluster_centers_ = fit, np.array(fit.params.centers)
        self.labels_, squares = scores.nearest(x, self.cluster_centers_)
        self.inertia_ = scores.total(squares, sample_weight)

    def _memberships(self, x: Any, covariates: Any) -> np.ndarray:
        return self.predict(x)[:, None] == np.arange(len(self.cluster_centers_))

    def _renumbered(self, order: np.ndarray) -> Self:
        other = copy.deepcopy(self)
        other.cluster_centers_ = np.asarray(self.cluster_centers_)[order]
        if hasattr(self, "fit_"):
            other.fit_ = to_host(self.fit_._of_components(order))
            other.labels_ = order.argsort().astype(self.labels_.dtype)[self.labels_]
        return other

    def _warm_params(self) -> core.KMeansParams:
        if len(self.cluster_centers_) != self.n_clusters:
            raise ValueError(
                f"warm_start goes on from the last fit, which had {len(self.cluster_centers_)} clusters; "
                "set warm_start=False."
            )
        return core.KMeansParams(cast(Any, np.asarray(self.cluster_centers_)))

    def _starts(self, data: Training, n_init: int | None) -> Iterator[Any]:
        k, init, rng = self.n_clusters, self.init, inputs.checked_random_state(self.random_state)
        x, shape = data.filled(), (k, data.x.shape[1])
        if isinstance(init, str):
            draw = _SEEDS[checked_choice(init, "init", ("auto", *_SEEDS))]
            count = n_init or (_RANDOM_STARTS if init == "random" else 1)
            seeds = (x[draw(data, k, rng)] for _ in range(count))
            return (own.toarray() if sparse.issparse(own) else own for own in seeds)
        if callable(init):
            drawn = (init(x, k, random_state=rng) for _ in range(n_init or _RANDOM_STARTS))
            return (inputs.checked_array(centers, "the result of init", shape) for centers in drawn)
        if n_init not in (None, 1):
            message = f"init gives the centres, so there is one start and not {n_init}; leave n_init out."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return iter([inputs.checked_array(init, "init", shape)])


def _improves(x: Any, run: Run, best: Run) -> bool:
    """As in scikit-learn, a later run that ends with the same clusters does not displace the first."""
    if not ends_higher(run, best):
        return False
    labels = np.stack([scores.nearest(x, own.fit.params.centers)[0] for own in (run, best)])
    return np.unique(labels, axis=1).shape[1] > len(np.unique(labels[0]))
