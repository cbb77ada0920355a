"""Find the rows that a density makes improbable."""

import copy
import numbers
from collections.abc import Hashable
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import OutlierMixin

from latentmix.analysis.anomalies import _FEWEST_REFERENCE_ROWS, AnomalyDetector
from latentmix.data.frames.header import named
from latentmix.data.input.arrays import read
from latentmix.estimators.roles.base import Role
from latentmix.families.combinators.product import Product
from latentmix.families.continuous.student_t import StudentT
from latentmix.families.discrete.categorical import Categorical
from latentmix.families.gaussian.family import Gaussian
from latentmix.families.priors import Dirichlet
from latentmix.fitting.driver import quiet_fit
from latentmix.fitting.request import Request
from latentmix.fitting.result.messages import warn
from latentmix.fitting.result.report import Result
from latentmix.models.mixture.model import Mixture
from latentmix.numerics.batching import to_host

_AUTO_CONTAMINATION = 0.01
_MOST_COMPONENTS = 16
# A group that holds this share of the rows is never taken for outliers.
_ORDINARY_SHARE = 0.1
# Enough for a column of 0 and 1, or of 1 and 2, to have a code that stands for any other number.
_BINARY_CODES = 3


class OutlierDetector(OutlierMixin, Role):
    """Flags the rows that are improbable under a density, with scores that compare across missing cells.

    It is `lm.AnomalyDetector` with the training rows for reference. A score of -2 or less is reached by one
    of those rows in a hundred, whichever cells are hidden.

    Args:
        model: a model of independent rows that has a density, or a family for one component. None takes a
            mixture that follows the table's types, with Student-t components so that outliers in the training
            rows pull it little, and doubles its k for as long as that lowers the BIC. It drops a component
            that holds under twice `contamination` and under a tenth of the rows.
        contamination: the share of the training rows to flag, above 0 and at most 0.5. "auto" sets
            `offset_` to -2.
        handle_unknown: "error" for a category that the fit did not see, or "ignore" to count it as missing.
        restarts: as for `lm.fit`, if `model` is given.
        max_iter: the most steps that a start may take.
        random_state: None, an integer or a `RandomState`, for the starts and the reference.

    Attributes:
        offset_: the score under which a row is an outlier.
        fit_: the `lm.Fit`.
        n_iter_: its steps.
        n_features_in_: the number of columns.
        feature_names_in_: their names, after a fit to a data frame.

    Example:
        >>> import numpy as np, latentmix as lm
        >>> from latentmix.estimators import OutlierDetector
        >>> detector = OutlierDetector(lm.Gaussian()).fit(np.random.default_rng(0).normal(size=(500, 3)))
        >>> rows = [[0.0, 0.5, 0.0], [0.0, 9.0, np.nan]]
        >>> detector.predict(rows).tolist(), detector.explain(rows)
        ([1, -1], [(), (1,)])
    """

    def __init__(
        self,
        model: Any = None,
        *,
        contamination: float | str = "auto",
        handle_unknown: str = "error",
        restarts: Any = "auto",
        max_iter: int = 1000,
        random_state: Any = None,
    ) -> None:
        self.model, self.contamination, self.handle_unknown = model, contamination, handle_unknown
        self.restarts, self.max_iter, self.random_state = restarts, max_iter, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the density to an array or a data frame, and set the threshold. `y` is unused."""
        share, model, x = self._checked_contamination(), self._given_model(), self._rows(X, reset=True)
        request = self._request(model, x)
        with jax.enable_x64(True):
            fit, messages = _default_fit(request, share) if model is None else quiet_fit(request)
            self.fit_, self.n_iter_ = to_host(fit), int(fit.n_iter)
            self._note_guesses(x, fit.model)
            cells = self._coded(x)
            has_enough = (cells == cells).any(1).sum() >= _FEWEST_REFERENCE_ROWS
            key = jax.random.fold_in(request.key, 1)
            self._detector = AnomalyDetector(
                key, self.fit_, cells if has_enough else None, false_alarms=share
            )
        warn(messages, stacklevel=2)
        is_auto = self.contamination == "auto"
        self.offset_ = float(np.log10(share) if is_auto else np.quantile(self._scores(cells), share))
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """(rows,) log10 of the share of training rows that are as improbable. Lower is more abnormal."""
        return self._scores(self._coded(self._rows(X)))

    def decision_function(self, X: Any) -> np.ndarray:
        """(rows,) `score_samples` less `offset_`, which is negative for an outlier."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """(rows,) -1 for an outlier, and 1 for any other row."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def explain(self, X: Any, *, most: int = 3) -> list[tuple[Hashable, ...]]:
        """For each row, up to `most` columns that make it an outlier, by name or position."""
        cells, detector = self._coded(self._rows(X)), copy.copy(self._detector)
        detector.threshold = -self.offset_
        with jax.enable_x64(True):
            return detector.explain(cells, most=most)

    def _checked_contamination(self) -> float:
        share = _AUTO_CONTAMINATION if self.contamination == "auto" else self.contamination
        if not isinstance(share, numbers.Real) or not 0 < float(share) <= 0.5:
            raise ValueError(f'contamination must be "auto", or above 0 and at most 0.5, not {share!r:.60}.')
        return float(share)

    def _coded(self, x: Any) -> np.ndarray:
        """A new number in a column that had only two is as rare as a category that no row showed."""
        cells, strays = self._cells(x)
        for at, codes in self._guessed_codes.items():
            cells[strays[:, at], at] = np.setdiff1d(np.arange(_BINARY_CODES), codes)[0]
        return cells

    def _scores(self, cells: np.ndarray) -> np.ndarray:
        """They are finite even for an impossible row, as scikit-learn's metrics require."""
        with jax.enable_x64(True):
            return -np.minimum(self._detector.score(cells), np.finfo(np.float32).max, dtype=float)


def _default_fit(request: Request, contamination: float) -> Result:
    matrix, header = read(request.x)
    x = named(matrix, header)
    request = request._replace(x=x, restarts=1)
    family, k = _robust_family(x), 1
    # Outliers that lie together would get a component of their own, and so look ordinary.
    least = min(2 * contamination, _ORDINARY_SHARE)
    best = quiet_fit(request._replace(model=Mixture(family, k)))
    while (k := 2 * k) <= min(_MOST_COMPONENTS, len(matrix) // 10):
        larger = quiet_fit(request._replace(model=Mixture(family, k, drop_below=least)))
        if not larger.fit.bic < best.fit.bic:
            break
        best = larger
    return best


def _robust_family(x: Any) -> Product:
    """`Product.from_frame`, with heavy tails and with no category ruled out in any component."""
    family = Product.from_frame(x)
    matrix, header = read(x, family._column_names)

    def n_categories(at: int) -> int:
        if header is None:
            return _BINARY_CODES
        return (
            len(header.categories[at] or ()) or max(header.declared_codes(at), default=_BINARY_CODES - 1) + 1
        )

    def robust(own: Any, columns: tuple[int, ...]) -> Any:
        return (
            StudentT()
            if isinstance(own, Gaussian)
            else Categorical(list(map(n_categories, columns)), Dirichlet())
        )

    return family._of([robust(own, at) for own, at in family._placed(matrix.shape[1])])
