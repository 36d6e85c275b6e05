"""Content hashes. Those of large files are remembered, so an unchanged file is read once."""

import hashlib
import json
from pathlib import Path
from typing import Any

import psutil

from qpipe.support.environment import cache_folder
from qpipe.support.files import write_text
from qpipe.support.reading import read_into

REMEMBER_FROM_BYTES = 16 * 2**20
CHUNK_BYTES = 2**20


def digest(value: Any) -> str:
    """A name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def stamp(path: Path, linked: bool = False) -> list[int]:
    """What changes when a file does. A new hard link moves the change time, so `linked` files go without it."""
    status = path.stat()
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, 0 if linked else status.st_ctime_ns]


def _memo(path: Path, algorithm: str, linked: bool) -> Path | None:
    if path.stat().st_size < REMEMBER_FROM_BYTES:
        return None
    # MD5 names what qpipe wrote. A power cut can lose such a file's contents and leave its stamp.
    boot = round(psutil.boot_time()) if algorithm == "md5" else None
    return cache_folder() / "hashes" / digest([algorithm, stamp(path, linked), *filter(None, [boot])])


def is_quick(path: Path, algorithm: str = "sha256") -> bool:
    """Whether `file_hash` would answer without reading a large file."""
    memo = _memo(path, algorithm, linked=False)
    return memo is None or memo.exists()


def remember(path: Path, value: str, algorithm: str, linked: bool = False) -> None:
    if memo := _memo(path, algorithm, linked):
        write_text(memo, value)


def file_hash(path: Path, algorithm: str = "sha256", linked: bool = False, cache: bool = True) -> str:
    memo = _memo(path, algorithm, linked)
    if memo and memo.exists() and (known := memo.read_text("ascii", errors="replace")).isalnum():
        return known
    state, chunk, offset = hashlib.new(algorithm, usedforsecurity=False), memoryview(bytearray(CHUNK_BYTES)), 0
    with path.open("rb", buffering=0) as file:
        while count := read_into(file.fileno(), chunk, offset, cache):
            state.update(chunk[:count])
            offset += count
    value = state.hexdigest()
    if memo and memo == _memo(path, algorithm, linked):  # not if it changed while it was read
        write_text(memo, value)
    return value
