"""Families with latent attention."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from qpipe.support.files import Json
from qpipe.targets.gguf.blueprint import Entry
from qpipe.targets.gguf.families.base import Family, copied


class DeepSeek(Family):
    """llama.cpp caches the latent, and takes the keys' expansion into the queries."""

    architecture = "deepseek2"
    types: ClassVar[tuple[str, ...]] = ("deepseek_v3", "glm4_moe_lite", "mistral4")
    fixed: ClassVar[Json] = {"attention_bias": False, "rope_interleave": True}

    @property
    def rotary_size(self) -> int:
        return self.config["qk_rope_head_dim"]

    def yarn_gain(self) -> Json:
        strength = self.rope.get("mscale_all_dim")
        self.require(strength and self.rope.get("mscale") == strength, "YaRN whose mscale is not its mscale_all_dim")
        return {"rope.scaling.yarn_log_multiplier": 0.1 * float(strength or 0)}

    def expert_keys(self) -> Json:
        softmax = {"expert_gating_func": 1} if self.config["model_type"] == "mistral4" else {}
        return super().expert_keys() | self.routing_keys() | softmax

    def keys(self) -> Json:
        config, latent, beta = self.config, self.config["kv_lora_rank"], self.rope.get("llama_4_scaling_beta")
        self.require(self.info.num_experts, "no experts")
        return super().keys() | {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": config["q_lora_rank"] or 0,
            "attention.kv_lora_rank": latent,
            "attention.key_length": latent + self.rotary_size,
            "attention.value_length": latent,
            "attention.key_length_mla": config["qk_nope_head_dim"] + self.rotary_size,
            "attention.value_length_mla": config["v_head_dim"],
            "attention.temperature_scale": beta and float(beta),
            "attention.temperature_length": beta and self.rope["original_max_position_embeddings"],
        }

    def adjusted(self, label: str, entry: Entry) -> list[Entry]:
        if label != "self_attn.kv_b_proj.weight":
            return [entry]
        rows, latent = np.arange(entry.shape[0]).reshape(self.heads, -1), entry.shape[1]
        keys, values = np.split(rows, [self.config["qk_nope_head_dim"]], 1)
        turned = (self.heads, latent, keys.shape[1])  # across its blocks, so it is stored widened
        return [
            Entry(
                entry.name.replace("kv_b", "k_b"),
                entry.sources,
                turned,
                is_float32=True,
                rows=keys.ravel(),
                change=lambda own: own.reshape(*keys.shape, latent).swapaxes(1, 2),
            ),
            replace(entry, name=entry.name.replace("kv_b", "v_b"), shape=(*values.shape, latent), rows=values.ravel()),
        ]


class GlmDsa(DeepSeek):
    """An indexer picks the keys that each query sees. Build 9222 loads it, and attends to every key."""

    architecture = "glm-dsa"
    types, ropes = ("glm_moe_dsa",), ("default",)

    def keys(self) -> Json:
        config = self.config
        self.require(config["q_lora_rank"], "queries without a latent")
        return super().keys() | {
            "attention.indexer.head_count": config["index_n_heads"],
            "attention.indexer.key_length": config["index_head_dim"],
            "attention.indexer.top_k": config["index_topk"],
            "attention.indexer.types": self._has_indexer(),
        }

    def _has_indexer(self) -> list[bool]:
        return [f"{block}.self_attn.indexer.wk.weight" in self.shapes for block in self.info.blocks]

    def adjusted(self, label: str, entry: Entry) -> list[Entry]:
        if not label.startswith("self_attn.indexer."):
            return super().adjusted(label, entry)
        block = int(entry.name.split(".")[1])  # build 9222 wants one also in the blocks that share its choices
        following = [*self._has_indexer()[block + 1 :], True].index(True)
        return copied(entry, range(block + 1, block + 1 + following))
