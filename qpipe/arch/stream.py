"""The forward pass, one block at a time.

Everything runs in float32 whatever the stored type: every CPU has it, and BF16 activations cannot overflow it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from qpipe.arch.block import Block, Function, make_norm
from qpipe.arch.linear import linear
from qpipe.arch.model import FloatModel
from qpipe.checkpoint.tensors import Array

_HEAD_ROWS = 8192


class Weights(Protocol):
    def floats(self, name: str, rows: Array | slice = ...) -> Array: ...


class Stream:
    """Only the block in use holds weights, taken from `weights`."""

    def __init__(self, source: FloatModel, weights: Weights | None = None, device: torch.device | str = "cpu") -> None:
        self.spec, self.weights, self.device = source.spec, weights or source, device

    def load(self, name: str, rows: Array | slice = slice(None)) -> Tensor:
        return torch.from_numpy(self.weights.floats(name, rows)).to(self.device)

    def embed(self, tokens: Array) -> Tensor:
        """[windows, length] -> [windows, length, hidden], on the CPU."""
        rows = torch.from_numpy(self.weights.floats(self.spec.embedding.weight, tokens.reshape(-1)))
        return self.enter(rows.reshape(*tokens.shape, -1), np.arange(tokens.shape[1]))

    def enter(self, rows: Tensor, positions: Array) -> Tensor:
        """Rows of the embedding -> the first block's inputs, on the CPU."""
        spec, ends = self.spec, self.spec.ends
        hidden = rows * spec.embedding_scale
        if "positions" in ends:
            hidden = hidden + self.load(ends["positions"].weight, positions + spec.position_offset).cpu()
        if "embedding_norm" in ends:
            hidden = make_norm(spec, ends["embedding_norm"], lambda name: self.load(name).cpu())(hidden)
        return hidden

    @contextmanager
    def block(self, index: int, length: int) -> Iterator[Block]:
        block = Block(self.spec, index, self.load, length, self.device)
        try:
            yield block
        finally:  # the caller's name for it lives on while the next block loads
            block.linears.clear()

    @cached_property
    def final_norm(self) -> Function:
        return make_norm(self.spec, self.spec.final_norm, self.load)

    def logits(self, normed: Tensor) -> Tensor:
        """[length, hidden] -> [length, vocab], with a slice of the head in memory at a time."""
        logits = normed.new_empty(len(normed), self.spec.vocab_size)
        for start in range(0, self.spec.vocab_size, _HEAD_ROWS):
            logits[:, start : start + _HEAD_ROWS] = self.logits_of(normed, slice(start, start + _HEAD_ROWS))
        return logits

    def logits_of(self, normed: Tensor, tokens: Array | slice) -> Tensor:
        head, cap = self.spec.head, self.spec.logit_cap
        logits = linear(normed, self.load(head.weight, tokens), self.load(head.bias, tokens) if head.has_bias else None)
        return (logits / cap).tanh() * cap if cap else logits
