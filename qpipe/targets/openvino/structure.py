"""Checks of the saved graph's structure, for faults that a short run cannot show."""

from typing import Any

import numpy as np
import openvino as ov
from openvino._offline_transformations import paged_attention_transformation
from openvino.passes import ConstantFolding, Manager

from qpipe.arch.spec import ModelSpec
from qpipe.errors import some_of
from qpipe.quantization.store import ACTIVATION_LEVELS, QuantizedModel
from qpipe.targets import Check

_WINDOW_INPUT = 10  # of PagedAttentionExtension


def producer(node: Any, port: int = 0) -> Any:
    return node.input_value(port).get_node()


def activation_ranges(graph: Any, model: QuantizedModel) -> Check:
    """Each linear layer must round its inputs to the calibrated range, or not at all."""
    nodes, wrong = {node.get_friendly_name(): node for node in graph.get_ops()}, []
    for module in model.spec.matrices():
        ends = model.stored(f"{module.name}.input_range")
        source = producer(nodes[module.name]) if module.name in nodes else None
        found = None
        if source is not None and source.get_type_name() == "FakeQuantize":
            found = [producer(source, port).get_data().item() for port in range(1, 5)]
            found.append(source.get_attributes()["levels"])
        if found != (None if ends is None else [*map(float, np.tile(ends, 2)), ACTIVATION_LEVELS]):
            wrong.append(module.name)
    return Check("activation ranges", not wrong, f"wrong at {some_of(wrong)}." if wrong else "as calibrated")


def without_activation_rounding(graph: Any) -> Any:
    for node in graph.get_ops():
        if node.get_type_name() == "FakeQuantize":
            node.output(0).replace(node.input_value(0))
    return graph


def paged_windows(graph: Any, spec: ModelSpec) -> Check:
    """The paged mode drops a mask that it does not recognise, without a word. A window can be too long to try."""
    paged_attention_transformation(graph)
    layers = [node for node in graph.get_ordered_ops() if node.get_type_name() == "PagedAttentionExtension"]
    found = []
    for layer in layers:
        window, manager = ov.Model([layer.input_value(_WINDOW_INPUT)], []).clone(), Manager()
        manager.register_pass(ConstantFolding())
        manager.run_passes(window)
        found.append(int(producer(window.get_results()[0]).get_data().item()) or None)
    passed = found == list(spec.windows)
    return Check("paged windows", passed, "kept in every layer" if passed else f"{found}, not {list(spec.windows)}.")
