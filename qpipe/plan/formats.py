"""A recipe -> a format for every matrix. The settings mean what they mean in `optimum-cli export openvino`."""

import math
import re
from fnmatch import fnmatchcase

from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings, nearest, some_of
from qpipe.formats import FALLBACK, PER_ROW, Format, Fp4Format, IntegerFormat
from qpipe.model.info import END_ROLES, FLOAT_ROLES, Linear, ModelInfo
from qpipe.model.tensors import TensorMap
from qpipe.plan.floats import fp4_formats, fp8_formats
from qpipe.plan.mixes import mixed_formats
from qpipe.targets.base import Layout

DEFAULT_GROUP_SIZES = (128, 64, 32, 16, 8, PER_ROW)  # the first that fits; runtimes are fastest on powers of two
_ODD_SHARE, _UNPACKABLE_SHARE = 0.02, 0.25  # of a surveyed model's weights: what may stay float rather than be refused


def assign_formats(
    info: ModelInfo, tensors: TensorMap | None, quant: QuantSettings, layout: Layout | None, findings: Findings
) -> dict[str, Format]:
    """By layer name. A matrix that is absent stays float. Under a budget these are the smallest choices."""
    if quant.bits is None or (quant.block and info.spec is None and not (layout and layout.surveyed_types)):
        return {}
    ignored = _ignored(info, tensors, quant.ignored, findings)
    kept = [own for own in info.linears if own.name not in ignored and own.role not in FLOAT_ROLES]
    if quant.block:
        return mixed_formats(info, quant, kept, layout.runs_of_inputs(info) if layout else {}, findings)
    if layout and tensors and (chosen := layout.own_formats(kept, quant, tensors.dtype, findings)):
        return chosen
    asked = quant.group_size or (PER_ROW if quant.has_budget or quant.bits == 8 else None)
    asked = Fp4Format(quant.fp4).group_size if quant.fp4 else PER_ROW if quant.fp8 else asked
    if info.spec is None and layout:
        kept = _without_odd_ones(info, kept, layout.multiples, asked, findings)
    if quant.fp4:
        return fp4_formats(kept, quant, layout.fallback if layout else FALLBACK, findings)
    if quant.fp8:
        return fp8_formats(info, kept, quant, findings)
    if quant.bits == 8:
        low = [own for own in kept if own.role not in END_ROLES]
        size = PER_ROW if asked == PER_ROW else _group_size(low, asked, findings)
        by_rows = {own.name: IntegerFormat(8, quant.symmetric, rounds_inputs=quant.dynamic) for own in kept}
        return by_rows | {own.name: IntegerFormat(8, quant.symmetric, size, quant.dynamic) for own in low}
    low = [own for own in kept if quant.all_layers or quant.has_budget or own.role not in END_ROLES]
    fmt = IntegerFormat(quant.bits, quant.symmetric, _group_size(low, asked, findings))
    return {own.name: layout.fallback if layout else FALLBACK for own in kept} | {own.name: fmt for own in low}


def split_ends(
    info: ModelInfo, quant: QuantSettings, formats: dict[str, Format]
) -> tuple[dict[str, Format], dict[str, Format]]:
    """For a target that keeps the embedding and the head float: its formats, and those that are solved anyway.

    Solving them costs little, and makes the quantize stage the very one of a target that stores them.
    """
    ends = {name: formats[name] for name in (info.embedding.name, info.head.name) if name in formats}
    is_shared = info.spec is not None and quant.bits in (4, 8)
    is_shared &= not (quant.has_ranges or quant.has_budget or quant.dynamic)
    return {name: fmt for name, fmt in formats.items() if name not in ends}, ends if is_shared else {}


