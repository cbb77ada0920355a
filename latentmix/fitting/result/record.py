"""The result of a fit."""

from collections.abc import Hashable, Mapping
from typing import Any, cast, final

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.frames.header import Unknown
from latentmix.data.frames.reading import coded_cell
from latentmix.data.input.groups import Groups, lengths_or_groups, with_unit_weights
from latentmix.data.input.new_frames import frame_like
from latentmix.data.input.new_rows import NewData
from latentmix.data.input.parameters import checked_setting
from latentmix.data.input.weights import Weighting
from latentmix.fitting.online.update import updated
from latentmix.fitting.result.scoring import FitScoring
from latentmix.fitting.result.summary import fit_as_html, fit_as_text
from latentmix.fitting.result.unfitted import unfitted_fields
from latentmix.models.autoencoder.model import VAE
from latentmix.models.base.abilities import supported
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.input import joined_sequences, with_headers
from latentmix.models.base.model import fitted_headers, n_parameters, require_point_estimate
from latentmix.models.base.sequential import as_step, for_new_data
from latentmix.models.factors.model import FactorModel
from latentmix.models.items.model import Abilities, ItemResponse, as_abilities
from latentmix.models.mixture.base import MixtureParams, group_counts
from latentmix.models.mixture.model import Mixture, MixtureMoments, given_row
from latentmix.models.topics.model import LDA
from latentmix.models.variational import Variational
from latentmix.numerics.batching import is_traced, namespace, take, to_host
from latentmix.numerics.blocks import streamed_rows
from latentmix.numerics.precision import in_own_precision, on_device, with_methods_in_own_precision
from latentmix.numerics.programs.forks import check_not_forked
from latentmix.numerics.pytree import static
from latentmix.parameters.fixed import Fixed


