"""The one path from the arguments that `fit` and `e_step` share to checked input."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from latentmix.data.distributed import packing
from latentmix.data.distributed.parts import Parts
from latentmix.data.distributed.processes import in_unison
from latentmix.data.distributed.reader import Reader, RowArguments, RowNeeds
from latentmix.data.distributed.shards import is_sharded, row_shards
from latentmix.data.distributed.sources import Source, is_in_chunks, is_streamed
from latentmix.data.frames.absent import without_absent_categories
from latentmix.data.frames.header import Header, Headers, NamedMatrix, names_of, recoded
from latentmix.data.frames.levels import Classes, coded_labels
from latentmix.data.frames.reading import in_order_of
from latentmix.data.input.arrays import numeric_array, working_dtype
from latentmix.data.input.groups import Groups
from latentmix.data.input.labels import checked_labels, checked_partition, partition_codes
from latentmix.data.input.new_rows import check_width
from latentmix.data.input.observations import DataSummary, Inspection, Observations, checked_cells
from latentmix.data.input.sequences import (
    Sequences,
    alongside,
    checked_lengths,
    labels_end_to_end,
    per_step,
    with_columns,
)
from latentmix.data.input.sparse import as_sparse
from latentmix.data.input.weights import UNWEIGHTED, Weighting, WeightSums, checked_weights
from latentmix.data.layout.rows import Rows
from latentmix.data.layout.table import Table, training_table
from latentmix.data.layout.transposing import laid_out
from latentmix.models.base.abilities import supported
from latentmix.models.base.input import (
    as_table,
    covariates_read_by,
    for_groups,
    joined_sequences,
    rules_of,
    with_headers,
)
from latentmix.models.base.model import (
    Model,
    check_covariates_given,
    checked_covariates,
    checked_params,
    covariates_for,
    described,
    fitted_headers,
)
from latentmix.models.covariates import n_covariates
from latentmix.models.custom.adapter import adapted
from latentmix.numerics.batching import is_traced, is_tracing, to_host
from latentmix.numerics.pytree import fingerprint


class Inputs(NamedTuple):
    model: Model
    """With its shapes settled."""
    given: Observations
    """With a `reader`, only one row."""
    data_summary: DataSummary
    params: Any
    reader: Reader | None = None
    mesh: Mesh | None = None
    """Over which traced rows are to be sharded."""
    own: Rows | None = None
    """Those of one device, seen from inside it."""
    weighting: Weighting | None = None
    """For a fit: what has been applied to the weights."""
    classes: Classes = None
    groups: Groups | None = None
    as_given: Observations | None = None
    """The rows before their groups were brought together and their lags added, if either was done."""

    def weighted(self, weights: Any, choice: Any) -> "Inputs":
        """With the weights in rows. `weights` are those that the user passed."""
        given, dtype = self.given, self.given.weights.dtype
        if self.reader is not None:
            weighting = self.reader.weight_sums.weighting(choice, dtype)
            self.reader.scale = weighting.scale
            return self._replace(weighting=weighting)
        if weights is None:
            return self._replace(weighting=UNWEIGHTED.weighting(choice, dtype))
        weights = numeric_array(weights, "weights")
        present = given.weights > 0 if given.sequences is None else True
        weighting = WeightSums.of(to_host(weights), present).weighting(choice, dtype)
        return self._replace(given=given.scaled(weighting.scale), weighting=weighting)

    def per_step(self, value: Any, argument: str) -> Any:
        """An argument that assigns rows to components, end to end."""
        supported(self.model._components, argument)
        if self.model._inputs.lags or (self.groups is not None and not self.groups.is_in_order):
            raise ValueError(
                f"{argument} cannot be given for an Autoregression, nor for groups whose rows are apart; "
                "leave them out, or sort the rows by group."
            )
        return alongside(value, self.given.sequences and self.given.sequences.lengths, argument)

    @contextmanager
    def table(self, chunk_needs: packing.ChunkNeeds, spare_rows: int = 0) -> Iterator[list[Table]]:
        """The table comes in a list of one, so that the caller can pop it and free its memory early."""
        if self.reader is not None:
            with packing.packed(self.reader, self.given, self.data_summary, chunk_needs) as parts:
                yield [Table(parts, self.data_summary.merged(self.given), True)]
        elif self.own is not None:
            parts = Parts(laid_out(self.own), self.mesh, is_on_device=True)
            yield [Table(parts.outlined(), self.data_summary.merged(self.given), False)]
        else:
            yield [training_table(self.given, self.data_summary, chunk_needs.scan_costs, spare_rows)[0]]


def checked_inputs(
    model: Any,
    x: Any,
    lengths: Any,
    row_arguments: RowArguments,
    params: Any,
    argument: str,
    mesh: Mesh | None = None,
    dtype: Any = None,
) -> Inputs:
    """For data in memory. `argument` is what the caller calls `params`. By default `x` sets the type."""
    model = for_groups(model, lengths)
    check_arguments(model, row_arguments)
    if is_in_chunks(x, model._inputs.is_sequential):
        raise TypeError("x comes in chunks, which only fit and iterate take; pass one chunk, or one array.")
    # Refits of one table with other weights must share its codes.
    has_own_codes = not isinstance(x, NamedMatrix)
    model, x, row_arguments, wanted = _matched_by_name(model, x, row_arguments, params)
    x = as_sparse(x, model._inputs.takes_sparse)
    matrix, header, lengths = as_table(model, np.asarray(x) if is_sharded(x) and mesh is None else x, lengths)
    n_columns, dtype = matrix.shape[1], working_dtype(matrix) if dtype is None else dtype
    params = _params_for_data(model, params, argument, n_columns, dtype)
    given = observed(model, matrix, header, lengths, row_arguments, dtype, wanted.covariates)
    as_given, data_summary = checked_cells(_in_final_codes(given, wanted.x, has_own_codes), rules_of(model))
    data_summary.check(as_given)
    given = as_given.in_groups(lengths)
    settled = _settled(model, Inspection(given, tuple(range(n_columns))), params, argument)
    if params is not None and fingerprint(settled) != fingerprint(model):
        # The given parameters can narrow which values are valid, so the cells are checked again.
        checked_cells(as_given, rules_of(settled))
    if order := model._inputs.lags:
        given = given.with_lags(order)
        data_summary = data_summary.of_rows(given.weights)
    if given.partition is not None:
        partition = checked_partition(given.partition, given.weights, model._n_components)
        given = given._replace(partition=partition)
    groups = lengths if isinstance(lengths, Groups) else None
    return Inputs(
        settled,
        given,
        data_summary,
        params,
        mesh=mesh,
        classes=wanted.classes,
        groups=groups,
        as_given=None if given is as_given else as_given,
    )


def observed(
    model: Model,
    matrix: Any,
    header: Header | None,
    lengths: Any,
    row_arguments: RowArguments,
    dtype: Any,
    covariate_header: Header | None = None,
) -> Observations:
    """A matrix with the arguments that run beside it, all checked but for its cells and the partition.

    The rows keep the user's order, so that messages name the right ones. `covariate_header` sets any codes.
    """
    rows, sequences, given_lengths = len(matrix), None, lengths
    if model._inputs.is_sequential:
        groups, lengths = lengths if isinstance(lengths, Groups) else None, checked_lengths(lengths, rows)
        unit = "group" if groups else "document" if model._inputs.documents else "sequence"
        weights = checked_weights(row_arguments.weights, len(lengths), dtype, unit)
        weights = weights[groups.of_rows] if groups else per_step(weights, lengths, rows)
        row_arguments = row_arguments.end_to_end(groups or lengths)
        sequences = Sequences(lengths, weights)
    else:
        weights = checked_weights(row_arguments.weights, rows, dtype)
    labels = (
        None
        if row_arguments.labels is None
        else checked_labels(row_arguments.labels, weights, model._n_components)
    )
    # They are kept in their own type, whose digits the fit may turn out to need.
    covariates = covariates_read_by(model, row_arguments.covariates, covariate_header, weights > 0)
    if covariates[0] is not None:
        covariates_for(model, covariates[0], rows, None)
    partition, at_gaps = row_arguments.init_labels, model._inputs.covariates_at_gaps
    if partition is not None and (isinstance(given_lengths, Groups) or model._inputs.lags):
        partition = partition_codes(partition, weights, model._n_components)
    return Observations(matrix, weights, header, *covariates, labels, sequences, partition, at_gaps)


def training_inputs(
    model: Any, x: Any, lengths: Any, row_arguments: RowArguments, init: Any, mesh: Mesh | None, dtype: Any
) -> Inputs:
    """For data anywhere. With a mesh, `x` is this process's rows, or an array that is sharded."""
    model = for_groups(model, lengths)
    check_arguments(model, row_arguments)
    streams = is_streamed(x, model._inputs.is_sequential)
    if is_tracing((model, x, lengths, row_arguments, init)):
        if streams:
            raise TypeError(
                "x is read from disk or in chunks, so it cannot be traced; "
                "fit outside jit, or load it into one array first."
            )
        return checked_inputs(model, x, lengths, row_arguments, init, "init", mesh, dtype)
    if not streams and mesh is None:
        return checked_inputs(model, x, lengths, row_arguments, init, "init", dtype=dtype)

    if model._inputs.lags:
        raise TypeError(
            "an Autoregression needs its sequences in memory and on one device; "
            "load them, and pass no mesh or shard='restarts'."
        )
    model, x, row_arguments, headers = _matched_by_name(model, x, row_arguments, init, streams)
    wanted = headers.x
    if streams or is_sharded(x):
        joined_sequences(model, None, lengths)
        chunks = x if streams else row_shards(x)
        source = Source(chunks, model._inputs.is_sequential, wanted, is_streamed=streams)
        in_unison(
            mesh,
            lambda: source.prepare(
                model._inputs.column_names, model._inputs.takes, model._inputs.takes_categories
            ),
        )
        # The shards of an array are pieces of one sequence, not separate sequences.
        lengths = source.lengths_of_whole() if lengths is None and not streams else lengths
    else:
        matrix, header, lengths = as_table(model, x, lengths)
        source = Source.of_whole(matrix, model._inputs.is_sequential, header, wanted)
    read = partial(covariates_read_by, model, wanted=headers.covariates)
    needs = RowNeeds(model._n_components, read, model._inputs.covariates_at_gaps)
    reader = Reader(source, row_arguments, lengths, needs, mesh, dtype)
    reader.leave_out_absent_categories()
    row, data_summary = reader.summarise_cells(rules_of(model))
    n_columns = row.x.shape[1]
    init = _params_for_data(model, init, "init", n_columns, row.weights.dtype)
    checked_covariates(model, row.covariates, 1, None)
    settled = _settled(model, Inspection(row, tuple(range(n_columns)), reader.combined), init, "init")
    if init is not None and fingerprint(settled) != fingerprint(model):
        reader.summarise_cells(rules_of(settled))
    return Inputs(settled, row, data_summary, init, reader, classes=headers.classes)


