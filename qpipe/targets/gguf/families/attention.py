"""Families whose blocks are attention and an MLP or experts."""

from typing import ClassVar

from qpipe.support.files import Json
from qpipe.targets.gguf.families.base import POST_NORM, Family


class Llama(Family):
    """Inside a vision-language model that has no mapping, as are the Qwens below."""

    architecture, pairs = "llama", True
    types = ("llama", "mistral")
    ropes = (*Family.ropes, "llama3")
    fixed: ClassVar[Json] = {"sliding_window": None}


class Llama4(Family):
    architecture = "llama4"
    types, ropes = ("llama4_text",), Llama.ropes
    fixed: ClassVar[Json] = {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1}
    fixed |= {"attn_temperature_tuning": True, "attention_bias": False}

    def keys(self) -> Json:
        config, blocks = self.config, range(len(self.kinds))
        rotated = [index % 4 != 3 for index in blocks]
        self.require(self.info.num_experts, "no experts")
        self.require([bool(config["no_rope_layers"][at]) for at in blocks] == rotated, "other blocks without rope")
        self.require([kind == "chunked_attention" for kind in self.kinds] == rotated, "other blocks with chunks")
        self.require(config["use_qk_norm"] == (self.info.num_experts != 128), f"use_qk_norm={config['use_qk_norm']}")
        step = self.period([index in config["moe_layers"] for index in blocks], "blocks with experts")
        return super().keys() | {
            "feed_forward_length": config["intermediate_size_mlp"],
            "interleave_moe_layer_step": step,
        }


class Qwen2(Family):
    architecture = "qwen2"
    types = ("qwen2",)


class Qwen2Vl(Family):
    architecture = "qwen2vl"
    types = ("qwen2_vl_text", "qwen2_5_vl_text")


class Qwen3Vl(Family):
    architecture = "qwen3vl"
    types, sections = ("qwen3_vl_text",), (24, 20, 20)


class Qwen3VlMoe(Family):
    architecture = "qwen3vlmoe"
    types, sections = ("qwen3_vl_moe_text",), (24, 20, 20)
    fixed: ClassVar[Json] = {"decoder_sparse_step": 1, "mlp_only_layers": []}


class Ministral3(Family):
    architecture, pairs = "mistral3", True
    types, ropes = ("ministral3",), ("yarn",)
    fixed: ClassVar[Json] = {"sliding_window": None}

    def keys(self) -> Json:
        return super().keys() | {"attention.temperature_scale": float(self.rope.get("llama_4_scaling_beta", 0))}


class SmolLm3(Family):
    architecture, pairs = "smollm3", True
    types = ("smollm3",)

    def keys(self) -> Json:
        rotated = [bool(own) for own in self.config["no_rope_layers"][: len(self.kinds)]]
        self.require(rotated == [index % 4 != 3 for index in range(len(rotated))], "other blocks without rope")
        return super().keys()


class Granite(Family):
    architecture, pairs = "granite", True
    types: ClassVar[tuple[str, ...]] = ("granite",)

    def keys(self) -> Json:
        named = {"attention.scale": "attention_multiplier", "embedding_scale": "embedding_multiplier"}
        named |= {"residual_scale": "residual_multiplier", "logit_scale": "logits_scaling"}
        return super().keys() | {key: float(self.config[own]) for key, own in named.items()}


class Olmo(Family):
    architecture, repeats_head = "olmo2", True
    types = ("olmo2", "olmo3")
    names = POST_NORM
    fixed: ClassVar[Json] = {"attention_bias": False}

    def window(self) -> Json:
        return self.local_rope_keys() | self.periodic_window() if "sliding_attention" in self.kinds else {}


class Cohere2(Family):
    architecture = "cohere2"
    types = ("cohere2",)
    fixed: ClassVar[Json] = {"attention_bias": False, "tie_word_embeddings": True}
    window = Family.periodic_window

    def keys(self) -> Json:
        own = {"logit_scale": self.config["logit_scale"], "attention.layer_norm_epsilon": self.config["layer_norm_eps"]}
        return super().keys() | {key: float(value) for key, value in own.items()}


class Glm4(Family):
    architecture = "glm4"
    types = ("glm4",)
    names: ClassVar = {"post_attention_layernorm.weight": "ffn_norm.weight"}


class Glm4Moe(Family):
    architecture = "glm4moe"
    types = ("glm4_moe",)
    names = POST_NORM

    def expert_keys(self) -> Json:
        return super().expert_keys() | self.routing_keys()


class MiniMaxM2(Family):
    architecture, repeats_head = "minimax-m2", True
    types = ("minimax_m2",)

    def expert_keys(self) -> Json:
        return super().expert_keys() | {"expert_gating_func": 2}


class GptOss(Family):
    architecture, repeats_head = "gpt-oss", True
    types = ("gpt_oss",)
    names = POST_NORM
    fixed: ClassVar[Json] = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "attention_bias": True}
    window = Family.periodic_window
