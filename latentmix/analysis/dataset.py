"""Data that is checked once, then refitted in parts or simulated again."""

from typing import Any, NamedTuple

import jax
import numpy as np

from latentmix.analysis.arguments import check_concrete, check_fit
from latentmix.data.frames.absent import without_absent_categories
from latentmix.data.frames.header import Header, Names, column_label, named, names_of, recoded
from latentmix.data.frames.levels import Classes, coded_labels
from latentmix.data.frames.reading import check_aligned
from latentmix.data.input.arrays import cast, read, read_for, working_dtype
from latentmix.data.input.covariates import read_covariates
from latentmix.data.input.groups import Groups, in_units
from latentmix.data.input.labels import checked_labels
from latentmix.data.input.sequences import alongside, checked_lengths, labels_end_to_end, with_columns
from latentmix.data.input.weights import (
    UNWEIGHTED,
    WeightingChoice,
    WeightSums,
    checked_weights,
    valid_weights,
)
from latentmix.families.base import Measure
from latentmix.families.covariates import names_used_by
from latentmix.fitting.result.record import Fit
from latentmix.models.base.abilities import supported
from latentmix.models.base.input import joined_sequences
from latentmix.models.base.model import Model, check_covariates_given, covariates_for, takes_levels
from latentmix.numerics.batching import take
from latentmix.numerics.pytree import listed

FEWEST_SEQUENCES = 20
"""Resampling fewer says too little of how sequences vary."""
_MOST_CELLS = 2**28

# How far under the median a held-out row can score: these nats, plus this many interquartile ranges.
_MOST_NATS_LOST, _MOST_RANGES_LOST = 50, 10


