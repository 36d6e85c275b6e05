"""FP4, FP8 by rows and tiles, MLX's grid and the codebooks, against other libraries' encoders and decoders."""

import ctypes
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, dequantize, quantize
from hypothesis import given
from hypothesis import strategies as st

from qpipe.checkpoint.minifloats import E4M3
from qpipe.checkpoint.tensors import narrowed
from qpipe.formats import FP8, AffineFormat, Fp4Format, Fp8Format, IntegerFormat, block_format, format_of
from qpipe.formats.gguf import vector_search
from qpipe.formats.gguf.packing import block_rows
from qpipe.runtime.inputs import as_nvfp4, rounded
from qpipe.solver.cholesky import act_order, factorize
from qpipe.solver.compensation import Schedule
from qpipe.solver.workers import open_workers

WEIGHTS = (0.03 * np.random.default_rng(0).standard_t(6, (150, 512))).astype(np.float32)
NVFP4, MXFP4 = Fp4Format("nvfp4"), Fp4Format("mxfp4")
AFFINE = [AffineFormat(*own) for own in ((2, 32, "float16"), (3, 128, "float32"), (5, 64, "bfloat16"))]
SOLVED = [NVFP4, MXFP4, Fp8Format("row"), *AFFINE]
EVERY = [*SOLVED, FP8, Fp8Format("block"), AffineFormat(8, 64, "bfloat16")]
CODEBOOKS = ["iq2_s", "iq3_xxs", "iq3_s"]


def error_of(values):
    return float(np.square(np.asarray(values, np.float64) - WEIGHTS).sum())


def own_error(fmt):
    return error_of(fmt.round_to_nearest(WEIGHTS).weight.floats())


@pytest.mark.parametrize("fmt", [*EVERY, Fp4Format("nvfp4", True), IntegerFormat(8, True, -1, True)], ids=str)
def test_the_record_gives_the_format_back_and_threads_change_nothing(fmt):
    one, three = (fmt.round_to_nearest(WEIGHTS, threads) for threads in (1, 3))
    assert format_of(fmt.record()) == fmt and one.weight.shape == WEIGHTS.shape
    assert np.array_equal(one.weight.floats(), three.weight.floats())
    assert np.square(one.weight.floats() - WEIGHTS).sum(1) == pytest.approx(one.row_errors, rel=1e-3)


@given(
    st.sampled_from(EVERY),
    st.sampled_from([0.0, 1e-30, 1e-7, 1e-3, 1.0, 3000.0]),
    st.sampled_from([0.0, -5.0, 5.0]),
    st.integers(0, 2**16),
)
def test_any_finite_row_is_stored_finite_and_near(fmt, size, shift, seed):
    rows = size * (np.random.default_rng(seed).uniform(-1, 1, (3, 256)) + shift).astype(np.float32)
    rows[1], rows[2, 32:] = rows[1, 0], 0
    found = fmt.round_to_nearest(rows).weight.floats()
    assert np.abs(found - rows).max() <= np.abs(rows).max() * {2: 0.7, 8: 0.07}.get(fmt.bits, 0.35) + 1e-5


@pytest.mark.parametrize("fmt", [NVFP4, FP8, AFFINE[0], block_format("iq3_s")], ids=str)
def test_a_nan_is_reported(fmt):
    rows = WEIGHTS[:4].copy()
    rows[2, 7] = np.nan
    assert not fmt.round_to_nearest(rows).is_finite


@pytest.mark.parametrize("fmt", SOLVED, ids=str)
def test_error_compensation_stores_what_it_computed_and_lowers_the_outputs_error(fmt):
    random, weights = torch.Generator().manual_seed(0), torch.tensor(WEIGHTS)
    inputs = torch.randn(2048, 96, generator=random) @ torch.randn(96, 512, generator=random)
    inputs += torch.randn(2048, 512, generator=random)
    hessian, group = inputs.T @ inputs, fmt.group(512)
    with open_workers(1, gpu=False) as workers:
        factor = factorize(hessian, act_order(hessian.diagonal(), group), 0.05, workers)
    solved = Schedule(factor, group).quantize(weights, None, fmt, True, float(weights.abs().max()))
    np.testing.assert_allclose(fmt.pack(solved.codes, solved.scales).floats(), solved.values, atol=1e-6)
    plain = torch.tensor(fmt.round_to_nearest(WEIGHTS).weight.floats())
    assert (inputs @ (solved.values - weights).T).norm() < 0.75 * (inputs @ (plain - weights).T).norm()


@pytest.mark.parametrize("fmt", [NVFP4, MXFP4], ids=str)
def test_the_solver_and_plain_rounding_search_the_same_scales(fmt):
    weights, alike = torch.tensor(WEIGHTS), torch.ones(fmt.group_size)
    shared = fmt.shared(weights, float(weights.abs().max())).flatten(0, 1)
    fitted = fmt.fit(weights.view(-1, fmt.group_size), None, alike, shared, True)
    assert (fitted[:, 2].numpy() == fmt.round_to_nearest(WEIGHTS).weight.scales.ravel()).mean() > 0.999


