"""From a surveyed model to one of llama.cpp's architectures. The `gguf` package has most of the tensors' names."""

import math
import re
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.errors import refusal
from qpipe.model.info import FLOAT_ROLES, ModelInfo
from qpipe.model.mapped.rope import frequencies, paired_order
from qpipe.model.survey import expert_in, pattern_of
from qpipe.model.tensors import block_of
from qpipe.support.files import Json
from qpipe.targets.gguf import metadata
from qpipe.targets.gguf.architectures import stretched_length
from qpipe.targets.gguf.blueprint import Blueprint, Entry

POST_NORM = {"post_attention_layernorm.weight": "post_attention_norm.weight"}
_EXPERT_LEAVES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "w1": "gate", "w3": "up", "w2": "down"}
_EXPERTS_A_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts")
_NAMES = {  # that the package lacks, or has with another ending
    r"(language_)?model\.norm\.weight|backbone\.norm_f\.weight": "output_norm.weight",
    r".*\.(e_score_correction_bias|expert_bias)": "exp_probs_b.bias",
    r".*\.dt_bias": "ssm_dt.bias",
    r".*\.sinks": "attn_sinks.weight",
}


class Family:
    """A subclass says what its family needs beyond Llama's keys and the usual names."""

    architecture: str
    types: ClassVar[tuple[str, ...]]  # of the language model
    names: ClassVar[dict[str, str]] = {}  # by the name inside a block
    stacks: ClassVar[dict[str, str]] = {}  # lists of matrices outside the blocks, each stored as one tensor
    fixed: ClassVar[Json] = {}  # settings that llama.cpp has built in
    pairs = False  # llama.cpp turns neighbouring channels together, where the class turns the two halves
    ropes: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    sections: ClassVar[tuple[int, ...]] = ()  # the class's default, of rope that has an axis for each of an image's
    mixes_blocks = False  # those with experts can lie anywhere
    repeats_head = False  # llama.cpp needs one, even if it is tied

    def __init__(self, info: ModelInfo) -> None:
        self.info, self.config, self.tensors = info, info.config, dict[str, Array]()
        self.shapes = {own.weight: own.shape for own in info.linears} | info.floats
        self.heads: int = self.config["num_attention_heads"]
        self.head_size: int = self.config.get("head_dim") or info.hidden_size // self.heads
        self.kinds: list[str] = self.config.get("layer_types") or ["full_attention"] * len(info.blocks)

    def blueprint(self) -> Blueprint:
        for key, wanted in ({"hidden_act": "silu", "mlp_bias": False} | self.fixed).items():
            self.require(self.config.get(key, wanted) == wanted, f"{key}={self.config.get(key)}")
        keys = {key: value for key, value in self.keys().items() if value is not None}
        entries = [own for label, entry in self._entries() for own in self.adjusted(label, entry)]
        rounded = self.rope | {"truncate": True}
        is_exact = self.rope["rope_type"] != "yarn" or self.rope.get("truncate", True)
        changes = {} if is_exact else {"rope_parameters": rounded, "rope_scaling": rounded}
        return Blueprint(self.architecture, keys, entries, self.tensors, changes)

    def refuse(self, what: str) -> NoReturn:
        cause = f"llama.cpp's architecture {self.architecture} cannot compute this {self.info.family}: {what}."
        raise refusal(cause, "use a model of the family's usual form.")

    def require(self, holds: object, what: str) -> None:
        if not holds:
            self.refuse(f"it has {what}")

    def keys(self) -> Json:
        config = self.config
        self.require("sliding_attention" not in self.kinds or self.window(), "sliding windows")
        return {
            "embedding_length": self.info.hidden_size,
            "block_count": len(self.info.blocks),
            "feed_forward_length": config.get("intermediate_size"),
            "attention.head_count": self.heads,
            "attention.head_count_kv": config.get("num_key_value_heads") or self.heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps") or config.get("norm_eps"),
            **self.window(),
            **self.rope_keys(),
            **(self.expert_keys() if self.info.num_experts else {}),
        }

    def window(self) -> Json:
        """The keys for sliding windows; none if the architecture has none."""
        return {}

    def period(self, special: list[bool], what: str) -> int:
        """llama.cpp takes every so-manyth block for one of these."""
        period = special.index(True) + 1 if any(special) else len(special) + 1
        self.require(special == [(index + 1) % period == 0 for index in range(len(special))], f"irregular {what}")
        return period

    def periodic_window(self) -> Json:
        period = self.period([kind != "sliding_attention" for kind in self.kinds], "sliding windows")
        return {"attention.sliding_window": self.config["sliding_window"], "attention.sliding_window_pattern": period}

    def kv_heads_by_block(self) -> list[int]:
        """A block with none is recurrent."""
        return [self.config["num_key_value_heads"] * (kind == "full_attention") for kind in self.kinds]

    @cached_property
    def rope(self) -> Json:
        given: Json = self.config.get("rope_parameters") or {"rope_type": "default", "rope_theta": 10000}
        return {key: value for key, value in given.get("full_attention", given).items() if value is not None}

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rope.get("partial_rotary_factor", 1))

    def local_rope_keys(self) -> Json:
        """Of the blocks with a window."""
        local = self.config["rope_parameters"]["sliding_attention"]
        self.require(local["rope_type"] == "default", "scaled rope in the blocks with a window")
        return {"rope.freq_base_swa": float(local["rope_theta"])}

    def rope_keys(self) -> Json:
        rope, kind = self.rope, self.rope["rope_type"]
        self.require(kind in self.ropes, f"rope of the type {kind}")
        keys, tensors = metadata.rope_keys(rope, self.rotary_size)
        self.tensors |= tensors
        keys["context_length"] = stretched_length(rope, self.info.max_positions)
        if kind == "yarn":
            self.require((rope.get("beta_fast", 32), rope.get("beta_slow", 1)) == (32, 1), "betas of its own in YaRN")
            keys |= self.yarn_gain()
        if sections := rope.get("mrope_section", self.sections):
            keys["rope.dimension_sections"] = [*sections, 0][:4]
        return keys

    def yarn_gain(self) -> Json:
        """llama.cpp applies the paper's gain by itself."""
        share = frequencies(self.rope, self.rotary_size).gain / (1 + 0.1 * math.log(max(self.rope["factor"], 1)))
        return {} if math.isclose(share, 1, rel_tol=1e-6) else {"rope.scaling.attn_factor": share}

    def expert_keys(self) -> Json:
        experts = [own for own in self.info.linears if own.expert is not None]
        return {
            "expert_count": self.info.num_experts,
            "expert_used_count": next(filter(None, map(self.config.get, _EXPERTS_A_TOKEN))),
            "expert_feed_forward_length": next(
                own.shape[1] for own in experts if own.name.endswith(("down_proj", "w2"))
            ),
        }

    def routing_keys(self) -> Json:
        """Of DeepSeek-V3's router, which several families have."""
        config, sparse = self.config, {own.block or 0 for own in self.info.linears if own.expert is not None}
        is_regular = self.mixes_blocks or len(sparse) == len(self.kinds) - min(sparse)
        self.require(is_regular, "a plain MLP after a block with experts")
        return {
            "leading_dense_block_count": None if self.mixes_blocks else min(sparse),
            "expert_gating_func": 2,  # sigmoid
            "expert_shared_count": config.get("n_shared_experts") or 0,
            "expert_weights_scale": float(config.get("routed_scaling_factor") or 1),
            "expert_weights_norm": bool(config.get("norm_topk_prob")),
            "expert_group_count": config.get("n_group"),
            "expert_group_used_count": config.get("topk_group"),
        }

    def adjusted(self, label: str, entry: Entry) -> list[Entry]:
        """What stands in the file for a tensor. `label` is its name inside a block, with * for an expert's number."""
        if self.pairs and label.startswith(("self_attn.q_proj.", "self_attn.k_proj.")):
            order = paired_order(self.rotary_size, self.head_size).argsort()
            return [replace(entry, rows=np.arange(entry.shape[0]).reshape(-1, self.head_size)[:, order].ravel())]
        return [entry]

    def _entries(self) -> list[tuple[str, Entry]]:
        info, stacks = self.info, dict[tuple[int | None, str], list[str]]()
        found = []
        for module, own in self.stacks.items():
            sources = tuple(sorted(name for name in self.shapes if f".{module}." in name))
            found.append((module, Entry(f"{own}.weight", sources, (len(sources), *self.shapes[sources[0]]))))
        for name in (name for name in self.shapes if self.stacks.keys().isdisjoint(name.split("."))):
            place = block_of(name)
            key = (place[1], pattern_of(name).partition("#.")[2]) if place else (None, name)
            stacks.setdefault(key, []).append(name)
        for (block, label), names in sorted(stacks.items(), key=lambda item: -1 if item[0][0] is None else item[0][0]):
            linear, shape = info.by_weight.get(names[0]), self.shapes[names[0]]
            is_matrix = linear.role not in FLOAT_ROLES if linear else block is None and len(shape) == 2
            own = self._name(label, names[0]) if block is None else f"blk.{block}.{self._name(label, names[0])}"
            sources = tuple(sorted(names, key=lambda name: expert_in(name) or 0))
            found.append((label, Entry(own, sources, (len(names), *shape) if "*" in label else shape, not is_matrix)))
        if info.tied and self.repeats_head:
            found.append(("", Entry("output.weight", (info.head.weight,), info.head.shape)))
        return found

    @cached_property
    def _usual_names(self) -> Any:
        import gguf

        (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        return gguf.get_tensor_name_map(known, 1)

    def _name(self, label: str, name: str) -> str:
        """Without a block's prefix."""
        ends = {self.info.head.weight: "output.weight", self.info.embedding.weight: "token_embd.weight"}
        if found := ends.get(name) or self.names.get(label):
            return found
        if found := next((own for pattern, own in _NAMES.items() if re.fullmatch(pattern, name)), None):
            return found
        leaf, _, ending = label.partition("*.")[2].partition(".")
        if leaf in _EXPERT_LEAVES:
            return f"ffn_{_EXPERT_LEAVES[leaf]}_exps.{ending}"
        for prefix in ("model.layers.0.", "backbone.layers.0.") if label != name else ("",):
            if found := self._usual_names.get_name(prefix + label, (".weight", ".bias")):
                return found.removeprefix("blk.0.")
        self.refuse(f"there is no place for {name}")


def split_rows(entry: Entry, **parts: Array) -> list[Entry]:
    """A fused matrix as several, each with its name inside the block and its rows."""
    block = ".".join(entry.name.split(".")[:2])
    return [
        replace(entry, name=f"{block}.{name}.weight", shape=(len(rows), *entry.shape[1:]), rows=rows)
        for name, rows in parts.items()
    ]


def copied(entry: Entry, blocks: range) -> list[Entry]:
    """A tensor, and a copy in each of the blocks where llama.cpp loads one that it never uses."""
    inside = entry.name.split(".", 2)[2]
    return [entry, *(replace(entry, name=f"blk.{block}.{inside}", is_spare=True) for block in blocks)]
