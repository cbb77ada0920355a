"""Compile a function for an H100, and read the result as kernels, loops and conditionals."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

# What XLA would otherwise ask the driver, for the SXM card with 80 GB.
_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}
_NOT_LAUNCHED = "parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "async-done"
_SELECTIONS = "slice", "dynamic-slice", "gather"
_ARITHMETIC = "add", "subtract", "multiply", "divide", "maximum", "minimum", "compare", "select", "abs"
_TRANSCENDENTAL = "exponential", "log", "log-plus-one", "sqrt", "rsqrt", "power", "tanh"
# A multiprocessor has 128 lanes for arithmetic, and 16 for these.
_TRANSCENDENTAL_COST = 8
# A radix sort of 32-bit keys takes a pass for each byte, unless they all fit in shared memory.
_SORTING_PASSES, _SORTED_IN_ONE_KERNEL = 4, 2**13


class Kernel(NamedTuple):
    name: str
    scope: str
    """JAX's name stack, with the library's `jax.named_scope`s."""
    launches: int
    bytes: float
    product_operations: float
    tensor_operations: float
    """Those of the products' operations that may run on tensor cores."""
    other_operations: float


class Loop(NamedTuple):
    scope: str
    turns: int | None
    """None if only the data decide."""
    body: list["Node"]


class Conditional(NamedTuple):
    scope: str
    branches: list[list["Node"]]


Node = Kernel | Loop | Conditional


class Instruction(NamedTuple):
    name: str
    arrays: list[tuple[int, list[int]]]
    """The bytes in an element, and the shape, of each result."""
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(width * math.prod(shape) for width, shape in self.arrays)

    def attribute(self, pattern: str) -> str:
        return found[1] if (found := re.search(pattern, self.attributes)) else ""


Computation = dict[str, Instruction]


def compiled_for_h100(function: Callable[..., Any], *shapes: tuple[int, ...]) -> jax.stages.Compiled:
    """For float32 arguments of these shapes. Autotuning needs a card, so XLA's first choices stand."""
    card = " ".join(f"{field}: {value}" for field, value in _CARD.items())
    target = f'platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{{card}}}'
    target += " dnn_version_info {major: 9 minor: 12}"
    (device,) = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1").devices
    sharding = jax.sharding.SingleDeviceSharding(device)
    # The library chooses its algorithms by the default back end, while it is traced.
    with mock.patch("jax.default_backend", return_value="gpu"):
        traced = jax.jit(function).trace(
            *(jax.ShapeDtypeStruct(s, "float32", sharding=sharding) for s in shapes)
        )
        lowered = traced.lower()
    return lowered.compile({"xla_gpu_autotune_level": 0})


def nodes_of(text: str) -> list[Node]:
    """From the text of an optimized HLO module."""
    computations = dict(_computations(text))

    def read(name: str) -> Iterator[Node]:
        for instruction in computations[name].values():
            scope = instruction.attribute(r'op_name="(.*?)"')
            if instruction.opcode == "while":
                turns = instruction.attribute(r'"known_trip_count":\{"n":"(\d+)')
                body = list(read(instruction.attribute(r"body=%([\w.-]+)")))
                yield Loop(scope, int(turns) if turns else None, body)
            elif instruction.opcode == "conditional":
                names = re.findall(r"%([\w.-]+)", instruction.attributes.partition(", metadata")[0])
                yield Conditional(scope, [list(read(name)) for name in names if name in computations])
            elif instruction.opcode == "call":
                yield from read(instruction.attribute(r"to_apply=%([\w.-]+)"))
            elif instruction.opcode not in _NOT_LAUNCHED:
                yield _kernel(instruction, scope, computations[name], computations)

    return list(read(re.findall(r"^ENTRY %([\w.-]+)", text, re.MULTILINE)[0]))


def _computations(text: str) -> Iterator[tuple[str, Computation]]:
    for name, body in re.findall(
        r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL
    ):
        instructions = map(_instruction, body.splitlines())
        yield name, {instruction.name: instruction for instruction in instructions}


def _instruction(line: str) -> Instruction:
    name, _, rest = line.partition(" = ")
    types, opcode, rest = re.split(r" ([a-z][\w-]*)\(", rest, maxsplit=1)
    operands, _, attributes = rest.partition(")")
    arrays = [
        (max(int(bits or 8) // 8, 1), [int(size) for size in re.findall(r"\d+", shape)])
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    ]
    return Instruction(
        name.rpartition("%")[2], arrays, opcode, re.findall(r"%([\w.-]+)", operands), attributes
    )


def _kernel(
    call: Instruction, scope: str, caller: Computation, computations: dict[str, Computation]
) -> Kernel:
    if call.opcode == "fusion":
        body = computations[call.attribute(r"calls=%([\w.-]+)")]
    else:
        body = {name: caller[name]._replace(opcode="parameter", operands=[]) for name in call.operands}
        body[call.name] = call
    written, read, products, on_tensor_cores, others = call.bytes, 0.0, 0.0, 0.0, 0.0
    for instruction, share in _needed_shares(body):
        operands = [body[name] for name in instruction.operands]
        if instruction.opcode == "parameter":
            read += share * instruction.bytes
        elif instruction.opcode in ("dynamic-update-slice", "scatter"):
            updates = operands[1 if instruction.opcode == "dynamic-update-slice" else -1]
            written = max(written - instruction.bytes, 0) + updates.bytes
        elif axes := instruction.attribute(r'lhs_contracting_dim\w*"?[=:][{\[]([\d,"]+)'):
            terms = math.prod(operands[0].arrays[0][1][int(axis)] for axis in re.findall(r"\d+", axes))
            operations = 2 * terms * math.prod(instruction.arrays[0][1])
            products += operations
            on_tensor_cores += operations * ("tf32_tf32_f32_x3" in instruction.attributes.lower())
        elif instruction.opcode in (*_ARITHMETIC, *_TRANSCENDENTAL, "reduce"):
            values = operands[0] if instruction.opcode == "reduce" else instruction
            each = _TRANSCENDENTAL_COST if instruction.opcode in _TRANSCENDENTAL else len(instruction.arrays)
            others += share * each * math.prod(values.arrays[0][1])
    sorts = [instruction.arrays[0][1] for instruction in body.values() if instruction.opcode == "sort"]
    passes = _SORTING_PASSES if any(max(shape) > _SORTED_IN_ONE_KERNEL for shape in sorts) else 1
    return Kernel(call.name, scope, passes, passes * (read + written), products, on_tensor_cores, others)


def _needed_shares(body: Computation) -> Iterator[tuple[Instruction, float]]:
    """How much of each result a kernel needs: a slice reads only its part, and an update in place none."""
    shares: dict[str, float] = defaultdict(float, {list(body)[-1]: 1.0})
    for instruction in reversed(body.values()):
        share = min(shares[instruction.name], 1.0)
        yield instruction, share
        for place, name in enumerate(instruction.operands):
            if place == 0 and instruction.opcode in _SELECTIONS:
                shares[name] += share * instruction.bytes / max(body[name].bytes, 1)
            elif place > 0 or instruction.opcode not in ("dynamic-update-slice", "scatter"):
                shares[name] = max(shares[name], share)
