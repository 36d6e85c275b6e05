"""What a launch needs of a GPU, found by compiling it ahead of time. No GPU is used."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from qpipe.kernels.launch import Launch

POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.int32: "*i32",
    torch.int16: "*i16",
    torch.int8: "*i8",
}


@dataclass(frozen=True)
class Resources:
    registers: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str


def resources_of(launch: Launch, architecture: int) -> Resources:
    """Compile for an architecture such as 80, with the 16-byte alignment that torch gives its tensors."""
    arguments = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False))
    constants = launch.constants | {name: None for name, value in arguments.items() if value is None}
    pointers = {name: POINTERS[value.dtype] for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    signature = {
        name: "constexpr" if name in constants else pointers.get(name, "i32") for name in launch.kernel.arg_names
    }
    specialized = (own for own in launch.kernel.params if own.name in pointers and not own.do_not_specialize)
    aligned = {(own.num,): [["tt.divisibility", 16]] for own in specialized}
    compiled = triton.compile(
        ASTSource(launch.kernel, signature, constants, aligned),
        target=GPUTarget("cuda", architecture, 32),
        options={"num_warps": launch.warps, "num_stages": launch.stages},
    )
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", report)
    return Resources(int(registers), int(stack), compiled.metadata.shared, compiled.asm["ptx"])
