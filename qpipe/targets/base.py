"""What every target does. The plan imports the targets, so each imports its runtime only inside its methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from qpipe.checkpoint.source import Source
from qpipe.checkpoint.tensors import Array
from qpipe.config.schema import BenchmarkSettings, QuantSettings, Settings, TargetSettings
from qpipe.errors import Findings, Problem, nearest
from qpipe.evaluate.runner import Runner
from qpipe.formats import FALLBACK, PER_ROW, Format, Fp4Format, Fp8Format, IntegerFormat
from qpipe.model.info import Linear, ModelInfo
from qpipe.model.source import SourceModel
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json
from qpipe.targets.trial import Opening, Outcome, Trial

ANY_TYPE = "*"
TEXT_ONLY = "add model.text_only=true to quantize the language model alone."
CALLED_BY = {  # the methods that each stage calls: its cache key holds the code that those import
    "preflight": ("preflight", "preflight_class", "preflight_vision"),
    "export": ("export",),
    "verify": ("context", "runnable", "verify", "open", "positions_fault"),
    "benchmark": ("benchmark", "export_float", "export"),
}


class Layout(ABC):
    """What a target's files hold. It is known before the solve."""

    fallback: Format = FALLBACK  # for the layers that a uniform 4-bit recipe spares
    runs_class = False  # the build runs as the model's own class: it needs no mapping, and keeps all of the model
    surveyed_types = frozenset[str]()  # else: the language models' types that need no mapping either, or ANY_TYPE
    vision_types = frozenset[str]()  # and the whole models' types whose vision part it writes apart: `info.vision`
    float_ends = False  # the embedding and the head stay the source's
    experts_alike = False  # a budget gives all the model's experts one format
    groups_at_any_bits = False  # its uniform groups have 2 to 8 bits
    groups_at_8_bits = False  # quant.group_size applies to 8-bit weights too
    drops_old_keys = True  # its runtime's KV cache holds no more than a layer's window
    multiples = (1, 1)  # of a quantized layer's outputs and inputs

    def listed_types(self) -> frozenset[str]:
        """That it takes with no mapping, unless it takes all that transformers runs."""
        return self.surveyed_types

    def lacking(self, language_type: str) -> Problem | None:
        """Why the runtime is known not to run a type that the target cannot read."""
        return None

    def runs_of_inputs(self, info: ModelInfo) -> dict[str, int]:
        """By layer, where the file has its inputs in another order: how many stay together."""
        return {}

    def why_no_vision(self, kind: str) -> str:
        """For a type that is not among `vision_types`."""
        listed = ", ".join(sorted(self.vision_types))
        return f"It has no projector for {kind}, only for {listed}." if listed else ""

    def own_formats(
        self, linears: list[Linear], quant: QuantSettings, dtype: str, findings: Findings
    ) -> dict[str, Format]:
        """Where the target has a grid of its own for a uniform recipe. `dtype` is the model's float type."""
        return {}

    def candidates(self, inputs: int, quant: QuantSettings, dtype: str) -> tuple[Format, ...]:
        """What a budget chooses from, for rows of this length."""
        if quant.fp4:
            wide = Fp8Format("row") if quant.dynamic else IntegerFormat(8, True) if self.float_ends else self.fallback
            return Fp4Format(quant.fp4, quant.dynamic), wide
        sizes = [quant.group_size] if quant.group_size else (PER_ROW, 128, 64, 32)
        fitting = (IntegerFormat(4, quant.symmetric, size) for size in sizes if size == PER_ROW or inputs % size == 0)
        return (*fitting, IntegerFormat(8, True) if self.float_ends else self.fallback)

    def nbytes(self, fmt: Format, shape: tuple[int, ...]) -> int:
        return fmt.nbytes(shape)

    def held_values(self, info: ModelInfo) -> dict[str, tuple[int, int]]:
        """If a build widens, repeats or pads tensors: how many values of each it holds in float32, and otherwise."""
        return {}

    @abstractmethod
    def other_bytes(self, info: ModelInfo, side_files: list[Path]) -> int:
        """At most this much of a build is not weights."""

    def running_memory(self, info: ModelInfo, size: float) -> float:
        """What `verify` needs to hold a build of this size."""
        return 1.4 * size


@dataclass(frozen=True)
class Request:
    """A build that is asked for, as far as the plan could read it."""

    settings: Settings
    source: Source | None = None
    info: ModelInfo | None = None  # only a model that has passed `check_model`
    formats: dict[str, Format] | None = None


@dataclass(frozen=True)
class Loading:
    """Whether a runtime loads a build. None: that is not known."""

    loads: bool | None
    detail: str = ""


@dataclass(frozen=True)
class Usage:
    """How a published build is run."""

    library: str  # the Hub's name for what loads it
    language: str
    code: str


