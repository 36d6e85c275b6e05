"""Writes the folder that OpenVINO GenAI loads."""

import shutil
from collections.abc import Callable
from pathlib import Path

import openvino as ov

from qpipe.checkpoint.source import SIDE_FILES
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.quantization.store import QuantizedModel
from qpipe.targets.openvino.graph import Decoder
from qpipe.targets.openvino.tokenizer import write_generation_config, write_tokenizer

MODEL_FILE = "openvino_model.xml"


def write_build(model: QuantizedModel, folder: Path, saved: Callable[[Path], None]) -> None:
    decoder = Decoder(model)
    ov.save_model(decoder.model, folder / MODEL_FILE, compress_to_fp16=False)
    saved((folder / MODEL_FILE).with_suffix(".bin"))
    side_files = model.source.side_files
    for name in SIDE_FILES:
        if (side_files / name).exists():
            shutil.copyfile(side_files / name, folder / name)
    tokenizer = load_tokenizer(side_files)
    write_tokenizer(tokenizer, folder)
    write_generation_config(side_files, tokenizer, folder)
