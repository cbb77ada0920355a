"""Anomaly scores that compare between rows with different missing cells."""

from collections.abc import Hashable
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.analysis.arguments import check_fit, concrete_key
from latentmix.data.frames.header import Unknown
from latentmix.data.input.arrays import checked_choice, checked_count
from latentmix.data.input.parameters import checked_setting
from latentmix.data.input.sparse import SparseMatrix
from latentmix.fitting.result.record import Fit
from latentmix.models.base.abilities import supported
from latentmix.numerics.batching import take
from latentmix.numerics.programs.keys import host_generator

_FEWEST_REFERENCE_ROWS = 20
# The reference is cut to so many rows that this many lie beyond the threshold, within these bounds.
_ROWS_BEYOND_THRESHOLD, _REFERENCE_ROWS = 20, (2**11, 2**15)
# The tail's scale is estimated from this share of the reference.
_TAIL_SHARE = 0.1
# Log-densities that differ by less than this share are one value, rounded in two ways.
_ROUNDING = 1e-5
_CELLS_AT_ONCE, _MOST_KEPT_ROWS = 2**20, 2**22


class _Tail(NamedTuple):
    """How surprise, which is minus the log-density, is distributed for one pattern of missing cells."""

    surprises: Float[np.ndarray, "n"]
    """The distinct values in the reference, in order."""
    log_p_values: Float[np.ndarray, "n"]
    scale: float
    """Of an exponential tail beyond the last, which a log-density's tail is under most models."""

    @classmethod
    def of(cls, surprises: np.ndarray) -> "_Tail":
        ordered = np.sort(surprises[np.isfinite(surprises)])
        n = len(ordered)
        firsts = np.flatnonzero(np.diff(ordered, prepend=-np.inf) > _ROUNDING * (1 + np.abs(ordered)))
        # Rows that tie get the middle of their ranks, so that a row with no observed cell is a typical one.
        ranks = n - firsts - (np.diff(firsts, append=n) - 1) / 2
        top = ordered[-max(int(_TAIL_SHARE * n), _FEWEST_REFERENCE_ROWS // 2) :]
        # The median is not moved by anomalies in the reference.
        scale = max(float(np.median(top - top[0])) / np.log(2), 1.0)
        return cls(ordered[firsts], np.log(ranks / (n + 1)), scale)

    def scores(self, surprises: np.ndarray) -> np.ndarray:
        beyond = np.maximum(surprises - self.surprises[-1], 0) / self.scale
        return (beyond - np.interp(surprises, self.surprises, self.log_p_values)) / np.log(10)


class AnomalyDetector:
    """Scores rows by how seldom an ordinary row is as improbable, in the cells that they have.

        score(x) = -log10 P(log p(X[observed]) <= log p(x[observed])),   X a reference row

    So a score of 2 is reached by one ordinary row in a hundred, whichever cells are missing. The
    probability is a conformal p-value (Vovk, Gammerman and Shafer, 2005), continued by an exponential tail
    beyond the most improbable reference row. Each new pattern of missing cells costs one pass over the
    reference.

    Args:
        key: a JAX PRNG key, which draws the reference rows, or their missing cells.
        fit: a fit of a model of independent rows that has a density.
        reference: ordinary rows, best ones that were not fitted. They calibrate the scores even where the
            model is wrong. None draws them from the fit.
        false_alarms: the share of ordinary rows that may pass the threshold.
        covariates: those of `reference`, for a regression.
        unknown: "error", or "missing" to count a category that the fit lacks as a missing cell.

    Attributes:
        threshold: the score above which a row is an anomaly, which is -log10(false_alarms).

    Example:
        >>> import jax, latentmix as lm
        >>> key = jax.random.key(0)
        >>> fit = lm.fit(key, lm.Mixture(lm.Gaussian(), 1), jax.random.normal(key, (500, 3)))
        >>> lm.AnomalyDetector(key, fit).explain([[0.0, 0.5, 0.0], [0.0, 9.0, float("nan")]])
        [(), (1,)]
    """

    def __init__(
        self,
        key: Array,
        fit: Fit,
        reference: Any = None,
        *,
        false_alarms: float = 0.01,
        covariates: Any = None,
        unknown: Unknown = "error",
    ) -> None:
        _check_model(fit)
        if not (false_alarms := checked_setting(false_alarms, "false_alarms")) < 1:
            raise ValueError(f"false_alarms is a share of the rows, such as 0.01, not {false_alarms:g}.")
        checked_choice(unknown, "unknown", get_args(Unknown))
        self.fit, self.threshold, self._unknown = fit, float(-np.log10(false_alarms)), unknown
        n = int(np.clip(_ROWS_BEYOND_THRESHOLD / false_alarms, *_REFERENCE_ROWS))
        self._reference = self._whole_rows(concrete_key(key), reference, covariates, n)
        self._tails: dict[bytes, _Tail] = {}

    def score(self, x: Any, *, covariates: Any = None) -> Float[np.ndarray, "rows"]:
        """Higher for an odder row. An ordinary one has about 0.3, and an impossible one infinity."""
        return self._scores(*self._checked(x, covariates))

    def is_anomaly(self, x: Any, *, covariates: Any = None) -> Bool[np.ndarray, "rows"]:
        """Whether each row's score is above the threshold."""
        return self.score(x, covariates=covariates) > self.threshold

    def explain(self, x: Any, *, covariates: Any = None, most: int = 3) -> list[tuple[Hashable, ...]]:
        """For each row, the columns that make it an anomaly, by name or position; none for an ordinary row.

        The cell whose absence lowers the score most is hidden, and so on until the row is ordinary or `most`
        are hidden. Where two cells only contradict each other, one of them is named.
        """
        most, (rows, covariates) = checked_count(most, "most", 1, 2**31 - 1), self._checked(x, covariates)
        names, found = self.fit.columns or range(rows.shape[1]), [[] for _ in rows]  # type: ignore[var-annotated]
        odd = np.flatnonzero(self._scores(rows, covariates) > self.threshold)
        while len(odd) and len(found[odd[0]]) < most:
            places, columns = np.nonzero(rows[odd] == rows[odd])
            trials, scores = rows[odd[places]], np.full((len(odd), rows.shape[1]), np.inf)
            trials[np.arange(len(trials)), columns] = np.nan
            _check_takes_gaps(self.fit, trials)
            # An impossible row still has its observed cells chosen before its missing ones.
            scores[places, columns] = np.nan_to_num(self._scores(trials, take(covariates, odd[places])))
            for row, column in zip(odd, scores.argmin(1), strict=True):
                found[row].append(names[column])
                rows[row, column] = np.nan
            odd = odd[(scores.min(1) > self.threshold) & (rows[odd] == rows[odd]).any(1)]
        return list(map(tuple, found))

    def __repr__(self) -> str:
        rows = len(self._reference[0])
        return (
            f"AnomalyDetector for {self.fit.model}, threshold {self.threshold:.3g}, {rows:,} reference rows"
        )

    def _checked(self, x: Any, covariates: Any) -> tuple[np.ndarray, Any]:
        matrix, options = self.fit._checked_steps(x, None, covariates, self._unknown)
        rows = matrix.table.toarray() if isinstance(matrix, SparseMatrix) else matrix
        return np.array(rows, self.fit._dtype), jax.tree.map(np.asarray, options["covariates"])

    def _whole_rows(self, key: Array, reference: Any, covariates: Any, n: int) -> tuple[np.ndarray, Any]:
        if reference is None:
            if self.fit.model._inputs.uses_covariates:
                raise ValueError(
                    f"{self.fit.model} cannot draw covariates; pass reference and its covariates."
                )
            return np.asarray(self.fit.sample(key, n)[0]), None
        (rows, covariates), (choice_key, key) = self._checked(reference, covariates), jax.random.split(key)
        usable = np.flatnonzero((rows == rows).any(1) & np.isfinite(self._surprises(rows, covariates)))
        if len(usable) < _FEWEST_REFERENCE_ROWS:
            raise ValueError(
                f"reference has {len(usable)} usable row(s), and calibration needs {_FEWEST_REFERENCE_ROWS}; "
                "pass more, or None to draw them from the fit."
            )
        rows, covariates = take((rows, covariates), host_generator(choice_key).permutation(usable)[:n])
        if np.isnan(rows).any():
            rows = self.fit.impute(rows, covariates=covariates, key=key)
        return rows, covariates

    def _surprises(self, rows: np.ndarray, covariates: Any) -> np.ndarray:
        log_prob = np.asarray(self.fit.log_prob(rows, covariates=covariates), float)
        # A row whose squared distance overflows has NaN.
        return np.where(np.isnan(log_prob), np.inf, -log_prob)

    def _scores(self, rows: np.ndarray, covariates: Any) -> np.ndarray:
        missing, by_pattern = np.isnan(rows), dict[bytes, list[int]]()
        for row, pattern in enumerate(map(bytes, missing)):
            by_pattern.setdefault(pattern, []).append(row)
        scores, patterns = self._surprises(rows, covariates), list(by_pattern)
        step = max(_CELLS_AT_ONCE // self._reference[0].size, 1)
        for first in range(0, len(patterns), step):
            for pattern, tail in self._tails_of(patterns[first : first + step]).items():
                scores[by_pattern[pattern]] = tail.scores(scores[by_pattern[pattern]])
        return scores

    def _tails_of(self, patterns: list[bytes]) -> dict[bytes, _Tail]:
        kept, (rows, covariates) = self._tails, self._reference
        tails = {pattern: kept[pattern] for pattern in patterns if pattern in kept}
        if new := [pattern for pattern in patterns if pattern not in tails]:
            hidden = np.concatenate([np.where(np.frombuffer(own, bool), np.nan, rows) for own in new])
            surprises = self._surprises(hidden, take(covariates, np.arange(len(hidden)) % len(rows)))
            tails.update(zip(new, map(_Tail.of, surprises.reshape(len(new), -1)), strict=True))
            # A new dict, as another thread may be reading the old one.
            self._tails = (kept if len(kept) * len(rows) < _MOST_KEPT_ROWS else {}) | tails
        return tails


def _check_model(fit: Fit) -> None:
    check_fit(fit)
    supported(fit.model._density, "AnomalyDetector")
    if fit.model._inputs.documents:
        raise ValueError("AnomalyDetector is not for documents; compare their log_prob for each word.")
    if fit.model._inputs.is_sequential:
        raise ValueError(
            "AnomalyDetector is for independent rows; for a sequence, use the log-density from filter_step."
        )


def _check_takes_gaps(fit: Fit, rows: np.ndarray) -> None:
    try:
        fit._checked_rows(rows)
    except ValueError as error:
        raise ValueError(
            f"explain hides single cells, which {fit.model} cannot score without; use score alone."
        ) from error
