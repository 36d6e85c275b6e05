"""A kernel call as data, and the choice of its fastest tile."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from qpipe.errors import failure
from qpipe.kernels.device import INTERPRETED
from qpipe.kernels.timing import cache_bytes, capture, replay_times


@dataclass(frozen=True)
class Tile:
    """One autotune configuration: the block of the product that a program computes, and how."""

    rows: int
    outputs: int
    inputs: int  # read in one step of the loop
    warps: int
    stages: int  # steps whose loads are in flight


@dataclass(frozen=True)
class Launch:
    """All that is needed to run a kernel, or to compile it without a GPU."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # the first is a tensor on the device to use
    constants: dict[str, Any]
    warps: int
    stages: int = 1

    def __call__(self) -> None:
        with torch.cuda.device_of(self.arguments[0]):
            self.kernel[self.grid](*self.arguments, **self.constants, num_warps=self.warps, num_stages=self.stages)


_fastest: dict[Hashable, Tile] = {}


def row_class(rows: int) -> int:
    """Row counts that share a tuning: those below the same power of two, and all from 2048."""
    return min(1 << (rows - 1).bit_length(), 2048)


def run_tuned(problem: Hashable, tiles: Callable[[], Sequence[Tile]], launch_of: Callable[[Tile], Launch]) -> None:
    """Run with the tile that is fastest for the problem, timing the tiles when the problem is new."""
    if problem in _fastest:
        return launch_of(_fastest[problem])()
    launches = {tile: launch_of(tile) for tile in tiles()}
    first = next(iter(launches.values()))
    with torch.cuda.device_of(first.arguments[0]):
        if INTERPRETED or torch.cuda.is_current_stream_capturing():  # nothing can be timed
            return first()
        _fastest[problem] = _race(launches)
    return launches[_fastest[problem]]()


def _race(launches: dict[Tile, Launch]) -> Tile:
    # Triton's own tuner times single launches, whose spread exceeds the gaps between decode tiles.
    fitting = [tile for tile, launch in launches.items() if _fits(launch)]
    if not fitting:
        raise failure("no tile of this kernel fits the device's shared memory.", "call the kernel's reference.")
    if len(fitting) == 1:
        return fitting[0]
    # In a model, other layers push a weight out of the cache between its uses. Reading this buffer does the same.
    evict = torch.zeros(cache_bytes() // 2, device="cuda", dtype=torch.float32).sum
    times = replay_times([capture([evict, launches[tile]] * 8) for tile in fitting], rounds=5)
    return min(zip(fitting, times, strict=True), key=lambda pair: median(pair[1]))[0]


def _fits(launch: Launch) -> bool:
    try:
        launch()
    except OutOfResources:
        return False
    return True
