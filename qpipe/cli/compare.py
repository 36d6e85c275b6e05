"""`qpipe compare BUILD ...`."""

from collections.abc import Sequence
from dataclasses import replace

from qpipe import errors
from qpipe.cli import terminal
from qpipe.cli.arguments import parse_arguments
from qpipe.cli.existing import names_source, paths_and_values, settings_for
from qpipe.config.catalog import Catalog
from qpipe.executor.compare import find_builds, measure
from qpipe.executor.sweep import report_folder
from qpipe.report.sweep import write_sweep_reports

USAGE = """usage: qpipe compare BUILD ... [model=SOURCE] [verify.*=...] [benchmark.*=...] [output=DIR]

Grades and ranks existing builds in one table, CSV and page: qpipe's output folders, folders of them, the outputs of
`qpipe verify`, and other tools' OpenVINO, GGUF, GPTQ, AWQ, compressed-tensors and MLX builds. Those without a verdict
are scored against model=, by default the source of the first qpipe build. The reports go to outputs/compare."""


def compare_command(words: Sequence[str]) -> int:
    arguments = parse_arguments(words)
    if arguments.help:
        print(USAGE)
        return errors.DONE
    paths, values = paths_and_values(arguments.overrides, "compare", ("output",))
    folder = report_folder(values.pop("output", None) or "outputs/compare")
    candidates, catalog = find_builds(paths), Catalog(arguments.config_dir)
    if not values and all(own.is_scored for own in candidates):
        points = [own.as_reported() for own in candidates]
    else:
        settings, mappings = settings_for(candidates, values, catalog)
        settings = replace(settings, benchmark=replace(settings.benchmark, time_source=False))
        points = list(measure(candidates, settings, mappings, names_source(values), print))
    write_sweep_reports(folder, points, "Comparison")
    terminal.show_points("comparison", points, folder)
    statuses = {point.status for point in points}
    return errors.FAILED if "error" in statuses else errors.REFUSED if "refused" in statuses else errors.DONE
