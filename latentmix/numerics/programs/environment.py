"""All that a program depends on beside its own arguments. A stale program would be a wrong answer."""

import hashlib
import os
import platform
import re
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import jax
from jax.extend.backend import get_compile_options

_PACKAGE = Path(__file__).parents[2]
_TRACED_LIBRARIES = "jax", "jaxlib", "numpy", "optax", "scipy"
_PROCESSOR_FIELDS = re.compile(r"^(?:flags|Features|isa|model name|CPU part|cpu)\s*:.*", re.MULTILINE)


def _source_files() -> list[tuple[str, int, int]]:
    """Each with its size and time, by which Python itself tells that a module has changed."""
    paths = [
        f"{folder}/{name}" for folder, _, names in os.walk(_PACKAGE) for name in names if name[-3:] == ".py"
    ]
    return sorted((path, (found := os.stat(path)).st_size, found.st_mtime_ns) for path in paths)


_AT_IMPORT = _source_files()


def is_source_as_imported() -> bool:
    """After an edit, the code that runs may be the old, the new or a mix, so no digest describes it."""
    return bool(_AT_IMPORT) and _source_files() == _AT_IMPORT


@cache
def installation() -> str | None:
    """A digest of the library's source, of the packages that it traces, and of the machine, if it has one."""
    digest, device = hashlib.sha256(), jax.local_devices()[0]
    for path, size, _ in _AT_IMPORT:
        digest.update(f"{path[len(str(_PACKAGE)) :]} {size}".encode() + Path(path).read_bytes())
    versions = sys.version, jax.__version__, *map(metadata.version, _TRACED_LIBRARIES)
    hardware = device.platform, device.device_kind, device.client.platform_version, _processor()
    digest.update(repr((versions, hardware, jax.local_device_count())).encode())
    return digest.hexdigest() if is_source_as_imported() else None


def compiler_flags() -> tuple[object, ...]:
    """XLA reads its flags once, so its own options count, whatever the environment has said since."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("XLA_", "LIBTPU_")))
    return get_compile_options(1, 1).SerializeAsString(), variables


def _processor() -> tuple[object, ...]:
    """XLA uses every instruction that it finds, and splits long sums by the number of cores."""
    if sys.platform != "linux":
        return platform.platform(), platform.node(), os.cpu_count()
    fields = _PROCESSOR_FIELDS.findall(Path("/proc/cpuinfo").read_text())
    return platform.machine(), sorted(set(fields)), len(os.sched_getaffinity(0))
