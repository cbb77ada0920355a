"""The `.npz` file: written atomically, and read within limits that hold before anything is allocated."""

import json
import math
import os
import secrets
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from latentmix.storage.tags import VERSION

Arrays = dict[str, np.ndarray]

DTYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
)
_MOST_DESCRIPTION_BYTES, _MOST_ARRAYS, _MOST_NUMBERS = 2**25, 2**16, 2**32
# How much larger the content may be than the file. Only small files are compressed, so any saved one passes.
_MOST_EXPANSION = 2**22
_HEADER_BYTES = 256
_FORMAT, _DESCRIPTION = "latentmix", "description"
# What zipfile and NumPy raise for damage. An OSError is a seek to before the start.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    NotImplementedError,
    RuntimeError,
    OverflowError,
)
_BAD_HEADER = (ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError, Warning)


def write(path: Path, content: Any, arrays: Arrays) -> None:
    whole = {"format": _FORMAT, "version": VERSION, "content": content}
    text = json.dumps(whole, separators=(",", ":"), allow_nan=False).encode("ascii")
    _check_counts(len(text), len(arrays))
    members = {_DESCRIPTION: np.frombuffer(text, np.uint8), **arrays}
    for name, array in members.items():
        _check_shape(array.shape, name)
    is_small = sum(array.nbytes + _HEADER_BYTES for array in members.values()) <= _MOST_EXPANSION
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in members.items():
            # It has no date, so the same fit gives the same bytes.
            entry = zipfile.ZipInfo(f"{name}.npy")
            entry.compress_type = zipfile.ZIP_DEFLATED if is_small else zipfile.ZIP_STORED
            with archive.open(entry, "w", force_zip64=not is_small) as member:
                npy.write_array(member, array, version=(1, 0), allow_pickle=False)


def read(file: IO[bytes]) -> tuple[Any, Arrays, int]:
    """The content's description, the arrays and the version. A `ValueError` says why a file is refused."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = _entries(archive, os.fstat(file.fileno()).st_size)
            # A newer format may hold arrays that this one refuses, so its version is read first.
            content, version = _content(_array(archive, entries.pop(_DESCRIPTION)))
            return content, {name: _array(archive, entry) for name, entry in entries.items()}, version
    except (*_DAMAGE, UnicodeDecodeError) as error:
        raise ValueError(f"it is truncated, damaged or no .npz file ({error!s:.100})") from None


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    # As with `open`, a link is written through.
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError("it is a folder or a device; give the name of a file")
    temporary = target.with_name(f".latentmix-{secrets.token_hex(8)}.tmp")
    try:
        # Unlike `tempfile`, this leaves the permissions to the umask.
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError, PermissionError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.filename is not None:
            error.filename = os.fspath(path)
        raise
    # The new name is on the disk only when the folder is. Not every system can be asked for that.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _entries(archive: zipfile.ZipFile, file_size: int) -> dict[str, zipfile.ZipInfo]:
    listed = archive.infolist()
    entries = {entry.filename.removesuffix(".npy"): entry for entry in listed}
    if _DESCRIPTION not in entries:
        raise ValueError("it has no description, so lm.save did not write it")
    _check_counts(entries[_DESCRIPTION].file_size - _HEADER_BYTES, len(listed) - 1)
    if len(entries) < len(listed):
        raise ValueError("two of its arrays have the same name")
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in listed):
        raise ValueError("it is compressed in a way that lm.save does not use")
    if (total := sum(entry.file_size for entry in listed)) > file_size + _MOST_EXPANSION:
        raise ValueError(
            f"its {file_size:,} bytes would unpack to {total:,}, and a file may grow by at most "
            f"{_MOST_EXPANSION:,} bytes"
        )
    return entries


def _array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    name = entry.filename.removesuffix(".npy")
    with archive.open(entry) as member:
        try:
            if npy.read_magic(member) != (1, 0):
                raise ValueError("not version 1.0")
            shape, _, dtype = npy.read_array_header_1_0(member, max_header_size=4 * _HEADER_BYTES)
        except _BAD_HEADER:
            raise ValueError(f"{name!r:.60} does not have the header of an array") from None
        if dtype.name not in DTYPES:
            raise ValueError(f"the array {name!r:.60} holds {dtype.name}, and only numbers are read")
        _check_shape(shape, name)
        # So the array ends where the member does, which is when zipfile tests its checksum.
        if math.prod(shape) * dtype.itemsize != entry.file_size - member.tell():
            raise ValueError(f"the array {name!r:.60} declares the shape {shape}, which is not what it holds")
        member.seek(0)
        return npy.read_array(member, allow_pickle=False).astype(dtype.name, copy=False)


def _content(description: np.ndarray) -> tuple[Any, int]:
    _check_counts(description.nbytes, 0)
    try:
        whole = json.loads(description.tobytes().decode("utf-8"))
    except RecursionError:
        raise ValueError("its description is nested too deep") from None
    except ValueError:
        raise ValueError("its description is not JSON, so lm.save did not write it") from None
    if not isinstance(whole, dict) or whole.get("format") != _FORMAT:
        raise ValueError("its description is of another format, so lm.save did not write it")
    version = whole.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"its description has no valid version, but {version!r:.60}")
    if version > VERSION:
        raise ValueError(
            f"it has the newer format version {version}, and this release reads up to {VERSION}; "
            "upgrade latentmix"
        )
    return whole.get("content"), version


def _check_counts(description_bytes: int, n_arrays: int) -> None:
    if description_bytes > _MOST_DESCRIPTION_BYTES:
        raise ValueError(f"its description is over the limit of {_MOST_DESCRIPTION_BYTES:,} bytes")
    if n_arrays > _MOST_ARRAYS:
        raise ValueError(f"it has {n_arrays:,} arrays, over the limit of {_MOST_ARRAYS:,}")


def _check_shape(shape: tuple[int, ...], name: str) -> None:
    # An empty array takes no bytes, however long its other axes are.
    if min(shape, default=0) < 0 or math.prod(max(size, 1) for size in shape) > _MOST_NUMBERS:
        raise ValueError(
            f"the array {name!r:.60} has the shape {shape}, outside the limit of {_MOST_NUMBERS:,} numbers"
        )
