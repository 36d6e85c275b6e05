import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qpipe.checkpoint.saving import save_tensors
from qpipe.checkpoint.scan import largest_magnitude
from qpipe.checkpoint.tensors import RowReader, read_header, to_float32
from qpipe.formats import (
    IntegerFormat,
)
from qpipe.formats.integer import pack_nibbles
from qpipe.formats.integer.rounding import round_to_integers

FORMATS = st.builds(IntegerFormat, st.sampled_from([4, 8]), st.booleans(), st.sampled_from([-1, 4, 6, 48]))


def stored_as(kind, values):
    tensor = torch.tensor(values, dtype=torch.float32).to(kind)
    return tensor.view(torch.uint16).numpy() if kind == torch.bfloat16 else tensor.numpy()


@given(
    FORMATS, st.sampled_from([torch.bfloat16, torch.float16, torch.float32]), st.integers(-30, 8), st.integers(0, 999)
)
def test_every_weight_goes_to_its_nearest_level(fmt, kind, exponent, seed):
    random = np.random.default_rng(seed)
    weight = stored_as(kind, (random.normal(size=(5, 96)) + random.choice([0, 3, -3], (5, 1))) * 2.0**exponent)
    result, floats = round_to_integers(weight, fmt), to_float32(weight).astype(np.float64)
    stored = result.weight
    scales = stored.scales.astype(np.float64)[..., None, None]
    first = -(2 ** (fmt.bits - 1)) if fmt.symmetric else -stored.zeros.astype(int)[..., None, None]
    levels = (first + np.arange(2**fmt.bits)) * scales
    groups = floats.reshape(*stored.scales.shape, -1)
    nearest = np.abs(groups[..., None] - levels).min(-1)
    misses = np.abs(stored.floats() - floats).reshape(groups.shape)
    step = np.abs(scales[..., 0])
    assert (misses <= nearest + 1e-4 * step).all()
    assert (misses <= 1.1 * step).all()  # the format covers the group
    span = np.abs(groups).max(-1) / (2 ** (fmt.bits - 1) - 0.5)
    assert (step[..., 0] <= 1.01 * span + 2.0**-24).all()  # and is no wider than it must be
    assert result.row_errors == pytest.approx(np.square(misses).reshape(5, -1).sum(1), rel=1e-3, abs=1e-30)


def test_known_bytes():
    result = round_to_integers(np.array([[-8, 1, 7, -1], [4, -2, 0, 1]], np.float32), IntegerFormat(4, True)).weight
    assert result.scales.tolist() == [[1.0], [-0.5]]
    assert result.codes.tolist() == [[0x18, 0xF7], [0x48, 0xE0]]


@pytest.mark.parametrize("symmetric", [True, False])
def test_zero_and_tiny_groups_have_finite_scales(symmetric):
    weight = np.zeros((1, 12), np.float32)
    weight[0, 4:8], weight[0, 8:] = 1e-30, 0.25
    result = round_to_integers(weight, IntegerFormat(4, symmetric, 4)).weight
    assert np.isfinite(result.scales).all() and (result.scales != 0).all()
    assert result.floats() == pytest.approx(weight, abs=1e-3)


def test_the_thread_count_changes_nothing():
    weight = stored_as(torch.bfloat16, np.random.default_rng(0).normal(size=(2100, 3072)))
    one, many = (round_to_integers(weight, IntegerFormat(4, False, 64), threads) for threads in (1, 3))
    assert one.weight.codes.tobytes() == many.weight.codes.tobytes()
    assert one.error == many.error == pytest.approx(0.09, abs=0.01)


@given(st.lists(st.integers(-8, 7), min_size=1, max_size=33))
def test_nibbles_round_trip(values):
    assert IntegerFormat(4, True).unpack(pack_nibbles(np.array(values)))[: len(values)].tolist() == values


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, torch.float32])
def test_largest_magnitude(kind):
    assert largest_magnitude(stored_as(kind, [0.5, -96.0, 3.0])) == 96
    assert largest_magnitude(stored_as(kind, [1.0, -np.inf])) == np.inf
    assert np.isnan(largest_magnitude(stored_as(kind, [np.nan, np.inf])))


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, torch.float32])
def test_rounding_tells_the_largest_numbers_from_what_is_none(kind):
    def is_finite(value):
        return round_to_integers(
            stored_as(kind, [[1.0] * 64, [value] * 2 + [0.0] * 62]), IntegerFormat(4, True)
        ).is_finite

    assert [is_finite(own) for own in (torch.finfo(kind).max, np.inf, -np.inf, np.nan)] == [True, False, False, False]


@pytest.mark.parametrize("cache", [True, False])
def test_rows_read_from_a_file_round_as_the_array_does(tmp_path, cache):
    weight = np.random.default_rng(0).normal(size=(1500, 2048)).astype(np.float16)
    save_tensors(tmp_path / "w.safetensors", {"a": np.ones(3, np.float16), "w": weight})
    reader = RowReader(tmp_path, read_header(tmp_path / "w.safetensors").tensors["w"], cache)
    read, held = (round_to_integers(source, IntegerFormat(4, True, 64), 2) for source in (reader, weight))
    assert read.is_finite and read.weight.codes.tobytes() == held.weight.codes.tobytes()
    weight[-1, -1] = np.inf
    assert not round_to_integers(weight, IntegerFormat(4, True, 64)).is_finite
