"""Checkpoints that torch.save wrote."""

import json
import os
import zipfile
from pathlib import Path

import pytest
import torch

from tests.models import read_tensors
from tests.running import RTN, Build, hashes, plan_of, refused

NAME = "pytorch_model.bin"


def pickled(folder, zipped=True, change=lambda tensors: tensors):
    tensors = read_tensors(folder)
    for path in folder.glob("model*"):
        path.unlink()
    torch.save(change(tensors), folder / NAME, _use_new_zipfile_serialization=zipped)
    return tensors


def as_views(tensors):
    """Transposed in memory, or slices of one storage, or parameters."""
    names = [name for name in tensors if "proj" in name]
    views = {name: tensors[name].T.contiguous().T for name in names[:3]}
    flat = torch.cat([tensors[name].flatten() for name in names[3:]]).split([tensors[n].numel() for n in names[3:]])
    views |= {name: values.view(tensors[name].shape) for name, values in zip(names[3:], flat, strict=True)}
    return {name: torch.nn.Parameter(tensor) for name, tensor in tensors.items()} | views


@pytest.mark.parametrize("zipped", [True, False])
def test_the_same_build_as_from_safetensors(model, tiny, zipped):
    pickled(model, zipped, as_views)
    for words in (("quant=none",), (RTN,)):
        assert Build(model, *words).weights == Build(tiny, *words).weights


def test_shards(model, tiny):
    tensors = pickled(model)
    (model / NAME).unlink()
    files = {name: f"pytorch_model-0000{number % 2 + 1}-of-00002.bin" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in tensors if files[name] == file}, model / file)
    (model / f"{NAME}.index.json").write_text(json.dumps({"weight_map": files}))
    assert hashes(Build(model, RTN).root / "quantize") == hashes(Build(tiny, RTN).root / "quantize")


def test_safetensors_win(model):
    (model / NAME).write_bytes(b"old")
    assert NAME not in plan_of(model).weight_files


class Custom:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_custom_class_is_refused_and_not_run(model, zipped):
    pickled(model, zipped, lambda tensors: tensors | {"extra": Custom()})
    assert "mkdir, which is not run" in refused(model)
    assert not Path("ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("keep", [-30, 700, 1, 0])
def test_truncated(model, zipped, keep):
    pickled(model, zipped)
    (model / NAME).write_bytes((model / NAME).read_bytes()[:keep])
    assert f"{NAME} is truncated" in refused(model)


def test_a_training_checkpoint(model):
    pickled(model, change=lambda tensors: {"state_dict": tensors, "epoch": 3})
    assert "not a plain state dict: it holds 'state_dict'" in refused(model)


def test_a_recompressed_archive(model):
    pickled(model)
    with zipfile.ZipFile(model / NAME) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(model / NAME, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    assert "is compressed" in refused(model)
