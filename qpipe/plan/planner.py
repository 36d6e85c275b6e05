"""Settings -> a Plan, or one refusal with every cause."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from qpipe.checkpoint.locate import locate
from qpipe.config.mapping import Mapping
from qpipe.config.schema import STAGES, CalibSettings, Settings
from qpipe.errors import Findings
from qpipe.plan import texts
from qpipe.plan.budget import plan_budget
from qpipe.plan.grids import assign_grids, split_ends
from qpipe.plan.output import check_output, check_writable, output_folder
from qpipe.plan.reading import read_model
from qpipe.plan.recipe import check_recipe, check_target_settings, choose_method, needs_of, within_reach
from qpipe.plan.resources import check_resources
from qpipe.plan.types import Estimates, Plan
from qpipe.quantization.grid import BACKUP, Grid
from qpipe.support import machine
from qpipe.support.environment import cache_folder
from qpipe.support.quiet import working
from qpipe.targets import load_target

T = TypeVar("T")


def make_plan(
    settings: Settings, mappings: Sequence[Mapping], command: str = "", delivers: bool = True, runs_here: bool = True
) -> tuple[Plan, Estimates]:
    """Each check runs if what it needs could be read, whatever else was refused.

    The output folder is checked only if the run `delivers`, and this machine's means only if it `runs_here`.
    """
    with working(briefly=True):
        plan, estimates = _plan(settings, mappings, delivers, runs_here)
    return replace(plan, command=command), estimates


def _plan(settings: Settings, mappings: Sequence[Mapping], delivers: bool, runs_here: bool) -> tuple[Plan, Estimates]:
    findings, quant, device = Findings(), settings.quant, settings.target.device

    def attempt(step: Callable[[], T]) -> T | None:
        with findings.collect():
            return step()
        return None

    source = attempt(lambda: locate(settings.model))
    reading, spec, tensors = read_model(source, settings, mappings, findings) if source else (None, None, None)

    target, solver, grids = attempt(lambda: load_target(settings.target.format)), None, dict[str, Grid]()
    check_recipe(quant, findings)
    if spec:
        settings = replace(settings, quant=(quant := within_reach(quant, spec, findings)))
        with findings.collect():
            grids = assign_grids(spec, quant, target.BACKUP if target else BACKUP, findings)
    unused: dict[str, Grid] = {}
    if target and spec and target.FLOAT_ENDS:
        grids, unused = split_ends(spec, quant, grids)
    if target:
        check_target_settings(settings.target, target, findings)
        target.check_setup(settings if runs_here else replace(settings, until="export"), source, findings)
        target.check(spec, quant, device, findings)
        if spec:
            target.check_grids(spec, grids, settings, findings)
        if solver := attempt(lambda: choose_method(quant, target)):
            solver[1].check(quant, findings)

    budget = None
    if source and spec and tensors and target and quant.has_budget and (quant.bits == 4 or quant.block):
        other_bytes = target.other_bytes(spec, [source.folder / name for name in source.side_files])
        budget = plan_budget(spec, tensors, quant, list(grids), target.ladder, other_bytes, findings)

    calibration_plan = scoring_plan = None
    if solver and needs_of(solver[1], quant) == "nothing":
        if settings.calib != CalibSettings():
            findings.note(f"the calib settings are not read: {solver[0]} needs no data for this recipe.")
    elif (text := attempt(lambda: texts.check_text("calib.source", settings.calib.source, "calibration"))) and spec:
        calibration_plan = texts.calibration_text(text, settings.calib, spec, findings)
    scoring = attempt(lambda: texts.check_text("verify.source", settings.verify.source, "scoring"))
    if spec and "benchmark" in (settings.stages or STAGES):
        texts.check_timed_length(settings.benchmark, spec, findings)
    if spec and scoring:
        scoring_plan = texts.scoring_text(scoring, settings.verify, spec, findings)

    output = output_folder(settings)
    if delivers:
        attempt(lambda: check_output(output, source.places if source else []))
    attempt(lambda: check_writable(cache_folder(), "the cache", "set QPIPE_CACHE to a folder that you can write."))

    if not (source and reading and spec and tensors and target and solver and scoring_plan):
        findings.raise_problems()
    assert source and reading and spec and tensors and target and solver and scoring_plan
    threads = settings.threads or machine.cores()
    texts_planned = calibration_plan, scoring_plan
    plan = Plan(
        settings, source, reading, spec, tensors, target, *solver, grids, *texts_planned, output, threads, budget
    )
    plan = replace(plan, unused_grids=unused)
    estimates = check_resources(plan, findings if runs_here else Findings(), delivers)
    findings.raise_problems()
    return replace(plan, notes=tuple(findings.notes)), estimates
