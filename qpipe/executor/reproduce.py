"""Builds again what a report describes, with nothing from the cache, and compares the bytes."""

import filecmp
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qpipe.config.catalog import merge
from qpipe.config.mapping import Mapping
from qpipe.config.schema import Settings
from qpipe.config.typed import build
from qpipe.errors import Findings, refusal, some_of
from qpipe.executor.driver import computed
from qpipe.executor.folder import using_cache
from qpipe.plan.planner import make_plan
from qpipe.plan.recipe import SOLVERS
from qpipe.plan.types import Estimates, Plan
from qpipe.report.folder import MODEL, REPORT, read_report
from qpipe.support.environment import cache_folder, temporary_variables
from qpipe.support.files import Json, files_in, locked
from qpipe.support.hashing import digest, file_hash

MOVABLE = (
    "model.id",
    "model.base",
    "model.revision",
    "model.subfolder",
    "calib.source",
    "quant.imatrix",
    "threads",
    "max_memory",
)
_NEEDED = ("settings", "source", "calibration", "environment", "files", "method")


@dataclass(frozen=True)
class Reproduction:
    files: int
    differences: list[str]
    changes: list[str]  # between the two environments


def build_folder(given: Path) -> tuple[Path, Json]:
    """An output folder and its report, from that folder or its `model/`."""
    for folder in (given, *([given.absolute().parent] if given.name == MODEL else [])):
        if (report := read_report(folder)) and all(isinstance(report.get(key), dict | str) for key in _NEEDED):
            return folder, report
    raise refusal(f"{given} has no {REPORT} of a qpipe build.", "name a build's output folder.")


def settings_of(report: Json, changes: dict[str, Any]) -> Settings:
    """The report's, pinned to its commit, and with its local files found from this working folder."""
    data, source, values = report["settings"], report["source"], dict[str, Any]()
    for key, path in (report.get("paths") or {}).items():
        values |= {key: path} if Path(path).exists() else {}
    if source["revision"] and "model.id" not in values:
        values["model.revision"] = source["revision"]
    if "model.id" in changes and Path(changes["model.id"]).expanduser().exists():
        values |= {"model.revision": None, "model.subfolder": None}
    for key, value in (values | changes).items():
        for part in reversed(key.split(".")):
            value = {part: value}
        data = merge(data, value)
    return build(Settings, data)


def check_present(report: Json, keys: Iterable[str]) -> None:
    """Of these settings, the local ones must be where they were, or as they were typed from this working folder."""
    findings, paths = Findings(), report.get("paths") or {}
    for key in (key for key in keys if key in paths):
        group, name = key.split(".")
        if not any(Path(own).expanduser().exists() for own in (paths[key], report["settings"][group][name])):
            word = key.removesuffix(".id")
            findings.refuse(f"the build's {word} is no longer at {paths[key]}.", f"add {word}= with where it is now.")
    findings.raise_problems()


def mappings_of(report: Json, known: Sequence[Mapping]) -> list[Mapping]:
    return [*([build(Mapping, report["mapping"])] if report.get("mapping") else []), *known]


def reproduce(
    given: Path, changes: dict[str, Any], known: Sequence[Mapping], show: Callable[[Plan, Estimates], None]
) -> Reproduction:
    """The rebuild has a cache of its own, which an interrupted one finds again."""
    folder, report = build_folder(given)
    unread = () if report["calibration"].get("files") else ("calib.source",)
    check_present(report, (key for key in MOVABLE if key not in (*changes, *unread)))
    settings = settings_of(report, {"threads": None, "max_memory": None, "verify.source": "default", **changes})
    settings = replace(settings, until="export", remote=None)
    if report["method"] in SOLVERS and not report["environment"].get("gpu"):
        settings = replace(settings, quant=replace(settings.quant, solver=replace(settings.quant.solver, device="cpu")))
    cache = cache_folder() / "rebuilds" / digest(str(folder.resolve()))
    with using_cache(), locked(cache.with_suffix(".lock")), temporary_variables({"QPIPE_CACHE": str(cache)}):
        plan, estimates = make_plan(settings, mappings_of(report, known), delivers=False)
        show(plan, estimates)
        with computed(plan, lambda inputs: _check_inputs(report, inputs)) as (job, fresh):
            differences = _compare(folder / MODEL, job.output("export") / MODEL, report)
        shutil.rmtree(cache)
    return Reproduction(len(fresh["files"]), differences, _changes(report["environment"], fresh["environment"]))


def _check_inputs(report: Json, inputs: dict[str, Json]) -> None:
    findings, then, now = Findings(), report["source"]["sha256"], inputs["load"]["manifest"]["files"]
    # Of the weight files, those count that the build read: one can hold nothing but layers that it left out.
    names = {*then, *(name for name in now if not name.endswith((".safetensors", ".bin")))}
    if differing := sorted(name for name in names if then.get(name) != now.get(name)):
        findings.refuse(
            f"the source is not the build's: it differs in {some_of(differing)}.", "give the original as model=."
        )
    if inputs["calibrate"].get("text", {}).get("files") != report["calibration"].get("files"):
        findings.refuse(
            "the calibration text is not the build's: its hash differs.", "give the original as calib.source=."
        )
    images = report["calibration"].get("images")
    if images and images["files"] != (inputs["calibrate"]["text"]["images"] or {}).get("files"):
        findings.refuse("the calibration's image files are not the build's: a hash differs.", "restore the originals.")
    findings.raise_problems()


def _compare(stored: Path, rebuilt: Path, report: Json) -> list[str]:
    own, fresh, found = set(files_in(stored)), set(files_in(rebuilt)), []
    for name in sorted(own | fresh):
        if name not in own or name not in fresh:
            found.append(f"{name} is {'missing' if name in fresh else 'not part of the rebuild'}")
        elif not filecmp.cmp(stored / name, rebuilt / name, shallow=False):
            is_edited = file_hash(stored / name, "md5") != report["files"].get(name, {}).get("md5")
            found.append(f"{name} differs" + (", and has been changed since it was built" if is_edited else ""))
    return found


def _changes(then: Json, now: Json) -> list[str]:
    before, after = (
        {key: value for key, value in own.items() if key != "libraries"} | own["libraries"] for own in (then, now)
    )
    return [
        f"{key} was {before[key]} and is {after[key]}" for key in after if before.get(key, after[key]) != after[key]
    ]
