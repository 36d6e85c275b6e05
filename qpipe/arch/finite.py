"""Refuses a source with a NaN or an infinity, by tensor name. Rounding would turn it into an ordinary code."""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from qpipe.arch.model import FloatModel, is_derived
from qpipe.checkpoint.scan import largest_magnitude
from qpipe.errors import Refusal, refusal, some_of

_ROWS = 4096


def peak_of(model: FloatModel, name: str) -> float:
    """A tensor's largest magnitude, with a slice of it in memory at a time."""
    info = model.tensor_map.used[name]
    if not is_derived(model.spec, model.tensor_map, name):
        return largest_magnitude(model.raw(name))
    slices = (slice(at, at + _ROWS) for at in range(0, info.shape[0], _ROWS))
    return float(np.max([largest_magnitude(model.floats(name, rows)) for rows in slices]))


def require_finite(model: FloatModel, threads: int, names: Iterable[str] | None = None) -> None:
    """Check some tensors, or the whole model: a pass at the disk's speed, before work that is much slower."""
    listed = list(model.tensor_map.used if names is None else names)
    with ThreadPoolExecutor(threads) as pool:
        peaks = pool.map(lambda name: peak_of(model, name), listed)
        broken = [name for name, peak in zip(listed, peaks, strict=True) if not math.isfinite(peak)]
    if broken:
        raise not_finite(broken)


def not_finite(names: list[str]) -> Refusal:
    return refusal(f"the source has NaN or infinite values in {some_of(names)}.", "use an undamaged checkpoint.")
