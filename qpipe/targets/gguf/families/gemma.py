"""The Gemmas with embeddings for each block, and blocks that share the keys of earlier ones."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from qpipe.checkpoint.gguf.side_files import ROPE_TENSORS
from qpipe.support.files import Json
from qpipe.targets.gguf.blueprint import Entry
from qpipe.targets.gguf.families.base import POST_NORM, Family, copied

_NORMS = POST_NORM | {"pre_feedforward_layernorm.weight": "ffn_norm.weight"}
_FIXED = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}


class Gemma3n(Family):
    """llama.cpp has most of the released models' sizes built in."""

    architecture = "gemma3n"
    types, ropes = ("gemma3n_text",), ("default",)
    names: ClassVar = _NORMS | {"altup.correct_output_scale": "altup_correct_scale.weight"}
    stacks: ClassVar = {"altup_projections": "altup_proj", "altup_unembed_projections": "altup_unembd_proj"}
    fixed: ClassVar[Json] = _FIXED | {"laurel_rank": 64, "hidden_size_per_layer_input": 256}
    fixed |= {"altup_num_inputs": 4, "altup_active_idx": 0, "altup_correct_scale": True, "final_logit_softcapping": 30}
    _WITH_KEYS, _SPARSE = 20, 10  # the first blocks

    def window(self) -> Json:
        return self.periodic_window() | self.local_rope_keys()

    def keys(self) -> Json:
        config, blocks = self.config, len(self.kinds)
        shared, widths = config["num_kv_shared_layers"], set(config["intermediate_size"])
        self.require(shared == max(blocks - self._WITH_KEYS, 0), f"keys in {blocks - shared} blocks, not the first 20")
        self.require(not shared or self.kinds[18:20] == ["sliding_attention", "full_attention"], "other keys to share")
        sparsity = [0.95 * (index < self._SPARSE) for index in range(blocks)]
        self.require(
            config["activation_sparsity_pattern"] == sparsity, "another sparsity than 0.95 in the first 10 blocks"
        )
        self.require(len(widths) == 1, "MLPs of several widths")
        return super().keys() | {"feed_forward_length": widths.pop()}

    def adjusted(self, label: str, entry: Entry) -> list[Entry]:
        if entry.name == "per_layer_token_embd.weight":  # a token past the table reads its first row
            tokens = np.arange(self.info.vocab_size)
            return [replace(entry, shape=(len(tokens), entry.shape[1]), rows=tokens * (tokens < entry.shape[0]))]
        if entry.name.startswith(("blk.19.attn_k", "blk.19.attn_v")):  # every block must have them, used or not
            return copied(entry, range(self._WITH_KEYS, len(self.kinds)))
        return [replace(entry, is_float32=True) if label.startswith("altup.") else entry]


class Gemma4(Family):
    architecture = "gemma4"
    types, ropes = ("gemma4_text",), ("proportional",)
    names: ClassVar = _NORMS | {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
    fixed = _FIXED

    def _by_block(self, label: str, axis: int) -> list[int | None]:
        shapes = (self.shapes.get(f"{block}.{label}") for block in self.info.blocks)
        return [(shape and shape[axis]) or None for shape in shapes]

    def _by_kind(self, label: str) -> dict[str, int]:
        """Blocks that share another's keys have no tensors for them."""
        return {kind: own for kind, own in zip(self.kinds, self._by_block(label, 0), strict=True) if own}

    @property
    def rotary_size(self) -> int:
        return self._by_kind("self_attn.q_norm.weight")["full_attention"]

    def window(self) -> Json:
        slides = [kind == "sliding_attention" for kind in self.kinds]
        return {"attention.sliding_window": self.config["sliding_window"], "attention.sliding_window_pattern": slides}

    def keys(self) -> Json:
        config = self.config
        sizes, widths = self._by_kind("self_attn.q_norm.weight"), self._by_kind("self_attn.k_proj.weight")
        turned = np.arange(self.rotary_size // 2) < self.rope.get("partial_rotary_factor", 1) * self.rotary_size // 2
        self.tensors[ROPE_TENSORS[0]] = np.where(turned, self.rope.get("factor", 1), 1e30)  # which stops the others
        return super().keys() | {
            "feed_forward_length": self._by_block("mlp.down_proj.weight", 1),
            "attention.head_count_kv": [widths[kind] // sizes[kind] for kind in self.kinds],
            **dict.fromkeys(("attention.key_length", "attention.value_length"), self.rotary_size),
            **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), self.head_size),
            "attention.shared_kv_layers": config["num_kv_shared_layers"],
            "rope.dimension_count_swa": self.head_size,
            **self.local_rope_keys(),
            "embedding_length_per_layer_input": config["hidden_size_per_layer_input"] or 0,
            "final_logit_softcapping": float(config["final_logit_softcapping"] or 0),
        }
