"""What this machine has: cores, memory, disk. All that is particular to Linux is here, with a way for macOS."""

import os
import platform
import resource
import shutil
import sys
from pathlib import Path

import psutil

from qpipe.support.files import existing_parent

DONT_CACHE = 0x80 if sys.platform == "linux" else 0  # preadv's RWF_DONTCACHE, from Linux 6.14
_CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    """Cores that this process may use, held to OMP_NUM_THREADS where that is set."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(available, int(asked)) if asked.isdigit() and int(asked) else available


def cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text("utf-8").split("\n\n")[0].splitlines()
    except OSError:
        lines = []
    info = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in info:
        return platform.processor() or platform.machine()
    return f"{info['model name']} (family {info.get('cpu family')}, model {info.get('model')})"


def free_memory() -> int:
    """Available memory, held to the limits of this process's control groups (a container, a batch job)."""
    limits: list[Path] = []
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text("utf-8").splitlines() if membership.exists() else []:
        _, controller, name = line.split(":", 2)
        group, file = Path(name.lstrip("/")), {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
        limits += [_CGROUP / controller / folder / file for folder in (group, *group.parents) if file]
    values = [path.read_text("ascii").strip() for path in limits if os.access(path, os.R_OK)]
    return min([psutil.virtual_memory().available, *(int(value) for value in values if value.isdigit())])


def free_disk(path: Path) -> int:
    return shutil.disk_usage(existing_parent(path)).free


def peak_memory() -> int:
    """This process's highest resident memory, mapped files included."""
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the parent's peak from before this program started
        return next(int(line.split()[1]) * 1024 for line in status.read_text("utf-8").splitlines() if "VmHWM" in line)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def childrens_peak_memory() -> int:
    """Of the largest that has ended."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def allocator_variables(is_frugal: bool = True) -> dict[str, str]:
    """For work on large arrays, whose fresh pages cost more than filling them.

    Unless it `is_frugal`, glibc's heap grows to twice what is in use: each thread's arena keeps what it has freed, and
    small cached pieces keep freed tensors from merging. But OpenVINO's compiler is slow without those.
    """
    settings = {"arena_max": cores() // 4 + 1, "tcache_count": 0, "mxfast": 0} if is_frugal else {}
    settings |= {"hugetlb": 1, "mmap_threshold": 2**25, "trim_threshold": 2**28}
    words = [*(f"glibc.malloc.{key}={value}" for key, value in settings.items()), os.environ.get("GLIBC_TUNABLES")]
    return {"GLIBC_TUNABLES": ":".join(filter(None, words))}


def saturates_int8() -> bool:
    """Whether this is an x86 CPU without VNNI, which adds pairs of 8-bit products in 16 bits."""
    info = Path("/proc/cpuinfo")
    return platform.machine() == "x86_64" and info.exists() and "vnni" not in info.read_text("utf-8")
