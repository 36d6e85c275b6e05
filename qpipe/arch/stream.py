"""The forward pass, one block at a time, through transformers' own decoder layers.

Everything runs in float32 whatever the stored type: every CPU has it, and BF16 activations cannot overflow it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from qpipe.arch.linear import linear, use_fast_linears
from qpipe.arch.model import FloatModel
from qpipe.checkpoint.tensors import Array
from qpipe.errors import one_line, refusal
from qpipe.support.files import read_json

_HEAD_ROWS = 8192
_NOT_MATHS = ("model_type", "architectures", "auto_map", "dtype", "torch_dtype", "layer_types", "attn_implementation")


class Weights(Protocol):
    def floats(self, name: str, rows: Array | slice = ...) -> Array: ...


class Stream:
    """A model on the meta device. Only the block in use holds weights, taken from `weights`."""

    def __init__(self, source: FloatModel, weights: Weights | None = None) -> None:
        self.spec, self.weights = source.spec, weights or source
        stored = read_json(source.side_files / "config.json")
        # Token ids take no part in the maths, and transformers rejects some that checkpoints have.
        kept = {key: value for key, value in stored.items() if key not in _NOT_MATHS and not key.endswith("_token_id")}
        try:
            self._config = AutoConfig.for_model(self.spec.transformers_type, **kept)
            with torch.device("meta"):
                self._model = AutoModelForCausalLM.from_config(self._config, attn_implementation="sdpa").eval()
        except Exception as error:
            raise refusal(f"transformers rejects config.json: {one_line(error)}", "correct the file.") from None
        use_fast_linears(self._model)

    def embed(self, tokens: Array) -> Tensor:
        """[windows, length] -> [windows, length, hidden]"""
        rows = self.weights.floats(self.spec.embedding.weight, tokens.reshape(-1))
        return torch.from_numpy(rows).reshape(*tokens.shape, -1)

    @contextmanager
    def block(self, index: int, length: int) -> Iterator["Block"]:
        with self._filled(self.spec.block_name(index)) as layer:
            rotary = type(self._model.get_submodule(self.spec.names.rotary))(self._config)
            roles = {role: layer.get_submodule(name) for role, name in self.spec.names.modules.items()}
            yield Block(layer, roles, rotary, length, self.spec.windows[index])

    @torch.no_grad()
    def final_norm(self, hidden: Tensor) -> Tensor:
        with self._filled(self.spec.final_norm.name) as norm:
            return norm(hidden)

    def logits(self, normed: Tensor) -> Tensor:
        """[length, hidden] -> [length, vocab], with a slice of the head in memory at a time."""
        logits = torch.empty(len(normed), self.spec.vocab_size)
        for start in range(0, self.spec.vocab_size, _HEAD_ROWS):
            rows = slice(start, start + _HEAD_ROWS)
            logits[:, rows] = linear(normed, torch.from_numpy(self.weights.floats(self.spec.head.weight, rows)))
        return logits

    @contextmanager
    def _filled(self, name: str) -> Iterator[nn.Module]:
        module = self._model.get_submodule(name)
        empty = module.state_dict()
        module.load_state_dict(
            {key: torch.from_numpy(self.weights.floats(f"{name}.{key}")) for key in empty}, assign=True
        )
        try:
            yield module
        finally:
            module.load_state_dict(empty, assign=True)


class Block:
    """One decoder layer with its own mask and positions. It keeps no KV cache, so calls are independent."""

    def __init__(
        self, layer: nn.Module, roles: dict[str, nn.Module], rotary: nn.Module, length: int, window: int | None
    ) -> None:
        self.layer, self.roles = layer, roles
        positions = torch.arange(length)
        self._angles = rotary(torch.zeros(1), positions[None])
        self._mask = None  # plain causal
        if window is not None and window < length:
            behind = positions[:, None] - positions[None, :]
            self._mask = ((behind >= 0) & (behind < window))[None, None]

    @torch.no_grad()
    def __call__(self, hidden: Tensor) -> Tensor:
        """[length, hidden] -> [length, hidden]"""
        return self.layer(hidden[None], attention_mask=self._mask, position_embeddings=self._angles, use_cache=False)[0]
