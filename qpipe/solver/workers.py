"""Where the solver computes, and how it splits its work.

On a CPU every piece runs on one thread, and the chunks depend on the shapes alone, so threads change no sum.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, cast

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from qpipe.errors import failure
from qpipe.model.spilling import to_file
from qpipe.solver import costs
from qpipe.solver.ranks import ALONE, Ranks

T = TypeVar("T")
R = TypeVar("R")
_GPU_PIECES = 128  # of a CPU's pieces in one of a GPU's
_USE_CPU = "set quant.solver.device=cpu."


def chunks(stop: int, size: int, start: int = 0) -> list[slice]:
    return [slice(at, min(at + size, stop)) for at in range(start, stop, size)]


@dataclass(frozen=True)
class Workers:
    device: torch.device
    pool: ThreadPoolExecutor | None  # None on a GPU
    threads: int = 1
    ranks: Ranks = ALONE
    memory: int = 0  # a GPU's bytes
    folder: Path | None = None  # for what is set aside

    @property
    def alone(self) -> "Workers":
        """For what one rank does without the others."""
        return replace(self, ranks=ALONE)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`work` must not call this again."""
        return list(self.pool.map(work, items) if self.pool else map(work, items))

    def set_aside(self, *tensors: Tensor | None) -> None:
        """Large matrices that will only be read from now on go to files."""
        for own in tensors if self.pool and self.folder else ():
            if own is not None and own.nbytes > costs.SET_ASIDE_BYTES and not own.untyped_storage().filename:
                to_file(own.untyped_storage(), cast(Path, self.folder))

    def pieces(self, stop: int, size: int, start: int = 0) -> list[slice]:
        return chunks(stop, size if self.pool else size * _GPU_PIECES, start)


@contextmanager
def on_tensor_cores() -> Iterator[None]:
    """A GPU's float32 products round their operands to TF32, and still sum in float32."""
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


@contextmanager
def open_workers(threads: int, gpu: bool, ranks: Ranks = ALONE, folder: Path | None = None) -> Iterator[Workers]:
    if not gpu:
        torch.set_num_threads(1)
        pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
        with pool, threadpool_limits(1, "blas"):
            yield Workers(torch.device("cpu"), pool, threads, ranks, folder=folder)
        return
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS's condition for repeatable sums
    if not torch.cuda.is_available():
        raise failure("torch cannot use this machine's GPU.", _USE_CPU)
    try:
        yield Workers(torch.device("cuda"), None, 1, ranks, torch.cuda.get_device_properties().total_memory)
    except torch.OutOfMemoryError:
        raise failure("the GPU has too little free memory for one block.", f"free some, or {_USE_CPU}") from None
