"""The ways to multiply by a packed weight, as operators in `torch.ops.qpipe`: [tokens, inputs] -> [tokens, outputs].

torch.compile takes each as one step, and none reads a value back from a GPU. `layouts` makes their arguments.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from qpipe.checkpoint.packed_weights import by_groups, fp4_levels
from qpipe.runtime.inputs import as_nvfp4, rounded

_SLICE = 2**18  # weights that a CPU's thread widens at a time: they stay in its cache
_MANY_TOKENS = 64  # beyond this, a product's time is that of its arithmetic, not of reading the weight


def _operator(outputs_of: Callable[..., int]) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """`outputs_of` takes the arguments after the activations. `custom_op` would add its wrappers to every call."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def fake(rows: Tensor, *arguments: Any) -> Tensor:
            return rows.new_empty(rows.shape[0], outputs_of(*arguments))

        name = f"qpipe::{function.__name__}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
        return getattr(torch.ops.qpipe, function.__name__).default

    return register


def _a_row_each(codes: Tensor, *_: Any) -> int:
    return codes.shape[0]


def _by_slices(rows: Tensor, outputs: int, widened: Callable[[slice], Tensor], bias: Tensor | None) -> Tensor:
    """A CPU multiplies in float32 whatever the activations' type."""
    step, inputs = max(16, _SLICE * (1 if rows.is_cpu else 128) // rows.shape[1]), rows.float() if rows.is_cpu else rows
    sums = torch.cat(
        [linear(inputs, widened(slice(at, at + step)).to(inputs.dtype)) for at in range(0, outputs, step)], 1
    )
    return sums if bias is None else sums + bias


@_operator(_a_row_each)
def grouped_matmul(
    rows: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, bias: Tensor | None, bits: int, group_size: int
) -> Tensor:
    """In plain torch. A row of codes is cut into 8 / bits runs, and a byte holds one code of each."""
    groups, inputs = scales.shape[1], rows.shape[1]

    def widened(part: slice) -> Tensor:
        runs = [(codes[part] >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        steps = torch.cat(runs, 1)[:, : groups * group_size].unflatten(1, (groups, -1)).float()
        return steps.sub_(zeros[part, :, None]).mul_(scales[part, :, None]).flatten(1)[:, :inputs]

    return _by_slices(rows, len(codes), widened, bias).to(rows.dtype)


@_operator(_a_row_each)
def scaled_matmul(
    rows: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, input_scale: Tensor | None, rounds_inputs: bool
) -> Tensor:
    """W8A8 and FP8 in plain torch."""
    group = rows.shape[1] // scales.shape[1] if scales.shape[1] > 1 else 0
    inputs = rounded(rows, codes.dtype, input_scale, group) if rounds_inputs else rows
    sums = _by_slices(inputs, len(codes), lambda part: by_groups(codes[part].float(), scales[part]), bias)
    return sums.to(rows.dtype)


@_operator(_a_row_each)
def fp4_matmul(
    rows: Tensor, codes: Tensor, scales: Tensor, factors: Tensor, bias: Tensor | None, global_input_scale: Tensor | None
) -> Tensor:
    """NVFP4 and MXFP4 in plain torch. `scales` are bytes: E4M3 for groups of 16, and E8M0 for groups of 32."""
    kind = torch.float8_e4m3fn if rows.shape[1] == 16 * scales.shape[1] else torch.float8_e8m0fnu

    def widened(part: slice) -> Tensor:
        return by_groups(fp4_levels(codes[part]), scales[part].view(kind).float() * factors[part])

    inputs = rows if global_input_scale is None else as_nvfp4(rows, global_input_scale)
    return _by_slices(inputs, len(codes), widened, bias).to(rows.dtype)


def int4_matmul(rows: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, group_size: int) -> Tensor:
    """torch's own operator, for a CPU."""
    sums = torch._weight_int4pack_mm_for_cpu(rows.contiguous(), codes, group_size, scales)
    return sums if bias is None else sums + bias


@cache
def _library_type(dtype: torch.dtype) -> torch.dtype | None:
    """What torch's own product should widen 8-bit weights to. None with AVX2, which qpipe's tiles are shaped for."""
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        return None
    has_bfloat16 = any(torch.cpu.get_capabilities().get(name) for name in ("amx_bf16", "avx512_bf16"))
    return dtype if dtype == torch.bfloat16 and has_bfloat16 else torch.float32


def _widened_sums(rows: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, group_size: int) -> Tensor:
    (panels, inputs, width), whole, sums = codes.shape, codes.shape[1] // group_size, []
    # Each slice's product reads all the activations again, so many tokens take larger ones.
    step = max(_SLICE * torch.get_num_threads() // inputs, len(rows)) // width
    for at in range(0, panels, step):
        part = slice(at * width, (at + step) * width)
        steps = (
            codes[at : at + step].transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format).flatten(1)
        )
        full = steps[: whole * group_size].unflatten(0, (whole, group_size))
        full.sub_(zeros[:whole, None, part].float()).mul_(scales[:whole, None, part])
        steps[whole * group_size :].sub_(zeros[-1, part]).mul_(scales[-1, part])  # a short last group
        sums.append(rows @ steps.to(rows.dtype))
    return torch.cat(sums, 1)


@_operator(lambda codes, scales, zeros, bias, input_scale, outputs, *_: outputs)
def int8_matmul(
    rows: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    outputs: int,
    group_size: int,
    rounds_inputs: bool,
) -> Tensor:
    """For a CPU, in the layout of `cpu_int8`."""
    from qpipe.runtime import cpu_int8

    inputs = rounded(rows, torch.int8, input_scale) if rounds_inputs else rows
    if rows.shape[0] > _MANY_TOKENS and (dtype := _library_type(inputs.dtype)):
        sums = _widened_sums(inputs.to(dtype), codes, scales, zeros, group_size)
    else:
        floats = inputs.float().contiguous().numpy(force=True)
        sums = torch.from_numpy(cpu_int8.sums(floats, codes.numpy(), scales.numpy(), zeros.numpy(), group_size))
    sums = sums if sums.shape[1] == outputs else sums[:, :outputs].contiguous()
    return (sums if bias is None else sums.add_(bias)).to(rows.dtype)


@_operator(lambda codes, scales, bias, outputs, *_: outputs)
def triton_matmul(
    rows: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    outputs: int,
    bits: int,
    group_size: int,
    activation: str | None,
) -> Tensor:
    """W4A16 and W8A16. With an activation, the weight is a fused gate and up projection."""
    from qpipe.kernels.packing import PackedWeight
    from qpipe.kernels.weight_only import multiply

    held = codes.shape[1] if activation else outputs
    weight = PackedWeight(codes, scales, bias, None, held, rows.shape[1], bits, group_size, rows.dtype)
    return multiply(rows, weight, outputs, activation, None)


@_operator(_a_row_each)
def triton_scaled_matmul(
    rows: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, input_scale: Tensor | None
) -> Tensor:
    """W8A8 and FP8."""
    from qpipe.kernels import scaled

    return scaled.scaled_matmul(rows, scaled.ScaledWeight(codes, scales, bias, input_scale))
