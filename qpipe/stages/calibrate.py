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
    from qpipe.checkpoint.tokenizer import load_tokenizer
    from qpipe.model.finite import require_finite
    from qpipe.solver.calibration.samples import cut_samples
    from qpipe.solver.methods import TOKENS_FILE

    model, text = stage.model(), stage.inputs["text"]
    require_finite(model, stage.threads)
    notes = list[str]()
    lengths = _encode_images(stage, model, notes) if text["images"] else []
    count = max(text["windows"] - round(sum(lengths) / text["length"]), math.ceil(text["windows"] / 4))
    wanted = count, text["length"], text["column"], model.info.vocab_size
    samples = cut_samples(stage.texts, load_tokenizer(model.side_files), *wanted)
    save_tensors(stage.out / TOKENS_FILE, {"tokens": samples.tokens})
    if stage.inputs["needs"] == "statistics":
        _collect(stage, model, samples.tokens)
    facts = {"tokens": samples.tokens.size + sum(lengths), "notes": samples.facts["notes"] + notes}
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
