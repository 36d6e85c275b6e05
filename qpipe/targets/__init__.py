"""One package a target. Each follows `Target`, and imports its runtime only inside its functions."""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from qpipe.arch.spec import ModelSpec
from qpipe.checkpoint.source import Source
from qpipe.checkpoint.tensors import Array
from qpipe.config.schema import BenchmarkSettings, QuantSettings, Settings
from qpipe.errors import Findings, nearest, one_line, refusal
from qpipe.quantization.grid import Grid
from qpipe.quantization.store import QuantizedModel
from qpipe.support.files import Json

SAMPLE_PROMPT = "The capital of France is"
SAMPLE_TOKENS = 12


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
    source: Callable[[int], Array]  # the source model's logits for a window
    options: Json
    source_sample: list[int]  # its greedy tokens after SAMPLE_PROMPT


@dataclass(frozen=True)
class Outcome:
    runtime: str  # what really ran the build
    checks: list[Check]
    facts: Json
    notes: list[str] = field(default_factory=list)
    emulated: bool = False  # the target's runtime did not run
    other_kl: dict[str, float] = field(default_factory=dict)  # under other conditions, held to the same limit


@dataclass(frozen=True)
class Runner:
    """A build of any tool's in its runtime. A failure is a RuntimeError."""

    name: str
    logits: Callable[[Array], Array]  # of a window, or of as much of it as the runtime takes unchanged
    generate: Callable[[list[int], int], list[int]] | None = None

    def greedy(self, prompt: list[int], count: int) -> list[int]:
        if self.generate:
            return self.generate(prompt, count)
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(np.array(tokens))[-1].argmax()))
        return tokens[len(prompt) :]


class Target(Protocol):
    LIBRARIES: tuple[str, ...]  # whose versions are part of the cache keys
    METHODS: dict[str, str]  # solvers that work on this target's own graph, by module
    BACKUP: Grid  # for the layers that a uniform 4-bit recipe spares
    FLOAT_ENDS: bool  # whether the embedding and the head stay the source's
    SETTINGS: tuple[str, ...]  # the keys of `target` that it reads, besides the device

    def check(self, spec: ModelSpec | None, quant: QuantSettings, device: str, findings: Findings) -> None:
        """Refuse a model, recipe and device that the target cannot hold or run."""

    def check_grids(self, spec: ModelSpec, grids: dict[str, Grid], settings: Settings, findings: Findings) -> None: ...

    def check_setup(self, settings: Settings, source: Source | None, findings: Findings) -> None:
        """The target's own settings, the source's side files, and the programs that this machine needs."""

    def options(self, settings: Settings) -> Json:
        """The settings that `export` reads."""

    def run_options(self, settings: Settings) -> Json:
        """Those that `verify` and `benchmark` read, besides the device."""

    def running_memory(self, spec: ModelSpec, size: float) -> float:
        """What `verify` needs to hold a build of this size."""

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

    def files_of(self, build: Path) -> list[Path]:
        """Those of a build that `runner` takes; none if the folder or the file is of another format."""

    def runner(self, build: Path, tokenizer: Any, threads: int, work: Path) -> Runner: ...

    def verify(self, trial: Trial) -> Outcome: ...

    def benchmark(self, build: Path, settings: BenchmarkSettings, device: str, threads: int, options: Json) -> Json: ...


@contextmanager
def failing_as(name: str, checks: list[Check], errors: type[Exception] = RuntimeError) -> Iterator[None]:
    """An error of the runtime is a verdict on the build, not a crash."""
    try:
        yield
    except MemoryError:
        raise
    except errors as error:
        checks.append(Check(name, False, f"the runtime failed: {one_line(error)}"))


def check_device(device: str, devices: Collection[str], findings: Findings) -> None:
    if device not in devices:
        cause = f"target.device={device} is not one of: {', '.join(devices)}."
        findings.refuse(cause, f"did you mean target.device={nearest(device, devices)}?")


def refuse_gpu_recipes(quant: QuantSettings, target: str, findings: Findings) -> None:
    """For a target with neither FP8, scales for a KV cache, nor uniform groups below 4 bits."""
    if quant.fp8:
        findings.refuse(f"{target} builds have no FP8.", "set target=tensorrt_llm or target=compressed_tensors.")
    if quant.kv_cache:
        findings.refuse(f"{target} builds hold no scales for a KV cache.", "remove quant.kv_cache.")
    if quant.bits in (2, 3) and not quant.block:
        findings.refuse(f"{target} builds have no uniform groups of {quant.bits} bits.", "set target=gptq.")


def target_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg and module.name[0] != "_"]


def load_target(name: str) -> Target:
    if name not in (names := target_names()):
        cause = f"target.format={name} is not one of: {', '.join(names)}."
        raise refusal(cause, f"did you mean target.format={nearest(name, names)}?")
    return cast(Target, importlib.import_module(f"{__name__}.{name}"))
