"""Give each step of a sequence those before it, as its last covariates."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.numerics.batching import is_traced, namespace


class Lagged(NamedTuple):
    """Sequences without their first steps, which have no full history and are only conditioned on."""

    x: Float[Array, "kept d"]
    """A step whose history has a gap is missing too."""
    covariates: Float[Array, "kept p+order*d"]
    """The given ones, and then the step before, the one before that, and so on."""
    lengths: Int[np.ndarray, "sequences"]
    kept: Int[np.ndarray, "kept"]
    recent: Float[Array, "sequences order d"]
    """The last steps of each sequence, latest first."""
    has_history: Bool[Array, "kept"]

    @classmethod
    def of(cls, x: Any, covariates: Any, lengths: Any, order: int, before: Any = None) -> "Lagged":
        """With the `recent` steps of an earlier block as `before`, every step is kept."""
        if is_traced(lengths):
            raise TypeError("an Autoregression needs to know its lengths, so close over them under jit.")
        xp, (rows, d) = namespace((x, covariates, before)), x.shape
        x = xp.asarray(x, x.dtype if np.issubdtype(x.dtype, np.floating) else float)
        sequence, firsts = np.repeat(np.arange(len(lengths)), lengths), np.cumsum(lengths) - lengths
        place = np.arange(rows) - firsts[sequence]
        if before is None and (lengths <= order).any():
            short = int(lengths.argmin())
            raise ValueError(
                f"sequence {short} has {lengths[short]} step(s), and an Autoregression of order {order} "
                f"needs at least {order + 1}; leave it out, or lower the order."
            )
        kept = np.flatnonzero(place >= (order if before is None else 0))
        steps = x if before is None else xp.concatenate([x, xp.asarray(before, x.dtype).reshape(-1, d)])

        def history(owners: np.ndarray, places: np.ndarray) -> Any:
            earlier = places[:, None] - np.arange(1, order + 1)
            in_block = firsts[owners, None] + earlier
            in_earlier = rows + owners[:, None] * order - earlier - 1
            return steps[np.where(earlier >= 0, in_block, in_earlier)]

        lags = history(sequence[kept], place[kept]).reshape(len(kept), order * d)
        is_known = (lags == lags).all(1, keepdims=True)
        lags = xp.where(is_known, lags, 0)
        if covariates is not None:
            dtype = np.result_type(lags.dtype, covariates.dtype) if xp is np else lags.dtype
            lags = xp.concatenate([xp.asarray(covariates, dtype)[kept], lags.astype(dtype)], axis=1)
        new_lengths = np.bincount(sequence[kept], minlength=len(lengths)).astype(np.int32)
        recent = history(np.arange(len(lengths)), lengths)
        return cls(xp.where(is_known, x[kept], np.nan), lags, new_lengths, kept, recent, is_known[:, 0])

    def places(self, rows: int) -> Int[np.ndarray, "rows"]:
        """For each of the given rows, its place among those kept. A first step has that of the next kept."""
        return np.searchsorted(self.kept, np.arange(rows))
