"""The float source, timed beside the build: exported for the same runtime, and deleted afterwards."""

import tempfile
from pathlib import Path

from qpipe.config.schema import BenchmarkSettings, TargetSettings
from qpipe.errors import QpipeError, one_line
from qpipe.model.source import SourceModel
from qpipe.solver.store import QuantizedModel
from qpipe.support import machine, units
from qpipe.support.files import Json, files_in
from qpipe.support.processes import in_fresh_process
from qpipe.targets.base import Target
from qpipe.targets.timings import memory_to_time


def _export(target: Target, source: SourceModel, folder: Path) -> None:
    target.export_float(QuantizedModel(source, folder), folder)


def _time_source(target: Target, source: SourceModel, work: Path, *arguments: object) -> Json:
    size = source.tensor_map.float_bytes
    if machine.free_memory() < memory_to_time(size) or machine.free_disk(work) < 1.1 * size:
        return {"reason": f"this machine has no room for its {units.size(size)}"}
    own = target.settings
    plain = type(target)(TargetSettings(own.format, device=own.device, tp=own.tp, pp=own.pp))
    with tempfile.TemporaryDirectory(dir=work) as name:
        try:
            in_fresh_process(_export, plain, source, folder := Path(name))
            modes = in_fresh_process(plain.benchmark, folder, *arguments)["modes"]
        except Exception as error:  # the build's own figures stand without these
            return {"reason": error.problems[0].cause.rstrip(".") if isinstance(error, QpipeError) else one_line(error)}
        return {"size_bytes": sum((folder / own).stat().st_size for own in files_in(folder)), "modes": modes}


def time_beside_source(
    target: Target,
    build: Path,
    source: SourceModel,
    settings: BenchmarkSettings,
    work: Path,
    threads: int,
    trusted: bool,
) -> Json:
    figures = target.benchmark(build, settings, threads, trusted)
    if settings.time_source and figures["modes"]:
        figures["source"] = _time_source(target, source, work, settings, threads, trusted)
    return figures
