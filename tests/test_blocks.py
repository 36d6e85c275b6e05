"""GGUF's block types against the `gguf` package's decoders."""

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quantize
from hypothesis import given
from hypothesis import strategies as st

from qpipe.formats import (
    IntegerFormat,
    block_format,
)
from qpipe.formats.gguf.packing import block_rows
from qpipe.formats.gguf.types import BLOCK_TYPES, fitting
from qpipe.formats.integer.rounding import round_to_integers
from qpipe.solver.cholesky import act_order, factorize
from qpipe.solver.compensation import Schedule
from qpipe.solver.workers import open_workers

WEIGHTS = (0.03 * np.random.default_rng(0).standard_t(6, (70, 512))).astype(np.float32)


def decoded(weight, name):
    return dequantize(block_rows(weight, slice(None)), GGMLQuantizationType[name.upper()])


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_the_bytes_decode_to_what_the_search_measured(name):
    kind, rounded = BLOCK_TYPES[name], block_format(name).round_to_nearest(WEIGHTS, 2)
    assert GGML_QUANT_SIZES[GGMLQuantizationType[name.upper()]] == (kind.values, kind.size)
    assert block_rows(rounded.weight, slice(None)).nbytes == block_format(name).nbytes(WEIGHTS.shape)
    assert np.square(decoded(rounded.weight, name) - WEIGHTS).sum(1) == pytest.approx(rounded.row_errors, rel=1e-3)
    assert rounded.error < 1.6 * 2.0**-kind.bits * (1.25 if kind.bits == 8 else 1)
    assert np.array_equal(block_format(name).round_to_nearest(WEIGHTS, 1).weight.codes, rounded.weight.codes)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_less_error_than_the_reference_encoder(name):
    kind = GGMLQuantizationType[name.upper()]
    theirs = np.square(dequantize(quantize(WEIGHTS, kind), kind) - WEIGHTS).sum()
    assert block_format(name).round_to_nearest(WEIGHTS, 1).row_errors.sum() < theirs


@given(
    st.sampled_from(list(BLOCK_TYPES)),
    st.sampled_from([0.0, 1e-30, 1e-7, 1e-3, 1.0, 3000.0]),
    st.sampled_from([0.0, -5.0, 5.0]),
    st.integers(0, 2**16),
)
def test_any_finite_row_is_stored_finite_and_near(name, size, shift, seed):
    rows = size * (np.random.default_rng(seed).uniform(-1, 1, (3, 256)) + shift).astype(np.float32)
    rows[1], rows[2, 32:] = rows[1, 0], 0
    found = decoded(block_format(name).round_to_nearest(rows, 1).weight, name)
    assert np.abs(found - rows).max() <= np.abs(rows).max() * 2.6 * 2.0 ** -min(BLOCK_TYPES[name].bits, 6) + 1e-5


def test_importance_moves_the_error_to_other_columns():
    importance = np.where(np.arange(512) % 8, 0.01, 1)
    plain, weighed = (block_format("q3_k").round_to_nearest(WEIGHTS, 1, own).weight for own in (None, importance))
    assert np.square(weighed.floats() - WEIGHTS)[:, ::8].sum() < 0.6 * np.square(plain.floats() - WEIGHTS)[:, ::8].sum()


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_error_compensation_stores_what_it_computed_and_lowers_the_outputs_error(name):
    random, fmt, weights = torch.Generator().manual_seed(0), block_format(name), torch.tensor(WEIGHTS)
    inputs = torch.randn(2048, 96, generator=random) @ torch.randn(96, 512, generator=random)
    inputs += torch.randn(2048, 512, generator=random)
    hessian, group = inputs.T @ inputs, fmt.group(512)
    with open_workers(1, gpu=False) as workers:
        factor = factorize(hessian, act_order(hessian.diagonal(), group, fmt.keeps_order), 0.05, workers)
    solved = Schedule(factor, group).quantize(weights, None, fmt, True, 0)
    np.testing.assert_allclose(decoded(fmt.pack(solved.codes, solved.scales), name), solved.values, atol=1e-6)
    plain = torch.tensor(block_format(name).round_to_nearest(WEIGHTS, 1).weight.floats())
    assert (inputs @ (solved.values - weights).T).norm() < 0.75 * (inputs @ (plain - weights).T).norm()


@pytest.mark.parametrize(
    "fmt",
    [IntegerFormat(4, True, 32), IntegerFormat(4, True, 128), IntegerFormat(4, True), IntegerFormat(8, True)],
    ids=str,
)
def test_a_symmetric_format_is_stored_exactly(fmt):
    weight = round_to_integers(WEIGHTS, fmt).weight
    assert np.array_equal(decoded(weight, f"q{fmt.bits}_0"), weight.floats())


def test_fallbacks():
    found = {name: fitting(name, 320).name for name in ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl")}
    assert list(found.values()) == ["q4_0", "q4_0", "q5_0", "q5_1", "q8_0", "iq4_nl"]
    assert fitting("q4_k", 512).name == "q4_k" and fitting("q4_k", 80) is None
