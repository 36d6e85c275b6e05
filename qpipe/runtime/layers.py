"""The modules that take the place of a model's linear layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from qpipe.runtime.products import Product, Setting, product_of
from qpipe.runtime.weights import Weight


class PackedLinear(nn.Module):
    """One or several stacked quantized layers, for inference.

    Each kernel has its own layout, so after a change of device or type it packs them again from the mapped checkpoint.
    """

    def __init__(
        self,
        readers: Sequence[Callable[[], Weight]],
        shape: tuple[int, int],
        setting: Setting,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        self.readers, self.setting, self.activation = list(readers), setting, activation
        self.out_features, self.in_features = shape
        self._product: Product | None = None

    def packed(self) -> Product:
        if self._product is None:
            self._product = product_of([read() for read in self.readers], self.setting, self.activation)
        return self._product

    @property
    def kernel(self) -> str:
        """`triton`, `int4` (torch's CPU kernel) or `torch`."""
        return self.packed().kernel

    @property
    def nbytes(self) -> int:
        return self.packed().nbytes

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features).to(self.setting.dtype)
        return self.packed().run(rows).reshape(*inputs.shape[:-1], self.out_features)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        moved = fn(torch.empty(0, device=self.setting.device, dtype=self.setting.dtype))
        if (moved.device, moved.dtype) != (self.setting.device, self.setting.dtype):
            self.setting, self._product = replace(self.setting, device=moved.device, dtype=moved.dtype), None
        return self

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, kernel={self.kernel}"


class Experts(nn.ModuleList):
    """Called as transformers' stacked experts are. `names` are the gate's, up's and down's."""

    def __init__(self, count: int, hidden: int, inner: int, names: tuple[str, str, str], activation: Any) -> None:
        sizes = dict(zip(names, ((hidden, inner), (hidden, inner), (inner, hidden)), strict=True))
        super().__init__(
            nn.ModuleDict({name: nn.Linear(*size, bias=False, device="meta") for name, size in sizes.items()})
            for _ in range(count)
        )
        self._names, self._activation = names, activation.forward

    def forward(self, hidden: Tensor, picked: Tensor, shares: Tensor) -> Tensor:
        total = torch.zeros_like(hidden)
        for number in picked.unique().tolist():
            gate, up, down = (self[number].get_submodule(name) for name in self._names)
            tokens, places = torch.where(picked == number)
            outputs = down(self._activation(gate(hidden[tokens])) * up(hidden[tokens]))
            total.index_add_(0, tokens, (outputs * shares[tokens, places, None]).to(total.dtype))
        return total
