"""The part of a problem that a user's method sees."""

from typing import Any, final

import jax
from jaxtyping import Array, Float

from latentmix.families.custom.parameters import check_shapes
from latentmix.families.custom.statistics import as_floats
from latentmix.numerics.pytree import Record
from latentmix.problem.problem import Problem
from latentmix.problem.results import Update


@final
class StepStatistics(Record, eq=False):
    """Expected statistics, with the working parameters about which they were taken."""

    _sums: Any
    _params: Any

    @property
    def effective_counts(self) -> Float[Array, "k"]:
        """The weight that each component holds."""
        return self._sums.counts


@final
class ProblemView:
    """A model with its data. Parameters are those of a `Fit`. It takes care of weights and `fixed`."""

    def __init__(self, problem: Problem, working: Any, update: Update | None, name: str) -> None:
        self._problem, self._working, self._update, self._name = problem, working, update, name
        # Parameters that come back as they were handed out are spared the rounding of a conversion.
        self._handed_out: list[tuple[list[Any], Any]] = []
        self._params = self._published(working)

    @property
    def total_weight(self) -> Float[Array, ""]:
        """The number of rows, or what their weights stand for."""
        return self._problem.total_weight

    def e_step(self, params: Any, temperature: Any = None) -> tuple[Float[Array, ""], StepStatistics]:
        """The objective and the expected statistics, in one pass over the rows.

        With a `temperature`, the posterior is in proportion to the joint density to the power of one over
        that, and the objective is the free energy. Mixtures and HMMs take one.
        """
        working = self._as_working(params, "problem.e_step must get")
        if temperature is not None:
            objective, sums = self._problem.tempered(working, as_floats(temperature, self.total_weight.dtype))
        else:
            known = self._update if working is self._working else None
            objective, sums, _ = known or self._problem.update(working)
        return objective, StepStatistics(sums, working)

    def m_step(self, statistics: StepStatistics) -> Any:
        """The parameters that best fit the statistics."""
        if not isinstance(statistics, StepStatistics):
            raise TypeError(f"in {self._name}, problem.m_step must get the second result of problem.e_step.")
        return self._published(self._problem.maximized(statistics._params, statistics._sums))

    def blend(self, old: StepStatistics, new: StepStatistics, rate: Any) -> StepStatistics:
        """(1 - rate) * old + rate * new, for statistics that were taken at different parameters."""
        earlier = self._problem.recentred(old._sums, old._params, new._params)
        rate = as_floats(rate, self.total_weight.dtype)
        return new._replace(_sums=jax.tree.map(lambda a, b: a + rate * (b - a), earlier, new._sums))

    def _published(self, working: Any) -> Any:
        published = self._problem.published(working)
        self._handed_out.append((jax.tree.leaves(published), working))
        return published

    def _as_working(self, params: Any, subject: str) -> Any:
        check_shapes(params, self._params, f"in {self._name}, {subject} parameters with")
        for leaves, working in self._handed_out:
            if all(own is given for own, given in zip(leaves, jax.tree.leaves(params), strict=True)):
                return working
        return self._problem.working(as_floats(params, self.total_weight.dtype), self._working)
