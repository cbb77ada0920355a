"""The one path from the arguments that `fit` and `e_step` share to checked input."""

from typing import Any, NamedTuple

from latentmix.data.arrays import as_matrix, column_names, working_dtype
from latentmix.data.labels import checked_labels
from latentmix.data.sequences import Sequences, alongside, checked_lengths, per_step
from latentmix.data.table import Inspection, Observations, checked_weights, surveyed
from latentmix.models.base import Model
from latentmix.numerics.pytree import blueprint


class Inputs(NamedTuple):
    model: Model
    """With its shapes settled."""
    given: Observations
    gaps: int
    params: Any

    def per_step(self, value: Any, argument: str) -> Any:
        """An argument that assigns rows to components, end to end."""
        self.model._require_components(argument)
        return alongside(value, self.given.sequences and self.given.sequences.lengths, argument)


def checked_inputs(
    model: Any,
    x: Any,
    *,
    weights: Any,
    lengths: Any,
    labels: Any,
    covariates: Any,
    params: Any,
    params_argument: str,
) -> Inputs:
    check_model(model)
    x, lengths = model._end_to_end(x, lengths)
    names = column_names(x)
    matrix = as_matrix(x, names)
    (rows, n_columns), dtype = matrix.shape, working_dtype(matrix)
    if model._is_sequential:
        lengths = checked_lengths(lengths, rows)
        weights = per_step(checked_weights(weights, len(lengths), dtype, "sequence"), lengths, rows)
        labels, covariates = (
            alongside(labels, lengths, "labels"),
            alongside(covariates, lengths, "covariates"),
        )
    else:
        weights = checked_weights(weights, rows, dtype)
    if params is not None:
        params, width = model._checked_params(params, params_argument, dtype)
        if width not in (None, n_columns):
            raise ValueError(
                f"{params_argument} is for {width} column(s), but x has {n_columns}; make them agree."
            )
        model._check_values(params, params_argument)
    if labels is not None:
        model._require_likelihood("labels")
        model._require_components("labels")
        labels = checked_labels(labels, weights, model._n_components)
    covariate_names = column_names(covariates)
    covariates = model._checked_covariates(covariates, rows, params)
    sequences = None if lengths is None else Sequences(lengths, weights)
    given, gaps = surveyed(
        Observations(matrix, weights, names, covariates, covariate_names, labels, sequences), model._rules
    )
    settled = model._inspect(Inspection(given, tuple(range(n_columns))), params)
    if params is not None and blueprint(settled) != blueprint(model):
        # Parameters can settle what the data may hold.
        surveyed(given, settled._rules)
    return Inputs(settled, given, gaps, params)


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a model such as lm.Mixture(lm.Gaussian(), k=3), not {model!r:.60}.")
