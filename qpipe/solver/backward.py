"""A pass back through the source model, a block at a time, from tokens that are sampled from its own predictions.

To second order the KL of a small change is half the mean square of its effect on the log-likelihood of such tokens (the
Fisher information).
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from qpipe.model.lockstep import BlockEnd, Lane, Step
from qpipe.model.network import BlockCall, Matmul, Parameter
from qpipe.model.stream import Weights
from qpipe.solver.lanes import steps_of
from qpipe.solver.products import product
from qpipe.solver.workers import Workers


class _StreamedMatmul(torch.autograd.Function):
    """It reads the weight again on the way back."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, lane: "BackwardLane", call: Matmul) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.lane, ctx.call = lane, replace(call, inputs=inputs.new_empty(0))
        return lane.weights.multiply(call).data  # no view, which the model could not change in place

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor, None, None]:
        (inputs,), gradients = ctx.saved_tensors, given[0].reshape(-1, ctx.call.width)
        ctx.lane.record(ctx.call, inputs.detach().reshape(-1, inputs.shape[-1]), gradients)
        slopes = [product(gradients[:, rows], matrix) for rows, matrix in ctx.lane.weights.matrices(ctx.call)]
        return sum(slopes[1:], slopes[0]).view(inputs.shape), None, None


class BackwardLane(Lane, ABC):
    """It waits after each block, on the way there and on the way back, and keeps only the blocks' inputs."""

    def __init__(self, weights: Weights, tokens: Tensor, seed: int) -> None:
        super().__init__(weights, tokens)
        self._seed, self.lookups, self.has_gradients = seed, list[tuple[Tensor, Tensor]](), True

    def work(self) -> None:
        # The gradients of a GPU's fused attention are added in no fixed order.
        attention = nullcontext() if self.model.device.type == "cpu" else sdpa_kernel(SDPBackend.MATH)
        with self.active(), torch.autograd.set_multithreading_enabled(False), attention:
            try:
                loss = self._loss(self.forward(self.tokens))
                with self.intercepting():
                    loss.backward()
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except RuntimeError:  # the model's code has no gradients
                self.has_gradients = False

    def _loss(self, logits: Tensor) -> Tensor:
        """It has the log-likelihood's gradient. Nothing of the logits' size outlives the first step back."""
        chances = logits.detach().flatten(0, 1).softmax(1)
        draws = torch.rand(len(chances), 1, generator=torch.Generator().manual_seed(self._seed)).to(chances.device)
        sampled = torch.searchsorted(chances.cumsum(1), draws)[:, 0].clamp(max=chances.shape[1] - 1)
        chances[torch.arange(len(chances)), sampled] -= 1
        return logits.flatten().dot(chances.flatten())

    def rows(self, parameter: Parameter, ids: Tensor) -> Tensor:
        rows = super().rows(parameter, ids).requires_grad_()
        if self.model.linears(parameter, None) == [self.model.info.embedding]:
            self.lookups.append((ids, rows))
        return rows.clone()

    def matmul(self, call: Matmul) -> Tensor:
        return _StreamedMatmul.apply(call.inputs, self, call)

    def through(self, call: BlockCall) -> Any:
        def run() -> Any:
            outer, self.block = self.block, call.name
            try:
                return call.run()
            finally:
                self.block = outer

        if call.hidden is not None and call.hidden.requires_grad:
            end = BlockEnd(replace(call, args=(), kwargs={}), None)  # a hook that holds its tensor is never freed
            call.hidden.register_hook(lambda _: self.wait(end))
        result = checkpoint(run, use_reentrant=False, preserve_rng_state=False)
        self.wait(BlockEnd(call, result))
        return result

    @abstractmethod
    def record(self, call: Matmul, inputs: Tensor, gradients: Tensor) -> None:
        """Both have a row for each token. The gradients are those of the outputs."""


def there_and_back(lanes: Sequence[BackwardLane], workers: Workers, work: Path) -> closing[Generator[Step]]:
    """Two steps for each block. The first block's records can come after the last step."""
    info, tokens = lanes[0].model.info, sum(lane.tokens.numel() for lane in lanes)
    return steps_of(lanes, workers, work, 4 * tokens * info.hidden_size * len(info.blocks))
