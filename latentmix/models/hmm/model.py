"""The hidden Markov model."""

from typing import Any, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.fixed import Fixed
from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.input.parameters import (
    check_probabilities,
    check_setting_shape,
    check_type,
    parameter_array,
)
from latentmix.data.input.sequences import sequence_of_rows
from latentmix.data.layout.rows import Data
from latentmix.families.base import Emission
from latentmix.families.covariates import with_named_covariates
from latentmix.families.discrete.tallies import rate_floor
from latentmix.families.priors import Dirichlet, check_prior
from latentmix.models.base.emitting import among, check_bounded_priors, checked_family
from latentmix.models.base.sequential import first_step_unit, mean_length
from latentmix.models.base.sized import Sized
from latentmix.models.hmm.base import HMMParams
from latentmix.models.hmm.chain import check_successors, check_transitions
from latentmix.models.hmm.scoring import HMMInference
from latentmix.models.hmm.smoothing import checked_parallel
from latentmix.numerics.batching import is_traced
from latentmix.numerics.coordinates import Cursor, Steps, on_simplex
from latentmix.numerics.probability import has_weight, log, safe_counts
from latentmix.numerics.pytree import resolved, static

_MOST_STATES = 2**12


@final
class HMM(Sized, HMMInference):
    """A hidden Markov model: a chain of k states, each of which emits steps from a family.

    Under `EM()` the fit is Baum-Welch. A transition that `allowed` forbids, or that is zero in `init`,
    stays exactly zero; any other probability stays above epsilon squared.

    Args:
        family: what one state emits, such as `lm.Gaussian("diag")` or your own `Family`.
        k: the number of states.
        allowed: (k, k) booleans: whether the state of a column may follow that of a row.
        initial_prior: a `Dirichlet` with one concentration or k, which makes the fit MAP.
        transitions_prior: a `Dirichlet` on each row's allowed entries, with one concentration, k or (k, k).
        parallel: whether to cut long sequences and run the pieces at once, by an associative scan.
            None chooses by the sizes and the device. The results are the same, up to rounding.

    Example:
        >>> import jax, latentmix as lm
        >>> x = [0, 1, 0, 0, 1, 0, 9, 11, 8, 10, 12, 9]
        >>> fit = lm.fit(jax.random.key(0), lm.HMM(lm.Poisson(), k=2, allowed=[[1, 1], [0, 1]]), x)
        >>> fit.predict(x).tolist()
        [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1]
    """

    family: Any
    k: int = static()
    allowed: Any = None
    initial_prior: Any = None
    transitions_prior: Any = None
    parallel: bool | None = static(default=None)
    _size: Any = resolved()
    _mean_length: Float[Array, ""] = resolved()

    def __post_init__(self) -> None:
        vars(self)["family"] = checked_family(self.family)
        vars(self)["k"] = k = checked_count(self.k, "k", 1, _MOST_STATES)
        vars(self)["parallel"] = checked_parallel(self.parallel)
        if self.allowed is not None:
            vars(self)["allowed"] = _checked_allowed(self.allowed, k)
        for name, most in ("initial_prior", 1), ("transitions_prior", 2):
            check_prior(prior := getattr(self, name), Dirichlet, argument=name)
            if prior is not None:
                shape = (k,) * min(np.ndim(prior.concentration), most)
                check_setting_shape(prior.concentration, shape, f"{name}'s concentration")

    @property
    def _is_exchangeable(self) -> bool:
        settings = jax.tree.leaves((self.allowed, self.initial_prior, self.transitions_prior))
        return self.family._is_exchangeable and not any(map(np.ndim, settings))

    def _of_components(self, index: Any) -> Self:
        names = "allowed", "initial_prior", "transitions_prior"
        settings = {name: among(getattr(self, name), index) for name in names}
        return self._replace(family=self.family._of_components(index), k=len(index), _size=None, **settings)

    def _subset(self, published: HMMParams, index: Any, counts: Array) -> tuple[Self, HMMParams]:
        initial, transitions = among(published[:2], index)
        emissions = self.family._subset(published.emissions, index, self.k)
        return self._of_components(index), HMMParams(initial, transitions, emissions)

    @property
    def _emission(self) -> Emission:
        return self.family

    @property
    def _plain(self) -> Self:
        return self

    @property
    def _allowed(self) -> Bool[Array, "k k"]:
        return jnp.tile(self._used[None], (self.k, 1)) if self.allowed is None else jnp.asarray(self.allowed)

    @property
    def _with_prior(self) -> Bool[Array, "k"]:
        return self._used

    def _point(self, params: HMMParams) -> HMMParams:
        return params

    def _mean_chain(self, params: HMMParams) -> tuple[Array, Array]:
        return params.initial, params.transitions

    def _log_chain(self, params: HMMParams) -> tuple[Array, Array]:
        return log(params.initial), log(params.transitions)

    def _parameter_counts(self, params: HMMParams, n_columns: int) -> dict[str, Any]:
        k = self._n_used
        counts = self.family._parameter_counts(k, n_columns)
        return {
            "initial": (params.initial != 0).sum(-1) - 1,
            "transitions": (params.transitions[..., :k, :] != 0).sum((-2, -1)) - k,
        } | {f"emissions.{path}": count for path, count in counts.items()}

    def _as_params(self, params: Any, path: str) -> tuple[HMMParams, int | None]:
        check_type(params, HMMParams, path)
        initial = parameter_array(params.initial, (self.k,), f"{path}.initial")
        transitions = parameter_array(params.transitions, (self.k, self.k), f"{path}.transitions")
        emissions, n_columns = self.family._as_params(params.emissions, self.k, f"{path}.emissions")
        return HMMParams(initial, transitions, emissions), n_columns

    def _check_values(self, params: HMMParams, path: str) -> None:
        check_probabilities(params.initial, f"{path}.initial")
        check_transitions(params.transitions, f"{path}.transitions")
        self._check_forbidden(params.transitions, f"{path}.transitions")
        self.family._check_values(params.emissions, f"{path}.emissions")

    def _check_forbidden(self, transitions: Any, path: str) -> None:
        if self.allowed is not None and not is_traced((transitions, self.allowed)):
            for source, target in np.argwhere((np.asarray(transitions) > 0) & ~np.asarray(self.allowed))[:1]:
                raise ValueError(
                    f"{path} leads from state {source} to {target}, which allowed forbids; set it to zero."
                )

    def _check_labels(self, data: Inspection) -> None:
        labels, sequences = data.given.labels, data.given.sequences
        if self.allowed is not None and labels is not None and not is_traced((labels, sequences, self)):
            data.combined(self._check_moves, lambda *_: None)

    def _check_moves(self, given: Observations) -> None:
        assert given.sequences is not None
        labels, (lengths, weights) = np.asarray(given.labels), given.sequences
        sequences = sequence_of_rows(lengths, len(labels))
        known = (labels[:-1] >= 0) & (labels[1:] >= 0) & (sequences[:-1] == sequences[1:]) & (weights[1:] > 0)
        for row in np.flatnonzero(known & ~np.asarray(self.allowed)[labels[:-1], labels[1:]])[:1]:
            raise ValueError(
                f"labels go from state {labels[row]} to {labels[row + 1]} at row {row}, in sequence "
                f"{sequences[row]}, which allowed forbids; allow it, or set one of them to -1."
            )

    def _inspect(self, data: Inspection, params: HMMParams | None) -> Self:
        self._check_labels(data)
        data = with_named_covariates(data, self)
        return self._replace(family=self.family._inspect(data, None if params is None else params.emissions))

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        return self._replace(
            family=self.family._resolve(columns, rows, self._n_used), _mean_length=mean_length(rows)
        )

    def _to_working(self, params: HMMParams) -> HMMParams:
        transitions = jnp.where(self._allowed, params.transitions, 0)
        return HMMParams(params.initial, transitions, self.family._to_working(params.emissions))

    def _publish(self, params: HMMParams) -> HMMParams:
        return params._replace(emissions=self.family._publish(params.emissions))

    def _neutral(self, dtype: Any) -> HMMParams:
        firsts, moves = self._used.astype(dtype), self._allowed.astype(dtype)
        return HMMParams(
            firsts / firsts.sum(), moves / moves.sum(1, keepdims=True), self.family._neutral_params(self.k)
        )

    def _with_chain(self, params: HMMParams, initial: Array, transitions: Array, fixed: Fixed) -> HMMParams:
        if "initial" not in fixed:
            params = params._replace(initial=_mode(params.initial, initial, self.initial_prior))
        if "transitions" not in fixed:
            params = params._replace(
                transitions=_mode(params.transitions, transitions, self.transitions_prior)
            )
        return params

    def _widen_first_state(self, published: HMMParams, statistics: Any, fixed: Fixed) -> HMMParams:
        if "initial" in fixed:
            return published
        initial, sequences = published.initial, statistics.initial.sum()
        if self.initial_prior is not None:
            pseudo_counts = jnp.maximum(self.initial_prior._pseudo_counts(initial), 0)
            sequences = sequences + jnp.where(initial > 0, pseudo_counts, 0).sum()
        counts = sequences * initial + statistics.visited(initial > 0)
        return published._replace(initial=counts / counts.sum())

    def _penalty(self, params: HMMParams) -> Array | float:
        penalty = self.family._log_prior(params.emissions, self._used)
        for prior, probs, counted in (
            (self.initial_prior, params.initial, True),
            (self.transitions_prior, params.transitions, self._used),
        ):
            if prior is not None:
                densities = prior._log_density(probs, probs > 0, floor=rate_floor(probs))
                penalty = penalty + jnp.where(counted, densities, 0).sum()
        return penalty

    def _unranked(self, params: HMMParams) -> Array | float:
        return self.family._unranked(params.emissions, self._used)

    def _check_smooth(self, method: str) -> None:
        check_bounded_priors(self, method)

    def _apply_step(self, params: HMMParams, cursor: Cursor, total_weight: Array, fixed: Fixed) -> HMMParams:
        initial, transitions, emissions = params
        steps = Steps(cursor, total_weight * self._shares(params), total_weight / self.k)
        floor = rate_floor(initial)
        if "initial" not in fixed:
            unit = first_step_unit(self._mean_length / self.k)
            initial = on_simplex(initial, floor, initial > 0, unit * cursor.take(self.k))
        if "transitions" not in fixed:
            transitions = on_simplex(transitions, floor, transitions > 0, steps.each(self.k))
        return HMMParams(
            initial, transitions, self.family._apply_step(emissions, steps, fixed.under("emissions"))
        )


def _mode(old: Array, counts: Array, prior: Dirichlet | None) -> Array:
    """Distributions along the last axis. A zero stays zero, and one with no counts stays as it is."""
    support = counts if prior is None else jnp.maximum(counts + prior._pseudo_counts(counts), 0)
    totals = jnp.where(old > 0, support, 0).sum(-1, keepdims=True)
    probs = jnp.where(has_weight(totals), support / safe_counts(totals), old)
    return jnp.where(old > 0, jnp.maximum(probs, rate_floor(old)), 0)


def _checked_allowed(allowed: Any, k: int) -> Any:
    allowed = parameter_array(allowed, (k, k), "allowed")
    if is_traced(allowed):
        return allowed.astype(bool)
    allowed = np.asarray(allowed)
    if not np.isin(allowed, (0, 1)).all():
        raise ValueError("allowed must hold booleans; to start from probabilities, pass them in init.")
    check_successors(allowed, "allowed")
    return allowed.astype(bool)
