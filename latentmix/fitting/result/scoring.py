"""The part of a `Fit` that checks new rows and scores them, wherever they are."""

from itertools import count
from typing import Any, get_args

import jax
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.distributed.shards import is_sharded, row_shards
from latentmix.data.distributed.sources import Source, is_in_chunks, is_one_off, is_streamed
from latentmix.data.frames.filling import filled_frame, filled_frames, filled_records, with_observed_cells
from latentmix.data.frames.header import Header, Names, Unknown, names_of
from latentmix.data.frames.levels import Classes
from latentmix.data.frames.reading import check_aligned, column_names, is_column, is_frame
from latentmix.data.frames.records import Records, as_records
from latentmix.data.input.arrays import checked_choice, checked_key, numeric_array
from latentmix.data.input.groups import lengths_or_groups
from latentmix.data.input.new_rows import NewData, scoring_matrix
from latentmix.data.input.sequences import alongside, with_columns
from latentmix.data.input.sparse import as_sparse
from latentmix.fitting.result.chunked import score_sharded, score_streamed
from latentmix.models.base.abilities import supported
from latentmix.models.base.independent import Independent
from latentmix.models.base.input import (
    covariates_read_by,
    for_groups,
    joined_sequences,
    rules_of,
    with_headers,
)
from latentmix.models.base.model import Model, check_covariates_given
from latentmix.models.base.scoring import entropies
from latentmix.models.base.sequential import Sequential
from latentmix.models.variational import without_posterior
from latentmix.numerics.batching import is_traced, is_tracing, namespace, to_host, without_compiling
from latentmix.numerics.meshes import apart_from_context
from latentmix.numerics.precision import in_own_precision, with_methods_in_own_precision
from latentmix.numerics.programs.keys import fold_in
from latentmix.numerics.pytree import Record, static


