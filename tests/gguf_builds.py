"""GGUF builds of tiny models."""

import json

from gguf import GGUFReader

from qpipe.targets.gguf import llama_cpp
from tests.running import Build

WIDE = {"hidden_size": 256, "intermediate_size": 512}


def gguf(model, *words, **options):
    return Build(model, "target=gguf", *words, **options)


def file_of(build):
    return llama_cpp.first_file(build.folder)


def types_of(build):
    return {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(file_of(build)).tensors}


def token_ids(path, text):
    return json.loads(llama_cpp.run("llama-tokenize", path, "-p", text, "--ids", "--no-escape")[0])


def keys_of(path):
    """Each with its type."""
    return {key: (field.contents(), field.types) for key, field in GGUFReader(path).fields.items()}


def to_bfloat16(tensors):
    tensors.update({name: own.bfloat16() for name, own in tensors.items()})