@final
@with_methods_in_own_precision
class Fit(FitScoring, repr=False, eq=False):
    """A fitted model, as returned by `fit`. It is a pytree.

    The methods check their input, then call the model's pure method of the same name. They take
    arrays, lists, data frames, and records such as a dict for one row. If the fit and the new data both
    have column names, columns are matched by name, and categories by value. A category that the fit lacks
    is an error, or with `unknown="missing"` a missing cell. Those that score rows also take data that is
    streamed or sharded, as `fit` does.

    For a model of sequences they start each sequence from a wider distribution than the one in `params`:
    the fitted first state, mixed with one more sequence's worth of the states that the training data
    visited. A first state that was fixed, or a probability that was zero in `init`, stays as it is.

    A sequence continues from a `belief`, the filtered state at the step before `x`. With `return_belief=True`
    a method gives a pair: its result, and the belief at the end of `x`.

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

    trace: Float[Array, "max_iter"]
    n_iter: Int[Array, ""]
    converged: Bool[Array, ""]
    restart_objectives: Float[Array, "restarts"]
    diagnostics: Diagnostics
    _log_likelihood: Float[Array, ""]
    _total_weight: Float[Array, ""]
    """In rows, as are the statistics."""
    _weighting: Weighting
    _statistics: Any
    """Of all the rows so far, about `params`. It is None in a fit that was made from parameters."""
    _is_updated: Bool[Array, ""]
    _fixed: Fixed = static()
    _online: Any = None
    """What else `update` carries from one call to the next: an `online.Memory`."""

    @classmethod
    def from_params(cls, model: Any, params: Any, *, columns: Any = None) -> "Fit":
        """A fit that scores, samples and saves with parameters from elsewhere, and has seen no rows.

        Its `objective` is NaN. For a likelihood or for updates, use `lm.fit` with `init=params`.

        Args:
            model: the model.
            params: its parameters.
            columns: the names of the columns, by which data frames are matched, or their number.
                It is needed only where the parameters do not show the number, as a user's own do not.

        Example:
            >>> import latentmix as lm
            >>> lm.Fit.from_params(lm.KMeans(2), lm.KMeansParams([[0.0], [10.0]])).predict([1, 8]).tolist()
            [0, 1]
        """
        return on_device(cls(**unfitted_fields(model, params, columns)))

    @property
    def log_likelihood(self) -> Float[Array, ""]:
        """The weighted total over the rows, with every constant included and no prior."""
        supported(self.model._density, "log_likelihood")
        require_point_estimate(self.model, "log_likelihood")
        self._require_data("log_likelihood")
        if not is_traced(self._is_updated) and np.asarray(self._is_updated).any():
            raise ValueError(
                "an updated fit has no log_likelihood, as its earlier rows were not scored at its "
                "latest parameters; use fit.log_prob(x).sum()."
            )
        return self._log_likelihood

    @property
    def n_parameters(self) -> Any:
        """The number of free parameters: an int, or an array if it depends on a batched or traced fit."""
        require_point_estimate(self.model, "n_parameters")
        self._require_data("n_parameters")
        return self._count()

    @property
    def aic(self) -> Float[Array, ""]:
        """-2 log_likelihood + 2 n_parameters, without any `spurious_gain`. Lower is better."""
        supported(self.model._density, "aic")
        require_point_estimate(self.model, "aic")
        return -2 * self._log_likelihood_for_criteria + 2 * self._n_free

    @property
    def bic(self) -> Float[Array, ""]:
        """-2 log_likelihood + n_parameters log(rows), without any `spurious_gain`. Lower is better.

        For a mixture of groups, it is the groups that are counted.
        """
        supported(self.model._density, "bic")
        require_point_estimate(self.model, "bic")
        deviance = -2 * self._log_likelihood_for_criteria
        return deviance + self._n_free * namespace(self._sample_size).log(self._sample_size)

    @property
    def n_best_starts(self) -> Int[Array, ""]:
        """How many starts ended as high as the winner, which is one of them."""
        return self.diagnostics.restart_reached.sum(-1)

    def sample(self, key: Array, n: int, *, covariates: Any = None, frame: Any = None) -> tuple[Any, Array]:
        """Draw `n` rows, or a sequence of `n` steps, with their latent variables.

        Args:
            key: a JAX PRNG key.
            n: the number of rows.
            covariates: n rows of them, for a regression.
            frame: to get the rows as a data frame, with categories by their values. A frame, such as the one
                that was fitted, gives its library, its order of columns and its types, so that a column of
                integers is rounded. "pandas", "polars" or "pyarrow" gives them in the order of `columns`.
        """
        self._require_single()
        rows, latent = with_headers(self.model, None).sample(
            key, self._scoring_params, n, covariates=self._checked_covariates(covariates)
        )
        return rows if frame is None else frame_like(frame, np.asarray(rows), self._wanted), latent

    def update(
        self,
        x: Any,
        *,
        weights: Any = None,
        lengths: Any = None,
        groups: Any = None,
        labels: Any = None,
        covariates: Any = None,
        forget: Any = 0.0,
        unknown: Unknown = "error",
        belief: Any = None,
        return_belief: bool = False,
    ) -> Any:
        """A new fit that also counts these rows or sequences, by one step of online EM.

        The earlier rows are not needed. In the result, `objective` is that of the new rows before the step,
        without any prior; `log_likelihood`, `aic` and `bic` raise; and `trace` is still the first fit's.

        Args:
            x, weights, lengths, groups, labels, covariates: as for `fit`, in memory. Weights are read as
                the first fit read its own, and on the same scale. Without them, each row counts as one.
            forget: the share by which the weight of all earlier rows is lowered first, to follow a drift.
            unknown: as for the other methods.
            belief: for sequences that continue. The move into their first step then counts as a transition.
            return_belief: whether to give a pair: the new fit, and its belief at the end of `x`.
        """
        lengths, weights = with_unit_weights(x, lengths, groups, weights)
        self._require_single()
        if belief is not None or return_belief:
            self._sequential("belief")
        new = NewData(x, lengths, covariates, unknown)
        fit = updated(self, new, weights, labels, forget, belief)
        return (fit, fit._continuing("filter", new, belief, True)[1]) if return_belief else fit

    def filter(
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
        """For sequences: the state at each step given that step and those before it."""
        lengths = lengths_or_groups(x, lengths, groups)
        self._sequential("filter")
        return self._continuing("filter", NewData(x, lengths, covariates, unknown), belief, return_belief)

    def filter_step(
        self, belief: Any, x: Any, *, covariates: Any = None, unknown: Unknown = "error"
    ) -> tuple[Any, Float[Array, ""]]:
        """For sequences: the belief after one more step, from None at first, and that step's log-density."""
        model, row = self._sequential("filter_step"), self._checked_rows(as_step(x, "x"), unknown)
        covariates = self._checked_covariates(as_step(covariates, "covariates"), row)
        params = self._scoring_params if belief is None else self.params
        return model.filter_step(params, belief, row, covariates=covariates)

    def sample_posterior(
        self, key: Array, x: Any, n: int, *, lengths: Any = None, groups: Any = None, covariates: Any = None
    ) -> Array:
        """For sequences: `n` paths of the state, drawn given the observations."""
        lengths = lengths_or_groups(x, lengths, groups)
        model = self._sequential("sample_posterior")
        matrix, options = self._checked_steps(x, lengths, covariates)
        return model.sample_posterior(key, self._scoring_params, matrix, n, **options)

    def forecast(
        self,
        x: Any,
        steps: int,
        *,
        lengths: Any = None,
        groups: Any = None,
        covariates: Any = None,
        future_covariates: Any = None,
        unknown: Unknown = "error",
        belief: Any = None,
        return_belief: bool = False,
    ) -> Any:
        """For sequences: the `latent` states, and the `mean` and `covariance`, of the steps after `x`.

        With a `belief`, `x` may be None, to forecast from that alone. `future_covariates` has `steps` rows
        for each sequence, end to end.
        """
        lengths = lengths_or_groups(x, lengths, groups)
        new = NewData(x, lengths, covariates, unknown)
        future = None if future_covariates is None else self._checked_covariates(future_covariates)
        return self._continuing("forecast", new, belief, return_belief, steps, future_covariates=future)

    def conditional(
        self, given: Mapping[Hashable, Any], *, covariates: Any = None
    ) -> tuple[Mixture, MixtureParams]:
        """The mixture of the other columns, in their order, when some are known: a model and its parameters.

        Args:
            given: from a column's name or position to its value.
            covariates: one row of them, for a regression.
        """
        model = self._mixture("conditional")
        if isinstance(given, Mapping) and self._header is not None:
            given = dict(coded_cell(self._header, column, value) for column, value in given.items())
        self._checked_rows(given_row(given, self._n_columns))
        return model.conditional(
            self.params, cast(Any, given), covariates=self._checked_covariates(covariates)
        )

    def moments(self) -> MixtureMoments:
        """A row's `mean` and `covariance`, and the parts of that `within` and `between` the components."""
        return self._mixture("moments").moments(self.params)

    def varimax(self, *, normalize: bool = True) -> "Fit":
        """For a factor model: the same fit with its factors turned, so that each column loads on few.

        Args:
            normalize: give every column an equal say, as Kaiser did. The turn is then free of their units.
        """
        model = self._model_of(FactorModel, "varimax is for lm.FactorAnalysis and lm.PPCA.")
        params, statistics = model._turned(self.params, self._statistics, bool(normalize))
        return self._replace(params=params)._with_statistics(statistics)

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
        counts = diagnostics.effective_counts
        share = checked_setting(drop_below or 0, "drop_below", above=None)
        if not 0 <= share < 1:
            raise ValueError(
                f"drop_below is a share of the rows, and must be from 0 to under 1, not {share:g}."
            )
        index = np.flatnonzero(~diagnostics.inactive & (counts >= min(share * counts.sum(), counts.max())))
        return jax.device_put(self._of_components(index))

    def __repr__(self) -> str:
        return fit_as_text(self)

    def _repr_html_(self) -> str:
        return fit_as_html(self)

    @property
    def _scoring_params(self) -> Any:
        if self._statistics is None:
            return self.params
        return for_new_data(self.model, self.params, self._statistics, self._fixed)

    @property
    def _log_likelihood_for_criteria(self) -> Float[Array, ""]:
        """With the weights in rows, and without what floors give."""
        check_not_forked()
        return (self.log_likelihood - self.diagnostics._total_spurious_gain) * self._weighting.scale

    def _log_prob_for_criteria(self, x: Any, **options: Any) -> np.ndarray:
        return np.asarray(self.log_prob(x, **options), float) - self._spurious_gains(x, **options)

    def _spurious_gains(self, x: Any, *, lengths: Any = None, covariates: Any = None) -> Any:
        """The part of each row's or sequence's `log_prob` that it owes to a floor or to chance."""
        gains = np.asarray(self.diagnostics.spurious_gain, float)
        if not gains.any():
            return 0.0
        matrix, options = self._checked_steps(x, lengths, covariates)
        is_sequential = self.model._inputs.is_sequential
        if (self.model._components and is_sequential) or isinstance(lengths, Groups):
            gains = np.asarray(self.posterior(x, lengths=lengths, covariates=covariates)) @ gains
        elif self.model._components:
            # In pieces, as rows by components may not fit in memory.
            size = streamed_rows(len(gains))
            cut = (
                take((matrix, options), slice(first, first + size)) for first in range(0, len(matrix), size)
            )
            gains = np.concatenate([np.asarray(self.posterior(rows, **own)) @ gains for rows, own in cut])
        gains = np.where(np.isnan(matrix).all(1), 0, gains)
        if isinstance(lengths, Groups):
            return np.bincount(lengths.of_rows, gains)
        if not is_sequential:
            return gains
        lengths = np.asarray([len(matrix)] if options["lengths"] is None else options["lengths"])
        return np.add.reduceat(gains, np.cumsum(lengths) - lengths)

    @property
    def _sample_size(self) -> Float[Array, ""]:
        """The weight of the rows, or for a mixture of groups that of the groups."""
        counts = group_counts(self._statistics)
        return self._total_weight if counts is None else to_host(counts).sum(-1)

    def _check_grouped_alike(self, lengths: Any) -> None:
        """Statistics of groups and of single rows do not add up, nor do their likelihoods compare."""
        if self._statistics is None or self.model._inputs.is_sequential:
            return
        if (group_counts(self._statistics) is None) == isinstance(lengths, Groups):
            joined_sequences(self.model, None, lengths)
            had, remedy = (
                ("without", "leave them out") if lengths else ("with", "pass these rows' groups too")
            )
            raise ValueError(f"this mixture was fitted {had} groups; {remedy}.")

    @property
    def _n_free(self) -> Float[Array, ""]:
        return namespace(self.objective).asarray(self.n_parameters, self.objective.dtype)

    @in_own_precision
    def _of_components(self, index: Any) -> "Fit":
        """Some of the components, in this order and in NumPy arrays."""
        fit = to_host(self)
        counts = group_counts(fit._statistics)
        counts = (fit.diagnostics.effective_counts * fit._weighting.scale if counts is None else counts)[
            index
        ]
        model, params = supported(fit.model._components).subset(fit.params, index, counts)
        diagnostics = fit.diagnostics._of_components(index)
        statistics = supported(fit.model._components).statistics_of(fit._statistics, index)
        if fit.classes is not None:
            classes = tuple(fit.classes[number] for number in index)
            fit = fit._replace(_classes=classes)
            model = with_headers(model, fitted_headers(model)._replace(classes=classes))
        return fit._replace(model=model, params=params, diagnostics=diagnostics)._with_statistics(statistics)

    def _with_statistics(self, statistics: Any) -> "Fit":
        online = self._online and self._online.restarted(self.params, statistics)
        return self._replace(_statistics=statistics, _online=online)

    def _count(self) -> Any:
        total = n_parameters(self.model, to_host(self.params), self._fixed, np.shape(self.objective))
        return total if is_traced(total) or np.ndim(total) else int(total)

    def _require_data(self, member: str) -> None:
        if self._statistics is None:
            raise ValueError(
                f"{member} needs a fit that has seen rows, and this one was made from parameters; "
                "use lm.fit(key, model, x, init=params)."
            )

    def _mixture(self, member: str) -> Mixture:
        self._require_single()
        supported(self.model._density, member)
        require_point_estimate(self.model, member)
        return self._model_of(Mixture, f"{member} is for a mixture; use impute, or for sequences forecast.")

    def _variational(self, member: str) -> Variational:
        return self._model_of(
            Variational, f"{member} needs a posterior over the parameters; fit lm.Variational(model)."
        )

    def _model_of(self, kind: Any, refusal: str) -> Any:
        self._require_single()
        if not isinstance(self.model, kind):
            raise ValueError(refusal)
        return self.model
