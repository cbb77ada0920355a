"""Fit many variants of one data set, in batches."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.analysis.dataset import Dataset
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.groups import Groups
from latentmix.data.input.weights import WeightingChoice
from latentmix.fitting.checks import checked_method
from latentmix.fitting.fit import fit as fit_model
from latentmix.fitting.result.record import Fit
from latentmix.fitting.search.sharing import can_be_padded, own_params, padded_params, shared_k, spare_rows
from latentmix.methods.base import Method
from latentmix.models.base.abilities import supported
from latentmix.models.base.input import for_groups, with_headers
from latentmix.models.base.model import Model, sharing_of
from latentmix.numerics.batching import concatenate, namespace, take, to_host
from latentmix.numerics.blocks import bucket, power_of_two_above
from latentmix.numerics.compiling import compiled, on_cpu
from latentmix.numerics.devices.memory import free_bytes, naming_remedies
from latentmix.numerics.linalg import einsum
from latentmix.numerics.programs import threads
from latentmix.numerics.programs.keys import host_generator
from latentmix.numerics.programs.waiting import waiting
from latentmix.numerics.pytree import Record, static
from latentmix.parameters.fixed import NOTHING, Fixed

MOST_REPLICATES = 100_000
_MOST_RESTARTS = 1000
_PROBE_ROWS = 2**14
# Padding is budgeted as for a search with this many starts, which is about the work of the usual number of
# refits.
_STARTS_OF_EQUAL_WORK = 64


class Variant(NamedTuple):
    """A batch of data sets. Either the weights have a leading axis, or the others do."""

    x: Array
    labels: Array | None
    weights: Array


class Refit(NamedTuple):
    """What is kept of a fit. Once collected, each leaf is a NumPy array with an axis for the fits."""

    params: Any
    log_likelihood: Any
    is_sound: Any
    is_unbounded: Any
    counts: Any
    overlaps: Any
    """(k, k), or None without a probe."""


class Probe(Record):
    """Some of the data, on which refits are compared with a fit."""

    data: Dataset
    members: Any
    """(rows, k): each row's weight in the fit's components."""
    hard: bool = static()
    lengths: "_Lengths | None" = static()

    @classmethod
    def of(cls, fit: Fit, data: Dataset, hard: bool) -> "Probe":
        data = with_spare_rows(fit.model, data.thinned(_PROBE_ROWS), 1)
        probe = cls(data, None, hard, _Lengths.of(data))
        return probe._replace(members=to_host(probe._members(fit)) * probe.data.row_weights[:, None])

    def overlaps(self, refit: Fit) -> Float[Array, "k k"]:
        return einsum("ni,nj->ij", self.members, self._members(refit))

    def _members(self, fit: Fit) -> Float[Array, "rows k"]:
        options: Any = {"lengths": self.lengths and self.lengths.units, "covariates": self.data.covariates}
        if self.hard:
            labels = to_host(fit._predicted(self.data.x, **options))
            return (labels[:, None] == np.arange(fit.model._n_components, dtype=labels.dtype)[None]).astype(
                fit._dtype
            )
        probs = to_host(fit.posterior(self.data.x, **options))
        return namespace(probs).nan_to_num(probs)


class _Lengths(NamedTuple):
    """A program holds these as constants. They are the user's data, so it is not written to disk."""

    sizes: tuple[int, ...]
    are_groups: bool

    @property
    def _stays_in_memory(self) -> bool:
        return True

    @classmethod
    def of(cls, data: Dataset) -> "_Lengths | None":
        return None if data.lengths is None else cls(tuple(data.lengths.tolist()), bool(data.are_groups))

    @property
    def units(self) -> Any:
        return Groups.end_to_end(self.sizes) if self.are_groups else np.array(self.sizes)


class RefitInputs(Record):
    """What all refits share."""

    model: Model
    method: Method | None
    init: Any
    covariates: Any
    probe: Probe | None
    lengths: _Lengths | None = static()
    restarts: int = static()
    fixed: Fixed = static()
    weighting: WeightingChoice = static()
    shared_k: int | None = static()

    @classmethod
    def of(
        cls,
        model: Model,
        data: Dataset,
        method: Any,
        restarts: int,
        start: Fit | None = None,
        probe: Probe | None = None,
    ) -> "RefitInputs":
        lengths = _Lengths.of(data)
        init, fixed = (None, NOTHING) if start is None else (start.params, start._fixed)
        (rows, n_columns), k = data.x.shape, None
        is_plain = not fixed and data.labels is None and not model._objective.is_posterior
        if is_plain and can_be_padded(model, checked_method(method, model, n_columns)):
            k = shared_k(model, rows, n_columns, _STARTS_OF_EQUAL_WORK * restarts)
        return cls(model, method, init, data.covariates, probe, lengths, restarts, fixed, data.weighting, k)

    def run(self, key: Array, variants: Iterator[Variant], n: int, task: str) -> Refit:
        """The first n refits, with a leading axis. `task` is for a progress bar."""
        batches: list[Refit] = []
        with naming_remedies(), waiting(task) as status:
            status.stage = lambda: (
                f"{min(sum(len(batch.is_sound) for batch in batches), n):,} of {n:,} refits"
            )
            shared = self._in_shared_form()
            for index, variant in enumerate(variants):
                # A batch is one program, which cannot be stopped. Ctrl-C leaves it to end in the background.
                batch = partial(_refit_on_host, jax.random.fold_in(key, index), shared, variant)
                batches += threads.results([threads.in_background(batch)])
        refits = take(concatenate(batches), slice(n))
        if self.shared_k is None:
            return refits
        k = self.model._n_components
        return refits._replace(
            params=own_params(self.model, shared.model, refits.params, (n,)),
            counts=refits.counts[:, :k],
            overlaps=None if refits.overlaps is None else refits.overlaps[:, :k, :k],
        )

    def _in_shared_form(self) -> "RefitInputs":
        """Without names of columns, and padded to the k that small fits share."""
        model, k = with_headers(self.model, None), self.shared_k
        if k is None:
            return self._replace(model=model)
        init = None if self.init is None else padded_params(model, to_host(self.init), k)
        widths = [(0, 0), (0, k - model._n_components)]
        probe = self.probe and self.probe._replace(members=np.pad(self.probe.members, widths))
        return self._replace(model=sharing_of(model).padded(k), init=init, probe=probe)


