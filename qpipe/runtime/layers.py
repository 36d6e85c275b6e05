"""The module that takes the place of a model's linear layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from qpipe.checkpoint.packed_weights import can_stack, stacked
from qpipe.errors import refusal, some_of
from qpipe.model.lazy import lazy
from qpipe.model.mapped.network import ACTIVATIONS
from qpipe.runtime.layouts import Product, Setting, moved, product_of
from qpipe.runtime.reading import LayerReader


class PackedLinear(nn.Module):
    """One or several stacked quantized layers, for inference.

    Its buffers hold them in the layout of one kernel, which is no stored format, so they are not persistent. After a
    change of device or type it packs them again from the mapped checkpoint.
    """

    order: Tensor | None
    input_factors: Tensor | None
    _product: Product

    def __init__(
        self, readers: Sequence[LayerReader], shape: tuple[int, int], setting: Setting, activation: str | None = None
    ) -> None:
        super().__init__()
        self.readers, self.setting, self.activation = list(readers), setting, activation
        self.out_features, self.in_features = shape
        self._operands: tuple[str, ...] = ()  # the buffers that the operator takes

    def pack(self, setting: Setting | None = None) -> None:
        """Fills the buffers. Those that keep their layout keep their memory, which a CUDA graph points to."""
        setting, weights = setting or self.setting, [read() for read in self.readers]
        if not can_stack(weights):
            cause = f"{some_of([own.name for own in self.readers])} are fused, and these are not quantized alike."
            raise refusal(cause, "load the model without inject_fused_attention and inject_fused_mlp.")
        with torch.inference_mode(False):
            self._product, tensors = product_of(weights, setting, self.activation)
            self.setting, self._operands, old = setting, tuple(tensors), dict(self._buffers)
            tensors["order"] = moved(getattr(weights[0], "order", None), setting.device)
            factors = getattr(weights[0], "input_factors", None)
            tensors["input_factors"] = moved(factors, setting.device, setting.dtype)
        for name in old:
            delattr(self, name)
        for name, new in tensors.items():
            self.register_buffer(name, _in_place_of(old.get(name), new), persistent=False)

    @property
    def kernel(self) -> str:
        """`triton`, `int4` or `int8` (on a CPU), or `torch`."""
        return self._product.kernel

    @property
    def nbytes(self) -> int:
        """Of the codes, scales and zero points."""
        return sum(own.nbytes for name, own in self.named_buffers() if name in ("codes", "scales", "zeros"))

    @property
    def weight(self) -> Tensor:
        """Some classes ask a layer's weight for its type or its shape. It is widened only if they compute with it."""
        return self.weight_rows(slice(self.out_features))

    def weight_rows(self, rows: slice) -> Tensor:
        shape, setting = (rows.stop - (rows.start or 0), self.in_features), self.setting
        if not torch.compiler.is_compiling():
            return lazy(_Widened(self, rows), shape, setting.dtype, setting.device)
        # The product with a unit matrix, which the compiler drops if nothing reads it. A fixed scale rounds to itself.
        fixed = getattr(self, "input_scale", None)
        unit = torch.eye(self.in_features, dtype=setting.dtype, device=setting.device)
        if fixed is None:
            return self._multiply(unit, without=("packed_bias", "global_input_scale")).T[rows]
        return (self._multiply((unit * fixed).to(unit.dtype), without=("packed_bias",)) / fixed).to(unit.dtype).T[rows]

    def _multiply(self, rows: Tensor, without: tuple[str, ...] = ()) -> Tensor:
        buffers, product = self._buffers, self._product
        rows = rows if (factors := buffers["input_factors"]) is None else rows * factors
        rows = rows if (order := buffers["order"]) is None else rows.index_select(1, order)
        operands = [None if name in without else buffers[name] for name in self._operands]
        return product.operator(rows, *operands, *product.constants)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features).to(self.setting.dtype)
        outputs = _WithoutGradient.apply(rows, self) if rows.requires_grad else self._multiply(rows)
        if self.activation and not self._product.activates:
            gate, up = outputs.chunk(2, 1)
            outputs = ACTIVATIONS[self.activation](gate) * up
        return outputs.reshape(*inputs.shape[:-1], self.out_features)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`fn` never sees the buffers: it would cast FP8 codes and round the scales."""
        like = fn(torch.empty(0, device=self.setting.device, dtype=self.setting.dtype))
        if (like.device, like.dtype) != (self.setting.device, self.setting.dtype):
            self.pack(replace(self.setting, device=like.device, dtype=like.dtype, insists=False))
        return self

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, kernel={self.kernel}"


def _in_place_of(old: Tensor | None, new: Tensor | None) -> Tensor | None:
    if old is None or new is None or (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        return new
    with torch.inference_mode(old.is_inference()):
        return old.copy_(new)


class _WithoutGradient(torch.autograd.Function):
    """torch would only warn, and go on with the gradient of the residual path alone."""

    @staticmethod
    def forward(_: Any, rows: Tensor, layer: PackedLinear) -> Tensor:
        return layer._multiply(rows)

    @staticmethod
    def backward(*_: Any) -> Any:
        raise refusal("the packed layers have no backward pass.", "train with GPTQModel.")


@dataclass
class _Widened:
    """Follows `lazy.Backing`: some rows of a layer's weight."""

    layer: PackedLinear
    part: slice
    name: str = "weight"
    is_stack: bool = False

    def matmul(self, inputs: Tensor, expert: int | None, transposed: bool, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(inputs, self.values(None).T if transposed else self.values(None), bias)

    def values(self, expert: int | None) -> Tensor:
        layer = self.layer
        values = stacked([read() for read in layer.readers]).rows(np.arange(layer.out_features)[self.part])
        return torch.from_numpy(values).to(layer.setting.device, layer.setting.dtype)

    def rows(self, ids: Tensor) -> Tensor:
        return self.values(None)[ids]
