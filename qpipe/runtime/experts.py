"""A mixture's stacks of experts, as one layer for each matrix of each expert."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from qpipe.errors import refusal
from qpipe.model import compat
from qpipe.model.lazy import lazy


@dataclass
class _Stack:
    """Follows `lazy.Backing`: a parameter as the layers that are fused in each of its experts."""

    name: str
    shape: tuple[int, ...]
    experts: list[list[Any]]
    alternate: bool
    is_stack: bool = True

    def matmul(self, inputs: Tensor, expert: int | None, transposed: bool, bias: Tensor | None) -> Tensor:
        parts = [layer(inputs) for layer in self.experts[expert or 0]]
        outputs = parts[0] if len(parts) == 1 else torch.stack(parts, -1 if self.alternate else -2).flatten(-2)
        return outputs if bias is None else outputs + bias

    def values(self, expert: int | None) -> Tensor:
        cause = f"the model's code takes {self.name} whole, and its experts are packed one by one."
        raise refusal(cause, "load the checkpoint with transformers.")

    def rows(self, ids: Tensor) -> Tensor:
        return self.values(None)[ids]


def unstack_experts(model: nn.Module, stack: str, experts: list[dict[str, nn.Module]], alternate: bool) -> None:
    """The class's own code goes on indexing and multiplying its stack, and these layers do the work."""
    owner, _, key = stack.rpartition(".")
    module, shape = model.get_submodule(owner), tuple(model.get_parameter(stack).shape)
    compat.set_parameter(module, key, None)
    for number, layers in enumerate(experts):
        if not hasattr(module, str(number)):
            module.add_module(str(number), nn.ModuleDict())
        getattr(module, str(number)).update(layers)
    stacks = vars(module).setdefault("packed_stacks", {})
    stacks[key] = _Stack(stack, shape, [list(own.values()) for own in experts], alternate)
    base: type = type(module)
    module.__class__ = _with_stand_in(base, key)


@cache
def _with_stand_in(base: Any, key: str) -> Any:
    """A property follows the module through a copy or a move, as a tensor that it held would not."""

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if not keywords and len(arguments) == 3 and _is_recorded(arguments[0]) and _is_usual(self):
            return _routed(self, *arguments)
        return base.forward(self, *arguments, **keywords)

    members = {key: property(partial(_stand_in, key=key)), "forward": forward, "__module__": base.__module__}
    return type(base.__name__, (base,), members)


def _stand_in(module: Any, key: str) -> Tensor:
    stack = module.packed_stacks[key]
    first = stack.experts[0][0].weight
    return lazy(stack, stack.shape, first.dtype, first.device)


def _is_recorded(hidden: Tensor) -> bool:
    return torch.compiler.is_compiling() or (hidden.is_cuda and torch.cuda.is_current_stream_capturing())


def _is_usual(module: Any) -> bool:
    """Whether it has transformers' common form for experts, which names its parts, and all of those are here."""
    if not hasattr(module, "has_gate") or getattr(module, "has_post_expert_norm", False):
        return False
    return all(key in module.packed_stacks for key in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"))


def _expert(module: Any, number: int, hidden: Tensor) -> Tensor:
    def project(key: str, inputs: Tensor) -> Tensor:
        bias = getattr(module, f"{key}_bias")[number] if module.has_bias else None
        return module.packed_stacks[key].matmul(inputs, number, False, bias)

    if module.has_gate:
        return project("down_proj", compat.apply_gate(module, project("gate_up_proj", hidden)))
    return project("down_proj", module.act_fn(project("up_proj", hidden)))


def _routed(module: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """The same steps whatever the router chose: the class's own loop runs over the experts that have tokens.

    hidden is [tokens, width]; chosen and weights are [tokens, experts a token].
    """
    total = torch.zeros_like(hidden)
    for number in range(len(module.packed_stacks["down_proj"].experts)):
        is_own = chosen == number
        is_taken, shares = is_own.any(1), (weights * is_own).sum(1, keepdim=True)
        if hidden.is_cpu:
            tokens = is_taken.nonzero()[:, 0]
            outputs = _expert(module, number, hidden[tokens]) * shares[tokens]
            total = total.index_add(0, tokens, outputs.to(total.dtype))
        else:  # counting an expert's tokens would wait for the GPU, so it takes them all
            outputs = _expert(module, number, hidden) * shares
            total = total + torch.where(is_taken[:, None], outputs.to(total.dtype), 0)
    return total
