"""Child processes that do not outlive the run."""

import multiprocessing
import os
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import IO, TypeVar

import psutil

T = TypeVar("T")
_ENDING_WITH_INPUT = 'exec 3<&0; { read _ <&3; kill -9 0; } & exec "$@"'


def tied_process(command: Sequence[object], log: IO[bytes], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    """It ends, with its children, when its `with` block does, or when this process is killed."""
    words = ["/bin/sh", "-c", _ENDING_WITH_INPUT, "sh", *map(str, command)]
    return subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
    )


def exit_with_parent(pid: int | None = None) -> None:
    """End this process when another one ends, even by SIGKILL. By default that is its parent."""

    def watch() -> None:
        try:
            parent = psutil.Process(watched)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        except psutil.NoSuchProcess:
            pass
        os._exit(1)

    watched = pid or os.getppid()
    threading.Thread(target=watch, daemon=True).start()


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    """So that its peak memory is its own, and is given back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exit_with_parent) as pool:
        return pool.submit(function, *arguments).result()
