"""`quant.bits_per_weight` and `quant.max_size` -> the bytes that the solver may spend, and the grids to choose from."""

import math
from collections.abc import Callable, Sequence

from qpipe.arch.matching import TensorMap
from qpipe.arch.model import float_size
from qpipe.arch.spec import ModelSpec
from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings
from qpipe.quantization.budget import Budget
from qpipe.quantization.grid import Grid
from qpipe.support import units


def plan_budget(
    spec: ModelSpec,
    tensors: TensorMap,
    quant: QuantSettings,
    quantized: Sequence[str],
    ladder: Callable[[int, QuantSettings], tuple[Grid, ...]],
    other_bytes: int,
    findings: Findings,
) -> Budget | None:
    """`other_bytes` bounds what the target writes apart from the weights."""
    if not quantized:
        findings.refuse(
            "the budget has nothing to choose: quant.ignored keeps every layer float.", "remove one of them."
        )
        return None

    modules = [module for module in spec.matrices() if module.name in quantized]
    choices = {module.name: ladder(module.shape[1], quant) for module in modules}
    if any(len(grids) < 2 for grids in choices.values()):  # the group size is refused
        return None
    least, most = (sum(end(grid.size(m.shape) for grid in choices[m.name]) for m in modules) for end in (min, max))
    fixed = sum(float_size(spec, tensors, module.weight) for module in spec.matrices() if module.name not in choices)
    if quant.bits_per_weight is not None:
        asked, total = f"quant.bits_per_weight={quant.bits_per_weight:g}", quant.bits_per_weight * spec.parameters / 8
        too_small = "is below the smallest build of this recipe"
        smallest = f"quant.bits_per_weight={math.ceil(800 * (fixed + least) / spec.parameters) / 100:g}"
    else:
        asked, total = f"quant.max_size={quant.max_size}", units.parse_size(quant.max_size or "") or 0
        if units.parse_size(quant.max_size or "") is None:
            findings.refuse(f"{asked} is not a size.", "write it as in quant.max_size=4GB.")
            return None
        vectors = [shape for module in spec.modules() for shape in module.tensors.values() if len(shape) == 1]
        fixed += other_bytes + 4 * sum(shape[0] for shape in vectors)
        too_small = f"({total:,} bytes) is too small for the weights and {units.size(other_bytes)} kept for other files"
        smallest = f"quant.max_size={math.ceil((fixed + least) / 1e4) / 100:.2f}MB"
    if total < fixed + least:
        findings.refuse(f"{asked} {too_small}.", f"set {smallest} or more.")
    elif total > fixed + most:
        findings.note(f"{asked} has room for 8 bits in every layer, which is the most that a budget gives.")
    elif quant.max_size:
        findings.note(f"{asked} keeps {units.size(other_bytes)} for what is not weights.")
    return Budget(min(int(total) - fixed, most), choices)
