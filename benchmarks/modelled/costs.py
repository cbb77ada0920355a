"""The time of a program: each kernel takes the longest of its traffic, its arithmetic and its launch."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.modelled.program import Conditional, Kernel, Loop, Node

# About five sixths of the data sheet's 3.35 TB/s, and three quarters of its 67 and 495 TFLOP/s.
BYTES_PER_SECOND, FLOAT32_PER_SECOND, _TF32_PER_SECOND = 2.8e12, 50e12, 370e12
_TF32_PRODUCTS = 3
_LAUNCH_SECONDS = 2.5e-6
# The host must read a flag before it can choose a branch, or go on with a loop of unknown length.
_WAIT_SECONDS = 15e-6


class Route(NamedTuple):
    """The way through a program. What it leaves open goes as on easy data: by the cheapest branch, and once
    through a loop of unknown length.
    """

    kernel: str
    """The named scope of the guard's branch."""
    exception_turns: int = 0
    """Of the loop over the components that take the exact kernel beside the fast one."""


class Cost(NamedTuple):
    kernels: int
    bytes: float
    seconds: float


def cost_of(nodes: list[Node], route: Route) -> Cost:
    costs = [(times, _own_cost(node)) for node, times in executed(nodes, route)]
    return Cost(*(sum(times * cost[field] for times, cost in costs) for field in range(len(Cost._fields))))


def executed(nodes: list[Node], route: Route, times: int = 1) -> Iterator[tuple[Node, int]]:
    """Every node on the route, with how often it runs. A loop counts once for each of its turns."""
    for node in nodes:
        if isinstance(node, Loop):
            turns = times * _turns(node, route)
            yield node, turns
            yield from executed(node.body, route, turns)
        else:
            yield node, times
            if isinstance(node, Conditional):
                yield from executed(_branch(node, route), route, times)


def body_of(nodes: list[Node], scope: str, route: Route) -> list[Node]:
    """One turn of the first loop that stands directly in this named scope."""
    return next(node.body for node, _ in executed(nodes, route) if _is_loop_of(node, scope))


def takes(nodes: list[Node], route: Route) -> bool:
    """Whether the program has this branch of the guard."""
    return _mentions(nodes, route.kernel) > 0


def _own_cost(node: Node) -> Cost:
    if not isinstance(node, Kernel):
        return Cost(0, 0, 0 if isinstance(node, Loop) and node.turns else _WAIT_SECONDS)
    tensor = node.tensor_operations
    # Any other operation takes the place of a multiply-add, which counts as two.
    arithmetic = (node.product_operations - tensor + 2 * node.other_operations) / FLOAT32_PER_SECOND
    limits = node.bytes / BYTES_PER_SECOND, arithmetic + _TF32_PRODUCTS * tensor / _TF32_PER_SECOND
    return Cost(node.launches, node.bytes, max(*limits, node.launches * _LAUNCH_SECONDS))


def _is_loop_of(node: Node, scope: str) -> bool:
    # A transformation wraps the scope's name, as in "vmap(name)/while".
    return isinstance(node, Loop) and node.scope.removesuffix("/while").rstrip(")").endswith(scope)


def _turns(loop: Loop, route: Route) -> int:
    return route.exception_turns if _is_loop_of(loop, "exceptions") else loop.turns or 1


def _branch(conditional: Conditional, route: Route) -> list[Node]:
    """XLA merges equal code of two branches under the name of either, so the most mentions decide."""
    if route.kernel not in conditional.scope:
        named = max(conditional.branches, key=lambda branch: _mentions(branch, route.kernel))
        if _mentions(named, route.kernel):
            return named
    return min(conditional.branches, key=lambda branch: cost_of(branch, route).seconds)


def _mentions(nodes: list[Node], scope: str) -> int:
    def inside(node: Node) -> list[list[Node]]:
        return [] if isinstance(node, Kernel) else [node.body] if isinstance(node, Loop) else node.branches

    return sum((scope in node.scope) + sum(_mentions(own, scope) for own in inside(node)) for node in nodes)
