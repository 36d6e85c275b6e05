"""`qpipe verify BUILD model=SOURCE`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from qpipe import errors
from qpipe.cli import terminal
from qpipe.cli.arguments import parse_arguments
from qpipe.cli.existing import paths_and_values, settings_for
from qpipe.config.catalog import Catalog
from qpipe.errors import refusal
from qpipe.executor.audit import auditing, check_whole
from qpipe.executor.compare import find_builds
from qpipe.plan.output import check_writable
from qpipe.plan.planner import plan_source
from qpipe.report.folder import AUDITOR, PAGE, REPORT, read_report
from qpipe.report.page import build_page
from qpipe.support.files import write_json, write_text

USAGE = """usage: qpipe verify BUILD model=SOURCE [verify.*=...] [benchmark.*=...] [until=verify] [output=DIR]

Grades a build that any tool made: a GGUF file, or an OpenVINO, GPTQ, AWQ, compressed-tensors or MLX folder. model= is
the float model that it was made from. until=verify leaves out the timing. The build is only read; report.json and
report.html go to outputs/verify-NAME. A broken build exits with 3."""


def _report_folder(given: object, name: str, build: Path) -> Path:
    output = str(given or f"outputs/verify-{name}")
    folder, fix = Path(output).expanduser().resolve(), "set output= to another folder."
    if folder.is_relative_to(build.resolve()):
        raise refusal(f"output={output} is inside the build, which is only read.", fix)
    check_writable(folder, "the reports' folder", fix)
    taken = [folder / name for name in (REPORT, PAGE) if (folder / name).exists()]
    earlier = read_report(folder, AUDITOR)
    if taken and not earlier:
        raise refusal(f"{taken[0]} is not a report of `qpipe verify`, and would be overwritten.", fix)
    if earlier and not given and Path(earlier["build"]).resolve() != build.resolve():
        raise refusal(f"the default folder {output} has the report of another build, {earlier['build']}.", fix)
    return folder


def verify_command(words: Sequence[str]) -> int:
    arguments = parse_arguments(words)
    if arguments.help:
        print(USAGE)
        return errors.DONE
    paths, values = paths_and_values(arguments.overrides, "verify", ("output", "until"))
    if (until := values.pop("until", "benchmark")) not in ("plan", "verify", "benchmark"):
        raise refusal(f"until={until} cannot apply to `qpipe verify`.", "set until=plan or until=verify.")
    own, *others = find_builds(paths)
    if others:
        fix = "name the source with model=; for several builds, use `qpipe compare`."
        raise refusal(f"`qpipe verify` takes one build, and is given {1 + len(others)}.", fix)
    folder = _report_folder(values.pop("output", None), own.name, own.build)
    check_whole(own.build)
    plan = plan_source(*settings_for([own], values, Catalog(arguments.config_dir)))
    if until == "plan":
        print(f"{own.name} can be verified against {plan.source.label}")
        return errors.DONE
    print(f"verifying {own.name} against {plan.source.label}", flush=True)
    with auditing(plan) as auditor:
        report = auditor.measure(own.name, own.build, is_timed=until == "benchmark")
    write_json(folder / REPORT, report := report | {"command": shlex.join(["qpipe", "verify", *words])})
    write_text(folder / PAGE, build_page(report))
    terminal.show_audit(report, folder)
    return errors.DONE if report["verify"]["passed"] else errors.NOT_VERIFIED
