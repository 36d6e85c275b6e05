"""GGUF for llama.cpp."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from qpipe.arch.spec import ModelSpec
from qpipe.checkpoint.tensors import Array
from qpipe.config.schema import BenchmarkSettings, Settings
from qpipe.quantization.grid import block_grid
from qpipe.quantization.store import QuantizedModel
from qpipe.support.files import Json
from qpipe.targets import Outcome, Runner, Trial
from qpipe.targets.gguf.accepts import check, check_grids, check_setup, ladder, options, other_bytes, stored_size
from qpipe.targets.gguf.llama_cpp import files_of, programs

__all__ = [
    "check",
    "check_grids",
    "check_setup",
    "files_of",
    "ladder",
    "options",
    "other_bytes",
    "programs",
    "stored_size",
]

LIBRARIES = ("gguf",)
FLOAT_ENDS = False
SETTINGS = ("split_size", "save_imatrix")
METHODS = {"imatrix": f"{__name__}.imatrix_method"}
BACKUP = block_grid("q8_0")


def run_options(settings: Settings) -> Json:
    return {}


def running_memory(spec: ModelSpec, size: float) -> float:
    return 1.4 * size


def preflight(side_files: Path) -> None:
    from qpipe.targets.gguf.parity import try_tokenizer

    try_tokenizer(side_files)


def export(model: QuantizedModel, folder: Path, options: Json, saved: Callable[[Path], None]) -> None:
    from qpipe.targets.gguf.writer import write_build

    write_build(model, folder, options, saved)


def runnable(tokens: Array, tokenizer: Any, spec: ModelSpec) -> Array:
    from qpipe.targets.gguf.verification import as_text_gives

    return as_text_gives(tokens, tokenizer, spec)


def runner(build: Path, tokenizer: Any, threads: int, work: Path) -> Runner:
    from qpipe.targets.gguf.verification import open_build

    return open_build(build, tokenizer, threads, work)


def verify(trial: Trial) -> Outcome:
    from qpipe.targets.gguf.verification import verify_build

    return verify_build(trial)


def benchmark(build: Path, settings: BenchmarkSettings, device: str, threads: int, options: Json) -> Json:
    from qpipe.targets.gguf.timing import time_build

    return time_build(build, settings, threads)
