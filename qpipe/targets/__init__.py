"""One package a target. Each follows `Target`, and imports its runtime only inside its functions."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

from qpipe.arch.spec import ModelSpec
from qpipe.checkpoint.tensors import Array
from qpipe.config.schema import BenchmarkSettings, QuantSettings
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


@dataclass(frozen=True)
class Outcome:
    runtime: str  # what really ran the build
    checks: list[Check]
    facts: Json


class Target(Protocol):
    LIBRARIES: tuple[str, ...]  # whose versions are part of the cache keys
    METHODS: dict[str, str]  # solvers that work on this target's own graph, by module
    BUDGET_GROUPS: tuple[int, ...]  # the 4-bit group sizes that a budget chooses from

    def check(self, spec: ModelSpec | None, quant: QuantSettings, device: str, findings: Findings) -> None:
        """Refuse a model, recipe and device that the target cannot hold or run."""

    def check_grids(self, grids: dict[str, Grid], device: str, findings: Findings) -> None: ...

    def other_bytes(self, spec: ModelSpec, side_files: list[Path]) -> int:
        """At most this much of a build is not weights."""

    def preflight(self, side_files: Path) -> None:
        """Try what is too slow for the plan and needs no weights: the tokenizer and the chat template."""

    def export(self, model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
        """Write the build. Telling `saved` of a large finished file has it hashed while the rest is written."""

    def verify(self, trial: Trial) -> Outcome: ...

    def benchmark(self, build: Path, settings: BenchmarkSettings, device: str, threads: int) -> Json: ...


def load_target(name: str) -> Target:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    if name not in names:
        cause = f"target.format={name} is not one of: {', '.join(names)}."
        raise refusal(cause, f"did you mean target.format={nearest(name, names)}?")
    return cast(Target, importlib.import_module(f"{__name__}.{name}"))
