"""Families with recurrent blocks: convolutions, Mamba-2, gated DeltaNet or Kimi's delta attention."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.model.info import ModelInfo
from qpipe.support.files import Json
from qpipe.targets.gguf.blueprint import Entry
from qpipe.targets.gguf.families.attention import Granite
from qpipe.targets.gguf.families.base import POST_NORM, Family, split_rows
from qpipe.targets.gguf.families.latent import DeepSeek


def _recurrent(label: str, entry: Entry) -> Entry:
    """A convolution loses its axis of one, and the decay is stored as it is used."""
    if label.endswith(".A_log"):
        return replace(entry, change=lambda own: -np.exp(own))
    return replace(entry, shape=entry.shape[::2]) if label.endswith(("conv1d.weight", "conv.weight")) else entry


def _mamba(label: str, entry: Entry, groups: int) -> Entry:
    if label.endswith((".A_log", ".D")):
        entry = replace(entry, shape=(*entry.shape, 1))
    elif entry.name.endswith("ssm_norm.weight"):
        entry = replace(entry, shape=(groups, entry.shape[0] // groups))
    return _recurrent(label, entry)


def _state_keys(kernel: int, state: int, groups: int, heads: int, head_size: int) -> Json:
    sizes = {"conv_kernel": kernel, "state_size": state, "group_count": groups, "time_step_rank": heads}
    return {f"ssm.{key}": own for key, own in (sizes | {"inner_size": heads * head_size}).items()}


class Lfm2(Family):
    architecture = "lfm2"
    types = ("lfm2",)
    names: ClassVar = {"model.embedding_norm.weight": "token_embd_norm.weight"}  # though it is the last norm
    fixed: ClassVar[Json] = {"conv_bias": False}

    def keys(self) -> Json:
        widths = (shape[1] for name, shape in self.shapes.items() if name.endswith("feed_forward.w2.weight"))
        own = {"feed_forward_length": next(widths, 0), "shortconv.l_cache": self.config["conv_L_cache"]}
        return super().keys() | own | {"attention.head_count_kv": self.kv_heads_by_block()}

    def adjusted(self, label: str, entry: Entry) -> list[Entry]:
        return [_recurrent(label, entry)]


class Lfm2Moe(Lfm2):
    architecture = "lfm2moe"
    types = ("lfm2_moe",)
    fixed: ClassVar[Json] = Lfm2.fixed | {"norm_topk_prob": True, "routed_scaling_factor": 1, "use_expert_bias": True}

    def expert_keys(self) -> Json:
        own = {"leading_dense_block_count": self.config["num_dense_layers"], "expert_gating_func": 2}
        return super().expert_keys() | own


class GraniteHybrid(Granite):
    """Granite 4, also where it has no Mamba block or no experts."""

    architecture = "granitehybrid"
    types = ("granitemoehybrid",)
    names: ClassVar = {
        "shared_mlp.input_linear.weight": "ffn_up.weight",
        "shared_mlp.output_linear.weight": "ffn_down.weight",
    }
    fixed: ClassVar[Json] = {"mamba_proj_bias": False}

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        self.kinds = [
            "full_attention" if f"{own}.self_attn.q_proj.weight" in self.shapes else "mamba" for own in info.blocks
        ]
        if "mamba" not in self.kinds:
            self.architecture = "granitemoe" if info.num_experts else "granite"

    def keys(self) -> Json:
        config, shared = self.config, self.config["shared_intermediate_size"]
        keys = super().keys() | {"rope.scaling.finetuned": config["position_embedding_type"] == "rope"}
        keys["expert_shared_feed_forward_length" if self.info.num_experts else "feed_forward_length"] = shared
        if "mamba" not in self.kinds:
            return keys
        sizes = (config[f"mamba_{key}"] for key in ("d_conv", "d_state", "n_groups", "n_heads", "d_head"))
        return keys | _state_keys(*sizes) | {"attention.head_count_kv": self.kv_heads_by_block()}

    def adjusted(self, label: str, entry: Entry) -> list[Entry]:
        shared = "_shexp" if self.info.num_experts else ""
        if label == "shared_mlp.input_linear.weight":
            gate, up = np.arange(entry.shape[0]).reshape(2, -1)
            return split_rows(entry, **{f"ffn_gate{shared}": gate, f"ffn_up{shared}": up})
        if label == "shared_mlp.output_linear.weight":
            return [replace(entry, name=entry.name.replace("ffn_down", f"ffn_down{shared}"))]
        return super().adjusted(label, _mamba(label, entry, self.config["mamba_n_groups"]))


class FalconH1(Family):
    """Mamba-2 beside attention in every block. llama.cpp has no keys for its multipliers: the tensors take them."""

    architecture = "falcon-h1"
    types, ropes = ("falcon_h1",), ("default",)
    names: ClassVar = {"model.final_layernorm.weight": "output_norm.weight", "pre_ff_layernorm.weight": "ffn_norm"}
    fixed: ClassVar[Json] = dict.fromkeys(("attention_bias", "mamba_proj_bias", "projectors_bias"), False)
    fixed |= {"mamba_conv_bias": True}

    def keys(self) -> Json:
        config = self.config
        self.require(not (config["mamba_rms_norm"] and config["mamba_norm_before_gate"]), "a norm before Mamba's gate")
        sizes = (config[f"mamba_{key}"] for key in ("d_conv", "d_state", "n_groups", "n_heads", "d_head"))
        return super().keys() | _state_keys(*sizes)

    @cached_property
    def _gains(self) -> dict[str, Array | float]:
        config = self.config
        into, heads = config["attention_in_multiplier"], config["mamba_n_heads"]
        inner, state = heads * config["mamba_d_head"], config["mamba_n_groups"] * config["mamba_d_state"]
        by_row = np.repeat(config["ssm_multipliers"], [inner, inner, state, state, heads])  # z, x, B, C and dt
        return {
            "token_embd": config["embedding_multiplier"],
            "attn_q": into,
            "attn_k": into * config["key_multiplier"],
            "attn_v": into,
            "attn_output": config["attention_out_multiplier"],
            "ssm_in": config["ssm_in_multiplier"] * by_row,
            "ssm_out": config["ssm_out_multiplier"],
            **dict(zip(("ffn_gate", "ffn_down"), config["mlp_multipliers"], strict=True)),
        }

    def adjusted(self, label: str, entry: Entry) -> list[Entry]:
        kind = entry.name.removesuffix(".weight").rpartition(".")[2]
        if kind == "output_norm":  # it takes the head's, as a tied head already has the embedding's
            gain = self.config["lm_head_multiplier"] / (self._gains["token_embd"] if self.info.tied else 1)
            return [replace(entry, change=lambda own: own * np.float32(gain))]
        gains = np.full(entry.shape[0], self._gains.get(kind, 1), np.float32)
        entry = replace(entry, gains=gains) if (gains != 1).any() else entry
        return [_mamba(label, entry, self.config["mamba_n_groups"])]


class NemotronH(Family):
    """Each block is one of Mamba-2, attention, an MLP and experts."""

    architecture, mixes_blocks = "nemotron_h", True
    types = ("nemotron_h",)
    fixed: ClassVar[Json] = {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "use_bias": False}

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        self.architecture += "_moe" if info.num_experts else ""
        self.kinds = ["full_attention" if f"{own}.mixer.q_proj.weight" in self.shapes else "" for own in info.blocks]

    def expert_keys(self) -> Json:
        own = {"expert_shared_feed_forward_length": self.config["moe_shared_expert_intermediate_size"]}
        own |= {"moe_latent_size": self.config.get("moe_latent_size")}
        return super().expert_keys() | self.routing_keys() | own

    def keys(self) -> Json:
        config, names = self.config, ("up_proj", "experts.0.up_proj")
        dense = any(f"{block}.mixer.up_proj.weight" in self.shapes for block in self.info.blocks)
        self.require(not (dense and self.info.num_experts), "both plain MLPs and experts")
        widths = [
            max(self.shapes.get(f"{block}.mixer.{name}.weight", (0,))[0] for name in names)
            for block in self.info.blocks
        ]
        sizes = (
            config[key] for key in ("conv_kernel", "ssm_state_size", "n_groups", "mamba_num_heads", "mamba_head_dim")
        )
        own = {"feed_forward_length": widths, "attention.head_count_kv": self.kv_heads_by_block()}
        own |= {f"attention.layer_norm_{key}": config["layer_norm_epsilon"] for key in ("rms_epsilon", "epsilon")}
        return super().keys() | _state_keys(*sizes) | own

    def adjusted(self, label: str, entry: Entry) -> list[Entry]:
        return [_mamba(label, entry, self.config["n_groups"])]


class Qwen3Next(Family):
    architecture = "qwen3next"
    types: ClassVar[tuple[str, ...]] = ("qwen3_next",)
    names: ClassVar = POST_NORM | {"linear_attn.in_proj_qkvz.weight": "attn_qkv.weight"}
    fixed: ClassVar[Json] = {
        "attention_bias": False,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        self.key_heads, self.value_heads = (self.config[f"linear_num_{own}_heads"] for own in ("key", "value"))
        self.key_size, self.value_size = (self.config[f"linear_{own}_head_dim"] for own in ("key", "value"))

    def keys(self) -> Json:
        self.require(self.key_size == self.value_size, "keys and values of two sizes in its linear attention")
        sizes = self.config["linear_conv_kernel_dim"], self.key_size, self.key_heads, self.value_heads, self.value_size
        period = self.period([kind == "full_attention" for kind in self.kinds], "blocks of full attention")
        shared = self.config.get("shared_expert_intermediate_size")
        own = {"full_attention_interval": period, "expert_shared_feed_forward_length": shared}
        return super().keys() | _state_keys(*sizes) | own

    def adjusted(self, label: str, entry: Entry) -> list[Entry]:
        if label.endswith("norm.weight") and not label.startswith("linear_attn"):
            return [replace(entry, change=lambda own: own + 1)]
        if label != "linear_attn.in_proj_qkvz.weight":
            return [_recurrent(label, entry)]
        rows = np.arange(entry.shape[0]).reshape(self.key_heads, -1)  # each head of keys has its own q, k, v and z
        values = self.value_size * self.value_heads // self.key_heads
        *qkv, gate = (own.ravel() for own in np.split(rows, np.cumsum([self.key_size, self.key_size, values]), 1))
        return split_rows(entry, attn_qkv=np.concatenate(qkv), attn_gate=gate)


class Qwen35(Qwen3Next):
    """The class keeps together the heads of values that share their keys. llama.cpp wants them in turns."""

    architecture = "qwen35"
    types, sections = ("qwen3_5_text",), (11, 11, 10)
    fixed: ClassVar[Json] = {"attention_bias": False}

    def keys(self) -> Json:
        self.require(self.value_size % 32 == 0, f"heads of {self.value_size} values")
        return super().keys()

    def _in_turns(self, size: int, count: int) -> Array:
        """The order of `count` rows, of which the last are the values' heads."""
        first = count - self.value_heads * size
        return np.concatenate(
            [np.arange(first), np.arange(first, count).reshape(self.key_heads, -1, size).swapaxes(0, 1).ravel()]
        )

    def adjusted(self, label: str, entry: Entry) -> list[Entry]:
        kind = label.removeprefix("linear_attn.").removesuffix(".weight")
        if kind in ("in_proj_qkv", "in_proj_z", "conv1d"):
            entry = replace(entry, rows=self._in_turns(self.value_size, entry.shape[0]))
        elif kind in ("in_proj_a", "in_proj_b", "A_log", "dt_bias"):
            entry = replace(entry, rows=self._in_turns(1, entry.shape[0]))
        elif kind == "out_proj" and self.key_heads != self.value_heads:
            entry = replace(entry, columns=self._in_turns(self.value_size, entry.shape[1]))
        return super().adjusted(label, entry)


