"""Two gates. Fidelity: the runtime agrees with the dequantized model. Quality: KL to the source is under the limit.

A failed verdict is a result like any other: it is stored, and the command exits with 3.
"""

import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from qpipe.checkpoint.tensors import Array, map_file
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.errors import QpipeError
from qpipe.evaluate.reference import dequantized_reference, opened
from qpipe.evaluate.scores import Scores
from qpipe.model.mapping_check import compare_maths
from qpipe.model.opening import has_own_class
from qpipe.model.source import SourceModel
from qpipe.solver.calibration.samples import cut_samples, shared_fraction
from qpipe.solver.methods import TOKENS_FILE
from qpipe.solver.store import QuantizedModel
from qpipe.stages import Stage
from qpipe.support.files import Json, read_json, write_json
from qpipe.targets import target_of
from qpipe.targets.scoring import source_outputs
from qpipe.targets.trial import SAMPLE_PROMPT, Check, Outcome, Trial

ON_IMAGES = "on rows with images"
_WORST_LAYERS = 5
_OVERLAP_LIMIT = 0.02


def _maths_check(source: SourceModel, memo: Path) -> list[Check]:
    """A build from a wrong mapping can agree with the class on short texts. `memo` serves the model's other builds."""
    with suppress(QpipeError, KeyError):
        return [Check(**read_json(memo)["check"])]
    found = compare_maths(source)
    if found is None:
        return []
    check = Check("mapping", found.passed, found.detail)
    write_json(memo, {"format_version": 1, "check": asdict(check)})
    return [check]


def _reference(source: SourceModel, notes: list[str]) -> Json:
    """What the scores are measured from. It adds a note where that is less than the float model on its own code."""
    label, is_checked = opened(source).label, has_own_class(source)
    if not is_checked:
        notes.append(
            f"the reference is unchecked: no class of transformers has this model's type, so {label} computes it."
        )
    return {"code": label, "checked": is_checked, "quantized": source.described.quantized_as or None}


def _score_images(stage: Stage, model: QuantizedModel, outcome: Outcome, notes: list[str]) -> Json | None:
    """Of the dequantized model, as not every runtime scores a given answer. The image prompt holds them to it."""
    from qpipe.evaluate.images import score_images
    from qpipe.solver.calibration.image_samples import image_samples
    from qpipe.solver.workers import Workers

    network, here = opened(model.source), Workers(torch.device("cpu"), None)
    rows = image_samples(network, stage.texts, stage.inputs["text"], "scoring", here, notes)
    return score_images(network, outcome.with_tower or model.floats, rows, same_tower=outcome.with_tower is None)


def run(stage: Stage) -> None:
    torch.set_num_threads(stage.threads)
    inputs, source = stage.inputs, stage.model()
    target, scores = target_of(inputs["target"]), Scores()
    model, tokenizer = (
        QuantizedModel(source, stage.root / "quantize", target.layout.float_ends),
        load_tokenizer(source.side_files),
    )
    count, length, column = (inputs["text"][key] for key in ("windows", "length", "column"))
    samples = cut_samples(stage.texts, tokenizer, count, length, column, source.info.vocab_size)
    tokens = target.runnable(samples.tokens, tokenizer, source.info)
    samples.facts.update(length=tokens.shape[1], tokens=tokens.size)
    reference, sample, memo = source_outputs(source, tokenizer, tokens)
    expected = dequantized_reference(model, tokens[:1], round_activations=False).logits(0)
    emulated = dequantized_reference(model, tokens[:1], True).logits(0) if model.quantizes_activations else None

    finite = [bool(np.isfinite(expected.max(1)).all())]

    def score(index: int, logits: Array) -> None:
        wanted = reference.logits(index)[: len(logits)]
        finite.append(bool(np.isfinite(wanted.max(1)).all()))
        scores.add(tokens[index, : len(logits)], wanted, logits)

    build = stage.root / "export" / "model"
    trial = Trial(
        build,
        model,
        tokenizer,
        target.settings.device,
        stage.threads,
        tokens,
        expected,
        emulated,
        score,
        stage.work,
        reference.logits,
        sample,
    )
    outcome = target.verify(trial)

    checks = [*_maths_check(source, memo.with_suffix(".json")), *outcome.checks]
    checks += [] if all(finite) else [Check("reference", False, "the reference's own logits are not finite")]
    faithful = all(check.passed for check in checks)
    notes = samples.facts.pop("notes")
    images = _score_images(stage, model, outcome, notes) if inputs["text"]["images"] else None
    other_kl = outcome.other_kl | ({ON_IMAGES: math.nan if images["kl"] is None else images["kl"]} if images else {})
    good = all(kl <= inputs["max_kl"] for kl in (scores.kl, *other_kl.values()))
    worst = sorted(model.layers, key=lambda name: -model.layers[name]["error"])[:_WORST_LAYERS]
    calibrated = stage.root / "calibrate" / TOKENS_FILE
    overlap = shared_fraction(tokens, map_file(calibrated)["tokens"]) if calibrated.exists() else 0.0
    notes = [f"scoring: {note}" for note in notes]
    if overlap > _OVERLAP_LIMIT:
        notes.append(f"{overlap:.0%} of the scoring text is also calibration text, so the scores flatter the build.")
    verdict = {
        "format_version": 1,
        "passed": faithful and good,
        "runtime": outcome.runtime,
        "emulated": outcome.emulated,
        "reference": _reference(source, notes),
        **scores.summary(),
        "other_kl": {label: float(f"{kl:.6g}") if math.isfinite(kl) else None for label, kl in other_kl.items()},
        **({"images": images} if images else {}),
        "fidelity": {"passed": faithful, "checks": [asdict(check) for check in checks]},
        "quality": {"passed": good, "max_kl": inputs["max_kl"], "worst_layers": worst},
        "text": {**samples.facts, "files": inputs["text"]["files"], "calibration_overlap": round(overlap, 4)},
        **outcome.facts,
        "source_sample": {"prompt": SAMPLE_PROMPT, "text": tokenizer.decode(sample)},
        "notes": notes + outcome.notes,
    }
    write_json(stage.out / "verify.json", verdict)
