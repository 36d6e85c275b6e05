"""The solver step against its reference: the checks, and the timing."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from statistics import median

import torch
from torch import Tensor

from qpipe.kernels.checks import DEVICE, Check
from qpipe.kernels.solver_step import WIDEST, solver_step, solver_step_reference

Group = tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor, int]


def random_group(rows: int, width: int, candidates: int, fed: bool, device: torch.device = DEVICE) -> Group:
    with device:
        feedback = torch.randn(width, width).tril(-1) * 0.5 / width**0.5 if fed else None
        scales = (0.25 + torch.rand(rows, candidates) / 4) * torch.randn(rows, 1).sign()
        lowest = torch.randint(-10, -5, (rows, candidates)).float()
        return torch.randn(rows, width), feedback, torch.rand(width) + 0.1, scales, lowest, 15


def share_differing(found: tuple[Tensor, Tensor], wanted: tuple[Tensor, Tensor]) -> float:
    """Of the lanes. A value within a rounding of a tie may take the other level, which changes the rest of its row."""
    if [item.shape for item in found] != [item.shape for item in wanted]:
        return float("nan")
    same = torch.isclose(found[0], wanted[0], rtol=1e-3, atol=1e-7)
    if wanted[1].numel():
        same &= (found[1] == wanted[1]).all(1, keepdim=True)
    return 1 - same.float().mean().item()


def _error(*shape: int, fed: bool) -> float:
    group = random_group(shape[0], shape[1], shape[2], fed)
    return share_differing(solver_step(*group), solver_step_reference(*group))


def solver_checks() -> Iterator[Check]:
    for width, (rows, candidates), fed in product((1, 6, 48, 128, 300), ((37, 1), (3, 16)), (False, True)):
        if not fed or width <= WIDEST:
            name = f"solver step, width {width}, {candidates} candidates, feedback {fed}"
            yield Check(name, partial(_error, rows, width, candidates, fed=fed), 0.03)


def _microseconds(work: Callable[[], object]) -> float:
    samples = []
    for _ in range(8):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) * 1e6)
    return median(samples[1:])


def solver_timings() -> Iterator[str]:
    yield "\nsolver step, from Python: microseconds, those of the torch reference, and their ratio"
    for rows, width, candidates in product((4096, 14336), (64, 128), (1, 16)):
        group = random_group(rows, width, candidates, fed=True)
        own, reference = (_microseconds(partial(step, *group)) for step in (solver_step, solver_step_reference))
        yield f"{rows:6} x {width:3}, {candidates:2} scales {own:9.0f}{reference:9.0f}{reference / own:7.1f}"
