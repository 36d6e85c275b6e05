"""Every matmul kernel against its reference, on seeded random layers. The tests and the benchmark both run these."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, product

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from qpipe.kernels import scaled, weight_only
from qpipe.kernels.device import HALF_TYPES, INTERPRETED, supports
from qpipe.kernels.epilogue import ACTIVATIONS
from qpipe.kernels.gate_up import fuse, gate_up, gate_up_reference
from qpipe.kernels.launch import Tile
from qpipe.kernels.packing import PackedWeight, dequantize, pack
from qpipe.kernels.quantize_rows import CAPABILITIES, quantize_rows, quantize_rows_reference
from qpipe.kernels.scaled import ScaledWeight, scaled_matmul, scaled_matmul_reference, scaled_weight
from qpipe.kernels.weight_only import matmul, matmul_reference

DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
GROUP_SIZES = (16, 32, 48, 64, 128, 256, -1)
# A result may be rounded to the other neighbour, which is up to one epsilon of the largest value.
TOLERANCES = {dtype: 2 * torch.finfo(dtype).eps for dtype in HALF_TYPES}


@dataclass(frozen=True)
class Check:
    name: str
    error: Callable[[], float]
    tolerance: float

    def run(self) -> str | None:
        """What is wrong, if anything."""
        torch.manual_seed(0)
        error = self.error()
        return None if error <= self.tolerance else f"{self.name}: error {error:.2g}, above {self.tolerance:.2g}"


def error_of(found: Tensor, wanted: Tensor) -> float:
    """The largest difference, as a share of the largest value. NaN passes no tolerance."""
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return float("nan")
    return ((found.float() - wanted.float()).abs().max() / wanted.float().abs().max()).item()


def random_rows(rows: int, inputs: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(rows, inputs, device=DEVICE, dtype=dtype)


def random_packed(
    outputs: int,
    inputs: int,
    bits: int,
    group_size: int,
    dtype: torch.dtype,
    full: bool = False,
    act_order: bool = False,
) -> PackedWeight:
    """A layer whose outputs are of the order of 1. `full` adds zero points and a bias."""
    size = inputs if group_size == -1 else group_size
    shape = (outputs, -(-inputs // size))
    shuffle = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))  # the same for gate and up
    return pack(
        torch.randint(2**bits, (outputs, inputs), device=DEVICE, dtype=torch.uint8),
        ((torch.rand(shape, device=DEVICE) + 0.5) * 4 / 2**bits / inputs**0.5).to(dtype),
        torch.randint(2**bits + 1, shape, device=DEVICE) if full else None,
        bits=bits,
        group_size=group_size,
        group_index=shuffle // size if act_order else None,
        bias=torch.randn(outputs, device=DEVICE) if full else None,
    )


def random_scaled(outputs: int, inputs: int, kind: torch.dtype, full: bool = False) -> ScaledWeight:
    """`full` adds a bias, and a fixed input scale at which some activations are clipped."""
    codes, scales = quantize_rows_reference(random_rows(outputs, inputs, torch.float32) / inputs**0.5, kind)
    if not full:
        return scaled_weight(codes, scales)
    return scaled_weight(codes, scales, bias=torch.randn(outputs), input_scale=scales.mean() * inputs**0.5 / 2)


def _matmul(rows: int, make: Callable[[], PackedWeight], tile: Tile | None = None) -> float:
    weight = make()
    x = random_rows(rows, weight.inputs, weight.dtype)
    return error_of(matmul(x, weight, tile), matmul_reference(x, weight))


def _weights(make: Callable[[], PackedWeight]) -> float:
    """The identity matrix reads each weight back."""
    weight = make()
    return error_of(matmul(torch.eye(weight.inputs, dtype=weight.dtype, device=DEVICE), weight).T, dequantize(weight))


def _gate_up(rows: int, make: Callable[[], PackedWeight], activation: str, tile: Tile) -> float:
    fused = fuse(make(), make(), activation)
    x = random_rows(rows, fused.weight.inputs, fused.weight.dtype)
    return error_of(gate_up(x, fused, tile), gate_up_reference(x, fused))


def _quantize(inputs: int, dtype: torch.dtype, kind: torch.dtype, scale: float | None) -> float:
    """The share of codes and scales that are not the reference's, bit for bit."""
    x = random_rows(5, inputs, dtype)
    x[1], x[2], x[3] = 0, (x[2] * 8).round() / 2, x[3] ** 5  # no peak; ties; a wide range
    given = None if scale is None else torch.tensor(scale, device=DEVICE)
    pairs = zip(quantize_rows(x, kind, given), quantize_rows_reference(x, kind, given), strict=True)
    return max((found.view(torch.uint8) != wanted.view(torch.uint8)).float().mean().item() for found, wanted in pairs)


