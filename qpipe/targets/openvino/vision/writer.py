"""Writes a vision-language model's graphs, one at a time, and its config and its processor's files."""

import json
from collections.abc import Callable
from pathlib import Path

import openvino as ov

from qpipe.checkpoint.processor import load_image_processor
from qpipe.checkpoint.quantized import without_settings
from qpipe.checkpoint.source import PROCESSOR_FILES, copy_files
from qpipe.model.opening import open_model
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json, read_json, write_json
from qpipe.targets.openvino.glue import try_class
from qpipe.targets.openvino.graph import Decoder
from qpipe.targets.openvino.traced import Traced
from qpipe.targets.openvino.vision import file_of, phi3, type_of
from qpipe.targets.openvino.vision.phi3_layout import PHI3, PREFIX, SEPARATORS
from qpipe.targets.openvino.vision.programs import programs_of
from qpipe.targets.openvino.vision.settings import DEFAULTS, with_defaults
from qpipe.targets.openvino.vision.tensors import as_written

Save = Callable[[str, ov.Model], None]


def _settings(side_files: Path, kind: str, stated: Json) -> Json:
    """The image processor's, with its class's defaults, which are not GenAI's."""
    if kind in DEFAULTS:
        return with_defaults(kind, stated)
    processor = load_image_processor(side_files)
    unchanged = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}  # GenAI always normalizes
    return json.loads(processor.to_json_string()) | ({} if processor.do_normalize else unchanged)


def try_graphs(side_files: Path) -> None:
    config = read_json(side_files / "config.json")
    if (kind := config["model_type"]) != PHI3:  # whose code is qpipe's, and whose every size the plan has checked
        settings = _settings(side_files, kind, {})
        try_class(config, None, lambda model: programs_of(model, settings).values())


def write_whole(model: QuantizedModel, folder: Path, is_float: bool, save: Save) -> None:
    side_files, kind, tensors = model.source.side_files, type_of(model.info), as_written(model, is_float)
    settings = _settings(side_files, kind, model.info.vision["processor"])
    config = without_settings(read_json(side_files / "config.json"))
    if kind == PHI3:
        decoder, network, programs = Decoder(model, takes_ids=False), phi3.open_embedding(model.source), phi3.PROGRAMS
        save(file_of("language"), decoder.model)
        save(file_of("text_embeddings"), decoder.embeddings())
        config |= {name: model.floats(PREFIX + name).tolist() for name in SEPARATORS}
        config["hidden_size"] = model.spec.hidden_size  # if it is absent, GenAI has another model's
    else:
        network = open_model(model.source)
        programs = programs_of(network.module, settings)
    for part, program in programs.items():
        traced = Traced(tensors, network, program, always_sees_ahead=kind == "gemma3")
        save(file_of(part), traced.model)
    write_json(folder / "config.json", config)
    copy_files((name for name in PROCESSOR_FILES if (side_files / name).exists()), side_files, folder)
    write_json(folder / "preprocessor_config.json", settings)
    if (joint := folder / "processor_config.json").exists() and "image_processor" in read_json(joint):
        write_json(joint, read_json(joint) | {"image_processor": settings})
