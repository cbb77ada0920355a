"""The rows of an array that is on several devices."""

from typing import Any

import jax


def row_shards(x: jax.Array) -> list[jax.Array]:
    """This process's rows of an array on several devices, once each and in order."""
    own: list[Any] = list(_with_whole_rows(x).addressable_shards)
    ordered = sorted(own, key=lambda shard: shard.device.id, reverse=True)
    shards = {shard.index[0].start or 0: shard.data for shard in ordered}
    return [shards[first] for first in sorted(shards)]


def row_devices(x: jax.Array) -> list[Any]:
    """For each shard of rows, in order, the first device that holds it."""
    places: Any = x.sharding.devices_indices_map(x.shape)
    ordered = sorted(places, key=lambda device: device.id, reverse=True)
    devices = {places[device][0].start or 0: device for device in ordered}
    return [devices[first] for first in sorted(devices)]


def repeats_across_processes(x: jax.Array) -> bool:
    places: Any = x.sharding.devices_indices_map(x.shape)
    holders = {(place[0].start or 0, device.process_index) for device, place in places.items()}
    return len(holders) > len(row_devices(x))


def _with_whole_rows(x: jax.Array) -> jax.Array:
    sharding: Any = x.sharding
    if sharding.shard_shape(x.shape)[1:] == x.shape[1:]:
        return x
    return jax.device_put(x, sharding.update(spec=jax.P(sharding.spec[0])))


def is_sharded(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and len(x.devices()) > 1
