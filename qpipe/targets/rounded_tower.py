"""The stored result with some of its vision part rounded. That needs no data, so it is not stored."""

from collections.abc import Collection

from qpipe.checkpoint.tensors import Array
from qpipe.formats import Format, Quantized
from qpipe.solver.store import QuantizedModel


class WithRoundedTower(QuantizedModel):
    def __init__(self, model: QuantizedModel, fmt: Format, weights: Collection[str]) -> None:
        vars(self).update(vars(model))
        self._format, self._weights = fmt, frozenset(weights)

    def rounded(self, name: str) -> Quantized:
        return self._format.round_to_nearest(self.source.rows(name), 1).weight

    def floats(self, name: str, rows: Array | slice = slice(None)) -> Array:
        return self.rounded(name).floats(rows) if name in self._weights else super().floats(name, rows)

    def tensor(self, name: str) -> Quantized | Array:
        return self.rounded(name) if name in self._weights else super().tensor(name)
