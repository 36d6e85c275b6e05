"""The six stages. Each module has `run(stage)`; the executor gives it its folders and stores what it writes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qpipe.support.files import Json

if TYPE_CHECKING:
    from qpipe.model.source import SourceModel


@dataclass(frozen=True)
class Stage:
    inputs: Json  # all that may change the result, apart from the folders of earlier stages
    source: Path  # the checkpoint's folder
    texts: list[Path]  # the files behind inputs["text"]
    root: Path  # holds a folder for each earlier stage
    out: Path  # what an interrupted run finished is still in it
    work: Path  # kept for resuming, and never stored
    threads: int
    saved: Callable[[Path], None]  # to be told of a finished file in `out`, to hash it meanwhile
    task_files: Json | None = None  # where inputs["tasks"] are

    def model(self) -> "SourceModel":
        from qpipe.model.source import SourceModel

        return SourceModel(self.root / "load", self.source)
