"""The forward pass, one block at a time, through transformers' own decoder layers.

Everything runs in float32 whatever the stored type: every CPU has it, and BF16 activations cannot overflow it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from qpipe.arch.linear import linear, use_fast_linears
from qpipe.arch.model import FloatModel
from qpipe.arch.spec import Sublayer
from qpipe.checkpoint.tensors import Array
from qpipe.errors import one_line, refusal
from qpipe.support.files import read_json

_HEAD_ROWS = 8192
_NOT_MATHS = ("model_type", "architectures", "auto_map", "dtype", "torch_dtype", "layer_types", "attn_implementation")


class Weights(Protocol):
    def floats(self, name: str, rows: Array | slice = ...) -> Array: ...


class Stream:
    """A model on the meta device. Only the block in use holds weights, taken from `weights`."""

    def __init__(self, source: FloatModel, weights: Weights | None = None, device: torch.device | str = "cpu") -> None:
        self.spec, self.weights, self.device = source.spec, weights or source, device
        stored = read_json(source.side_files / "config.json")
        # Token ids take no part in the maths, and transformers rejects some that checkpoints have.
        kept = {key: value for key, value in stored.items() if key not in _NOT_MATHS and not key.endswith("_token_id")}
        try:
            self._config = AutoConfig.for_model(self.spec.transformers_type, **kept)
            with torch.device("meta"):
                self._model = AutoModelForCausalLM.from_config(self._config, attn_implementation="sdpa").eval()
        except Exception as error:
            raise refusal(f"transformers rejects config.json: {one_line(error)}", "correct the file.") from None
        use_fast_linears(self._model.requires_grad_(False))

    def embed(self, tokens: Array) -> Tensor:
        """[windows, length] -> [windows, length, hidden]"""
        rows = self.weights.floats(self.spec.embedding.weight, tokens.reshape(-1))
        return torch.from_numpy(rows).reshape(*tokens.shape, -1)

    @contextmanager
    def block(self, index: int, length: int) -> Iterator["Block"]:
        with self.filled(self.spec.block_name(index)) as layer:
            rotary = type(self._model.get_submodule(self.spec.names.rotary))(self._config)
            yield Block(layer, self.spec.names.modules, rotary, length, self.spec.windows[index])

    @torch.no_grad()
    def final_norm(self, hidden: Tensor) -> Tensor:
        with self.filled(self.spec.final_norm.name) as norm:
            return norm(hidden)

    def logits(self, normed: Tensor) -> Tensor:
        """[length, hidden] -> [length, vocab], with a slice of the head in memory at a time."""
        logits = torch.empty(len(normed), self.spec.vocab_size)
        for start in range(0, self.spec.vocab_size, _HEAD_ROWS):
            rows = slice(start, start + _HEAD_ROWS)
            logits[:, rows] = linear(normed, torch.from_numpy(self.weights.floats(self.spec.head.weight, rows)))
        return logits

    @contextmanager
    def filled(self, name: str) -> Iterator[nn.Module]:
        module = self._model.get_submodule(name)
        empty = module.state_dict()
        module.load_state_dict(
            {key: torch.from_numpy(self.weights.floats(f"{name}.{key}")).to(self.device) for key in empty}, assign=True
        )
        try:
            yield module
        finally:
            module.load_state_dict(empty, assign=True)


class Block:
    """One decoder layer with its own mask and positions. It keeps no KV cache, so calls are independent."""

    def __init__(
        self, layer: nn.Module, names: dict[str, str], rotary: nn.Module, length: int, window: int | None
    ) -> None:
        self.layer, self._names = layer, names
        self.roles: dict[str, Any] = {role: layer.get_submodule(name) for role, name in names.items()}
        positions, device = torch.arange(length), next(layer.parameters()).device
        angles = tuple(part.to(device) for part in rotary(torch.zeros(1), positions[None]))
        mask = None  # plain causal
        if window is not None and window < length:
            behind = positions[:, None] - positions[None, :]
            mask = ((behind >= 0) & (behind < window))[None, None].to(device)
        self._mask, self._angles = mask, angles

    def _context(self, length: int) -> dict[str, Any]:
        """For the first part of a window."""
        mask = None if self._mask is None else self._mask[..., :length, :length]
        return {"attention_mask": mask, "position_embeddings": tuple(part[:, :length] for part in self._angles)}

    def __call__(self, hidden: Tensor) -> Tensor:
        """[length, hidden] -> [length, hidden]"""
        return self.layer(hidden[None], **self._context(len(hidden)), use_cache=False)[0]

    @contextmanager
    def inside(self, sublayer: Sublayer) -> Iterator[Callable[[Tensor], Tensor]]:
        """A function from a window of the stream to the inputs of the sublayer's writer."""
        path, _, name = self._names[sublayer.writer].rpartition(".")
        module, norm = self.layer.get_submodule(path), self.roles[sublayer.norm]

        def until_writer(hidden: Tensor) -> Tensor:
            normed, context = norm(hidden[None]), self._context(len(hidden))
            return (module(normed, **context)[0] if "query" in sublayer.readers else module(normed))[0]

        setattr(module, name, nn.Identity())
        try:
            yield until_writer
        finally:
            setattr(module, name, self.roles[sublayer.writer])