def _without_odd_ones(
    info: ModelInfo, kept: list[Linear], multiples: tuple[int, int], asked: int | None, findings: Findings
) -> list[Linear]:
    """A few small layers of an odd shape, such as a recurrence's gates, do not decide the format of all the others."""
    names = {own.name for own in kept}
    sets = [joined for joined in info.served_together if joined[0].name in names]
    total = sum(own.count for joined in sets for own in joined)

    def unfit(outputs: int, inputs: int, share: float) -> list[Linear] | None:
        odd = (joined for joined in sets if any(own.shape[0] % outputs or own.shape[1] % inputs for own in joined))
        found = [own for joined in odd for own in joined]
        return found if sum(own.count for own in found) <= share * total else None

    by_size = (unfit(1, size, _ODD_SHARE) for size in ([asked] if asked else DEFAULT_GROUP_SIZES))
    floats = next((found for found in by_size if found is not None), [])
    floats += unfit(multiples[0], max(multiples[1], 2), _UNPACKABLE_SHARE) or []
    if floats:
        labels = list(dict.fromkeys(own.label for own in floats))
        findings.note(f"stay float, as their shapes do not fit the format: {some_of(labels, 6)}.")
    names -= {own.name for own in floats}
    return [own for own in kept if own.name in names]


def _group_size(linears: list[Linear], asked: int | None, findings: Findings) -> int:
    if odd := [own.name for own in linears if own.shape[1] % 2]:
        findings.refuse(
            f"4-bit rows need an even width; {some_of(odd)} have an odd one.", "list them in quant.ignored."
        )
    common = math.gcd(*(own.shape[1] for own in linears))
    if not asked:
        size = next(size for size in DEFAULT_GROUP_SIZES if common % size == 0)
        if size != DEFAULT_GROUP_SIZES[0]:
            findings.note(f"the default group size, 128, does not divide every layer's width: using {size}.")
        return size
    if unfit := [own for own in linears if own.shape[1] % asked]:
        sizes = sorted((size for size in range(16, common + 1, 2) if common % size == 0), key=lambda s: abs(s - asked))
        more = f" (and {len(unfit) - 1} more layers)" if len(unfit) > 1 else ""
        cause = f"quant.group_size={asked} does not divide the {unfit[0].shape[1]} inputs of {unfit[0].name}{more}."
        findings.refuse(
            cause, f"set a size that fits: {', '.join(map(str, [*sorted(sizes[:6]), PER_ROW]))} (whole rows)."
        )
    return asked


def _ignored(info: ModelInfo, tensors: TensorMap | None, patterns: tuple[str, ...], findings: Findings) -> set[str]:
    # A tied head is the embedding's tensor, so either name keeps it float.
    names = [*((own.name, own.name) for own in info.linears), (info.head_name, info.head.name)]
    if tensors and info.spec is None:
        names += [(tensors.used[own.weight].stored.removesuffix(".weight"), own.name) for own in info.linears]
        names += [(own.alias, own.name) for own in info.linears if own.alias]
        names += [(name, name) for name in info.other_layers]
    ignored: set[str] = set()
    for pattern in patterns:
        try:
            found = {layer for name, layer in names if _matches(name, pattern)}
        except re.error as error:
            findings.refuse(f"quant.ignored has the invalid pattern {pattern!r}: {error}.", "correct the pattern.")
            continue
        if not found:
            known = list(dict(names))
            guess = nearest(pattern, {*known, *(name.rpartition(".")[2] for name in known)}, cutoff=0.5)
            fix = f"did you mean {guess}?" if guess else f"layers have names such as {some_of(known, 3)}."
            findings.refuse(f"quant.ignored has {pattern!r}, which matches no layer.", fix)
        ignored |= found
    return ignored


def _matches(name: str, pattern: str) -> bool:
    """Globs match whole dotted parts, so `gate` does not take `gate_proj`, nor `layers.1` `layers.10`."""
    if pattern.startswith("re:"):
        return re.fullmatch(pattern.removeprefix("re:"), name) is not None
    return fnmatchcase(f".{name}.", f"*.{pattern.removesuffix('.weight')}.*")
