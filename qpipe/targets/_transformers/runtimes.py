"""Which runtimes load a build in transformers' layout."""

from qpipe.errors import Problem
from qpipe.formats import Format
from qpipe.model.info import ModelInfo
from qpipe.targets._transformers.outside import Form, Loader
from qpipe.targets._transformers.vllm_kernels import CPU, kernels_of
from qpipe.targets._transformers.vllm_types import vllm_types
from qpipe.targets.base import Loading

VLLM, TRANSFORMERS, OWN = "vLLM", "transformers", "qpipe.from_quantized"
_SOME_GPUS = {"A100": 80, "H100": 90, "B200": 100}


def in_vllm_by_type(name: str, info: ModelInfo) -> Loading:
    """`name` is the format's."""
    types = vllm_types()
    if (kind := types.name_of(info)) in types.loads[name]:
        return Loading(True)
    if cause := types.fails[name].get(kind):
        return Loading(False, f"it fails on a tiny {info.class_type} in this format: {cause}")
    return Loading(None, f"{info.class_type} has not been tried in it")


def in_vllm(name: str, info: ModelInfo, formats: dict[str, Format], is_w8a8: bool, device: str) -> Loading:
    """On a CPU, or on each of some GPUs."""
    if name != "compressed_tensors" and str(info.class_type).startswith("llama4"):
        return Loading(False, "it would not reorder Llama 4's queries and keys in this format")
    devices = {"a CPU": CPU} if device == "cpu" else _SOME_GPUS
    found = {label: kernels_of(info, formats, is_w8a8, own) for label, own in devices.items()}
    if refusing := {label: own for label, own in found.items() if isinstance(own, Problem)}:
        where = "" if len(refusing) == len(found) else f"on {' and '.join(refusing)} "
        return Loading(False, where + next(iter(refusing.values())).cause.rstrip("."))
    if not (by_type := in_vllm_by_type(name, info)).loads:
        return by_type
    by_kernel: dict[str, list[str]] = {}
    for label, own in found.items():
        by_kernel.setdefault(" and ".join(own if isinstance(own, dict) else ()), []).append(label)
    return Loading(True, "; ".join(f"{kernel} on {', '.join(labels)}" for kernel, labels in by_kernel.items()))


def in_transformers(loader: Loader, info: ModelInfo, form: Form) -> Loading:
    if what := loader.obstacle(info, form):
        return Loading(False, f"it cannot load {what}")
    if loader.is_direct(info):
        return Loading(False, "it cannot load this family's packed layers; GPTQModel.load can")
    return Loading(True, f"with {loader.packages[0]}" + ", and dequantize=True" * loader.dequantizes(info, form))
