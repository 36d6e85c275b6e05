"""Three ways to run qpipe: plan only, the stages in this process, and the real command."""

import hashlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from qpipe.config import overrides
from qpipe.config.catalog import Catalog
from qpipe.config.compose import compose
from qpipe.errors import Refusal
from qpipe.model import surveying
from qpipe.plan import texts
from qpipe.plan.keys import stage_inputs
from qpipe.plan.planner import make_plan
from qpipe.solver.calibration import samples
from qpipe.solver.store import QuantizedModel
from qpipe.stages import Stage
from qpipe.support.files import files_in
from qpipe.support.machine import saturates_int8

ROOT = Path(__file__).parent.parent
SMALL = (
    "verify.samples=2",
    "verify.seq_len=64",
    "benchmark.runs=1",
    "benchmark.new_tokens=4",
    "benchmark.time_source=false",
)
CALIBRATED = ("calib.samples=8", "calib.seq_len=64")
RTN = "quant.method=rtn"
W8A8 = ("quant=w8a8_smoothquant", f"quant.reduce_range={saturates_int8()}", *CALIBRATED)
COMMAND = (sys.executable, "-m", "qpipe")


@contextmanager
def shortcuts():
    """For hundreds of builds in one process: each text is tokenized once, and no survey starts a child."""
    tokenize, known = samples._token_ids, {}

    def token_ids(tokenizer, pieces):
        key = hash((tokenizer.backend_tokenizer.to_str(), *pieces))
        if key not in known:
            known[key] = tokenize(tokenizer, pieces)
        return known[key]

    def answer_here(module, request, *_):
        return json.loads(json.dumps(importlib.import_module(module).answer(json.loads(json.dumps(request)))))

    with (
        patch.object(samples, "_token_ids", token_ids),
        patch.object(surveying, "ask_child", answer_here),
        patch.object(texts, "ask_child", answer_here),
    ):
        yield


def settings_of(*words, folders=()):
    (values,) = overrides.combinations(overrides.parse(words, sweep=False))
    return compose(values, Catalog(folders))


def plan_of(model, *words, folders=()):
    return make_plan(settings_of(f"model={model}", *words, folders=folders), Catalog(folders).mappings())[0]


def refused(model, *words, folders=()):
    """The message with which planning refuses."""
    with pytest.raises(Refusal) as caught:
        plan_of(model, *words, folders=folders)
    assert all(problem.cause and problem.fix for problem in caught.value.problems)
    return str(caught.value)


class Build:
    """The stages' own code, run in this process with no DVC."""

    def __init__(self, model, *words, until="export", folders=(), parent="."):
        self.plan = plan_of(model, *SMALL, *words, f"until={until}", folders=folders)
        self.root = Path(tempfile.mkdtemp(dir=parent)).resolve()
        self.folder = self.root / "export" / "model"
        for name in self.plan.settings.stages:
            self.run(name)

    def stage(self, name):
        text = {"calibrate": self.plan.calibration, "verify": self.plan.scoring}.get(name)
        out, work = self.root / name, self.root / f"{name}.work"
        for folder in (out, work):
            folder.mkdir(exist_ok=True)
        inputs = json.loads(json.dumps(stage_inputs(self.plan, (name,))[name]))
        files = text.source.fetch() if text else []
        places, tasks = (self.plan.source.folder, files, self.root, out, work), self.plan.tasks
        return Stage(inputs, *places, self.plan.threads, lambda _: None, tasks and tasks.files)

    def run(self, name):
        importlib.import_module(f"qpipe.stages.{name}").run(self.stage(name))

    def verify(self):
        self.run("verify")
        return json.loads((self.root / "verify" / "verify.json").read_text("utf-8"))

    @property
    def model(self):
        return QuantizedModel(self.stage("load").model(), self.root / "quantize", self.plan.target.layout.float_ends)

    @property
    def weights(self):
        return (self.folder / "openvino_model.bin").read_bytes()


def failed_checks(verdict):
    return {check["name"]: check["detail"] for check in verdict["fidelity"]["checks"] if not check["passed"]}


def qpipe(*words, status=0, env=None, **options):
    done = subprocess.run(
        [*COMMAND, *words], capture_output=True, encoding="utf-8", env=os.environ | (env or {}), timeout=900, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr
    return done


def path_without(program):
    return os.pathsep.join(own for own in os.get_exec_path() if not Path(own, program).exists())


def report_of(output):
    return json.loads((Path(output) / "report.json").read_text("utf-8"))


def computed(output):
    return [name for name, stage in report_of(output)["stages"].items() if not stage["cached"]]


def hashes(folder):
    return {name: hashlib.sha256((Path(folder) / name).read_bytes()).hexdigest() for name in files_in(Path(folder))}
