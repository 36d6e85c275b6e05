"""A recipe -> a grid for every matrix. The settings mean what they mean in `optimum-cli export openvino`."""

import math
import re
from fnmatch import fnmatchcase

from qpipe.arch.spec import ModelSpec, Module
from qpipe.arch.wiring import FLOAT_ROLES
from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings, nearest, some_of
from qpipe.plan.mixes import mixed_grids
from qpipe.quantization.grid import FP8, PER_ROW, Grid

DEFAULT_GROUP_SIZES = (128, 64, 32, 16, 8, PER_ROW)  # the first that fits; runtimes are fastest on powers of two


def assign_grids(spec: ModelSpec, quant: QuantSettings, backup: Grid, findings: Findings) -> dict[str, Grid]:
    """By module name. A matrix that is absent stays float. Under a budget these are the smallest choices."""
    if quant.bits is None:
        return {}
    ignored = _ignored(spec, quant.ignored, findings)
    kept = [module for module in spec.matrices() if module.name not in ignored and module.role not in FLOAT_ROLES]
    if quant.block:
        return mixed_grids(spec, quant, kept, findings)
    if quant.fp8:
        return {module.name: FP8 for module in kept}
    if quant.bits == 8:
        return {module.name: Grid(8, quant.symmetric) for module in kept}
    everywhere = quant.all_layers or quant.has_budget
    low = [module for module in kept if everywhere or module.role not in ("embedding", "head")]
    asked = quant.group_size or (PER_ROW if quant.has_budget else None)
    grid = Grid(quant.bits, quant.symmetric, _group_size(low, asked, findings))
    return {module.name: backup for module in kept} | {module.name: grid for module in low}


def split_ends(
    spec: ModelSpec, quant: QuantSettings, grids: dict[str, Grid]
) -> tuple[dict[str, Grid], dict[str, Grid]]:
    """For a target that keeps the embedding and the head float: its grids, and those that are solved anyway.

    Solving them costs little, and makes the quantize stage the very one of a target that stores them.
    """
    ends = {name: grids[name] for name in (spec.embedding.name, spec.head.name) if name in grids}
    is_shared = quant.bits in (4, 8) and not (quant.has_ranges or quant.has_budget)
    return {name: grid for name, grid in grids.items() if name not in ends}, ends if is_shared else {}


def _group_size(modules: list[Module], asked: int | None, findings: Findings) -> int:
    if odd := [module.name for module in modules if module.shape[1] % 2]:
        findings.refuse(
            f"4-bit rows need an even width; {some_of(odd)} have an odd one.", "list them in quant.ignored."
        )
    common = math.gcd(*(module.shape[1] for module in modules))
    if not asked:
        size = next(size for size in DEFAULT_GROUP_SIZES if common % size == 0)
        if size != DEFAULT_GROUP_SIZES[0]:
            findings.note(f"the default group size, 128, does not divide every layer's width: using {size}.")
        return size
    if unfit := [module for module in modules if module.shape[1] % asked]:
        sizes = sorted((size for size in range(16, common + 1, 2) if common % size == 0), key=lambda s: abs(s - asked))
        more = f" (and {len(unfit) - 1} more layers)" if len(unfit) > 1 else ""
        cause = f"quant.group_size={asked} does not divide the {unfit[0].shape[1]} inputs of {unfit[0].name}{more}."
        findings.refuse(
            cause, f"set a size that fits: {', '.join(map(str, [*sorted(sizes[:6]), PER_ROW]))} (whole rows)."
        )
    return asked


def _ignored(spec: ModelSpec, patterns: tuple[str, ...], findings: Findings) -> set[str]:
    # A tied head is the embedding's tensor, so either name keeps it float.
    names = {module.name: module.name for module in spec.matrices()} | {spec.ends["head"].name: spec.head.name}
    ignored: set[str] = set()
    for pattern in patterns:
        try:
            found = {tensor for name, tensor in names.items() if _matches(name, pattern)}
        except re.error as error:
            findings.refuse(f"quant.ignored has the invalid pattern {pattern!r}: {error}.", "correct the pattern.")
            continue
        if not found:
            guess = nearest(pattern, {*names, *(name.rpartition(".")[2] for name in names)}, cutoff=0.5)
            fix = f"did you mean {guess}?" if guess else f"layers have names such as {some_of(list(names), 3)}."
            findings.refuse(f"quant.ignored has {pattern!r}, which matches no layer.", fix)
        ignored |= found
    return ignored


def _matches(name: str, pattern: str) -> bool:
    """Globs match whole dotted parts, so `gate` does not take `gate_proj`, nor `layers.1` `layers.10`."""
    if pattern.startswith("re:"):
        return re.fullmatch(pattern.removeprefix("re:"), name) is not None
    return fnmatchcase(f".{name}.", f"*.{pattern.removesuffix('.weight')}.*")
