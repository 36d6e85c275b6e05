"""Takes many batches through a model side by side, so that each weight is read once and can be changed before its use.

Each batch runs the model's own forward in a thread, its lane. A lane waits before a matmul until that weight is
released, and after each block. So the model's code makes the masks, the rotary tables and whatever passes between
blocks, nothing is computed twice, and memory holds the weights of one group of layers: one expert's, in a mixture.
"""

import math
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qpipe.checkpoint.tensors import Array
from qpipe.model.images import ImageSample
from qpipe.model.info import Linear
from qpipe.model.network import BlockCall, Matmul, Snapshot, tensors_in
from qpipe.model.spilling import Spill
from qpipe.model.stream import Hooks, StreamedPass, Weights

Batch = Tensor | ImageSample  # [samples, length] of text, or one row with images
Place = tuple[float, str, bool]  # the expert, the layer's name, and whether it is the head
_TOKENS_A_LANE, _FEWEST_LANES = 512, 8
_MOST_LANES = {"cpu": 256, "cuda": 16}  # on a GPU each thread has a workspace of its own


@dataclass(frozen=True)
class BlockEnd:
    call: BlockCall
    result: Any


class _Abandoned(BaseException):
    """Unwinds a lane, past any `except Exception` in the model's code."""


def batches(samples: Array, device: torch.device) -> list[Tensor]:
    """One for each lane. They depend on the shapes alone."""
    count, length = samples.shape
    size = max(min(_TOKENS_A_LANE // length, count // _FEWEST_LANES), math.ceil(count / _MOST_LANES[device.type]))
    return list(torch.tensor(samples).split(size))


class Lane(StreamedPass):
    def __init__(self, weights: Weights, batch: Batch, hooks: Hooks | None = None) -> None:
        super().__init__(weights, hooks)
        self._batch = ImageSample(batch, {}) if isinstance(batch, Tensor) else batch
        self.tokens, self.released = self._batch.tokens, set[str]()
        self.stop: Matmul | BlockEnd | None = None  # None before the start and after the end
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._main, daemon=True)
        self._error: BaseException | None = None
        self._is_abandoned = False

    def work(self) -> None:
        with torch.no_grad():
            self.forward(self.tokens, **self._batch.arguments(self.model.device))

    def matmul(self, call: Matmul) -> Tensor:
        if any(own.name not in self.released for own in self.model.linears(call.parameter, call.expert)):
            self.wait(call)
        return super().matmul(call)

    def through(self, call: BlockCall) -> Any:
        result = call.run()
        self.wait(BlockEnd(call, result))
        return result

    def wait(self, stop: Matmul | BlockEnd) -> None:
        self.stop = stop
        self._stopped.release()
        self._go.acquire()
        self.stop = None
        if self._is_abandoned:
            raise _Abandoned

    def _main(self) -> None:
        try:
            torch.set_num_threads(1)
            self.work()
        except BaseException as error:
            self._error = None if isinstance(error, _Abandoned) else error
        finally:
            self._is_abandoned = True
            self._stopped.release()

    def resume(self) -> None:
        """Returns when the lane waits again, or has ended."""
        if self._is_abandoned:
            return
        self._thread.start() if self._thread.ident is None else self._go.release()
        self._stopped.acquire()
        if self._error:
            raise self._error

    def abandon(self) -> None:
        self._is_abandoned = True
        self._go.release()
        if self._thread.ident is not None:
            self._thread.join()

    def activations(self) -> list[Tensor]:
        """Those that its waiting frames hold."""
        found, frame = tensors_in(list(vars(self).values())), sys._current_frames().get(self._thread.ident or 0)
        while frame:
            found, frame = found + tensors_in(list(frame.f_locals.values())), frame.f_back
        return found

    def taken(self) -> Snapshot:
        assert isinstance(self.stop, BlockEnd)
        return Snapshot(self.calls, self.stop.result, [dict(own) for own in self.stop.call.state])


@dataclass(frozen=True)
class Step:
    """Where some lanes wait. They go on when the next step is asked for, through all the layers in `released`."""

    lanes: list[Lane]
    linears: list[Linear]  # that the matmul computes; none at the end of a block
    released: set[str]

    @property
    def ended_block(self) -> str | None:
        return stop.call.name if self.lanes and isinstance(stop := self.lanes[0].stop, BlockEnd) else None


def _linears_at(lane: Lane) -> list[Linear]:
    return lane.model.linears(lane.stop.parameter, lane.stop.expert) if isinstance(lane.stop, Matmul) else []


def _place(lane: Lane) -> Place:
    """Lanes part only among the experts, which each goes through in rising order."""
    if not (linears := _linears_at(lane)):
        return math.inf, "~", False
    is_head = isinstance(lane.stop, Matmul) and lane.is_head(lane.stop)
    return math.inf if linears[0].expert is None else linears[0].expert, linears[0].name, is_head


def lockstep(
    lanes: Sequence[Lane],
    each: Callable[[Callable[[Lane], None], Sequence[Lane]], object],
    spill: Spill,
    gathered: Callable[[Any], list[Any]] = lambda own: [own],
) -> Generator[Step]:
    """The head's step is the last: it is not computed. `each` resumes some lanes, as many at once as it likes.

    `gathered` gives a value from each of the processes that take the same steps. One may have no lane at a step.
    """
    step = Step(list(lanes), [], set())
    try:
        while True:
            for wave in spill.waves(step.lanes):
                for lane in wave:
                    lane.released = step.released
                each(Lane.resume, wave)
            for weights in {lane.weights for lane in lanes}:
                weights.clear()
            places, info = {lane: _place(lane) for lane in lanes if lane.stop}, lanes[0].model.info
            least = min(places, key=places.__getitem__, default=None)
            ahead = gathered(least and (places[least], [own.weight for own in _linears_at(least)]))
            if not any(ahead):
                return
            first, names = min(filter(None, ahead))
            here, linears = [own for own in places if places[own] == first], [info.by_weight[own] for own in names]
            step = Step(here, linears, {own.name for linear in linears for own in info.fused_with(linear)})
            yield step
            if first[2]:
                return
    finally:
        for lane in lanes:
            lane.abandon()
