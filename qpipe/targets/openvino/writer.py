"""Writes the folder that OpenVINO GenAI loads."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import openvino as ov

from qpipe import __version__
from qpipe.checkpoint.source import copy_files, side_files_in
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import write_json
from qpipe.support.following import followed
from qpipe.targets.openvino import MODEL_FILE
from qpipe.targets.openvino.converted import write_converted
from qpipe.targets.openvino.graph import Decoder


def write_build(model: QuantizedModel, folder: Path, float_vision: bool, saved: Callable[[Path], None]) -> None:
    def save(name: str, graph: ov.Model) -> None:
        _describe(graph, model)
        with followed(weights := (folder / name).with_suffix(".bin"), model.info.parameters // 2):
            ov.save_model(graph, folder / name, compress_to_fp16=False)
        saved(weights)

    side_files = model.source.side_files
    copy_files(side_files_in(side_files), side_files, folder)
    if model.info.vision:
        _write_whole(model, folder, float_vision, save)
    else:
        decoder = Decoder(model) if model.info.spec else _traced(model)
        save(MODEL_FILE, decoder.model)
        if model.source.tensor_map.vision or model.source.described.quantization:  # the source's would not be true
            write_json(folder / "config.json", model.source.config)
    write_converted(side_files, folder)


def _traced(model: QuantizedModel) -> Any:
    from qpipe.model.opening import open_model  # with torch, which a mapped model does without
    from qpipe.model.tracing import TEXT
    from qpipe.targets.openvino.traced import Traced

    return Traced(model, open_model(model.source), TEXT)


def _write_whole(model: QuantizedModel, folder: Path, is_float: bool, save: Callable[[str, ov.Model], None]) -> None:
    from qpipe.targets.openvino.vision.writer import write_whole

    write_whole(model, folder, is_float, save)


def _describe(graph: ov.Model, model: QuantizedModel) -> None:
    """The `runtime_options` are defaults that the plugins read."""
    # GPUs and NPUs run in FP16: this has them scale activations down around the products, against overflow.
    graph.set_rt_info("8.0", ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
    if not model.layers:  # the CPU's default is 8 bits
        graph.set_rt_info("f16", ["runtime_options", "KV_CACHE_PRECISION"])
    graph.set_rt_info(__version__, ["qpipe", "version"])
    formats = Counter(str(model.format(layer)) for layer in model.layers)
    graph.set_rt_info(
        ", ".join(f"{n} x {name}" for name, n in sorted(formats.items())) or "float", ["qpipe", "weights"]
    )
