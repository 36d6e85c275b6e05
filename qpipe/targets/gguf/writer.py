"""Writes the file, or the files, that llama.cpp loads."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from qpipe.checkpoint.tensors import Array, to_float32
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.config.schema import TargetSettings
from qpipe.errors import refusal
from qpipe.formats import Quantized
from qpipe.formats.gguf.packing import block_rows, holding_type
from qpipe.solver.store import QuantizedModel
from qpipe.support import units
from qpipe.support.files import Json
from qpipe.targets.gguf.blueprint import Entry
from qpipe.targets.gguf.container import Tensor, small_tensor, write_gguf
from qpipe.targets.gguf.general import general_keys, inherited_keys
from qpipe.targets.gguf.imatrix import IMATRIX_FILE, write_imatrix
from qpipe.targets.gguf.layout import blueprint_of
from qpipe.targets.gguf.metadata import file_type, sampling_keys
from qpipe.targets.gguf.vision import MMPROJ_FILE, projector_of
from qpipe.targets.gguf.vision.writer import write_mmproj
from qpipe.targets.gguf.vocabulary import tokenizer_keys

_FLOAT_NAMES = {"uint16": "BF16", "float16": "F16", "float32": "F32"}
_ROWS = 512


def write_build(
    model: QuantizedModel, folder: Path, settings: TargetSettings, origin: Json, saved: Callable[[Path], None]
) -> None:
    blueprint, side_files = blueprint_of(model.info), model.source.side_files
    for_images = projector_of(model.info).language_keys() if model.info.vision else {}
    keys = {f"{blueprint.architecture}.{key}": value for key, value in (blueprint.keys | for_images).items()}
    tensors = [small_tensor(name, values) for name, values in blueprint.tensors.items()]
    tensors += [
        Tensor(own.name, stored_type(model, own), own.shape, partial(_pieces, model, own)) for own in blueprint.entries
    ]
    tensors += [_global_scales(model, own) for own in blueprint.entries if stored_type(model, own) == "NVFP4"]
    in_blocks = {tensor.dtype for tensor in tensors if tensor.name.startswith("blk.")}
    keys |= {"general.file_type": file_type(in_blocks), "general.quantization_version": 2}
    keys |= sampling_keys(side_files) | tokenizer_keys(load_tokenizer(side_files), side_files, model.info.vocab_size)
    if inherited := inherited_keys(model.source):
        keys = {key: own for key, own in keys.items() if key in inherited or not key.startswith("tokenizer.")}
        keys |= inherited
    else:
        keys |= general_keys(origin, model.info, is_phi3="general.name" in keys)
    write_gguf(
        folder / "model.gguf", blueprint.architecture, keys, tensors, units.parse_size(settings.split_size or "")
    )
    if model.info.vision:
        write_mmproj(
            model, folder / MMPROJ_FILE, settings.float_vision or not model.layers, general_keys(origin, model.info)
        )
    if settings.save_imatrix:
        write_imatrix(model, folder / IMATRIX_FILE)
    for path in folder.iterdir():
        saved(path)


def _global_scales(model: QuantizedModel, entry: Entry) -> Tensor:
    """One, or one for each expert."""
    scales = [np.asarray(model.quantized(layer).zeros)[0, 0] for layer in entry.layers]
    return small_tensor(entry.name.removesuffix("weight") + "scale", np.array(scales))


def stored_type(model: QuantizedModel, entry: Entry) -> str:
    if entry.is_float32:
        return "F32"
    if entry.layers[0] not in model.layers:
        changed = model.stored(entry.sources[0])
        name = _FLOAT_NAMES[(model.source.rows(entry.sources[0]) if changed is None else changed).dtype.name]
        return "F16" if name == "BF16" and entry.gains is not None else name  # which rounds the products less
    kind = holding_type(model.format(entry.layers[0]), entry.shape[-1])
    assert kind is not None
    return kind.name.upper()


def _pieces(model: QuantizedModel, entry: Entry) -> Iterator[Array]:
    for name in entry.sources:
        source = model.tensor(name)
        order = np.arange(source.shape[0]) if entry.rows is None else entry.rows
        if entry.is_float32:
            values = source.floats(order) if isinstance(source, Quantized) else to_float32(source[order])
            yield entry.change(values) if entry.change else values
            continue
        for rows in (order[at : at + _ROWS] for at in range(0, len(order), _ROWS)):
            piece = _stored_rows(source, rows, entry)
            if entry.columns is not None:  # the plan has chosen a type with blocks of 32
                piece = piece.reshape(len(rows), len(entry.columns) // 32, -1)[:, entry.columns[::32] // 32]
            yield piece


def _stored_rows(source: Quantized | Array, rows: Array, entry: Entry) -> Array:
    """A row's gain goes into its blocks' scales, and its codes stay."""
    if entry.gains is None:
        return block_rows(source, rows) if isinstance(source, Quantized) else source[rows]
    floats = source.scales[rows] if isinstance(source, Quantized) else source[rows]
    with np.errstate(over="ignore"):
        scaled = (to_float32(floats) * entry.gains[rows, None]).astype("f4" if floats.dtype == "f4" else "f2")
    if not np.isfinite(scaled).all():
        cause = f"{entry.sources[0]} times its multiplier is too large for FP16."
        raise refusal(cause, "check the multipliers in config.json, or use another target.")
    if not isinstance(source, Quantized):
        return scaled
    return block_rows(replace(source, codes=source.codes[rows], scales=scaled), slice(None))