def checked_model(model: Any) -> Model:
    model = adapted(model)
    if not isinstance(model, Model):
        raise TypeError(f"model must be a model such as lm.Mixture(lm.Gaussian(), k=3), not {model!r:.60}.")
    return model


def check_arguments(model: Model, row_arguments: RowArguments) -> None:
    check_covariates_given(model, row_arguments.covariates)
    if row_arguments.labels is not None:
        supported(model._density, "labels")
        supported(model._components, "labels")
    if row_arguments.init_labels is not None:
        supported(model._components, "init_labels")


def _matched_by_name(
    model: Model, x: Any, row_arguments: RowArguments, params: Any, streams: bool = False
) -> tuple[Model, Any, RowArguments, Headers]:
    """For a fit's model: frames in the order of that fit's columns, and the codes that `params` are for.

    Without `params` the model may be meant for other data, so only the same columns are put in order.
    """
    headers, model = fitted_headers(model), with_headers(model, None)
    labels, classes = coded_labels(
        labels_end_to_end(row_arguments.labels),
        model._n_components,
        None if params is None else headers.classes,
    )
    row_arguments = row_arguments._replace(labels=labels)
    if params is None:
        covariates = in_order_of(row_arguments.covariates, headers.covariates)
        row_arguments = row_arguments._replace(covariates=covariates)
        return model, in_order_of(x, headers.x), row_arguments, Headers(classes=classes)
    covariates = with_columns(row_arguments.covariates, names_of(headers.covariates), "covariates")
    if headers.x is not None and not streams:
        x = with_columns(x, headers.x.names, "x")
    return model, x, row_arguments._replace(covariates=covariates), headers._replace(classes=classes)


