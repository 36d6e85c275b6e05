"""A job's stage outputs -> report.json."""

import platform

from qpipe import __version__
from qpipe.arch.matching import TensorMap
from qpipe.arch.model import MANIFEST, float_size
from qpipe.arch.spec import ModelSpec
from qpipe.config.typed import build
from qpipe.executor.folder import JobFolder
from qpipe.executor.outputs import listed_hashes
from qpipe.quantization.grid import Grid
from qpipe.quantization.store import read_layers
from qpipe.report.folder import FORMAT_VERSION, MODEL, PRODUCER
from qpipe.report.solver import solver_notes
from qpipe.support import machine
from qpipe.support.files import Json, read_json
from qpipe.targets import load_target

UNVERIFIED = {"status": "unverified", "passed": None, "kl": None, "runtime": None}


def _bits_per_weight(manifest: Json, layers: dict[str, Json]) -> float:
    """Over every matrix, with scales and zero points."""
    spec, stored = build(ModelSpec, manifest["spec"]), build(TensorMap, manifest["tensors"])
    sizes = [
        Grid(**layers[module.name]["grid"]).size(module.shape)
        if module.name in layers
        else float_size(spec, stored, module.weight)
        for module in spec.matrices()
    ]
    return round(8 * sum(sizes) / spec.parameters, 4)


def collect_report(job: JobFolder, seconds: dict[str, float]) -> Json:
    """`seconds` has the stages that were run or restored."""
    facts, manifest = read_json(job.facts_file), read_json(job.output("load") / MANIFEST)
    settings, inputs = facts["settings"], {stage: read_json(job.inputs(stage)) for stage in seconds}

    def stored(stage: str, name: str) -> Json:
        result = read_json(job.output(stage) / name) if stage in seconds else {}
        return {key: value for key, value in result.items() if key != "format_version"}

    calibration, verify = stored("calibrate", "calibration.json"), stored("verify", "verify.json")
    float_ends = load_target(settings["target"]["format"]).FLOAT_ENDS
    layers = read_layers(job.output("quantize"), float_ends) if "quantize" in seconds else {}
    notes = [
        *facts["notes"],
        *(f"calibration: {note}" for note in calibration.pop("notes", [])),
        *solver_notes(layers),
        *verify.pop("notes", []),
    ]
    if calibration.get("tokens"):
        calibration |= {"source": settings["calib"]["source"], "files": inputs["calibrate"]["text"]["files"]}
    if verify:
        verify = {
            "status": ("emulated" if verify["emulated"] else "passed") if verify["passed"] else "failed",
            **verify,
        }
        verify["text"]["source"] = settings["verify"]["source"]
        if not (verify["ran_on_target_device"] or verify["emulated"]):
            notes.append(
                f"the build ran on this machine's {verify['device'].upper()}, not on {settings['target']['device']}."
            )
    files = {
        name.removeprefix(f"{MODEL}/"): {"bytes": (job.output("export") / name).stat().st_size, "md5": value}
        for name, value in (listed_hashes(job.output("export")) if "export" in seconds else {}).items()
    }
    return {
        "format_version": FORMAT_VERSION,
        "producer": PRODUCER,
        "name": "-".join(settings[group]["name"] for group in ("model", "quant", "target")),
        "size_bytes": sum(file["bytes"] for file in files.values()),
        "bits_per_weight": _bits_per_weight(manifest, layers) if "quantize" in seconds else None,
        "stages": {
            stage: {"cached": not job.timing(stage).exists(), "seconds": round(spent, 2)}
            for stage, spent in seconds.items()
        },
        "verify": verify or UNVERIFIED,
        "benchmark": stored("benchmark", "benchmark.json") or None,
        "notes": notes,
        "command": facts["command"],
        "settings": settings,
        "mapping": facts["mapping"],
        "paths": facts["paths"],
        "method": facts["method"],
        "source": {
            "id": settings["model"]["id"],
            "revision": facts["revision"],
            "family": manifest["spec"]["family"],
            "sha256": manifest["files"],
            "dropped_tensors": manifest["tensors"]["dropped"],
        },
        "calibration": calibration,
        "environment": {
            "qpipe": __version__,
            "code": inputs["load"]["code"],
            "python": platform.python_version(),
            "cpu": machine.cpu_name(),
            "gpu": inputs.get("quantize", {}).get("options", {}).get("gpu"),
            "libraries": {name: found for own in inputs.values() for name, found in own["libraries"].items()},
        },
        "files": files,
        "layers": {name: {**layer, "precision": str(Grid(**layer["grid"]))} for name, layer in layers.items()},
    }
