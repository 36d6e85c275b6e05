"""Each family's graphs, with the inputs and outputs that GenAI's code for it sets and reads. Each calls the class."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qpipe.model.stateful import logits
from qpipe.model.tracing import IDS, Input, Program
from qpipe.support.files import Json
from qpipe.targets.openvino.vision import muse
from qpipe.targets.openvino.vision.runs import OneRun

Programs = dict[str, Program]  # by the part of their file's name
_FEATURES = ("last_hidden_state",)
_PATCHES = 16  # in a sample


def programs_of(model: Any, settings: Json) -> Programs:
    """`settings` are the image processor's."""
    families = {"llava": _llava, "gemma3": _gemma3, "gemma4": _gemma4, "muse_glimmer": _muse}
    family: Callable[[Any, Json], Programs] = families.get(model.config.model_type, _qwen)
    embeddings = Program(lambda own, ids: own.get_input_embeddings()(ids), {"input": IDS}, ("inputs_embeds",))
    return {"text_embeddings": embeddings, **family(model, settings)}


def _language(model: Any, function: Callable[..., Tensor] = logits, positions: Input = IDS, **inputs: Input) -> Program:
    tokens = Input((*IDS.sample, model.config.text_config.hidden_size), IDS.free)
    return Program(function, {"inputs_embeds": tokens, "position_ids": positions, **inputs}, ("logits",))


def _whole_image(model: Any, features: Callable[[Any], Tensor]) -> Program:
    side = model.config.vision_config.image_size
    pixels = {"pixel_values": Input((1, 3, side, side))}
    return Program(lambda own, given: features(own.model.get_image_features(given).pooler_output), pixels, _FEATURES)


def _llava(model: Any, _: Any) -> Programs:
    return {"language": _language(model), "vision_embeddings": _whole_image(model, torch.stack)}


def _gemma3(model: Any, _: Any) -> Programs:
    """Token types are for the graph's own masks."""
    language = _language(model, lambda own, tokens, positions, _: logits(own, tokens, positions), token_type_ids=IDS)
    return {"language": language, "vision_embeddings": _whole_image(model, torch.clone)}


def _gemma4(model: Any, settings: Json) -> Programs:
    text, count = model.config.text_config, settings["max_soft_tokens"] * settings["pooling_kernel_size"] ** 2
    per_layer = Input((*IDS.sample, text.num_hidden_layers, text.hidden_size_per_layer_input or 0), IDS.free)
    others = {"per_layer_inputs": per_layer} if text.hidden_size_per_layer_input else {}
    others |= {"token_type_ids": IDS} if text.use_bidirectional_attention == "vision" else {}

    def language(own: Any, tokens: Tensor, positions: Tensor, *given: Tensor) -> Tensor:
        return logits(own, tokens, positions, **{"per_layer_inputs": given[0]} if "per_layer_inputs" in others else {})

    def features(own: Any, pixels: Tensor, places: Tensor) -> Tensor:
        return own.model.embed_vision(own.model.vision_tower(pixels, places).last_hidden_state)

    def tables(own: Any, ids: Tensor) -> Tensor:
        image, video, audio = own.model.get_placeholder_mask(ids)
        return own.model.language_model.get_per_layer_inputs(ids.masked_fill(image | video | audio, text.pad_token_id))

    pixels = Input((1, count, 3 * settings["patch_size"] ** 2))
    patches = {"pixel_values": pixels, "image_position_ids": Input((1, count, 2), dtype=torch.long)}
    found = {
        "language": _language(model, language, IDS, **others),
        "vision_embeddings": Program(features, patches, _FEATURES),
    }
    if "per_layer_inputs" in others:
        found["text_embeddings_per_layer"] = Program(tables, {"input_ids": IDS}, ("per_layer_inputs",))
    return found


def _muse(model: Any, _: Any) -> Programs:
    width = model.model.vision_tower.patch_embedder.patch_embedding.in_features
    inputs = {"pixel_values": Input((_PATCHES, width), (0,)), "image_grid_thw": Input((1, 3), dtype=torch.long)}
    return {"language": _language(model), "vision_embeddings": Program(muse.features, inputs, _FEATURES)}


