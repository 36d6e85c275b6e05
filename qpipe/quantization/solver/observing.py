"""What a layer sees of the calibration tokens, and what it should make of them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qpipe.quantization.solver.moments import Seen, measure
from qpipe.quantization.solver.streams import Streams
from qpipe.quantization.solver.techniques import Techniques
from qpipe.quantization.solver.workers import Workers, cuts

_ORDINARY_INPUT = 4  # times the median one
_SIZES_SAMPLED = 509  # a prime, so that the sample does not keep to one place in the windows


def _median_size(rows: Tensor) -> float:
    return float(rows[:: max(1, len(rows) // _SIZES_SAMPLED)].norm(dim=1).median())


def _shrinking(rows: Tensor, size: float) -> Tensor:
    """What brings each row down to that size: [tokens, 1]."""
    return (size / rows.norm(dim=1, keepdim=True)).nan_to_num(1.0).clamp(1e-6, 1.0)


@dataclass(frozen=True)
class Observer:
    streams: Streams
    length: int  # of a window
    techniques: Techniques
    workers: Workers

    def each_window(self, work: Callable[[slice], None], stream: Tensor) -> None:
        self.workers.map(work, cuts(len(stream), self.length))

    def behind_norm(self, norm: Callable[[Tensor], Tensor], corrected: bool = True) -> Seen:
        """What is to be made up for is the drift of the inputs."""
        streams, device = self.streams, self.workers.device
        followed = len(streams.source) if corrected else 0

        def sample(rows: slice) -> tuple[Tensor, Tensor | None]:
            inputs = norm(streams.quantized[rows].to(device))
            return inputs, norm(streams.source[rows].to(device)) - inputs if rows.start < followed else None

        return measure(sample, len(streams.quantized), followed, self.workers)

    def before_writer(self, inner: Tensor, writer: nn.Linear) -> Seen:
        """The target is the output that puts the stream back on the float model's, which is past the writer already.

        Later blocks read the stream through a norm, so an error counts relative to the stream's size. The first token's
        can be a thousand times the others', and would swamp every sum.
        """
        streams, device = self.streams, self.workers.device
        usual_stream, usual_input = _median_size(streams.quantized), _ORDINARY_INPUT * _median_size(inner)
        followed, bias = len(streams.source), 0 if writer.bias is None else writer.bias

        def sample(rows: slice) -> tuple[Tensor, Tensor | None]:
            hidden, inputs, weights = streams.quantized[rows].to(device), inner[rows].to(device), torch.ones(())
            if self.techniques.weighting:
                weights = torch.minimum(_shrinking(hidden, usual_stream), _shrinking(inputs, usual_input))
            if rows.start >= followed:
                return inputs * weights, None
            return inputs * weights, (streams.source[rows].to(device) - hidden - bias) * weights

        return measure(sample, len(inner), followed, self.workers, writer.weight.data)
