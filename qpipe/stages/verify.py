"""Two gates. Fidelity: the runtime agrees with the dequantized model. Quality: KL to the source is under the limit.

A failed verdict is a result like any other: it is stored, and the command exits with 3.
"""

import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch

from qpipe.arch.model import FloatModel
from qpipe.arch.oracle import compare_maths
from qpipe.calibration.windows import cut_windows, shared_fraction
from qpipe.checkpoint.tensors import Array, map_file
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.errors import QpipeError
from qpipe.quantization.methods import TOKENS_FILE
from qpipe.quantization.store import QuantizedModel
from qpipe.runtime.reference import dequantized_reference
from qpipe.runtime.scoring import Scores
from qpipe.stages import Stage
from qpipe.support.files import read_json, write_json
from qpipe.targets import SAMPLE_PROMPT, Check, Trial, load_target
from qpipe.targets.scoring import source_outputs

_WORST_LAYERS = 5
_OVERLAP_LIMIT = 0.02


def _maths_check(source: FloatModel, memo: Path) -> list[Check]:
    """The references follow the mapping, so the mapping is checked too. `memo` serves the model's other builds."""
    with suppress(QpipeError, KeyError):
        return [Check(**read_json(memo)["check"])]
    found = compare_maths(source)
    if found is None:
        return []
    check = Check("mapping", found.passed, found.detail)
    write_json(memo, {"format_version": 1, "check": asdict(check)})
    return [check]


def run(stage: Stage) -> None:
    torch.set_num_threads(stage.threads)
    inputs, source = stage.inputs, stage.model()
    target, scores = load_target(inputs["format"]), Scores()
    model, tokenizer = (
        QuantizedModel(source, stage.root / "quantize", target.FLOAT_ENDS),
        load_tokenizer(source.side_files),
    )
    windows = cut_windows(stage.texts, tokenizer, inputs["text"]["windows"], inputs["text"]["length"])
    tokens = target.runnable(windows.tokens, tokenizer, source.spec)
    windows.facts.update(length=tokens.shape[1], tokens=tokens.size)
    reference, sample, memo = source_outputs(source, tokenizer, tokens)
    expected = dequantized_reference(model, tokens[:1], round_activations=False).logits(0)
    emulated = dequantized_reference(model, tokens[:1], True).logits(0) if model.quantizes_activations else None

    def score(window: int, logits: Array) -> None:
        scores.add(tokens[window, : len(logits)], reference.logits(window)[: len(logits)], logits)

    build = stage.root / "export" / "model"
    trial = Trial(
        build,
        model,
        tokenizer,
        inputs["device"],
        stage.threads,
        tokens,
        expected,
        emulated,
        score,
        stage.work,
        reference.logits,
        inputs["options"],
        sample,
    )
    outcome = target.verify(trial)

    checks = [*_maths_check(source, memo.with_suffix(".json")), *outcome.checks]
    faithful = all(check.passed for check in checks)
    good = all(kl <= inputs["max_kl"] for kl in (scores.kl, *outcome.other_kl.values()))
    worst = sorted(model.layers, key=lambda name: -model.layers[name]["error"])[:_WORST_LAYERS]
    calibrated = stage.root / "calibrate" / TOKENS_FILE
    overlap = shared_fraction(tokens, map_file(calibrated)["tokens"]) if calibrated.exists() else 0.0
    notes = [f"scoring: {note}" for note in windows.facts.pop("notes")]
    if overlap > _OVERLAP_LIMIT:
        notes.append(f"{overlap:.0%} of the scoring text is also calibration text, so the scores flatter the build.")
    verdict = {
        "format_version": 1,
        "passed": faithful and good,
        "runtime": outcome.runtime,
        "emulated": outcome.emulated,
        **scores.summary(),
        "other_kl": {
            label: float(f"{kl:.6g}") if math.isfinite(kl) else None for label, kl in outcome.other_kl.items()
        },
        "fidelity": {"passed": faithful, "checks": [asdict(check) for check in checks]},
        "quality": {"passed": good, "max_kl": inputs["max_kl"], "worst_layers": worst},
        "text": {**windows.facts, "files": inputs["text"]["files"], "calibration_overlap": round(overlap, 4)},
        **outcome.facts,
        "source_sample": {"prompt": SAMPLE_PROMPT, "text": tokenizer.decode(sample)},
        "notes": notes + outcome.notes,
    }
    write_json(stage.out / "verify.json", verdict)
