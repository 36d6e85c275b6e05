"""Several processes, one a GPU, share the samples through torch.distributed.

Each runs its own lanes and sums over them. The first adds the sums up, solves, and sends the others the result, so they
cannot come to different choices. Only the first writes the build.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch.distributed as dist
from torch import Tensor

from qpipe.errors import FAILED, QpipeError, failure, one_line
from qpipe.support.processes import exit_with_parent

T = TypeVar("T")
_PATIENCE = timedelta(days=7)  # the others wait while the first measures a whole model; a dead one is noticed at once
_READY = b"ready\n"


@dataclass(frozen=True)
class Ranks:
    number: int = 0
    count: int = 1

    def share(self, items: Sequence[T]) -> list[T]:
        return list(items[self.number :: self.count])

    def gathered(self, value: T) -> list[T]:
        found = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(found, value)
        return found

    def first(self, make: Callable[[], T]) -> T:
        """Only the first rank calls `make`. The result must have no tensor on a GPU."""
        box: list[Any] = [None if self.number else make()]
        if self.count > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def add_up(self, tensor: Tensor) -> None:
        """Onto the first rank's. The others' are left undefined."""
        if self.count > 1:
            dist.reduce(tensor, 0)

    def send(self, tensor: Tensor) -> None:
        """The first rank's into the others'."""
        if self.count > 1:
            dist.broadcast(tensor, 0)


ALONE = Ranks()


@contextmanager
def _joined(ranks: Ranks, store: Path, gpu: bool) -> Iterator[Ranks]:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = min(
        name for name, addresses in psutil.net_if_addrs().items() for own in addresses if own.address == "127.0.0.1"
    )
    backend, meeting = "cpu:gloo,cuda:nccl" if gpu else "gloo", dist.FileStore(str(store), ranks.count)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=meeting, rank=ranks.number, world_size=ranks.count, timeout=_PATIENCE)
    try:
        yield ranks
    finally:
        dist.destroy_process_group()


@contextmanager
def open_ranks(count: int, gpu: bool, follow: Callable[[Ranks], None]) -> Iterator[Ranks]:
    """This process is the first rank. Each of the others runs `follow`, which must pickle."""
    if count == 1:
        yield ALONE
        return
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        others = [stack.enter_context(_started(Ranks(at, count), gpu, follow, folder)) for at in range(1, count)]
        try:
            if not all(own.stdout and _READY in own.stdout for own in others):
                raise RuntimeError("it could not start")
            with _joined(Ranks(0, count), folder / "store", gpu) as ranks:
                yield ranks
                ranks.gathered(None)
        except RuntimeError as error:  # what torch raises when another rank is gone
            if said := sorted(folder.glob("*.problems")):
                raise QpipeError(*pickle.loads(said[0].read_bytes())) from None
            if not psutil.wait_procs(others, timeout=2)[0]:
                raise
            cause = f"one of the solver's processes ended early: {one_line(error)}"
            raise failure(cause, "if memory ran out, lower quant.solver.processes.") from error


@contextmanager
def _started(ranks: Ranks, gpu: bool, follow: Callable[[Ranks], None], folder: Path) -> Iterator[psutil.Popen]:
    visible = [own for own in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if own] or range(ranks.count)
    env = os.environ | ({"CUDA_VISIBLE_DEVICES": str(visible[ranks.number])} if gpu else {})
    (request := folder / f"{ranks.number}.request").write_bytes(pickle.dumps((ranks, gpu, follow)))
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", str(request)]
    with psutil.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def serve() -> None:
    """The program of every rank but the first."""
    exit_with_parent()
    request = Path(sys.argv[1])
    ranks, gpu, follow = pickle.loads(request.read_bytes())
    os.write(1, b"\n" + _READY)
    os.dup2(2, 1)
    with _joined(ranks, request.with_name("store"), gpu):
        try:
            follow(ranks)
            ranks.gathered(None)
        except QpipeError as error:
            request.with_suffix(".problems").write_bytes(pickle.dumps(error.problems))
            os._exit(FAILED)
