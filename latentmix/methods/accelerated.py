"""Expectation-maximization with safeguarded leaps."""

from typing import Any, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from latentmix.methods import probing
from latentmix.methods.base import Method
from latentmix.methods.em import EM
from latentmix.methods.safeguarded import safeguarded
from latentmix.methods.secants import Secants
from latentmix.methods.strides import SLOWEST_RATE, measure, scaled_step
from latentmix.models.base.model import Model
from latentmix.models.base.probes import Probes
from latentmix.numerics.batching import select
from latentmix.numerics.coordinates import Vector
from latentmix.numerics.derivatives import constant_where, safe_sqrt
from latentmix.numerics.linalg import epsilon
from latentmix.problem.problem import Problem
from latentmix.problem.results import Report

_PLAIN, _LEAP, _LANDING = range(3)
# In standard deviations. Early steps choose the basin, which a long leap might leave.
_FIRST_REACH, _LONGEST_REACH = 0.1, 1.0
_SHORTENING, _LENGTHENING = 0.25, 2.0
# A leap costs a pass, so it must add this share of a step.
_WORTHWHILE = 0.5
# The predicted gain is multiplied by this, as the secants may capture only part of a slow mode.
_CAUTION = 4
# A step shorter than this many epsilons, in standard deviations, is treated as rounding error.
_CLEAR_STEP = 1000
# Probes are extra leaps that a model proposes before a run ends. They begin when the remaining gain is under
# the first value, and are repeated if they gained more than the second. Both are per unit weight.
_PROBING_GAIN, _REPROBING_GAIN = 1e-4, 2e-4
# A run has stalled if this many passes together gain less than this, per unit weight.
_LEVEL_PASSES, _LEVEL_GAIN = 100, 1e-4
_NOISE_DECAY = 0.99


class _Trial(NamedTuple):
    params: Any
    kind: Int[Array, ""]
    """Reached by a plain step, by a leap, or by the step after a leap."""
    move: Vector
    last_step: Vector
    """The EM step from where `move` began."""


class _State(NamedTuple):
    trial: _Trial
    fallback: _Trial
    """The plain step from the accepted parameters."""
    accepted: Report
    highest: Float[Array, ""]
    secants: Secants
    reach: Float[Array, ""]
    probed: Int[Array, ""]
    """How far the model's probes have got, as `probing` counts it. All that follows is for such a model."""
    is_probing: Bool[Array, ""]
    probed_from: Float[Array, ""]
    """The objective when this round of probes began."""
    noise: Float[Array, ""]
    """The largest recent fall in a plain step, which only rounding can cause."""
    mark: Float[Array, ""]
    """The objective when the climb was last found not to be level."""
    level_passes: Int[Array, ""]
    """Since then."""


