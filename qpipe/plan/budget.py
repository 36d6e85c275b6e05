"""`quant.bits_per_weight` and `quant.max_size` -> the bytes that the solver may spend, and its candidate formats."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings
from qpipe.formats import PER_ROW, Format, IntegerFormat
from qpipe.model.source import Description
from qpipe.model.tensors import TensorMap
from qpipe.solver.budget import Budget
from qpipe.support import units
from qpipe.targets.base import Layout, Target


def carried(tensors: TensorMap, layout: Layout) -> list[str]:
    """The tensors that a build holds, but for a vision part that it writes apart."""
    left_out = {*(() if layout.runs_class else tensors.mtp), *(tensors.towers if layout.vision_types else ())}
    return [name for name in tensors.used if name not in left_out]


def fixed_bytes(model: Description, layout: Layout, quantized: set[str]) -> int:
    """At most, of the tensors that stay float and of any copies of the `quantized` ones. A fold widens a vector."""
    tensors, held, total = model.tensors, layout.held_values(model.info), 0
    for name in carried(tensors, layout):
        count = math.prod(shape := tensors.used[name].shape)
        widened, others = held.get(name, (0, count))
        total += 4 * widened
        if name in quantized:
            total += layout.fallback.nbytes(shape) * max(others - count, 0) // count
        else:
            total += 4 * others if len(shape) == 1 else tensors.float_size(name) * others // max(count, 1)
    return total


def _in_groups(formats: list[Format]) -> tuple[Format, ...]:
    """vLLM takes experts with a scale a row on some GPUs only, so they get the largest groups that fit."""
    size = max((fmt.group_size for fmt in formats if isinstance(fmt, IntegerFormat)), default=PER_ROW)
    by_rows = [fmt for fmt in formats if isinstance(fmt, IntegerFormat) and fmt.group_size == PER_ROW]
    return tuple(dict.fromkeys(replace(fmt, group_size=size) if fmt in by_rows else fmt for fmt in formats))


def plan_budget(
    model: Description,
    quant: QuantSettings,
    quantized: Sequence[str],
    target: Target,
    side_files: list[Path],
    findings: Findings,
) -> Budget | None:
    if not quantized:
        findings.refuse(
            "the budget has nothing to choose: quant.ignored keeps every layer float.", "remove one of them."
        )
        return None

    info, tensors, names, layout = model.info, model.tensors, set(quantized), target.layout
    linears = [own for own in info.linears if own.name in names]
    runs, dtype = layout.runs_of_inputs(info), tensors.dtype
    choices = {own.name: layout.candidates(runs.get(own.name, own.shape[1]), quant, dtype) for own in linears}
    if any(len(formats) < 2 for formats in choices.values()):  # the group size is refused
        return None
    if layout.experts_alike and (experts := [own.name for own in linears if own.expert is not None]):
        common = [fmt for fmt in choices[experts[0]] if all(fmt in choices[name] for name in experts)]
        choices |= dict.fromkeys(experts, _in_groups(common))
    least, most = (sum(end(fmt.nbytes(m.shape) for fmt in choices[m.name]) for m in linears) for end in (min, max))
    if quant.bits_per_weight is not None:
        fixed = sum(tensors.float_size(own.weight) for own in info.linears if own.name not in choices)
        asked, total = f"quant.bits_per_weight={quant.bits_per_weight:g}", quant.bits_per_weight * info.parameters / 8
        too_small = "is below the smallest build of this recipe"
        smallest = f"quant.bits_per_weight={math.ceil(800 * (fixed + least) / info.parameters) / 100:g}"
    else:
        asked, total = f"quant.max_size={quant.max_size}", units.parse_size(quant.max_size or "") or 0
        if units.parse_size(quant.max_size or "") is None:
            findings.refuse(f"{asked} is not a size.", "write it as in quant.max_size=4GB.")
            return None
        other_bytes = layout.other_bytes(info, side_files) + target.vision_size(info, True)
        fixed = other_bytes + fixed_bytes(model, layout, {own.weight for own in linears})
        too_small = f"({total:,} bytes) is too small for the weights and {units.size(other_bytes)} kept for other files"
        smallest = f"quant.max_size={math.ceil((fixed + least) / 1e4) / 100:.2f}MB"
    if total < fixed + least:
        findings.refuse(f"{asked} {too_small}.", f"set {smallest} or more.")
    elif total > fixed + most:
        findings.note(f"{asked} has room for 8 bits in every layer, which is the most that a budget gives.")
    elif quant.bits_per_weight is None:
        others = "the vision part and what is not weights" if info.vision else "what is not weights"
        findings.note(f"{asked} keeps {units.size(other_bytes)} for {others}.")
    return Budget(min(int(total) - fixed, most), choices, layout.experts_alike)
