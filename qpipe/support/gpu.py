"""Whether torch could use an NVIDIA GPU here. It asks the driver: importing torch would take longer than a plan."""

import ctypes
import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _OLDEST = 75, 76, 8  # the driver's numbers for those, and what Triton needs


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: int  # as in sm_90
    count: int  # of all visible GPUs


def _torch_cuda_major() -> int | None:
    spec = find_spec("torch")
    text = Path(spec.origin).with_name("version.py").read_text("utf-8") if spec and spec.origin else ""
    match = re.search(r"^cuda\b.*= *['\"](\d+)", text, re.MULTILINE)
    return int(match[1]) if match else None


@cache
def find_gpu() -> Gpu | str:
    """The first visible GPU, or why there is none to use."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "this machine has no NVIDIA driver"
    device, major, version, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return "no NVIDIA GPU is visible"
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    built_for = _torch_cuda_major()
    if built_for is None or find_spec("triton") is None:
        return "it needs a CUDA build of torch, and Triton"
    if built_for > version.value // 1000:
        return f"the driver is too old for torch's CUDA {built_for}"
    if major.value < _OLDEST:
        return f"the GPU's compute capability is below {_OLDEST}.0"
    minor, count = ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    driver.cuDeviceGetCount(ctypes.byref(count))
    return Gpu(name.value.decode(errors="replace"), 10 * major.value + minor.value, count.value)
