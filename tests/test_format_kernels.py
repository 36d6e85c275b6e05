"""Each format's kernels against its loops for the CPU: in Triton's interpreter, and at larger sizes on a GPU."""

import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qpipe.errors import Refusal
from qpipe.formats import FP8, AffineFormat, BlockFormat, Fp4Format, IntegerFormat
from qpipe.formats.gguf.types import BLOCK_TYPES
from qpipe.kernels import device
from qpipe.kernels.launch import Launch
from qpipe.solver.cholesky import Factor
from qpipe.solver.compensation import Schedule

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
BLOCKS = [BlockFormat(name) for name, kind in BLOCK_TYPES.items() if not kind.has_codebook]
# A format, the columns that it is given, and whether they have feedback.
CASES = [
    (IntegerFormat(4, True, 64), 64, True),
    (IntegerFormat(4, False, 128), 128, True),
    (IntegerFormat(3, True, 32), 32, False),
    (IntegerFormat(2, False, 24), 24, True),
    (IntegerFormat(8, True, 16), 16, True),
    (IntegerFormat(8, False), 300, False),
    *((fmt, fmt.kind.group, True) for fmt in BLOCKS),
    *((BlockFormat(name), 32, False) for name in ("q4_k", "iq4_nl")),
    (FP8, 64, True),
    (FP8, 300, False),
]
# These propose their scales in torch, and the kernel that rounds tries them.
PROPOSING = [
    (Fp4Format("nvfp4"), 16, True),
    (Fp4Format("mxfp4"), 32, False),
    (AffineFormat(3, 32, "bfloat16"), 32, True),
]
SOLVED = [IntegerFormat(4, False, 32), BlockFormat("q4_1"), FP8]
KINDS = [IntegerFormat(4, True, 32), BlockFormat("q4_k"), BlockFormat("iq4_nl"), FP8]


def kernels_taking(place):
    """The interpreter's tensors are on the CPU, so the formats are told that they are not."""
    return patch.object(torch.Tensor, "is_cpu", False) if place == "cpu" else nullcontext()


class Interpreted:
    """A format that runs its kernels for a solver that is on the CPU."""

    def __init__(self, fmt):
        self._format = fmt

    def __getattr__(self, name):
        found = getattr(self._format, name)
        return kernels_taking("cpu")(found) if callable(found) else found


def moved(place, *tensors):
    return [None if tensor is None else tensor.to(place) for tensor in tensors]


def problem(fmt, rows, width, fed):
    """Rows of many sizes. Some are zero, constant, of one sign, or too small for FP16's digits."""
    torch.manual_seed(0)
    matrix = torch.randn(rows, 512 if isinstance(fmt, BlockFormat) else 2 * width) * torch.rand(rows, 1).exp() / 20
    matrix[0], matrix[1], matrix[2], matrix[3], matrix[4] = 0, 0.3, matrix[2].abs(), -matrix[3].abs(), matrix[4] / 1e4
    feedback = torch.randn(width, width).tril(-1) * 0.5 / width**0.5 if fed else None
    return matrix, feedback, torch.rand(width) + 0.1


def share_alike(found, wanted, rtol=1e-5):
    """Of the rows. A value within a rounding of a tie may take the other level, which changes the rest of its row."""
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    return torch.isclose(found.cpu(), wanted, rtol=rtol, atol=1e-30).flatten(1).all(1).float().mean()


def compare(fmt, width, fed, rows, place):
    matrix, feedback, importance = problem(fmt, rows, width, fed)
    amax = float(matrix.abs().max()) / 2  # so that FP8 saturates
    there, *others = moved(place, matrix, feedback, importance)
    group, given = (matrix[:, -width:], feedback, importance), (there[:, -width:], *others)
    shared = fmt.shared(matrix, amax)
    plain, searched = (fmt.fit(*group, shared[:, -1], search) for search in (False, True))
    codes, values, losses = fmt.round(*group, searched)
    with kernels_taking(place):
        own_shared = fmt.shared(there, amax)
        own_plain, own_searched = (fmt.fit(*given, shared.to(place)[:, -1], search) for search in (False, True))
        own_codes, own_values, own_losses = fmt.round(*given, searched.to(place))
    pairs = (own_shared, shared), (own_plain, plain), (own_searched, searched), (own_codes, codes), (own_values, values)
    for found, wanted in pairs:
        assert share_alike(found, wanted) > 0.96
        assert share_alike(found[:1], wanted[:1]) == 1  # the zeros, where candidates tie
    assert share_alike(own_losses, losses, 2e-3) > 0.96
    reached = fmt.round(*group, own_searched.cpu())[2]
    assert reached.sum() < 1.002 * losses.sum()


def compare_packing(fmt, rows, place):
    matrix, _, importance = problem(fmt, rows, fmt.kind.group, False)
    groups = matrix.view(-1, fmt.kind.group)
    scales = fmt.fit(groups, None, importance, fmt.shared(matrix, 0).flatten(0, 1), True)
    solved = fmt.round(groups, None, importance, scales)[0].view_as(matrix), scales.view(rows, -1, 6)
    wanted = fmt.pack(*solved)
    with kernels_taking(place):
        found = fmt.pack(*moved(place, *solved))
    np.testing.assert_array_equal(found.codes, wanted.codes, strict=True)
    np.testing.assert_array_equal(found.scales, wanted.scales, strict=True)


