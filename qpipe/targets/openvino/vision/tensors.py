"""The weights that a build's graphs hold."""

from qpipe.solver.store import QuantizedModel
from qpipe.targets.openvino.vision import TOWER_FORMAT, is_tower_layer
from qpipe.targets.rounded_tower import WithRoundedTower


def as_written(model: QuantizedModel, float_vision: bool) -> QuantizedModel:
    layers = [name for name in model.source.tensor_map.towers if is_tower_layer(model.info, name)]
    return model if float_vision or not model.layers else WithRoundedTower(model, TOWER_FORMAT, layers)