def test_mxfp4_is_ggufs_type_with_less_error_than_its_encoder():
    weight, kind = MXFP4.round_to_nearest(WEIGHTS).weight, GGMLQuantizationType.MXFP4
    assert np.array_equal(dequantize(block_rows(weight, slice(None)), kind), weight.floats())
    assert own_error(MXFP4) < 0.97 * error_of(dequantize(quantize(WEIGHTS, kind), kind))


def test_nvfp4_has_less_error_than_modelopts_and_only_normal_scales():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, second = NVFP4QTensor.quantize(torch.tensor(WEIGHTS), 16)
    assert own_error(NVFP4) < 0.8 * error_of(packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16}))
    weight = NVFP4.round_to_nearest(WEIGHTS * np.logspace(0, -8, len(WEIGHTS), dtype=np.float32)[:, None]).weight
    assert E4M3[weight.scales].min() == 2.0**-6 and np.array_equal(
        narrowed(weight.floats(), "bfloat16"), weight.floats()
    )


@pytest.mark.parametrize("scope", ["tensor", "row", "block"])
def test_fp8_codes_are_torchs_own_casts(scope):
    rows = WEIGHTS * np.logspace(0, -6, 512, dtype=np.float32)  # down to the subnormal codes
    weight = Fp8Format(scope).round_to_nearest(rows).weight
    ratios = torch.tensor(rows / weight.scales.repeat(512 // weight.scales.shape[1], 1))
    assert np.array_equal(weight.codes, ratios.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8))
    if scope == "block":
        assert np.array_equal(weight.scales, weight.scales[::128].repeat(128, 0)[:150])
        assert (np.frexp(weight.scales)[0] == 0.5).all()


@pytest.mark.parametrize("preset", ["NVFP4", "FP8_BLOCK", "FP8_DYNAMIC"])
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(preset):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    values, rule = torch.tensor(WEIGHTS)[None], preset_name_to_scheme(preset, []).input_activations
    divisor = torch.tensor([4096.0]) if preset == "NVFP4" else None
    wanted = fake_quantize(
        values, *compute_dynamic_scales_and_zp(values, rule, None, divisor), rule, global_scale=divisor
    )
    found = (
        rounded(values, torch.float8_e4m3fn, None, rule.group_size or 0)
        if divisor is None
        else as_nvfp4(values, 2**-12)
    )
    assert torch.isclose(found, wanted, rtol=1e-5).float().mean() > 0.9995


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_mlx_decodes_the_words_and_its_own_encoder_has_more_error(bits):
    import mlx.core as mx

    weight = (fmt := AffineFormat(bits, 64, "bfloat16")).round_to_nearest(WEIGHTS).weight
    given = (mx.array(own) for own in (weight.codes.view(np.uint32), weight.scales, weight.zeros))
    np.testing.assert_allclose(mx.dequantize(*given, 64, bits), weight.floats(), atol=1e-7)
    assert all(np.array_equal(narrowed(own, "bfloat16"), own) for own in (weight.scales, weight.zeros))
    words, *grid = mx.quantize(mx.array(WEIGHTS), 64, bits)
    theirs = mx.dequantize(words, *(own.astype(mx.bfloat16).astype(mx.float32) for own in grid), 64, bits)
    assert own_error(fmt) < 0.92 * error_of(theirs)


@pytest.mark.parametrize("name", [*CODEBOOKS, "iq4_xs"])
def test_i_quants_have_less_error_than_ggmls_encoder(name):
    library = ctypes.CDLL(
        str(next((Path(shutil.which("llama-server")).resolve().parents[1] / "lib").glob("libggml-base.*")))
    )
    kind, fmt, alike = GGMLQuantizationType[name.upper()], block_format(name), np.ones(512, np.float32)
    blocks = np.empty((len(WEIGHTS), fmt.nbytes((1, 512))), np.uint8)
    source, into, importance = (ctypes.c_void_p(own.ctypes.data) for own in (WEIGHTS, blocks, alike))
    library.ggml_quantize_chunk(int(kind), source, into, *map(ctypes.c_int64, (0, *WEIGHTS.shape)), importance)
    assert 0.5 < own_error(fmt) / error_of(dequantize(blocks, kind)) < 0.99


@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize("name", CODEBOOKS)
def test_a_gpus_search_for_vectors_is_the_cpus(name, fed):
    torch.manual_seed(0)
    fmt, weights = block_format(name), torch.tensor(WEIGHTS)
    size, shared = fmt.kind.group, fmt.shared(weights, 0)[:, 0]
    group = weights[:, :size], torch.randn(size, size).tril(-1) / 8 if fed else None, torch.rand(size) + 0.1
    scales = fmt.fit(*group, shared, False)[:, :1] * torch.tensor([1, 0.9])
    wanted, found = (
        search(name, fmt.rules.has_parity, *group, scales)
        for search in (vector_search.on_cpu, vector_search.by_products)
    )
    assert (found[0] == wanted[0]).all(2).float().mean() > 0.97
    assert float(found[2].sum()) == pytest.approx(float(wanted[2].sum()), rel=0.005)
