"""The first half of a gated MLP in one launch: activation(gate(x)) * up(x)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qpipe.errors import refusal
from qpipe.kernels.epilogue import ACTIVATIONS, RUN
from qpipe.kernels.launch import Tile
from qpipe.kernels.packing import PackedWeight
from qpipe.kernels.weight_only import multiply, sums_reference


@dataclass(frozen=True, eq=False)
class GateUp:
    weight: PackedWeight  # the padded rows of gate and up, in alternating runs
    outputs: int
    activation: str

    def to(self, device: torch.device | str) -> "GateUp":
        return replace(self, weight=self.weight.to(device))


def fuse(gate: PackedWeight, up: PackedWeight, activation: str) -> GateUp:
    """A copy of the two layers as one. They may be dropped afterwards."""
    if activation not in ACTIVATIONS:
        raise refusal(f"the kernels have no activation `{activation}`.", f"use one of {', '.join(ACTIVATIONS)}.")
    fields = ("outputs", "inputs", "bits", "group_size", "dtype")
    differences = [name for name in fields if getattr(gate, name) != getattr(up, name)]
    if gate.words.device != up.words.device:
        differences.append("device")
    elif not _same_order(gate.order, up.order):
        differences.append("act-order")
    if differences:
        raise refusal(f"gate and up differ in {', '.join(differences)}.", "multiply by each with `matmul`.")
    bias = None
    if gate.bias is not None or up.bias is not None:
        none = gate.words.new_zeros(gate.words.shape[1], dtype=gate.dtype)
        bias = _alternate(none if gate.bias is None else gate.bias, none if up.bias is None else up.bias, 0)
    words, grids = _alternate(gate.words, up.words, 1), _alternate(gate.grids, up.grids, 1)
    return GateUp(replace(gate, words=words, grids=grids, bias=bias, outputs=words.shape[1]), gate.outputs, activation)


def gate_up(x: Tensor, fused: GateUp, tile: Tile | None = None) -> Tensor:
    """[..., inputs] to [..., outputs]. Gate and up stay in float32 until they are multiplied."""
    return multiply(x, fused.weight, fused.outputs, fused.activation, tile)


def gate_up_reference(x: Tensor, fused: GateUp) -> Tensor:
    gate, up = sums_reference(x, fused.weight).unflatten(-1, (-1, 2, RUN.value)).unbind(-2)
    return (ACTIVATIONS[fused.activation](gate) * up).flatten(-2)[..., : fused.outputs].to(x.dtype)


def _same_order(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def _alternate(gate: Tensor, up: Tensor, dim: int) -> Tensor:
    runs = [tensor.unflatten(dim, (-1, RUN.value)) for tensor in (gate, up)]
    return torch.stack(runs, dim + 1).flatten(dim, dim + 2)
