"""A recipe of 4-bit or 8-bit floats -> a format for every matrix."""

from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings, some_of
from qpipe.formats import Format, Fp4Format, Fp8Format
from qpipe.formats.fp8 import TILE
from qpipe.model.info import END_ROLES, Linear, ModelInfo


def fp4_formats(linears: list[Linear], quant: QuantSettings, spare: Format, findings: Findings) -> dict[str, Format]:
    """`spare` is for the embedding and the head."""
    fmt = Fp4Format(str(quant.fp4), quant.dynamic)
    low = [own for own in linears if quant.all_layers or quant.has_budget or own.role not in END_ROLES]
    if unfit := [own for own in low if own.shape[1] % fmt.group_size]:
        cause = f"{fmt} has groups of {fmt.group_size}, which do not divide the {unfit[0].shape[1]} inputs of "
        other = "int4_sym" if any(own.shape[1] % 16 for own in low) else "nvfp4a16"
        findings.refuse(f"{cause}{some_of([own.name for own in unfit], 2)}.", f"use quant={other}.")
    return {own.name: spare for own in linears} | {own.name: fmt for own in low}


def fp8_formats(info: ModelInfo, linears: list[Linear], quant: QuantSettings, findings: Findings) -> dict[str, Format]:
    formats: dict[str, Format] = {own.name: Fp8Format("row" if quant.dynamic else "tensor") for own in linears}
    if quant.group_size != TILE:
        return formats
    sets = [joined for joined in info.served_together if joined[0].name in formats]
    experts = [own for joined in sets for own in joined if own.expert is not None]
    sets = [joined for joined in sets if joined[0].expert is None] + [experts] * bool(experts)  # they share a scheme
    unfit = [own for joined in sets if not _fills_tiles(joined) for own in joined]
    labels = some_of(list(dict.fromkeys(own.label for own in unfit)), 6)
    if sets and len(unfit) == sum(map(len, sets)):
        findings.refuse(f"no layer's widths fill tiles of {TILE} x {TILE}: {labels}.", "use quant=fp8_dynamic.")
    elif unfit:
        findings.note(f"some layers get a scale a row, as their widths do not fill tiles of {TILE} x {TILE}: {labels}.")
    return formats | {own.name: Fp8Format("block") for joined in sets if _fills_tiles(joined) for own in joined}


def _fills_tiles(joined: list[Linear]) -> bool:
    """vLLM lets only a dense layer's last rows end inside a tile."""
    is_alone = len(joined) == 1 and joined[0].role not in ("qkv", "gate_up")
    return not any(own.shape[1] % TILE or (own.shape[0] % TILE and not is_alone) for own in joined)
