"""`qpipe key=value ...`: one build, or a sweep."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import yaml

from qpipe import errors
from qpipe.cli import terminal
from qpipe.cli.arguments import help_text, parse_arguments
from qpipe.config import overrides
from qpipe.config.catalog import Catalog
from qpipe.config.compose import compose
from qpipe.config.mapping import Mapping
from qpipe.config.schema import Settings
from qpipe.errors import Findings, QpipeError
from qpipe.executor.driver import execute
from qpipe.executor.sweep import SweepJob, sweep_jobs
from qpipe.plan.planner import make_plan
from qpipe.report.summary import verdict_problems
from qpipe.report.sweep import Row, report_row, write_sweep_reports
from qpipe.support.files import Json


def build_command(words: Sequence[str]) -> int:
    arguments = parse_arguments(words)
    catalog = Catalog(arguments.config_dir)
    if arguments.help:
        print(help_text(catalog))
        return errors.DONE
    choices, findings = overrides.parse(arguments.overrides, arguments.multirun), Findings()
    combinations: list[tuple[dict[str, Any], Settings]] = []
    for values in overrides.combinations(choices):
        with findings.collect():
            swept = {key: value for key, value in values.items() if len(choices[key]) > 1}
            combinations.append((swept, compose(values, catalog, arguments.config_name.removesuffix(".yaml"))))
    findings.raise_problems()
    if arguments.cfg:
        print(
            yaml.safe_dump_all([asdict(item) for _, item in combinations], sort_keys=False, allow_unicode=True), end=""
        )
        return errors.DONE
    if arguments.multirun:
        return _sweep(combinations, catalog.mappings())
    return _status(_build(combinations[0][1], catalog.mappings()))


def _build(settings: Settings, mappings: list[Mapping]) -> Json | None:
    plan, estimates = make_plan(settings, mappings)
    terminal.show_plan(plan, estimates)
    if not settings.stages:
        return None
    report = execute(plan)
    terminal.show_report(report, plan.output, plan.notes)
    return report


def _status(report: Json | None) -> int:
    return errors.NOT_VERIFIED if report and "verify" in report["stages"] and verdict_problems(report) else errors.DONE


def _sweep(combinations: list[tuple[dict[str, Any], Settings]], mappings: list[Mapping]) -> int:
    """Goes on past a job that fails. The status is the gravest of the jobs'."""
    folder, jobs = sweep_jobs(combinations)
    rows, statuses = [], set()
    for number, job in enumerate(jobs, 1):
        terminal.show_heading(f"[{number}/{len(jobs)}] {job.name}")
        try:
            report = _build(job.settings, mappings)
        except QpipeError as error:
            terminal.show_problems(error.problems)
            rows.append(
                Row(job.name, "refused" if error.status == errors.REFUSED else "error", note=error.problems[0].cause)
            )
            statuses.add(error.status)
            continue
        rows.append(report_row(job.name, report, _note(job)) if report else Row(job.name, "planned", note=_note(job)))
        statuses.add(_status(report))
    built = any(row.size_bytes for row in rows)
    if built:
        write_sweep_reports(folder, rows)
    terminal.show_sweep(rows, folder if built else None)
    return next(
        (status for status in (errors.FAILED, errors.NOT_VERIFIED, errors.REFUSED) if status in statuses), errors.DONE
    )


def _note(job: SweepJob) -> str:
    parts = [f"{', '.join(job.unread)} does not apply to this recipe"] if job.unread else []
    return "; ".join(parts + ([f"{job.combinations} jobs collapsed into one"] if job.combinations > 1 else []))
