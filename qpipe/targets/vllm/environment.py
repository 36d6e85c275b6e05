"""vLLM lives in an environment of its own: finding it, and giving it jobs."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from qpipe.errors import one_line
from qpipe.support.environment import NO_TELEMETRY, cache_folder
from qpipe.support.files import Json, read_json, write_json
from qpipe.support.gpu import Gpu, find_gpu
from qpipe.support.hashing import digest, file_hash
from qpipe.support.processes import tied_process
from qpipe.support.runtimes import find_program

VERSION = "0.35.0"  # that the stand-ins and the plan's rules fit
HERE = Path(__file__).parent
PINS = HERE / "requirements.txt"
WITHOUT_GPU = "qpipe-without-gpu"  # a file in an environment that lacks vLLM's GPU packages
_ASKING = "import importlib.metadata as own; print(own.version('vllm'))"
_STARTING = f"import runpy, sys; sys.path.append({str(HERE)!r}); runpy.run_module('driver', run_name='__main__')"
_VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


@dataclass(frozen=True)
class Installation:
    python: str
    version: str
    device: str | None  # what its compiled kernels run on here; None: stand-ins take their place

    def __str__(self) -> str:
        return f"vLLM {self.version} " + (f"on {self.device}" if self.device else "with stand-ins for its kernels")

    @property
    def is_usable(self) -> bool:
        return bool(self.device) or self.version == VERSION


def find() -> Installation | None:
    return _installation(Path(program)) if (program := find_program("vllm", "vllm")) else None


@cache
def _installation(program: Path) -> Installation | None:
    python = str(shutil.which("python3", path=os.pathsep.join([str(program.resolve().parent), *os.get_exec_path()])))
    version = subprocess.run([python, "-I", "-c", _ASKING], capture_output=True, text=True, check=False).stdout.strip()
    gpu = None if (program.parent.parent / WITHOUT_GPU).exists() else find_gpu()
    device = "CPU" if "cpu" in version else gpu.name if isinstance(gpu, Gpu) else None
    return Installation(python, version, device) if version else None


def driver_hash() -> str:
    return digest([file_hash(path) for path in sorted((HERE / "driver").glob("*.py"))])


def variables(threads: int) -> dict[str, str]:
    own = {"VLLM_CACHE_ROOT": str(cache_folder() / "vllm"), "OMP_NUM_THREADS": str(threads)}
    return dict(os.environ) | NO_TELEMETRY | _VARIABLES | own


def ask(vllm: Installation, jobs: Sequence[Json], threads: int) -> list[Json]:
    """An answer for each job, which has a `folder` for its files. A failure is an answer with an `error`."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        write_json(request := Path(scratch, "request.json"), {"stand_ins": not vllm.device, "jobs": jobs})
        with tied_process([vllm.python, "-I", "-c", _STARTING, request], log, variables(threads)) as process:
            process.wait()
        log.seek(0)
        return answers_to(jobs, log.read().decode("utf-8", "replace"))


def answers_to(jobs: Sequence[Json], log: str) -> list[Json]:
    last = one_line(ValueError(log.strip().rpartition("\n")[2]))
    ended = {"error": f"it ended with no answer, perhaps for want of memory. Its last line: {last}"}
    return [read_json(path) if (path := Path(job["folder"], "answer.json")).exists() else ended for job in jobs]
