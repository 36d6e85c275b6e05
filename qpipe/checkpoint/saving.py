"""Writing a safetensors file, whole or not at all."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from qpipe.checkpoint.tensors import Array, read_header
from qpipe.support.files import Json, atomic, check_version

FORMAT_VERSION = 1


def save_tensors(path: Path, tensors: dict[str, Array], facts: Json | None = None) -> None:
    # One metadata key only: safetensors writes several in an order that changes from run to run.
    metadata = {"qpipe": json.dumps({"format_version": FORMAT_VERSION, **(facts or {})}, sort_keys=True)}
    with atomic(path) as partial:
        save_file({name: np.ascontiguousarray(array) for name, array in tensors.items()}, partial, metadata)


def read_facts(path: Path) -> Json:
    """The facts that `save_tensors` stored beside the tensors."""
    return check_version(json.loads(read_header(path).metadata["qpipe"]), FORMAT_VERSION, path)
