"""From a vision part's config and shapes to one of llama.cpp's projectors. No weight is read."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import ClassVar, NoReturn

from qpipe.errors import one_line, refusal, some_of
from qpipe.model.info import ModelInfo
from qpipe.support.files import Json
from qpipe.targets.base import TEXT_ONLY
from qpipe.targets.gguf.blueprint import Blueprint, Entry

_WRAPPERS = re.compile(r"^(model\.)?(vision_tower\.|visual\.)?(vision_model\.)?")
_BLOCK = re.compile(r"(?:encoder\.layers?|transformer\.layers|model\.layers|blocks)\.(\d+)\.(.+)")
_IN_BLOCKS = {
    r"(self_attn|attention)\.([qkv])_proj": r"attn_\2",
    r"(self_attn|attention)\.(o|out)_proj|attn\.proj": "attn_out",
    r"self_attn\.([qk])_norm": r"attn_\1_norm",
    r"attn\.qkv": "attn_qkv",
    r"layer_norm1|norm1|attention_norm|input_layernorm": "ln1",
    r"layer_norm2|norm2|ffn_norm|pre_feedforward_layernorm": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"mlp\.(linear_)?fc1": "ffn_up",
    r"mlp\.(linear_)?fc2": "ffn_down",
    r"(mlp|feed_forward)\.(gate|up|down)_proj": r"ffn_\2",
}
_ENDING = re.compile(r"(.+?)(?:(?:\.linear)?(\.weight|\.bias|\.(?:in|out)put_m(?:in|ax)))?")
_ACTIVATIONS = {"gelu": "use_gelu", "gelu_pytorch_tanh": "use_gelu", "silu": "use_silu", "quick_gelu": None}
_AS_THEY_ARE = {"image_mean": 0, "image_std": 1}
_COLOURS: dict[str, Json] = {  # the defaults of transformers' image processors
    "CLIP|GotOcr2|Llava|Pixtral|Qwen2": {
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
    "Siglip|Gemma3|Idefics3|Llama4|SmolVLM": {"image_mean": 0.5, "image_std": 0.5},
    "Gemma4": _AS_THEY_ARE | {"do_normalize": False},
}
_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "Q8_0": 34 / 32}


class Departure(Enum):
    """Of llama.cpp from a model's class, which no file can make up for."""

    CLASS_TOKEN_LAST = "puts CLIP's class token after the patches, which moves each patch by one position"
    POSITIONS_EARLY = "gives each patch the position before its own, and the class token the last"
    NO_MARKER = "leaves out the markers before an image and between its tiles"
    BY_COLUMNS = "lists an image's tokens by columns, not by rows"
    SEES_AHEAD = "lets an image's tokens see the later ones in every block"
    NORM_LAST = "normalizes an image's features after their projection"


@dataclass(frozen=True)
class Probe:
    """A picture of a size that llama.cpp does not resample, and the prompt that it becomes."""

    width: int
    height: int
    pieces: list[str | int]  # text, or so many of the image's tokens
    tiles: int = 0  # it is cut into these, side by side, and then also shrunk to one