def _in_final_codes(given: Observations, wanted: Header | None, has_own_codes: bool) -> Observations:
    x, header = given.x, given.header
    if header is None:
        return given
    if has_own_codes and not is_traced(given.weights):
        x, header = without_absent_categories(x, header, given.weights > 0)
    if wanted is not None and len(wanted.names) == len(header.names):
        x = recoded(x, header, wanted, "x")
        header = header._replace(categories=wanted.categories, ordered=wanted.ordered)
    return given._replace(x=x, header=header)


def _settled(model: Model, data: Inspection, params: Any, argument: str) -> Model:
    """With its shapes set by the data. Any `params` must be for these covariates."""
    if params is None or data.given.covariates is None:
        return model._inspect(data, params)
    check_width(data.given.covariates, n_covariates(model) or None, "covariates")
    settled = model._inspect(data, params)
    # Only now is it known how many terms each part has.
    described(settled, params, argument)
    return settled


def _params_for_data(model: Model, params: Any, argument: str, n_columns: int, dtype: Any) -> Any:
    if params is None:
        return None
    params = checked_params(model, params, argument, dtype)
    given = described(model, params, argument)
    if given.n_columns not in (None, n_columns):
        raise ValueError(
            f"{argument} is for {given.n_columns} column(s), but x has {n_columns}; make them agree."
        )
    given.check_values()
    return params