@final
class AcceleratedEM(Method):
    """EM with quasi-Newton leaps, after Jamshidian and Jennrich (1997). It is the default where it applies.

    The last few steps predict where EM is heading. As in SQUAREM (Varadhan and Roland, 2008), a leap
    toward there is followed by a plain step, which restores every constraint. The result is kept only if
    the objective has not fallen. Each step of the fit is one pass, so the trace is level during a leap.

    For a family with no M-step of its own, this is `GeneralizedEM()`.

    Example:
        >>> import jax, numpy as np, latentmix as lm
        >>> x = np.repeat(np.arange(10), [162, 267, 271, 185, 111, 61, 27, 8, 3, 1])
        >>> key, model = jax.random.key(0), lm.Mixture(lm.Poisson(), k=2)
        >>> fast, plain = (lm.fit(key, model, x, method=m, restarts=1) for m in (lm.AcceleratedEM(), lm.EM()))
        >>> bool(5 * fast.n_iter < plain.n_iter)
        True
    """

    _is_em: ClassVar[bool] = True
    _can_run_padded: ClassVar[bool] = True
    _copies: ClassVar[int] = 3

    def _for(self, model: Model) -> Method:
        if (em := model._em) and em.extrapolated is None:
            raise ValueError(
                f"{model} has EM steps that are not smooth, so AcceleratedEM cannot extrapolate them; "
                "use lm.EM()."
            )
        return safeguarded(self, model) if model._em else EM()._for(model)

    def _init(self, problem: Problem, params: Any) -> _State:
        unknown = problem.unknown(params)
        step = jax.eval_shape(lambda p: scaled_step(problem.changes(p, p)), params)
        zeros = jnp.zeros(step.size + sum(leaf.size for leaf in jax.tree.leaves(params)), step.dtype)
        trial, reach = _Trial(params, jnp.int32(_PLAIN), zeros, zeros), jnp.array(_FIRST_REACH, step.dtype)
        return _State(
            trial=trial,
            fallback=trial,
            accepted=unknown,
            highest=unknown.objective,
            secants=Secants.none(zeros),
            reach=reach,
            probed=jnp.int32(0),
            is_probing=jnp.array(False),
            probed_from=unknown.objective,
            noise=jnp.zeros_like(unknown.objective),
            mark=unknown.objective,
            level_passes=jnp.int32(0),
        )

    def _step(self, problem: Problem, state: _State) -> tuple[_State, Report]:
        params, kind, move, last_step = state.trial
        objective, statistics, stepped = problem.update(params)
        difference, unravel = ravel_pytree(jax.tree.map(jnp.subtract, stepped, params))
        size = len(move) - len(difference)
        stride = measure(problem.changes(params, stepped), last_step[:size])
        # The derivative of a leap from secants that are mostly rounding would be noise, much enlarged.
        is_rounding = _length(stride.step) < _CLEAR_STEP * epsilon(objective)
        step = constant_where(is_rounding, jnp.concatenate([stride.step, difference]))
        secants = state.secants.including(move, last_step - step, size)
        way = secants.leap(step, size)

        is_sound = jnp.isfinite(objective) & jnp.isfinite(step).all()
        has_risen = objective >= state.highest - jnp.maximum(problem.rounding(objective), state.noise)
        accepts = (kind == _PLAIN) | ((kind == _LANDING) & is_sound & has_risen)
        goes_on = accepts | ((kind == _LEAP) & is_sound)
        slowest = (stride.step**2).sum() / (1 - SLOWEST_RATE)
        # The first few secants, as after a lost leap, may have missed the slowest mode.
        foreseen = jnp.where(secants.is_full(), _CAUTION * (way[:size] * stride.step).sum(), jnp.inf)
        gain = 0.5 * jnp.minimum(foreseen, slowest)
        remaining_gain = jnp.where(
            stride.is_noise & (kind == _PLAIN), 0, jnp.maximum(stride.remaining_gain, gain)
        )
        current = Report(params, objective, statistics.counts, remaining_gain, stride.movement)
        # A pass that accepts nothing counts toward convergence only if its own gain and movement are small.
        waiting = state.accepted._replace(
            remaining_gain=jnp.maximum(state.accepted.remaining_gain, jnp.where(is_sound, gain, jnp.inf)),
            movement=jnp.maximum(state.accepted.movement, jnp.where(is_sound, stride.movement, jnp.inf)),
        )
        report = select(accepts, current, waiting)

        reach = state.reach * jnp.where(kind == _LANDING, _LENGTHENING, 1)
        step_length, full_length = _length(stride.step), _length((way - step)[:size])
        length = jnp.minimum(full_length, jnp.maximum(jnp.minimum(reach, _LONGEST_REACH), step_length))
        beyond = constant_where(is_rounding, (way - step) * (length / jnp.where(length > 0, full_length, 1)))
        leaps = accepts & (length > _WORTHWHILE * step_length) & ~stride.is_noise
        plain = _Trial(stepped, jnp.where(kind == _LEAP, _LANDING, jnp.int32(_PLAIN)), step, step)
        leap = _Trial(
            problem.extrapolated(stepped, unravel(beyond[size:])), jnp.int32(_LEAP), step + beyond, step
        )
        onward = state._replace(
            trial=select(goes_on, select(leaps, leap, plain), state.fallback),
            fallback=select(accepts, plain, state.fallback),
            accepted=report,
            highest=jnp.where(kind == _PLAIN, objective, jnp.maximum(state.highest, report.objective)),
            # After a rejected leap the secants are discarded, as they would mislead the next leap too.
            secants=select(goes_on, secants, Secants.none(step)),
            reach=jnp.where(goes_on, jnp.where(leaps, length, reach), _SHORTENING * state.reach),
        )
        if probes := problem.probes(stepped):
            return _probing(problem, state, _levelled(problem, state, onward), probes, accepts, goes_on)
        return onward, report


