"""Checks a mapping: the streaming pass against the model's own class, on the checkpoint's real weights.

The class is built without weights, and each module holds its own only while it runs. Both passes see a small part of
the vocabulary, so the embedding and the head cost nothing.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from qpipe.arch.model import FloatModel
from qpipe.arch.naming import renamed, stacks
from qpipe.arch.stream import Stream
from qpipe.checkpoint.tensors import Array
from qpipe.errors import one_line, refusal
from qpipe.support.files import write_json

TOKENS = 128
MAX_DEVIATION = 0.002  # of the logits' spread
_NOT_MATHS = ("model_type", "architectures", "auto_map", "dtype", "torch_dtype", "attn_implementation")


@dataclass(frozen=True)
class Comparison:
    passed: bool
    detail: str


@torch.no_grad()
def compare_maths(model: FloatModel, remote_code: Path | None = None) -> Comparison | None:
    """None where no class computes the model. `remote_code` is a folder whose code the user has chosen to trust."""
    spec, random = model.spec, np.random.default_rng(0)
    own_type = model.config.get("model_type")
    kind = own_type if isinstance(own_type, str) and own_type in CONFIG_MAPPING else spec.transformers_type
    if not remote_code and not (kind and spec.transformers_type):
        return None
    words = np.sort(random.choice(spec.vocab_size, min(TOKENS, spec.vocab_size), replace=False))
    picks = random.integers(len(words), size=min(TOKENS, spec.max_positions))
    name = "the checkpoint's own code" if remote_code else f"transformers' {kind}"
    try:
        with without_weights():
            theirs = _remote(remote_code) if remote_code else _native(model, str(kind))
        _fill_on_demand(theirs.eval(), model, words)
        expected = theirs(input_ids=torch.tensor(picks)[None], use_cache=False)[0][0]
    except Exception as error:  # any code can raise anything
        fix = "remove model.trust_remote_code." if remote_code else "correct config.json, or the mapping."
        raise refusal(f"{name} cannot run this model: {type(error).__name__}: {one_line(error)}", fix) from None
    stream = Stream(model)
    hidden = stream.embed(words[picks][None])[0]
    for index in range(spec.num_layers):
        with stream.block(index, len(hidden)) as block:
            hidden = block(hidden)
    misses = (stream.logits_of(stream.final_norm(hidden), words) - expected).square().mean(1).sqrt()
    # A mixture's near ties can fall either way, and each moves its own token a lot.
    miss = float((misses.median() if spec.num_experts else misses.max()) / expected.std(1).mean().clamp(min=1e-30))
    detail = f"the mapping {spec.family} is off {name} by {miss:.2g} of the logits' spread (limit {MAX_DEVIATION})"
    return Comparison(miss <= MAX_DEVIATION or not bool(expected.isfinite().all()), detail)


def _native(model: FloatModel, kind: str) -> Any:
    # Token ids take no part in the maths, and transformers rejects some that checkpoints have.
    kept = {
        key: value for key, value in model.config.items() if key not in _NOT_MATHS and not key.endswith("_token_id")
    }
    kept |= {"model_type": kind, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    with tempfile.TemporaryDirectory() as folder:  # from a file, transformers picks the class as it does for users
        write_json(Path(folder) / "config.json", kept)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)


def _remote(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    return AutoModelForCausalLM.from_config(config, trust_remote_code=True, dtype=torch.float32)


@contextmanager
def without_weights() -> Iterator[None]:
    """Parameters go to the meta device. Buffers stay real: the class computes them."""

    def emptied(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied):  # type: ignore[arg-type]
        yield


def _fill_on_demand(theirs: Any, model: FloatModel, words: Array) -> None:
    spec, stacked = model.spec, stacks(model.spec)

    def tensor(name: str, key: str, module: nn.Module) -> Tensor:
        own = renamed(spec, f"{name}.{key}")
        table = {spec.embedding.name: spec.embedding, spec.ends["head"].name: spec.head}.get(own.rpartition(".")[0])
        if table:
            return torch.from_numpy(model.merged(f"{table.name}.{key}", words))
        if own not in stacked:
            values = torch.from_numpy(model.merged(own))
            return values.t() if isinstance(module, Conv1D) else values
        experts = torch.empty(getattr(module, key).shape)
        for expert, weights in zip(experts, stacked[own], strict=True):
            np.concatenate([model.merged(weight) for weight in weights], out=expert.numpy())
        return experts

    def fill(name: str, module: nn.Module, _: Any) -> None:
        module._parameters.update({key: nn.Parameter(tensor(name, key, module), False) for key in empty[name]})

    def release(name: str, module: nn.Module, *_: Any) -> None:
        module._parameters.update(empty[name])

    empty = {name: dict(module.named_parameters(recurse=False)) for name, module in theirs.named_modules()}
    for name, module in theirs.named_modules():
        if isinstance(module, nn.Embedding):
            module.padding_idx = None  # it is past the few rows
        module.register_forward_pre_hook(partial(fill, name))
        module.register_forward_hook(partial(release, name))
