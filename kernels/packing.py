"""The layout in which the W4A16 and W8A16 kernels read a weight: w = scale * (code - zero).

Inputs are cut into chunks of 128, and a chunk of all rows is contiguous, so that a tile is one run of memory. With P
codes in a 16-bit word, word j of a row's chunk holds the inputs j + p * 128 / P, lowest bits first. One mask on two
neighbouring words then gives two neighbouring inputs, which is what a register of a tensor-core operand holds.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from qpipe.errors import refusal
from qpipe.kernels.device import HALF_TYPES, require_shape

CHUNK = 128
ROW_MULTIPLE = 128  # the widest tile: loads of a weight need no mask
GROUP_MULTIPLE = 16  # the depth of a tensor-core instruction
# The kernels turn a code into the float `code + offset` by setting exponent bits, and cancel the offset with the zero.
CODE_OFFSETS = {(torch.float16, 4): 1024, (torch.float16, 8): 1024, (torch.bfloat16, 4): 128, (torch.bfloat16, 8): -128}


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A linear layer with 4-bit or 8-bit weights. Rows and inputs are padded with weights of 0."""

    words: Tensor  # int16 [chunks, padded outputs, 8 * bits]
    grids: Tensor  # int32 [groups, padded outputs]: the scale, and above it -(zero + offset), both as `dtype`
    bias: Tensor | None  # [padded outputs]
    order: Tensor | None  # int32 [inputs]: the input that each packed column multiplies; None when in order
    outputs: int
    inputs: int
    bits: int
    group_size: int  # the padded row, for one scale a row
    dtype: torch.dtype

    def to(self, device: torch.device | str) -> "PackedWeight":
        bias, order = (None if tensor is None else tensor.to(device) for tensor in (self.bias, self.order))
        return replace(self, words=self.words.to(device), grids=self.grids.to(device), bias=bias, order=order)


def pack(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int,
    group_size: int,
    group_index: Tensor | None = None,
    bias: Tensor | None = None,
) -> PackedWeight:
    """Pack a layer, on the device of `codes`.

    codes: unsigned integers [outputs, inputs].
    scales: [outputs, groups], in the type that the activations will have. The last group may be short.
    zeros: integers [outputs, groups]; None for a symmetric grid, whose zero is 2 ** (bits - 1).
    group_size: a multiple of 16, or -1 for a whole row.
    group_index: for act-order, the group of each input (GPTQ's g_idx).
    """
    if bits not in (4, 8):
        raise refusal(f"the kernels read 4 or 8 bits, not {bits}.", "pack narrower codes as wider ones, with `zeros`.")
    if codes.dim() != 2 or codes.numel() == 0:
        raise refusal(f"`codes` has shape {list(codes.shape)}.", "give a matrix [outputs, inputs] that is not empty.")
    if scales.dtype not in HALF_TYPES:
        raise refusal(f"`scales` is {scales.dtype}.", "cast it to the activations' type: float16 or bfloat16.")
    outputs, inputs = codes.shape
    rows, columns = _round_up(outputs, ROW_MULTIPLE), _round_up(inputs, CHUNK)
    if group_size == -1 or group_size >= inputs:
        group_size = columns
    if group_size <= 0 or group_size % GROUP_MULTIPLE:
        raise refusal(f"the kernels cannot read groups of {group_size}.", "use a multiple of 16, or -1 for whole rows.")
    groups = -(-inputs // group_size)
    if zeros is None:
        zeros = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.int32)
    require_shape("scales", scales, outputs, groups)
    require_shape("zeros", zeros, outputs, groups)
    require_shape("group_index", group_index, inputs)
    require_shape("bias", bias, outputs)
    _require_integers("codes", codes, 2**bits - 1)
    _require_integers("zeros", zeros, 2**bits)  # GPTQ's first format stores zero - 1, so it reaches 2 ** bits

    order = None if group_index is None else _order_of(group_index.to(codes.device), group_size)
    codes = pad(codes if order is None else codes[:, order], (0, columns - inputs, 0, rows - outputs))
    planes = codes.reshape(rows, columns // CHUNK, 16 // bits, -1).permute(2, 1, 0, 3)
    words = torch.zeros(planes.shape[1:], dtype=torch.int16, device=codes.device)
    for place, plane in enumerate(planes):
        words |= plane.to(torch.int16) << place * bits

    shifts = -(zeros.to(codes.device, torch.int32) + CODE_OFFSETS[scales.dtype, bits])
    pairs = torch.stack([scales.detach().to(codes.device).T, shifts.to(scales.dtype).T], dim=-1).contiguous()
    grids = pad(pairs.view(torch.int32)[..., 0], (0, rows - outputs, 0, -(-columns // group_size) - groups))
    if bias is not None:
        bias = pad(bias.detach().to(codes.device, scales.dtype), (0, rows - outputs)).contiguous()
    return PackedWeight(words, grids.contiguous(), bias, order, outputs, inputs, bits, group_size, scales.dtype)


def dequantize(weight: PackedWeight) -> Tensor:
    """The weights [outputs, inputs], rounded to their type as the kernels round them."""
    words = weight.words[:, : weight.outputs].transpose(0, 1)
    planes = [(words >> shift) & (2**weight.bits - 1) for shift in range(0, 16, weight.bits)]
    codes = torch.stack(planes, dim=2).flatten(1)[:, : weight.inputs]
    group = torch.arange(weight.inputs, device=codes.device) // weight.group_size
    scales, shifts = weight.grids.unsqueeze(-1).view(weight.dtype)[:, : weight.outputs].permute(2, 1, 0).float()
    steps = codes + CODE_OFFSETS[weight.dtype, weight.bits] + shifts[:, group]
    values = (steps * scales[:, group]).to(weight.dtype)
    return values if weight.order is None else values[:, weight.order.argsort()]


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _require_integers(name: str, values: Tensor, highest: int) -> None:
    if values.is_floating_point() or int(values.min()) < 0 or int(values.max()) > highest:
        raise refusal(
            f"`{name}` holds {values.dtype} from {values.min().item()} to {values.max().item()}.",
            f"give integers from 0 to {highest}; signed codes and zeros need 2 ** (bits - 1) added.",
        )


def _order_of(group_index: Tensor, group_size: int) -> Tensor | None:
    """The permutation that makes each group contiguous."""
    in_order = torch.arange(len(group_index), device=group_index.device) // group_size
    groups, order = group_index.long().sort(stable=True)
    if not torch.equal(groups, in_order):
        raise refusal(
            f"`group_index` does not put {group_size} inputs in each group.",
            "give a permutation of arange(inputs) // group_size.",
        )
    return None if torch.equal(group_index.long(), in_order) else order.int()
