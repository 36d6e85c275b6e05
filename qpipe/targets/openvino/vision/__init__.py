"""A vision-language model as the folder that GenAI's VLMPipeline loads. This module is what the plan knows of it."""

import math
from contextlib import suppress
from dataclasses import dataclass

from qpipe.checkpoint.source import Source
from qpipe.errors import Findings, Refusal, some_of
from qpipe.formats import IntegerFormat
from qpipe.model.info import ModelInfo
from qpipe.support import units
from qpipe.support.files import read_json
from qpipe.targets.base import TEXT_ONLY
from qpipe.targets.openvino.vision.phi3_layout import PHI3, check_layout
from qpipe.targets.openvino.vision.settings import DEFAULTS, check_settings

TOWER_FORMAT = IntegerFormat(8, symmetric=False)
_GRAPH_BYTES, _GRAPH_BYTES_A_TENSOR = 2_000_000, 6_000  # the least, and for a deep tower
_TABLES = ("embedding.weight", "embed.weight", "embedding_table.weight")


@dataclass(frozen=True)
class Markers:
    """What GenAI puts in a prompt for an image. These are built into it."""

    token: str  # once for each of the image's features
    start: str = ""
    end: str = ""
    before: str = ""
    after: str = ""
    video: str = ""  # which it looks up even for an image

    @property
    def tokens(self) -> list[str]:
        return [own for own in (self.start, self.token, self.end, self.video) if own]

    def around(self, count: int) -> str:
        return self.before + self.start + self.token * count + self.end + self.after


_QWEN = Markers("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")
MARKERS = {
    "llava": Markers("<image>", after="\n"),
    "gemma3": Markers("<image_soft_token>", "<start_of_image>", "<end_of_image>", "\n\n", "\n\n"),
    "gemma4": Markers("<|image|>", "<|image>", "<image|>", video="<|video|>"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "muse_glimmer": Markers("<|patch|>", "<|image_start|>", "<|image_end|>", video="<|video|>"),
    PHI3: Markers("", after="\n"),  # its features stand between the texts, with no token
}
UNWRITTEN = {  # the other types that GenAI 2026.4 has
    *("deepseek_ocr2", "gemma3n", "gemma4_unified", "internvl_chat", "llava-qwen2", "llava_next", "llava_next_video"),
    *("minicpmo", "minicpmv", "phi4mm", "qwen3_omni", "qwen3_omni_moe", "videochat_flash_qwen"),
}


def file_of(part: str) -> str:
    return f"openvino_{part}_model.xml"


def type_of(info: ModelInfo) -> str:
    return info.vision["config"]["model_type"]


def has_sdpa_mode(kind: str) -> bool:
    """In that mode GenAI 2026.4 counts Gemma 3's prompt from 1, and its answer from 0."""
    return kind != "gemma3"


def is_tower_layer(info: ModelInfo, name: str) -> bool:
    """Whether a tensor is the matrix of one of the vision part's linear layers."""
    shape = info.vision.get("tensors", {}).get(name, {}).get("shape", ())
    return len(shape) == 2 and name.endswith(".weight") and not name.endswith(_TABLES)


def _tower_bytes(info: ModelInfo, is_float: bool) -> int:
    def nbytes(name: str, shape: list[int], dtype: str) -> int:
        if not is_tower_layer(info, name):
            return 4 * math.prod(shape)
        return math.prod(shape) * (4 if dtype == "F32" else 2) if is_float else TOWER_FORMAT.nbytes(tuple(shape))

    return sum(nbytes(name, **own) for name, own in info.vision["tensors"].items())


def size(info: ModelInfo, is_float: bool, is_quantized: bool) -> int:
    """A tied head and the embedding are in different graphs, so that matrix is stored twice."""
    again = TOWER_FORMAT.nbytes(info.embedding.shape) if is_quantized else 4 * info.embedding.count
    graphs = max(_GRAPH_BYTES, _GRAPH_BYTES_A_TENSOR * len(info.vision["tensors"]))
    return _tower_bytes(info, is_float) + again * info.tied + graphs


def check(info: ModelInfo, source: Source, device: str, is_float: bool, findings: Findings) -> None:
    form = "in float" if is_float else "at 8 bits"
    findings.note(
        f"the vision part ({units.size(_tower_bytes(info, is_float))}, {form}) has graphs of its own: "
        "load the build with GenAI's VLMPipeline."
    )
    if not has_sdpa_mode(type_of(info)):
        findings.note(
            "WARNING: in its SDPA mode, VLMPipeline puts this family's answer one position too early. "
            "The build is verified and timed in the paged mode, which is that pipeline's default."
        )
    if device == "npu":
        findings.refuse("qpipe cannot verify a vision part for NPUs.", f"set target.device=cpu, or {TEXT_ONLY}")
    tower = info.vision["config"].get("vision_config", {}).get("model_type", "clip_vision_model")
    if type_of(info) == "llava" and tower != "clip_vision_model":
        findings.refuse(f"GenAI prepares LLaVA's images for CLIP, and this model has {tower}.", TEXT_ONLY)
    if type_of(info) == PHI3:
        check_layout(info, findings)
        findings.note(
            "WARNING: VLMPipeline exchanges the height and the width when it joins this family's crops, "
            "so it garbles a picture that is not square. Pad pictures to a square."
        )
    if type_of(info) in DEFAULTS:
        check_settings(
            type_of(info), info.vision["processor"], info.vision["config"].get("vision_config", {}), findings
        )
    if "tokenizer.json" in source.files:
        with suppress(Refusal, KeyError, TypeError):  # a damaged file is refused as such
            known = {own["content"] for own in read_json(source.folder / "tokenizer.json")["added_tokens"]}
            if absent := [own for own in MARKERS[type_of(info)].tokens if own not in known]:
                cause = f"GenAI marks this family's images with {some_of(absent)}: the tokenizer has no such token."
                findings.refuse(cause, f"use the model's own tokenizer, or {TEXT_ONLY}")
