"""What the solver asks of a GPU, counted on the CPU: its uploads, its launches, and its waits for a result."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from qpipe.checkpoint.tensors import to_float32
from qpipe.formats import IntegerFormat
from qpipe.solver import driver, layers, prefetch
from qpipe.solver.hessians import Hessians, Statistics
from qpipe.solver.matrix import Matrix
from qpipe.solver.techniques import Techniques
from qpipe.solver.workers import Workers
from tests.models import make_model
from tests.running import Build
from tests.test_new_families import error_of

AS_A_GPU = Workers(torch.device("cpu"), None, memory=2**36)
TEXT = ("calib.samples=16", "calib.seq_len=64", "quant.solver.device=cpu")


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = self.waits = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.launches += not function.is_view and "empty" not in function.__name__
        self.waits += function.__name__.startswith(("_local_scalar_dense", "nonzero"))
        return function(*args, **kwargs or {})


def test_each_matrix_is_uploaded_once_a_block_ahead_and_never_widened_on_the_host(tmp_path, monkeypatch):
    model = make_model(tmp_path / "m", num_hidden_layers=3)
    on_cpu, build = Build(model, *TEXT, until="quantize"), Build(model, *TEXT, until="calibrate")
    events, load, used = [], prefetch.Prefetcher._load, prefetch.Prefetcher.floats
    widened, dequantize = Counter(), IntegerFormat.dequantize

    def floats(self, name, rows):
        values = used(self, name, rows)
        for own in self._held.values():
            own.result()
        return events.append(("used", name)) or values

    monkeypatch.setattr(driver, "open_workers", contextmanager(lambda *_: (yield AS_A_GPU)))
    monkeypatch.setattr(prefetch, "upload", lambda stored, _: torch.from_numpy(to_float32(stored)))
    monkeypatch.setattr(
        prefetch.Prefetcher, "_load", lambda self, name: events.append(("sent", name)) or load(self, name)
    )
    monkeypatch.setattr(prefetch.Prefetcher, "floats", floats)
    monkeypatch.setattr(
        IntegerFormat, "dequantize", lambda own, *rest: widened.update([own.bits]) or dequantize(own, *rest)
    )
    build.run("quantize")
    info = build.plan.info
    assert Counter(name for kind, name in events if kind == "sent") == {
        own.weight: 1 for own in info.linears if own is not info.embedding
    }
    for block, following in zip(info.by_block, info.by_block[1:], strict=False):
        assert max(events.index(("sent", own.weight)) for own in following) < events.index(("used", block[-1].weight))
    assert set(widened) == {8}  # the embedding's rows
    assert error_of(build, model) < 1.25 * error_of(on_cpu, model)


def counted(rows, groups):
    torch.manual_seed(0)
    inputs, weights = (
        torch.randn(900, 24) @ torch.randn(24, 32 * groups) + torch.randn(900, 32 * groups),
        torch.randn(rows, 32 * groups),
    )
    seen = Statistics(*(Hessians(own.T @ own, None) for own in inputs.split(800)), 900)
    use = Techniques(feedback=True, correction=0, search=True, balance=False, weighting=True, trials=False)
    with Counting() as counts:
        layers.solve([Matrix(IntegerFormat(4, True, 32), rows, weights.__getitem__)], seen, None, use, AS_A_GPU)
    return np.array([counts.launches, counts.waits])


def test_launches_follow_the_groups_and_not_the_rows_and_no_group_waits(monkeypatch):
    """A format's `fit` and `round` are a launch each on a GPU, which tests/test_format_kernels.py holds."""

    def uncounted(run):
        return lambda *args: _disable_current_modes()(run)(*args)

    for name in ("fit", "round"):
        monkeypatch.setattr(IntegerFormat, name, uncounted(getattr(IntegerFormat, name)))
    small = counted(64, 4)
    assert list(counted(4096, 4)) == list(small)
    launches, waits = (counted(64, 12) - small) / 8
    assert launches <= 2 * 12 and waits == 0  # in the trial, and for the whole matrix


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("dtype", [np.uint16, np.float16, np.float32, np.float64])
def test_an_upload_to_a_gpu_keeps_every_value(dtype):
    stored = (np.arange(35).reshape(5, 7) + 16000).astype(dtype)
    assert np.array_equal(prefetch.upload(stored, torch.device("cuda")).float().cpu(), to_float32(stored))
