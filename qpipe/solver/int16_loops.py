"""The loops of `int16`. Numba compiles them, but finds neither the instructions nor the use of registers by itself.

An operand is int32 [runs, panels, lines, PANEL]: a panel's vectors lie side by side, and a line is a cache line. The
first line has their scales, as floats; the second their own terms (see `_tile`); each other one two values of each.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from qpipe.checkpoint.tensors import Array
from qpipe.support.vectors import FLOAT, INT, SHORT, Code

PANEL, HEADER = 16, 2
RUN = 512  # values that share a scale
_LENGTH = 16380.0  # of a scaled run: the sum of two values fits 16 bits
SHORTEST = 1e-30  # keeps the factor of a run of zeros finite
_ROUNDER = 1.5 * 2**23  # a float plus this has the nearest integer in its low bits
_COLUMNS, _ROWS = 16 * PANEL, 64 * PANEL  # a run of these columns stays in the L2 cache, and their results in the L3
_SQUARE = 8  # floats that are transposed in registers, each way


def _features() -> list[str]:
    """Of the processor that Numba compiles for. They are in its cache's key."""
    return cpu_target.target_context.codegen().magic_tuple()[2].split(",")


@cache
def has_instructions() -> bool:
    return "+avx2" in _features()


_ACROSS = 2 * PANEL if "+avx512bw" in _features() else PANEL  # two registers


class _Code(Code):
    """For vectors of a register's width."""

    def __init__(self, builder: Any) -> None:
        super().__init__(builder)
        self.is_wide, self.lanes = _ACROSS > PANEL, _ACROSS // 2
        self.parts = range(0, PANEL, self.lanes)
        self.ints, self.floats = ir.VectorType(INT, self.lanes), ir.VectorType(FLOAT, self.lanes)
        self.shorts = ir.VectorType(SHORT, 2 * self.lanes)

    def add_products(self, variable: Any, first: Any, second: Any) -> None:
        """Two to each lane. With VNNI, LLVM makes one instruction of these."""
        name = "x86.avx512.pmaddw.d.512" if self.is_wide else "x86.avx2.pmadd.wd"
        self.store(self.add(self.load(variable), self.named(name, self.ints, first, second)), variable)


@_Code.compiled
def _copy_line(code: _Code, source: Any, start: Any, target: Any, line: Any) -> None:
    code.write(code.read(ir.VectorType(FLOAT, PANEL), code.at(source, start)), code.at(target, line, PANEL))


@_Code.compiled
def _copy_square(code: _Code, source: Any, start: Any, stride: Any, target: Any, line: Any, lane: Any) -> None:
    """Its rows in `source` become lanes of `target`."""
    source, target = code.at(source, start), code.at(code.at(target, line, PANEL), lane)
    square = [code.read(ir.VectorType(FLOAT, _SQUARE), code.at(source, stride, row)) for row in range(_SQUARE)]
    for bit in (1, 2, 4):  # swaps this bit of each entry's row with that of its column
        upper = ir.VectorType(INT, _SQUARE)([at - bit + _SQUARE if at & bit else at for at in range(_SQUARE)])
        lower = ir.VectorType(INT, _SQUARE)([at + _SQUARE if at & bit else at + bit for at in range(_SQUARE)])
        square = [
            code.shuffle_vector(square[at & ~bit], square[at | bit], lower if at & bit else upper)
            for at in range(_SQUARE)
        ]
    for row, own in enumerate(square):
        code.write(own, target, row * PANEL)


@_Code.compiled
def _encode(code: _Code, values: Any, fours: Any, operand: Any, start: Any) -> None:
    """Floats [4 fours, PANEL] to one run of a panel."""
    panel, doubles = code.at(operand, start), ir.VectorType(ir.DoubleType(), code.lanes)
    for part in code.parts:
        totals = [code.variable(doubles(0.0)) for _ in range(4)]  # float32 would overflow
        with cgutils.for_range(code.builder, fours) as loop:
            for line, total in enumerate(totals):
                own = code.read(code.floats, code.at(values, loop.index, 4 * PANEL), line * PANEL + part)
                own = code.fpext(own, doubles)  # its square is exact, so fusing the sum changes nothing
                code.store(
                    code.fadd(code.load(total), code.fmul(own, own, flags=["contract"]), flags=["contract"]), total
                )
        first, second, third, fourth = map(code.load, totals)
        total = code.fadd(code.fadd(first, second), code.fadd(third, fourth))
        length = code.fadd(code.named(f"sqrt.v{code.lanes}f64", doubles, total), doubles(SHORTEST))
        code.write(code.fptrunc(code.fdiv(length, doubles(_LENGTH)), code.floats), panel, part)
        factor, terms = code.fptrunc(code.fdiv(doubles(_LENGTH), length), code.floats), code.variable(code.ints(0))
        with cgutils.for_range(code.builder, fours) as loop:
            source, target = code.at(values, loop.index, 4 * PANEL), code.at(panel, loop.index, 2 * PANEL)
            scaled = [code.fmul(code.read(code.floats, source, line * PANEL + part), factor) for line in range(4)]
            rounded = [code.bitcast(code.fadd(own, code.floats(_ROUNDER)), code.ints) for own in scaled]
            pairs = [
                code.bitcast(code.or_(code.and_(low, code.ints(0xFFFF)), code.shl(high, code.ints(16))), code.shorts)
                for low, high in (rounded[:2], rounded[2:])
            ]
            for line, pair in enumerate(pairs, HEADER):
                code.write(pair, target, line * PANEL + part)
            code.add_products(terms, *pairs)
        code.write(code.neg(code.load(terms)), panel, PANEL + part)


