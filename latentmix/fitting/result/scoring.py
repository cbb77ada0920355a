"""The part of a `Fit` that checks new rows and scores them, wherever they are."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.distributed.shards import is_sharded, row_shards
from latentmix.data.distributed.sources import Source, is_one_off, is_streamed
from latentmix.data.frames.filling import filled_frame, filled_frames, with_observed_cells
from latentmix.data.frames.header import Header, NamedMatrix, Names, names_of
from latentmix.data.frames.reading import check_aligned, is_column, is_frame
from latentmix.data.input.arrays import numeric_array
from latentmix.data.input.new_rows import scoring_matrix
from latentmix.data.input.sequences import alongside, with_columns
from latentmix.data.input.sparse import as_sparse
from latentmix.fitting.result.chunked import Score, score_sharded, score_streamed
from latentmix.models.base.abilities import supported
from latentmix.models.base.independent import Independent
from latentmix.models.base.input import joined_sequences, rules_of, with_headers
from latentmix.models.base.model import Model, check_covariates_given
from latentmix.models.base.scoring import entropies
from latentmix.models.variational import without_posterior
from latentmix.numerics.batching import is_traced, is_tracing, namespace, to_host, without_compiling
from latentmix.numerics.meshes import apart_from_context
from latentmix.numerics.precision import with_methods_in_own_precision
from latentmix.numerics.pytree import Record, static


@with_methods_in_own_precision
class FitScoring(Record, repr=False, eq=False):
    model: Model
    params: Any
    objective: Float[Array, ""]
    _n_columns: int = static()
    _header: Header | None = static()
    _covariate_header: Header | None = static()

    @property
    def columns(self) -> Names:
        """The names of the columns in the order of the parameters, or None if `x` was no data frame."""
        return names_of(self._header) or self.model._inputs.column_names

    @property
    def categories(self) -> dict[Any, tuple[Any, ...]]:
        """From the name of each column of text or categories to the values of its codes 0, 1, ..."""
        pairs = () if self._header is None else zip(self._header.names, self._header.categories, strict=True)
        return {name: categories for name, categories in pairs if categories is not None}

    def log_prob(self, x: Any, *, lengths: Any = None, covariates: Any = None) -> Float[Array, "rows"]:
        """The log-density of the observed cells of each row, or of each sequence."""
        return self._in_chunks("log_prob", x, lengths, covariates)

    def posterior(self, x: Any, *, lengths: Any = None, covariates: Any = None) -> Any:
        """(rows, k) the probability of each component or state, or a continuous `(mean, covariance)`."""
        return self._in_chunks("posterior", x, lengths, covariates)

    def predict(self, x: Any, *, lengths: Any = None, covariates: Any = None) -> Array:
        """The most probable component of each row, or the most probable path of each sequence."""
        return self._in_chunks("predict", x, lengths, covariates)

    def entropy(self, x: Any, *, lengths: Any = None, covariates: Any = None) -> Float[Array, "rows"]:
        """The classification entropy of each row, in nats: zero if its component is certain."""
        supported(self.model._components, "entropy")
        return self._in_chunks("entropy", x, lengths, covariates)

    def impute(self, x: Any, *, lengths: Any = None, covariates: Any = None) -> Any:
        """`x` with each missing cell at its posterior mean, or for a category its posterior mode.

        Observed cells keep every digit. A data frame, or a list of them as sequences, comes back as such.
        Anything else gives an array with sequences end to end: NumPy's, unless `x` is JAX's or is traced.
        """
        supported(self.model._density, "impute")
        return self._in_chunks("impute", x, lengths, covariates)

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

    def _in_chunks(self, member: str, x: Any, lengths: Any, covariates: Any) -> Any:
        # JAX takes a function for a leaf, but not an iterator.
        given = self, member, (lambda: x) if is_one_off(x) else x, lengths, covariates
        return apart_from_context(lambda given: FitScoring._where_they_are(*given), given)

    def _where_they_are(self, member: str, x: Any, lengths: Any, covariates: Any) -> Any:
        if self.model._inputs.documents:
            self._require_single()
            check_covariates_given(self.model, covariates)
            if lengths is not None or not hasattr(self.model, member):
                raise ValueError(
                    f"{self.model} has no {'lengths' if hasattr(self.model, member) else member}."
                )
            return getattr(self.model, member)(self.params, x)
        derived: dict[str, Score] = {"entropy": self._entropy, "impute": self._imputed}
        score = derived.get(member) or partial(self._score, member)
        is_sequential = self.model._inputs.is_sequential
        if is_streamed(x, is_sequential) and not is_tracing(self):
            joined_sequences(self.model, None, lengths)
            return score_streamed(score, Source(x, is_sequential, self._header), lengths, covariates)
        if not is_sharded(x) or is_tracing(self):
            return score(x, lengths, covariates)
        if not is_sequential and lengths is None:
            return score_sharded(score, x, covariates)
        source = Source(row_shards(x), is_sequential, is_streamed=False)
        return score_streamed(
            score, source, source.lengths_of_whole() if lengths is None else lengths, covariates
        )

    def _entropy(self, x: Any, lengths: Any, covariates: Any) -> Array:
        if isinstance(without_posterior(self.model), Independent):
            return self._score("_entropy", x, lengths, covariates)
        return without_compiling(entropies, self._score("posterior", x, lengths, covariates))

    def _imputed(self, x: Any, lengths: Any, covariates: Any) -> Any:
        pieces = x if isinstance(x, list | tuple) and x else [x]
        if all(is_frame(piece) or is_column(piece) for piece in pieces) and not is_tracing(self):
            matrix, options = self._checked_steps(x, lengths, covariates)
            guesses = np.asarray(self._score("impute", matrix, **options))
            fill = filled_frames if pieces is x else filled_frame
            return fill(x, matrix != matrix, guesses, self._wanted)
        x, lengths = joined_sequences(self.model, x, lengths)
        filled = self._score("impute", x, lengths, covariates)
        is_named = is_frame(x) or isinstance(x, NamedMatrix)
        given = self._checked_rows(x) if is_named else numeric_array(x, "x")
        filled = jax.device_put(filled) if isinstance(given, jax.Array) else to_host(filled)
        dtype = np.result_type(given.dtype, filled.dtype) if isinstance(filled, np.ndarray) else filled.dtype

        def with_given(filled: Any) -> Any:
            own = np.asarray(given) if isinstance(filled, np.ndarray) else given
            return namespace(filled).where(own != own, filled.reshape(own.shape), own.astype(dtype))

        filled = without_compiling(with_given, filled)
        return with_observed_cells(x, filled, given != given) if isinstance(filled, np.ndarray) else filled

    def _score(self, member: str, x: Any, lengths: Any, covariates: Any) -> Any:
        self._require_single()
        method = getattr(with_headers(self.model, None), member)
        matrix, options = self._checked_steps(x, lengths, covariates)
        if self.model._inputs.is_sequential:
            return method(self._scoring_params, matrix, **options)
        return method(self.params, matrix, covariates=options["covariates"])

    def _checked_steps(self, x: Any, lengths: Any, covariates: Any) -> tuple[Any, dict[str, Any]]:
        check_aligned(x, covariates=covariates)
        if self.model._inputs.is_sequential:
            x = with_columns(x, self.columns, "x")
            covariates = with_columns(covariates, names_of(self._covariate_header), "covariates")
        x, lengths = joined_sequences(self.model, x, lengths)
        matrix, covariates = self._checked_rows(x), alongside(covariates, lengths, "covariates")
        return matrix, {"lengths": lengths, "covariates": self._checked_covariates(covariates, matrix)}

    def _checked_rows(self, x: Any) -> Any:
        x = as_sparse(x, self.model._inputs.takes_sparse)
        return scoring_matrix(x, self.objective.dtype, self._n_columns, self._wanted, rules_of(self.model))

    def _checked_covariates(self, covariates: Any, x: Any = None) -> Any:
        """Those of a missing step of `x` may be missing too."""
        check_covariates_given(self.model, covariates)
        if covariates is None:
            return None
        width = self.model._inputs.n_covariates(self.params)
        is_known = self.model._inputs.is_sequential and x is not None and not is_traced(x)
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
