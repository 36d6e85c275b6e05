"""Speed and memory of the build in its runtime, on this machine, beside those of its float source."""

from dataclasses import fields

from qpipe.config.schema import BenchmarkSettings
from qpipe.stages import Stage
from qpipe.support.files import write_json
from qpipe.targets import target_of
from qpipe.targets.baseline import time_beside_source


def run(stage: Stage) -> None:
    inputs = stage.inputs
    settings = BenchmarkSettings(**{item.name: inputs[item.name] for item in fields(BenchmarkSettings)})
    target, build = target_of(inputs["target"]), stage.root / "export" / "model"
    figures = time_beside_source(target, build, stage.model(), settings, stage.work, stage.threads, inputs["trusted"])
    write_json(stage.out / "benchmark.json", {"format_version": 1, **figures})
