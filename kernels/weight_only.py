"""W4A16 and W8A16 matmul: 16-bit activations times a packed weight, summed in float32."""

from math import gcd

import torch
from torch import Tensor

from qpipe.errors import refusal
from qpipe.kernels.device import as_rows, require
from qpipe.kernels.gemm import gemm
from qpipe.kernels.gemv import gemv
from qpipe.kernels.launch import Launch, Tile, row_class, run_tuned
from qpipe.kernels.packing import CHUNK, PackedWeight, dequantize

# The tiles to time, by the most rows that they serve. One that reads several chunks in a step is the GEMV's. The first
# of each list also runs untimed, so it fits the 99 KB of shared memory that every supported GPU has.
TILES: dict[int, tuple[Tile, ...]] = {
    1: (Tile(1, 16, 1024, 8, 3), Tile(1, 32, 512, 4, 4), Tile(1, 16, 2048, 16, 3)),
    16: (Tile(16, 32, 512, 4, 3), Tile(16, 16, 512, 4, 3)),
    128: (Tile(64, 64, 128, 4, 4), Tile(16, 32, 512, 4, 3)),
    2048: (Tile(64, 64, 128, 4, 4), Tile(128, 128, 128, 8, 4), Tile(256, 128, 128, 8, 3)),
}


def is_offered(tile: Tile, bits: int, architecture: int) -> bool:
    """The tallest tile fits the registers only on Hopper, and the shared memory only at 4 bits."""
    return tile.rows <= 128 or (bits == 4 and architecture == 90)


def _tiles(size: int, bits: int, device: torch.device) -> list[Tile]:
    major, minor = (0, 0) if device.type == "cpu" else torch.cuda.get_device_capability(device)
    listed = next(tiles for most, tiles in TILES.items() if size <= most)
    return [tile for tile in listed if is_offered(tile, bits, 10 * major + minor)]


def matmul(x: Tensor, weight: PackedWeight, tile: Tile | None = None) -> Tensor:
    """[..., inputs] to [..., outputs]. Without a `tile`, the fastest is used."""
    return multiply(x, weight, weight.outputs, None, tile)


def matmul_reference(x: Tensor, weight: PackedWeight) -> Tensor:
    return sums_reference(x, weight).to(x.dtype)


def sums_reference(x: Tensor, weight: PackedWeight) -> Tensor:
    """The product and its bias, in float32."""
    sums = x.float() @ dequantize(weight).float().T
    return sums if weight.bias is None else sums + weight.bias[: weight.outputs]


def multiply(x: Tensor, weight: PackedWeight, outputs: int, activation: str | None, tile: Tile | None) -> Tensor:
    """The work of `matmul` and, with an activation, of `gate_up`."""
    rows = as_rows(x, weight.inputs, weight.words.device)
    if x.dtype != weight.dtype:
        raise refusal(
            f"the activations are {x.dtype} and the weight was packed for {weight.dtype}.",
            "pack it with scales of the activations' type.",
        )
    require(x.device)
    out = torch.empty(*x.shape[:-1], outputs, dtype=x.dtype, device=x.device)
    if out.numel() == 0:
        return out
    if weight.order is not None:
        rows = rows.index_select(1, weight.order)
    if tile is not None:
        launch_of(rows, weight, out, activation, tile)()
        return out
    size = row_class(rows.shape[0])
    run_tuned(
        (size, outputs, weight.inputs, weight.bits, weight.group_size, activation, x.dtype, x.device),
        lambda: _tiles(size, weight.bits, x.device),
        lambda tile: launch_of(rows, weight, out, activation, tile),
    )
    return out


def launch_of(x: Tensor, weight: PackedWeight, out: Tensor, activation: str | None, tile: Tile) -> Launch:
    rows, padded = x.shape[0], weight.words.shape[1]
    constants = {
        "OUTPUTS": out.shape[-1],
        "INPUTS": weight.inputs,
        "PADDED": padded,
        "BITS": weight.bits,
        "GROUP": weight.group_size,
        "SPAN": gcd(weight.group_size, CHUNK),
        "ACTIVATION": activation,
        "TILE_ROWS": tile.rows,
        "TILE_OUTPUTS": tile.outputs,
        "TILE_INPUTS": tile.inputs,
    }
    across, down = padded // tile.outputs, -(-rows // tile.rows)
    kernel, grid = (gemv, (across, down)) if tile.inputs > CHUNK else (gemm, (across * down, 1))
    return Launch(
        kernel, grid, (x, weight.words, weight.grids, weight.bias, out, rows), constants, tile.warps, tile.stages
    )
