"""Phi-3-vision's image embedding as its checkpoints hold it. Their config names the tower, and gives no sizes."""

from dataclasses import dataclass

from qpipe.errors import Findings, some_of
from qpipe.model.info import ModelInfo
from qpipe.targets.base import TEXT_ONLY

PHI3 = "phi3_v"
PREFIX = "model.vision_embed_tokens."
CLIP = f"{PREFIX}img_processor.vision_model."
SIDE, PATCH, WIDTH, HEADS = 336, 14, 1024, 16  # of CLIP ViT-L/14-336; GenAI takes no other
MERGED = 4 * WIDTH  # of a square of four patches
SEPARATORS = {"sub_GN": (1, 1, 1, MERGED), "glb_GN": (1, 1, MERGED)}  # after each row, and before the whole view
_LAYERS = f"{CLIP}encoder.layers."
_BUILT_IN = {  # by the key in config.json: the value when it is absent, and the one that GenAI computes
    ("embd_layer", "use_hd_transform"): (False, True),
    ("embd_layer", "with_learnable_separator"): (False, True),
    ("embd_layer", "hd_transform_order"): ("glb_sub", "sub_glb"),
    ("embd_layer", "projection_cls"): ("linear", "mlp"),
    ("img_processor", "model_name"): (None, "openai/clip-vit-large-patch14-336"),
    ("img_processor", "type_feature"): ("patch", "patch"),
    ("img_processor", "layer_idx"): (-2, -2),
}


@dataclass(frozen=True)
class Sizes:
    depth: int  # of the layers that count: the features are the second-to-last one's
    inner: int
    hidden: int  # the language model's


def sizes_of(info: ModelInfo) -> Sizes:
    tensors = info.vision["tensors"]
    layers = {name.removeprefix(_LAYERS).partition(".")[0] for name in tensors if name.startswith(_LAYERS)}
    shape = tensors.get(f"{_LAYERS}0.mlp.fc1.bias", {}).get("shape") or [4 * WIDTH]
    return Sizes(max(len(layers) - 1, 1), shape[0], info.mapped.hidden_size)


def _shapes(sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """With the last layer: without it, the one before would be taken for it."""
    block = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    biased: dict[str, tuple[int, ...]] = {
        f"{_LAYERS}{index}.{name}": shape
        for index in range(sizes.depth + 1)
        for name, shape in (
            *block.items(),
            *(("mlp.fc1", (sizes.inner, WIDTH)), ("mlp.fc2", (WIDTH, sizes.inner))),
            *(("layer_norm1", (WIDTH,)), ("layer_norm2", (WIDTH,))),
        )
    }
    biased[f"{CLIP}pre_layrnorm"] = (WIDTH,)
    biased[f"{PREFIX}img_projection.0"] = (sizes.hidden, MERGED)
    biased[f"{PREFIX}img_projection.2"] = (sizes.hidden, sizes.hidden)
    return {
        **{PREFIX + name: shape for name, shape in SEPARATORS.items()},
        f"{CLIP}embeddings.class_embedding": (WIDTH,),
        f"{CLIP}embeddings.patch_embedding.weight": (WIDTH, 3, PATCH, PATCH),
        f"{CLIP}embeddings.position_embedding.weight": ((SIDE // PATCH) ** 2 + 1, WIDTH),
        **{f"{name}.weight": shape for name, shape in biased.items()},
        **{f"{name}.bias": shape[:1] for name, shape in biased.items()},
    }


def check_layout(info: ModelInfo, findings: Findings) -> None:
    config, stored = info.vision["config"], {name: tuple(own["shape"]) for name, own in info.vision["tensors"].items()}
    for (group, key), (absent, wanted) in _BUILT_IN.items():
        if (own := config[group].get(key, absent) if isinstance(config.get(group), dict) else absent) != wanted:
            findings.refuse(f"GenAI runs Phi-3-vision with {group}.{key}={wanted!r}, not {own!r}.", TEXT_ONLY)
    shapes = _shapes(sizes_of(info))
    odd = [name for name, shape in shapes.items() if stored.get(name) != shape]
    odd += [name for name in stored if name not in shapes and not name.startswith(f"{CLIP}post_layernorm.")]
    if odd:
        cause = f"the vision part is not Phi-3-vision's: {some_of(odd)} missing, unknown or of another shape."
        findings.refuse(cause, f"use the model's own tensors, or {TEXT_ONLY}")
