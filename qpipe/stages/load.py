"""Pins the source: a manifest and the side files. No weight is copied."""

import shutil

import numpy as np

from qpipe.arch.model import MANIFEST, FloatModel
from qpipe.checkpoint.source import SIDE_FILES
from qpipe.checkpoint.tensors import to_float32
from qpipe.checkpoint.tokenizer import check_against_remote
from qpipe.errors import refusal
from qpipe.stages import Stage
from qpipe.support.files import write_json

_ROWS = 4096


def run(stage: Stage) -> None:
    write_json(stage.out / MANIFEST, stage.inputs["manifest"])
    model = FloatModel(stage.out, stage.source)
    for name in set(SIDE_FILES) & set(model.hashes):
        shutil.copyfile(stage.source / name, stage.out / name)
    _check_tied(model)
    if stage.inputs["check"]:
        _check_mapping(model, stage.inputs["check"] == "remote")


def _check_mapping(model: FloatModel, trusted: bool) -> None:
    """One that qpipe's tests have not seen is checked now, not after the solver's hours."""
    from qpipe.arch.oracle import compare_maths

    found = compare_maths(model, model.folder if trusted else None)
    if found and not found.passed:
        fix = "the model has other maths: describe them in a mapping (docs/new-family.md), if its properties can."
        raise refusal(f"{found.detail}.", fix)
    if trusted:
        check_against_remote(model.folder)


def _check_tied(model: FloatModel) -> None:
    if model.tensor_map.tied_copy is None:
        return
    embedding, head = (
        model.view(model.tensor_map.used[model.spec.embedding.weight]),
        model.view(model.tensor_map.tied_copy),
    )
    for at in range(0, len(head), _ROWS):
        if not np.array_equal(to_float32(embedding[at : at + _ROWS]), to_float32(head[at : at + _ROWS])):
            cause = f"config.json ties the head to the embedding, but {model.spec.ends['head'].weight} differs from it."
            raise refusal(cause, "set tie_word_embeddings to false in config.json to use the stored head.")
