"""Speed and memory of the build in its runtime, on this machine."""

from dataclasses import fields

from qpipe.config.schema import BenchmarkSettings
from qpipe.stages import Stage
from qpipe.support.files import write_json
from qpipe.targets import load_target


def run(stage: Stage) -> None:
    inputs = stage.inputs
    settings = BenchmarkSettings(**{item.name: inputs[item.name] for item in fields(BenchmarkSettings)})
    figures = load_target(inputs["format"]).benchmark(
        stage.root / "export" / "model", settings, inputs["device"], stage.threads, inputs["options"]
    )
    write_json(stage.out / "benchmark.json", {"format_version": 1, **figures})
