"""Check the matmul kernels on a GPU, and time them beside cuBLAS and torch's int4 kernel at Mistral-7B's shapes."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import median, quantiles

import torch
import triton
from torch import Tensor
from torch.nn.functional import linear, silu

from qpipe.errors import DONE, NOT_VERIFIED, Problem, QpipeError, refusal
from qpipe.kernels.checks import (
    DEVICE,
    TOLERANCES,
    error_of,
    matmul_checks,
    random_packed,
    random_rows,
    random_scaled,
    run_checks,
)
from qpipe.kernels.device import ADA, INTERPRETED, require, supports
from qpipe.kernels.gate_up import fuse, gate_up, gate_up_reference
from qpipe.kernels.scaled import scaled_matmul, scaled_matmul_reference
from qpipe.kernels.solver_checks import solver_checks, solver_timings
from qpipe.kernels.timing import cache_bytes, capture, replay_times
from qpipe.kernels.weight_only import matmul, matmul_reference

# Outputs and inputs. `qkv` and `gate_up` are what a runtime that fuses a block's layers multiplies by.
SHAPES = {
    "k, v": (1024, 4096),
    "q, o": (4096, 4096),
    "qkv": (6144, 4096),
    "gate, up": (14336, 4096),
    "down": (4096, 14336),
    "gate_up": (14336, 4096),
}
BLOCKS = {
    "block": ("q, o", "k, v", "k, v", "q, o", "gate, up", "gate, up", "down"),
    "fused block": ("qkv", "q, o", "gate_up", "down"),
}
GROUP_SIZE = 128
ROUNDS = 11
CACHES = 3  # how many times the rotated weights fill the L2 cache


class Mismatch(QpipeError):
    status = NOT_VERIFIED


@dataclass(frozen=True)
class Layer:
    """One random layer, as one contender multiplies by it."""

    run: Callable[[Tensor], Tensor]
    weight_bytes: int
    reference: Callable[[Tensor], Tensor] | None = None
    dtype: torch.dtype = torch.float16


@dataclass(frozen=True)
class Timing:
    """Microseconds a call."""

    median: float
    low: float  # 20th percentile
    high: float  # 80th percentile


def _silu_gated(product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, up = product(x).chunk(2, dim=-1)
    return silu(gate) * up


def _unfused(make: Callable[[int, int], Layer], outputs: int, inputs: int, gated: bool) -> Layer:
    """Gate-up for a contender with no fused kernel: one product of twice the width, then the activation."""
    if not gated:
        return make(outputs, inputs)
    both = make(2 * outputs, inputs)
    return Layer(partial(_silu_gated, both.run), both.weight_bytes, dtype=both.dtype)


def _cublas(outputs: int, inputs: int) -> Layer:
    weight = random_rows(outputs, inputs, torch.float16) / inputs**0.5
    return Layer(lambda x: linear(x, weight), weight.nbytes)


def _torch_int4(outputs: int, inputs: int) -> Layer:
    pairs = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
    weight = torch._convert_weight_to_int4pack(pairs, 8)
    grids = torch.rand(inputs // GROUP_SIZE, outputs, 2, dtype=torch.bfloat16, device="cuda") / inputs**0.5
    return Layer(lambda x: torch._weight_int4pack_mm(x, weight, GROUP_SIZE, grids), weight.nbytes, dtype=grids.dtype)


def _scaled(kind: torch.dtype, outputs: int, inputs: int) -> Layer:
    weight = random_scaled(outputs, inputs, kind)
    run, reference = partial(scaled_matmul, weight=weight), partial(scaled_matmul_reference, weight=weight)
    return Layer(run, weight.codes.nbytes, reference)


def _packed(bits: int, dtype: torch.dtype, act_order: bool, outputs: int, inputs: int, gated: bool) -> Layer:
    make = partial(random_packed, outputs, inputs, bits, GROUP_SIZE, dtype, act_order=act_order)
    if gated:
        fused = fuse(make(), make(), "silu")
        run, reference = partial(gate_up, fused=fused), partial(gate_up_reference, fused=fused)
        return Layer(run, fused.weight.words.nbytes, reference, dtype)
    weight = make()
    return Layer(partial(matmul, weight=weight), weight.words.nbytes, partial(matmul_reference, weight=weight), dtype)


CONTENDERS: dict[str, Callable[[int, int, bool], Layer]] = {
    "fp16": partial(_unfused, _cublas),
    "torch_int4": partial(_unfused, _torch_int4),
    "w4a16": partial(_packed, 4, torch.float16, False),
    "w4a16_bf16": partial(_packed, 4, torch.bfloat16, False),
    "w4a16_act": partial(_packed, 4, torch.float16, True),
    "w8a16": partial(_packed, 8, torch.float16, False),
    "w8a8": partial(_unfused, partial(_scaled, torch.int8)),
    "fp8": partial(_unfused, partial(_scaled, torch.float8_e4m3fn)),
}


def rotation(make: Callable[[], Layer]) -> list[Layer]:
    """So many layers that each has left the L2 cache when its turn comes again."""
    first = make()
    return [first, *(make() for _ in range(max(CACHES * cache_bytes() // first.weight_bytes, 7)))]


def time_shape(shape: str, rows: int, layers: dict[str, list[Layer]]) -> dict[str, Timing]:
    graphs = []
    for name, copies in layers.items():
        first = copies[0]
        x = random_rows(rows, SHAPES[shape][1], first.dtype)
        if first.reference and not (error := error_of(first.run(x), first.reference(x))) <= TOLERANCES[first.dtype]:
            raise Mismatch(Problem(f"{name} is off by {error:.2g} on {shape}, {rows} rows.", "call its reference."))
        graphs.append((capture([partial(layer.run, x) for layer in copies]), x))  # a graph does not keep x alive
    timings = {}
    for name, samples in zip(layers, replay_times([graph for graph, _ in graphs], ROUNDS), strict=True):
        calls = [sample / len(layers[name]) for sample in samples]
        low, *_, high = quantiles(calls, n=5)
        timings[name] = Timing(median(calls), low, high)
    return timings


def measure(row_counts: list[int], contenders: list[str]) -> dict[int, dict[str, dict[str, Timing]]]:
    """Timings by rows, shape and contender."""
    results: dict[int, dict[str, dict[str, Timing]]] = {rows: {} for rows in row_counts}
    for shape, (outputs, inputs) in SHAPES.items():
        layers = {name: rotation(partial(CONTENDERS[name], outputs, inputs, shape == "gate_up")) for name in contenders}
        for rows in row_counts:
            results[rows][shape] = time_shape(shape, rows, layers)
    return results


def table(rows: int, timings: dict[str, dict[str, Timing]]) -> Iterator[str]:
    times = {shape: {name: timing.median for name, timing in row.items()} for shape, row in timings.items()}
    names = list(next(iter(times.values())))
    times |= {
        block: {name: sum(times[part][name] for part in parts) for name in names} for block, parts in BLOCKS.items()
    }
    spread = max((timing.high - timing.low) / timing.median for row in timings.values() for timing in row.values())
    yield f"\nbatch {rows}: microseconds, and speed as a multiple of fp16 (widest spread {spread:.0%})"
    yield f"{'':12}" + "".join(f"{name:>14}" for name in names)
    for shape, row in times.items():
        yield f"{shape:12}" + "".join(f"{row[name]:9.1f}{row['fp16'] / row[name]:5.2f}" for name in names)


def call_from_python(name: str) -> float:
    """Microseconds a call with no CUDA graph, on a layer so small that only the launch counts."""
    layer = CONTENDERS[name](*SHAPES["k, v"], False)
    x, samples = random_rows(1, SHAPES["k, v"][1], layer.dtype), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(100):
            layer.run(x)
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) * 1e6 / 100)
    return median(samples)


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m qpipe.kernels.bench", description=__doc__)
    parser.add_argument("--only", choices=["check", "time"], help="do one of the two parts")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 512], help="batch sizes (default: 1 512)")
    parser.add_argument("--kernels", nargs="+", choices=list(CONTENDERS), help="time only these, beside fp16")
    parser.add_argument("--json", type=Path, help="write the timings, with their percentiles, to this file")
    options = parser.parse_args(words)
    if min(options.rows) < 1:
        parser.error("--rows must be 1 or more")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    try:
        if INTERPRETED and options.only != "check":
            raise refusal("Triton's interpreter cannot be timed.", "unset TRITON_INTERPRET, or pass --only check.")
        if not INTERPRETED and not torch.cuda.is_available():
            raise refusal("torch finds no CUDA device.", "to check without one: TRITON_INTERPRET=1 and --only check.")
        require(DEVICE)
        card = "Triton's interpreter" if INTERPRETED else torch.cuda.get_device_name()
        print(setup := f"{card}, torch {torch.__version__}, triton {triton.__version__}", flush=True)
        if options.only != "time" and not run_checks([*matmul_checks(), *solver_checks()]):
            return NOT_VERIFIED
        if options.only != "check":
            _benchmark(setup, options.rows, options.kernels or list(CONTENDERS), options.json)
    except QpipeError as error:
        print(error, file=sys.stderr)
        return error.status
    return DONE


def _benchmark(setup: str, row_counts: list[int], wanted: list[str], path: Path | None) -> None:
    contenders = [name for name in CONTENDERS if name == "fp16" or name in wanted]
    if "fp8" in contenders and not supports(DEVICE, ADA):
        print("fp8 is left out: it needs compute capability 8.9")
        contenders.remove("fp8")
    torch.manual_seed(0)
    results = measure(row_counts, contenders)
    for rows, timings in results.items():
        print(*table(rows, timings), sep="\n")
    calls = ", ".join(f"{name} {call_from_python(name):.0f}" for name in contenders)
    print(f"\nmicroseconds a call from Python: {calls}")
    print(*solver_timings(), sep="\n")
    if path:
        path.write_text(json.dumps({"setup": setup, "microseconds": results}, default=asdict, indent=1) + "\n")


if __name__ == "__main__":
    sys.exit(main())
