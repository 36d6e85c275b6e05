"""One product for a block's query, key and value, and one for its gate and up projections."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from qpipe.checkpoint.packed_weights import can_stack
from qpipe.model.mapped.network import ACTIVATIONS
from qpipe.runtime.layers import PackedLinear

_QKV, _GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_waiting = threading.local()  # the outputs of the last fused product that are still to be asked for


class _Part(nn.Module):
    """Answers for one layer. The model calls them in turn with one tensor, and the first call computes them all."""

    def __init__(self, fused: PackedLinear, sizes: list[int], number: int) -> None:
        super().__init__()
        self._fused, self._sizes, self._number = (fused,), sizes, number  # in a tuple, it is not a submodule here

    @property
    def weight(self) -> Tensor:
        """For a class that asks it for its type."""
        start = sum(self._sizes[: self._number])
        return self._fused[0].weight_rows(slice(start, start + self._sizes[self._number]))

    def forward(self, inputs: Tensor) -> Tensor:
        owner, given, parts = getattr(_waiting, "product", None) or (None, None, {})
        if owner is not self._fused[0] or given is not inputs or self._number not in parts:
            parts = dict(enumerate(self._fused[0](inputs).split(self._sizes, -1)))
        own = parts.pop(self._number)
        _waiting.product = (self._fused[0], inputs, parts) if parts else None
        return own.contiguous()


class GatedMlp(nn.Module):
    def __init__(self, gate_up: PackedLinear, down: nn.Module) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = gate_up, down

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(hidden))


def _stackable(module: nn.Module, names: tuple[str, ...]) -> list[PackedLinear]:
    layers = [own for name in names if isinstance(own := getattr(module, name, None), PackedLinear)]
    return layers if len(layers) == len(names) and can_stack([own.readers[0]() for own in layers]) else []


def _share(module: nn.Module, names: tuple[str, ...], layers: list[PackedLinear], fused_name: str) -> None:
    sizes, first = [own.out_features for own in layers], layers[0]
    fused = PackedLinear([own.readers[0] for own in layers], (sum(sizes), first.in_features), first.setting)
    module.add_module(fused_name, fused)
    for number, name in enumerate(names):
        module.add_module(name, _Part(fused, sizes, number))


def fuse_attention(model: nn.Module) -> int:
    """Returns the number of blocks whose projections are apart and could not be fused."""
    left = 0
    for module in [own for own in model.modules() if all(hasattr(own, name) for name in _QKV)]:
        if layers := _stackable(module, _QKV):
            _share(module, _QKV, layers, "qkv_proj")
        left += not layers
    return left


def fuse_mlp(model: nn.Module) -> int:
    """As `fuse_attention`. Experts stay as they are."""
    left = 0
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.ModuleDict) or not all(hasattr(module, own) for own in _GATE_UP):
            continue
        layers = _stackable(module, _GATE_UP)
        if layers and (activation := _gating(module)):
            shape, readers = (layers[0].out_features, layers[0].in_features), [own.readers[0] for own in layers]
            fused = PackedLinear(readers, shape, layers[0].setting, activation)
            model.set_submodule(name, GatedMlp(fused, module.get_submodule("down_proj")))
        elif layers:
            _share(module, _GATE_UP, layers, "gate_up_proj")
        left += not layers
    return left


def _gating(module: Any) -> str | None:
    """The activation, if the module computes down(activation(gate(x)) * up(x)): found by running it without weights."""
    names, huge = (*_GATE_UP, "down_proj"), torch.tensor([-1e3, 1e3])  # those would show a clamp
    probe = torch.cat([torch.linspace(-6, 6, 49), huge])[None, None]
    if not hasattr(module, "down_proj"):
        return None
    layers = {name: getattr(module, name) for name in names}
    try:
        for name, stand_in in zip(names, (nn.Identity(), nn.Softshrink(0.1), nn.Identity()), strict=True):
            setattr(module, name, stand_in)
        found = module(probe)
    except (TypeError, RuntimeError, AttributeError):
        return None
    finally:
        for name, layer in layers.items():
            setattr(module, name, layer)
    expected = {name: function(probe) * nn.functional.softshrink(probe, 0.1) for name, function in ACTIVATIONS.items()}
    return next((name for name, own in expected.items() if torch.allclose(own, found, atol=1e-5, rtol=1e-5)), None)
