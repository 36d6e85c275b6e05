"""The stored result with its vision part rounded. That needs no data, so it is not stored."""

from qpipe.checkpoint.tensors import Array
from qpipe.formats import Quantized
from qpipe.solver.store import QuantizedModel
from qpipe.targets.openvino.vision import TOWER_FORMAT, is_tower_layer


class WithRoundedTower(QuantizedModel):
    def __init__(self, model: QuantizedModel) -> None:
        vars(self).update(vars(model))

    def _rounded(self, name: str) -> Quantized:
        return TOWER_FORMAT.round_to_nearest(self.source.rows(name), 1).weight

    def floats(self, name: str, rows: Array | slice = slice(None)) -> Array:
        return self._rounded(name).floats(rows) if is_tower_layer(self.info, name) else super().floats(name, rows)

    def tensor(self, name: str) -> Quantized | Array:
        return self._rounded(name) if is_tower_layer(self.info, name) else super().tensor(name)


def as_written(model: QuantizedModel, float_vision: bool) -> QuantizedModel:
    return model if float_vision or not model.layers else WithRoundedTower(model)
