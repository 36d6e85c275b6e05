"""W8A8 and FP8 matmul: the activations are quantized, multiplied in 8 bits, and the sums are scaled back."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from qpipe.errors import refusal
from qpipe.kernels.device import as_rows, require_shape
from qpipe.kernels.gemm import tile_position
from qpipe.kernels.launch import Launch, Tile, row_class, run_tuned
from qpipe.kernels.quantize_rows import RANGES, quantize_rows, quantize_rows_reference

MOST_INT8_INPUTS = 2**31 // 128**2 - 1  # more could overflow an int32 sum
# The tiles to time, by the most rows that they serve. The first of each list fits every supported GPU.
TILES: dict[int, tuple[Tile, ...]] = {
    32: (Tile(16, 64, 256, 4, 4),),
    2048: (Tile(64, 64, 128, 4, 4), Tile(128, 128, 128, 8, 4)),
}


@dataclass(frozen=True, eq=False)
class ScaledWeight:
    """A linear layer with int8 or FP8 weights: w = scale * code."""

    codes: Tensor  # [outputs, inputs]
    scales: Tensor  # float32 [outputs]
    bias: Tensor | None  # float32 [outputs]
    input_scale: Tensor | None  # float32 [1]; None scales each row of activations by its own peak

    def to(self, device: torch.device | str) -> "ScaledWeight":
        return replace(self, **{name: tensor.to(device) for name, tensor in vars(self).items() if tensor is not None})


def scaled_weight(
    codes: Tensor, scales: Tensor, *, bias: Tensor | None = None, input_scale: Tensor | None = None
) -> ScaledWeight:
    """A layer from signed codes [outputs, inputs], and one scale for each output or one for all."""
    if codes.dtype not in RANGES or codes.dim() != 2 or codes.numel() == 0:
        raise refusal(
            f"`codes` is {codes.dtype} {list(codes.shape)}.",
            "give a matrix [outputs, inputs] of int8 or float8_e4m3fn that is not empty.",
        )
    outputs, inputs = codes.shape
    if codes.dtype == torch.int8 and inputs > MOST_INT8_INPUTS:
        raise refusal(f"a sum over {inputs} int8 inputs can overflow.", f"use at most {MOST_INT8_INPUTS}, or W8A16.")
    scales = scales.reshape(1).expand(outputs) if scales.numel() == 1 else scales.squeeze(-1)
    require_shape("scales", scales, outputs)
    require_shape("bias", bias, outputs)
    if input_scale is not None and (input_scale.numel() != 1 or not 0 < input_scale.item() < float("inf")):
        raise refusal("`input_scale` is not one positive number.", "give one, or none for a scale for each row.")

    def floats(tensor: Tensor) -> Tensor:
        return tensor.detach().to(codes.device, torch.float32).flatten().contiguous()

    bias, input_scale = (None if tensor is None else floats(tensor) for tensor in (bias, input_scale))
    return ScaledWeight(codes.contiguous(), floats(scales), bias, input_scale)


@triton.jit(do_not_specialize=["rows"])
def _scaled_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """The weight is the left operand, whose 64 rows or more let a few tokens use Hopper's instructions too."""
    row_tile, output_tile = tile_position(tl.cdiv(rows, TILE_ROWS), tl.cdiv(OUTPUTS, TILE_OUTPUTS))
    row = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    output = output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    real_row, real_output = row < rows, (output < OUTPUTS) | (OUTPUTS % TILE_OUTPUTS == 0)
    column = tl.arange(0, TILE_INPUTS)[None, :]
    x += row[:, None].to(tl.int64) * INPUTS + column
    codes += output[:, None].to(tl.int64) * INPUTS + column

    SUM: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros((TILE_OUTPUTS, TILE_ROWS), SUM)
    for start in range(0, INPUTS, TILE_INPUTS):
        inside = (start + column < INPUTS) | (INPUTS % TILE_INPUTS == 0)
        weights = tl.load(codes, mask=real_output[:, None] & inside, other=0.0)
        values = tl.load(x, mask=real_row[:, None] & inside, other=0.0)
        # Hopper sums FP8 products with a short mantissa, so each step's sum is added in float32.
        sums = tl.dot(weights, values.T, sums, max_num_imprecise_acc=TILE_INPUTS, out_dtype=SUM)
        x += TILE_INPUTS
        codes += TILE_INPUTS
    result = sums.to(tl.float32) * tl.load(scales + output, mask=real_output)[:, None]
    result *= tl.load(x_scales + row, mask=real_row)[None, :]
    if bias is not None:
        result += tl.load(bias + output, mask=real_output)[:, None]
    out += row[None, :].to(tl.int64) * OUTPUTS + output[:, None]
    tl.store(out, result.to(out.dtype.element_ty), mask=real_row[None, :] & real_output[:, None])


def scaled_matmul(x: Tensor, weight: ScaledWeight, tile: Tile | None = None) -> Tensor:
    """[..., inputs] to [..., outputs]. Without a `tile`, the fastest is used."""
    outputs, inputs = weight.codes.shape
    codes, scales = quantize_rows(as_rows(x, inputs, weight.codes.device), weight.codes.dtype, weight.input_scale)
    out = torch.empty(*x.shape[:-1], outputs, dtype=x.dtype, device=x.device)
    if out.numel() == 0:
        return out
    if tile is not None:
        launch_of(codes, scales, weight, out, tile)()
        return out
    size = row_class(codes.shape[0])
    run_tuned(
        (size, outputs, inputs, codes.dtype, x.dtype, x.device),
        lambda: next(tiles for most, tiles in TILES.items() if size <= most),
        lambda tile: launch_of(codes, scales, weight, out, tile),
    )
    return out


def scaled_matmul_reference(x: Tensor, weight: ScaledWeight) -> Tensor:
    codes, scales = quantize_rows_reference(x, weight.codes.dtype, weight.input_scale)
    sums = (codes.float() @ weight.codes.float().T) * weight.scales * scales[:, None]
    if weight.bias is not None:
        sums += weight.bias
    return sums.to(x.dtype).reshape(*x.shape[:-1], len(weight.codes))


def launch_of(x: Tensor, x_scales: Tensor, weight: ScaledWeight, out: Tensor, tile: Tile) -> Launch:
    rows, (outputs, inputs) = x.shape[0], weight.codes.shape
    constants = {
        "OUTPUTS": outputs,
        "INPUTS": inputs,
        "TILE_ROWS": tile.rows,
        "TILE_OUTPUTS": tile.outputs,
        "TILE_INPUTS": tile.inputs,
    }
    grid = (-(-rows // tile.rows) * -(-outputs // tile.outputs),)
    arguments = (x, x_scales, weight.codes, weight.scales, weight.bias, out, rows)
    return Launch(_scaled_gemm, grid, arguments, constants, tile.warps, tile.stages)
