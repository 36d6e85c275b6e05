"""Symmetric quantization of activations to int8 or FP8 (e4m3), with a scale for each row or a given one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qpipe.errors import refusal
from qpipe.kernels.device import ADA, AMPERE, as_rows, require
from qpipe.kernels.launch import Launch
from qpipe.kernels.unpack import INTERPRETED

RANGES = {torch.int8: (-128.0, 127.0), torch.float8_e4m3fn: (-448.0, 448.0)}
CAPABILITIES = {torch.int8: AMPERE, torch.float8_e4m3fn: ADA}
SMALLEST_PEAK = tl.constexpr(1e-30)  # gives a row of zeros a scale that can divide


@triton.jit
def round_even(x: tl.tensor) -> tl.tensor:
    return (x + 12582912.0) - 12582912.0  # 1.5 * 2 ** 23, where float32 has steps of 1


@triton.jit
def _to_fp8(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # its cast rounds wrongly, so make the bits
        exponent = tl.maximum(tl.abs(x).to(tl.int32, bitcast=True) >> 23, 121)  # 121: the smallest normal e4m3
        steps = round_even(tl.abs(x) * ((257 - exponent) << 23).to(tl.float32, bitcast=True)).to(tl.int32)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 128
        codes = (sign | ((exponent - 121) * 8 + steps)).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    else:
        codes = x.to(tl.float8e4nv)
    return codes


@triton.jit
def _quantize_rows(
    x: tl.tensor,
    given: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * INPUTS
    column = tl.arange(0, BLOCK)
    if given is None:
        peaks = tl.full((BLOCK,), SMALLEST_PEAK, tl.float32)
        for start in range(0, INPUTS, BLOCK):
            values = tl.load(x + offset + start + column, mask=start + column < INPUTS, other=0.0).to(tl.float32)
            # An int8 code cannot hold NaN; an infinite scale carries it to the outputs.
            peaks = tl.maximum(peaks, tl.where(values == values, tl.abs(values), float("inf")))
        scale = tl.max(peaks, 0) * (1 / HIGHEST)
    else:
        scale = tl.load(given)
    tl.store(scales + tl.program_id(0), scale)
    inverse = tl.div_rn(1.0, scale)
    for start in range(0, INPUTS, BLOCK):
        inside = start + column < INPUTS
        values = tl.load(x + offset + start + column, mask=inside, other=0.0).to(tl.float32)
        steps = tl.clamp(values * inverse, LOWEST, HIGHEST)
        rounded = round_even(steps).to(tl.int8) if codes.dtype.element_ty == tl.int8 else _to_fp8(steps)
        tl.store(codes + offset + start + column, rounded, mask=inside)


def quantize_rows(x: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Codes [rows, inputs] and float32 scales [rows] of x [..., inputs]. `scale` is one float32 for all rows."""
    if dtype not in RANGES:
        raise refusal(f"activations cannot be quantized to {dtype}.", "use int8 or float8_e4m3fn.")
    if x.dim() == 0 or x.shape[-1] == 0:
        raise refusal(f"the activations have shape {list(x.shape)}.", "give at least one input.")
    if scale is not None and (scale.numel(), scale.dtype, scale.device) != (1, torch.float32, x.device):
        raise refusal(
            f"`scale` is {scale.dtype} {list(scale.shape)} on {scale.device}.", f"give one float32 on {x.device}."
        )
    rows = as_rows(x, x.shape[-1], x.device)
    require(x.device, CAPABILITIES[dtype])
    codes, scales = torch.empty_like(rows, dtype=dtype), rows.new_empty(rows.shape[0], dtype=torch.float32)
    if rows.shape[0]:
        launch_of(rows, scale, codes, scales)()
    return codes, scales


def quantize_rows_reference(x: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    lowest, highest = RANGES[dtype]
    rows = x.reshape(-1, x.shape[-1]).float()
    if scale is None:
        scales = rows.abs().amax(1).clamp(min=SMALLEST_PEAK.value) * (1 / highest)
    else:
        scales = scale.reshape(1).repeat(len(rows))
    steps = (rows * scales.reciprocal()[:, None]).clamp(lowest, highest)
    return (steps.round() if dtype == torch.int8 else steps).to(dtype), scales


def launch_of(x: Tensor, scale: Tensor | None, codes: Tensor, scales: Tensor) -> Launch:
    rows, inputs = x.shape
    lowest, highest = RANGES[codes.dtype]
    block = min(1 << (inputs - 1).bit_length(), 8192)
    constants = {"INPUTS": inputs, "LOWEST": lowest, "HIGHEST": highest, "BLOCK": block}
    return Launch(_quantize_rows, (rows,), (x, scale, codes, scales), constants, warps=max(block // 512, 1))
