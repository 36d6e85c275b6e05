"""What each stage reads, as the file that DVC keys it on: settings, content hashes and versions. No path, no time."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

from qpipe.checkpoint.origin import origin_of
from qpipe.checkpoint.source import PROCESSOR_FILES
from qpipe.config.schema import UPSTREAM
from qpipe.evaluate.questions import prose
from qpipe.model.survey import OWN_CODE
from qpipe.plan.types import Plan, Text
from qpipe.solver.calibration.rows import file_kind
from qpipe.support import machine
from qpipe.support.code import code_hash
from qpipe.support.environment import cache_folder
from qpipe.support.files import Json
from qpipe.support.hashing import REMEMBER_FROM_BYTES, digest, file_hash, is_quick
from qpipe.targets.base import CALLED_BY

FORMAT_VERSION = 1
_RUNNING = ("torch", "transformers")
_TOKENIZING = ("transformers", "tokenizers", "jinja2")


def _header(code: str, *libraries: str) -> Json:
    versions = {name: version(name) for name in sorted({"numpy", "safetensors", *libraries})}
    return {"format_version": FORMAT_VERSION, "code": code, "libraries": versions}


def stage_code(plan: Plan, stage: str) -> tuple[list[str], tuple[str, ...]]:
    """The modules that a stage starts from, and the functions in them that this plan never reaches."""
    of_target = {name for names in CALLED_BY.values() for name in names} - set(CALLED_BY.get(stage, ()))
    unreached = {
        "_check_mapping": not plan.reading.needs_check,
        "_traced": plan.info.spec is not None,
        "_write_whole": not plan.info.vision,
        "_verify_whole": not plan.info.vision,
        "preflight_vision": not plan.info.vision,
        "preflight_class": plan.info.spec is not None,
        "_calibrate": plan.needs == "nothing",
        "_encode_images": plan.calibration is None or plan.calibration.images == 0,
        "_score_images": plan.scoring.images == 0,
        "run_tasks": plan.tasks is None,
        "_image_prompt": not plan.tensors.towers,
        "_collect": plan.needs != "statistics",
        "_with_normal": not (plan.calibration and plan.calibration.normal_samples),
        "_measure": not plan.settings.quant.has_ranges,
    }
    skipped = tuple(sorted({*of_target, *(name for name, holds in unreached.items() if holds)}))
    chosen = [type(plan.target).__module__] if stage in CALLED_BY else [plan.method.__name__] * (stage == "quantize")
    return [f"qpipe.stages.{stage}", *chosen], skipped


def _code(plan: Plan, stage: str) -> str:
    modules, skipped = stage_code(plan, stage)
    return code_hash(*modules, skipped=skipped)


def source_files(plan: Plan) -> dict[str, Path]:
    first = (plan.source.weight_files or [])[:1]  # a GGUF's metadata is there, perhaps with no tensor
    names = (*plan.source.side_files, *plan.weight_files, *first, *plan.reading.other_files)
    return {name: plan.source.folder / name for name in names}


def text_inputs(text: Text) -> Json:
    files = [{"kind": file_kind(path), "sha256": file_hash(path)} for path in text.source.fetch()]
    images = None
    if text.images != 0:
        hashes = digest([file_hash(path) for path in text.image_files])
        images = {"rows": text.images, "drawn": not text.has_own_images, "files": hashes, "pillow": version("pillow")}
    cut = {"column": text.source.column, "windows": text.samples, "length": text.length}
    cut |= {"normal_windows": text.normal_samples} if text.normal_samples else {}
    return {"files": files, **cut, "images": images}


def verdict_inputs(plan: Plan) -> Json:
    verify = plan.settings.verify
    tasks = plan.tasks and {
        "digest": plan.tasks.digest,
        "limit": verify.task_limit,
        "min_recovery": verify.min_recovery,
    }
    limits = {"max_kl": plan.max_kl, "untrained_max_kl": plan.untrained_max_kl}
    asked = {"answer_tokens": verify.answer_tokens, "long_prompt": verify.long_prompt, "tasks": tasks}
    return {"text": text_inputs(plan.scoring), **limits, **asked}


def preflight_facts(plan: Plan) -> Json:
    processor = [name for name in plan.reading.other_files if name in PROCESSOR_FILES and plan.info.vision]
    for name in processor:
        plan.source.fetch(name)
    hashes = {name: file_hash(plan.source.folder / name) for name in processor}
    runs_own_code = plan.reading.model.runs_own_code
    return {"surveyed": plan.info.spec is None, "runs_own_code": runs_own_code, "processor_files": hashes}


def preflight_key(plan: Plan) -> str:
    hashes = {name: file_hash(plan.source.folder / name) for name in plan.source.side_files}
    header = _header(
        _code(plan, "preflight") + code_hash("qpipe.checkpoint.turns"), *_TOKENIZING, "torch", *plan.target.libraries
    )
    return digest([header, plan.target.identity("preflight"), preflight_facts(plan), hashes])


def stage_inputs(plan: Plan, stages: tuple[str, ...]) -> dict[str, Json]:
    """The source's files must be on disk."""
    settings, method, needs, target = plan.settings, plan.method, plan.needs, plan.target

    def header(stage: str, *libraries: str) -> Json:
        return _header(_code(plan, stage), *libraries)

    @cache
    def load() -> Json:
        manifest = plan.reading.model.manifest({name: file_hash(path) for name, path in source_files(plan).items()})
        runs = plan.reading.needs_check or plan.reading.model.runs_own_code
        return {**header("load", *_RUNNING * runs), "manifest": manifest, "check": plan.reading.needs_check}

    def calibrate() -> Json:
        if plan.calibration is None:
            return {**header("calibrate"), "needs": needs}
        return {**header("calibrate", *_RUNNING, *_TOKENIZING), "needs": needs, "text": text_inputs(plan.calibration)}

    def quantize() -> Json:
        formats = {name: fmt.record() for name, fmt in sorted((plan.formats | plan.unused_formats).items())}
        quant, libraries = settings.quant, [*method.LIBRARIES, *_RUNNING * settings.quant.has_ranges]
        solver: Json = {"method": method.__name__, "options": method.options(quant), "normal": None}
        if plan.calibration and plan.calibration.normal_samples:
            solver["normal"] = method.options(replace(quant, effort="normal"))
        measured = {"ranges": quant.has_ranges, "kv_cache": quant.kv_cache is not None}
        budget = plan.budget and plan.budget.record()
        return {**header("quantize", *libraries), **solver, **measured, "formats": formats, "budget": budget}

    def export() -> Json:
        origin = {"origin": origin_of(plan.source, settings.model)} if target.names_origin else {}
        own = header(
            "export", *(() if plan.info.spec and not plan.info.vision else _RUNNING), *_TOKENIZING, *target.libraries
        )
        return {**own, "target": target.identity("export") | origin}

    def verify() -> Json:
        own = header("verify", *_RUNNING, *_TOKENIZING, *target.libraries, *["lm_eval"] * bool(plan.tasks))
        on_device = {"target": target.identity("verify"), "cpu": machine.cpu_name()}
        return {**own, **on_device, **verdict_inputs(plan), "prose": digest(prose())}

    def benchmark() -> Json:
        on_device = {"target": target.identity("benchmark"), "cpu": machine.cpu_name(), "threads": plan.threads}
        timed = {"trusted": OWN_CODE in plan.info.traits, **asdict(replace(plan.timing, context_tokens=None))}
        timed["source"] = digest(load()["manifest"]) if plan.timing.time_source else None
        return {**header("benchmark", *target.libraries), **on_device, **timed}

    makers: list[Callable[[], Json]] = [load, calibrate, quantize, export, verify, benchmark]
    by_stage = {make.__name__: make for make in makers}
    return {stage: by_stage[stage]() for stage in stages}


def finished_marks(inputs: dict[str, Json]) -> dict[str, Path]:
    """Files that say a stage has run with these inputs. They only correct the estimates; DVC decides what runs."""
    keys: dict[str, str] = {}
    for stage, own in inputs.items():
        keys[stage] = digest([own, *(keys[name] for name in UPSTREAM[stage])])
    return {stage: cache_folder() / "finished" / key for stage, key in keys.items()}


def finished_stages(plan: Plan) -> set[str]:
    """The stages that are probably cached, where that can be told without reading a large file."""
    texts = [text for text in (plan.calibration, plan.scoring) if text]
    files = [*source_files(plan).values(), *(path for text in texts for path in text.source.local)]
    is_slow = any(text.source.remote or text.has_own_images for text in texts)
    if is_slow or not all(path.exists() and is_quick(path) for path in files):
        return set()
    if max(plan.weight_files.values()) < REMEMBER_FROM_BYTES:  # no hash is remembered, and the plan reads no weight
        return set()
    return {stage for stage, mark in finished_marks(stage_inputs(plan, tuple(UPSTREAM))).items() if mark.exists()}
