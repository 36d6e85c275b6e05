"""Which layers of a vision tower get 8 bits: those of its blocks, where transformers loads them packed."""

import re

from qpipe.formats import IntegerFormat
from qpipe.model.info import ModelInfo

TOWER_FORMAT = IntegerFormat(8, symmetric=True)
# Each is tested. Gemma 3 is absent as SigLIP's class reads its layers' weights while it loads.
PACKED_TYPES = (
    *("idefics3", "smolvlm", "llava", "mistral3", "gemma4"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)
_IN_BLOCK = re.compile(r"(?:model\.)?(vision_model|vision_tower|visual)\..*(?:layers|blocks)\.\d+\.(.+)")
_MULTIPLE = 32  # vLLM has no fast kernel for the MLPs of 4304 and of 3420, and keeps some of them float


def tower_weights(info: ModelInfo) -> list[str]:
    is_siglip = info.family == "llava" and any(name.endswith("patch_embedding.bias") for name in info.floats)
    if info.family not in PACKED_TYPES or is_siglip:
        return []
    shapes = {
        f"{name}.weight": info.floats.get(f"{name}.weight") for name in info.other_layers if _IN_BLOCK.match(name)
    }
    return [name for name, shape in shapes.items() if shape and not any(width % _MULTIPLE for width in shape)]


def pattern_of(weights: list[str]) -> str:
    """For the layers' names in the checkpoint and in any class, whose lists of blocks differ."""
    found = [match for name in weights if (match := _IN_BLOCK.match(name.removesuffix(".weight")))]
    leaves = "|".join(dict.fromkeys(re.escape(match[2]) for match in found))
    return rf"(.*\.)?{found[0][1]}\..*(layers|blocks)\.\d+\.({leaves})$"
