"""What each of llama.cpp's projectors needs."""

import math
import re
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from qpipe.model.info import ModelInfo
from qpipe.model.mapped.rope import paired_order
from qpipe.support.files import Json
from qpipe.targets.gguf.blueprint import Blueprint, Entry
from qpipe.targets.gguf.vision.base import Departure, Probe, Projector

IMAGE_BREAK = "v.token_embd.img_break"  # a row of the language model's embedding
WHOLE_IMAGE = "<|image|>"  # Llama 4's marker after the tiles
_SIGLIP = {
    r"embeddings\.patch_embedding": "v.patch_embd",
    r"embeddings\.position_embedding": "v.position_embd",
    r"post_layernorm": "v.post_ln",
    r"head\..*": None,
}
_SIGLIP_DEFAULTS = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "image_size": 224, "patch_size": 16}
_SIGLIP_DEFAULTS |= {"num_attention_heads": 12, "num_hidden_layers": 12}
_CLIP_DEFAULTS = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32}
_COLUMNS, _ROWS = 18, 15  # tokens of a picture, where its size is free: llama.cpp wants 252 to 280 for Gemma 4


class Idefics3(Projector):
    kind, processor_type = "idefics3", "Idefics3"
    names: ClassVar = _SIGLIP | {r"connector\.modality_projection\.proj": "mm.model.fc"}
    defaults: ClassVar = _SIGLIP_DEFAULTS | {"patch_size": 32, "num_attention_heads": 16}

    @property
    def _longest_edge(self) -> int:
        is_split = self.processor.get("do_image_splitting", True)
        return (
            int(self.processor.get("size", {}).get("longest_edge", 4 * self.image_size))
            if is_split
            else self.image_size
        )

    def own_keys(self) -> Json:
        return {
            "projector.scale_factor": int(self.config.get("scale_factor", 2)),
            "preproc_image_size": self._longest_edge,
        }

    def probe(self) -> Probe:
        tiles, around = math.ceil(self._longest_edge / self.image_size), "<fake_token_around_image>"
        count = (self.image_size // self.patch // self.config.get("scale_factor", 2)) ** 2
        pieces: list[str | int] = []
        for column in range(tiles):
            pieces += [f"{around}<row_1_col_{column + 1}>", count]
        pieces += ["\n\n", f"{around}<global-img>", count, around]
        return Probe(tiles * self.image_size, self.image_size, pieces, tiles)

    def markers(self) -> list[str]:
        return ["<fake_token_around_image>", "<global-img>", "\n\n"]  # the tiles' may be plain text


class Gemma3(Projector):
    kind, processor_type, token_types = "gemma3", "Gemma3", "token_type_ids"
    names: ClassVar = _SIGLIP | {
        r"multi_modal_projector\.mm_input_projection_weight": "mm.input_projection.weight",
        r"multi_modal_projector\.mm_soft_emb_norm": "mm.soft_emb_norm",
    }
    defaults = _SIGLIP_DEFAULTS

    @property
    def _count(self) -> int:
        return self.config.get("mm_tokens_per_image", 256)

    def own_keys(self) -> Json:
        return {"projector.scale_factor": self.image_size // self.patch // math.isqrt(self._count)}

    def adjusted(self, entry: Entry) -> list[Entry]:
        return [replace(entry, change=lambda own: own + 1) if entry.name == "mm.soft_emb_norm.weight" else entry]

    def probe(self) -> Probe:
        return Probe(self.image_size, self.image_size, ["<start_of_image>", self._count, "<end_of_image>"])


class Gemma4(Projector):
    kind, processor_type, token_types = "gemma4v", "Gemma4", "mm_token_type_ids"
    rope_theta, swaps_square_mlp = 100, False
    departures = (Departure.SEES_AHEAD, Departure.NORM_LAST)
    names: ClassVar = {
        r"patch_embedder\.input_proj": "v.patch_embd",
        r"patch_embedder\.position_embedding_table": "v.position_embd.weight",
        r"std_(bias|scale)": r"v.std_\1",
        r"embed_vision\.embedding_projection": "mm.input_projection",
    }
    defaults: ClassVar = {"hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "image_size": 224, "patch_size": 16}
    defaults |= {"num_attention_heads": 12, "num_hidden_layers": 16, "pooling_kernel_size": 3}

    def own_keys(self) -> Json:
        return {"projector.scale_factor": int(self.tower["pooling_kernel_size"])}

    def adjusted(self, entry: Entry) -> list[Entry]:
        if entry.name != "v.patch_embd.weight":
            return [entry]
        width, side = entry.shape[0], self.patch  # a linear layer over patches with the channels last -> a convolution
        return [
            replace(
                entry,
                shape=(width, 3, side, side),
                change=lambda own: own.reshape(width, side, side, 3).transpose(0, 3, 1, 2),
            )
        ]

    def probe(self) -> Probe:
        side = self.patch * self.tower["pooling_kernel_size"]
        return Probe(_COLUMNS * side, _ROWS * side, ["<|image>", _COLUMNS * _ROWS, "<image|>"])


class Llava(Projector):
    """With CLIP's tower or SigLIP's."""

    kind, processor_type = "mlp", "Llava"
    names: ClassVar = _SIGLIP | {
        r"embeddings\.class_embedding": "v.class_embd",
        r"pre_layrnorm": "v.pre_ln",
        r"post_layernorm": None,
        r"multi_modal_projector\.linear_1": "mm.0",
        r"multi_modal_projector\.linear_2": "mm.2",
    }
    defaults = _SIGLIP_DEFAULTS

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        if self.tower.setdefault("model_type", "clip_vision_model") == "clip_vision_model":
            self.tower |= _CLIP_DEFAULTS | (self.config.get("vision_config") or {})
            self.departures = (Departure.CLASS_TOKEN_LAST,)

    def own_keys(self) -> Json:
        tower = self.tower["model_type"]
        self.require(tower in ("clip_vision_model", "siglip_vision_model"), f"a tower of the type {tower}")
        strategy, layers = self.config.get("vision_feature_select_strategy", "default"), self._feature_layers()
        self.require(
            strategy == ("default" if tower == "clip_vision_model" else "full"),
            f"the strategy {strategy} for its features",
        )
        self.require(layers == sorted(set(layers)), "feature layers out of order")
        self.require(self.config.get("multimodal_projector_bias", True), "a projector without biases")
        return {"feature_layer": layers}

    def _feature_layers(self) -> list[int]:
        given = self.config.get("vision_feature_layer", -2)
        return [own % (self.tower["num_hidden_layers"] + 1) for own in (given if isinstance(given, list) else [given])]

    def probe(self) -> Probe:
        return Probe(self.image_size, self.image_size, [(self.image_size // self.patch) ** 2])


class Pixtral(Projector):
    """In Mistral 3, and without the patch merger in LLaVA's class."""

    kind, processor_type, rope_theta, swaps_square_mlp = "pixtral", "Pixtral", 10000, False
    names: ClassVar = {
        r"patch_conv": "v.patch_embd",
        r"ln_pre": "v.pre_ln",
        r"multi_modal_projector\.linear_([12])": r"mm.\1",
        r"multi_modal_projector\.norm": "mm.input_norm",
        r"multi_modal_projector\.patch_merger\.merging_layer": "mm.patch_merger",
    }
    defaults: ClassVar = {"hidden_act": "gelu", "layer_norm_eps": 1e-5, "image_size": 1024, "patch_size": 16}
    defaults |= {"num_attention_heads": 16, "num_hidden_layers": 24}

    @property
    def _merge(self) -> int:
        return int(self.config.get("spatial_merge_size", 2)) if self.config["model_type"] == "mistral3" else 1

    def own_keys(self) -> Json:
        usual = -1 if self.config["model_type"] == "mistral3" else -2
        self.require(self.config.get("vision_feature_layer", usual) == -1, "features from before its last block")
        return {"spatial_merge_size": self._merge}

    def blueprint(self) -> Blueprint:
        own = super().blueprint()
        row = Entry(IMAGE_BREAK, (self.info.embedding.weight,), (self.info.hidden_size,), is_float32=True)
        return replace(own, entries=[*own.entries, row])

    def adjusted(self, entry: Entry) -> list[Entry]:
        if not re.search(r"\.attn_[qk]\.", entry.name):
            return [entry]
        size = entry.shape[0] // self.tower["num_attention_heads"]  # llama.cpp turns neighbouring channels together
        order = paired_order(size, size).argsort()
        return [replace(entry, rows=np.arange(entry.shape[0]).reshape(-1, size)[:, order].ravel())]

    def probe(self) -> Probe:
        side, row = self.patch * self._merge, list[str | int]([_COLUMNS, "[IMG_BREAK]"])
        return Probe(_COLUMNS * side, _ROWS * side, [*(row * _ROWS)[:-1], "[IMG_END]"])


class Llama4(Projector):
    kind, processor_type, rope_theta, swaps_square_mlp = "llama4", "Llama4", 10000, False
    runs_processor, departures = False, (Departure.NO_MARKER, Departure.BY_COLUMNS)
    names: ClassVar = {
        r"patch_embedding": "v.patch_embd",
        r"class_embedding": "v.class_embd",
        r"positional_embedding_vlm": "v.position_embd.weight",
        r"layernorm_(pre|post)": r"v.\1_ln",
        r"vision_adapter\.mlp\.fc([12])": r"mm.model.mlp.\1",
        r"multi_modal_projector\.linear_1": "mm.model.fc",
    }
    block_names: ClassVar = {r"post_attention_layernorm": "ln2"}
    defaults: ClassVar = {"hidden_act": "gelu", "layer_norm_eps": 1e-5, "image_size": 448, "patch_size": 14}
    defaults |= {"num_attention_heads": 16, "num_hidden_layers": 34, "pixel_shuffle_ratio": 0.5}

    @property
    def _merge(self) -> int:
        return round(1 / self.tower["pixel_shuffle_ratio"])

    def own_keys(self) -> Json:
        return {"projector.scale_factor": self._merge}

    def probe(self) -> Probe:
        count = (self.image_size // self.patch // self._merge) ** 2
        return Probe(self.image_size, self.image_size, ["<|image_start|>", count, "<|image_end|>"])

    def markers(self) -> list[str]:
        return [*super().markers(), WHOLE_IMAGE]


class InternVl(Projector):
    """With the small tower. The one of six billion weights has other norms."""

    kind, processor_type, swaps_square_mlp = "internvl", "GotOcr2", False
    departures = (Departure.POSITIONS_EARLY,)
    names: ClassVar = {
        r"embeddings\.cls_token": "v.class_embd",
        r"embeddings\.mask_token": None,
        r"embeddings\.patch_embeddings\.projection": "v.patch_embd",
        r"embeddings\.position_embeddings": "v.position_embd.weight",
        r"layernorm": "v.post_ln",
        r"multi_modal_projector\.layer_norm": "mm.model.mlp.0",
        r"multi_modal_projector\.linear_1": "mm.model.mlp.1",
        r"multi_modal_projector\.linear_2": "mm.model.mlp.3",
    }
    block_names: ClassVar = {
        r"attention\.projection_layer": "attn_out",
        r"layernorm_before": "ln1",
        r"layernorm_after": "ln2",
        r"lambda_([12])": r"ls\1.weight",
    }
    defaults: ClassVar = {"hidden_act": "gelu", "layer_norm_eps": 1e-6, "image_size": 448, "patch_size": 14}
    defaults |= {"num_attention_heads": 16, "num_hidden_layers": 24}
    fixed: ClassVar[Json] = {"norm_type": "layer_norm", "use_qk_norm": False, "use_absolute_position_embeddings": True}

    def _side(self, key: str) -> int:
        sides = set(np.ravel(self.tower[key]).tolist())
        self.require(len(sides) == 1, f"{key}={self.tower[key]}")
        return int(sides.pop())

    @property
    def patch(self) -> int:
        return self._side("patch_size")

    @property
    def image_size(self) -> int:
        return self._side("image_size")

    @property
    def _merge(self) -> int:
        return round(1 / self.config.get("downsample_ratio", 0.5))

    def own_keys(self) -> Json:
        self.require(self.config.get("vision_feature_layer", -1) == -1, "features from before its last block")
        strategy = self.config.get("vision_feature_select_strategy", "default")
        self.require(strategy == "default", f"the strategy {strategy} for its features")
        return {
            "projector.scale_factor": self._merge,
            "preproc_min_tiles": int(self.processor.get("min_patches", 1)),
            "preproc_max_tiles": int(self.processor.get("max_patches", 12)),
        }

    def probe(self) -> Probe:
        count = (self.image_size // self.patch // self._merge) ** 2
        return Probe(self.image_size, self.image_size, ["<img>", count, "</img>"])


class Qwen2Vl(Projector):
    kind: ClassVar[str] = "qwen2vl_merger"
    processor_type, token_types, rope_theta = "Qwen2VL", "mm_token_type_ids", 10000
    names: ClassVar[dict[str, str | None]] = {
        r"patch_embed\.proj": "v.patch_embd",
        r"merger\.(ln_q|norm)": "v.post_ln",
        r"merger\.(mlp\.0|linear_fc1)": "mm.0",
        r"merger\.(mlp\.2|linear_fc2)": "mm.2",
    }
    defaults: ClassVar[Json] = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-6, "image_size": 560}
    defaults |= {"patch_size": 14, "num_heads": 16, "depth": 32}
    fixed: ClassVar[Json] = {"spatial_merge_size": 2, "temporal_patch_size": 2}
    splits_qkv = True

    def own_keys(self) -> Json:
        self.require(self.shape("mm.2.weight")[0] == self.info.hidden_size, "outputs of another width than the text's")
        return {"spatial_merge_size": 2}

    def adjusted(self, entry: Entry) -> list[Entry]:
        if entry.name == "v.patch_embd.weight":  # a kernel for each of two frames
            shape = (*entry.shape[:2], *entry.shape[3:])
            return [
                replace(
                    entry, name=entry.name + ".1" * frame, shape=shape, change=partial(np.take, indices=frame, axis=2)
                )
                for frame in range(2)
            ]
        if not (self.splits_qkv and ".attn_qkv." in entry.name):
            return [entry]
        return [
            replace(entry, name=entry.name.replace("qkv", part), shape=(len(rows), *entry.shape[1:]), rows=rows)
            for part, rows in zip("qkv", np.split(np.arange(entry.shape[0]), 3), strict=True)
        ]

    def _grid(self) -> tuple[int, int]:
        return _COLUMNS, _ROWS

    def probe(self) -> Probe:
        (columns, rows), side = self._grid(), 2 * self.patch
        return Probe(columns * side, rows * side, ["<|vision_start|>", columns * rows, "<|vision_end|>"])


class Qwen25Vl(Qwen2Vl):
    kind = "qwen2.5vl_merger"
    defaults: ClassVar = Qwen2Vl.defaults | {"hidden_act": "silu", "fullatt_block_indexes": [7, 15, 23, 31]}
    fixed: ClassVar = Qwen2Vl.fixed | {"window_size": 112}

    def own_keys(self) -> Json:
        whole, depth = list(self.tower["fullatt_block_indexes"]), self.tower["depth"]
        period = whole[0] + 1 if whole else depth + 1
        regular = list(range(period - 1, depth, period))
        self.require([own for own in whole if own < depth] == regular, "irregular blocks without a window")
        return super().own_keys() | {"n_wa_pattern": period}


class Qwen3Vl(Qwen2Vl):
    """Qwen3.5's is the same, with no DeepStack."""

    kind, splits_qkv, swaps_square_mlp = "qwen3vl_merger", False, False
    server_words = ("--image-min-tokens", "1")
    names: ClassVar = Qwen2Vl.names | {
        r"pos_embed": "v.position_embd",
        r"deepstack_merger_list\.(\d+)\.(?:linear_)?(norm|fc1|fc2)": r"v.deepstack.\1.\2",
    }
    defaults: ClassVar = Qwen2Vl.defaults | {"hidden_act": "gelu_pytorch_tanh", "patch_size": 16, "depth": 27}

    @property
    def image_size(self) -> int:
        return math.isqrt(self.shape("v.position_embd.weight")[0]) * self.patch

    @property
    def _tapped(self) -> list[int]:
        """The blocks whose outputs go into the language model's first blocks too."""
        is_deep = self.config["model_type"].startswith("qwen3_vl")
        return list(self.tower.get("deepstack_visual_indexes", (8, 16, 24))) if is_deep else []

    def own_keys(self) -> Json:
        blocks = range(self.tower["depth"])
        self.require(self._tapped == [own for own in blocks if own in self._tapped], "DeepStack blocks out of order")
        return super().own_keys() | {"is_deepstack_layers": [own in self._tapped for own in blocks]}

    def language_keys(self) -> Json:
        return {"n_deepstack_layers": len(self._tapped)} if self._tapped else {}

    def adjusted(self, entry: Entry) -> list[Entry]:
        if match := re.fullmatch(r"v\.deepstack\.(\d+)(.*)", entry.name):
            return [replace(entry, name=f"v.deepstack.{self._tapped[int(match[1])]}{match[2]}")]
        return super().adjusted(entry)

    def _grid(self) -> tuple[int, int]:
        """That of the position table: at any other, llama.cpp and the class each interpolate it in their own way."""
        side = self.image_size // self.patch // 2
        return side, side
