"""What a model takes as rows, covariates and parameters, and the checks on their shapes."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from latentmix.data.columns import Columns
from latentmix.data.frames.header import Header, Headers, Names, Takes
from latentmix.data.frames.reading import in_order_of, named_columns
from latentmix.data.input.arrays import as_matrix, cast, numeric_array, read_for, working_dtype
from latentmix.data.input.cells import Rules, Violation
from latentmix.data.input.new_rows import check_width
from latentmix.data.input.sequences import with_columns
from latentmix.families.custom.subclassing import refuse_ignored_overrides
from latentmix.numerics.batching import is_traced
from latentmix.numerics.meshes import unrepeated
from latentmix.numerics.precision import with_methods_in_own_precision
from latentmix.numerics.pytree import Record, unsaved


class ModelInput(Record, ABC):
    _headers: Headers | None = unsaved()
    """Set in a fit's model, so that a frame that is passed with it is matched to the parameters by name."""
    _is_sequential: ClassVar[bool] = False
    _reads_x: ClassVar[bool] = False
    """Whether `_read` changes the form of `x`. The public methods then check it themselves."""
    _sequence_noun: ClassVar[str] = "sequence"

    def __init_subclass__(cls, **options: Any) -> None:
        methods = "init", "log_prob", "constraints", "log_prior"
        refuse_ignored_overrides(cls, methods, "lm.Model")
        super().__init_subclass__(**options)
        with_methods_in_own_precision(cls)

    @property
    def _dtype(self) -> Any:
        """The type that this model was fitted in, or None."""
        nodes = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Columns))
        return next((node.centre.dtype for node in nodes if isinstance(node, Columns)), None)

    @abstractmethod
    def _as_params(self, params: Any, path: str) -> tuple[Any, int | None]:
        """Published parameters as arrays of the right shapes, and their number of columns if they show it."""

    @abstractmethod
    def _check_values(self, params: Any, path: str) -> None:
        """Refuse published parameters outside their domain, where their values are known."""

    @property
    def _column_names(self) -> Names:
        """The columns that the model asks of a data frame, if it names any."""
        return None

    @property
    def _fitted_headers(self) -> Headers:
        return self._headers or Headers()

    def _with_headers(self, headers: Headers | None) -> Self:
        """Compiled programs get the model without any, so that other names do not compile them again."""
        return self._replace(_headers=None if headers == Headers() else headers)

    def _takes(self, n_columns: int) -> list[Takes]:
        return [Takes.NUMBERS] * n_columns

    @property
    def _takes_categories(self) -> bool:
        return self._takes(1) != [Takes.NUMBERS]

    @property
    def _uses_covariates(self) -> bool:
        return False

    def _n_covariates(self, params: Any) -> int | None:
        return 0

    @abstractmethod
    def _violations(self, x: Any) -> list[Violation]:
        """The cells of a (columns, rows) array, of NumPy or JAX, that the model cannot take."""

    @property
    def _rules(self) -> Rules:
        return jax.tree_util.Partial(type(self)._violations, self)

    def _in_fitted_order(self, x: Any) -> Any:
        return named_columns(in_order_of(x, self._fitted_headers.x), self._column_names, "x")

    def _checked_rows(self, params: Any, x: Any, covariates: Any) -> tuple[Any, Any, Any]:
        """The arguments of a pure method, in one type and with shapes that agree."""
        params, n_columns = self._checked_params(params, "params")
        matrix = as_matrix(self._in_fitted_order(x))
        check_width(matrix, n_columns)
        covariates = self._checked_covariates(covariates, len(matrix), params)
        with jax.ensure_compile_time_eval():
            return params, cast(matrix, jax.tree.leaves(params)[0].dtype), covariates

    def _with_given_cells(self, x: Any, imputed: Any) -> Any:
        """An imputed matrix in the shape of `x`: in NumPy, if its type would round the observed cells."""
        given = numeric_array(self._in_fitted_order(x), "x")
        imputed = imputed.reshape(given.shape)
        if is_traced(imputed) or isinstance(given, jax.Array) or np.can_cast(given.dtype, imputed.dtype):
            return imputed
        return np.where(given != given, np.asarray(imputed), given)

    def _read(self, x: Any, lengths: Any) -> tuple[Self, Any, Any]:
        """The first look at `x`: what the driver is to fit, and the model with what that no longer shows."""
        return self, x, lengths

    def _described(self, total_weight: float, n_columns: int) -> str:
        """What was fitted, in the user's terms."""
        return f"total weight {total_weight:,.7g}, {n_columns:,} column{'s' * (n_columns != 1)}"

    def _as_table(self, x: Any, lengths: Any) -> tuple[Any, Header | None, Any]:
        """Rows to be fitted as one matrix, with their header and the lengths of any sequences."""
        if self._is_sequential:
            x = with_columns(x, self._column_names, "x")
        x, lengths = self._end_to_end(x, lengths)
        return *read_for(x, self._takes, self._column_names), lengths

    def _end_to_end(self, x: Any, lengths: Any) -> tuple[Any, Any]:
        if lengths is not None:
            raise ValueError(f"lengths are not used by {self}; leave them out, or use lm.HMM.")
        return x, None

    def _checked_params(self, params: Any, path: str, dtype: Any = None) -> tuple[Any, int | None]:
        """Published parameters in one floating-point type, and their number of columns."""
        params, n_columns = self._as_params(unrepeated(params), path)
        if dtype is None:
            dtype = jnp.result_type(*map(working_dtype, jax.tree.leaves(params)))
        return jax.tree.map(lambda leaf: cast(leaf, dtype), params), n_columns

    def _checked_covariates(self, covariates: Any, rows: int, params: Any) -> Any:
        """A matrix, or None for a model that takes none. With parameters, it has their type and width."""
        self._check_covariates_given(covariates)
        if covariates is None:
            return None
        matrix = as_matrix(in_order_of(covariates, self._fitted_headers.covariates), "covariates")
        if len(matrix) != rows:
            raise ValueError(
                f"covariates has {len(matrix)} row(s), but must have {rows}, one for each row of x."
            )
        if params is None:
            return matrix
        check_width(matrix, self._n_covariates(params), "covariates")
        return cast(matrix, jax.tree.leaves(params)[0].dtype)

    def _check_covariates_given(self, covariates: Any) -> None:
        if covariates is None and self._uses_covariates:
            raise ValueError(f"{self} needs covariates; pass the responses as x, and covariates=inputs.")
        if covariates is not None and not self._uses_covariates:
            raise ValueError(
                f"covariates are not used by {self}; leave them out, or use lm.LinearRegression()."
            )
