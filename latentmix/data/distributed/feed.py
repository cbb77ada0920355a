"""Feed parts from the host to a compiled loop.

The loop runs in another thread, and the caller's thread reads ahead of it. So a source that is bound to its
thread works, as an SQLite cursor is, and signals are handled as in any Python code.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, count, cycle, repeat
from queue import Empty, SimpleQueue
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from latentmix.data.distributed.processes import in_unison
from latentmix.data.layout.rows import Rows
from latentmix.data.layout.transposing import cleaned, transposed
from latentmix.numerics.batching import highest_lane
from latentmix.numerics.programs.threads import POLL_SECONDS, in_background
from latentmix.numerics.pytree import Record, static

_PARTS_AHEAD = 2

# A program finds its feed by a number, which is data, so the next source of that shape does not recompile.
_FEEDS: dict[int, "Feed"] = {}
_NUMBERS = count()


class Stream(Record):
    """A feed, as compiled code sees it."""

    number: Int[Array, ""]
    turns: int = static()
    """How many parts each device gets in a pass."""
    structure: Any = static()
    leaves: tuple[jax.ShapeDtypeStruct, ...] = static()

    # A program that calls back into this process is of no use to another.
    _stays_in_memory: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return self.turns * self.leaves[0].size

    @property
    def feed(self) -> "Feed":
        return _FEEDS[int(self.number)]

    @property
    def blank(self) -> Rows:
        zeros = [jnp.zeros(leaf.shape, leaf.dtype) for leaf in self.leaves]
        return transposed(jax.tree.unflatten(self.structure, zeros))

    def fold(
        self, function: Callable[[Any, Array, Rows], Any], carry: Any, device: Any, agreed: Callable[..., Any]
    ) -> Any:
        """One pass. It ends early once the feed has failed, on all devices if they have `agreed` on that."""
        # XLA may run two passes of one program side by side, so each reads for itself.
        fetch, words = partial(_fetch, next(_NUMBERS)), [_as_words(leaf) for leaf in self.leaves]
        # Under `vmap`, a `cond` such as a line search's gives each lane a copy of these. The lanes still
        # share one reading.
        number, device = highest_lane(self.number), highest_lane(device)

        def turn(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            index, _, carry = state
            is_sound, found = jax.pure_callback(
                fetch, (jax.ShapeDtypeStruct((), bool), words), number, device, index
            )
            leaves = map(_from_words, found, self.leaves)
            part = transposed(jax.tree.unflatten(self.structure, leaves))
            return index + 1, agreed(is_sound), function(carry, index, part)

        def goes_on(state: tuple[Array, Array, Any]) -> Bool[Array, ""]:
            return (state[0] < self.turns) & state[1]

        return jax.lax.while_loop(goes_on, turn, (jnp.int32(0), jnp.array(True), carry))[2]


class Feed:
    """Deals this process's parts out to its devices."""

    def __init__(
        self, parts: Callable[[], Iterator[Rows]], empty: Rows, turns: int, mesh: Mesh | None
    ) -> None:
        self._parts, self._empty, self._turns, self._mesh = parts, empty, turns, mesh
        devices = [] if mesh is None else list(mesh.devices.flat)
        self._devices = [0] if mesh is None else [devices.index(device) for device in mesh.local_devices]
        self._queues: dict[tuple[int, int], SimpleQueue[Rows]] = {}
        self._unclaimed: dict[tuple[int, int], list[SimpleQueue[Rows]]] = {}
        self._passes: list[Iterator[bool]] = []
        # Anything that is put here wakes the reading thread.
        self._wake: SimpleQueue[Any] = SimpleQueue()
        self._lock, self._error = threading.Lock(), list[BaseException]()

    @contextmanager
    def opened(self) -> Iterator[Stream]:
        _FEEDS[number := next(_NUMBERS)] = self
        leaves, structure = jax.tree.flatten(self._empty)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        try:
            yield Stream(np.int32(number), self._turns, structure, shapes)  # type: ignore[arg-type]
        finally:
            # This also stops any program that still waits for a part.
            self._error.append(ValueError("the fit has ended."))
            del _FEEDS[number]

    def reading(self, run: Callable[[], Any]) -> Any:
        """`run()`, whose programs this thread feeds. After an error or Ctrl-C, they end early."""
        running = in_background(run)
        try:
            running.add_done_callback(self._wake.put)
            while not running.done():
                self._read_ahead()
        except BaseException as error:
            self._error.append(error)
            wait([running])
        finally:
            self._passes.clear()
        result = None if self._error else running.result()
        in_unison(self._mesh, self._raise_error)
        return result

    def fetch(self, place: int, device: int, turn: int) -> tuple[bool, Rows]:
        """The next part for a device, in the pass that is made at some place in a program."""
        if turn == 0:
            self._join(place, device)
        while not self._error:
            with suppress(Empty):
                part = self._queues[place, device].get(timeout=POLL_SECONDS)
                self._wake.put(None)
                return True, part
        return False, self._empty

    def _join(self, place: int, device: int) -> None:
        """The first device to begin a pass opens it for all."""
        with self._lock:
            if not self._unclaimed.get((place, device)):
                queues: list[SimpleQueue[Rows]] = [SimpleQueue() for _ in self._devices]
                for other, queue in zip(self._devices, queues, strict=True):
                    self._unclaimed.setdefault((place, other), []).append(queue)
                self._passes.append(self._deal(queues))
                self._wake.put(None)
            self._queues[place, device] = self._unclaimed[place, device].pop(0)

    def _deal(self, queues: list[SimpleQueue[Rows]]) -> Iterator[bool]:
        """One pass. It yields True after each part, and False while the next device's queue is full."""
        parts = chain(map(cleaned, self._parts()), repeat(self._empty))
        for _, queue, part in zip(range(self._turns * len(queues)), cycle(queues), parts):
            while queue.qsize() >= _PARTS_AHEAD:
                yield False
            queue.put(part)
            yield True

    def _read_ahead(self) -> None:
        """Deal a part in each open pass, or wait if none has room for one."""
        has_dealt = False
        for dealing in list(self._passes):
            try:
                has_dealt |= next(dealing)
            except StopIteration:
                self._passes.remove(dealing)
        if not has_dealt:
            with suppress(Empty):
                self._wake.get(timeout=POLL_SECONDS)

    def _raise_error(self) -> None:
        if self._error:
            raise self._error[0]


def _fetch(place: int, number: Any, device: Any, turn: Any) -> tuple[np.bool_, list[np.ndarray]]:
    is_sound, part = _FEEDS[int(number)].fetch(place, int(device), int(turn))
    leaves = [np.ascontiguousarray(leaf) for leaf in jax.tree.leaves(part)]
    return np.bool_(is_sound), [
        leaf[..., None].view(np.uint32) if leaf.itemsize > 4 else leaf for leaf in leaves
    ]


def _as_words(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """A callback's thread does not see `jax.enable_x64`, and would round wider types."""
    return jax.ShapeDtypeStruct((*leaf.shape, 2), np.uint32) if leaf.dtype.itemsize > 4 else leaf


def _from_words(array: Array, leaf: jax.ShapeDtypeStruct) -> Array:
    return array if array.dtype == leaf.dtype else jax.lax.bitcast_convert_type(array, leaf.dtype)
