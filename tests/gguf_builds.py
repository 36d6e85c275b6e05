"""GGUF builds of tiny models."""

import json

from gguf import GGUFReader

from qpipe.plan.budget import fixed_bytes
from qpipe.targets.gguf import llama_cpp
from tests.running import Build

WIDE = {"hidden_size": 256, "intermediate_size": 512}


def gguf(model, *words, **options):
    return Build(model, "target=gguf", *words, **options)


def file_of(build):
    return llama_cpp.first_file(build.folder)


def types_of(build):
    return {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(file_of(build)).tensors}


def assert_size_is_foreseen(build):
    """Of an unquantized build: what `quant.max_size` keeps for the floats and the rest is enough, and little more."""
    plan, path, layout = build.plan, file_of(build), build.plan.target.layout
    other = layout.other_bytes(plan.info, [plan.source.folder / name for name in plan.source.side_files])
    floats = sum(own.n_bytes for own in GGUFReader(path).tensors)
    assert path.stat().st_size - floats <= other
    spare = fixed_bytes(plan.reading.model, layout, set()) - floats
    assert abs(spare) <= 1000, spare  # the small tensors that the config gives are among the other bytes


def token_ids(path, text):
    return json.loads(llama_cpp.run("llama-tokenize", path, "-p", text, "--ids", "--no-escape")[0])


def keys_of(path):
    """Each with its type."""
    return {key: (field.contents(), field.types) for key, field in GGUFReader(path).fields.items()}


def to_bfloat16(tensors):
    tensors.update({name: own.bfloat16() for name, own in tensors.items()})
