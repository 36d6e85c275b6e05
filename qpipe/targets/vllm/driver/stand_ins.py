"""Lets vLLM's CUDA wheel run its engine on a CPU, with plain torch in place of every compiled kernel."""

import gc
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any
from unittest.mock import Mock

import torch

_IMPORTED_LATE = (  # by every job
    "entrypoints.common.cli_args",
    "model_executor.models.transformers",
    "v1.worker.cpu.standalone_model_runner",
)


def _lacking(name: str) -> Callable[..., None]:
    def kernel(*_: Any, **__: Any) -> None:
        raise NotImplementedError(f"there is no stand-in for {name}")

    return kernel


def _nothing(*_: Any, **__: Any) -> None:
    pass


def install() -> None:
    """Before anything else imports vLLM."""
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_CI_ENV": "1", "TORCHDYNAMO_DISABLE": "1"}
    for feature in ("amx_tile", "avx512", "avx512_bf16"):  # so that every machine takes the same paths
        setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)
    spec = importlib.util.find_spec("humming")  # vLLM asks its schemas as it chooses a kernel; the rest needs Triton
    assert spec
    sys.modules["humming"], sys.modules["humming.ops"] = importlib.util.module_from_spec(spec), Mock()
    sys.modules["torchvision._meta_registrations"] = Mock()  # of compiled operators, which need CUDA's torch
    gc.disable()
    _as_plain_cpu()
    _replace_kernels()
    for name in _IMPORTED_LATE:
        importlib.import_module(f"vllm.{name}")
    gc.freeze()  # vLLM collects a dozen times as it starts, which would take most of a small model's time
    gc.enable()


def _as_plain_cpu() -> None:
    """vLLM needs Triton on x86 only."""
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    CpuPlatform.supported_dtypes = [torch.bfloat16, torch.float16, torch.float32]
    CpuPlatform.get_attn_backend_cls = partial(_attention_backend, CpuPlatform.get_attn_backend_cls)
    vars(torch.ops._C)["init_cpu_memory_env"] = _nothing

    import vllm.v1.worker.cpu_worker  # noqa: F401  (it has vLLM's own stubs for the accelerator's calls)
    from vllm import LLM
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # a new process would have no stand-ins
    LLM.__init__ = partialmethod(
        LLM.__init__,
        enforce_eager=True,
        max_num_seqs=1,
        kv_cache_memory_bytes=2**28,
        kernel_config={"enable_jit_warmup": False},
    )


def _attention_backend(choose: Callable[..., str], chosen: Any, attn_selector_config: Any, **named: Any) -> str:
    """A CPU has none for sparse attention, whose layers can still be loaded."""
    if attn_selector_config.use_sparse:
        from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl

        CPUMLAImpl.is_sparse, CPUMLABackend.get_builder_cls = True, _lacking("sparse attention")
    return choose(chosen, attn_selector_config._replace(use_sparse=False), **named)


def _replace_kernels() -> None:
    from vllm import _cpu_ops
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers import quantization

    from . import engine_kernels, layers, mixing_kernels

    CustomOp.dispatch_forward = lambda self, *_, **__: self.forward_native  # vLLM's own torch form
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick"):
        setattr(torch.ops._C, name, _lacking(name))  # some constructors look theirs up all the same
    written = vars(engine_kernels) | vars(mixing_kernels)
    for name, own in list(vars(_cpu_ops).items()):
        if getattr(own, "__module__", "") == _cpu_ops.__name__ and hasattr(own, "__code__"):
            _replace_everywhere(own, written.get(name) or _lacking(name))
    mixing_kernels.take_any_shape()
    layers.install()
    quantization.get_quantization_config("compressed-tensors")  # imports every method


def _replace_everywhere(function: Any, stand_in: Callable[..., Any]) -> None:
    """In place, as other modules have imported it by name."""
    function.__code__ = (lambda *given, _stand_in=None, **named: _stand_in(*given, **named)).__code__
    function.__defaults__, function.__kwdefaults__ = None, {"_stand_in": stand_in}
