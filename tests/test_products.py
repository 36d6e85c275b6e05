"""The solver's products, against float64."""

import gc
import os
import platform
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from qpipe.solver import hessians, int16, products
from qpipe.solver.int16_loops import has_instructions
from qpipe.solver.workers import Workers

integers = pytest.mark.skipif(not has_instructions(), reason="needs AVX2")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def in_integers(left, right):
    result = torch.full((len(left), len(right)), torch.nan)
    int16.multiply(int16.pack(left), int16.pack(right), result)
    return result


def assert_close(found, left, right):
    """Each entry of left rightᵀ, by the lengths of its own two vectors."""
    left, right = left.double(), right.double()
    sizes = left.norm(dim=1)[:, None] * right.norm(dim=1)
    assert ((found - left @ right.T).abs() <= 2e-4 * sizes).all()


def summed(inputs, targets, threads=1, start=0, onto=None):
    with ThreadPoolExecutor(threads) as pool:
        workers = Workers(torch.device("cpu"), pool, threads)
        return hessians.sums(lambda rows: (inputs[rows], targets[rows]), start, len(inputs), workers, onto)


LAYOUTS = {
    "rows": lambda own: own,
    "columns": lambda own: own.T.contiguous().T,
    "inside wider rows": lambda own: torch.nn.functional.pad(own, (3, 2), value=torch.nan)[:, 3:-2],
    "inside taller columns": lambda own: (
        torch.nn.functional.pad(own.T, (3, 2), value=torch.nan).contiguous()[:, 3:-2].T
    ),
    "every other value": lambda own: own.repeat_interleave(2, 1)[:, ::2],
}


@integers
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 17), (16, 512, 32), (37, 1031, 53), (1043, 514, 275)])
def test_any_shape_gives_the_same_bytes_in_any_layout(shape):
    rows, depth, columns = shape
    left, right = normal(rows, depth), normal(columns, depth, seed=1)
    first, *others = [in_integers(layout(left), layout(right)) for layout in LAYOUTS.values()]
    assert_close(first, left, right)
    assert all(torch.equal(first, other) for other in others)


@integers
def test_the_largest_sums_and_values_do_not_overflow():
    vectors = torch.cat([torch.ones(1, 1024), normal(1, 1024).sign(), torch.eye(1024)[:4]])
    vectors = torch.cat([vectors, -vectors])
    assert torch.allclose(in_integers(vectors, vectors), vectors @ vectors.T, rtol=2e-3, atol=1e-3)


@integers
def test_vectors_of_any_size_keep_their_digits():
    left = normal(20, 700) * torch.logspace(-25, 25, 20)[:, None]
    right = normal(18, 700) * torch.logspace(-6, 6, 18)[:, None]
    left[3] = 0
    assert_close(in_integers(left, right), left, right)


@integers
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e25])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_what_is_not_finite_in_floats_is_not_in_integers(value, layout):
    vectors = normal(35, 600)
    vectors[2, 5] = vectors[33, 599] = value
    vectors[7] = 0
    own = LAYOUTS[layout](vectors)
    assert torch.equal(in_integers(own, own).isfinite(), (vectors @ vectors.T).isfinite())


@pytest.mark.parametrize("shape", [(7, 9, 5), (0, 300, 300), (300, 0, 300), (290, 3001, 270)])
def test_a_product_of_any_size(shape):
    rows, depth, columns = shape
    left, right = normal(rows, depth), normal(depth, columns)
    assert_close(products.product(left, right), left, right.T)


@pytest.mark.parametrize("tokens", [1, 70])
def test_linear_takes_batches_and_a_bias(tokens):
    inputs, weight, bias = normal(3, tokens, 300), normal(300, 200).T, normal(200)
    found = products.linear(inputs, weight, bias)
    assert found.shape == (3, tokens, 200)
    assert_close((found - bias).flatten(0, 1), inputs.flatten(0, 1), weight)


@integers
def test_a_weight_is_packed_once_and_freed_with_its_tensor(monkeypatch):
    packed, pack = [], int16.pack

    def counting(vectors):
        found = pack(vectors)
        packed.extend([weakref.ref(found)] if len(vectors) == 400 else [])
        return found

    monkeypatch.setattr(int16, "pack", counting)
    weights = [normal(400, 300)] * 8
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(products.linear, normal(8, 128, 300), weights))
    assert len(packed) == 1 and packed[0]() is not None
    weights.clear()
    gc.collect()
    assert packed[0]() is None


@pytest.mark.parametrize(("tokens", "width"), [(2100, 40), (4701, 267)])
def test_sums_weigh_each_channel_alike_on_any_number_of_threads(tokens, width):
    inputs, targets = normal(tokens, width) * torch.logspace(-4, 4, width), normal(tokens, 101)
    one, three = (summed(inputs, targets, threads, start=3) for threads in (1, 3))
    assert_close(one.hessian, inputs[3:].T, inputs[3:].T)
    assert_close(one.cross, targets[3:].T, inputs[3:].T)
    assert torch.equal(one.hessian, one.hessian.T)
    assert torch.equal(one.hessian, three.hessian) and torch.equal(one.cross, three.cross)
    before = summed(inputs[:3], targets[:3]).hessian
    assert_close(summed(inputs, targets, start=3, onto=before).hessian, inputs.T, inputs.T)


def test_sums_on_another_device_read_nothing_back():
    inputs, targets = torch.empty(50_000, 5000, device="meta"), torch.empty(50_000, 30, device="meta")
    found = hessians.sums(lambda rows: (inputs[rows], targets[rows]), 0, 50_000, Workers(inputs.device, None))
    assert found.hessian.shape == (5000, 5000) and found.cross.shape == (30, 5000)


def test_a_cpu_without_the_instructions_multiplies_floats(monkeypatch):
    monkeypatch.setattr(products, "has_instructions", lambda: False)
    monkeypatch.delattr(int16, "multiply")
    inputs = normal(300, 300)
    assert_close(products.product(inputs, inputs.T), inputs, inputs)
    assert_close(products.linear(inputs, inputs), inputs, inputs)
    assert_close(summed(inputs, inputs).hessian, inputs.T, inputs.T)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
def test_the_loops_compile_for_avx512(tmp_path):
    script = """
from qpipe.solver.int16_loops import add_tiles, pack_panels
pack_panels.compile("(float32[::1], intp, intp, intp, intp, int32[:, :, :, ::1])")
add_tiles.compile("(int32[:, :, :, ::1], int32[:, :, :, ::1], intp, float32[:, ::1], intp, intp, boolean, boolean)")
print(*add_tiles.inspect_asm().values())
"""
    target = {"NUMBA_CPU_NAME": "sapphirerapids", "NUMBA_CPU_FEATURES": "+avx2,+avx512f,+avx512bw,+avx512vnni"}
    environment = os.environ | target | {"NUMBA_CACHE_DIR": str(tmp_path)}
    code = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert any("vpdpwssd" in line and "zmm" in line for line in code.stdout.splitlines())
