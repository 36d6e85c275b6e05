"""Chooses the product for a quantized weight, and packs the weight as that product reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from qpipe.checkpoint.packed_weights import ByteWeight, Fp4Weight, GroupedWeight, Weight, stacked
from qpipe.errors import refusal
from qpipe.runtime import products

if TYPE_CHECKING:
    from qpipe.kernels.packing import PackedWeight

_INT4_GROUPS = (256, 128, 64, 32)
_HALVES = (torch.float16, torch.bfloat16)
Tensors = dict[str, Tensor | None]


@dataclass(frozen=True)
class Product:
    """`operator` takes the activations, the tensors that are packed for it, and then `constants`."""

    kernel: str  # "triton", "int4" or "int8" (on a CPU), or "torch"
    operator: Callable[..., Tensor]
    constants: tuple[int | str | None, ...] = ()
    activates: bool = False  # it applies a gated MLP's activation itself


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    use_triton: bool | None = None  # None: wherever the kernels can run
    insists: bool = True  # False: use_triton=True gives way where they cannot


def product_of(weights: list[Weight], setting: Setting, activation: str | None = None) -> tuple[Product, Tensors]:
    """Of the layers stacked. With an activation they are a gate and an up projection."""
    grouped = [own for own in weights if isinstance(own, GroupedWeight)]
    if _takes_triton(weights[0], setting):
        if activation and grouped:
            return _triton_gate_up(grouped, setting, activation)
        return _triton(stacked(weights), setting)
    whole = stacked(weights)
    if isinstance(whole, Fp4Weight):
        return _plain_fp4(whole, setting)
    if isinstance(whole, ByteWeight):
        is_int8 = setting.device.type == "cpu" and whole.codes.dtype == torch.int8 and whole.scales.shape[1] == 1
        return _int8(whole) if is_int8 else _plain_bytes(whole, setting)
    if setting.device.type == "cpu" and whole.bits > 4 and not whole.zeros.is_floating_point():
        return _int8(whole)
    return _int4(whole, setting) or _plain_groups(whole, setting)


def moved(tensor: Tensor | None, device: torch.device, dtype: torch.dtype | None = None) -> Tensor | None:
    """A copy, so that no buffer is a view of the mapped checkpoint."""
    return None if tensor is None else tensor.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def _all_moved(device: torch.device, **tensors: Tensor | None) -> Tensors:
    return {name: moved(own, device) for name, own in tensors.items()}


def _takes_triton(weight: Weight, setting: Setting) -> bool:
    if setting.use_triton is False or (setting.use_triton is None and setting.device.type != "cuda"):
        return False
    obstacle = _triton_obstacle(weight, setting)
    if obstacle and setting.use_triton and setting.insists:
        raise refusal(f"use_triton=True cannot apply: {obstacle}.", "leave use_triton out, to use it where it fits.")
    return not obstacle


def _triton_obstacle(weight: Weight, setting: Setting) -> str | None:
    if not find_spec("triton"):
        return "Triton is not installed"
    from qpipe.kernels.device import ADA, AMPERE, supports

    needed = ADA if weight.codes.dtype == torch.float8_e4m3fn else AMPERE
    if not supports(setting.device, needed):
        return f"the kernels need a CUDA device of compute capability {needed[0]}.{needed[1]}, unlike {setting.device}"
    if setting.dtype not in _HALVES:
        return f"the kernels take float16 or bfloat16, not {setting.dtype}"
    if isinstance(weight, Fp4Weight) or (isinstance(weight, ByteWeight) and weight.scales.shape[1] > 1):
        return "there is no kernel for 4-bit floats, or for FP8 in tiles"
    if isinstance(weight, GroupedWeight) and weight.zeros.is_floating_point():
        return "the kernels take whole zero points, unlike MLX's"
    if isinstance(weight, ByteWeight):
        return None if weight.rounds_inputs else "the kernels for 8-bit products round the inputs too"
    is_read = weight.group_size % 16 == 0 or weight.scales.shape[1] == 1
    return None if is_read else f"the kernels cannot read groups of {weight.group_size}"


def _packed(weight: GroupedWeight, setting: Setting) -> "PackedWeight":
    from qpipe.kernels.packing import pack

    codes, scales = weight.codes.to(setting.device), weight.scales.to(setting.dtype)
    bits = 4 if weight.bits <= 4 else 8
    return pack(codes, scales, weight.zeros, bits=bits, group_size=weight.group_size, bias=weight.bias)


def _triton(weight: Weight, setting: Setting) -> tuple[Product, Tensors]:
    from qpipe.kernels.scaled import scaled_weight

    if isinstance(weight, GroupedWeight):
        return _weight_only(_packed(weight, setting), len(weight.codes), None)
    assert isinstance(weight, ByteWeight)
    own = scaled_weight(weight.codes, weight.scales, bias=weight.bias, input_scale=weight.input_scale)
    tensors = _all_moved(
        setting.device, codes=own.codes, scales=own.scales, packed_bias=own.bias, input_scale=own.input_scale
    )
    return Product("triton", products.triton_scaled_matmul), tensors


def _triton_gate_up(weights: list[GroupedWeight], setting: Setting, activation: str) -> tuple[Product, Tensors]:
    from qpipe.kernels.gate_up import fuse

    fused = fuse(_packed(weights[0], setting), _packed(weights[1], setting), activation)
    return _weight_only(fused.weight, fused.outputs, activation)


def _weight_only(weight: "PackedWeight", outputs: int, activation: str | None) -> tuple[Product, Tensors]:
    constants = (outputs, weight.bits, weight.group_size, activation)
    tensors = {"codes": weight.words, "scales": weight.grids, "packed_bias": weight.bias}
    return Product("triton", products.triton_matmul, constants, activates=activation is not None), tensors


def _int4(weight: GroupedWeight, setting: Setting) -> tuple[Product, Tensors] | None:
    """torch's int4 kernel is vectorised for bfloat16 only: in other types it is up to 60 times slower than widening."""
    outputs, inputs = weight.codes.shape
    size = next((own for own in _INT4_GROUPS if weight.group_size % own == 0 and inputs % weight.group_size == 0), None)
    if not (
        size
        and weight.bits <= 4
        and outputs % 16 == 0
        and setting.device.type == "cpu"
        and setting.dtype == torch.bfloat16
    ):
        return None
    # The kernel takes w = (code - 8) * a + b. Narrow codes are centred on 8, or b would be too large for bfloat16.
    middle = 2 ** (weight.bits - 1)
    packed = torch._convert_weight_to_int4pack_for_cpu((weight.codes.int() + 8 - middle).contiguous(), 1)
    scales_and_zeros = torch.stack([weight.scales.T, (weight.scales * (middle - weight.zeros.float())).T], 2)
    scales_and_zeros = scales_and_zeros.repeat_interleave(weight.group_size // size, 0).to(setting.dtype).contiguous()
    bias = moved(weight.bias, setting.device, setting.dtype)
    tensors = {"codes": packed, "scales": scales_and_zeros, "packed_bias": bias}
    return Product("int4", products.int4_matmul, (size,)), tensors


def _int8(weight: GroupedWeight | ByteWeight) -> tuple[Product, Tensors]:
    from qpipe.runtime.cpu_int8 import BLOCK, PANEL

    outputs, inputs = weight.codes.shape
    if isinstance(weight, ByteWeight):
        codes, zeros = weight.codes, torch.zeros(weight.scales.shape, dtype=torch.int8)
        fixed, constants = weight.input_scale, (outputs, inputs, weight.rounds_inputs)
    else:
        codes, zeros = ((own - 2 ** (weight.bits - 1)).view(torch.int8) for own in (weight.codes, weight.zeros))
        fixed, constants = None, (outputs, weight.group_size, False)
    codes, scales, zeros = (pad(own, (0, 0, 0, -outputs % BLOCK)) for own in (codes, weight.scales, zeros))
    panels = codes.unflatten(0, (-1, PANEL)).mT
    tensors = _all_moved(
        codes.device, codes=panels, scales=scales.T, zeros=zeros.T, packed_bias=weight.bias, input_scale=fixed
    )
    return Product("int8", products.int8_matmul, constants), tensors


def _plain_groups(weight: GroupedWeight, setting: Setting) -> tuple[Product, Tensors]:
    bits, whole = next(own for own in (2, 4, 8) if own >= weight.bits), weight.scales.shape[1] * weight.group_size
    runs = pad(weight.codes, (0, whole + -whole % 4 - weight.codes.shape[1])).to(setting.device).chunk(8 // bits, 1)
    packed = torch.zeros_like(runs[0], memory_format=torch.contiguous_format)
    for run, shift in zip(runs, range(0, 8, bits), strict=True):
        packed |= run << shift
    tensors = _all_moved(setting.device, scales=weight.scales, zeros=weight.zeros, packed_bias=weight.bias)
    return Product("torch", products.grouped_matmul, (bits, weight.group_size)), {"codes": packed, **tensors}


def _plain_bytes(weight: ByteWeight, setting: Setting) -> tuple[Product, Tensors]:
    tensors = _all_moved(
        setting.device,
        codes=weight.codes,
        scales=weight.scales,
        packed_bias=weight.bias,
        input_scale=weight.input_scale,
    )
    return Product("torch", products.scaled_matmul, (weight.rounds_inputs,)), tensors


def _plain_fp4(weight: Fp4Weight, setting: Setting) -> tuple[Product, Tensors]:
    tensors = _all_moved(
        setting.device,
        codes=weight.codes,
        scales=weight.scales.view(torch.uint8),
        factors=weight.factors,
        packed_bias=weight.bias,
        global_input_scale=weight.input_scale if weight.rounds_inputs else None,
    )
    return Product("torch", products.fp4_matmul), tensors
