"""What planning decides."""

from dataclasses import dataclass, field
from pathlib import Path

from qpipe.arch.matching import TensorMap
from qpipe.arch.spec import ModelSpec
from qpipe.calibration.sources import TextSource
from qpipe.checkpoint.source import Source
from qpipe.config.schema import Settings
from qpipe.plan.reading import Reading
from qpipe.plan.recipe import needs_of
from qpipe.quantization.budget import Budget
from qpipe.quantization.grid import Grid
from qpipe.quantization.methods import Method, Needs
from qpipe.targets import Target


@dataclass(frozen=True)
class Text:
    source: TextSource
    windows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.windows * self.length


@dataclass(frozen=True)
class Plan:
    settings: Settings
    source: Source
    reading: Reading
    spec: ModelSpec
    tensors: TensorMap
    target: Target
    method_name: str
    method: Method
    grids: dict[str, Grid]
    calibration: Text | None  # None for a data-free recipe
    scoring: Text
    output: Path
    threads: int
    budget: Budget | None = None
    notes: tuple[str, ...] = ()
    unused_grids: dict[str, Grid] = field(default_factory=dict)  # solved, but left float by the target
    command: str = ""  # that makes this build

    @property
    def needs(self) -> Needs:
        return needs_of(self.method, self.settings.quant)

    @property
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
