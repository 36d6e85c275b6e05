"""The target's files. It packs; it never rounds."""

import shutil

from qpipe.quantization.store import QuantizedModel
from qpipe.stages import Stage
from qpipe.support.progress import track
from qpipe.targets import load_target


def run(stage: Stage) -> None:
    folder = stage.out / "model"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    target = load_target(stage.inputs["format"])
    model = QuantizedModel(stage.model(), stage.root / "quantize", target.FLOAT_ENDS)
    for _ in track(range(1), "export"):
        target.export(model, folder, stage.inputs["options"], stage.saved)
