"""At high effort the quantize stage also makes the normal build, and keeps the one with less KL on held-back text."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from qpipe.checkpoint.saving import is_sound
from qpipe.checkpoint.tensors import map_file
from qpipe.errors import QpipeError
from qpipe.evaluate.reference import Streamed
from qpipe.evaluate.scores import Scores
from qpipe.report.solver import COMPARISON
from qpipe.solver.methods import TOKENS_FILE, Method, Task
from qpipe.solver.store import PartWriter, QuantizedModel
from qpipe.support.files import Json, atomic, read_json, write_json


def run_both(method: Method, high: Task, normal_options: Json) -> None:
    """An interrupted run goes on from the step that it was at."""
    normal = replace(high, options=normal_options, samples="normal", parts=PartWriter(high.work / "normal" / "parts"))
    normal = replace(normal, work=normal.parts.folder.parent)
    if not all(map(is_sound, normal.parts.folder.glob("[!.]*.safetensors"))):
        shutil.rmtree(normal.work)
    normal.parts.folder.mkdir(parents=True, exist_ok=True)
    _run_once(method, normal)
    if not (found := _recorded(high.work / COMPARISON)):
        _run_once(method, high)
        write_json(high.work / COMPARISON, found := _compared(high, normal.parts.folder))
    if found["kept"] == "normal":
        for part in normal.parts.folder.glob("[!.]*.safetensors"):
            with atomic(high.parts.folder / part.name) as partial:
                shutil.copyfile(part, partial)
            high.parts.saved(high.parts.folder / part.name)
    write_json(high.parts.folder / COMPARISON, found)


def _run_once(method: Method, task: Task) -> None:
    if not (done := task.work / "solved").exists():
        method.run(task)
        task.parts.wait()
        done.touch()


def _recorded(path: Path) -> Json | None:
    with suppress(QpipeError):  # not there yet, or damaged
        return read_json(path)
    return None


def _compared(task: Task, normal: Path) -> Json:
    cut, source = map_file(task.calibration / TOKENS_FILE), task.model
    tokens = cut["held_back"]
    facts = {"format_version": 1, "tokens": tokens.size, "unseen": not np.array_equal(tokens, cut["tokens"])}
    device = torch.device("cuda" if task.options["gpu"] else "cpu")
    torch.set_num_threads(task.threads)
    expected = Streamed(source, device=device).run(tokens, "quantize: held-back text")
    kl = {}
    for name, folder in (("normal", normal), ("high", task.parts.folder)):
        built, scores = QuantizedModel(source, folder), Scores()
        found = Streamed(source, built.floats, device=device).run(tokens, f"quantize: scoring {name}")
        for at, sample in enumerate(tokens):
            scores.add(sample, expected.logits(at), found.logits(at))
        kl[name] = scores.summary()["kl"]
    is_better = kl["high"] is not None and (kl["normal"] is None or kl["high"] < kl["normal"])
    shown = {name: own and float(f"{own:.3g}") for name, own in kl.items()}
    return facts | {"kl": shown, "kept": "high" if is_better else "normal"}