def _levelled(problem: Problem, old: _State, state: _State) -> _State:
    """Judge a noisy climb that has become level by its mean gain in a pass.

    Near a singular covariance, or on a steep trend, the steps are mostly rounding and never become small.
    """
    accepted = state.accepted
    fall = jnp.where(old.trial.kind == _PLAIN, old.accepted.objective - accepted.objective, 0)
    noise = jnp.maximum(_NOISE_DECAY * state.noise, jax.lax.stop_gradient(fall))
    gained = problem.per_unit_weight(accepted.objective - state.mark - noise, accepted.params)
    passes = jnp.where(gained > _LEVEL_GAIN, 0, state.level_passes + 1)
    is_level = (passes >= _LEVEL_PASSES) & (noise > problem.rounding(accepted.objective))
    mean_gain = jnp.maximum(gained, 0) / jnp.maximum(passes, 1).astype(gained.dtype)
    remaining_gain = jnp.minimum(accepted.remaining_gain, jnp.where(is_level, mean_gain, jnp.inf))
    return state._replace(
        accepted=accepted._replace(remaining_gain=remaining_gain),
        noise=noise,
        mark=jnp.where(passes == 0, accepted.objective, state.mark),
        level_passes=passes,
    )


def _probing(
    problem: Problem, old: _State, state: _State, probes: list[Probes], accepts: Array, goes_on: Array
) -> tuple[_State, Report]:
    """Near the end, leap by each probe until that loses. Until then, nothing is known of the gain."""
    accepted, trial = state.accepted, state.trial
    is_landing = old.is_probing & (trial.kind == _LANDING)
    landing = probing.landing(probes, old.probed, old.fallback.params, trial.params)
    trial = trial._replace(params=select(is_landing, landing, trial.params))

    probed = jnp.where(old.is_probing & ~goes_on, probing.after_loss(old.probed), old.probed)
    # If a round of probes gained enough, the same probes may gain again, so another round begins.
    gained = problem.per_unit_weight(accepted.objective - state.probed_from - state.noise, accepted.params)
    begins = ~probing.next_useful(probes, probed)[1] & ~old.is_probing & (gained > _REPROBING_GAIN)
    probed = jnp.where(begins, 0, probed)
    upcoming, is_left = probing.next_useful(probes, probed)
    is_near = is_left & (accepted.remaining_gain < _PROBING_GAIN)
    leaps, zeros = accepts & is_near, jnp.zeros_like(trial.move)
    params, after = probing.leap(probes, upcoming, trial.params, leaps)
    is_probing = leaps | is_landing
    infinity = jnp.full_like(state.highest, jnp.inf)
    unknown = accepted._replace(remaining_gain=infinity, movement=infinity)
    return state._replace(
        trial=select(leaps, _Trial(params, jnp.int32(_LEAP), zeros, zeros), trial),
        # Probes do not use the secants, so a rejected probe must not shorten later leaps.
        reach=jnp.where(old.is_probing, old.reach, state.reach),
        probed=jnp.where(leaps, after, probed),
        is_probing=is_probing,
        probed_from=jnp.where(probed == 0, accepted.objective, state.probed_from),
    ), select(is_near | is_probing, unknown, accepted)


def _length(vector: Array) -> Array:
    return safe_sqrt((vector**2).sum())
