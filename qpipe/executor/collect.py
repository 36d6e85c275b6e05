"""A job's stage outputs -> report.json."""

import platform

from qpipe import __version__
from qpipe.executor.folder import JobFolder
from qpipe.executor.outputs import listed_hashes
from qpipe.formats import format_of
from qpipe.model.info import ModelInfo
from qpipe.model.source import MANIFEST, Description, description_of
from qpipe.report.figures import memory_at
from qpipe.report.folder import FORMAT_VERSION, MODEL, PRODUCER
from qpipe.report.solver import COMPARISON, comparison_notes, solver_notes
from qpipe.report.verdict import grade_notes
from qpipe.solver.store import read_layers
from qpipe.support import machine
from qpipe.support.code import code_version
from qpipe.support.files import Json, read_json
from qpipe.targets import target_class
from qpipe.targets.base import Layout

UNVERIFIED = {"status": "unverified", "passed": None, "kl": None, "runtime": None}
_CONTEXT = 4096


def _bits_per_weight(model: Description, layers: dict[str, Json]) -> float:
    """Over every matrix, with scales and zero points."""
    sizes = [
        format_of(layers[own.name]["grid"]).nbytes(own.shape)
        if own.name in layers
        else model.tensors.float_size(own.weight)
        for own in model.info.linears
    ]
    return round(8 * sum(sizes) / model.info.parameters, 4)


def completed(report: Json, info: ModelInfo, layout: Layout) -> Json:
    """With what follows from its verdict, its timing and its settings together."""
    verify, settings = report["verify"], report["settings"]
    status = ("emulated" if verify["emulated"] else "passed") if verify["passed"] else "failed"
    report = report | {"verify": {"status": status, **{key: own for key, own in verify.items() if key != "notes"}}}
    verify["text"]["source"] = settings["verify"]["source"]
    if report["benchmark"]:
        context = settings["benchmark"]["context_tokens"] or min(_CONTEXT, info.max_positions)
        report["benchmark"] |= {"context_tokens": context, "memory": memory_at(report, context, layout.drops_old_keys)}
    return report | {"notes": list(dict.fromkeys([*report["notes"], *verify["notes"], *grade_notes(report)]))}


def collect_report(job: JobFolder, seconds: dict[str, float]) -> Json:
    """`seconds` has the stages that were run or restored."""
    facts, manifest = read_json(job.facts_file), read_json(job.output("load") / MANIFEST)
    settings, inputs = facts["settings"], {stage: read_json(job.inputs(stage)) for stage in seconds}

    def stored(stage: str, name: str) -> Json:
        result = read_json(job.output(stage) / name) if stage in seconds else {}
        return {key: value for key, value in result.items() if key != "format_version"}

    calibration, verify = stored("calibrate", "calibration.json"), stored("verify", "verify.json")
    model, layout = description_of(manifest), target_class(settings["target"]["format"]).layout
    layers = read_layers(job.output("quantize"), layout.float_ends) if "quantize" in seconds else {}
    comparison = stored("quantize", COMPARISON) if inputs.get("quantize", {}).get("normal") else {}
    notes = [
        *facts["notes"],
        *(f"calibration: {note}" for note in calibration.pop("notes", [])),
        *solver_notes(layers),
        *comparison_notes(comparison),
    ]
    if calibration.get("tokens"):
        calibration |= {"source": settings["calib"]["source"], "files": inputs["calibrate"]["text"]["files"]}
    if verify and not (verify["ran_on_target_device"] or verify["emulated"]):
        verify["notes"].append(
            f"the build ran on this machine's {verify['device'].upper()}, not on {settings['target']['device']}."
        )
    files = {
        name.removeprefix(f"{MODEL}/"): {"bytes": (job.output("export") / name).stat().st_size, "md5": value}
        for name, value in (listed_hashes(job.output("export")) if "export" in seconds else {}).items()
    }
    report: Json = {
        "format_version": FORMAT_VERSION,
        "producer": PRODUCER,
        "name": "-".join(settings[group]["name"] for group in ("model", "quant", "target")),
        "size_bytes": sum(file["bytes"] for file in files.values()),
        "bits_per_weight": _bits_per_weight(model, layers) if "quantize" in seconds else None,
        "stages": {
            stage: {"cached": not job.timing(stage).exists(), "seconds": round(spent, 2)}
            for stage, spent in seconds.items()
        },
        "verify": verify or UNVERIFIED,
        "benchmark": stored("benchmark", "benchmark.json") or None,
        "runtimes": facts.get("runtimes", {}),
        "notes": list(dict.fromkeys(notes)),
        "command": facts["command"],
        "settings": settings,
        "mapping": facts["mapping"],
        "paths": facts["paths"],
        "method": facts["method"],
        "source": {
            "id": settings["model"]["id"],
            "revision": facts["revision"],
            "family": model.info.family,
            "sha256": manifest["files"],
            "dropped_tensors": sorted([*model.tensors.dropped, *(() if layout.runs_class else model.tensors.mtp)]),
            "vision_bytes": sum(map(model.tensors.float_size, model.tensors.towers)),
            "size_bytes": model.tensors.float_bytes,
            "quantized": model.quantized_as or None,
        },
        "calibration": calibration | ({"held_back": comparison} if comparison else {}),
        "environment": {
            "qpipe": __version__,
            "code": code_version(),
            "python": platform.python_version(),
            "cpu": machine.cpu_name(),
            "gpu": inputs.get("quantize", {}).get("options", {}).get("gpu"),
            "libraries": {name: found for own in inputs.values() for name, found in own["libraries"].items()},
        },
        "files": files,
        "layers": {name: {**layer, "precision": str(format_of(layer["grid"]))} for name, layer in layers.items()},
    }
    return completed(report, model.info, layout) if verify else report
