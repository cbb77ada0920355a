"""A mixture in which all the rows of a group come from one component."""

from functools import partial
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.data.layout.tracks import ScanCosts, Tracks
from latentmix.families.base import Fast
from latentmix.families.covariates import Covariates
from latentmix.families.discrete.tallies import ruled_out
from latentmix.models.base.abilities import (
    Assignment,
    Density,
    Diagnosis,
    EMStep,
    Gradients,
    InputSpec,
    Unsupported,
    unchanged,
)
from latentmix.models.base.objective import Terms, Totals, expectation
from latentmix.models.mixture.base import GroupSums, Mixing, MixtureParams, WithWeights
from latentmix.numerics.batching import is_traced
from latentmix.numerics.devices.segments import segment_sums
from latentmix.numerics.linalg import inner
from latentmix.numerics.probability import log, normalise
from latentmix.numerics.reducing import highest

# No loop walks the tracks, so their number matters only to minibatches, which draw whole ones.
_WHOLE_GROUPS = ScanCosts(2**12)


@final
class Grouped(Mixing):
    """Groups are laid out as sequences are. Every slot holds its group's values, and the first counts."""

    @property
    def inputs(self) -> InputSpec:
        return super().inputs._replace(
            is_sequential=True,
            takes_sparse=False,
            scan_costs=lambda lanes: _WHOLE_GROUPS,
            covariates_at_gaps=self.model.weights_on is not None,
        )

    @property
    def diagnosis(self) -> Diagnosis:
        # The rows of a group identify components that single rows could not.
        return super().diagnosis._replace(is_overparameterized=None)

    @property
    def density(self) -> Density:
        return Density(self._sample, self._terms)

    @property
    def em(self) -> EMStep | Unsupported:
        em = super().em
        return em._replace(rearranged=unchanged) if em else em

    @property
    def gradients(self) -> Gradients:
        return Gradients(self._totals, self.apply_step, self._expected_gain, **self.for_optimizers)

    def e_step(self, params: MixtureParams, rows: Rows, fast: Fast, power: Any) -> tuple[Array, Any]:
        scores, common = self._scores(params, rows, fast)
        resp, log_prob = normalise(power * scores)
        objective = inner(_counted(rows), log_prob, 0) + power * common
        return objective, self.collect(params, rows, unchanged, resp, fast)

    def collect(self, params: Any, rows: Rows, assign: Assignment, per_row: Any, fast: Any = False) -> Any:
        of_family = self.family_statistics(params, rows, fast, assign, per_row)
        if rows.tracks is None:
            # A start treats the rows as independent.
            return of_family
        of_groups = assign(per_row) * _counted(rows)[None]
        return WithWeights(
            of_family, GroupSums(of_groups.sum(1), self.weights.sums(params.weights, rows, of_groups))
        )

    def draw_labels(self, key: Array, params: MixtureParams, firsts: Array, covariates: Any) -> Array:
        leaders = jax.lax.cummax(jnp.where(firsts, jnp.arange(len(firsts), dtype=jnp.int32), 0))
        return self.weights.draw_states(key, params.weights, len(firsts), covariates)[leaders]

    def _scores(
        self, params: MixtureParams, rows: Rows, fast: Fast = False
    ) -> tuple[Float[Array, "k slots"], Array]:
        """The log joint density of each group and component, less a part whose weighted sum is second."""
        logs, tracks = self.log_likelihoods(params, rows, fast), tracks_of(rows)
        # A long group's sum would round away the differences between components.
        top = jax.lax.stop_gradient(highest(logs))
        top, leaders = jnp.where(jnp.isfinite(top), top, 0), _leaders(tracks)
        totals = segment_sums((logs - top[None]).T, leaders, len(leaders))[leaders].T
        return ruled_out(totals) + self.logs_given(params, rows), inner(tracks.weights, top, 0)

    def _totals(self, params: MixtureParams, rows: Rows) -> Totals:
        scores, common = self._scores(params, rows)
        resp, log_prob = normalise(scores)
        return Totals(inner(_counted(rows), log_prob, 0) + common, inner(resp, rows.weights[None], 1))

    def _expected_gain(
        self, params: MixtureParams, reference: MixtureParams, rows: Rows
    ) -> tuple[Array, Totals]:
        (after, new), (before, old) = map(partial(self._scores, rows=rows), (params, reference))
        gains = expectation(normalise(before)[0], after - before)
        return inner(_counted(rows), gains, 0) + (new - old), self._totals(reference, rows)

    def _terms(self, params: MixtureParams, rows: Rows, given: Array | None) -> Terms:
        scores, common = self._scores(params, rows)
        best, log_prob = normalise(scores)
        resp = best if given is None else given
        parts = scores, -log(resp, at_zero=0), log(resp, at_zero=0) - (scores - log_prob[None])
        expected, entropy, divergence = (inner(_counted(rows), expectation(resp, part), 0) for part in parts)
        return Terms(expected + common, entropy, divergence)


def check_groups(data: Inspection, weights_on: Covariates | None) -> None:
    """What belongs to a group as a whole must be the same in all its rows."""

    def check(given: Observations) -> None:
        assert given.sequences is not None
        lengths, weights = given.sequences
        owners = np.repeat(np.arange(len(lengths)), lengths)
        if given.labels is not None:
            known = np.flatnonzero((given.labels >= 0) & (weights > 0))
            if ((np.diff(given.labels[known]) != 0) & (np.diff(owners[known]) == 0)).any():
                raise ValueError(
                    "labels differ within a group, whose rows share one component; make them agree, "
                    "or split the group."
                )
        if weights_on is not None:
            used = np.asarray(weights_on.used(np.asarray(given.covariates).T))
            differs = ((used[:, 1:] != used[:, :-1]) & (np.diff(owners) == 0) & (weights[1:] > 0)).any(1)
            for column in np.flatnonzero(differs)[:1]:
                raise ValueError(
                    f"covariates {weights_on.label(column, given.covariate_header)} varies within a group, "
                    "but weights_on gives a whole group one component; use a summary of each group, such as "
                    "its mean."
                )

    if not is_traced(data.given):
        data.combined(check, lambda *_: None)


def _leaders(tracks: Tracks) -> Int[Array, "slots"]:
    """The slot of each group's first row."""
    slots = jnp.arange(len(tracks.starts), dtype=jnp.int32)
    return tracks.flat(jax.lax.cummax(tracks.grid(jnp.where(tracks.starts, slots, 0)), axis=0))


def _counted(rows: Rows) -> Float[Array, "slots"]:
    """Each group's weight, in its first slot. A group with nothing observed has none."""
    tracks = tracks_of(rows)
    known = rows.weights if rows.labels is None else rows.weights + (rows.labels >= 0).astype(rows.x.dtype)
    leaders = _leaders(tracks)
    return jnp.where(segment_sums(known, leaders, len(leaders)) > 0, tracks.first_weights, 0)