def _qwen(model: Any, _: Any) -> Programs:
    tower, width = model.model.visual, model.config.text_config.hidden_size
    patch, deep = tower.patch_embed, len(getattr(tower, "deepstack_visual_indexes", ()))
    pixels = Input((_PATCHES, patch.in_channels * patch.temporal_patch_size * patch.patch_size**2), (0,))
    seen = Input((1, _PATCHES, _PATCHES), (1, 2))
    merged = {
        "hidden_states": Input((_PATCHES, patch.embed_dim), (0,)),
        "rotary_pos_emb": Input((_PATCHES, patch.embed_dim // tower.config.num_heads // 2), (0,)),
        "attention_mask": seen,
    }
    if hasattr(tower, "fullatt_block_indexes"):
        order = Input((_PATCHES // tower.spatial_merge_unit,), (0,), torch.long)
        merged |= {"window_attention_mask": seen, "window_index": order}
    axes = 4 if model.config.model_type.startswith("qwen3_5") else 3
    language = _language(model, positions=Input((axes, *IDS.sample), (1, 2), torch.long))
    found = {
        "language": language,
        "vision_embeddings": Program(lambda _, given: patch(given), {"hidden_states": pixels}, _FEATURES),
        "vision_embeddings_merger": Program(_merger, merged, _FEATURES),
    }
    if hasattr(tower, "pos_embed"):
        corners = {"input": Input((4, _PATCHES), (1,), torch.long)}
        found["vision_embeddings_pos"] = Program(lambda _, ids: tower.pos_embed(ids), corners, _FEATURES)
    if deep:
        features = {"visual_pos_masks": replace(IDS, dtype=torch.bool)}
        features["deepstack_visual_embeds"] = Input((deep, _PATCHES, width), (1,))
        found["language"] = Program(_with_deepstack, language.inputs | features, language.outputs)
        found["vision_embeddings_merger"] = Program(_merger, merged, (*_FEATURES, "deepstack_feature_lists"))
    return found


def _merger(model: Any, hidden: Tensor, angles: Tensor, mask: Tensor, *windows: Tensor) -> Any:
    """The tower, from its blocks on. Qwen2.5-VL's has `windows`: their mask, and the order that makes each a run."""
    tower, deep = model.model.visual, []
    if windows:
        hidden, angles = (
            tower.permute_input_for_window_attn(own, windows[1], own.shape[0]) for own in (hidden, angles)
        )
    angles = torch.cat([angles, angles], -1)
    waves, bounds = (angles.cos(), angles.sin()), OneRun(hidden.shape[0])
    for index, block in enumerate(tower.blocks):
        added = windows[0] if windows and index not in tower.fullatt_block_indexes else mask
        hidden = block(hidden, cu_seqlens=bounds, position_embeddings=waves, added_mask=added[None])
        if index in getattr(tower, "deepstack_visual_indexes", ()):
            deep.append(tower.deepstack_merger_list[tower.deepstack_visual_indexes.index(index)](hidden))
    merged = tower.merger(hidden)
    if windows:
        return merged[windows[1].argsort()]
    return (merged, torch.stack(deep)) if deep else merged


def _with_deepstack(model: Any, tokens: Tensor, positions: Tensor, is_image: Tensor, features: Tensor) -> Tensor:
    """Qwen3-VL adds further features to an image's tokens after each of its first blocks."""
    flat = is_image.reshape(-1)  # the paged mode has these on another axis than the tokens
    rows = (flat.long().cumsum(0) - 1).clamp(min=0)

    def add(own: Tensor, _block: Any, _args: Any, hidden: Tensor) -> Tensor:
        return (hidden.flatten(0, 1) + own.index_select(0, rows) * flat[:, None]).view_as(hidden)

    with ExitStack() as hooks:
        for block, own in zip(model.model.language_model.layers, features.unbind(), strict=False):
            hooks.enter_context(block.register_forward_hook(partial(add, own)))
        return logits(model, tokens, positions)