class Projector(ABC):
    """A subclass has a tower's names outside the blocks, and its keys."""

    kind: ClassVar[str]  # clip.projector_type
    names: ClassVar[dict[str, str | None]]  # patterns, without an ending such as .weight; None: llama.cpp needs none
    block_names: ClassVar[dict[str, str]] = {}  # likewise, where the usual ones do not do
    defaults: ClassVar[Json]  # of the tower's config
    processor_type: ClassVar[str]  # where its files name none
    runs_processor = True  # False: transformers' needs torchvision, so verify prepares its one tile by the settings
    fixed: ClassVar[Json] = {}  # settings of that which llama.cpp has built in
    rope_theta: ClassVar[float | None] = None  # likewise
    swaps_square_mlp = True  # llama.cpp takes an MLP as wide as the tower for an old file's, with the names exchanged
    token_types: ClassVar[str | None] = None  # the class's argument that marks an image's tokens
    server_words: ClassVar[tuple[str, ...]] = ()  # which keep llama-server from resizing the probe
    departures: tuple[Departure, ...] = ()  # of build 9222; the last is the first that later builds lack

    def __init__(self, info: ModelInfo) -> None:
        self.info, self.config, self.processor = info, info.vision["config"], info.vision["processor"]
        self.tower: Json = self.defaults | (self.config.get("vision_config") or {})

    @abstractmethod
    def own_keys(self) -> Json: ...

    @abstractmethod
    def probe(self) -> Probe: ...

    def markers(self) -> list[str]:
        """The tokens that llama.cpp puts around an image, by their text."""
        return re.findall(r"<[^>]+>|\[\w+\]", "".join(own for own in self.probe().pieces if isinstance(own, str)))

    def language_keys(self) -> Json:
        """What the language model's file needs to take this projector's outputs."""
        return {}

    def adjusted(self, entry: Entry) -> list[Entry]:
        return [entry]

    def refuse(self, what: str) -> NoReturn:
        raise refusal(f"llama.cpp's projector {self.kind} cannot compute this vision part: {what}.", TEXT_ONLY)

    def require(self, holds: object, what: str) -> None:
        if not holds:
            self.refuse(f"it has {what}")

    @property
    def patch(self) -> int:
        return int(self.tower["patch_size"])

    @property
    def image_size(self) -> int:
        return int(self.tower["image_size"])

    def shape(self, name: str) -> tuple[int, ...]:
        """By its name in the file."""
        if name not in self._named:
            self.refuse(f"the checkpoint has nothing for {name}")
        return self._named[name].shape

    def blueprint(self) -> Blueprint:
        try:
            keys, _ = self._keys(), self.probe()
            entries = [own for entry in self._named.values() for own in self.adjusted(entry)]
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
            cause = f"a setting of the vision part or of its processor is absent or damaged: {one_line(error)}."
            raise refusal(cause, f"fetch the model's config files again, or {TEXT_ONLY}") from None
        if self.swaps_square_mlp and keys["vision.feed_forward_length"] == keys["vision.embedding_length"]:
            entries = [replace(own, name=re.sub("ffn_(up|down)", _other_half, own.name)) for own in entries]
        return Blueprint("clip", keys, entries)

    def type_of(self, entry: Entry, is_float: bool) -> str:
        if entry.is_float32:
            return "F32"
        stored = self.info.vision["tensors"][entry.sources[0]]["dtype"]
        return stored if is_float or entry.shape[-1] % 32 else "Q8_0"

    def nbytes(self, is_float: bool) -> int:
        """At most, with the header."""
        sizes = (math.prod(own.shape) * _BYTES[self.type_of(own, is_float)] for own in self.blueprint().entries)
        return 4096 + sum(int(size) + 128 for size in sizes)

    def _keys(self) -> Json:
        tower, (inner, width) = self.tower, self.shape("v.blk.0.ffn_up.weight")
        for key, wanted in self.fixed.items():
            self.require(tower.get(key, wanted) == wanted, f"{key}={tower.get(key)}")
        theta = (tower.get("rope_parameters") or tower).get("rope_theta", self.rope_theta)
        self.require(self.rope_theta in (None, theta), f"rope_theta={theta}")
        activation = tower.get("hidden_activation") or tower["hidden_act"]
        self.require(activation in _ACTIVATIONS, f"the activation {activation}")
        self.require(self.config.get("projector_hidden_act", "gelu") == "gelu", "a projector without GELU")
        heads = int(tower.get("num_heads") or tower["num_attention_heads"])
        self.require(self.shape("v.blk.0.attn_out.weight")[1] == width, "heads of a size of their own")
        self.require(tower.get("num_key_value_heads", heads) == heads, "fewer heads for keys than for queries")
        blocks = int(tower.get("depth") or tower["num_hidden_layers"])
        labels = [name.removeprefix("v.blk.0.") for name in self._named if name.startswith("v.blk.0.")]
        if absent := [
            own for at in range(blocks) for label in labels if (own := f"v.blk.{at}.{label}") not in self._named
        ]:
            self.refuse(f"the checkpoint has nothing for {some_of(absent)}")
        sizes = {
            "image_size": self.image_size,
            "patch_size": self.patch,
            "embedding_length": width,
            "feed_forward_length": inner,
            "block_count": blocks,
            "projection_dim": self.info.hidden_size,
            "attention.head_count": heads,
            "attention.layer_norm_epsilon": float(tower.get("rms_norm_eps") or tower["layer_norm_eps"]),
        }
        keys = {f"vision.{key}": value for key, value in (sizes | self.normalization() | self.own_keys()).items()}
        switch = _ACTIVATIONS[activation]
        return {"has_vision_encoder": True, "projector_type": self.kind, **({switch: True} if switch else {}), **keys}

    def normalization(self) -> Json:
        """llama.cpp divides the pixels by 255 first."""
        kind = str(self.processor.get("image_processor_type") or self.processor_type)
        usual = next((own for name, own in _COLOURS.items() if re.match(name, kind)), {})
        given = usual | {key: own for key, own in self.processor.items() if own is not None}
        gain = 255 * given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 255
        found = {key: given[key] if given.get("do_normalize", True) else own for key, own in _AS_THEY_ARE.items()}
        listed = {key: own if isinstance(own, list) else [own] * 3 for key, own in found.items()}
        self.require(all(len(own) == 3 for own in listed.values()), "other channels than red, green and blue")
        return {key: [value / gain for value in own] for key, own in listed.items()}

    @cached_property
    def _named(self) -> dict[str, Entry]:
        found = {}
        for stored, own in sorted(self.info.vision["tensors"].items()):
            if name := self._name(stored):
                self.require(name not in found, f"two tensors for {name}")
                is_matrix = len(own["shape"]) == 2 and not re.search("_embd|input_projection", name)
                found[name] = Entry(name, (stored,), tuple(own["shape"]) or (1,), not is_matrix)
        return found

    def _name(self, stored: str) -> str | None:
        parts = _ENDING.fullmatch(_WRAPPERS.sub("", stored))
        assert parts
        block = _BLOCK.fullmatch(parts[1])
        for pattern, name in (_IN_BLOCKS | self.block_names if block else self.names).items():
            if match := re.fullmatch(pattern, block[2] if block else parts[1]):
                return name and (f"v.blk.{block[1]}." if block else "") + match.expand(name) + (parts[2] or "")
        self.refuse(f"there is no place for {stored}")


def _other_half(match: re.Match[str]) -> str:
    return "ffn_down" if match[1] == "up" else "ffn_up"
