"""Where the kernels run: on a CUDA device, or on the CPU in Triton's interpreter."""

from functools import cache

import torch
import triton
from torch import Tensor

from qpipe.errors import refusal

# Triton reads TRITON_INTERPRET when a kernel is defined, so the choice holds for the whole process.
INTERPRETED: bool = triton.knobs.runtime.interpret
HALF_TYPES = (torch.float16, torch.bfloat16)
AMPERE, ADA = (8, 0), (8, 9)


@cache
def supports(device: torch.device, capability: tuple[int, int] = AMPERE) -> bool:
    return INTERPRETED or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= capability)


def require(device: torch.device, capability: tuple[int, int] = AMPERE) -> None:
    if not supports(device, capability):
        raise refusal(
            f"this kernel needs a CUDA device of compute capability {capability[0]}.{capability[1]} or more, "
            f"which {device} is not.",
            "move the tensors to such a device, or call the kernel's reference.",
        )


def as_rows(x: Tensor, inputs: int, device: torch.device) -> Tensor:
    """Activations [..., inputs] as a contiguous matrix [rows, inputs]."""
    if x.dim() == 0 or x.shape[-1] != inputs:
        raise refusal(f"the activations have shape {list(x.shape)}.", f"give the shape [..., {inputs}].")
    if x.dtype not in HALF_TYPES:
        raise refusal(f"the activations are {x.dtype}.", "cast them to float16 or bfloat16.")
    if x.device != device:
        raise refusal(f"the activations are on {x.device} and the weight is on {device}.", "move one to the other.")
    return x.reshape(-1, inputs).contiguous()


def require_shape(name: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise refusal(f"`{name}` has shape {list(tensor.shape)}.", f"give the shape {list(shape)}.")
