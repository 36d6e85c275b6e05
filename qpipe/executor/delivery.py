"""Takes a finished build out of the cache. `model/` appears by one rename, and report.json is written last."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from qpipe.errors import failure
from qpipe.executor.child import explain
from qpipe.executor.folder import JobFolder
from qpipe.executor.outputs import is_intact, listed_hashes
from qpipe.plan.output import check_output, check_same_source
from qpipe.report.card import is_unedited, model_card
from qpipe.report.folder import CARD, MODEL, PAGE, PARTIAL, REPORT, folder_of, read_report
from qpipe.report.page import build_page
from qpipe.report.verdict import grade_notes
from qpipe.support.files import Json, files_in, flush, locked, write_json, write_text
from qpipe.support.hashing import file_hash, is_quick, remember
from qpipe.support.quiet import working

LINK_FROM_BYTES = 2**30
_TEXT = "verify.source"


def deliver(job: JobFolder, report: Json, output: Path) -> None:
    """To `folder_of(report, output)`: a failed build goes beside a passed one, not in its place."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        with locked(output), working():
            if not is_intact(job.output("export")):
                raise failure("the stored build has been changed or damaged.", "run the same settings with `qpipe`.")
            check_output(output)  # again: hours may have passed
            earlier = read_report(output) or {}
            check_same_source(output, earlier, report["settings"], report["source"]["sha256"])
            _keep_verdict(report, earlier)
            _set_aside(report, earlier, output)
            _deliver(job, report, folder_of(report, output))
    except OSError as error:
        raise explain(error, "delivering the build", output) from None


def _set_aside(report: Json, earlier: Json, output: Path) -> None:
    """The very same files are no loss, and their latest verdict is the one to show."""
    has_passed = earlier.get("verify", {}).get("passed")
    if has_passed and report["verify"]["passed"] is False and earlier["files"] != report["files"]:
        report["set_aside"] = True
        check_output(aside := folder_of(report, output))
        report["notes"].append(f"the build in {output.name} has passed and is kept; this one is in {aside.name}.")


def _keep_verdict(report: Json, earlier: Json) -> None:
    """A run that stops early does not unverify the very same build of the same source."""
    is_same = earlier.get("files") == report["files"] and earlier["source"]["sha256"] == report["source"]["sha256"]
    if "verify" not in report["stages"] and is_same:
        report.update(verify=earlier["verify"], benchmark=earlier["benchmark"])
        report["notes"] += grade_notes(report) if report["verify"].get("grade") else []
        report["settings"] |= {key: earlier["settings"][key] for key in ("verify", "benchmark")}  # those of the figures
        report["paths"] = {key: own for key, own in report["paths"].items() if key != _TEXT}
        report["paths"] |= {key: own for key, own in earlier.get("paths", {}).items() if key == _TEXT}


def _deliver(job: JobFolder, report: Json, output: Path) -> None:
    partial, model = output / PARTIAL, output / MODEL
    hashes = {name.removeprefix(f"{MODEL}/"): value for name, value in listed_hashes(job.output("export")).items()}
    partial.mkdir(parents=True, exist_ok=True)
    for name in (MODEL, "old"):
        shutil.rmtree(partial / name, ignore_errors=True)
    keeps_card = (output / CARD).exists() and not is_unedited(output / CARD)
    if keeps_card:
        report["notes"].append(f"{CARD} has been edited, so it is kept as it is. Delete it to get this build's card.")
    try:
        write_text(partial / CARD, model_card(report))
        write_text(partial / PAGE, build_page(report))
        write_json(partial / REPORT, report)
        if not _holds(model, job.output("export") / MODEL, hashes):
            shutil.copytree(job.output("export") / MODEL, partial / MODEL, copy_function=_link_or_copy)
        flush(*partial.rglob("*"), partial)
    except BaseException:
        shutil.rmtree(partial / MODEL, ignore_errors=True)
        if (output / REPORT).exists() or not model.exists():
            shutil.rmtree(partial, ignore_errors=True)
        raise
    if (partial / MODEL).exists():
        if (output / REPORT).exists():
            (output / REPORT).replace(partial / f"old-{REPORT}")
        for name in (PAGE,) if keeps_card else (PAGE, CARD):
            (output / name).unlink(missing_ok=True)
        if model.exists():
            model.rename(partial / "old")
        (partial / MODEL).rename(model)
        for name, value in hashes.items():
            remember(model / name, value, "md5")
    for name in (PAGE, REPORT) if keeps_card else (CARD, PAGE, REPORT):
        flush(output)
        (partial / name).replace(output / name)
    flush(output)
    shutil.rmtree(partial)


def _link_or_copy(source: str, target: str) -> None:
    """Copy, so that editing a build changes nothing else; but spare the disk a second copy of huge weights.

    Those are linked to the cache (read-only) if no other build is: the cache notices an edit, a build could not.
    """
    status = Path(source).stat()
    if status.st_size >= LINK_FROM_BYTES and status.st_nlink <= 2:  # the cache's name and this job's
        with suppress(OSError):  # another disk
            os.link(source, target)
            return
    shutil.copyfile(source, target)


def _holds(model: Path, stored: Path, hashes: dict[str, str]) -> bool:
    """Whether the folder is this very build, as far as can be told without reading a large file."""

    def is_same(path: Path, name: str) -> bool:
        return path.samefile(stored / name) or (is_quick(path, "md5") and file_hash(path, "md5") == hashes[name])

    return model.is_dir() and files_in(model) == sorted(hashes) and all(is_same(model / name, name) for name in hashes)