class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"
    types = ("qwen3_5_moe_text",)


class KimiLinear(DeepSeek):
    """Its latent attention has no rope."""

    architecture, repeats_head = "kimi-linear", True
    types = ("kimi_linear",)
    names: ClassVar = {f"block_sparse_moe.{own}_proj.weight": f"ffn_{own}.weight" for own in ("gate", "up", "down")}
    fixed: ClassVar[Json] = {"attention_bias": False, "q_lora_rank": None, "moe_renormalize": True}
    fixed |= {"num_expert_group": 1}

    def expert_keys(self) -> Json:
        return super().expert_keys() | {"expert_shared_count": self.config["num_shared_experts"]}

    def keys(self) -> Json:
        config = self.config
        self.require(config["linear_num_heads"] == self.heads, "two numbers of heads")
        own = {"ssm.conv_kernel": config["linear_conv_kernel_dim"], "kda.head_dim": config["linear_head_dim"]}
        return (
            super().keys() | own | {"attention.head_count_kv": [int(kind == "full_attention") for kind in self.kinds]}
        )

    def adjusted(self, label: str, entry: Entry) -> list[Entry]:
        if label.endswith(".A_log"):
            return [_recurrent(label, replace(entry, shape=(self.heads, 1)))]
        return super().adjusted(label, entry)
