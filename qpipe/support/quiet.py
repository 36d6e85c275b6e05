"""Keeps a machine free of qpipe's other work while a build is timed, whichever user and cache that work has.

Work shares the room, and a timing has it alone. Both pass a gate first, which a waiting timing holds shut, so that new
work cannot keep it waiting for ever. Nothing may wait for another run while it is in the room.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from qpipe.support.files import locked
from qpipe.support.progress import say

_own = threading.Lock()
_entered = ExitStack()
_inside = 0  # of this process's threads: one that waited at the gate for another could wait for ever


def _lock(name: str) -> Path:
    """Not by TMPDIR, which differs between users and batch jobs."""
    return Path(os.environ.get("QPIPE_LOCKS") or "/tmp") / f"qpipe-{name}.lock"


def _can_lock() -> bool:
    return os.access(_lock("room"), os.R_OK) or os.access(_lock("room").parent, os.W_OK)


def _wait_for_timing() -> None:
    say("waiting: another run is timing a build on this machine")


@contextmanager
def working(briefly: bool = False) -> Iterator[None]:
    """Brief work, such as a plan, waits only for a timing that has begun."""
    global _inside
    with _own:
        if not _inside and _can_lock():
            with ExitStack() as gate:
                if not briefly:
                    gate.enter_context(locked(_lock("gate"), _wait_for_timing))
                _entered.enter_context(locked(_lock("room"), _wait_for_timing, shared=True))
        _inside += 1
    try:
        yield
    finally:
        with _own:
            _inside -= 1
            if not _inside:
                _entered.close()


@contextmanager
def timing() -> Iterator[None]:
    def waiting() -> None:
        say("benchmark: waiting until qpipe's other runs on this machine have finished their stages")

    with ExitStack() as held:
        for name in ("gate", "room") if _can_lock() else ():
            held.enter_context(locked(_lock(name), waiting))
        yield
