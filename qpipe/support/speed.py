"""How fast this machine multiplies matrices. It is measured once, so that plans on it agree."""

import time
from contextlib import suppress
from functools import cache

import numpy as np

from qpipe.errors import QpipeError
from qpipe.support import machine
from qpipe.support.environment import cache_folder
from qpipe.support.files import read_json, write_json
from qpipe.support.hashing import digest

_SIDE, _RUNS = 640, 6


@cache
def flops_a_thread() -> float:
    """In large float32 products."""
    kept = cache_folder() / "surveys" / f"speed-{digest(machine.cpu_name())}.json"
    with suppress(QpipeError, KeyError):  # not there yet, or damaged
        return float(read_json(kept)["flops"])
    flops = _measured()
    with suppress(OSError):  # the plan refuses such a cache
        write_json(kept, {"format_version": 1, "flops": flops})
    return flops


def _measured() -> float:
    """By the thread's own clock, which stands still while other programs run."""
    from threadpoolctl import threadpool_limits

    left, right, result = np.ones((3, _SIDE, _SIDE), np.float32)
    seconds = []
    with threadpool_limits(1, "blas"):
        for _ in range(_RUNS):
            start = time.thread_time()
            np.matmul(left, right, out=result)
            seconds.append(time.thread_time() - start)
    return float(f"{2 * _SIDE**3 / max(min(seconds), 1e-4):.2g}")
