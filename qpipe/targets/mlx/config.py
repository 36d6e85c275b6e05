"""config.json as mlx-lm reads it: it has defaults of its own, and knows some settings by their older keys."""

from pathlib import Path

from transformers import AutoConfig

from qpipe.model.info import ModelInfo
from qpipe.support.files import Json, read_json

_ALIASES = ("num_experts", "num_local_experts")


def _rotary(settings: Json) -> Json:
    local = settings.get("sliding_attention")
    rope = dict(settings.get("full_attention") or settings)
    found = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    found["rope_scaling"] = (
        rope | {"type": rope["rope_type"]} if rope.get("rope_type", "default") != "default" else None
    )
    return found | ({"rope_local_base_freq": local["rope_theta"]} if local else {})


def spelled_out(folder: Path, info: ModelInfo) -> Json:
    """Every key means to transformers what it meant before."""
    loaded = AutoConfig.from_pretrained(folder)
    whole = loaded.to_dict() | {key: getattr(loaded, key) for key in _ALIASES if key in loaded.attribute_map}
    config = read_json(folder / "config.json")
    config |= {key: own for key, own in whole.items() if key not in config and not key.startswith("_")}
    config |= _rotary(whole["rope_parameters"]) if whole.get("rope_parameters") else {}
    if not config.get("head_dim") and config.get("num_attention_heads"):
        config["head_dim"] = info.hidden_size // config["num_attention_heads"]
    if any(windows := info.mixing.windows) and None in windows and not config.get("sliding_window_pattern"):
        config["sliding_window_pattern"] = windows.index(None) + 1
    return config
