"""What each stage reads, as the file that DVC keys it on: settings, content hashes and versions. No path, no time."""

from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from qpipe.arch.model import describe
from qpipe.calibration.documents import file_kind
from qpipe.config.schema import UPSTREAM
from qpipe.plan.types import Plan, Text
from qpipe.support import machine
from qpipe.support.environment import cache_folder
from qpipe.support.files import Json
from qpipe.support.hashing import REMEMBER_FROM_BYTES, code_version, digest, file_hash, is_quick

FORMAT_VERSION = 1
_TOKENIZING = ("transformers", "tokenizers", "jinja2")


def _header(*libraries: str) -> Json:
    versions = {name: version(name) for name in sorted({"numpy", "safetensors", *libraries})}
    return {"format_version": FORMAT_VERSION, "code": code_version(), "libraries": versions}


def source_files(plan: Plan) -> list[Path]:
    names = (*plan.source.side_files, *plan.weight_files, *(plan.reading.code_files or ()))
    return [plan.source.folder / name for name in names]


def text_inputs(text: Text) -> Json:
    files = [{"kind": file_kind(path), "sha256": file_hash(path)} for path in text.source.fetch()]
    return {"files": files, "windows": text.windows, "length": text.length}


def preflight_key(plan: Plan) -> str:
    hashes = {name: file_hash(plan.source.folder / name) for name in plan.source.side_files}
    return digest(
        [_header(*_TOKENIZING, *plan.target.LIBRARIES), plan.settings.target.format, plan.target.programs(), hashes]
    )


def stage_inputs(plan: Plan, stages: tuple[str, ...]) -> dict[str, Json]:
    """The source's files must be on disk."""
    settings, method, needs = plan.settings, plan.method, plan.needs
    target = {"format": settings.target.format}
    on_device: Json = {**target, "device": settings.target.device, "cpu": machine.cpu_name()}
    if "verify" in stages:
        on_device |= {"programs": plan.target.programs(), "options": plan.target.run_options(settings)}

    def load() -> Json:
        hashes = {path.name: file_hash(path) for path in source_files(plan)}
        reading = plan.reading
        check = "remote" if reading.code_files is not None else None if reading.is_tested else "native"
        manifest = describe(plan.spec, plan.tensors, reading.config, hashes)
        return {**(_header("torch", "transformers") if check else _header()), "manifest": manifest, "check": check}

    def calibrate() -> Json:
        if plan.calibration is None:
            return {**_header(), "needs": needs}
        return {**_header("torch", *_TOKENIZING), "needs": needs, "text": text_inputs(plan.calibration)}

    def quantize() -> Json:
        grids = {name: asdict(grid) for name, grid in sorted((plan.grids | plan.unused_grids).items())}
        solver = {
            "method": method.__name__,
            "options": method.options(settings.quant),
            "ranges": settings.quant.has_ranges,
        }
        header = _header(*method.LIBRARIES, *(["torch"] if settings.quant.has_ranges else []))
        return {**header, **solver, "grids": grids, "budget": plan.budget and asdict(plan.budget)}

    def export() -> Json:
        return {
            **_header(*_TOKENIZING, *plan.target.LIBRARIES),
            **target,
            "options": plan.target.options(settings),
        }

    def verify() -> Json:
        header = _header("torch", *_TOKENIZING, *plan.target.LIBRARIES)
        return {**header, **on_device, "text": text_inputs(plan.scoring), "max_kl": plan.max_kl}

    def benchmark() -> Json:
        return {**_header(*plan.target.LIBRARIES), **on_device, "threads": plan.threads, **asdict(settings.benchmark)}

    makers = {make.__name__: make for make in (load, calibrate, quantize, export, verify, benchmark)}
    return {stage: makers[stage]() for stage in stages}


def finished_marks(inputs: dict[str, Json]) -> dict[str, Path]:
    """Files that say a stage has run with these inputs. They only correct the estimates; DVC decides what runs."""
    keys: dict[str, str] = {}
    for stage, own in inputs.items():
        keys[stage] = digest([own, *(keys[name] for name in UPSTREAM[stage])])
    return {stage: cache_folder() / "finished" / key for stage, key in keys.items()}


def finished_stages(plan: Plan) -> set[str]:
    """The stages that are probably cached, where that can be told without reading a large file."""
    texts = [text.source for text in (plan.calibration, plan.scoring) if text]
    files = [*source_files(plan), *(path for text in texts for path in text.local)]
    if any(text.remote for text in texts) or not all(path.exists() and is_quick(path) for path in files):
        return set()
    if max(plan.weight_files.values()) < REMEMBER_FROM_BYTES:  # no hash is remembered, and the plan reads no weight
        return set()
    return {stage for stage, mark in finished_marks(stage_inputs(plan, tuple(UPSTREAM))).items() if mark.exists()}
