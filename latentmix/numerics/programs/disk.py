"""The folder in which programs are kept between processes. Whatever goes wrong here costs only time."""

import hashlib
import math
import os
import secrets
import stat
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs

VARIABLE = "LATENTMIX_CACHE_DIR"
MOST_BYTES = 2**29
_OFF = "", "0", "off"
_SUFFIX = ".latentmix-program"
_CHECKSUM_BYTES = 32
_SHARE_BETWEEN_TRIMS = 0.01


def folder() -> Path | None:
    """None if programs are not to be kept. Windows has no owners and modes by which to trust a folder."""
    given = os.environ.get(VARIABLE)
    if os.name != "posix" or (given is not None and given.strip().lower() in _OFF):
        return None
    return platformdirs.user_cache_path("latentmix") if given is None else Path(given).expanduser()


def read(folder: Path, name: str) -> bytes | None:
    """None unless the entry is there, whole, and the user's alone."""
    path = folder / (name + _SUFFIX)
    try:
        if not (_is_private(folder.stat()) and path.is_file()):
            return None
        with path.open("rb") as file:
            content = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, compressed = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(name, compressed):
        return None
    with suppress(OSError):
        # An entry's time is that of its last use.
        os.utime(path)
    return zlib.decompress(compressed)


def write(folder: Path, name: str, content: bytes) -> None:
    """By renaming a finished file, so that other processes see all of an entry or none."""
    compressed = zlib.compress(content, 1)
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(folder.stat()):
            return
        descriptor, unfinished = tempfile.mkstemp(_SUFFIX, "unfinished-", folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(name, compressed) + compressed)
            os.replace(unfinished, folder / (name + _SUFFIX))
        finally:
            Path(unfinished).unlink(missing_ok=True)
        # A full folder is slow to list. A draw spaces the trims out, even among many short processes.
        if secrets.randbelow(math.ceil(_SHARE_BETWEEN_TRIMS * MOST_BYTES)) < len(compressed):
            _trim(folder)


def _trim(folder: Path) -> None:
    """Down to the limit, the least recently used first. Files that are not the library's stay."""
    entries = []
    for entry in os.scandir(folder):
        # Another process may be trimming too.
        with suppress(FileNotFoundError):
            if entry.name.endswith(_SUFFIX):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > MOST_BYTES:
            Path(path).unlink(missing_ok=True)


def _is_private(found: os.stat_result) -> bool:
    """Loading a program runs its code."""
    return found.st_uid == os.geteuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(name: str, content: bytes) -> bytes:
    """With the name, so that one entry cannot pass for another."""
    return hashlib.sha256(name.encode() + content).digest()