def _scaled(rows: int, dtype: torch.dtype, make: Callable[[], ScaledWeight], tile: Tile | None = None) -> float:
    weight = make()
    x = random_rows(rows, weight.codes.shape[1], dtype)
    return error_of(scaled_matmul(x, weight, tile), scaled_matmul_reference(x, weight))


def _strided() -> float:
    weight = random_packed(40, 128, 4, 32, torch.float16)
    x = random_rows(6, 257, torch.float16)[:, 1::2].unflatten(0, (2, 3))
    empty = matmul(x[:0], weight)
    return error_of(torch.cat([empty, matmul(x, weight)]), matmul_reference(x, weight))


def _lost_nans(kind: torch.dtype) -> float:
    """The share of outputs that are finite in a row with a NaN, or not finite in another."""
    x = random_rows(2, 64, torch.float16)
    x[0, 5] = float("nan")
    finite = scaled_matmul(x, random_scaled(16, 64, kind)).isfinite()
    return (finite != x.isfinite().all(1, keepdim=True)).float().mean().item()


def _kinds() -> list[torch.dtype]:
    return [kind for kind, capability in CAPABILITIES.items() if supports(DEVICE, capability)]


def weight_only_checks() -> Iterator[Check]:
    styles = cycle(product((True, False), HALF_TYPES, (True, False)))
    for group_size, bits, rows in product(GROUP_SIZES, (4, 8), (1, 17, 70)):
        full, dtype, act_order = next(styles)
        make = partial(random_packed, 72, 592, bits, group_size, dtype, full, act_order)
        name = f"W{bits}A16 {dtype}, {rows} rows, groups of {group_size}, zeros {full}, act-order {act_order}"
        yield Check(name, partial(_matmul, rows, make), TOLERANCES[dtype])
    for (outputs, inputs), rows in product([(1, 1), (131, 77)], (1, 17, 70)):
        make = partial(random_packed, outputs, inputs, 4, 32, torch.float16, True, True)
        yield Check(f"W4A16 {outputs} x {inputs}, {rows} rows", partial(_matmul, rows, make), TOLERANCES[torch.float16])
    for bits, dtype in product((4, 8), HALF_TYPES):
        make = partial(random_packed, 64, 256, bits, 64, dtype)
        yield Check(f"W{bits}A16 {dtype}, each weight", partial(_weights, make), TOLERANCES[dtype] * INTERPRETED)
    make = partial(random_packed, 130, 128, 4, 128, torch.float16)
    yield Check("W4A16, several bands of rows", partial(_matmul, 1200, make), TOLERANCES[torch.float16])
    yield Check("W4A16, strided and empty batches", _strided, TOLERANCES[torch.float16])


def tile_checks() -> Iterator[Check]:
    """Each tile, plain and as gate-up, with a ragged last block in every direction."""
    styles = cycle(product(HALF_TYPES, (128, 32)))
    activations = cycle(ACTIVATIONS)
    for tile, bits in product(tiles_of(weight_only.TILES), (4, 8)):
        dtype, group_size = next(styles)
        make = partial(random_packed, 136, 2 * tile.inputs + 80, bits, group_size, dtype, True, bits == 4)
        name, rows = f"W{bits}A16 {dtype}, {tile}", tile.rows + 1
        yield Check(name, partial(_matmul, rows, make, tile), TOLERANCES[dtype])
        activation = next(activations)
        yield Check(f"{activation} gate-up {name}", partial(_gate_up, rows, make, activation, tile), TOLERANCES[dtype])