class Dataset(NamedTuple):
    """NumPy arrays. A *unit* is what is independent: a row, or a sequence."""

    x: np.ndarray
    weights: np.ndarray
    """Of the units."""
    lengths: np.ndarray | None
    covariates: np.ndarray | None
    labels: np.ndarray | None = None
    header: Header | None = None
    covariate_header: Header | None = None
    is_relative: bool = False
    """Whether the weights are relative, or else counts."""
    are_groups: bool | None = None
    """Whether the `lengths` are those of a mixture's groups."""
    classes: Classes = None

    @classmethod
    def of(
        cls,
        models: list[Model],
        x: Any,
        weights: Any,
        lengths: Any,
        covariates: Any,
        weighting: Any = "auto",
        fitted: Header | None = None,
    ) -> "Dataset":
        """For models that all take rows, or all sequences. Some may do without the covariates.

        The rows of each group are brought together. The covariates get the codes of any `fitted` header.
        """
        x, weights, lengths, covariates = map(listed, (x, weights, lengths, covariates))
        check_concrete(models, x, weights, lengths, covariates)
        check_aligned(x, weights=weights, covariates=covariates)
        for model in models:
            check_refittable(model)
        if len({model._inputs.is_sequential for model in models}) > 1:
            raise ValueError(
                "models of independent rows and of sequences read x differently, so their scores do not "
                "compare; use a separate call for each kind."
            )
        model = max(
            models, key=lambda model: (model._inputs.uses_covariates, model._inputs.allows_covariates)
        )
        x, lengths = joined_sequences(model, with_columns(x, _shared_names(models), "x"), lengths)
        matrix, header = read(x)
        groups = lengths if isinstance(lengths, Groups) else None
        if model._inputs.is_sequential or groups:
            lengths = checked_lengths(lengths, len(matrix))
            covariates = alongside(covariates, groups or lengths, "covariates")
        check_covariates_given(model, covariates)
        covariates, covariate_header = _shared_covariates(models, covariates, fitted)
        if covariates is not None:
            covariates_for(model, covariates, len(matrix), None)
        matrix, covariates = in_units(groups, (matrix, covariates))
        n_units, unit = (
            (len(matrix), "row") if lengths is None else (len(lengths), "group" if groups else "sequence")
        )
        sums = UNWEIGHTED if weights is None else WeightSums.of(valid_weights(weights, n_units, unit))
        weights = checked_weights(weights, n_units, working_dtype(matrix), unit)
        if header is not None:
            present = weights > 0 if lengths is None else np.repeat(weights > 0, lengths)
            matrix, header = without_absent_categories(matrix, header, present)
        arrays = jax.tree.map(np.asarray, (matrix, weights, lengths, covariates))
        is_relative = bool(sums.weighting(weighting, weights.dtype).is_relative)
        return cls(*arrays)._replace(
            header=header,
            covariate_header=covariate_header,
            is_relative=is_relative,
            are_groups=(bool(groups) and not model._inputs.is_sequential) or None,
        )

    @classmethod
    def for_fit(
        cls, fit: Fit, x: Any, weights: Any, lengths: Any, covariates: Any, labels: Any = None
    ) -> "Dataset":
        """With the fit's columns, and with values that it can score even in rows of weight zero."""
        check_fit(fit)
        check_aligned(x, labels=labels)
        covariates = with_columns(covariates, names_of(fit._covariate_header), "covariates")
        data = cls.of(
            [fit.model],
            with_columns(x, fit.columns, "x"),
            weights,
            lengths,
            covariates,
            fitted=fit._covariate_header,
        )
        present = data.row_weights > 0
        x, covariates = take(
            (data.x, data.covariates), np.where(present, np.arange(len(present)), present.argmax())
        )
        x = recoded(x, data.header, fit._header, "x")
        fit._checked_steps(x, data.units, covariates)
        if labels is not None:
            supported(fit.model._components, "labels")
            data = data.labelled(labels, lengths, fit.model._n_components, fit._classes)
        dtype = fit.objective.dtype
        data = cls(
            cast(x, dtype),
            cast(data.weights, dtype),
            data.lengths,
            covariates,
            data.labels,
            are_groups=data.are_groups,
        )
        return data._replace(is_relative=weights is not None and bool(fit._weighting.is_relative))

    def labelled(self, labels: Any, lengths: Any, k: int, classes: Classes = None) -> "Dataset":
        """With labels that are in the order of the rows as they were given, with those `lengths`."""
        labels, classes = coded_labels(labels_end_to_end(labels), k, classes)
        groups = lengths if isinstance(lengths, Groups) else None
        weights = self.row_weights[groups.places] if groups else self.row_weights
        labels = checked_labels(alongside(labels, groups or self.lengths, "labels"), weights, k)
        return self._replace(labels=in_units(groups, np.asarray(labels)), classes=classes)

    def for_model(self, model: Model) -> "Dataset":
        """With the columns and codes that a fit of this model has."""
        matrix, header = read_for(named(self.x, self.header), model._inputs.takes, model._inputs.column_names)
        return self._replace(
            x=matrix, header=header, covariates=self.covariates if model._inputs.takes_covariates else None
        )

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of a fit's methods."""
        return {"lengths": self.units, "covariates": self.covariates}

    @property
    def units(self) -> Any:
        """What is passed as `lengths`."""
        return Groups.end_to_end(self.lengths) if self.are_groups else self.lengths

    @property
    def named(self) -> tuple[Any, Any]:
        """`x` and the covariates, with any names that they came with."""
        return named(self.x, self.header), named(self.covariates, self.covariate_header)

    @property
    def named_labels(self) -> Any:
        if self.labels is None or self.classes is None:
            return self.labels
        codes = np.where(self.labels < 0, np.nan, self.labels)[:, None]
        return named(codes, Header(("labels",), (self.classes,), (False,)))

    @property
    def total_weight(self) -> float:
        return float(self.row_weights[~np.isnan(self.x).all(1)].sum(dtype=float))

    @property
    def row_weights(self) -> np.ndarray:
        return self.weights if self.lengths is None else np.repeat(self.weights, self.lengths)

    @property
    def has_few_sequences(self) -> bool:
        return self.lengths is not None and int(np.count_nonzero(self.weights)) < FEWEST_SEQUENCES

    @property
    def are_frequencies(self) -> bool:
        return not self.is_relative and bool((self.weights == np.round(self.weights)).all())

    @property
    def weighting(self) -> WeightingChoice:
        return "relative" if self.is_relative else "counts"

    def log_likelihood(self, fit: Fit) -> float:
        """The weighted total, in float64."""
        return self._total(np.asarray(fit.log_prob(self.x, **self.options), float))

    def earned_log_likelihood(self, fit: Fit) -> float:
        """The same, without any `spurious_gain`."""
        return self._total(fit._log_prob_for_criteria(self.x, **self.options))

    def held_out_log_likelihood(self, fit: Fit) -> float:
        """The same, with a bound on what one independent row can cost, so that an outlier decides nothing."""
        scores = fit._log_prob_for_criteria(self.x, **self.options)
        if self.lengths is not None:
            return self._total(scores)
        lower, median, upper = np.quantile(scores[self.weights > 0], [0.25, 0.5, 0.75], method="nearest")
        if not np.isfinite(lower):
            return self._total(scores)
        return self._total(np.maximum(scores, median - _MOST_NATS_LOST - _MOST_RANGES_LOST * (upper - lower)))

    def _total(self, scores: np.ndarray) -> float:
        present = self.weights > 0
        return float(self.weights[present] @ scores[present])

    def present(self) -> "Dataset":
        """Without the units of weight zero, which may hold anything."""
        return self if self.weights.all() else self._taken(np.flatnonzero(self.weights))

    def thinned(self, rows: int) -> "Dataset":
        """About this many rows at most, in whole units drawn by weight. Every call draws the same."""
        data = self.present()
        if len(data.x) <= rows:
            return data
        shares, n = data.weights.astype(float), max(len(data.weights) * rows // len(data.x), 1)
        drawn = np.random.default_rng(0).choice(
            len(shares), n, replace=bool(np.ptp(shares)), p=shares / shares.sum()
        )
        return data._taken(drawn)._replace(weights=np.ones(n, data.weights.dtype))

    def unweighted(self, purpose: str) -> "Dataset":
        """With each unit as often as its weight says."""
        if not self.are_frequencies or self.row_weights.sum(dtype=float) * self.x.shape[1] > _MOST_CELLS:
            raise ValueError(
                f"{purpose} simulates a row for each unit of weight, so weights must be whole counts, "
                f"for at most {_MOST_CELLS:,} cells in all; leave them out."
            )
        repeated = self._taken(np.repeat(np.arange(len(self.weights)), self.weights.astype(int)))
        return repeated._replace(weights=np.ones_like(repeated.weights))

    def padded(self, rows: int) -> "Dataset":
        """Independent rows, followed by copies of weight zero."""
        extra = rows - len(self.x)
        copied = self._taken(
            np.pad(np.arange(len(self.x)), (0, extra), constant_values=self.weights.argmax())
        )
        return copied._replace(weights=np.pad(self.weights, (0, extra)))

    def resampled_weights(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """(n, units). Counts are resampled as the units that they stand for."""
        draws = (self.weights > 0 if self.is_relative else self.weights).astype(float)
        counts = rng.multinomial(max(round(draws.sum()), 1), draws / draws.sum(), n)
        return (counts * self.weights if self.is_relative else counts).astype(self.weights.dtype)

    def _taken(self, units: np.ndarray) -> "Dataset":
        rows, lengths = units, None
        if self.lengths is not None:
            lengths = self.lengths[units]
            shifts = np.cumsum(self.lengths)[units] - np.cumsum(lengths)
            rows = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
        x, covariates, labels = take((self.x, self.covariates, self.labels), rows)
        return self._replace(
            x=x, weights=self.weights[units], lengths=lengths, covariates=covariates, labels=labels
        )


def check_refittable(model: Model) -> None:
    if model._inputs.documents:
        raise ValueError(
            f"{model} is not supported by model selection or resampling; "
            "fit each model with lm.fit, and compare their perplexity on held-out documents."
        )


def on_same_steps(models: list[Any]) -> list[Model]:
    """Autoregressions that all condition on as many first steps as any, so that their likelihoods compare."""
    lags = [model._inputs.lags for model in models]
    if any(lags) and not all(lags):
        raise ValueError(
            f"an Autoregression is conditional on its first {max(lags)} step(s), and {models[lags.index(0)]} "
            "is not, so their scores do not compare; fit that one without those steps, and compare the bic."
        )
    return [
        model if own == max(lags) else model._replace(family=model.family._replace(hold_back=max(lags)))
        for model, own in zip(models, lags, strict=True)
    ]


def check_comparable(models: list[Model], data: Dataset) -> None:
    """A density changes with the column's units, so it can be above or below any probability."""
    for other in (model for model in models if model._objective.n_diffuse != models[0]._objective.n_diffuse):
        raise ValueError(
            f"the first states of {models[0]} and {other} have different numbers of diffuse entries, so "
            "their likelihoods are of different steps and do not compare; score both on later steps, by "
            'log_prob with the belief from earlier ones, or give both initial="free".'
        )
    first: dict[str, tuple[Measure, Model]] = {}
    for model in models:
        own = data.for_model(model)
        for index, measure in enumerate(model._inputs.measures(own.x.shape[1])):
            if measure is Measure.UNKNOWN:
                continue
            column = column_label(index, own.header)
            expected, other = first.setdefault(column, (measure, model))
            if measure is not expected:
                raise ValueError(
                    f"for {column}, {other} gives {expected.value} and {model} gives {measure.value}, "
                    "so their scores do not compare; use a separate call for each kind of model."
                )


def _shared_covariates(
    models: list[Model], covariates: Any, fitted: Header | None
) -> tuple[Any, Header | None]:
    """Those that any of the models uses."""
    users = [model for model in models if model._inputs.takes_covariates]
    has_levels = all(map(takes_levels, users))
    are_named = has_levels and all(model._inputs.uses_covariates for model in users)
    return read_covariates(covariates, names_used_by(users) if are_named else None, has_levels, fitted)


def _shared_names(models: list[Model]) -> Names:
    choices = [model._inputs.column_names for model in models if model._inputs.column_names]
    if len(set(map(frozenset, choices))) > 1:
        raise ValueError("the models name different columns, so their scores do not compare; name the same.")
    return next(iter(choices), None)
