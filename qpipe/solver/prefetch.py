"""The source's matrices on a GPU. They travel in their stored type, once, while the block before them is solved."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array
from qpipe.model.info import Linear
from qpipe.model.source import SourceModel
from qpipe.model.stream import Floats
from qpipe.solver.workers import Workers

_LOADERS, _MEMORY_SHARE = 2, 1 / 16
_TYPES = {np.dtype(np.uint16): torch.bfloat16, np.dtype(np.float16): torch.float16}


def upload(stored: Array, device: torch.device) -> Tensor:
    """Through pinned memory on a stream of its own, so that the copy runs beside the solver's kernels."""
    dtype = _TYPES.get(stored.dtype, torch.float32)
    pinned = torch.empty(stored.shape, dtype=dtype, pin_memory=True)
    np.copyto((pinned.view(torch.uint16) if dtype == torch.bfloat16 else pinned).numpy(), stored)
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        arrived = pinned.to(device, non_blocking=True)
    stream.synchronize()
    arrived.record_stream(torch.cuda.default_stream(device))
    return arrived


class Prefetcher:
    """It holds the part of the matrix last asked for, and the next part, as far as `limit` bytes go."""

    def __init__(self, source: SourceModel, device: torch.device, loaders: ThreadPoolExecutor, limit: float) -> None:
        self._source, self._device, self._loaders, self._limit = source, device, loaders, limit
        info = source.info
        self._parts = [own for own in info.parts.values() if own and own[0] is not info.embedding]
        self._part_of = {own.weight: at for at, part in enumerate(self._parts) for own in part}
        self._held: dict[str, Future[Tensor]] = {}
        self._at = -1

    def floats(self, name: str, rows: Array | slice) -> Array | Tensor:
        if name not in self._part_of or not isinstance(rows, slice):
            return self._source.floats(name, rows)
        if self._part_of[name] != self._at:
            self._move_to(self._part_of[name])
        stored = self._held[name].result() if name in self._held else self._load(name)
        return stored[rows].to(torch.float32, copy=True)

    def _load(self, name: str) -> Tensor:
        return upload(self._source.raw(name), self._device)

    def _move_to(self, part: int) -> None:
        wanted: list[Linear] = [own for linears in self._parts[part : part + 2] for own in linears]
        ends = accumulate(self._source.tensor_map.float_size(own.weight) for own in wanted)
        names = [own.weight for own, end in zip(wanted, ends, strict=True) if end <= self._limit]
        self._held = {name: self._held.get(name) or self._loaders.submit(self._load, name) for name in names}
        self._at = part


@contextmanager
def source_floats(source: SourceModel, workers: Workers) -> Iterator[Floats]:
    if workers.pool:
        yield source.floats
        return
    with ThreadPoolExecutor(_LOADERS) as loaders:
        yield Prefetcher(source, workers.device, loaders, workers.memory * _MEMORY_SHARE).floats
