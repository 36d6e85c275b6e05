"""What a layer sees of the calibration tokens while the lanes wait before it, and what it should make of them.

With asymmetric calibration (GPTAQ, Li 2025; Qronos, Zhang 2025), some lanes run a second time on the source's weights,
and a layer aims at the outputs that it has there.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from qpipe.model.lockstep import Batch, BlockEnd, Lane
from qpipe.model.network import BlockCall, Matmul
from qpipe.model.stream import Weights
from qpipe.solver.hessians import Statistics, measure
from qpipe.solver.pooling import unreached
from qpipe.solver.products import linear
from qpipe.solver.workers import Workers

_ORDINARY_INPUT = 4  # times the median one
_SIZES_SAMPLED = 509  # a prime, so that the sample does not keep to one place in the texts


class SolverLane(Lane):
    """It follows the residual stream inside a block. `factors` are those of `Structure.outputs`."""

    def __init__(self, weights: Weights, batch: Batch, factors: dict[str, float | None]) -> None:
        super().__init__(weights, batch)
        self._factors = factors
        self.residual: Tensor | None = None

    @property
    def call(self) -> Matmul:
        assert isinstance(self.stop, Matmul)
        return self.stop

    def through(self, call: BlockCall) -> Any:
        self.residual = None if call.hidden is None else call.hidden.clone()
        result, self.residual = call.run(), None
        self.wait(BlockEnd(call, result))
        return result

    def matmul(self, call: Matmul) -> Tensor:
        outputs, linears = super().matmul(call), self.model.linears(call.parameter, call.expert)
        if linears and (factor := self._factors.get(linears[0].weight)) and self.residual is not None:
            self.residual.add_(outputs.reshape(self.residual.shape), alpha=factor)
        return outputs


class Tokens:
    """Several tensors as one of [tokens, width], without a copy."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.parts = [own.reshape(-1, own.shape[-1]) for own in tensors]
        self._starts = [0, *accumulate(map(len, self.parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, rows: slice) -> Tensor:
        stop = min(rows.stop, len(self))
        numbers = range(bisect_right(self._starts, rows.start) - 1, bisect_right(self._starts, stop - 1))
        return torch.cat(
            [self.parts[at][max(rows.start - self._starts[at], 0) : stop - self._starts[at]] for at in numbers]
        )

    def median_size(self) -> float:
        stride = max(1, len(self) // _SIZES_SAMPLED) | 1
        sampled = [part[-start % stride :: stride] for part, start in zip(self.parts, self._starts, strict=False)]
        return float(torch.cat(sampled).norm(dim=1).median())


def _shrinking(rows: Tensor, size: float) -> Tensor:
    """What brings each row down to that size: [tokens, 1]."""
    return (size / rows.norm(dim=1, keepdim=True)).nan_to_num(1.0).clamp(1e-6, 1.0)


@dataclass(frozen=True)
class Waiting:
    """The lanes before one matmul. Each of `sources` has the tokens of the lane at its place in `lanes`."""

    lanes: Sequence[SolverLane]
    sources: Sequence[SolverLane]
    workers: Workers

    @property
    def _followed(self) -> Sequence[SolverLane]:
        pairs = zip(self.lanes, self.sources, strict=False)
        return self.sources if all(own.call.inputs.shape == other.call.inputs.shape for own, other in pairs) else []

    def of_input_projection(self, corrected: bool) -> Statistics:
        """What is to be made up for is the drift of the inputs."""
        own, source = (Tokens(lane.call.inputs for lane in lanes) for lanes in (self.lanes, self._followed))
        followed = len(source) if corrected else 0

        def sample(rows: slice) -> tuple[Tensor, Tensor | None]:
            inputs = own[rows]
            return inputs, source[rows] - inputs if rows.start < followed else None

        return measure(sample, len(own), followed, self.workers)

    def of_output_projection(self, weight: Tensor, factor: float | None, weighting: bool) -> Statistics:
        """The target is the source's output, and with a `factor` also what puts the stream back on the source's.

        Later blocks read the stream through a norm, so an error counts relative to the stream's size. The first token's
        can be a thousand times the others', and would swamp every sum.
        """

        def multiply(lane: SolverLane) -> Tensor:
            lane.call.outputs = linear(lane.call.inputs, weight)
            return lane.call.outputs

        own, wanted = (
            Tokens(lane.call.inputs for lane in self.lanes),
            Tokens(self.workers.map(multiply, self._followed)),
        )
        stream, source = (
            Tokens(lane.residual for lane in lanes if lane.residual is not None)
            for lanes in (self.lanes, self._followed)
        )
        has_stream, usual_input = len(stream) == len(own), _ORDINARY_INPUT * own.median_size()
        usual_stream = stream.median_size() if has_stream else 0

        def sample(rows: slice) -> tuple[Tensor, Tensor | None]:
            inputs, hidden, weights = own[rows], stream[rows] if has_stream else None, torch.ones(())
            if weighting:
                weights = _shrinking(inputs, usual_input)
                weights = weights if hidden is None else weights.minimum(_shrinking(hidden, usual_stream))
            target = wanted[rows] if rows.start < len(wanted) else None
            if target is not None and factor and hidden is not None:
                target += (source[rows] - hidden) / factor
            return inputs.mul_(weights), None if target is None else target.mul_(weights)

        return measure(sample, len(own), len(wanted), self.workers, weight)

    def of_expert(self, expert: int, width: int) -> Statistics:
        routed = Tokens(_routed(lane, expert) for lane in self.lanes)
        if not len(routed):
            return unreached(width, self.workers.device)
        return measure(lambda rows: (routed[rows], None), len(routed), 0, self.workers)


def _routed(lane: SolverLane, expert: int) -> Tensor:
    """A token counts as much as the expert does in it. Some classes give an expert zeros for the tokens of others."""
    inputs = lane.call.inputs.reshape(-1, lane.call.inputs.shape[-1])
    picked, weights = (*lane.routing[1:3], None, None)[:2]
    if isinstance(picked, Tensor) and isinstance(weights, Tensor) and picked.shape == weights.shape:
        places, tokens = torch.where(picked.flatten(0, -2).T.eq(expert))  # in the order that transformers takes them
        if len(tokens) == len(inputs):
            return inputs * weights.flatten(0, -2)[tokens, places, None]
    return inputs[inputs.any(1)]
