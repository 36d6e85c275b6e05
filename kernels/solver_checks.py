"""The solver's kernels against the reference step: the checks, and the timing."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from statistics import median

import torch
from torch import Tensor

from qpipe.kernels.checks import DEVICE, Check
from qpipe.kernels.solver_integers import fit_integers
from qpipe.kernels.solver_round import round_group
from qpipe.kernels.solver_step import WIDEST, solver_step_reference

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


def _rounding_error(width: int, fed: bool) -> float:
    group = random_group(37, width, 1, fed)
    levels, _, losses = round_group(*group[:3], torch.cat(group[3:5], 1), steps=group[5], signed=True)
    return share_differing((losses, levels), solver_step_reference(*group))


def _search_error(width: int, fed: bool) -> float:
    """The share of rows whose scale is not the reference's best. A search of one candidate says what that one is."""
    given, multiples = random_group(70, width, 1, fed)[:3], torch.linspace(0.8, 1.1, 16, device=DEVICE)
    tried = torch.stack([fit_integers(*given, one.clone(), 4, False) for one in multiples.split(1)], 1)
    best = solver_step_reference(*given, tried[..., 0], tried[..., 1], 15)[0].argmin(1)
    wanted = tried.take_along_dim(best[:, None, None], 1)[:, 0]
    return (fit_integers(*given, multiples, 4, False) != wanted).any(1).float().mean().item()


def solver_checks() -> Iterator[Check]:
    for width, fed in product((1, 6, 48, 128, 300), (False, True)):
        if not fed or width <= WIDEST:
            yield Check(f"solver's rounding, width {width}, feedback {fed}", partial(_rounding_error, width, fed), 0.03)
            yield Check(f"solver's search, width {width}, feedback {fed}", partial(_search_error, width, fed), 0.03)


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
    yield "\nsolver's rounding and search, from Python: microseconds, those of the reference step, and their ratio"
    for rows, width, candidates in product((4096, 14336), (64, 128), (1, 16)):
        group = random_group(rows, width, candidates, fed=True)
        if candidates == 1:
            own = _microseconds(partial(round_group, *group[:3], torch.cat(group[3:5], 1), steps=group[5]))
        else:
            multiples = torch.linspace(0.8, 1.1, candidates, device=DEVICE)
            own = _microseconds(partial(fit_integers, *group[:3], multiples, 4, False))
        reference = _microseconds(partial(solver_step_reference, *group))
        yield f"{rows:6} x {width:3}, {candidates:2} scales {own:9.0f}{reference:9.0f}{reference / own:7.1f}"
