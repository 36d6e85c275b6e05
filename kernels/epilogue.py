"""From sums to stored outputs: the bias, and for gate-up the activation."""

from collections.abc import Callable
from functools import partial

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
# Gate and up alternate in runs of 8 rows, because a thread holds the sums of rows r and r + 8.
RUN = tl.constexpr(8)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        y = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        y = tl.where(x < 0, 0.0, x)
    return y


@triton.jit
def store_outputs(
    sums: tl.tensor,  # float32 [weight rows, activation rows]
    bias: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,  # weight row
    row: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = sums.shape[0]
    HEIGHT: tl.constexpr = sums.shape[1]
    if bias is not None:
        sums += tl.load(bias + first + tl.arange(0, WIDTH)).to(tl.float32)[:, None]
    if ACTIVATION is None:
        values = sums
        output = first + tl.arange(0, WIDTH)
    else:
        gate, up = sums.reshape(WIDTH // (2 * RUN), 2, RUN, HEIGHT).permute(0, 2, 3, 1).split()
        values = (_activate(gate, ACTIVATION) * up).reshape(WIDTH // 2, HEIGHT)
        output = tl.multiple_of(first // 2, WIDTH // 2) + tl.arange(0, WIDTH // 2)
    inside = (row < rows)[None, :] & (output < OUTPUTS)[:, None]
    tl.store(out + row[None, :].to(tl.int64) * OUTPUTS + output[:, None], values.to(out.dtype.element_ty), mask=inside)
