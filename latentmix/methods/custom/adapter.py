"""Make a user's `step` into all that the loop asks of a method."""

from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array

from latentmix.families.custom.parameters import check_shapes
from latentmix.families.custom.subclassing import UserClass
from latentmix.methods.base import Method
from latentmix.methods.custom import method as public
from latentmix.methods.custom.view import ProblemView
from latentmix.methods.strides import measure, scaled_step
from latentmix.models.base.model import Model
from latentmix.numerics.batching import zeros_like_result
from latentmix.numerics.probability import is_key, keys_as_bits, keys_from_bits
from latentmix.problem.problem import Problem
from latentmix.problem.results import Report


class _State(NamedTuple):
    params: Any
    last_step: Array
    users_state: tuple[Array, ...] | None
    """The leaves of the user's state, with keys as their bits, so that the host and a file can hold them."""


@final
class CustomMethod(Method):
    definition: public.Method

    @property
    def _name(self) -> str:
        return type(self.definition).__name__

    def _for(self, model: Model) -> Method:
        if not model._em:
            raise ValueError(f"{model} has no M-step for {self._name} to take; use lm.Gradient(optimizer).")
        return self

    @property
    def _passes(self) -> int:
        return 2

    def _init(self, problem: Problem, params: Any) -> _State:
        no_step = zeros_like_result(lambda p: scaled_step(problem.changes(p, p)), params)
        return _State(params, no_step, _flattened(self._first_state(problem, params)))

    def _step(self, problem: Problem, state: _State) -> tuple[_State, Report]:
        update = problem.update(state.params)
        view = ProblemView(problem, state.params, update, f"{self._name}.step")
        own = self._unflattened(state.users_state, self._first_state(problem, state.params))
        with jax.default_matmul_precision("highest"):
            result = self.definition.step(view, view._params, own)
        if type(result) is not tuple or len(result) != 2:
            raise ValueError(f"{self._name}.step must give a pair: the parameters, and the state.")
        params, own = view._as_working(result[0], "the result must begin with"), self._like(result[1], own)

        stride = measure(problem.changes(*jax.lax.stop_gradient((state.params, params))), state.last_step)
        may_stop = self.definition.may_stop(own)
        gain, movement = (
            jnp.where(may_stop, size, jnp.inf) for size in (stride.remaining_gain, stride.movement)
        )
        report = Report(state.params, update.objective, update.statistics.counts, gain, movement)
        return _State(params, stride.step, _flattened(own)), report

    def _first_state(self, problem: Problem, params: Any) -> Any:
        def as_array(leaf: Any) -> Array:
            leaf = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
            if is_key(leaf):
                return leaf
            return leaf.astype(problem.total_weight.dtype if _is_float(leaf) else leaf.dtype)

        view = ProblemView(problem, params, None, f"{self._name}.init")
        return jax.tree.map(as_array, self.definition.init(view, view._params))

    def _like(self, new: Any, old: Any) -> Any:
        check_shapes(new, old, f"{self._name}.step must give a state like that of init, with")

        def cast(leaf: Any, like: Array) -> Array:
            if _is_float(leaf) and not _is_float(like):
                raise ValueError(
                    f"{self._name}.step gives a float where init gave {like.dtype}; start with 0.0."
                )
            return leaf if is_key(like) else jnp.asarray(leaf, like.dtype)

        return jax.tree.map(cast, new, old)

    def _unflattened(self, leaves: tuple[Array, ...] | None, like: Any) -> Any:
        """`like` gives only the structure, so the compiler drops the work of making it."""
        if jax.tree.map(jnp.shape, leaves) != jax.tree.map(jnp.shape, _flattened(like)):
            raise ValueError("resume is from a fit with another method; pass the same method as then.")
        return keys_from_bits(jax.tree.unflatten(jax.tree.structure(like), leaves or ()), like)


def adapted(method: Any) -> Any:
    """A user's method in its adapter, and anything else as it is."""
    return (
        CustomMethod(method)
        if isinstance(method, public.Method) and isinstance(method, UserClass)
        else method
    )


# The library's methods count as instances of the public base.
public.Method.register(Method)  # type: ignore[type-abstract]


def _flattened(state: Any) -> tuple[Array, ...] | None:
    return tuple(jax.tree.leaves(keys_as_bits(state))) or None


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(jax.dtypes.result_type(leaf), jnp.floating)