class Target(ABC):
    layout: ClassVar[Layout]
    libraries: ClassVar[tuple[str, ...]]  # whose versions are part of the cache keys
    keys: ClassVar[tuple[str, ...]] = ()  # those of `target` that it reads, besides the device
    names_origin: ClassVar = False  # its files hold the source's name and licence
    rounds_activations: ClassVar = False  # its runtime always does, so the scores come from the file's weights
    methods: ClassVar[dict[str, str]] = {}  # that work on this target's own graph, by module

    def __init__(self, settings: TargetSettings, kv_cache: str | None = None, origin: Json | None = None) -> None:
        self.settings, self.kv_cache, self.origin = settings, kv_cache, origin or {}

    @abstractmethod
    def check_model(self, info: ModelInfo, findings: Findings) -> None:
        """Refuse a model that no recipe makes a build of. It has a mapping, unless the layout needs none for it."""

    @abstractmethod
    def check(self, request: Request, findings: Findings) -> None:
        """Refuse a recipe, a device or a machine that does not suit."""

    def fitted(self, quant: QuantSettings, info: ModelInfo) -> QuantSettings:
        """With the choices that the recipe leaves open, where the runtime needs other than the usual ones."""
        return quant

    def runtimes(self, request: Request) -> dict[str, Loading]:
        """For a format that several runtimes read, and a request that `check` has accepted."""
        return {}

    def vision_size(self, info: ModelInfo, is_quantized: bool) -> int:
        """At most this much of a build is the vision part in `info.vision`."""
        return 0

    def identity(self, stage: str) -> Json:
        """All of the target that can change a stage's result."""
        keys = ("format", *self.keys, *(() if stage == "export" else ("device",)))
        return {"settings": {key: getattr(self.settings, key) for key in keys}, "kv_cache": self.kv_cache}

    @abstractmethod
    def preflight(self, side_files: Path) -> None:
        """Try what is too slow for the plan and needs no weights: the tokenizer and the chat template.

        torch may be hidden from it, which saves the seconds of its import.
        """

    def preflight_class(self, config: Json, code: Path | None) -> None:  # noqa: B027
        """Likewise for the code of a model that has no mapping. `code` is a folder that the user trusts."""

    def preflight_vision(self, side_files: Path) -> None:  # noqa: B027
        """Likewise for a vision part that is written apart. Its processor's files are among the side files."""

    @abstractmethod
    def export(self, model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
        """Write the build. Telling `saved` of a large finished file has it hashed while the rest is written."""

    def export_float(self, model: QuantizedModel, folder: Path) -> None:
        """Write a model that has no quantized layer, for `benchmark` to time."""
        self.export(model, folder, lambda _: None)

    @abstractmethod
    def files_of(self, build: Path) -> list[Path]:
        """Those of a build that `open` takes; none if the folder or the file is of another format."""

    def context(self, info: ModelInfo) -> int:
        """The tokens up to which the runtime computes the model."""
        return info.max_positions

    def runnable(self, tokens: Array, tokenizer: Any, info: ModelInfo) -> Array:
        """Scoring samples, as near as the runtime can be given them."""
        return tokens[:, : self.context(info)]

    @abstractmethod
    def open(self, opening: Opening) -> Runner: ...

    def positions_fault(self, build: Path, source: SourceModel) -> str:
        """How the build's rotary positions differ from the source's, if its files say that they do."""
        from qpipe.model.survey import with_changes
        from qpipe.targets.positions import config_difference

        return config_difference(build, with_changes(source.config, source.described.changes))

    @abstractmethod
    def verify(self, trial: Trial) -> Outcome: ...

    @abstractmethod
    def benchmark(self, build: Path, settings: BenchmarkSettings, threads: int, trusted: bool = False) -> Json:
        """`trusted`: the user lets the checkpoint's own code run."""

    @classmethod
    @abstractmethod
    def usage(cls, repository: str, files: list[str], report: Json) -> Usage:
        """`files` are the build's, by their names in the repository."""

    @classmethod
    def published_names(cls, build: Path, report: Json, stem: str) -> tuple[str, dict[str, str]]:
        """Where a repository can hold several builds: this one's label, and the files that get another name."""
        return "", {}


def check_device(device: str, devices: Collection[str], findings: Findings) -> None:
    if device not in devices:
        cause = f"target.device={device} is not one of: {', '.join(devices)}."
        findings.refuse(cause, f"did you mean target.device={nearest(device, devices)}?")


def check_absent_runtime(cause: str, fix: str, settings: Settings, findings: Findings) -> None:
    """A refusal if this run verifies, and else a note. Neither text ends with a stop."""
    if "verify" in settings.stages:
        findings.refuse(f"{cause}.", f"{fix}; or stop with until=export.")
    else:
        findings.note(f"{cause}: {fix}.")


def refuse_gpu_recipes(quant: QuantSettings, target: str, findings: Findings) -> None:
    """For a target with neither FP8, dynamic inputs, scales for a KV cache, nor uniform groups below 4 bits."""
    if quant.fp8:
        findings.refuse(f"{target} builds have no FP8.", "set target=tensorrt_llm or target=compressed_tensors.")
    elif quant.dynamic:
        other = "nvfp4a16" if quant.fp4 else "int8"
        cause = f"{target} builds cannot have the inputs rounded as quant={quant.name} has them."
        findings.refuse(cause, f"set target=compressed_tensors, or use quant={other}.")
    if quant.kv_cache:
        findings.refuse(f"{target} builds hold no scales for a KV cache.", "remove quant.kv_cache.")
    if quant.bits in (2, 3) and not quant.block:
        findings.refuse(f"{target} builds have no uniform groups of {quant.bits} bits.", "set target=gptq.")
