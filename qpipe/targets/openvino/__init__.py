"""OpenVINO IR for OpenVINO GenAI."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from qpipe.arch.spec import ModelSpec
from qpipe.checkpoint.tensors import Array
from qpipe.config.schema import BenchmarkSettings, Settings
from qpipe.quantization.grid import BACKUP, Grid
from qpipe.quantization.store import QuantizedModel
from qpipe.support.environment import turn_off_telemetry
from qpipe.support.files import Json
from qpipe.targets import Outcome, Runner, Trial
from qpipe.targets.openvino.accepts import check, check_grids, check_setup, ladder, other_bytes

__all__ = [
    "BACKUP",
    "LIBRARIES",
    "METHODS",
    "benchmark",
    "check",
    "check_grids",
    "check_setup",
    "export",
    "ladder",
    "other_bytes",
    "preflight",
    "verify",
]

turn_off_telemetry()

LIBRARIES = ("openvino", "openvino-genai", "openvino-tokenizers")
FLOAT_ENDS = False
SETTINGS = ()
METHODS = {"nncf": f"{__name__}.nncf_method"}


def options(settings: Settings) -> Json:
    return {}


def programs() -> str:
    return ""


def stored_size(grid: Grid, shape: tuple[int, ...]) -> int:
    return grid.size(shape)


def runnable(tokens: Array, tokenizer: Any, spec: ModelSpec) -> Array:
    return tokens


def run_options(settings: Settings) -> Json:
    return {}


def running_memory(spec: ModelSpec, size: float) -> float:
    return 1.4 * size


def preflight(side_files: Path) -> None:
    from qpipe.targets.openvino.tokenizer import try_tokenizer

    try_tokenizer(side_files)


def export(model: QuantizedModel, folder: Path, options: Json, saved: Callable[[Path], None]) -> None:
    from qpipe.targets.openvino.writer import write_build

    write_build(model, folder, saved)


def files_of(build: Path) -> list[Path]:
    return [path for path in build.iterdir() if path.is_file()] if (build / "openvino_model.xml").is_file() else []


def runner(build: Path, tokenizer: Any, threads: int, work: Path) -> Runner:
    from qpipe.targets.openvino.pipelines import EXACT
    from qpipe.targets.openvino.scorer import Scorer, read_graph

    return Runner(f"OpenVINO {version('openvino')} on CPU", Scorer(read_graph(build), threads, EXACT))


def verify(trial: Trial) -> Outcome:
    from qpipe.targets.openvino.verification import verify_build

    return verify_build(trial)


def benchmark(build: Path, settings: BenchmarkSettings, device: str, threads: int, options: Json) -> Json:
    from qpipe.targets.openvino.timing import time_build

    return time_build(build, settings, device, threads)