def compare_solving(fmt, rows, inputs, place):
    torch.manual_seed(0)
    tokens = torch.randn(4 * inputs, 24) @ torch.randn(24, inputs) / 4 + torch.randn(4 * inputs, inputs)
    weights, lower = torch.randn(rows, inputs), torch.linalg.cholesky(tokens.T @ tokens)

    def solved(fmt, place):
        factor = Factor(*moved(place, torch.arange(inputs), lower.diagonal().square(), lower), [])
        return Schedule(factor, fmt.group(inputs)).quantize(weights.to(place), None, fmt, True, 5.0)

    wanted = solved(fmt, "cpu")
    found = solved(Interpreted(fmt) if place == "cpu" else fmt, place)
    assert (found.codes.cpu() == wanted.codes).float().mean() > 0.9
    assert abs(found.loss / wanted.loss - 1) < 0.02


def test_the_kernels_equal_the_cpus_loops_in_the_interpreter():
    """Triton chooses the interpreter once for a process."""
    command, root = [sys.executable, "-m", "tests.test_format_kernels"], Path(__file__).parent.parent
    result = subprocess.run(
        command, cwd=root, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("fmt", BLOCKS, ids=str)
def test_torch_packs_the_blocks_that_numpy_packs(fmt):
    compare_packing(fmt, 5, "cpu")


class Operators(TorchDispatchMode):
    """Records those that would be a launch or a transfer on a GPU."""

    def __init__(self):
        super().__init__()
        self.working = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.__name__:
            self.working.append(operator)
        return operator(*args, **kwargs or {})


@pytest.fixture
def launches(monkeypatch):
    """They are recorded, not run. The tensors to go with them are `meta`, whose numbers the host cannot read."""
    found = []
    monkeypatch.setattr(Launch, "__call__", lambda launch: found.append(launch))
    monkeypatch.setattr(device, "supports", lambda *_: True)
    return found


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize(("fmt", "width", "fed"), [case for case in CASES if case[1] != 24], ids=str)
def test_fit_and_round_are_one_launch_each_and_copy_nothing(fmt, width, fed, search, launches):
    matrix, *others = moved("meta", *problem(fmt, 8, width, fed))
    group, shared = (matrix[:, -width:], *others), fmt.shared(matrix, 1.0)[:, -1]
    fmt.round(*group, fmt.fit(*group, shared, search))  # a format's constants go to the device once
    launches.clear()
    with Operators() as operators:
        scales = fmt.fit(*group, shared, search)
        assert len(launches) == (fmt != FP8)
        fmt.round(*group, scales)
    assert len(launches) == 1 + (fmt != FP8)
    assert operators.working == []


@pytest.mark.parametrize("fmt", KINDS, ids=str)
def test_rows_and_strides_compile_nothing_anew(fmt, launches):
    """Triton compiles for each set of constants, and by default for integers that are 1 or multiples of 16."""
    constants = []
    for rows in (8, 1001):
        matrix, *others = moved("meta", *problem(fmt, rows, 32, True))
        group = (matrix[:, -32:], *others)
        launches.clear()
        fmt.round(*group, fmt.fit(*group, fmt.shared(matrix, 1.0)[:, -1], True))
        constants.append([launch.constants for launch in launches])
    assert constants[0] == constants[1]
    for launch in launches:
        given = zip(launch.kernel.params, launch.arguments, strict=False)
        assert all(parameter.do_not_specialize for parameter, value in given if isinstance(value, int))


def test_feedback_wider_than_the_registers_is_refused(launches):
    matrix, *others = moved("meta", *problem(FP8, 8, 144, True))
    with pytest.raises(Refusal, match="144 columns is too wide"):
        FP8.round(matrix[:, :144], *others, FP8.shared(matrix, 1.0)[:, 0])


@needs_gpu
@pytest.mark.parametrize(("fmt", "width", "fed"), [*CASES, *PROPOSING, (IntegerFormat(4, True), 4096, False)], ids=str)
def test_the_kernels_equal_the_cpus_loops_on_a_gpu(fmt, width, fed):
    compare(fmt, width, fed, 4099, "cuda")


@needs_gpu
@pytest.mark.parametrize("fmt", BLOCKS, ids=str)
def test_a_gpu_packs_the_blocks_that_the_cpu_packs(fmt):
    compare_packing(fmt, 300, "cuda")


@needs_gpu
@pytest.mark.parametrize("fmt", SOLVED, ids=str)
def test_a_matrix_is_solved_alike_on_a_gpu(fmt):
    compare_solving(fmt, 1000, 256, "cuda")


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@pytest.mark.parametrize("fmt", KINDS, ids=str)
def test_a_gpu_is_not_waited_for_and_gives_a_row_the_same_result_among_any_others(fmt):
    matrix, *others = moved("cuda", *problem(fmt, 130_001, 32, True))

    def solved(rows):
        group = (rows[:, -32:], *others)
        scales = fmt.fit(*group, fmt.shared(rows, 1.0)[:, -1], True)
        return scales, *fmt.round(*group, scales)

    some = solved(matrix[-1000:])  # a format's constants go to the device once
    with never_waiting():
        every = solved(matrix)
    assert all(torch.equal(few, many[-1000:]) for few, many in zip(some, every, strict=True))


if __name__ == "__main__":
    for case in [*CASES, *PROPOSING]:
        print(*case, flush=True)
        compare(*case, 31, "cpu")
    for fmt in SOLVED:
        print(fmt, flush=True)
        compare_solving(fmt, 6, 64, "cpu")
