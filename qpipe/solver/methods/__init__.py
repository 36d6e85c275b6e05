"""The solvers that `quant.method` selects. Each module here is one, and follows `Method`.

The plan imports these modules, so they import Numba and torch only inside `run`.
"""

import importlib
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, cast

from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings
from qpipe.formats import Format
from qpipe.model.info import ModelInfo
from qpipe.model.source import SourceModel
from qpipe.solver.budget import Budget
from qpipe.solver.store import PartWriter
from qpipe.support.files import Json

Needs = Literal["nothing", "tokens", "statistics"]
TOKENS_FILE, IMAGES_FILE = "tokens.safetensors", "images.pt"


@dataclass(frozen=True)
class Cost:
    seconds: float
    memory: float
    note: str = ""
    disk: float = 0  # while it runs


@dataclass(frozen=True)
class Task:
    model: SourceModel
    formats: dict[str, Format]  # by module name; a matrix that is absent stays float
    options: Json
    calibration: Path  # TOKENS_FILE, perhaps IMAGES_FILE, and the statistics in one file a block
    parts: PartWriter
    threads: int
    work: Path  # what an interrupted run left here is still there
    budget: Budget | None  # overrules `formats`
    samples: str = "tokens"  # which of TOKENS_FILE's


class Method(Protocol):
    __name__: str
    LIBRARIES: tuple[str, ...]  # whose versions are part of the cache key

    def check(self, quant: QuantSettings, findings: Findings) -> None:
        """Refuse a recipe that the method cannot solve."""

    def options(self, quant: QuantSettings) -> Json:
        """The settings that `run` reads, apart from the formats."""

    def needs(self, quant: QuantSettings) -> Needs:
        """What the calibrate stage has to provide."""

    def cost(self, info: ModelInfo, quant: QuantSettings, tokens: int, threads: int) -> Cost: ...

    def run(self, task: Task) -> None:
        """Save every part of the model, skipping those that an interrupted run saved."""


def method_modules() -> dict[str, str]:
    return {module.name: f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)}


def load_method(module: str) -> Method:
    return cast(Method, importlib.import_module(module))
