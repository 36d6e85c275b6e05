"""The keys and the small tensors that tell llama.cpp a model's sizes and positions."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from qpipe.checkpoint.gguf.side_files import ROPE_TENSORS, SAMPLING_KEYS
from qpipe.checkpoint.tensors import Array
from qpipe.model.mapped.rope import frequencies
from qpipe.model.mapped.spec import ModelSpec
from qpipe.support.files import Json, read_json
from qpipe.targets.gguf.architectures import architecture_of, exact_length, window_period

# By the coarsest type in the blocks, but iq3_xxs's mix has iq2_s too. The mix is then told by the last type listed.
_FILE_TYPES = {
    "Q2_K": {"": 10},
    "IQ3_XXS": {"": 23},
    "IQ2_S": {"": 29},
    "IQ3_S": {"": 26, "Q4_K": 27},
    "Q3_K": {"": 11, "Q5_K": 13, "Q4_K": 12},
    "MXFP4": {"": 38},
    "NVFP4": {"": 39},
    "IQ4_XS": {"": 30},
    "Q4_0": {"": 2},
    "IQ4_NL": {"": 25},
    "Q4_K": {"": 14, "Q6_K": 15},
    "Q4_1": {"": 3},
    "Q5_0": {"": 8},
    "Q5_K": {"": 16, "Q6_K": 17},
    "Q5_1": {"": 9},
    "Q6_K": {"": 18},
    "Q8_0": {"": 7},
    "BF16": {"": 32},
    "F16": {"": 1},
    "F32": {"": 0},
}
FILE_TYPE_NAMES = {number: name for name, mixes in _FILE_TYPES.items() for number in mixes.values()} | {
    **{11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M"},
    **{27: "IQ3_M", 29: "IQ2_M"},
}


def file_type(types: Collection[str]) -> int:
    """Only a label: readers go by each tensor's own type."""
    mixes = next(own for name, own in _FILE_TYPES.items() if name in types)
    return next(number for name, number in reversed(mixes.items()) if name in types or not name)


def sampling_keys(side_files: Path) -> Json:
    """llama.cpp's programs start with these."""
    path = side_files / "generation_config.json"
    given = read_json(path) if path.exists() else {}
    return {
        key: np.int32(given[name]) if name == "top_k" else float(given[name])
        for name, key in SAMPLING_KEYS.items()
        if type(given.get(name)) in (int, float) and abs(given[name]) < 2**31
    }


def model_keys(spec: ModelSpec) -> tuple[Json, dict[str, Array]]:
    architecture, windows = architecture_of(spec), list(filter(None, spec.windows))
    keys: Json = {
        "context_length": exact_length(spec),
        "embedding_length": spec.hidden_size,
        "block_count": spec.num_layers,
        "feed_forward_length": spec.expert_size if spec.num_experts else spec.intermediate_size,
        "attention.head_count": spec.num_heads,
        "attention.head_count_kv": spec.num_kv_heads,
        "attention.layer_norm_rms_epsilon" if spec.norm == "rms" else "attention.layer_norm_epsilon": spec.norm_eps,
        "attn_logit_softcapping": spec.attention_cap,
        "final_logit_softcapping": spec.logit_cap,
    }
    if spec.num_heads * spec.head_dim != spec.hidden_size:
        keys |= {"attention.key_length": spec.head_dim, "attention.value_length": spec.head_dim}
    if architecture.traits["parallel"] not in (True, False):
        keys["use_parallel_residual"] = spec.parallel
    if spec.num_experts:
        keys |= {"expert_count": spec.num_experts, "expert_used_count": spec.experts_per_token}
        keys["expert_feed_forward_length"] = spec.expert_size
    if architecture.window_period and (windows or not architecture.local_rope):
        keys["attention.sliding_window"] = windows[0] if windows else spec.max_positions
        keys["attention.sliding_window_pattern"] = window_period(spec, architecture)
    if architecture.local_rope and windows:
        keys["rope.freq_base_swa"] = float(next(layer.rope["rope_theta"] for layer in spec.layers if layer.window))
    rope = next((layer.rope for layer in spec.layers if not layer.window), spec.layers[0].rope)
    own, tensors = rope_keys(rope, spec.rotary_dim) if rope else ({}, {})
    return {key: value for key, value in (keys | own).items() if value is not None}, tensors


def rope_keys(rope: Json, size: int) -> tuple[Json, dict[str, Array]]:
    keys: Json = {"rope.dimension_count": size, "rope.freq_base": float(rope["rope_theta"])}
    kind, scaled, plain = rope["rope_type"], frequencies(rope, size), frequencies(rope | {"rope_type": "default"}, size)
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = int(rope["original_max_position_embeddings"])
    if scaled.long_inverse is not None:
        keys |= {"rope.scaling.type": kind, "rope.scaling.attn_factor": float(scaled.gain)}
        return keys, {
            ROPE_TENSORS[1]: plain.inverse / scaled.inverse,
            ROPE_TENSORS[2]: plain.inverse / scaled.long_inverse,
        }
    return keys, {ROPE_TENSORS[0]: plain.inverse / scaled.inverse} if kind in ("llama3", "divided") else {}
