"""Pins the source: a manifest and the side files. The weights are checked, not copied."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from qpipe.arch.model import MANIFEST, FloatModel
from qpipe.checkpoint.scan import largest_magnitude
from qpipe.checkpoint.source import SIDE_FILES
from qpipe.checkpoint.tensors import to_float32
from qpipe.errors import refusal, some_of
from qpipe.stages import Stage
from qpipe.support.files import write_json
from qpipe.support.progress import track

_ROWS = 4096


def run(stage: Stage) -> None:
    write_json(stage.out / MANIFEST, stage.inputs["manifest"])
    model = FloatModel(stage.out, stage.source)
    for name in set(SIDE_FILES) & set(model.hashes):
        shutil.copyfile(stage.source / name, stage.out / name)
    _check_finite(model, stage.threads)
    _check_tied(model)


def _check_finite(model: FloatModel, threads: int) -> None:
    names = list(model.tensor_map.used)
    with ThreadPoolExecutor(threads) as pool:
        peaks = list(track(pool.map(lambda name: largest_magnitude(model.raw(name)), names), "load", len(names)))
    if broken := [name for name, peak in zip(names, peaks, strict=True) if not math.isfinite(peak)]:
        raise refusal(f"the source has NaN or infinite values in {some_of(broken)}.", "use an undamaged checkpoint.")


def _check_tied(model: FloatModel) -> None:
    if model.tensor_map.tied_copy is None:
        return
    embedding, head = model.raw(model.spec.embedding.weight), model.mapped(model.tensor_map.tied_copy)
    for at in range(0, len(head), _ROWS):
        if not np.array_equal(to_float32(embedding[at : at + _ROWS]), to_float32(head[at : at + _ROWS])):
            cause = f"config.json ties the head to the embedding, but {model.spec.names.head}.weight differs from it."
            raise refusal(cause, "set tie_word_embeddings to false in config.json to use the stored head.")
