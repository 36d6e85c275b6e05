"""One package a target. Each follows `Target`, and imports its runtime only inside its functions."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

from qpipe.arch.spec import ModelSpec
from qpipe.checkpoint.source import Source
from qpipe.checkpoint.tensors import Array
from qpipe.config.schema import BenchmarkSettings, QuantSettings, Settings, TargetSettings
from qpipe.errors import Findings, nearest, refusal
from qpipe.quantization.grid import Grid
from qpipe.quantization.store import QuantizedModel
from qpipe.support.files import Json


@dataclass(frozen=True)
class Check:
    """One test of the fidelity gate."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Trial:
    """What a target is given to verify a build."""

    build: Path
    model: QuantizedModel
    tokenizer: Any
    device: str
    threads: int
    tokens: Array  # the scoring windows
    expected: Array  # the dequantized model's logits for the first window, with float activations
    emulated: Array | None  # the same with rounded activations, where the recipe has them
    score: Callable[[int, Array], None]  # takes the runtime's logits for each window
    work: Path


@dataclass(frozen=True)
class Outcome:
    runtime: str  # what really ran the build
    checks: list[Check]
    facts: Json


class Target(Protocol):
    LIBRARIES: tuple[str, ...]  # whose versions are part of the cache keys
    METHODS: dict[str, str]  # solvers that work on this target's own graph, by module
    BACKUP: Grid  # for the layers that a uniform 4-bit recipe spares

    def check(self, spec: ModelSpec | None, quant: QuantSettings, device: str, findings: Findings) -> None:
        """Refuse a model, recipe and device that the target cannot hold or run."""

    def check_grids(self, spec: ModelSpec, grids: dict[str, Grid], settings: Settings, findings: Findings) -> None: ...

    def check_setup(self, settings: Settings, source: Source | None, findings: Findings) -> None:
        """The target's own settings, the source's side files, and the programs that this machine needs."""

    def options(self, target: TargetSettings) -> Json:
        """The settings that `export` reads."""

    def programs(self) -> str:
        """Tells the releases of a runtime apart, where it is not a Python library."""

    def ladder(self, inputs: int, quant: QuantSettings) -> tuple[Grid, ...]:
        """What a budget chooses from, for rows of this length."""

    def stored_size(self, grid: Grid, shape: tuple[int, ...]) -> int: ...

    def other_bytes(self, spec: ModelSpec, side_files: list[Path]) -> int:
        """At most this much of a build is not weights."""

    def preflight(self, side_files: Path) -> None:
        """Try what is too slow for the plan and needs no weights: the tokenizer and the chat template."""

    def export(self, model: QuantizedModel, folder: Path, options: Json, saved: Callable[[Path], None]) -> None:
        """Write the build. Telling `saved` of a large finished file has it hashed while the rest is written."""

    def runnable(self, tokens: Array, tokenizer: Any, spec: ModelSpec) -> Array:
        """The scoring windows, as near as the runtime can be given them."""

    def verify(self, trial: Trial) -> Outcome: ...

    def benchmark(self, build: Path, settings: BenchmarkSettings, device: str, threads: int) -> Json: ...


def load_target(name: str) -> Target:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    if name not in names:
        cause = f"target.format={name} is not one of: {', '.join(names)}."
        raise refusal(cause, f"did you mean target.format={nearest(name, names)}?")
    return cast(Target, importlib.import_module(f"{__name__}.{name}"))
