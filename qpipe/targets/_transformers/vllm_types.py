"""What vLLM did with a tiny build of each of transformers' types. `python -m tests.walk_vllm` writes it."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from qpipe.model.info import ModelInfo
from qpipe.support.files import read_json

TYPES_FILE = Path(__file__).with_suffix(".json")
WITHOUT_EXPERTS = " without experts"


@dataclass(frozen=True)
class VllmTypes:
    """With 4-bit weights; for TensorRT-LLM's layout, with FP8."""

    vllm: str
    loads: dict[str, list[str]]  # by format
    runs: list[str]  # those of compressed-tensors whose logits were right, with stand-ins for the kernels
    fails: dict[str, dict[str, str]]  # by format and type: the cause
    format_version: int = 1

    def name_of(self, info: ModelInfo) -> str:
        """A type whose experts vLLM cannot load has a second entry, for its models that have none."""
        dense = f"{info.class_type}{WITHOUT_EXPERTS}"
        return dense if dense in self.runs and not info.num_experts else str(info.class_type)


@cache
def vllm_types() -> VllmTypes:
    return VllmTypes(**read_json(TYPES_FILE))
