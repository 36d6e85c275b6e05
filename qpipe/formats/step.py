"""The solver's inner loop on a CPU, compiled. `qpipe.kernels.solver_step` is the same on a GPU, and defines it."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from qpipe.checkpoint.tensors import Array
from qpipe.support.vectors import FLOAT, Code

LANES = 64  # rows that are coded side by side
_LANES = ir.VectorType(FLOAT, LANES)


def _nearest(code: Code, ratio: Any, low: Any, span: Any, table: Any, entries: Any) -> Any:
    above = code.named(f"rint.v{LANES}f32", _LANES, code.fsub(ratio, low))
    above = code.select(code.fcmp_ordered(">", above, _LANES(0.0)), above, _LANES(0.0))
    level = code.variable(code.fadd(low, code.select(code.fcmp_ordered("<", above, span), above, span)))
    with cgutils.for_range(code.builder, entries, start=entries.type(1)) as entry:
        lower, upper = (code.repeated(_LANES, code.at(table, entry.index), own) for own in (-1, 0))
        is_past = code.fcmp_ordered(">", ratio, code.fmul(code.fadd(lower, upper), _LANES(0.5)))
        code.store(code.select(is_past, upper, code.load(level)), level)
    return code.load(level)


@Code.compiled
def _code_lanes(
    code: Code,
    weights: Any,
    feedback: Any,
    importance: Any,
    table: Any,
    lanes: Any,
    errors: Any,
    levels: Any,
    sizes: Any,
) -> None:
    """`weights`, `errors` and `levels` are [columns, LANES]. `lanes` has the scales, the lowest levels, the steps above
    those, and a row for the losses. `sizes` are the columns, the rows of `feedback` and the entries of `table`.
    """
    width, fed, entries = cgutils.unpack_tuple(code.builder, sizes)
    scale, low, span = (code.read(_LANES, lanes, row * LANES) for row in range(3))
    inverse, loss, last = code.fdiv(_LANES(1.0), scale), code.variable(_LANES(0.0)), code.sub(width, width.type(1))

    def add_product(variable: Any, first: Any, second: Any) -> None:
        code.store(code.named(f"fmuladd.v{LANES}f32", _LANES, first, second, code.load(variable)), variable)

    with cgutils.for_range(code.builder, width) as done:
        column, carried = code.sub(last, done.index), code.variable(_LANES(0.0))
        with cgutils.for_range(code.builder, code.select(cgutils.is_true(code.builder, fed), done.index, fed)) as loop:
            later = code.sub(last, loop.index)  # the newest error comes last, so that the sum need not wait for it
            share = code.repeated(_LANES, code.at(feedback, code.add(code.mul(later, width), column)))
            add_product(carried, share, code.read(_LANES, code.at(errors, later, LANES)))
        own = code.read(_LANES, code.at(weights, column, LANES))
        wanted = code.fadd(own, code.load(carried))
        level = _nearest(code, code.fmul(wanted, inverse), low, span, table, entries)
        stored = code.fmul(level, scale)
        miss = code.fsub(wanted, stored)
        add_product(loss, code.fmul(code.repeated(_LANES, code.at(importance, column)), miss), miss)
        code.write(code.fsub(own, stored), code.at(errors, column, LANES))
        code.write(level, code.at(levels, column, LANES))
    code.write(code.load(loss), lanes, 3 * LANES)


@numba.njit(nogil=True, cache=True)
def step(
    weights: Array,
    feedback: Array,
    importance: Array,
    scales: Array,
    lowest: Array,
    steps: int,
    table: Array,
    losses: Array,
    levels: Array,
) -> None:
    """An empty `feedback` stands for none, and an empty `levels` is not filled.

    `lowest` may be a fraction, and a `table` may give the levels.
    """
    (rows, width), lanes = weights.shape, np.ones((4, LANES), np.float32)
    memory = np.zeros((3 * width + 1) * LANES, np.float32)
    start = (64 - np.intp(memory.ctypes.data) % 64) // 4  # of a cache line
    work = memory[start : start + 3 * width * LANES].reshape(3, width, LANES)
    own, errors, coded, sizes = work[0], work[1], work[2], (width, len(feedback), len(table))
    shares, costs, entries = np.ascontiguousarray(feedback), np.ascontiguousarray(importance), table.copy()
    lanes[2] = 0 if len(table) else steps
    for first in range(0, rows, LANES):
        count = min(LANES, rows - first)
        for lane in range(count):
            for column in range(width):
                own[column, lane] = weights[first + lane, column]
        for candidate in range(scales.shape[1]):
            for lane in range(count):
                lanes[0, lane], lanes[1, lane] = scales[first + lane, candidate], lowest[first + lane, candidate]
            _code_lanes((own, shares, costs, entries, lanes, errors, coded, sizes))
            for lane in range(count):
                losses[first + lane, candidate] = lanes[3, lane]
        for lane in range(count if levels.size else 0):
            for column in range(width):
                levels[first + lane, column] = coded[column, lane]
