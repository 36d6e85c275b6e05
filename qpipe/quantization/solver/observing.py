"""What a layer sees of the calibration tokens, and what it should make of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from qpipe.arch.linear import Linear
from qpipe.quantization.solver.moments import Seen, measure, nothing_seen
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
        """`stream` has whole windows, or the same first part of each."""
        if len(stream):
            self.workers.map(work, cuts(len(stream), len(stream) * self.length // len(self.streams.quantized)))

    @cached_property
    def places(self) -> Tensor:
        """The tokens in the order in which they are summed: first those that the float model's stream has."""
        windows = torch.arange(len(self.streams.quantized)).view(-1, self.length)
        followed = len(self.streams.source) // len(windows)
        return torch.cat([windows[:, :followed].flatten(), windows[:, followed:].flatten()])

    def behind_norm(self, norm: Callable[[Tensor], Tensor], corrected: bool = True) -> Seen:
        """What is to be made up for is the drift of the inputs."""
        streams, device, places = self.streams, self.workers.device, self.places
        followed = len(streams.source)

        def sample(rows: slice) -> tuple[Tensor, Tensor | None]:
            inputs = norm(streams.quantized.index_select(0, places[rows]).to(device))
            has_target = corrected and rows.start < followed
            return inputs, norm(streams.source[rows].to(device)) - inputs if has_target else None

        return measure(sample, len(places), followed, self.workers)

    def before_writer(self, inner: Tensor, writer: Linear, corrected: bool) -> Seen:
        """The target is the output that puts the stream back on the float model's, which is past the writer already.

        Later blocks read the stream through a norm, so an error counts relative to the stream's size. The first token's
        can be a thousand times the others', and would swamp every sum.
        """
        streams, device, places = self.streams, self.workers.device, self.places
        usual_stream, usual_input = _median_size(streams.quantized), _ORDINARY_INPUT * _median_size(inner)
        followed, bias = len(streams.source), 0 if writer.bias is None else writer.bias

        def sample(rows: slice) -> tuple[Tensor, Tensor | None]:
            hidden, inputs = (stream.index_select(0, places[rows]).to(device) for stream in (streams.quantized, inner))
            weights = torch.ones(())
            if self.techniques.weighting:
                weights = torch.minimum(_shrinking(hidden, usual_stream), _shrinking(inputs, usual_input))
            has_target = corrected and rows.start < followed
            target = (streams.source[rows].to(device) - hidden - bias) * weights if has_target else None
            return inputs.mul_(weights), target

        return measure(sample, len(places), followed, self.workers, writer.weight)

    def of_every_token(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        windows = self.streams.quantized.split(self.length)
        return torch.cat(self.workers.map(lambda hidden: function(hidden.to(self.workers.device)).cpu(), windows))

    def routed(self, shares: Tensor, inputs: Callable[[Tensor], Tensor], width: int) -> Seen:
        """For a layer of an expert. A token counts as much as the expert does in it."""
        tokens, device = shares.nonzero()[:, 0], self.workers.device
        if not len(tokens):
            return replace(nothing_seen(width, device), tokens=0)

        def sample(rows: slice) -> tuple[Tensor, None]:
            found = inputs(self.streams.quantized[tokens[rows]].to(device))
            return found * shares[tokens[rows], None].to(device), None

        return measure(sample, len(tokens), 0, self.workers)
