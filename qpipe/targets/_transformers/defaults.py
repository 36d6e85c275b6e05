"""The parts of `Target` that are the same for all of these targets."""

from functools import partial
from pathlib import Path
from typing import Any

from qpipe.arch.spec import ModelSpec
from qpipe.checkpoint.source import Source
from qpipe.checkpoint.tensors import Array
from qpipe.config.schema import QuantSettings, Settings
from qpipe.errors import Findings
from qpipe.quantization.grid import BACKUP, PER_ROW, Grid
from qpipe.support.files import Json
from qpipe.targets import Runner
from qpipe.targets._transformers.accepts import MARLIN_GROUPS, other_bytes, stored_size
from qpipe.targets._transformers.timing import time_build as benchmark

__all__ = [
    "BACKUP",
    "FLOAT_ENDS",
    "LIBRARIES",
    "METHODS",
    "SETTINGS",
    "benchmark",
    "check_setup",
    "files_of",
    "ladder",
    "options",
    "other_bytes",
    "preflight",
    "run_options",
    "runnable",
    "runner",
    "running_memory",
    "stored_size",
]

LIBRARIES = ("torch", "transformers")
METHODS: dict[str, str] = {}
FLOAT_ENDS = True
SETTINGS: tuple[str, ...] = ()


def check_setup(settings: Settings, source: Source | None, findings: Findings) -> None:
    """qpipe's own runtime is always there."""


def options(settings: Settings) -> Json:
    return {}


def run_options(settings: Settings) -> Json:
    return {}


def ladder(inputs: int, quant: QuantSettings) -> tuple[Grid, ...]:
    sizes = [quant.group_size] if quant.group_size else MARLIN_GROUPS
    fitting = (Grid(4, quant.symmetric, size) for size in sizes if size == PER_ROW or inputs % size == 0)
    return (*fitting, Grid(8, quant.symmetric))


def running_memory(spec: ModelSpec, size: float) -> float:
    """The embedding and the head are widened to float32."""
    return 1.5 * size + 8 * spec.vocab_size * spec.hidden_size


def preflight(side_files: Path) -> None:
    from qpipe.checkpoint.tokenizer import load_tokenizer

    load_tokenizer(side_files)


def files_of(build: Path) -> list[Path]:
    """One runtime takes all of these formats, so whichever of their targets is asked first answers for them."""
    has_weights = (build / "config.json").is_file() and any(
        map(any, map(build.glob, ("*.safetensors", "*.bin", "*.pt")))
    )
    return [path for path in build.iterdir() if path.is_file()] if has_weights and not any(build.glob("*.xml")) else []


def runner(build: Path, tokenizer: Any, threads: int, work: Path) -> Runner:
    from qpipe.runtime.loading import from_quantized
    from qpipe.targets._transformers.verification import logits_of

    return Runner("qpipe's torch runtime", partial(logits_of, from_quantized(build, dtype="float32")))


def runnable(tokens: Array, tokenizer: Any, spec: ModelSpec) -> Array:
    return tokens
