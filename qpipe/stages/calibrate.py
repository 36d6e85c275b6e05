"""Samples of text and of images, and the source model's statistics on them. Nothing for a data-free recipe."""

import math

from qpipe.checkpoint.tensors import Array
from qpipe.model.source import SourceModel
from qpipe.stages import Stage
from qpipe.support.files import Json, write_json


def run(stage: Stage) -> None:
    facts = {} if stage.inputs["needs"] == "nothing" else _calibrate(stage)
    write_json(stage.out / "calibration.json", {"format_version": 1, "tokens": 0, **facts})


def _calibrate(stage: Stage) -> Json:
    from qpipe.checkpoint.saving import save_tensors
    from qpipe.checkpoint.tokenizer import import_without_torch, load_tokenizer
    from qpipe.model.finite import require_finite
    from qpipe.solver.calibration.samples import Samples, cut_samples, hold_back
    from qpipe.solver.costs import HELD_BACK_TOKENS
    from qpipe.solver.methods import TOKENS_FILE

    model, text = stage.model(), stage.inputs["text"]
    if stage.inputs["needs"] == "tokens" and not text["images"]:
        import_without_torch()
    require_finite(model, stage.threads)
    notes = list[str]()
    lengths = _encode_images(stage, model, notes) if text["images"] else []
    tokenizer, length = load_tokenizer(model.side_files), text["length"]

    def cut(windows: int, more: int = 0) -> Samples:
        count = max(windows - round(sum(lengths) / length), math.ceil(windows / 4)) + more
        return cut_samples(stage.texts, tokenizer, count, length, text["column"], model.info.vocab_size)

    samples, others = cut(text["windows"]), {}
    notes = samples.facts["notes"] + notes
    if "normal_windows" in text:
        others["normal"], spare = cut(text["normal_windows"]).tokens, math.ceil(HELD_BACK_TOKENS / length)
        spare = min(spare, math.ceil(text["windows"] / 4))
        samples, others["held_back"] = hold_back(
            cut(text["windows"], spare), spare, len(samples.tokens), others["normal"]
        )
    save_tensors(stage.out / TOKENS_FILE, {"tokens": samples.tokens, **others})
    if stage.inputs["needs"] == "statistics":
        _collect(stage, model, samples.tokens)
    facts = {"tokens": samples.tokens.size + sum(lengths), "notes": notes}
    if lengths:
        facts["images"] = {"rows": len(lengths), "tokens": sum(lengths), "files": text["images"]["files"]}
    return samples.facts | facts


def _encode_images(stage: Stage, source: SourceModel, notes: list[str]) -> list[int]:
    """Returns the length of each row. They take the place of text samples, but for a quarter of those."""
    from qpipe.model.images import save_samples
    from qpipe.model.opening import open_model
    from qpipe.solver.calibration.image_samples import image_samples
    from qpipe.solver.costs import TOWERS_AT_ONCE
    from qpipe.solver.methods import IMAGES_FILE
    from qpipe.solver.workers import open_workers
    from qpipe.support.progress import track

    with open_workers(min(stage.threads, TOWERS_AT_ONCE), gpu=False) as workers:
        rows = image_samples(open_model(source), stage.texts, stage.inputs["text"], "calibration", workers, notes)
        done = [encoded for _, encoded in track(rows, "calibrate: images")]
    if done:
        save_samples(stage.out / IMAGES_FILE, done)
    return [own.tokens.numel() for own in done]


def _collect(stage: Stage, model: SourceModel, tokens: Array) -> None:
    from qpipe.solver.calibration.statistics import collect_statistics

    collect_statistics(model, tokens, stage.out, stage.work, stage.threads)
