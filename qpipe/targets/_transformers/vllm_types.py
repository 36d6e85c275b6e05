"""What vLLM did with a tiny build of each of transformers' types. `python -m tests.walk_vllm` writes it."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from qpipe.support.files import read_json

TYPES_FILE = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class VllmTypes:
    """With 4-bit weights; for TensorRT-LLM's layout, with FP8."""

    vllm: str
    loads: dict[str, list[str]]  # by format
    runs: list[str]  # those of compressed-tensors whose logits were right, with stand-ins for the kernels
    fails: dict[str, dict[str, str]]  # by format and type: the cause
    format_version: int = 1


@cache
def vllm_types() -> VllmTypes:
    return VllmTypes(**read_json(TYPES_FILE))
