"""A quantized linear layer, free of any format's packing. These live only between a file and a kernel's own layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from qpipe.checkpoint.minifloats import E2M1_PAIRS
from qpipe.checkpoint.tensors import Array


@dataclass(frozen=True, eq=False)
class GroupedWeight:
    """w = scale * (code - zero)"""

    codes: Tensor  # uint8 [outputs, inputs], with each group's inputs side by side
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]; float32 for MLX's grid
    bits: int
    group_size: int  # the last group may be short
    bias: Tensor | None = None
    order: Tensor | None = None  # under act-order, the input that each column multiplies
    input_factors: Tensor | None = None  # multiply the inputs first

    def rows(self, rows: Array) -> Array:
        """In float32, with the columns in the inputs' order."""
        picked, groups = torch.from_numpy(rows), torch.arange(self.codes.shape[1]) // self.group_size
        values = (self.codes[picked].float() - self.zeros[picked][:, groups]) * self.scales[picked][:, groups]
        return (values if self.order is None else values[:, self.order.argsort()]).contiguous().numpy()


@dataclass(frozen=True, eq=False)
class ByteWeight:
    """w = scale * code, for inputs that are rounded to the codes' own type."""

    codes: Tensor  # int8 or float8_e4m3fn [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]; a token has a scale for each group too
    bias: Tensor | None = None
    rounds_inputs: bool = True
    input_scale: Tensor | None = None  # float32 [1]; None: each token has its own

    def rows(self, rows: Array) -> Array:
        picked = torch.from_numpy(rows)
        return by_groups(self.codes.float()[picked], self.scales[picked]).contiguous().numpy()


@dataclass(frozen=True, eq=False)
class Fp4Weight:
    """w = factor * scale * code"""

    codes: Tensor  # uint8 [outputs, inputs / 2]: E2M1, the low nibble first
    scales: Tensor  # float8_e4m3fn or float8_e8m0fnu [outputs, groups]
    factors: Tensor  # float32 [outputs, 1]
    bias: Tensor | None = None
    rounds_inputs: bool = False  # to NVFP4
    input_scale: Tensor | None = None  # float32 [1]: their global one

    def rows(self, rows: Array) -> Array:
        picked = torch.from_numpy(rows)
        scales = self.scales.float()[picked] * self.factors[picked]
        return by_groups(fp4_levels(self.codes[picked]), scales).contiguous().numpy()


def by_groups(levels: Tensor, scales: Tensor) -> Tensor:
    return (levels.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


@cache
def _pairs_on(device: torch.device) -> Tensor:
    return torch.tensor(E2M1_PAIRS, device=device)


def fp4_levels(codes: Tensor) -> Tensor:
    return _pairs_on(codes.device).index_select(0, codes.flatten().int()).view(len(codes), -1)


Weight = GroupedWeight | ByteWeight | Fp4Weight
_BY_ROW = ("codes", "scales", "zeros", "factors", "bias")


def _same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    return type(first) is type(second) and first == second


def can_stack(weights: Sequence[Weight]) -> bool:
    """Whether they treat their inputs alike."""
    first = weights[0]
    return all(
        type(own) is type(first)
        and (own.codes.dtype, own.codes.shape[1]) == (first.codes.dtype, first.codes.shape[1])
        and (own.scales.dtype, own.scales.shape[1]) == (first.scales.dtype, first.scales.shape[1])
        and all(_same(value, getattr(first, key)) for key, value in vars(own).items() if key not in _BY_ROW)
        for own in weights
    )


def some_rows(weight: Weight, rows: slice) -> Weight:
    kept = {key: own[rows] for key in _BY_ROW if (own := getattr(weight, key, None)) is not None}
    return replace(weight, **kept)


def stacked(weights: Sequence[Weight]) -> Weight:
    """One layer with all their outputs."""
    if any(own.bias is not None for own in weights):
        weights = [own if own.bias is not None else replace(own, bias=torch.zeros(len(own.codes))) for own in weights]
    keys = [key for key in _BY_ROW if getattr(weights[0], key, None) is not None]
    return replace(weights[0], **{key: torch.cat([getattr(own, key) for own in weights]) for key in keys})  # type: ignore[arg-type]