def checked_restarts(restarts: Any) -> int:
    return checked_count(restarts, "restarts", 1, _MOST_RESTARTS)


def with_spare_rows(model: Model, data: Dataset, restarts: int) -> Dataset:
    """With rows of weight zero added, so that data of similar sizes shares the refits' program."""
    rows, n_columns = data.x.shape
    spare = spare_rows(_STARTS_OF_EQUAL_WORK * restarts, model._cost(n_columns).operations)
    return data if data.lengths is not None else data.padded(bucket(rows, spare))


def batch_size(model: Model, data: Dataset, restarts: int, n: int) -> int:
    """For n refits. A batch runs until its slowest fit stops, which a CPU pays for in full."""
    lanes, floats = (32, 2**24) if on_cpu() else (2**10, free_bytes() // 32)
    rows, n_columns = data.x.shape
    cost = model._cost(n_columns)
    held = rows * n_columns + restarts * (rows * (cost.held + model._n_components) + 32 * cost.parameters)
    return max(min(lanes // restarts, floats // held, power_of_two_above(n)), 1)


def resampled(key: Array, data: Dataset, padded: Dataset, n: int, size: int) -> Iterator[Variant]:
    """In the rows of `padded`. The draws are those of `data`, so that padding does not change them."""
    rng, (x, labels) = host_generator(key), jax.device_put((padded.x, padded.labels))
    widths = [(0, 0), (0, len(padded.weights) - len(data.weights))]
    for _ in range(0, n, size):
        yield Variant(x, labels, jax.device_put(np.pad(data.resampled_weights(rng, size), widths)))


def simulated(key: Array, fit: Fit, data: Dataset, n: int, size: int) -> Iterator[Variant]:
    """From a fit, with the data's lengths and covariates, and with gaps and labels where it has them."""
    firsts = np.zeros(len(data.x), bool)
    firsts[0 if data.lengths is None else np.cumsum(data.lengths) - data.lengths] = True
    model = for_groups(with_headers(fit.model, None), data.units)
    data = jax.device_put(data._replace(header=None, covariate_header=None))
    for first in range(0, n, size):
        keys = jax.random.split(jax.random.fold_in(key, first), size)
        yield _simulate(keys, model, fit.params, data, firsts)


@compiled(data="data", is_brief=True)
def _simulate(keys: Array, model: Model, params: Any, data: Any, firsts: Array) -> Variant:
    covariates = None if data.covariates is None else jnp.nan_to_num(data.covariates.astype(data.x.dtype))

    def draw(key: Array) -> tuple[Array, Array | None]:
        x, latent = supported(model._density).sample(key, model._to_working(params), firsts, covariates)
        labels = None if data.labels is None else jnp.where(data.labels >= 0, latent, -1)
        return jnp.where(jnp.isnan(data.x), jnp.nan, x), labels

    x, labels = jax.vmap(draw)(keys)
    return Variant(x, labels, data.weights)


def _refit_on_host(key: Array, job: RefitInputs, batch: Variant) -> Refit:
    return to_host(_refit(key, job, batch))


@compiled()
def _refit(key: Array, job: RefitInputs, batch: Variant) -> Refit:
    def refit(key: Array, x: Array, labels: Array | None, weights: Array) -> Refit:
        fit = fit_model(
            key,
            job.model,
            x,
            method=job.method,
            restarts=job.restarts,
            init=job.init,
            weights=weights,
            weighting=job.weighting,
            lengths=job.lengths and job.lengths.units,
            labels=labels,
            covariates=job.covariates,
            fixed=[path.rstrip(".") for path in job.fixed],
        )
        found, overlaps = fit.diagnostics, job.probe.overlaps(fit) if job.probe else None
        is_unbounded, earned = found.spurious.any(), fit._log_likelihood - found._total_spurious_gain
        is_sound = fit.converged & ~is_unbounded & ~(found.empty | found.collapsed).any()
        return Refit(fit.params, earned, is_sound, is_unbounded, found.effective_counts, overlaps)

    is_simulated = batch.x.ndim == 3
    keys = jax.random.split(key, len(batch.x if is_simulated else batch.weights))
    return jax.vmap(refit, (0, 0, 0, None) if is_simulated else (0, None, None, 0))(keys, *batch)
