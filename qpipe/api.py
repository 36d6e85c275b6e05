"""`qpipe.run`: the command line's work, from Python."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qpipe import errors
from qpipe.cli import terminal
from qpipe.config import overrides
from qpipe.config.catalog import Catalog
from qpipe.config.compose import compose
from qpipe.executor.driver import execute
from qpipe.plan.planner import make_plan
from qpipe.report.folder import MODEL, folder_of
from qpipe.report.verdict import verdict_problems
from qpipe.support import progress

_ONE_AT_A_TIME = threading.Lock()  # Hydra and DVC keep state for the whole process


@dataclass(frozen=True)
class Result:
    """What `run` did."""

    output: Path
    """The folder with `model/` and the reports. It is written from `until="export"` on."""
    report: dict[str, Any] | None
    """As in report.json; None with `until="plan"`."""
    notes: tuple[str, ...]
    """What the plan and the stages remarked."""

    @property
    def model(self) -> Path:
        """The folder that the target's runtime loads."""
        return self.output / MODEL

    @property
    def passed(self) -> bool | None:
        """None for a build that is not verified. `report["verify"]["status"]` tells an emulation apart."""
        return self.report["verify"]["passed"] if self.report else None

    @property
    def grade(self) -> str | None:
        """near-lossless, good, degraded or broken; None for a build that is not verified."""
        return self.report["verify"].get("grade") if self.report else None


class NotVerified(errors.QpipeError):
    """The build failed verification. It is delivered all the same, and `result` describes it."""

    status = errors.NOT_VERIFIED
    result: Result


def run(
    *words: str | Mapping[str, Any],
    config_dir: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    config_name: str = "config",
    verbose: bool = False,
    **settings: Any,
) -> Result:
    """Makes one build, with the command line's settings, cache and output.

        run("quant.group_size=32", model="smollm2_135m", target="gptq", calib={"samples": 16})

    Args:
        words: `key=value` as on the command line, or mappings of dotted keys to values.
        config_dir: your own config folders.
        config_name: a top-level file in one of them.
        verbose: print the plan and the summary.
        settings: a group's option, a top-level setting, or a mapping of a group's settings.

    Raises:
        Refusal: bad input or an impossible plan (the command's status 2).
        NotVerified: the build failed verification (3).
        QpipeError: anything else that stops a run (1).
    """
    values: dict[str, Any] = {}
    for given in (*words, settings):
        if not isinstance(given, str | Mapping):
            raise TypeError(f"run() takes key=value words and mappings, not {given!r}; unpack a list with *.")
        values |= (
            overrides.combinations(overrides.parse([given], sweep=False))[0]
            if isinstance(given, str)
            else dict(overrides.flattened(given))
        )
    folders = [config_dir] if isinstance(config_dir, str | os.PathLike) else config_dir
    with _ONE_AT_A_TIME, progress.plain_lines() if verbose else nullcontext():
        catalog = Catalog([os.fspath(folder) for folder in folders])
        name = config_name.removesuffix(".yaml")
        command = overrides.command_of(values, catalog.flags(name))
        plan, estimates = make_plan(compose(values, catalog, name), catalog.mappings(), command)
        if verbose:
            terminal.show_plan(plan, estimates)
        report = execute(plan) if plan.settings.stages else None
    if verbose and report:
        terminal.show_report(report, plan.output, plan.notes)
    result = Result(folder_of(report or {}, plan.output), report, tuple(report["notes"]) if report else plan.notes)
    if report and "verify" in report["stages"] and (problems := verdict_problems(report)):
        error = NotVerified(*problems)
        error.result = result
        raise error
    return result
