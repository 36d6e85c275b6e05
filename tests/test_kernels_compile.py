"""Every autotune configuration compiles without a GPU, uses the tensor cores, and spills no register."""

from functools import cache
from itertools import product

import pytest
import torch

from qpipe.formats import FP8, BlockFormat, IntegerFormat
from qpipe.kernels import device, quantize_rows, scaled, weight_only
from qpipe.kernels.checks import tiles_of
from qpipe.kernels.launch import Launch
from qpipe.kernels.packing import CHUNK, pack
from qpipe.kernels.resources import resources_of

SIZE = 4096
SMALLEST_SHARED, HOPPER_SHARED = 99 * 1024, 227 * 1024
KINDS = [(torch.int8, 80), (torch.int8, 90), (torch.float8_e4m3fn, 89), (torch.float8_e4m3fn, 90)]
# Each tile is compiled in its commonest form, and in the form that needs the most registers and shared memory.
FORMS = {"W4A16": (4, 128, torch.float16, None), "W8A16 gate-up": (8, 32, torch.bfloat16, "gelu")}


@cache
def packed(bits, group_size, dtype):
    codes, scales = torch.zeros(256, SIZE, dtype=torch.uint8), torch.ones(256, SIZE // group_size, dtype=dtype)
    return pack(codes, scales, bits=bits, group_size=group_size, bias=torch.ones(256))


def check(launch, architecture, tile, table, hopper_instruction):
    found = resources_of(launch, architecture)
    assert found.spilled_bytes == 0
    assert ("wgmma.mma_async" if architecture == 90 and hopper_instruction else "mma.sync") in found.ptx
    runs_untimed = any(tiles[0] == tile for tiles in table.values())
    assert found.shared_bytes <= (SMALLEST_SHARED if runs_untimed and architecture < 90 else HOPPER_SHARED)


OFFERED = [
    (tile, form, architecture)
    for tile, form, architecture in product(tiles_of(weight_only.TILES), FORMS, (80, 90))
    if weight_only.is_offered(tile, FORMS[form][0], architecture)
]


@pytest.mark.parametrize(("tile", "form", "architecture"), OFFERED, ids=str)
def test_weight_only_tiles(tile, form, architecture):
    bits, group_size, dtype, activation = FORMS[form]
    x, out = torch.empty(1, SIZE, dtype=dtype), torch.empty(1, 128 if activation else 256, dtype=dtype)
    launch = weight_only.launch_of(x, packed(bits, group_size, dtype), out, activation, tile)
    check(launch, architecture, tile, weight_only.TILES, tile.inputs == CHUNK)


@pytest.mark.parametrize(("kind", "architecture"), KINDS, ids=str)
@pytest.mark.parametrize("tile", tiles_of(scaled.TILES), ids=str)
def test_scaled_tiles(tile, kind, architecture):
    weight = scaled.scaled_weight(torch.empty(256, SIZE, dtype=kind), torch.ones(256), bias=torch.ones(256))
    launch = scaled.launch_of(torch.empty(1, SIZE, dtype=kind), torch.ones(1), weight, torch.empty(1, 256).half(), tile)
    check(launch, architecture, tile, scaled.TILES, tile.outputs >= 64)


@pytest.mark.parametrize(("kind", "architecture"), KINDS, ids=str)
def test_activation_quantization(kind, architecture):
    x = torch.empty(1, 14336, dtype=torch.bfloat16)
    launch = quantize_rows.launch_of(x, None, torch.empty_like(x, dtype=kind), torch.ones(1))
    assert resources_of(launch, architecture).spilled_bytes == 0


# Every kernel and every kind of level, and the group that needs the most registers.
SOLVED = [
    (IntegerFormat(4, False, 128), 128, True, 80),
    (IntegerFormat(4, False, 128), 128, True, 90),
    (IntegerFormat(8, True), SIZE, False, 90),
    (BlockFormat("q6_k"), 16, False, 80),
    (BlockFormat("q4_k"), 32, True, 90),
    (BlockFormat("iq4_nl"), 32, False, 90),
    (FP8, 64, True, 90),
]


@pytest.mark.parametrize(("fmt", "width", "fed", "architecture"), SOLVED, ids=str)
def test_solver_kernels(fmt, width, fed, architecture, monkeypatch):
    launches = []
    monkeypatch.setattr(Launch, "__call__", lambda launch: launches.append(launch))
    monkeypatch.setattr(device, "supports", lambda *_: True)
    with torch.device("meta"):
        group = torch.empty(64, width), torch.empty(width, width) if fed else None, torch.empty(width)
        fmt.round(*group, fmt.fit(*group, fmt.shared(torch.empty(64, SIZE), 1.0)[:, 0], True))
    assert {resources_of(launch, architecture).spilled_bytes for launch in launches} == {0}
