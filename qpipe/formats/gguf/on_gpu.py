"""The solver's work on a GPU, by the rules of `search`: one launch a call, and no wait for the device until `pack`."""

from functools import cache

import torch
from torch import Tensor

from qpipe.formats.base import Quantized
from qpipe.formats.gguf import BlockFormat
from qpipe.formats.gguf.packing import OFFSET, STEPS, fields_of, halves_of
from qpipe.formats.gguf.search import search_of
from qpipe.formats.gguf.types import BlockType
from qpipe.kernels.solver_blocks import fit_blocks, super_scales
from qpipe.kernels.solver_round import round_group


@cache
def _search_on(device: torch.device, kind: BlockType, searching: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    own = search_of(kind, searching)
    limits, tries, table = (torch.tensor(values, device=device) for values in (own.limits, own.tries, own.table))
    return limits, tries, table if kind.table else None


def shared_on_gpu(kind: BlockType, weights: Tensor) -> Tensor:
    if not kind.scales:
        return weights.new_zeros(len(weights), weights.shape[1] // kind.group, 6)
    return super_scales(weights, _search_on(weights.device, kind, False)[0], kind.group, kind.has_offset)


def fit_on_gpu(
    kind: BlockType, weights: Tensor, feedback: Tensor | None, importance: Tensor, shared: Tensor, search: bool
) -> Tensor:
    own = _search_on(weights.device, kind, search)
    return fit_blocks(weights, feedback, importance, shared, *own, k_quant=bool(kind.scales), offset=kind.has_offset)


def round_on_gpu(
    kind: BlockType, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    table = _search_on(weights.device, kind, False)[2]
    return round_group(weights, feedback, importance, scales, steps=kind.highest - kind.lowest, table=table)


def pack_on_gpu(kind: BlockType, codes: Tensor, fitted: Tensor) -> Quantized:
    rows, groups = len(codes), kind.values // kind.group
    scales, offsets = (fitted[:, :, own].short().byte().reshape(-1, groups) for own in (STEPS, OFFSET))
    packed = torch.cat(fields_of(kind, codes.byte().reshape(-1, kind.values), scales, offsets), 1)
    fields, halves = (part.reshape(rows, -1).cpu().numpy() for part in (packed, halves_of(kind, fitted).half()))
    return Quantized(BlockFormat(kind.name), fields, halves, None)
