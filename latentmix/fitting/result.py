"""The result of a fit."""

from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Any, cast, final

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.arrays import Names, column_names, is_matched_by_name, numeric_array
from latentmix.data.fixed import Fixed
from latentmix.data.parameters import checked_setting
from latentmix.data.sequences import alongside, with_columns
from latentmix.data.shards import is_sharded, row_shards
from latentmix.data.sources import Source, is_streamed
from latentmix.data.table import pad_rows, scoring_matrix
from latentmix.fitting.chunked import Score, score_sharded, score_streamed
from latentmix.fitting.online import updated
from latentmix.fitting.summary import summarise_fit
from latentmix.models.autoencoder.model import VAE
from latentmix.models.base import Model
from latentmix.models.diagnostics import Diagnostics
from latentmix.models.factors.model import Factorial
from latentmix.models.items.model import Abilities, ItemResponse, as_abilities
from latentmix.models.mixture import Mixture, MixtureMoments, MixtureParams, given_row
from latentmix.models.sequential import Forecast, Sequential, as_step
from latentmix.models.topics.model import LDA
from latentmix.models.variational.base import Variational
from latentmix.numerics.batching import is_traced, is_tracing, namespace, take, to_host
from latentmix.numerics.blocks import bucket
from latentmix.numerics.meshes import apart_from_context
from latentmix.numerics.pytree import Record, static


