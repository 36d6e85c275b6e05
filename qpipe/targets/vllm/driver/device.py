"""While vLLM builds a layer it sees the target's device. So it chooses that device's kernel, or refuses as there."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from humming.device import current_device
from vllm.model_executor.kernels.linear.scaled_mm import cutlass
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.platforms import CpuArchEnum, PlatformEnum
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

_LAYERS = (linear.ReplicatedLinear, linear.ColumnParallelLinear, linear.RowParallelLinear, RoutedExperts)


def _as_gpu(capability: int) -> list[Any]:
    """With the kernels of vLLM's own wheel, and Humming. FlashInfer and DeepGEMM cannot be imported without a GPU."""
    facts = {
        "get_device_capability": DeviceCapability(*divmod(capability, 10)),
        "supports_fp8": capability >= 89,
    }
    has_kernel = {
        "cutlass_scaled_mm_supports_fp8": capability >= 89,
        "mxfp4_experts_quant_supported": capability >= 100,
        "cutlass_scaled_mm_supports_fp4": capability >= 100,
        "cutlass_group_gemm_supported": 90 <= capability < 110,
    }
    return [
        patch.object(CpuPlatform, "_enum", PlatformEnum.CUDA),
        patch.object(cutlass, "CUTLASS_BLOCK_FP8_SUPPORTED", capability >= 90),
        *(patch.object(CpuPlatform, name, _giving(own)) for name, own in facts.items()),
        *(patch.object(torch.ops._C, name, _giving(own), create=True) for name, own in has_kernel.items()),
    ]


def _as_cpu() -> list[Any]:
    """A Xeon with AMX."""
    return [
        patch.object(CpuPlatform, "get_cpu_architecture", _giving(CpuArchEnum.X86)),
        *(
            patch.object(torch.cpu, f"_is_{own}_supported", _giving(True))
            for own in ("amx_tile", "avx512", "avx512_bf16")
        ),
    ]


def _giving(value: Any) -> Any:
    return staticmethod(lambda *_, **__: value)


def _with_quantization_on(capability: int | None, build: Callable[..., None]) -> Callable[..., None]:
    @wraps(build)
    def built(*given: Any, **named: Any) -> None:
        with ExitStack() as stack:
            for change in _as_gpu(capability) if capability else _as_cpu():
                stack.enter_context(change)
            build(*given, **named)

    return built


def pretend(capability: int | None) -> None:
    current_device._value = SimpleNamespace(sm_version=capability, is_ppu=False)  # Humming would ask the driver
    for kind in (*_LAYERS, FusedMoEConfig):
        kind.__init__ = _with_quantization_on(capability, kind.__init__)
