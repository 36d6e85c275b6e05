"""Checkpoints for TensorRT-LLM: the unified one in transformers' layout, and the classic one with a file a rank."""

from collections.abc import Callable
from pathlib import Path

from qpipe.config.schema import BenchmarkSettings, Settings
from qpipe.quantization.store import QuantizedModel
from qpipe.support.files import Json
from qpipe.targets import Outcome, Trial
from qpipe.targets._transformers.defaults import (
    BACKUP,
    FLOAT_ENDS,
    LIBRARIES,
    METHODS,
    check_setup,
    files_of,
    ladder,
    other_bytes,
    preflight,
    runnable,
    runner,
    running_memory,
)
from qpipe.targets.tensorrt_llm.accepts import check, check_grids, stored_size
from qpipe.targets.tensorrt_llm.engine import programs

__all__ = [
    "BACKUP",
    "FLOAT_ENDS",
    "LIBRARIES",
    "METHODS",
    "check",
    "check_grids",
    "check_setup",
    "files_of",
    "ladder",
    "other_bytes",
    "preflight",
    "programs",
    "runnable",
    "runner",
    "running_memory",
    "stored_size",
]

SETTINGS = ("layout", "tp", "pp")


def options(settings: Settings) -> Json:
    """The unified layout is the same for any number of ranks."""
    return run_options(settings) | ({"tp": 1, "pp": 1} if settings.target.layout == "unified" else {})


def run_options(settings: Settings) -> Json:
    return {key: getattr(settings.target, key) for key in SETTINGS} | {"kv_cache": settings.quant.kv_cache}


def export(model: QuantizedModel, folder: Path, options: Json, saved: Callable[[Path], None]) -> None:
    from qpipe.targets.tensorrt_llm import classic, unified

    (classic if options["layout"] == "classic" else unified).write_build(model, folder, options, saved)


def verify(trial: Trial) -> Outcome:
    from qpipe.targets.tensorrt_llm.verification import verify_build

    return verify_build(trial)


def benchmark(build: Path, settings: BenchmarkSettings, device: str, threads: int, options: Json) -> Json:
    from qpipe.targets.tensorrt_llm.engine import time_build

    return time_build(build, settings, threads, options)