@_Code.compiled
def _tile(
    code: _Code,
    lefts: Any,
    left: Any,
    rights: Any,
    right: Any,
    other: Any,
    fours: Any,
    out: Any,
    corner: Any,
    stride: Any,
    add: Any,
) -> None:
    """One run's part of the product of a panel and `_ACROSS` columns. `other` is where their second panel starts.

    With AVX2 it takes a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) - a₀a₁ - b₀b₁ (Winograd 1968), where the last two terms are each
    vector's own: fewer ports multiply than add. The sums may wrap on the way, and end the same.
    """
    left, out = code.at(lefts, left), code.at(out, corner)
    # Each half of the columns is a register. 4 or 8 rows of sums leave room for their operands.
    halves = (
        code.at(rights, right),
        code.at(rights, other) if code.is_wide else code.at(code.at(rights, right), code.lanes),
    )
    height = 8 if code.is_wide else 4
    with cgutils.for_range(code.builder, cgutils.intp_t(PANEL // height)) as band:
        left, out = code.at(left, band.index, height), code.at(out, code.mul(band.index, stride), height)
        sums = {}
        for row in range(height):
            for half, start in enumerate(halves):
                place = code.at(code.at(out, stride, row), half * code.lanes)
                code.named("prefetch.p0", ir.VoidType(), place, INT(0), INT(2), INT(1))
                terms = code.repeated(code.ints, left, PANEL + row), code.read(code.ints, start, PANEL)
                sums[row, start, place] = code.variable(code.ints(0) if code.is_wide else code.add(*terms))
        with cgutils.for_range(code.builder, fours) as loop:
            for (row, start, _), own in sums.items():
                rows, columns = (code.at(one, loop.index, 2 * PANEL) for one in (left, start))
                a = [code.repeated(code.shorts, rows, (HEADER + line) * PANEL + row) for line in range(2)]
                b = [code.read(code.shorts, columns, (HEADER + line) * PANEL) for line in range(2)]
                if code.is_wide:
                    code.add_products(own, a[0], b[0])
                    code.add_products(own, a[1], b[1])
                else:
                    code.add_products(own, code.add(a[0], b[1]), code.add(a[1], b[0]))
        results = {}
        for (row, start, place), own in sums.items():
            result = code.fmul(code.sitofp(code.load(own), code.floats), code.read(code.floats, start))
            results[place] = code.variable(code.fmul(result, code.repeated(code.floats, left, row)))
        with code.if_then(add):
            for place, own in results.items():
                code.store(code.fadd(code.load(own), code.read(code.floats, place)), own)
        for place, own in results.items():
            code.write(code.load(own), place)


@numba.njit(nogil=True, cache=True)
def pack_panels(flat: Array, count: int, length: int, down: int, across: int, operand: Array) -> None:
    """Value j of vector i is flat[i * down + j * across]."""
    _, panels, lines, _ = operand.shape
    values = np.empty((RUN, PANEL), np.float32)
    for run in range((length + RUN - 1) // RUN):
        size = min(RUN, length - run * RUN)
        for panel in range(panels):
            corner, lanes, done = panel * PANEL * down + run * RUN * across, min(PANEL, count - panel * PANEL), 0
            if lanes == PANEL and down == 1:
                done = size
                for line in range(size):
                    _copy_line((flat, corner + line * across, values, line))
            elif lanes == PANEL and across == 1:
                done = size - size % _SQUARE
                for lane in range(0, PANEL, _SQUARE):
                    for line in range(0, done, _SQUARE):
                        _copy_square((flat, corner + lane * down + line, down, values, line, lane))
            for line in range(done, (size + 3) // 4 * 4):
                for lane in range(PANEL):
                    is_inside = line < size and lane < lanes
                    values[line, lane] = flat[corner + lane * down + line * across] if is_inside else np.float32(0)
            _encode((values, (size + 3) // 4, operand, (run * panels + panel) * lines * PANEL))


@numba.njit(nogil=True, cache=True)
def add_tiles(
    left: Array, right: Array, length: int, out: Array, first: int, stop: int, add: bool, lower: bool
) -> None:
    width, lines, edge = out.shape[1], left.shape[2], np.empty((PANEL, _ACROSS), np.float32)
    for top in range(first, stop, _ROWS):
        for side in range(0, width, _COLUMNS):
            for run in range(len(left)):
                fours, adds = (min(RUN, length - run * RUN) + 3) // 4, add or run > 0
                for row in range(top, min(top + _ROWS, stop), PANEL):
                    rows = (run * left.shape[1] * PANEL + row) * lines
                    end = min(side + _COLUMNS, row + PANEL if lower else width, width)
                    for column in range(side, end, _ACROSS):
                        columns = (run * right.shape[1] * PANEL + column) * lines
                        other = columns + PANEL * lines * (column + PANEL < width)
                        if row + PANEL <= stop and column + _ACROSS <= width:
                            _tile((left, rows, right, columns, other, fours, out, row * width + column, width, adds))
                            continue
                        _tile((left, rows, right, columns, other, fours, edge, 0, _ACROSS, False))
                        for down in range(min(PANEL, stop - row)):
                            for across in range(min(_ACROSS, width - column)):
                                before = out[row + down, column + across] if adds else np.float32(0)
                                out[row + down, column + across] = before + edge[down, across]
