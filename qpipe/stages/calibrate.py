"""Token windows, and the float model's statistics on them. Nothing for a data-free recipe."""

from qpipe.stages import Stage
from qpipe.support.files import Json, write_json


def run(stage: Stage) -> None:
    facts = {} if stage.inputs["needs"] == "nothing" else _calibrate(stage)
    write_json(stage.out / "calibration.json", {"format_version": 1, "tokens": 0, **facts})


def _calibrate(stage: Stage) -> Json:
    from qpipe.arch.finite import require_finite
    from qpipe.calibration.windows import cut_windows
    from qpipe.checkpoint.saving import save_tensors
    from qpipe.checkpoint.tokenizer import load_tokenizer
    from qpipe.quantization.methods import TOKENS_FILE

    model, text = stage.model(), stage.inputs["text"]
    require_finite(model, stage.threads)
    windows = cut_windows(stage.texts, load_tokenizer(model.side_files), text["windows"], text["length"])
    save_tensors(stage.out / TOKENS_FILE, {"tokens": windows.tokens})
    if stage.inputs["needs"] == "statistics":
        from qpipe.calibration.statistics import collect_statistics

        collect_statistics(model, windows.tokens, stage.out, stage.work, stage.threads)
    return windows.facts
