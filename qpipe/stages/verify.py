"""Two gates. Fidelity: the runtime agrees with the dequantized model. Quality: the build is close to the source.

A failed verdict is a result like any other: it is stored, and the command exits with 3.
"""

import math
from dataclasses import replace

import torch

from qpipe.checkpoint.tensors import map_file
from qpipe.evaluate.reference import dequantized_reference, opened
from qpipe.model.survey import OWN_CODE
from qpipe.solver.calibration.samples import shared_fraction
from qpipe.solver.methods import TOKENS_FILE
from qpipe.solver.store import QuantizedModel
from qpipe.stages import Stage
from qpipe.support.files import write_json
from qpipe.targets import target_of
from qpipe.targets.judging import Judging
from qpipe.targets.trial import Check, Outcome, Trial

ON_IMAGES = "on rows with images"
_WORST_LAYERS = 5
_OVERLAP_LIMIT = 0.02


def _score_images(stage: Stage, model: QuantizedModel, outcome: Outcome, notes: list[str]) -> Outcome:
    """Of the dequantized model, as not every runtime scores a given answer. The image prompt holds them to it."""
    from qpipe.evaluate.images import score_images
    from qpipe.solver.calibration.image_samples import image_samples
    from qpipe.solver.workers import Workers

    network, here, own = opened(model.source), Workers(torch.device("cpu"), None), list[str]()
    rows = image_samples(network, stage.texts, stage.inputs["text"], "scoring", here, own)
    images = score_images(network, outcome.with_tower or model.floats, rows, same_tower=outcome.with_tower is None)
    notes += [f"scoring: {note}" for note in own]
    if not images:
        return outcome
    other_kl = outcome.other_kl | {ON_IMAGES: math.nan if images["kl"] is None else images["kl"]}
    return replace(outcome, other_kl=other_kl, facts=outcome.facts | {"images": images})


def _trial(stage: Stage, judging: Judging, model: QuantizedModel) -> Trial:
    target, tokenizer = judging.target, judging.tokenizer
    first = target.runnable(judging.tokens[:1], tokenizer, model.info)
    return Trial(
        build=stage.root / "export" / "model",
        tokenizer=tokenizer,
        threads=stage.threads,
        work=stage.work,
        context=judging.context,
        trusted=OWN_CODE in model.info.traits,
        model=model,
        device=target.settings.device,
        tokens=judging.tokens,
        sample=first[0],
        expected=dequantized_reference(model, first, round_activations=False).logits(0),
        emulated=dequantized_reference(model, first, True).logits(0) if model.quantizes_activations else None,
        score=judging.score,
        source=judging.reference.logits,
        examine=judging.examine,
        questions=judging.questions,
    )


def run(stage: Stage) -> None:
    torch.set_num_threads(stage.threads)
    inputs, source, target = stage.inputs, stage.model(), target_of(stage.inputs["target"])
    judging = Judging(target, source, stage.texts, inputs, is_ours=True)
    model = QuantizedModel(source, stage.root / "quantize", target.layout.float_ends)
    outcome = target.verify(trial := _trial(stage, judging, model))
    checks = [Check("mapping", own.passed, own.detail) for own in [judging.mapping] if own] + outcome.checks
    judging.check_reference(trial.expected)
    if inputs["text"]["images"]:
        outcome = _score_images(stage, model, outcome, judging.notes)
    if stage.task_files and judging.has_finite_references and all(check.passed for check in checks):
        judging.run_tasks(trial, stage.task_files)
    calibrated = stage.root / "calibrate" / TOKENS_FILE
    overlap = shared_fraction(judging.tokens, map_file(calibrated)["tokens"]) if calibrated.exists() else 0.0
    if overlap > _OVERLAP_LIMIT:
        judging.notes.append(
            f"{overlap:.0%} of the scoring text is also calibration text, so the scores flatter the build."
        )
    verdict = judging.verdict(replace(outcome, checks=checks), trial.build)
    by_error = sorted(model.layers, key=lambda own: -model.layers[own]["error"])
    verdict["quality"]["worst_layers"] = by_error[:_WORST_LAYERS]
    verdict["text"]["calibration_overlap"] = round(overlap, 4)
    write_json(stage.out / "verify.json", {"format_version": 1, **verdict})