def scaled_checks() -> Iterator[Check]:
    for kind in _kinds():
        for (inputs, dtype), scale in product([(77, torch.float16), (9008, torch.bfloat16)], (None, 1.0)):
            name = f"quantize {inputs} {dtype} to {kind}, scale {scale}"
            yield Check(name, partial(_quantize, inputs, dtype, kind, scale), 0)
        for (rows, dtype), full in product([(1, torch.float16), (17, torch.bfloat16)], (True, False)):
            error = partial(_scaled, rows, dtype, partial(random_scaled, 67, 333, kind, full))
            yield Check(f"{kind} matmul {dtype}, {rows} rows, fixed scale {full}", error, TOLERANCES[dtype])
        for tile in tiles_of(scaled.TILES):
            make = partial(random_scaled, tile.outputs + 8, 2 * tile.inputs + 80, kind)
            error = partial(_scaled, tile.rows + 1, torch.float16, make, tile)
            yield Check(f"{kind} matmul, {tile}", error, TOLERANCES[torch.float16])
        yield Check(f"{kind} matmul, NaN", partial(_lost_nans, kind), 0)


def _far_rows(kind: torch.dtype | None) -> float:
    """Activations and outputs of more than 2 ** 31 elements: the last rows lie beyond."""
    x = random_rows(2**31 // 512 + 300, 512, torch.float16)
    if kind is None:
        packed = random_packed(512, 512, 4, 128, torch.float16)
        return error_of(matmul(x, packed, weight_only.TILES[2048][0])[-600:], matmul_reference(x[-600:], packed))
    weight = random_scaled(512, 512, kind)
    return error_of(scaled_matmul(x, weight, scaled.TILES[2048][0])[-600:], scaled_matmul_reference(x[-600:], weight))


def _far_weights(rows: int, kind: torch.dtype | None) -> float:
    """A weight of more than 2 ** 31 elements, made of copies of a small one."""
    x, copies = random_rows(rows, 8192, torch.float16), 2**31 // (384 * 4096) + 50
    if kind is None:
        part = random_packed(384, 8192, 8, 128, torch.float16)
        words, grids = part.words.repeat(1, copies, 1), part.grids.repeat(1, copies)
        found = matmul(x, replace(part, words=words, grids=grids, outputs=384 * copies))
        return error_of(found, matmul_reference(x, part).repeat(1, copies))
    small = random_scaled(384, 8192, kind)
    found = scaled_matmul(x, scaled_weight(small.codes.repeat(copies, 1), small.scales.repeat(copies)))
    return error_of(found, scaled_matmul_reference(x, small).repeat(1, copies))


def _captured() -> float:
    """A shape that is first met while a CUDA graph is being captured, where nothing can be timed."""
    weight, x = random_packed(264, 384, 4, 128, torch.float16), random_rows(1, 384, torch.float16)
    matmul(x, weight, weight_only.TILES[1][0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = matmul(x, weight)
    x.normal_()
    graph.replay()
    return error_of(out, matmul_reference(x, weight))


def gpu_checks() -> Iterator[Check]:
    """What the interpreter cannot do, or not in time. They need 12 GB of device memory."""
    tolerance = TOLERANCES[torch.float16]
    for kind in (None, torch.int8):
        yield Check(f"{kind or 'packed'} matmul, activations beyond 2 ** 31", partial(_far_rows, kind), tolerance)
    for rows, kind in ((1, None), (70, None), (1, torch.int8)):
        name = f"{kind or 'packed'} matmul, {rows} rows, weights beyond 2 ** 31"
        yield Check(name, partial(_far_weights, rows, kind), tolerance)
    yield Check("W4A16 in a CUDA graph, untuned", _captured, tolerance)


def tiles_of(table: dict[int, tuple[Tile, ...]]) -> list[Tile]:
    return list(dict.fromkeys(tile for tiles in table.values() for tile in tiles))


def matmul_checks() -> list[Check]:
    return [*weight_only_checks(), *tile_checks(), *scaled_checks(), *(() if INTERPRETED else gpu_checks())]


def run_checks(checks: list[Check]) -> bool:
    """Print what fails and a count. True when all pass."""
    faults, ran = [], 0
    for check in checks:
        try:
            faults += [fault] if (fault := check.run()) else []
            ran += 1
        except OutOfResources:  # the tuner passes over such a tile
            print(f"{check.name}: not run, as its tile needs more shared memory than this GPU has")
    print(*faults, f"{ran - len(faults)} of {ran} checks passed", sep="\n", flush=True)
    return not faults
