"""The hidden Markov model."""

from typing import Any, ClassVar, Literal, Self, final

import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import checked_choice, checked_count
from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.input.parameters import (
    check_setting_shape,
    parameter_array,
)
from latentmix.data.input.sequences import sequence_of_rows
from latentmix.data.layout.rows import Data, mean_length
from latentmix.families.conjugate.views import with_conjugate_prior
from latentmix.families.covariates import Covariates, with_named_covariates
from latentmix.families.custom.adapter import checked_family
from latentmix.families.priors import Dirichlet, check_prior
from latentmix.families.regression.autoregression import Autoregression
from latentmix.models.base.abilities import Density
from latentmix.models.base.model import forwarded
from latentmix.models.base.sequential import Sequential, checked_parallel
from latentmix.models.hmm.base import Chained, HMMParams
from latentmix.models.hmm.scoring import HMMInference
from latentmix.models.latent.chain import Initial, Transitions, check_successors
from latentmix.models.latent.posteriors import InitialPosterior, TransitionsPosterior
from latentmix.models.latent.softmax import SoftmaxTransitions
from latentmix.models.latent.stationary import Stationary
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
        transitions_on: covariates, by name or by position, on which each row of the transitions depends by a
            multinomial logit. Those of row t drive the move into step t.
        initial: "free" fits the first state's probabilities. "stationary" makes them the chain's stationary
            distribution, as suits a series that began long before it was first observed.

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
    transitions_on: Any = None
    initial: Literal["free", "stationary"] = static(default="free")
    _size: Any = resolved()
    _mean_length: Float[Array, ""] = resolved()

    _settings_by_component: ClassVar[tuple[str, ...]] = "allowed", "initial_prior", "transitions_prior"

    def __post_init__(self) -> None:
        vars(self)["k"] = k = checked_count(self.k, "k", 1, _MOST_STATES)
        if not isinstance(self.family, Autoregression):
            vars(self)["family"] = checked_family(self.family)._for_components(self.k)
        vars(self)["parallel"] = checked_parallel(self.parallel)
        if self.allowed is not None:
            vars(self)["allowed"] = _checked_allowed(self.allowed, k)
        for name, most in ("initial_prior", 1), ("transitions_prior", 2):
            check_prior(prior := getattr(self, name), Dirichlet, argument=name)
            if prior is not None:
                shape = (k,) * min(np.ndim(prior.concentration), most)
                check_setting_shape(prior.concentration, shape, f"{name}'s concentration")
        if self.transitions_on is not None:
            vars(self)["transitions_on"] = Covariates.of(self.transitions_on, "transitions_on")
            if self.transitions_prior is not None:
                raise ValueError(
                    "transitions_prior is for transitions that are the same at every step; leave it out."
                )
        if checked_choice(self.initial, "initial", ("free", "stationary")) == "stationary":
            self._check_stationary()

    def __repr__(self) -> str:
        return super().__repr__().replace(", initial='free'", "")

    def _check_stationary(self) -> None:
        if self.transitions_on is not None:
            raise ValueError(
                "transitions that follow covariates have no one stationary distribution; "
                'leave out initial="stationary".'
            )
        if self.initial_prior is not None:
            raise ValueError(
                'initial="stationary" leaves the first state no parameters; leave initial_prior out.'
            )
        if self.allowed is not None and not is_traced(self.allowed):
            from scipy.sparse.csgraph import connected_components

            if connected_components(self.allowed, connection="strong")[0] > 1:
                raise ValueError(
                    'initial="stationary" needs every state to be reachable from every other, which allowed '
                    "forbids; leave it out."
                )

    @property
    def _parts(self) -> Chained:
        size = self.k, self.k if self._size is None else self._size
        if self.family._is_posterior:
            initial = InitialPosterior(*size, self.initial_prior)
            return Chained(self, (initial, TransitionsPosterior(*size, self.transitions_prior, self.allowed)))
        first = (
            Stationary(*size)
            if self.initial == "stationary"
            else Initial(*size, self.initial_prior, self._mean_length)
        )
        if self.transitions_on is not None:
            return Chained(self, (first, SoftmaxTransitions(*size, self.transitions_on, self.allowed)))
        return Chained(self, (first, Transitions(*size, self.transitions_prior, self.allowed)))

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
        if self.transitions_on is not None or self.initial == "stationary":
            raise ValueError(
                'transitions_on and initial="stationary" have no conjugate prior, so Variational cannot take '
                "them; fit the model itself."
            )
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
        family = self.family._inspect(data, None if params is None else params.emissions)
        on = self.transitions_on
        return self._replace(family=family, transitions_on=on and on.inspected(data))

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        family, on = self._parts.resolved_family(columns, rows), self.transitions_on
        return self._replace(
            family=family, transitions_on=on and on.resolved_on(rows), _mean_length=mean_length(rows)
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
