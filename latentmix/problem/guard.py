"""Choose each component's kernel: the fast one wherever it is accurate, and the exact one elsewhere."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import FastExcept
from latentmix.models.base.abilities import FastKernel, supported
from latentmix.models.base.model import Model
from latentmix.numerics.batching import any_lane, highest_lane, zeros_like_result
from latentmix.numerics.compiling import compiled
from latentmix.problem.results import Update

# The fast kernel's largest estimated error in a log-density.
_FAST_ERROR_LIMIT = {jnp.dtype("float32"): 1e-3, jnp.dtype("float64"): 1e-8}
# With more exceptions than one component in this many, the exact kernel for all costs little more.
_COMPONENTS_PER_EXCEPTION = 3

ComponentMask = Bool[Array, "#k"]
"""A choice of components. A single entry stands for all of them."""


def fast_kernel(model: Model) -> FastKernel:
    kernel = supported(model._em).fast
    assert kernel is not None
    return kernel


def inaccurate(model: Model, params: Any) -> ComponentMask:
    """The components that the fast kernel would get wrong."""
    errors = jnp.atleast_1d(fast_kernel(model).error(params))
    return ~(errors < _FAST_ERROR_LIMIT[errors.dtype])


def guarded_step(
    step: Callable[[ComponentMask], Update], needs_exact: Callable[[Any], ComponentMask], params: Any
) -> Update:
    """A step that is accurate for its input and its output. `step` takes the components to treat exactly.

    A wide component can come out of a step narrow, with too few digits in its variance. The step is then
    taken again.
    """
    step = compiled()(step)

    def attempt(exact: ComponentMask) -> tuple[ComponentMask, Array, Update]:
        update = step(exact)
        missed = needs_exact(update.params) & ~exact
        was_exact = highest_lane(exact.sum()) > _most_exceptions(exact)
        return exact | missed, any_lane(missed.any()) & ~was_exact, update

    def attempt_if_due(state: tuple[ComponentMask, Array, Update], _: None) -> tuple[Any, None]:
        return jax.lax.cond(state[1], lambda: attempt(state[0]), lambda: state), None

    # As a loop, so that the step is compiled once.
    exact = needs_exact(params)
    start = exact, jnp.array(True), zeros_like_result(step, exact)
    return jax.lax.scan(attempt_if_due, start, length=2)[0][2]


def expect(
    model: Model, params: Any, rows: Data, fast_constant: Float[Array, ""] | float, exact: ComponentMask
) -> tuple[Float[Array, ""], Any]:
    """The E-step, by the exact kernel for at least the given components."""
    count, most = highest_lane(exact.sum().astype(jnp.int32)), _most_exceptions(exact)

    def with_constant(on_part: Callable[[Rows], Any]) -> tuple[Array, Any]:
        objective, statistics = rows.total(on_part)
        return objective + fast_constant, statistics

    def all_fast() -> tuple[Array, Any]:
        return with_constant(lambda part: model._expect(params, part, True))

    def mostly_fast() -> tuple[Array, Any]:
        exceptions = FastExcept(jnp.argsort(~exact)[:most].astype(jnp.int32), count)
        return with_constant(lambda part: _expect_mostly_fast(model, params, part, exceptions))

    def all_exact() -> tuple[Array, Any]:
        return rows.total(lambda part: model._expect(params, part, False))

    if not most:
        return jax.lax.cond(count > 0, all_exact, all_fast)
    choice = jnp.where(count > most, 2, jnp.minimum(count, 1))
    return jax.lax.switch(choice, [all_fast, mostly_fast, all_exact])


def _most_exceptions(exact: ComponentMask) -> int:
    return len(exact) // _COMPONENTS_PER_EXCEPTION


@jax.custom_jvp
def _expect_mostly_fast(model: Model, params: Any, rows: Rows, exceptions: FastExcept) -> tuple[Array, Any]:
    return model._expect(params, rows, exceptions)


@_expect_mostly_fast.defjvp
def _tangents_by_the_exact_kernel(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    """Reverse mode cannot go through the loop over the exceptions, whose length is not static."""

    def exactly(model: Model, params: Any, rows: Rows) -> tuple[Array, Any]:
        objective, statistics = model._expect(params, rows, False)
        return objective - fast_kernel(model).constant(rows), statistics

    return jax.jvp(exactly, primals[:3], tangents[:3])
