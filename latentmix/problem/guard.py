"""Choose each component's kernel: the fast one wherever it is accurate, and the exact one elsewhere."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import FastWith
from latentmix.models.base.abilities import FastKernel, supported
from latentmix.models.base.model import Model
from latentmix.numerics.batching import any_lane, lane_mean, zeros_like_result
from latentmix.numerics.derivatives import bounded_while_loop
from latentmix.numerics.devices import tensor_cores
from latentmix.problem.results import Update

# The fast kernel's largest estimated error in a log-density.
_FAST_ERROR_LIMIT = {jnp.dtype("float32"): 1e-3, jnp.dtype("float64"): 1e-8}
# With more exceptions than one component in this many, the exact kernel for all costs little more.
_COMPONENTS_PER_EXCEPTION = 3
_MOST_ATTEMPTS = 2

ComponentMask = Bool[Array, "#k"]
"""A choice of components. A single entry stands for all of them."""


def fast_kernel(model: Model) -> FastKernel:
    kernel = supported(model._em).fast
    assert kernel is not None
    return kernel


class Needs(NamedTuple):
    """The components for which a faster arithmetic will not do."""

    exact: ComponentMask
    """Those that the fast kernel would get wrong."""
    plain_products: ComponentMask | None = None
    """Those that it would get wrong on tensor cores. None where tensor cores are not tried."""

    def can_use_tensor_cores(self, exact: ComponentMask) -> Bool[Array, ""]:
        """Whether they do for all the components, in every lane, that are not treated exactly."""
        if self.plain_products is None:
            return jnp.array(False)
        return ~any_lane((self.plain_products & ~exact).any())


class _Attempts(NamedTuple):
    left: Int[Array, ""]
    needs: Needs
    update: Update


def needs_of(model: Model, params: Any, lanes: int = 1) -> Needs:
    kernel = fast_kernel(model)
    errors, terms = jnp.atleast_1d(kernel.error(params)), kernel.tensor_core_terms(params)
    limit = _FAST_ERROR_LIMIT[errors.dtype]
    if not tensor_cores.are_worthwhile(errors.dtype, terms, model._n_components * lanes):
        return Needs(~(errors < limit))
    return Needs(~(errors < limit), ~(errors * tensor_cores.error_growth(terms) < limit))


def guarded_step(
    step: Callable[[Any, Needs], Update], needs_of: Callable[[Any, Any], Needs], given: Any, params: Any
) -> Update:
    """A step that is accurate for its input and its output.

    A wide component can come out of a step narrow, with too few digits in its variance. The step is then
    taken again. Both functions take `given` first, and may not close over an array.
    """

    def attempt(given: Any, state: _Attempts) -> _Attempts:
        update, needs = step(given, state.needs), state.needs
        later, exact = needs_of(given, update.params), needs.exact
        was_rough = any_lane((later.exact & ~exact).any())
        was_rough |= needs.can_use_tensor_cores(exact) & ~later.can_use_tensor_cores(exact)
        left = jnp.where(was_rough & ~_are_too_many(exact), state.left - 1, 0)
        return _Attempts(left, jax.tree.map(jnp.logical_or, needs, later), update)

    # As a loop, so that the step is compiled once.
    needs = needs_of(given, params)
    start = _Attempts(jnp.int32(_MOST_ATTEMPTS), needs, zeros_like_result(step, given, needs))
    return bounded_while_loop(lambda state: state.left > 0, attempt, _MOST_ATTEMPTS, given, start).update


def expect(
    model: Model, params: Any, rows: Data, fast_constant: Float[Array, ""] | float, needs: Needs
) -> tuple[Float[Array, ""], Any]:
    """The E-step, by the fastest kernels that meet the needs. Named scopes tell them apart in a profile."""
    exact = needs.exact

    def fast(on_tensor_cores: bool, has_exceptions: bool) -> tuple[Array, Any]:
        options = FastWith(exact if has_exceptions else None, on_tensor_cores)
        on_part = _expect_mostly_fast if has_exceptions else _expect_fast
        arithmetic = "tensor_cores" if on_tensor_cores else "plain_products"
        with jax.named_scope(f"{arithmetic}/{'mostly_fast' if has_exceptions else 'fast_kernel'}"):
            objective, statistics = rows.total(lambda part: on_part(model, params, part, options))
        return objective + fast_constant, statistics

    @jax.named_scope("exact_kernel")
    def all_exact() -> tuple[Array, Any]:
        return rows.total(lambda part: model._expect(params, part, False))

    arithmetics = [False] if needs.plain_products is None else [False, True]
    mixes = [False, True] if _allows_exceptions(exact) else [False]
    branches = [partial(fast, *choice) for choice in itertools.product(arithmetics, mixes)]
    choice = jnp.where(needs.can_use_tensor_cores(exact), len(mixes), 0) + jnp.where(
        any_lane(exact.any()), 1, 0
    )
    return jax.lax.switch(jnp.where(_are_too_many(exact), len(branches), choice), [*branches, all_exact])


def _allows_exceptions(exact: ComponentMask) -> bool:
    return len(exact) >= _COMPONENTS_PER_EXCEPTION


def _are_too_many(exact: ComponentMask) -> Bool[Array, ""]:
    """Whether all the components of all the lanes take the exact kernel."""
    most = len(exact) // _COMPONENTS_PER_EXCEPTION
    return lane_mean(exact.sum(dtype=jnp.float32)) > most


def _expect_fast(model: Model, params: Any, rows: Rows, options: FastWith) -> tuple[Array, Any]:
    return model._expect(params, rows, options)


_expect_mostly_fast = jax.custom_jvp(_expect_fast)


@_expect_mostly_fast.defjvp
def _tangents_by_the_exact_kernel(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    """Reverse mode cannot go through the loop over the exceptions, whose length is not static."""

    def exactly(model: Model, params: Any, rows: Rows) -> tuple[Array, Any]:
        objective, statistics = model._expect(params, rows, False)
        return objective - fast_kernel(model).constant(rows), statistics

    return jax.jvp(exactly, primals[:3], tangents[:3])