@final
class Fit(Record, repr=False, eq=False):
    """A fitted model, as returned by `fit`. It is a pytree.

    The methods check their input, then call the model's pure method of the same name. They take
    arrays, lists and data frames; if the fit and the new data both have column names, columns are
    matched by name. Those that score rows also take data that is streamed or sharded, as `fit` does.

    Attributes:
        model: the model, with its shapes and default priors filled in.
        params: its parameters, in the data's own units.
        objective: what was maximised, as a total: the log-likelihood, plus the log prior if there is one,
            the ELBO for a variational model, or minus the inertia for k-means.
        trace: (max_iter,) the objective after each step, valid up to `n_iter` and level after.
        n_iter: the number of steps that the winning start took.
        converged: whether it met `tol`.
        restart_objectives: (restarts,) the last objective of each start.
        diagnostics: each component's effective count, and what degenerated.
    """

    model: Model
    params: Any
    objective: Float[Array, ""]
    trace: Float[Array, "max_iter"]
    n_iter: Int[Array, ""]
    converged: Bool[Array, ""]
    restart_objectives: Float[Array, "restarts"]
    diagnostics: Diagnostics
    _log_likelihood: Float[Array, ""]
    _total_weight: Float[Array, ""]
    _statistics: Any
    """Of all the rows so far, about `params`."""
    _is_updated: Bool[Array, ""]
    _n_columns: int = static()
    _column_names: Names = static()
    _covariate_names: Names = static()
    _fixed: Fixed = static()

    @property
    def log_likelihood(self) -> Float[Array, ""]:
        """The weighted total over the rows, with every constant included and no prior."""
        self.model._require_likelihood("log_likelihood")
        self.model._require_point_estimate("log_likelihood")
        if not is_traced(self._is_updated) and np.any(self._is_updated):
            raise ValueError("an updated fit has not seen all its rows at its last parameters; sum log_prob.")
        return self._log_likelihood

    @property
    def n_parameters(self) -> Any:
        """The number of free parameters: an int, or an array if it depends on a batched or traced fit."""
        self.model._require_point_estimate("n_parameters")
        return self._count()

    @property
    def aic(self) -> Float[Array, ""]:
        """-2 log_likelihood + 2 n_parameters. Lower is better."""
        self.model._require_likelihood("aic")
        self.model._require_point_estimate("aic")
        return -2 * self.log_likelihood + 2 * self._n_free

    @property
    def bic(self) -> Float[Array, ""]:
        """-2 log_likelihood + n_parameters log(total weight, or observed steps). Lower is better."""
        self.model._require_likelihood("bic")
        self.model._require_point_estimate("bic")
        return -2 * self.log_likelihood + self._n_free * namespace(self._total_weight).log(self._total_weight)

    @property
    def n_best_starts(self) -> Int[Array, ""]:
        """How many starts ended as high as the winner, which is one of them."""
        return self.diagnostics.restart_reached.sum(-1)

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
        self.model._require_components("entropy")
        return self._in_chunks("entropy", x, lengths, covariates)

    def impute(self, x: Any, *, lengths: Any = None, covariates: Any = None) -> Any:
        """`x` with each missing cell at its posterior mean, or for a category its posterior mode.

        Observed cells keep every digit, so the result is a NumPy array unless `x` is JAX's or the
        call is traced. It has the shape and the column order of `x`, with sequences end to end.
        """
        self.model._require_likelihood("impute")
        return self._in_chunks("impute", x, lengths, covariates)

    def sample(
        self, key: Array, n: int, *, covariates: Any = None
    ) -> tuple[Float[Array, "n columns"], Array]:
        """Draw `n` rows, or a sequence of `n` steps, with their latent variables.

        A regression needs n rows of covariates.
        """
        self._require_single()
        return self.model.sample(key, self.params, n, covariates=self._checked_covariates(covariates))

    def update(
        self,
        x: Any,
        *,
        weights: Any = None,
        lengths: Any = None,
        labels: Any = None,
        covariates: Any = None,
        forget: Any = 0.0,
    ) -> "Fit":
        """A new fit that also counts these rows or sequences, by one step of online EM.

        The earlier rows are not needed. In the result, `objective` is that of the new rows before the step,
        without any prior; `log_likelihood`, `aic` and `bic` raise; and `trace` is still the first fit's.

        Args:
            x, weights, lengths, labels, covariates: as for `fit`, in memory.
            forget: the share by which the weight of all earlier rows is lowered first, to follow a drift.
        """
        self._require_single()
        return updated(self, x, weights, lengths, labels, covariates, forget)

    def filter(self, x: Any, *, lengths: Any = None, covariates: Any = None) -> Any:
        """For sequences: the state at each step given that step and those before it."""
        self._sequential("filter")
        return self._in_chunks("filter", x, lengths, covariates)

    def filter_step(self, belief: Any, x: Any, *, covariates: Any = None) -> tuple[Any, Float[Array, ""]]:
        """For sequences: the belief after one more step, from None at first, and that step's log-density."""
        model, row = self._sequential("filter_step"), self._checked_rows(as_step(x, "x"))
        covariates = self._checked_covariates(as_step(covariates, "covariates"), row)
        return model.filter_step(self.params, belief, row, covariates=covariates)

    def sample_posterior(
        self, key: Array, x: Any, n: int, *, lengths: Any = None, covariates: Any = None
    ) -> Array:
        """For sequences: `n` paths of the state, drawn given the observations."""
        model = self._sequential("sample_posterior")
        matrix, options = self._checked_steps(x, lengths, covariates)
        return model.sample_posterior(key, self.params, matrix, n, **options)

    def forecast(self, x: Any, steps: int, *, lengths: Any = None, covariates: Any = None) -> Forecast:
        """For sequences: the `latent` states, and the `mean` and `covariance`, of the steps after `x`."""
        model = self._sequential("forecast")
        matrix, options = self._checked_steps(x, lengths, covariates)
        return model.forecast(self.params, matrix, steps, **options)

    def conditional(
        self, given: Mapping[Hashable, Any], *, covariates: Any = None
    ) -> tuple[Mixture, MixtureParams]:
        """The mixture of the other columns, in their order, when some are known: a model and its parameters.

        Args:
            given: from a column's name or position to its value.
            covariates: one row of them, for a regression.
        """
        model, names = self._mixture("conditional"), self._column_names or ()
        if isinstance(given, Mapping):
            given = {names.index(name) if name in names else name: value for name, value in given.items()}
        self._checked_rows(given_row(given, self._n_columns))
        return model.conditional(
            self.params, cast(Any, given), covariates=self._checked_covariates(covariates)
        )

    def moments(self) -> MixtureMoments:
        """A row's `mean` and `covariance`, and the parts of that `within` and `between` the components."""
        return self._mixture("moments").moments(self.params)

    def varimax(self, *, normalise: bool = True) -> "Fit":
        """For a factor model: the same fit with its factors turned, so that each column loads on few.

        Args:
            normalise: give every column an equal say, as Kaiser did. The turn is then free of their units.
        """
        model = self._model_of(Factorial, "varimax is for lm.FactorAnalysis and lm.PPCA.")
        params, statistics = model._turned(self.params, self._statistics, bool(normalise))
        return self._replace(params=params, _statistics=statistics)

    def abilities(self, x: Any) -> Abilities:
        """For an item response model: each row's posterior `mean` ability, and its `standard_error`."""
        self._model_of(ItemResponse, "abilities are for lm.ItemResponse; use posterior.")
        return as_abilities(self.posterior(x))

    def item_information(self, abilities: Any) -> Float[Array, "n d"]:
        """For an item response model: each item's Fisher information at each of n abilities."""
        model = self._model_of(ItemResponse, "item_information is for lm.ItemResponse.")
        return model.item_information(self.params, abilities)

    def perplexity(self, x: Any) -> Float[Array, ""]:
        """For LDA: exp(-total log_prob / total words). Lower is better."""
        return self._model_of(LDA, "perplexity is for lm.LDA; use log_prob.").perplexity(self.params, x)

    def top_words(self, n: int = 10, vocabulary: Any = None) -> list[list[Any]]:
        """For LDA: each topic's n likeliest words, from `vocabulary`, a frame's columns, or as positions."""
        return self._model_of(LDA, "top_words is for lm.LDA.").top_words(self.params, n, vocabulary)

    def decode(self, z: Any) -> Float[Array, "rows d"]:
        """For a VAE: the mean of each cell, given the latent variable. `posterior` and `predict` encode."""
        return self._model_of(VAE, "decode is for lm.VAE.").decode(self.params, z)

    def mean_params(self) -> Any:
        """For a variational fit: the posterior mean, as parameters of the plain model `fit.model.model`."""
        return self._variational("mean_params").mean_params(self.params)

    def sample_params(self, key: Array, n: int) -> Any:
        """For a variational fit: `n` draws of the plain model's parameters, with a leading axis."""
        return self._variational("sample_params").sample_params(key, self.params, n)

    def credible_intervals(self, level: float = 0.95, *, draws: int = 10_000) -> tuple[Any, Any]:
        """For a variational fit: the lower and upper ends of each parameter's central interval."""
        return self._variational("credible_intervals").credible_intervals(self.params, level, draws=draws)

    def prune(self, drop_below: float | None = None) -> "Fit":
        """For a variational fit: the same fit without its unused components, and so with a smaller k.

        The others are numbered afresh, in their order. `objective` and the record of the run are still
        those of the whole fit.

        Args:
            drop_below: also drop the components that hold under this share of the rows. The largest stays.
        """
        self._variational("prune")
        if is_traced(self):
            raise TypeError(
                "prune changes shapes, so it cannot be traced; mask by diagnostics.inactive instead."
            )
        diagnostics = to_host(self.diagnostics)
        counts, share = (
            diagnostics.effective_counts,
            checked_setting(drop_below or 0, "drop_below", above=None),
        )
        if not 0 <= share < 1:
            raise ValueError(
                f"drop_below is a share of the rows, and must be from 0 to under 1, not {share:g}."
            )
        index = np.flatnonzero(~diagnostics.inactive & (counts >= min(share * counts.sum(), counts.max())))
        return jax.device_put(self._of_components(index))

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if is_traced(leaves) or not all(hasattr(leaf, "__array__") for leaf in leaves):
            return f"Fit of {self.model} (abstract)"
        return summarise_fit(self, self._n_columns, self._total_weight, self._column_names)

    @property
    def _n_free(self) -> Float[Array, ""]:
        return namespace(self.objective).asarray(self.n_parameters, self.objective.dtype)

    def _of_components(self, index: Any) -> "Fit":
        """Some of the components, in this order and in NumPy arrays."""
        fit = to_host(self)
        model, params = fit.model._kept(fit.params, index, fit.diagnostics.effective_counts[index])
        diagnostics = fit.diagnostics._of_components(index)
        statistics = fit.model._statistics_of(fit._statistics, index)
        return fit._replace(model=model, params=params, diagnostics=diagnostics, _statistics=statistics)

    def _count(self) -> Any:
        counts = self.model._parameter_counts(to_host(self.params), self._n_columns)
        total = sum(count for path, count in counts.items() if path.rstrip(".") not in self._fixed)
        total = total - self.model._n_redundant(self._fixed)
        return total if is_traced(total) or np.ndim(total) else int(total)

    def _in_chunks(self, member: str, x: Any, lengths: Any, covariates: Any) -> Any:
        # JAX takes a function for a leaf, but not an iterator.
        given = self, member, (lambda: x) if isinstance(x, Iterator) else x, lengths, covariates
        return apart_from_context(lambda given: Fit._where_they_are(*given), given)

    def _where_they_are(self, member: str, x: Any, lengths: Any, covariates: Any) -> Any:
        if self.model._reads_x:
            self._require_single()
            self.model._check_covariates_given(covariates)
            if lengths is not None or not hasattr(self.model, member):
                raise ValueError(
                    f"{self.model} has no {'lengths' if hasattr(self.model, member) else member}."
                )
            return getattr(self.model, member)(self.params, x)
        derived: dict[str, Score] = {"entropy": self._entropy, "impute": self._imputed}
        score = derived.get(member) or partial(self._score, member)
        is_sequential = self.model._is_sequential
        if is_streamed(x, is_sequential) and not is_tracing(self):
            self.model._end_to_end(None, lengths)
            return score_streamed(score, Source(x, is_sequential, self._column_names), lengths, covariates)
        if not is_sharded(x) or is_tracing(self):
            return score(x, lengths, covariates)
        if not is_sequential and lengths is None:
            return score_sharded(score, x, covariates)
        source = Source(row_shards(x), is_sequential, is_streamed=False)
        return score_streamed(
            score, source, source.lengths_of_whole() if lengths is None else lengths, covariates
        )

    def _entropy(self, x: Any, lengths: Any, covariates: Any) -> Array:
        return jax.scipy.special.entr(self._score("posterior", x, lengths, covariates)).sum(1)

    def _imputed(self, x: Any, lengths: Any, covariates: Any) -> Any:
        x, lengths = self.model._end_to_end(x, lengths)
        filled, names = self._score("impute", x, lengths, covariates), column_names(x)
        given = numeric_array(x, "x", names)
        filled = filled if isinstance(given, jax.Array) else to_host(filled)
        if names and self._column_names and is_matched_by_name(names, self._column_names):
            if extra := [name for name in names if name not in self._column_names]:
                raise ValueError(
                    f"x has the column {extra[0]!r}, which the model cannot impute; leave it out."
                )
            filled = filled[:, np.array([self._column_names.index(name) for name in names])]
        dtype = np.result_type(given.dtype, filled.dtype) if isinstance(filled, np.ndarray) else filled.dtype
        return namespace(filled).where(given != given, filled.reshape(given.shape), given.astype(dtype))

    def _score(self, member: str, x: Any, lengths: Any, covariates: Any) -> Any:
        self._require_single()
        method, (matrix, options) = getattr(self.model, member), self._checked_steps(x, lengths, covariates)
        if self.model._is_sequential:
            return method(self.params, matrix, **options)
        rows, covariates = len(matrix), options["covariates"]
        if is_traced((matrix, covariates)) or bucket(rows) == rows:
            return method(self.params, matrix, covariates=covariates)
        if covariates is not None:
            covariates = pad_rows(
                self.model._checked_covariates(covariates, rows, None), bucket(rows), "edge"
            )
        return take(
            method(self.params, pad_rows(matrix, bucket(rows), "edge"), covariates=covariates), slice(rows)
        )

    def _checked_steps(self, x: Any, lengths: Any, covariates: Any) -> tuple[Any, dict[str, Any]]:
        if self.model._is_sequential:
            x = with_columns(x, self._column_names, "x")
            covariates = with_columns(covariates, self._covariate_names, "covariates")
        x, lengths = self.model._end_to_end(x, lengths)
        matrix, covariates = self._checked_rows(x), alongside(covariates, lengths, "covariates")
        return matrix, {"lengths": lengths, "covariates": self._checked_covariates(covariates, matrix)}

    def _checked_rows(self, x: Any) -> Any:
        return scoring_matrix(x, self.objective.dtype, self._n_columns, self._column_names, self.model._rules)

    def _checked_covariates(self, covariates: Any, x: Any = None) -> Any:
        """Those of a missing step of `x` may be missing too."""
        self.model._check_covariates_given(covariates)
        if covariates is None:
            return None
        width = self.model._n_covariates(self.params)
        is_known = self.model._is_sequential and x is not None and not is_traced(x)
        present = (np.asarray(x) == np.asarray(x)).any(1) if is_known else None
        return scoring_matrix(covariates, self.objective.dtype, width, self._covariate_names, present=present)

    def _mixture(self, member: str) -> Mixture:
        self._require_single()
        self.model._require_likelihood(member)
        self.model._require_point_estimate(member)
        return self._model_of(Mixture, f"{member} is for a mixture; use impute, or for sequences forecast.")

    def _sequential(self, member: str) -> Sequential:
        return self._model_of(Sequential, f"{member} is for a model of sequences, such as lm.HMM.")

    def _variational(self, member: str) -> Variational:
        return self._model_of(
            Variational, f"{member} needs a posterior over the parameters; fit lm.Variational(model)."
        )

    def _model_of(self, kind: Any, refusal: str) -> Any:
        self._require_single()
        if not isinstance(self.model, kind):
            raise ValueError(refusal)
        return self.model

    def _require_single(self) -> None:
        if self.objective.ndim:
            raise ValueError(
                f"this Fit is a batch of shape {self.objective.shape}; call its methods under jax.vmap, "
                "or take one fit with jax.tree.map(lambda leaf: leaf[i], fits)."
            )
