"""The solver's work on a GPU: one launch a call, and no wait for the device."""

from torch import Tensor

from qpipe.formats.integer import IntegerFormat
from qpipe.formats.integer.searching import multiples_of
from qpipe.kernels.solver_integers import fit_integers
from qpipe.kernels.solver_round import round_group


def fit_on_gpu(fmt: IntegerFormat, weights: Tensor, feedback: Tensor | None, importance: Tensor, count: int) -> Tensor:
    multiples = multiples_of(fmt.bits, count, weights.device)
    return fit_integers(weights, feedback, importance, multiples, fmt.bits, fmt.symmetric)


def round_on_gpu(
    fmt: IntegerFormat, weights: Tensor, feedback: Tensor | None, importance: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return round_group(weights, feedback, importance, scales, steps=2**fmt.bits - 1, signed=fmt.symmetric)
