"""The picture of an image prompt, in a size that nothing resamples; and the inputs that a model gets for it."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from qpipe.checkpoint.processor import load_image_processor
from qpipe.model.source import SourceModel
from qpipe.support.files import Json
from qpipe.targets.image_prompt import draw, model_inputs
from qpipe.targets.openvino.vision import type_of
from qpipe.targets.openvino.vision.phi3_layout import PHI3, SIDE
from qpipe.targets.openvino.vision.settings import DEFAULTS, with_defaults

Prepared = tuple[Image.Image, Json]
_MUSE_SQUARES = (18, 14)  # of patches, across and down: more than one window of the tower


def prepared(source: SourceModel) -> Prepared:
    if (kind := type_of(source.info)) not in DEFAULTS:
        return _by_processor(load_image_processor(source.side_files))
    return (_in_crops if kind == PHI3 else _in_patches)(with_defaults(kind, source.info.vision["processor"]))


def _by_processor(processor: Any) -> Prepared:
    found = processor([draw(448, 448)], return_tensors="pt")
    if "image_grid_thw" in found:
        height, width = (found["image_grid_thw"][0, 1:] * processor.patch_size).tolist()
    elif "image_position_ids" in found:
        width, height = ((found["image_position_ids"][0].amax(0) + 1) * processor.patch_size).tolist()
    else:
        height, width = found["pixel_values"].shape[-2:]
    picture = draw(width, height)
    return picture, model_inputs(processor([picture], return_tensors="pt"))


def _tiles(picture: Image.Image, side: int, settings: Json) -> Tensor:
    """[tiles, 3, side, side], row by row."""
    mean, deviation = (torch.tensor(settings[key], dtype=torch.float32) for key in ("image_mean", "image_std"))
    pixels = (torch.from_numpy(np.array(picture)) / 255 - mean) / deviation
    return pixels.reshape(-1, side, picture.width // side, side, 3).permute(0, 2, 4, 1, 3).flatten(0, 1)


def _in_crops(settings: Json) -> Prepared:
    """Phi-3-vision also sees the whole picture in one crop's size. This one is that view, with larger pixels."""
    view, columns = draw(SIDE, SIDE), math.isqrt(settings["num_crops"])
    picture = view.resize((columns * SIDE,) * 2, Image.Resampling.NEAREST)
    return picture, {"crops": torch.cat([_tiles(own, SIDE, settings) for own in (view, picture)]), "columns": columns}


def _in_patches(settings: Json) -> Prepared:
    """Muse Glimmer takes a picture as a few equal frames."""
    side, merge, most = settings["patch_size"], settings["merge_size"], settings["max_image_tokens"]
    down = min(_MUSE_SQUARES[1], math.isqrt(most))
    columns, rows = merge * min(_MUSE_SQUARES[0], most // down), merge * down
    picture = draw(side * columns, side * rows)
    pixels = _tiles(picture, side, settings).flatten(1).repeat(1, settings["temporal_patch_size"])
    return picture, {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, rows, columns]])}
