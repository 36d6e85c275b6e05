"""What planning decides."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from qpipe.checkpoint.source import Source
from qpipe.config.mapping import Mapping
from qpipe.config.schema import BenchmarkSettings, Settings
from qpipe.evaluate.grades import BROKEN_KL
from qpipe.formats import Format
from qpipe.model.info import ModelInfo
from qpipe.model.tensors import TensorMap
from qpipe.plan.reading import Reading
from qpipe.plan.recipe import needs_of
from qpipe.solver.budget import Budget
from qpipe.solver.calibration.image_rows import read_image_rows
from qpipe.solver.calibration.sources import TextSource
from qpipe.solver.methods import Method, Needs
from qpipe.support import units
from qpipe.support.files import Json
from qpipe.targets.base import Loading, Target
from qpipe.targets.timings import memory_to_time


@dataclass(frozen=True)
class Text:
    source: TextSource
    samples: int
    length: int
    images: int | None = 0  # rows with them; None: by their share
    image_share: float = 0  # of the tokens, as far as the plan has looked
    start: str = ""  # of the first sample, as the model will see it
    normal_samples: int = 0  # at high effort: those of the build that it has to beat

    @property
    def has_own_images(self) -> bool:
        """Whether the user's data is read for them."""
        return self.images != 0 and self.source.label != "default"

    @cached_property
    def image_files(self) -> list[Path]:
        """Those that the chosen rows name. This reads all the data, and fetches it first."""
        return (
            read_image_rows(self.source.fetch(), self.source.column, self.images).files if self.has_own_images else []
        )

    @property
    def tokens(self) -> int:
        return self.samples * self.length


@dataclass(frozen=True)
class Tasks:
    files: Json  # where they are
    digest: str  # of their settings, code and requests
    names: tuple[str, ...]
    characters: int  # in all their prompts
    generations: int


@dataclass(frozen=True)
class Plan:
    settings: Settings
    source: Source
    reading: Reading
    mappings: Sequence[Mapping]
    target: Target
    method_name: str
    method: Method
    formats: dict[str, Format]
    calibration: Text | None  # None for a data-free recipe
    scoring: Text
    output: Path
    threads: int
    budget: Budget | None = None
    notes: tuple[str, ...] = ()
    unused_formats: dict[str, Format] = field(default_factory=dict)  # solved, but left float by the target
    command: str = ""  # that makes this build
    runtimes: dict[str, Loading] = field(default_factory=dict)
    tasks: Tasks | None = None

    @property
    def info(self) -> ModelInfo:
        return self.reading.model.info

    @property
    def tensors(self) -> TensorMap:
        return self.reading.model.tensors

    @property
    def vision_size(self) -> int:
        """Of a vision part that the target writes apart."""
        return self.target.vision_size(self.info, bool(self.formats))

    @property
    def needs(self) -> Needs:
        return needs_of(self.method, self.settings.quant)

    @cached_property
    def weight_files(self) -> dict[str, int]:
        """The files that have to be read, with the bytes used of each."""
        sizes: dict[str, int] = {}
        for info in self.tensors.infos():
            sizes[info.file] = sizes.get(info.file, 0) + info.size
        return dict(sorted(sizes.items()))

    @property
    def max_kl(self) -> float:
        chosen = self.settings.verify.max_kl
        return self.settings.quant.max_kl if chosen is None else chosen

    @property
    def untrained_max_kl(self) -> float:
        """Random weights have no slack, so fewer than 4 bits take any such model past the usual limit."""
        is_usual = self.settings.verify.max_kl is None and self.max_kl == BROKEN_KL
        return 3.0 if is_usual and self.settings.quant.bits in (2, 3) else self.max_kl

    @property
    def timing(self) -> BenchmarkSettings:
        """The source is not timed if that would pass max_memory."""
        own, limit = self.settings.benchmark, units.parse_size(self.settings.max_memory or "")
        return replace(own, time_source=False) if limit and limit < memory_to_time(self.tensors.float_bytes) else own


@dataclass(frozen=True)
class Estimates:
    """For the stages that are still to run."""

    size: float
    seconds: dict[str, float]
    memory: dict[str, float]
    download: float
    cache_disk: float
    free_memory: int
    free_disk: int
