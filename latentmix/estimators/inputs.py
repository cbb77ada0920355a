"""Check the data and the arguments of an estimator, in scikit-learn's words."""

import numbers
import sys
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array
from scipy import sparse
from sklearn.utils import check_random_state, get_tags
from sklearn.utils.sparsefuncs import mean_variance_axis
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from latentmix.data.frames.header import Header, Names
from latentmix.data.frames.reading import is_frame
from latentmix.data.frames.records import as_records
from latentmix.data.input.arrays import checked_count, has_mask, numeric_array
from latentmix.data.input.parameters import is_positive_definite
from latentmix.fitting.checks import MOST_ITERATIONS, MOST_RESTARTS

FLOATS = [np.float64, np.float32]


class Training(NamedTuple):
    """Checked rows, and their weights. A row with no observed cell has none."""

    x: Any
    """An array, or for k-means a CSR matrix."""
    weights: np.ndarray
    header: Header | None
    """So that warnings and the fit know a frame's columns by name."""

    def means(self) -> np.ndarray:
        return self._averaged(self.x)

    def variances(self) -> np.ndarray:
        if sparse.issparse(self.x):
            return mean_variance_axis(self.x, 0, self.weights.astype(self.x.dtype))[1]
        # The mean of a constant column can be rounded.
        is_constant = np.nanmax(self.x, 0) == np.nanmin(self.x, 0)
        return np.where(is_constant, 0, self._averaged((self.x - self.means()) ** 2))

    def filled(self) -> Any:
        """With each missing cell at its column's mean."""
        if not has_gaps(self.x):
            return self.x
        return np.where(np.isnan(self.x), self.means().astype(self.x.dtype), self.x)

    def _averaged(self, values: np.ndarray) -> np.ndarray:
        observed = ~np.isnan(values)
        return self.weights @ np.where(observed, values, 0) / (self.weights @ observed)


def n_rows(x: Any, names: Names = None) -> int:
    """Of an array, a sparse matrix, a frame or records."""
    return x.shape[0] if len(getattr(x, "shape", ())) == 2 else len(as_records(x, names))


def has_gaps(x: Any) -> bool:
    return not sparse.issparse(x) and bool(np.isnan(x).any())


def training_rows(
    estimator: Any, given: Any, sample_weight: Any, count: str, fewest: int = 1, reset: bool = True
) -> Training:
    """`count` names the argument that holds the number of components."""
    k = checked_count(getattr(estimator, count), count, 1, 2**31 - 1)
    x = _validated(estimator, given, reset, fewest)
    observed = np.ones((x.shape[0], 1), bool) if sparse.issparse(x) else ~np.isnan(x)
    weights = np.where(observed.any(1), checked_sample_weight(sample_weight, x.shape[0]), 0)
    if (unseen := ~observed[weights > 0].any(0)).any():
        raise ValueError(f"X has no observed value in column {unseen.argmax()}; drop the column.")
    if (rows := np.count_nonzero(weights)) < k:
        raise ValueError(
            f"X has n_samples={rows} with an observed cell and positive weight, fewer than {count}={k}; "
            f"lower {count} or add rows."
        )
    names = getattr(estimator, "feature_names_in_", None)
    return Training(x, weights, None if names is None else Header.of_numbers(names.tolist()))


def new_rows(estimator: Any, given: Any) -> np.ndarray:
    check_is_fitted(estimator)
    return _validated(estimator, given, False, 1)


def _validated(estimator: Any, given: Any, is_fitting: bool, fewest: int) -> np.ndarray:
    rules = {"dtype": FLOATS, "ensure_all_finite": "allow-nan", "ensure_min_samples": fewest}
    if sparse.issparse(given) and get_tags(estimator).input_tags.sparse:
        rules |= {"accept_sparse": "csr", "ensure_all_finite": True}
    if not is_frame(given):
        return validate_data(estimator, with_gaps_as_nan(given), reset=is_fitting, **rules)
    # Our reading names the column of a bad cell, and takes every kind of missing one.
    validate_data(estimator, given, reset=is_fitting, skip_check_array=True)
    return check_array(numeric_array(given, "X"), estimator=estimator, input_name="X", **rules)


def with_gaps_as_nan(given: Any) -> Any:
    """scikit-learn's checks would read the values under a mask."""
    return numeric_array(given, "X") if has_mask(given) else given


def checked_sample_weight(sample_weight: Any, rows: int) -> np.ndarray:
    if sample_weight is None or isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(rows, 1 if sample_weight is None else sample_weight)
    weights = checked_array(sample_weight, "sample_weight", (rows,))
    if (weights < 0).any():
        raise ValueError(f"sample_weight is negative at row {weights.argmin()}; use zero to leave a row out.")
    if not weights.any():
        raise ValueError("sample_weight is all zero; give at least one row a positive weight.")
    return weights


def checked_array(value: Any, argument: str, shape: tuple[int, ...]) -> np.ndarray:
    array = np.array(numeric_array(value, argument), np.float64)
    if array.shape != shape:
        raise ValueError(f"{argument} must have shape {shape}, not {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{argument} holds NaN or infinity; give finite numbers.")
    return array


def checked_spread(value: Any, argument: str, shape: tuple[int, ...], is_dense: bool) -> np.ndarray:
    """Covariances or precisions: matrices if `is_dense`, else their diagonals."""
    array = checked_array(value, argument, shape)
    if is_dense and not is_positive_definite(array.reshape(-1, *shape[-2:])).all():
        raise ValueError(f"{argument} is not symmetric and positive definite; add to its diagonal.")
    if not is_dense and (array <= 0).any():
        raise ValueError(f"{argument} must be positive, but holds {array.min():g}.")
    return array


def checked_number(value: Any, argument: str, *, above: float | None = None) -> float | None:
    """None, or a finite number: over `above`, or by default not negative."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a number or None, not {value!r:.60}.")
    number = float(value)
    if not (np.isfinite(number) and (number >= 0 if above is None else number > above)):
        bound = "not negative" if above is None else f"above {above:g}"
        raise ValueError(f"{argument} must be finite and {bound}, not {value}.")
    return number


def checked_flag(value: Any, argument: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{argument} must be True or False, not {value!r:.60}.")
    return bool(value)


def checked_max_iter(max_iter: Any, least: int) -> int:
    """scikit-learn sets no upper limit, and a huge number is how its users ask for none."""
    return min(checked_count(max_iter, "max_iter", least, sys.maxsize), MOST_ITERATIONS)


def checked_n_init(n_init: Any) -> int | None:
    """None for "auto"."""
    if isinstance(n_init, str):
        if n_init != "auto":
            raise ValueError(f'n_init must be "auto" or an integer, not {n_init!r:.60}.')
        return None
    return checked_count(n_init, "n_init", 1, MOST_RESTARTS)


def checked_random_state(random_state: Any) -> np.random.RandomState:
    if not (random_state is None or isinstance(random_state, numbers.Integral | np.random.RandomState)):
        raise TypeError(f"random_state must be None, an integer or a RandomState, not {random_state!r:.60}.")
    return check_random_state(random_state)


def drawn_key(random_state: Any) -> Array:
    """An integer is the key's own seed, so that `lm.fit` can repeat the result."""
    drawn = checked_random_state(random_state).randint(2**31 - 1)
    return jax.random.key(int(random_state if isinstance(random_state, numbers.Integral) else drawn))
