"""Run an estimator's starts through the driver, keep the best, and warn of that one alone."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning

from latentmix.data.frames.header import named
from latentmix.data.input.arrays import checked_count
from latentmix.estimators.inputs import Training, drawn_key
from latentmix.estimators.stopping import UntilSmall
from latentmix.families.priors import StickBreaking
from latentmix.fitting.driver import quiet_fit
from latentmix.fitting.request import Request
from latentmix.fitting.result.messages import FitWarning, uncertainty, unfinished
from latentmix.fitting.result.record import Fit
from latentmix.fitting.result.report import Result
from latentmix.methods.em import EM
from latentmix.models.base.model import Model
from latentmix.models.kmeans.model import KMeans
from latentmix.models.variational import without_posterior
from latentmix.numerics.batching import to_host
from latentmix.numerics.meshes import apart_from_context

# The same optimum under other labels differs by rounding, and does not displace the first.
_SAME_EPSILONS = 16


class UnconvergedWarning(ConvergenceWarning, FitWarning):
    """A filter on either library's warning catches it."""


class Run(NamedTuple):
    start: Any
    """The parameters that it began from, or None if the driver drew them."""
    fit: Fit
    messages: Any


class Runner(NamedTuple):
    """What all the starts of one call of `fit` share."""

    model: Model
    data: Training
    stopping: UntilSmall | None
    """None for latentmix's own rule."""
    max_iter: int
    verbose: Any
    verbose_interval: Any = 1

    def from_own_starts(self, n_init: int | None, random_state: Any) -> Run:
        """The search, or `n_init` starts in one batch."""
        restarts = "auto" if n_init is None else n_init
        run = Run(None, *self._run(drawn_key(random_state), self.stopping, restarts, None))
        self._warn(run)
        return run

    def from_each(self, starts: Iterable[Any], improves: Callable[[Run, Run], bool] | None = None) -> Run:
        """By plain steps, so that `max_iter` of them lead where scikit-learn's do.

        `improves` says whether a run displaces the best so far, if both are equally sound.
        """
        method = self.stopping or EM()
        runs = (Run(start, *self._run(jax.random.key(0), method, 1, start)) for start in starts)
        best = next(runs)
        for run in runs:
            mine, theirs = _faults(run.fit), _faults(best.fit)
            is_better = mine < theirs if mine != theirs else (improves or ends_higher)(run, best)
            best = run if is_better else best
        self._warn(best)
        return best

    def _run(self, key: Any, method: Any, restarts: Any, init: Any) -> Result:
        level = int(self.verbose) if isinstance(self.verbose, bool | np.bool_) else self.verbose
        is_verbose = checked_count(level, "verbose", 0, 2**31 - 1) > 0
        interval = checked_count(self.verbose_interval, "verbose_interval", 1, 2**31 - 1)
        x, weights, header = self.data
        # A fit with labels never sorts a Dirichlet process's components by size, and -1 leaves every row
        # free. So the components keep the numbers that they have in the start, as in scikit-learn.
        labels = np.full(len(weights), -1) if init is not None and _has_sticks(self.model) else None
        request = Request(
            key=key,
            model=self.model,
            x=named(x, header),
            weights=weights,
            weighting="counts",
            labels=labels,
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

    def _warn(self, run: Run) -> None:
        _, fit, messages = run
        is_cut_short = not fit.converged and not fit.diagnostics.non_finite
        # The driver's warning of non-convergence is left out, as it names arguments that an estimator lacks.
        unsaid = [unfinished(fit, EM())] * is_cut_short
        if self.stopping is not None or self.max_iter == 0:
            # Runs that stop early seldom reach equal objectives, even on the way to the same optimum, so the
            # warning that only one start reached the best is left out.
            unsaid += uncertainty(fit)
        for message in messages:
            if message not in unsaid:
                # scikit-learn's k-means has a ConvergenceWarning for ending with too few clusters.
                is_short = isinstance(self.model, KMeans) and message.finding.startswith("empty")
                warnings.warn(str(message), UnconvergedWarning if is_short else FitWarning, stacklevel=4)
        if is_cut_short and self.max_iter > 0:
            text = f"the best start did not converge in {fit.n_iter} step(s). Raise max_iter or tol."
            warnings.warn(text, UnconvergedWarning, stacklevel=4)


def is_higher(objective: Any, best: Any) -> bool:
    """By more than rounding."""
    return bool(objective > best + _SAME_EPSILONS * np.finfo(best.dtype).eps * abs(best))


def ends_higher(run: Run, best: Run) -> bool:
    return is_higher(run.fit.objective, best.fit.objective)


def _faults(fit: Fit) -> tuple[bool, bool]:
    """As in the driver, a sound result comes before a higher one."""
    return bool(fit.diagnostics.non_finite), bool(fit.diagnostics.spurious.any())


def _has_sticks(model: Model) -> bool:
    return isinstance(getattr(without_posterior(model), "weights_prior", None), StickBreaking)
