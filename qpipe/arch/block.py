"""One block of any family in torch, computed from the spec. Its inputs are one window: [tokens, hidden]."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from qpipe.arch.attention import Attention
from qpipe.arch.linear import Linear
from qpipe.arch.spec import ModelSpec, Module
from qpipe.arch.wiring import Branch, Step

Function = Callable[[Tensor], Tensor]
Load = Callable[[str], Tensor]

ACTIVATIONS: dict[str, Function] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def make_norm(spec: ModelSpec, module: Module, load: Load) -> Function:
    gain, eps = load(module.weight), spec.norm_eps
    if spec.norm == "layer":
        return partial(functional.layer_norm, normalized_shape=gain.shape, weight=gain, bias=load(module.bias), eps=eps)
    return lambda hidden: gain * (hidden * (hidden.square().mean(-1, keepdim=True) + eps).rsqrt())


class Block:
    def __init__(self, spec: ModelSpec, index: int, load: Load, length: int, device: torch.device | str) -> None:
        self._spec, self.steps, modules = spec, spec.steps(index), spec.block(index)
        self.attention = Attention(spec, spec.layers[index], length, device)
        self.norms = {role: make_norm(spec, module, load) for role, module in modules.items() if not module.is_matrix}
        self.linears = {
            role: Linear(load(module.weight), load(module.bias) if module.has_bias else None)
            for role, module in modules.items()
            if module.is_matrix
        }

    def __call__(self, hidden: Tensor) -> Tensor:
        for step in self.steps:
            hidden = hidden + self.change(step, hidden)
        return hidden

    def change(self, step: Step, hidden: Tensor) -> Tensor:
        """What a step adds to the stream."""
        first, *rest = (self._branch(branch, self.norms[branch.norm](hidden)) for branch in step)
        return sum(rest, first)

    def inner(self, branch: Branch, normed: Tensor) -> Tensor:
        """The inputs of a branch's writer."""
        parts = tuple(self.linears[role](normed) for role in branch.readers)
        if branch.attends:
            parts = self.attention.split(parts[0]) if len(parts) == 1 else parts
            query, key, value = (part.unflatten(1, (-1, self._spec.head_dim)) for part in parts)
            return self.attention(self._normed("query_norm", query), self._normed("key_norm", key), value)
        parts = parts[0].chunk(2, 1) if branch.readers == ("gate_up",) else parts
        active = ACTIVATIONS[self._spec.activation](parts[0])
        return active * parts[1] if len(parts) == 2 else active

    def write(self, branch: Branch, inner: Tensor) -> Tensor:
        return self._normed(branch.post_norm, self.linears[branch.writer](inner))

    def routing(self, normed: Tensor) -> Tensor:
        """[tokens, experts]: each expert's share of a token, zero where it is not picked."""
        chances = self.linears["router"](normed).softmax(1)
        shares, picked = chances.topk(self._spec.experts_per_token)
        shares = shares / shares.sum(1, keepdim=True) if self._spec.normed_routing else shares
        return torch.zeros_like(chances).scatter(1, picked, shares)

    def _branch(self, branch: Branch, normed: Tensor) -> Tensor:
        if not branch.experts:
            return self.write(branch, self.inner(branch, normed))
        total = torch.zeros_like(normed)
        for expert, shares in zip(branch.experts, self.routing(normed).T, strict=True):
            if len(tokens := shares.nonzero()[:, 0]):
                total.index_add_(0, tokens, self._branch(expert, normed[tokens]) * shares[tokens, None])
        return self._normed(branch.post_norm, total)

    def _normed(self, role: str | None, values: Tensor) -> Tensor:
        return self.norms[role](values) if role in self.norms else values
