"""Hashes and flushes a file while a library writes it. Each takes about as long as the writing.

That is done in a process of its own, as the library may hold Python's lock until it has finished.
"""

import hashlib
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from qpipe.support.files import flush
from qpipe.support.hashing import CHUNK_BYTES, REMEMBER_FROM_BYTES, remember

_PAUSE = 0.005
_FLUSH_EVERY_BYTES = 2**28


@contextmanager
def followed(path: Path, expected_bytes: int) -> Iterator[None]:
    """For a writer that only appends to a new file. Its MD5 is then remembered, as that of a stage's output is."""
    if expected_bytes < REMEMBER_FROM_BYTES:
        yield
        return
    path.write_bytes(b"")
    command = [sys.executable, "-P", "-m", __name__, str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="ascii") as follower:
        try:
            yield
        except BaseException:
            follower.kill()
            raise
        found = follower.communicate()[0].split()
    if found[1:] == [str(path.stat().st_size)]:  # else it has failed, and the file is read again
        remember(path, found[0], "md5", linked=True)


def _hash(path: Path, done: threading.Event) -> tuple[str, int]:
    state, chunk = hashlib.md5(usedforsecurity=False), memoryview(bytearray(CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while True:
            is_whole = done.is_set()  # asked before the read, which then misses nothing
            if count := file.readinto(chunk):
                state.update(chunk[:count])
            elif is_whole:
                return state.hexdigest(), file.tell()
            else:
                done.wait(_PAUSE)


def _flush(path: Path, done: threading.Event) -> None:
    """Delivery waits until the file is on the disk."""
    flushed = 0
    while not done.wait(_PAUSE):
        if (size := path.stat().st_size) >= flushed + _FLUSH_EVERY_BYTES:
            flush(path)
            flushed = size


def _follow(path: Path) -> None:
    """Until the standard input ends."""
    done = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        hashed, flushed = pool.submit(_hash, path, done), pool.submit(_flush, path, done)
        try:
            sys.stdin.read()
        finally:
            done.set()
    flushed.result()
    print(*hashed.result())


if __name__ == "__main__":
    _follow(Path(sys.argv[1]))
