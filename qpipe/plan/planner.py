"""Settings -> a Plan, or one refusal with every cause."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from qpipe.checkpoint.locate import locate
from qpipe.checkpoint.tokenizer import check_side_files
from qpipe.config.mapping import Mapping
from qpipe.config.schema import STAGES, CalibSettings, QuantSettings, Settings, TargetSettings
from qpipe.errors import Findings, Refusal
from qpipe.formats import Format
from qpipe.plan import texts
from qpipe.plan.budget import plan_budget
from qpipe.plan.effort import note_long_run, within_time
from qpipe.plan.formats import assign_formats, split_ends
from qpipe.plan.leftovers import note_leftovers
from qpipe.plan.output import check_output, check_writable, output_folder
from qpipe.plan.reading import Reader
from qpipe.plan.recipe import check_recipe, check_target_settings, choose_method, needs_of, within_reach
from qpipe.plan.resources import check_resources
from qpipe.plan.suiting import read_for
from qpipe.plan.tasks import plan_tasks
from qpipe.plan.types import Estimates, Plan
from qpipe.plan.vision import obstacle_to_images
from qpipe.support import machine
from qpipe.support.environment import cache_folder
from qpipe.support.quiet import working
from qpipe.targets import load_target
from qpipe.targets.base import Request

T = TypeVar("T")


def make_plan(
    settings: Settings, mappings: Sequence[Mapping], command: str = "", delivers: bool = True, runs_here: bool = True
) -> tuple[Plan, Estimates]:
    """Each check runs if what it needs could be read, whatever else was refused.

    The output folder is checked only if the run `delivers`, and this machine's means only if it `runs_here`.
    """
    with working(briefly=True), _without_collections():
        plan, estimates = _plan(settings, mappings, delivers, runs_here)
    return replace(plan, command=command), estimates


@contextmanager
def _without_collections() -> Iterator[None]:
    """A large mixture has objects for 100,000 tensors, and Python would go through them again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _plan(settings: Settings, mappings: Sequence[Mapping], delivers: bool, runs_here: bool) -> tuple[Plan, Estimates]:
    findings, quant, scores = Findings(), settings.quant, "verify" in (settings.stages or STAGES)

    def attempt(step: Callable[[], T]) -> T | None:
        with findings.collect():
            return step()
        return None

    source, target = (
        attempt(lambda: locate(settings.model)),
        attempt(lambda: load_target(settings.target, quant.kv_cache)),
    )
    info, reading, is_suited = None, None, False
    if source and (reader := attempt(lambda: Reader(source, settings, mappings, findings))):
        read, is_suited = read_for(reader, target, settings.until == "plan", findings)
        info, reading = read.info, read.reading
        check_side_files(source, info.embedding.shape[0] if info else None, findings)
    if reading and target:
        note_leftovers(reading.model, target.layout.runs_class, findings)

    solver, formats, unused = None, dict[str, Format](), dict[str, Format]()
    check_recipe(quant, target.layout if target else None, findings)
    if info:
        quant = within_reach(target.fitted(quant, info) if target else quant, info, findings)
        settings = within_time(replace(settings, quant=quant), info, findings)
        quant = settings.quant
        tensors, layout = reading.model.tensors if reading else None, target.layout if target else None
        with findings.collect():
            formats = assign_formats(info, tensors, quant, layout, findings)
    if target and info and target.layout.float_ends:
        formats, unused = split_ends(info, quant, formats)
    if target:
        check_target_settings(settings.target, target, findings)
        asked = settings if runs_here else replace(settings, until="export")
        target.check(Request(asked, source, *((info, formats) if is_suited else ())), findings)
        if solver := attempt(lambda: choose_method(quant, target)):
            solver[1].check(quant, findings)

    budget = None
    if source and reading and target and is_suited and quant.has_budget and (quant.bits == 4 or quant.block):
        files = [source.folder / name for name in source.side_files]
        budget = plan_budget(reading.model, quant, list(formats), target, files, findings)

    calibration_plan = scoring_plan = None
    if solver and needs_of(solver[1], quant) == "nothing":
        if settings.calib != CalibSettings():
            findings.note(f"the calib settings are not read: {solver[0]} needs no data for this recipe.")
    elif (text := attempt(lambda: texts.check_text("calib.source", settings.calib, "calibration", findings))) and info:
        calibration_plan = texts.calibration_text(text, settings, info, findings)
    scoring = attempt(lambda: texts.check_text("verify.source", settings.verify, "scoring", findings))
    if info and "benchmark" in (settings.stages or STAGES):
        texts.check_timed_length(settings.benchmark, info, findings)
    if info and scoring:
        scoring_plan = texts.scoring_text(scoring, settings.verify, info, findings)

    tasks = attempt(lambda: plan_tasks(settings.verify)) if scores else None

    output = output_folder(settings)
    if delivers:
        attempt(lambda: check_output(output, source.places if source else []))
    attempt(lambda: check_writable(cache_folder(), "the cache", "set QPIPE_CACHE to a folder that you can write."))

    if not (source and reading and target and solver and scoring_plan):
        findings.raise_problems()
    assert source and reading and target and solver and scoring_plan
    obstacle = obstacle_to_images(reading.model, source)
    if obstacle and reading.model.tensors.towers:
        findings.note(f"calibration and verify use text alone: {obstacle}.")
    scoring_plan = texts.with_images(scoring_plan, settings.verify.images, obstacle, findings)
    if calibration_plan:
        if scores:
            texts.note_shared_files(calibration_plan, scoring_plan, findings)
        if solver[0] in target.methods and needs_of(solver[1], quant) == "tokens":  # for the target's own graph
            obstacle = f"{solver[0]} takes text alone"
        calibration_plan = texts.with_images(calibration_plan, settings.calib.images, obstacle, findings)
    if not findings.problems:
        calibration_plan = calibration_plan and texts.previewed(calibration_plan, "calibration", source, findings)
        scoring_plan = texts.previewed(scoring_plan, "scoring", source, findings)
    threads = settings.threads or machine.cores()
    texts_planned = calibration_plan, scoring_plan
    plan = Plan(settings, source, reading, mappings, target, *solver, formats, *texts_planned, output, threads, budget)
    plan = replace(plan, unused_formats=unused, tasks=tasks)
    estimates = check_resources(plan, findings if runs_here else Findings(), delivers)
    note_long_run(settings, plan.info, estimates.seconds, findings)
    findings.raise_problems()
    runtimes = target.runtimes(Request(settings, source, info, formats))
    return replace(plan, notes=tuple(findings.notes), runtimes=runtimes), estimates


def plan_source(settings: Settings, mappings: Sequence[Mapping]) -> Plan:
    """To load a model and score other builds against it. It is read as for a target that takes it, if one does."""
    common, tasks = replace(settings, until="load", calib=CalibSettings()), plan_tasks(settings.verify)
    try:
        floats = replace(common, quant=QuantSettings("none"), target=TargetSettings("openvino", "none"))
        plan = make_plan(floats, mappings, delivers=False)[0]
    except Refusal:
        quant = QuantSettings("int8", bits=8, symmetric=True)
        by_class = replace(common, quant=quant, target=TargetSettings("compressed_tensors", "none"))
        plan = make_plan(by_class, mappings, delivers=False)[0]
    return replace(plan, tasks=tasks)


def with_located_tensors(plan: Plan) -> Plan:
    """Once the weights are downloaded: their places in the files are known only then."""
    findings = Findings()
    reader, layout = Reader(plan.source, plan.settings, plan.mappings, findings), plan.target.layout
    attempt = reader.read(layout.runs_class, layout.surveyed_types, layout.vision_types, may_infer=False)
    findings.problems += attempt.findings.problems
    findings.raise_problems()
    assert attempt.reading
    return replace(plan, reading=attempt.reading)
