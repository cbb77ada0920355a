"""Run an estimator's starts through the driver, keep the best, and warn of that one alone."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning

from latentmix.data.frames.header import named
from latentmix.data.input.arrays import checked_count
from latentmix.estimators.inputs import Training, drawn_key
from latentmix.estimators.stopping import UntilSmall
from latentmix.fitting.driver import quiet_fit
from latentmix.fitting.request import Request
from latentmix.fitting.result.messages import FitWarning, uncertainty, unfinished
from latentmix.fitting.result.record import Fit
from latentmix.fitting.result.report import Result
from latentmix.methods.em import EM
from latentmix.models.base.model import Model
from latentmix.numerics.batching import to_host
from latentmix.numerics.meshes import apart_from_context

# The same optimum under other labels differs by rounding, and does not displace the first.
_SAME_EPSILONS = 16


class UnconvergedWarning(ConvergenceWarning, FitWarning):
    """A filter on either library's warning catches it."""


class Runner(NamedTuple):
    """What all the starts of one call of `fit` share."""

    model: Model
    data: Training
    stopping: UntilSmall | None
    """None for latentmix's own rule."""
    max_iter: int
    verbose: Any
    verbose_interval: Any = 1

    def from_own_starts(self, n_init: int | None, random_state: Any) -> Fit:
        """The search, or `n_init` starts in one batch."""
        restarts = "auto" if n_init is None else n_init
        return self._reported(self._run(drawn_key(random_state), self.stopping, restarts, None))

    def from_each(self, starts: Iterable[Any]) -> Fit:
        """By plain steps, so that `max_iter` of them lead where scikit-learn's do."""
        results = (self._run(jax.random.key(0), self.stopping or EM(), 1, start) for start in starts)
        best = next(results)
        for result in results:
            best = result if _is_better(result.fit, best.fit) else best
        return self._reported(best)

    def _run(self, key: Any, method: Any, restarts: Any, init: Any) -> Result:
        level = int(self.verbose) if isinstance(self.verbose, bool | np.bool_) else self.verbose
        is_verbose = checked_count(level, "verbose", 0, 2**31 - 1) > 0
        interval = checked_count(self.verbose_interval, "verbose_interval", 1, 2**31 - 1)
        x, weights, header = self.data
        request = Request(
            key=key,
            model=self.model,
            x=named(x, header),
            weights=weights,
            weighting="counts",
            init=init,
            method=method,
            restarts=restarts,
            max_iter=self.max_iter,
            tol=None if self.stopping is None else self.stopping.tol,
            progress=is_verbose or None,
        )
        with jax.enable_x64(True):
            fit, messages = apart_from_context(quiet_fit, request)
        if is_verbose:
            for step in range(interval, int(fit.n_iter) + 1, interval):
                print(f"  step {step}: objective {fit.trace[step - 1]:.8g}")
            ending = "Converged" if fit.converged else "Stopped"
            print(f"{ending} after {fit.n_iter} step(s), with objective {fit.objective:.8g}.")
        return Result(to_host(fit), messages)

    def _reported(self, result: Result) -> Fit:
        fit, messages = result
        is_cut_short = not fit.converged and not fit.diagnostics.non_finite
        # The driver's warning of non-convergence is left out, as it names arguments that an estimator lacks.
        unsaid = [unfinished(fit, EM())] * is_cut_short
        if self.stopping is not None or self.max_iter == 0:
            # Runs that stop early seldom reach equal objectives, even on the way to the same optimum, so the
            # warning that only one start reached the best is left out.
            unsaid += uncertainty(fit)
        for message in messages:
            if message not in unsaid:
                warnings.warn(str(message), FitWarning, stacklevel=4)
        if is_cut_short and self.max_iter > 0:
            text = f"the best start did not converge in {fit.n_iter} step(s). Raise max_iter or tol."
            warnings.warn(text, UnconvergedWarning, stacklevel=4)
        return fit


def _is_better(fit: Fit, best: Fit) -> bool:
    """As in the driver, a sound result comes before a higher one."""
    mine, theirs = ((bool(f.diagnostics.non_finite), bool(f.diagnostics.spurious.any())) for f in (fit, best))
    if mine != theirs:
        return mine < theirs
    rounding = _SAME_EPSILONS * np.finfo(best.objective.dtype).eps * abs(best.objective)
    return bool(fit.objective > best.objective + rounding)