@with_methods_in_own_precision
class FitScoring(Record, repr=False, eq=False):
    model: Model
    params: Any
    objective: Float[Array, ""]
    _n_columns: int = static()
    _header: Header | None = static()
    _covariate_header: Header | None = static()
    _classes: Classes = static()

    @property
    def columns(self) -> Names:
        """The names of the columns in the order of the parameters, or None if `x` was no data frame."""
        return names_of(self._header) or self.model._inputs.column_names

    @property
    def categories(self) -> dict[Any, tuple[Any, ...]]:
        """From the name of each column of text or categories to the values of its codes 0, 1, ..."""
        pairs = () if self._header is None else zip(self._header.names, self._header.categories, strict=True)
        return {name: categories for name, categories in pairs if categories is not None}

    @property
    def classes(self) -> Classes:
        """If `labels` had names, that of each component, and otherwise None."""
        if self._classes is None:
            return None
        unnamed = range(len(self._classes), self.model._n_components)
        return *self._classes, *(f"{self.model._diagnosis.noun} {number}" for number in unnamed)

    def log_prob(
        self,
        x: Any,
        *,
        lengths: Any = None,
        groups: Any = None,
        covariates: Any = None,
        unknown: Unknown = "error",
        belief: Any = None,
        return_belief: bool = False,
    ) -> Any:
        """The log-density of each row's or group's observed cells, or of a sequence given earlier steps."""
        lengths = lengths_or_groups(x, lengths, groups)
        return self._continuing("log_prob", NewData(x, lengths, covariates, unknown), belief, return_belief)

    def posterior(
        self,
        x: Any,
        *,
        lengths: Any = None,
        groups: Any = None,
        covariates: Any = None,
        unknown: Unknown = "error",
    ) -> Any:
        """(rows, k) the probability of each component or state, or a continuous `(mean, covariance)`."""
        lengths = lengths_or_groups(x, lengths, groups)
        return self._in_chunks("posterior", NewData(x, lengths, covariates, unknown))

    def predict(
        self,
        x: Any,
        *,
        lengths: Any = None,
        groups: Any = None,
        covariates: Any = None,
        unknown: Unknown = "error",
    ) -> Any:
        """The most probable component of each row, or the most probable path of each sequence.

        If the fit has `classes`, these are their names in a NumPy array, unless the call is traced.
        """
        lengths = lengths_or_groups(x, lengths, groups)
        numbers = self._in_chunks("predict", NewData(x, lengths, covariates, unknown))
        if self.classes is None or is_traced(numbers):
            return numbers
        return np.array([*self.classes, None], object)[np.asarray(numbers)]

    def entropy(
        self,
        x: Any,
        *,
        lengths: Any = None,
        groups: Any = None,
        covariates: Any = None,
        unknown: Unknown = "error",
    ) -> Float[Array, "rows"]:
        """The classification entropy of each row, in nats: zero if its component is certain."""
        lengths = lengths_or_groups(x, lengths, groups)
        supported(self.model._components, "entropy")
        return self._in_chunks("entropy", NewData(x, lengths, covariates, unknown))

    def impute(
        self,
        x: Any,
        *,
        lengths: Any = None,
        groups: Any = None,
        covariates: Any = None,
        unknown: Unknown = "error",
        key: Array | None = None,
    ) -> Any:
        """`x` with each missing cell at its posterior mean, or for a category its posterior mode.

        With a `key`, the missing cells are drawn together from their posterior instead, and in a frame's
        column of integers they are rounded. `lm.imputations` also draws the parameters.

        Observed cells keep every digit. Records, a data frame, or a list of frames as sequences, come back
        as such. Anything else gives an array with sequences end to end: NumPy's, unless `x` is JAX's or is
        traced.
        """
        lengths = lengths_or_groups(x, lengths, groups)
        supported(self.model._density, "impute")
        key = None if key is None else checked_key(key)
        return self._in_chunks("impute", NewData(x, lengths, covariates, unknown), key)

    @in_own_precision
    def _predicted(self, x: Any, *, lengths: Any = None, covariates: Any = None) -> Array:
        """As numbers, whatever the classes are called."""
        return self._in_chunks("predict", NewData(x, lengths, covariates))

    @property
    def _dtype(self) -> np.dtype:
        return self.objective.dtype

    @property
    def _scoring_params(self) -> Any:
        """`params`, but for a model of sequences with a wider first state."""
        raise NotImplementedError

    @property
    def _wanted(self) -> Header | None:
        """What later frames are brought to. A model that names its columns may have been given an array."""
        return self._header or (None if self.columns is None else Header.of_numbers(self.columns))

    def _continuing(
        self, member: str, new: NewData, belief: Any, return_belief: bool, *sizes: int, **others: Any
    ) -> Any:
        """A member that may go on from a belief, or give one. Its sequences must then be in memory."""
        if belief is None and not return_belief and not sizes:
            return self._in_chunks(member, new)
        model, width = self._sequential("belief" if member == "log_prob" else member), self._n_columns
        if new.x is None and belief is not None:
            new = self._no_steps(belief, width)
        if is_in_chunks(new.x, True) and not isinstance(new.x, list | tuple):
            raise TypeError("x comes in chunks; pass each in turn, with the belief that the one before gave.")
        matrix, options = self._checked_steps(*new)
        method = getattr(with_headers(model, None), member)
        params = self._scoring_params if belief is None else self.params
        return method(params, matrix, *sizes, **options, **others, belief=belief, return_belief=return_belief)

    def _no_steps(self, belief: Any, width: int) -> NewData:
        """Of as many sequences as the belief is for."""
        # A belief is probabilities, or has an array for the state as its first member.
        is_plain = self.model._components and not hasattr(belief, "_fields")
        batch = np.shape(belief if is_plain or not isinstance(belief, tuple | list) else belief[0])[:-1]
        n_covariates = self.model._inputs.n_covariates(self.params) or 0
        covariates = (
            np.zeros((0, n_covariates)) if n_covariates or self.model._inputs.uses_covariates else None
        )
        return NewData(np.zeros((0, width)), np.zeros(batch, int) if batch else None, covariates)

    def _sequential(self, member: str) -> Any:
        self._require_single()
        if not isinstance(without_posterior(self.model), Sequential):
            raise ValueError(f"{member} is for a model of sequences, such as lm.HMM.")
        return self.model

    def _in_chunks(self, member: str, new: NewData, key: Array | None = None) -> Any:
        # JAX takes a function for a leaf, but not an iterator. It would also sort the keys of a record.
        x = new.x
        is_wrapped = is_one_off(x) or isinstance(as_records(_first(x), self.columns), Records)

        def run(given: Any) -> Any:
            fit, new, key = given
            own = (lambda: x) if is_one_off(x) else x if is_wrapped else new.x
            return FitScoring._where_they_are(fit, member, new._replace(x=own), key)

        return apart_from_context(run, (self, new._replace(x=None) if is_wrapped else new, key))

    def _where_they_are(self, member: str, new: NewData, key: Array | None) -> Any:
        x, lengths, covariates, unknown = new
        if self.model._inputs.documents:
            self._require_single()
            check_covariates_given(self.model, covariates)
            if lengths is not None or not hasattr(self.model, member):
                raise ValueError(
                    f"{self.model} has no {'lengths' if hasattr(self.model, member) else member}."
                )
            return getattr(self.model, member)(self.params, x)
        chunk_numbers = count()

        def score(*rows: Any) -> Any:
            own = NewData(*rows, unknown)  # type: ignore[call-arg]
            if member == "impute":
                return self._imputed(own, None if key is None else fold_in(key, next(chunk_numbers)))
            return self._entropy(own) if member == "entropy" else self._score(member, own)

        is_sequential = for_groups(self.model, lengths)._inputs.is_sequential
        streams = is_streamed(x, is_sequential)
        if is_tracing(self) or not (streams or is_sharded(x)):
            return score(x, lengths, covariates)
        joined_sequences(self.model, None, lengths)
        if self._covariate_header is not None and self._covariate_header.has_categories:
            covariates = covariates_read_by(
                self.model, alongside(covariates, lengths, "covariates"), self._covariate_header
            )[0]
        if streams:
            source = Source(x, is_sequential, self._header, unknown=_checked_unknown(unknown))
            return score_streamed(score, source, lengths, covariates)
        if not is_sequential:
            return score_sharded(score, x, covariates)
        source = Source(row_shards(x), is_sequential, is_streamed=False)
        return score_streamed(
            score, source, source.lengths_of_whole() if lengths is None else lengths, covariates
        )

    def _entropy(self, new: NewData) -> Array:
        if isinstance(without_posterior(self.model), Independent) and new.lengths is None:
            return self._score("_entropy", new)
        return without_compiling(entropies, self._score("posterior", new))

    def _imputed(self, new: NewData, key: Array | None) -> Any:
        x, (matrix, options) = new.x, self._checked_steps(*new)
        filled = self._call("impute", matrix, options | ({} if key is None else {"key": key}))
        pieces = x if isinstance(x, list | tuple) and x else [x]
        if not is_tracing(self):
            if isinstance(as_records(x, self.columns), Records):
                return filled_records(x, matrix != matrix, np.asarray(filled), self._wanted)
            if all(is_frame(piece) or is_column(piece) for piece in pieces):
                fill = filled_frames if pieces is x else filled_frame
                return fill(x, matrix != matrix, np.asarray(filled), self._wanted, key is not None)
        x, _ = joined_sequences(self.model, with_columns(x, None, "x"), new.lengths)
        given = matrix if column_names(x) is not None else numeric_array(x, "x")
        filled = jax.device_put(filled) if isinstance(given, jax.Array) else to_host(filled)
        dtype = np.result_type(given.dtype, filled.dtype) if isinstance(filled, np.ndarray) else filled.dtype
        missing = (matrix != matrix).reshape(given.shape)

        def with_given(filled: Any) -> Any:
            own = np.asarray(given) if isinstance(filled, np.ndarray) else given
            return namespace(filled).where(missing, filled.reshape(own.shape), own.astype(dtype))

        filled = without_compiling(with_given, filled)
        return with_observed_cells(x, filled, missing) if isinstance(filled, np.ndarray) else filled

    def _score(self, member: str, new: NewData) -> Any:
        return self._call(member, *self._checked_steps(*new))

    def _call(self, member: str, matrix: Any, options: dict[str, Any]) -> Any:
        """The model's method, on what `_checked_steps` gave."""
        method = getattr(with_headers(self.model, None), member)
        if self.model._inputs.is_sequential:
            return method(self._scoring_params, matrix, **options)
        groups = {} if options["lengths"] is None else {"groups": options["lengths"]}
        return method(
            self.params, matrix, **{name: options[name] for name in options.keys() - {"lengths"}}, **groups
        )

    def _checked_steps(
        self, x: Any, lengths: Any, covariates: Any, unknown: Unknown = "error"
    ) -> tuple[Any, dict[str, Any]]:
        self._require_single()
        check_aligned(x, covariates=covariates)
        if self.model._inputs.is_sequential:
            x = with_columns(x, self.columns, "x")
            covariates = with_columns(covariates, names_of(self._covariate_header), "covariates")
        x, lengths = joined_sequences(self.model, x, lengths)
        matrix, covariates = self._checked_rows(x, unknown), alongside(covariates, lengths, "covariates")
        return matrix, {"lengths": lengths, "covariates": self._checked_covariates(covariates, matrix)}

    def _checked_rows(self, x: Any, unknown: Unknown = "error") -> Any:
        spec, width = self.model._inputs, self._n_columns
        x = as_sparse(x, spec.takes_sparse)
        lenient = spec.takes(width) if _checked_unknown(unknown) == "missing" else ()
        return scoring_matrix(x, self._dtype, width, self._wanted, rules_of(self.model), lenient=lenient)

    def _checked_covariates(self, covariates: Any, x: Any = None) -> Any:
        """Those of a missing step of `x` may be missing too."""
        check_covariates_given(self.model, covariates)
        if covariates is None:
            return None
        width = self.model._inputs.n_covariates(self.params)
        spec = self.model._inputs
        is_known = spec.is_sequential and not spec.covariates_at_gaps and x is not None and not is_traced(x)
        present = (np.asarray(x) == np.asarray(x)).any(1) if is_known else None
        return scoring_matrix(
            covariates, self.objective.dtype, width, self._covariate_header, present=present
        )

    def _require_single(self) -> None:
        if self.objective.ndim:
            raise ValueError(
                f"this Fit is a batch of shape {self.objective.shape}; call its methods under jax.vmap, "
                "or take one fit with jax.tree.map(lambda leaf: leaf[i], fits)."
            )


def _checked_unknown(unknown: Unknown) -> Unknown:
    checked_choice(unknown, "unknown", get_args(Unknown))
    return unknown


def _first(x: Any) -> Any:
    """Enough of `x` to tell what it holds."""
    return x[:1] if isinstance(x, list) else x
