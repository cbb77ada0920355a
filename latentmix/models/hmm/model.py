"""The hidden Markov model."""

from typing import Any, ClassVar, Self, final

import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.input.parameters import (
    check_setting_shape,
    parameter_array,
)
from latentmix.data.input.sequences import sequence_of_rows
from latentmix.data.layout.rows import Data
from latentmix.families.conjugate.views import with_conjugate_prior
from latentmix.families.covariates import with_named_covariates
from latentmix.families.custom.adapter import checked_family
from latentmix.families.priors import Dirichlet, check_prior
from latentmix.models.base.abilities import Density
from latentmix.models.base.model import forwarded
from latentmix.models.base.sequential import Sequential, mean_length
from latentmix.models.hmm.base import Chained, HMMParams
from latentmix.models.hmm.scoring import HMMInference
from latentmix.models.hmm.smoothing import checked_parallel
from latentmix.models.latent.chain import Initial, Transitions, check_successors
from latentmix.models.latent.posteriors import InitialPosterior, TransitionsPosterior
from latentmix.numerics.batching import is_traced
from latentmix.numerics.pytree import resolved, static

_MOST_STATES = 2**12


@final
class HMM(Sequential):
    """A hidden Markov model (Rabiner, 1989): a chain of k states, each of which emits steps from a family.

        p(x, z) = initial[z[0]] * product over t > 0 of transitions[z[t - 1], z[t]]
                                * product over t of p(x[t] | emissions[z[t]])

    Under `EM()` the fit is Baum-Welch. A transition that `allowed` forbids, or that is zero in `init`,
    stays exactly zero; any other probability stays above epsilon squared.

    Args:
        family: what one state emits, such as `lm.Gaussian("diag")`, your own `Family`, or a `Mixture`.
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

    _settings_by_component: ClassVar[tuple[str, ...]] = "allowed", "initial_prior", "transitions_prior"

    def __post_init__(self) -> None:
        vars(self)["k"] = k = checked_count(self.k, "k", 1, _MOST_STATES)
        vars(self)["family"] = checked_family(self.family)._for_components(self.k)
        vars(self)["parallel"] = checked_parallel(self.parallel)
        if self.allowed is not None:
            vars(self)["allowed"] = _checked_allowed(self.allowed, k)
        for name, most in ("initial_prior", 1), ("transitions_prior", 2):
            check_prior(prior := getattr(self, name), Dirichlet, argument=name)
            if prior is not None:
                shape = (k,) * min(np.ndim(prior.concentration), most)
                check_setting_shape(prior.concentration, shape, f"{name}'s concentration")

    @property
    def _parts(self) -> Chained:
        size = self.k, self.k if self._size is None else self._size
        if self.family._is_posterior:
            initial = InitialPosterior(*size, self.initial_prior)
            return Chained(self, (initial, TransitionsPosterior(*size, self.transitions_prior, self.allowed)))
        transitions = Transitions(*size, self.transitions_prior, self.allowed)
        return Chained(self, (Initial(*size, self.initial_prior, self._mean_length), transitions))

    # The driver's part of the model.
    _inputs = forwarded("_parts.inputs")
    _parameters = forwarded("_parts.parameters")
    _cost = forwarded("_parts.cost")
    _to_working = forwarded("_parts.to_working")
    _starts = forwarded("_parts.starts")
    _expect = forwarded("_parts.expect")
    _objective = forwarded("_parts.objective")
    _diagnosis = forwarded("_parts.diagnosis")
    _publish = forwarded("_parts.publish")
    _em = forwarded("_parts.em")
    _gradients = forwarded("_parts.gradients")
    _components = forwarded("_parts.components")

    @property
    def _n_components(self) -> int:
        return self.k

    @property
    def _inference(self) -> HMMInference:
        return HMMInference(self._parts)

    @property
    def _density(self) -> Density:
        return Density(self._inference.sample, self._parts.terms)

    def _with_conjugate_priors(self) -> Self:
        return self._replace(
            family=with_conjugate_prior(self.family),
            initial_prior=self.initial_prior or Dirichlet(1.0),
            transitions_prior=self.transitions_prior or Dirichlet(1.0),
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
            family=self._parts.resolved_family(columns, rows), _mean_length=mean_length(rows)
        )


def _checked_allowed(allowed: Any, k: int) -> Any:
    allowed = parameter_array(allowed, (k, k), "allowed")
    if is_traced(allowed):
        return allowed.astype(bool)
    allowed = np.asarray(allowed)
    if not np.isin(allowed, (0, 1)).all():
        raise ValueError("allowed must hold booleans; to start from probabilities, pass them in init.")
    check_successors(allowed, "allowed")
    return allowed.astype(bool)
