"""`qpipe compare BUILD ...`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qpipe import errors
from qpipe.cli import terminal
from qpipe.cli.arguments import parse_arguments
from qpipe.config import overrides
from qpipe.config.catalog import Catalog
from qpipe.config.compose import compose
from qpipe.config.schema import Settings
from qpipe.errors import refusal
from qpipe.executor.compare import Candidate, find_builds, measure
from qpipe.executor.reproduce import check_present, mappings_of, settings_of
from qpipe.executor.sweep import report_folder
from qpipe.report.sweep import write_sweep_reports

USAGE = """usage: qpipe compare BUILD ... [model=SOURCE] [verify.*=...] [benchmark.*=...] [output=DIR]

One table, CSV and page for existing builds: qpipe's output folders, folders of them, and other tools' OpenVINO, GGUF,
GPTQ, AWQ, compressed-tensors and MLX builds. Those without a verdict are scored against model=, by default the source
of the first qpipe build. The reports go to outputs/compare."""
_SOURCE_KEYS, _OTHER_KEYS = ("model", "arch"), ("verify", "benchmark", "threads")


def compare_command(words: Sequence[str]) -> int:
    arguments = parse_arguments(words)
    if arguments.help:
        print(USAGE)
        return errors.DONE
    paths = [
        word for word in arguments.overrides if "=" not in word or Path(word).exists() or "/" in word.partition("=")[0]
    ]
    (values,) = overrides.combinations(
        overrides.parse([word for word in arguments.overrides if word not in paths], False)
    )
    folder = report_folder(values.pop("output", None) or "outputs/compare")
    if others := [key for key in values if key.partition(".")[0] not in (*_SOURCE_KEYS, *_OTHER_KEYS)]:
        raise refusal(f"`qpipe compare` does not take {others[0]}.", "see `qpipe compare --help`.")
    if not paths:
        raise refusal("no build is named.", "run qpipe compare BUILD BUILD ...")
    candidates, catalog = find_builds(paths), Catalog(arguments.config_dir)
    if not values and all(own.is_scored for own in candidates):
        points = [own.as_reported() for own in candidates]
    else:
        has_source = any(key.partition(".")[0] in _SOURCE_KEYS for key in values)
        first = next((own.report for own in sorted(candidates, key=lambda own: not own.is_scored) if own.report), None)
        settings, mappings = (
            _settings(candidates, first, values, has_source, catalog),
            mappings_of(first or {}, catalog.mappings()),
        )
        points = list(measure(candidates, settings, mappings, has_source, print))
    write_sweep_reports(folder, points, "Comparison")
    terminal.show_points("comparison", points, folder)
    statuses = {point.status for point in points}
    return errors.FAILED if "error" in statuses else errors.REFUSED if "refused" in statuses else errors.DONE


def _settings(
    candidates: list[Candidate],
    first: dict[str, Any] | None,
    values: dict[str, Any],
    has_source: bool,
    catalog: Catalog,
) -> Settings:
    """The first qpipe build's source, text and timing, with what the command changes."""
    if first is None and not has_source:
        raise refusal(f"{candidates[0].name} does not say what it was made from.", "add model= with its float source.")
    if first is None:
        return compose(values, catalog)
    needed = ("verify.source", *(() if has_source else ("model.id", "model.base")))
    check_present(first, (key for key in needed if key not in values))
    own = settings_of(first, {key: value for key, value in values.items() if key.partition(".")[0] in _OTHER_KEYS})
    own = replace(own, remote=None, max_memory=None)
    if not has_source:
        return own
    source = compose(values, catalog)
    return replace(own, model=source.model, arch=source.arch)
