"""`qpipe key=value ...`: one build, or a sweep."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import yaml

from qpipe import errors
from qpipe.cli import terminal
from qpipe.cli.arguments import help_text, parse_arguments
from qpipe.cli.sweep import run_sweep
from qpipe.config import overrides
from qpipe.config.catalog import Catalog
from qpipe.config.compose import compose
from qpipe.config.launching import split_launcher
from qpipe.config.schema import Settings
from qpipe.errors import Findings, refusal
from qpipe.executor.driver import execute
from qpipe.executor.sweep import sweep_jobs
from qpipe.plan.planner import make_plan


def build_command(words: Sequence[str]) -> int:
    arguments = parse_arguments(words)
    catalog = Catalog(arguments.config_dir)
    if arguments.help:
        print(help_text(catalog))
        return errors.DONE
    launcher, words = split_launcher(arguments.overrides)
    if launcher and not arguments.multirun:
        raise refusal("a launcher runs the jobs of a sweep.", "add -m.")
    choices, findings = overrides.parse(words, arguments.multirun), Findings()
    name, combinations = arguments.config_name.removesuffix(".yaml"), list[tuple[dict[str, Any], Settings]]()
    for values in overrides.combinations(choices):
        with findings.collect():
            combinations.append((values, compose(values, catalog, name)))
    findings.raise_problems()
    if arguments.cfg:
        print(
            yaml.safe_dump_all([asdict(item) for _, item in combinations], sort_keys=False, allow_unicode=True), end=""
        )
        return errors.DONE
    if arguments.multirun:
        swept = [key for key, listed in choices.items() if len(listed) > 1]
        return run_sweep(*sweep_jobs(combinations, swept, catalog.flags(name)), catalog.mappings(), launcher)
    ((values, settings),) = combinations
    plan, estimates = make_plan(settings, catalog.mappings(), overrides.command_of(values, catalog.flags(name)))
    terminal.show_plan(plan, estimates)
    if not settings.stages:
        return errors.DONE
    report = execute(plan)
    terminal.show_report(report, plan.output, plan.notes)
    return terminal.status_of(report)
