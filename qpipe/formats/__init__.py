"""The ways to store a matrix. Each is one class that follows `Format`."""

from qpipe.formats.affine import AffineFormat
from qpipe.formats.base import Format, Quantized, Rounded
from qpipe.formats.fp4 import Fp4Format
from qpipe.formats.fp8 import FP8, FP8_LARGEST, Fp8Format, scale_of
from qpipe.formats.gguf import BlockFormat
from qpipe.formats.gguf.codebooks import CodebookFormat
from qpipe.formats.gguf.types import BLOCK_TYPES
from qpipe.formats.integer import FALLBACK, PER_ROW, IntegerFormat
from qpipe.support.files import Json

__all__ = [
    "FALLBACK",
    "FP8",
    "FP8_LARGEST",
    "PER_ROW",
    "AffineFormat",
    "BlockFormat",
    "Format",
    "Fp4Format",
    "Fp8Format",
    "IntegerFormat",
    "Quantized",
    "Rounded",
    "block_format",
    "format_of",
    "scale_of",
]


def block_format(name: str) -> BlockFormat:
    return (CodebookFormat if BLOCK_TYPES[name].has_codebook else BlockFormat)(name)


def format_of(record: Json) -> Format:
    """The inverse of `Format.record`."""
    rounds_inputs = record.get("rounds_inputs", False)
    if record.get("block"):
        return block_format(record["block"])
    if record.get("fp8"):
        return Fp8Format(record.get("scope", "tensor"))
    if record.get("fp4"):
        return Fp4Format(record["fp4"], rounds_inputs)
    if record.get("affine"):
        return AffineFormat(record["bits"], record["group_size"], record["affine"])
    return IntegerFormat(record["bits"], record["symmetric"], record["group_size"], rounds_inputs)
