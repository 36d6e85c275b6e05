"""The vision part, as the second file that llama.cpp calls an mmproj."""

from qpipe.errors import refusal
from qpipe.model.info import ModelInfo
from qpipe.targets.base import TEXT_ONLY
from qpipe.targets.gguf.vision import towers
from qpipe.targets.gguf.vision.base import Projector

MMPROJ_FILE = "mmproj-model.gguf"
PROJECTORS: dict[str, type[Projector]] = {
    "idefics3": towers.Idefics3,
    "smolvlm": towers.Idefics3,
    "gemma3": towers.Gemma3,
    "gemma4": towers.Gemma4,
    "internvl": towers.InternVl,
    "llama4": towers.Llama4,
    "llava": towers.Llava,
    "mistral3": towers.Pixtral,
    "qwen2_vl": towers.Qwen2Vl,
    "qwen2_5_vl": towers.Qwen25Vl,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), towers.Qwen3Vl),
}


def projector_of(info: ModelInfo) -> Projector:
    """For a model that has `info.vision`."""
    config = info.vision["config"]
    if not isinstance(tower := config.get("vision_config") or {}, dict):
        raise refusal("config.json's vision_config is not an object.", f"correct the file, or {TEXT_ONLY}")
    return (towers.Pixtral if tower.get("model_type") == "pixtral" else PROJECTORS[config["model_type"]])(info)
