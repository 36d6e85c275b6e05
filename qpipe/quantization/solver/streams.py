"""The calibration tokens' activations: in memory or spilled to disk, and kept after each block for resuming."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qpipe.errors import QpipeError
from qpipe.quantization.solver.costs import SPILL_BYTES
from qpipe.support.files import read_json, write_json


def buffer(shape: tuple[int, ...], path: Path) -> Tensor:
    """Past the limit it is a mapped file, whose pages the system drops when it needs the memory."""
    size = 4 * int(np.prod(shape))
    if size <= SPILL_BYTES:
        return torch.empty(shape)
    with path.open("wb") as file:  # a full disk must show now: in a mapped file it would be a crash
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
    array = np.memmap(path, np.float32, "r+", shape=shape)
    path.unlink()  # the space is freed when the process ends, however it ends
    return torch.from_numpy(array)


class Streams:
    """The residual streams, [tokens, hidden]: the quantized model's, and the float model's for each window's start."""

    def __init__(self, tokens: int, followed: int, hidden: int, inner: int, work: Path) -> None:
        self.quantized = buffer((tokens, hidden), work / "quantized.spill")
        self.source = buffer((followed, hidden), work / "source.spill")
        self._inner, self._work = buffer((tokens * inner,), work / "inner.spill"), work
        self._bytes = [stream.view(-1).numpy().data for stream in (self.quantized, self.source)]

    def inner(self, widths: list[int]) -> list[Tensor]:
        """Room for the inputs of the layers that write to the stream."""
        tokens = len(self.quantized)
        rooms = self._inner[: tokens * sum(widths)].split([tokens * width for width in widths])
        return [room.view(tokens, -1) for room in rooms]

    def save(self, blocks: int) -> None:
        """Two files take turns, so the last state is whole while the next is written, and no new pages are needed."""
        path = self._state(blocks)
        with path.open("r+b" if path.exists() else "wb") as file:
            file.writelines(self._bytes)
        write_json(self._work / "progress.json", {"blocks": blocks, "sums": self._sums()})

    def restore(self) -> int:
        """The number of blocks that an interrupted run finished; 0 if its state is lost or damaged."""
        try:
            progress = read_json(self._work / "progress.json")
            with self._state(progress["blocks"]).open("rb") as file:
                for stream in self._bytes:
                    file.readinto(stream)
        except (OSError, QpipeError):
            return 0
        return progress["blocks"] if progress["sums"] == self._sums() else 0

    def _sums(self) -> list[int]:
        return [int(np.frombuffer(stream, np.uint32).sum(dtype=np.uint32)) for stream in self._bytes]

    def _state(self, blocks: int) -> Path:
        return self._work / f"streams-{blocks % 2}.bin"
