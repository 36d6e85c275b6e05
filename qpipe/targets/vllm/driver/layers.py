"""The products of linear layers and experts, in float32, from the tensors as vLLM's loader has filled them.

Only compressed-tensors' forms run. Their codes are unpacked by that library, and not by qpipe.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import base_loader

from .jobs import kernel_of

Find = Callable[[str], Any]  # a layer's tensor by its name, or None
_TILE, _FP8_TOP, _FP4_TOP = 128, 448, 6
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-_FP8_TOP, _FP8_TOP).to(torch.float8_e4m3fn).float()


def _by_groups(values: Tensor, scales: Tensor) -> Tensor:
    return (values.unflatten(1, (scales.shape[1], -1)) * scales.float()[..., None]).flatten(1)


def _weight(find: Find, scheme: Any, inputs: int) -> Tensor:
    """Layers that vLLM joins get the largest of their scales a tensor, as in its kernels."""
    packed, scales, zeros = find("weight_packed"), find("weight_scale"), find("weight_zero_point")
    if scheme is None:
        return find("weight").float()
    if packed is None:
        codes = find("weight").float()
        if scheme.strategy == "block":
            return _by_groups(codes, scales.repeat_interleave(_TILE, 0)[: len(codes)])
        return codes * (scales.max() if scheme.strategy == "tensor" else scales).float()
    if scheme.type == "float":
        values = unpack_fp4_from_uint8(packed, len(packed), inputs, torch.float32)
        if scheme.strategy == "tensor_group":
            return _by_groups(values, scales.float() / find("weight_global_scale").max())
        return _by_groups(values, torch.exp2(scales.float() - 127))
    codes = unpack_from_int32(packed, scheme.num_bits, torch.Size([len(packed), inputs])).float()
    if not scheme.symmetric:
        zeros = unpack_from_int32(zeros, scheme.num_bits, scales.shape, packed_dim=0)
        codes -= zeros.repeat_interleave(inputs // zeros.shape[1], 1)
    return _by_groups(codes, scales)


def _rounded(x: Tensor, find: Find, scheme: Any) -> Tensor:
    if scheme is None:
        return x
    groups = x.unflatten(-1, (-1, scheme.group_size or x.shape[-1]))
    largest = groups.abs().amax(-1, keepdim=True).clamp_min(1e-12)
    if scheme.type == "int":
        return ((groups * 127 / largest).round() * largest / 127).flatten(-2)
    if scheme.num_bits == 4:
        whole = find("input_global_scale").max()
        scales = (to_fp8(largest / _FP4_TOP * whole) / whole).clamp_min(1e-30)
        return (FP4_E2M1_DATA.cast_to_fp4((groups / scales).clamp(-_FP4_TOP, _FP4_TOP)) * scales).flatten(-2)
    scales = largest / _FP8_TOP if scheme.dynamic else find("input_scale").max()
    return (to_fp8(groups / scales) * scales).flatten(-2)


def _product(schemes: tuple[Any, Any], find: Find, x: Tensor, bias: Tensor | None) -> Tensor:
    weight = _weight(find, schemes[0], x.shape[-1])
    return functional.linear(_rounded(x.float(), find, schemes[1]), weight, None if bias is None else bias.float())


def _linear(schemes: tuple[Any, Any], layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return _product(schemes, lambda name: getattr(layer, name, None), x, bias).to(x.dtype)


def _activated(values: Tensor, kind: str) -> Tensor:
    if kind.removesuffix("_no_mul") not in _ACTIVATIONS:
        raise NotImplementedError(f"there is no stand-in for experts with {kind}")
    if kind.endswith("_no_mul"):
        return _ACTIVATIONS[kind.removesuffix("_no_mul")](values)
    gate, up = values.chunk(2, -1)
    return _ACTIVATIONS[kind](gate) * up


def _experts(schemes: tuple[Any, Any], layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Any:
    def product(part: str, expert: int, values: Tensor) -> Tensor:
        def find(name: str) -> Tensor | None:
            own = getattr(layer, f"{part}_{name}", None)
            return own if own is None or name.startswith("input") else own[expert]

        return _product(schemes, find, values, find("bias"))

    total = torch.zeros(x.shape)
    for expert in topk_ids.unique().tolist():
        rows, places = torch.where(topk_ids == expert)
        shares = topk_weights[rows, places, None].float()
        before, after = (shares, 1) if layer.apply_router_weight_on_input else (1, shares)
        inner = _activated(product("w13", expert, x[rows] * before), layer.activation.value)
        total.index_add_(0, rows, product("w2", expert, inner) * after)
    return total.to(x.dtype)


def _schemes(layer: Any) -> tuple[Any, Any]:
    """Of the weights and of the inputs. Marlin and Humming leave the inputs as they are."""
    if (kernel := kernel_of(layer)) is None:
        return None, None
    name = f"{layer.layer_name}.0.{layer.ckpt_down_proj_name}" if isinstance(layer, RoutedExperts) else layer.prefix
    found = layer.quant_config.get_scheme_dict(layer, name)
    return found["weights"], None if kernel.startswith(("Marlin", "Humming")) else found["input_activations"]


def _prepare(model: Any) -> None:
    """In place of each kernel's repacking."""
    for layer in model.modules():
        if isinstance(layer, LinearBase | RoutedExperts | VocabParallelEmbedding):
            method, layer._input_quant_key = layer.quant_method, None  # else the step before would round its inputs
            method.process_weights_after_loading = method.get_fused_moe_quant_config = lambda _: None
            method.apply = partial(_experts if isinstance(layer, RoutedExperts) else _linear, _schemes(layer))


def install() -> None:
    process = base_loader.process_weights_after_loading

    def process_weights(model: Any, *others: Any) -> None:
        _prepare(model)
        process(model, *others)

    base_loader.process_weights_after_loading = process_weights
    FusedMoEMethodBase.is_monolithic = False  # so that vLLM's router chooses the experts, and not the kernel
