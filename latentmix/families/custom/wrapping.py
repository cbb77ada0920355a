"""What the adapters of a user's family and a user's model have in common."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array

from latentmix.data.columns import Columns
from latentmix.data.frames.header import CellKind
from latentmix.data.input.cells import Violation
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Measure
from latentmix.families.custom.parameters import check_shapes, matched_to_constraints
from latentmix.families.custom.statistics import Faults, as_floats, find_faults
from latentmix.families.custom.subclassing import defines, defines_pair
from latentmix.numerics.batching import is_traced
from latentmix.numerics.coordinates import Cursor
from latentmix.parameters.description import Described, Given, describe
from latentmix.parameters.fixed import Fixed


class Wrapper:
    """A subclass is a record with these four fields, and stands where the user put their object."""

    definition: Any
    _n_columns: int | None
    _columns: Columns
    _faults: Faults | None
    _em_methods: ClassVar[tuple[str, str]]
    """What the user's class calls the method that gives its statistics, and its M-step."""

    def __repr__(self) -> str:
        return repr(self.definition)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "definition":
            raise AttributeError(name)
        return getattr(self.definition, name)

    @property
    def _name(self) -> str:
        return type(self.definition).__name__

    @property
    def _statistics_name(self) -> str:
        return f"{self._name}.{self._em_methods[0]}"

    @property
    def _m_step_name(self) -> str:
        return f"{self._name}.{self._em_methods[1]}"

    @property
    def _has_update(self) -> bool:
        if defines_pair(self.definition, *self._em_methods):
            return True
        for pair in ("statistics", "update"), ("e_step", "m_step"):
            if all(defines(self.definition, method) for method in pair):
                raise TypeError(
                    f"{self._name}.{pair[0]} and {pair[1]} would be ignored; "
                    f"for EM, give it {' and '.join(self._em_methods)}."
                )
        return False

    @property
    def _uses_covariates(self) -> bool:
        return self.definition.takes_covariates

    def _takes(self, n_columns: int) -> list[CellKind]:
        return [CellKind.ORDERED] * n_columns

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.UNKNOWN] * n_columns

    def _violations(self, x: Any) -> list[Violation]:
        rule = (
            f"{self._name} cannot take missing cells, so drop such rows, or handle them and set takes_missing"
        )
        return [] if self.definition.takes_missing else [Violation(x != x, rule)]

    def _matched(self, given: Given) -> Any:
        if self._n_columns is not None:
            given.sizes["columns"] = self._n_columns
        return matched_to_constraints(self.definition, given, vars(self).get("_shared") or ())

    def _described(self, values: Any, argument: str = "params") -> Described:
        return describe(self._matched, values, argument)

    def _moved(self, values: Any, units: Any, cursor: Cursor, fixed: Fixed) -> Any:
        """After a step in unconstrained coordinates, each of which is scaled by its unit."""
        return self._described(values).moved(
            lambda value, unit: unit * cursor.take(*value.shape), fixed, units
        )

    @jax.default_matmul_precision("highest")
    def _call(self, method: str, first: Any, rows: Rows, *others: Any) -> Any:
        """One of the user's methods that take rows, which they get as (rows, columns)."""
        covariates = None if rows.covariates is None else rows.covariates.T
        return getattr(self.definition, method)(first, rows.x.T, *others, **self._keywords(covariates))

    def _keywords(self, covariates: Array | None) -> dict[str, Array | None]:
        return {"covariates": covariates} if self._uses_covariates else {}

    @jax.default_matmul_precision("highest")
    def _m_step(self, values: Any, statistics: Any) -> Any:
        new = getattr(self.definition, self._em_methods[1])(values, statistics)
        check_shapes(new, values, f"{self._m_step_name} must give parameters like those of init, with")
        return as_floats(new, jax.tree.leaves(values)[0].dtype)

    def _is_wholly_fixed(self, values: Any, fixed: Fixed) -> bool:
        """The user's M-step cannot see `fixed`, so it can hold all the parameters or none."""
        are_fixed = {path in fixed for path in self._described(values).by_path()}
        if len(are_fixed) > 1:
            raise ValueError(
                f"{self._m_step_name} changes all its parameters together, so EM cannot fix only some; "
                "fix them all, or pass method=lm.GeneralizedEM()."
            )
        return True in are_fixed

    def _faults_on(
        self,
        rows: Rows,
        sums: Callable[[Any, Rows], Any],
        values: Any,
        statistics_in: Callable[[Any], Any] = lambda sums: sums,
    ) -> Faults | None:
        """`sums` gives all that must add up, and `statistics_in` the part for the M-step."""
        if not self._has_update:
            return None
        return find_faults(
            self._statistics_name, sums, lambda old, own: self._m_step(old, statistics_in(own)), values, rows
        )


def wrappers_in(tree: Any) -> list[Wrapper]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Wrapper))
    return [node for node in nodes if isinstance(node, Wrapper)]


def check_statistics(model: Any, over_steps_for: str | None = None) -> None:
    """Refuse a resolved model whose user's statistics do not add up, where its values are known.

    `over_steps_for` names what is about to add those of different steps.
    """
    for wrapper in wrappers_in(model):
        if wrapper._faults is None or is_traced(wrapper._faults):
            continue
        if np.any(wrapper._faults.over_rows):
            raise ValueError(
                f"the results of {wrapper._statistics_name} do not add up over rows; make each a sum over "
                "the rows that is weighted by its last argument, and leave any division to "
                f"{wrapper._m_step_name}."
            )
        if over_steps_for and np.any(wrapper._faults.over_steps):
            raise ValueError(
                f"the statistics of {wrapper._statistics_name} may not add up over steps, as "
                f"{over_steps_for} needs: both they and {wrapper._m_step_name} depend on the parameters. "
                "Use plain sums, or an M-step that depends on the statistics alone."
            )
