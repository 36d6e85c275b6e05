"""The repository's README.md."""

from dataclasses import asdict
from typing import Any

import yaml

from qpipe.config.catalog import shipped_catalog
from qpipe.config.compose import compose
from qpipe.config.overrides import command_of, flattened
from qpipe.executor.publishing.builds import Build
from qpipe.executor.publishing.lineage import Lineage
from qpipe.executor.publishing.privacy import PLACEHOLDERS, public_report
from qpipe.report.card import caveats_of, code_block, plain, results_of, runtimes_table, sealed, table
from qpipe.report.figures import number
from qpipe.report.summary import calibrated_on
from qpipe.support import units
from qpipe.support.files import Json

_GROUPS = ("model", "quant", "target", "calib", "verify")


def rebuilding_command(report: Json, lineage: Lineage) -> str:
    """From the settings, as the command that was typed can name config folders, a remote and other local things."""
    shipped, settings = shipped_catalog(), {group: report["settings"][group] for group in _GROUPS}
    model = settings["model"] | (lineage.model or {"id": PLACEHOLDERS["model.id"], "revision": None})
    quant, target, arch = settings["quant"], settings["target"], report["settings"]["arch"]
    words: dict[str, Any] = {
        "model": model["id"],
        "quant": quant["name"] if quant["name"] in shipped.options["quant"] else "none",
        "target": target["name"] if target["name"] in shipped.options["target"] else target["format"],
        **({"arch": arch["name"]} if arch else {}),
    }
    plainest = {"model.id": model["id"], "quant": words["quant"], "target": words["target"]}
    defaults = dict(flattened(asdict(compose(plainest, shipped))))
    wanted = dict(flattened(settings | {"model": model}))
    return command_of(words | {key: value for key, value in wanted.items() if value != defaults.get(key)})


def _making(report: Json, lineage: Lineage) -> list[str]:
    calibration, made, command = report["calibration"], report["environment"], rebuilding_command(report, lineage)
    inputs = {"Method": report["method"]}
    if calibration.get("tokens"):
        inputs["Calibration"] = f"{calibrated_on(calibration)} of {report['settings']['calib']['source']}"
        files = [] if report["settings"]["calib"]["source"] == "default" else calibration["files"]
        inputs |= {f"SHA-256 of its file {at}": own["sha256"] for at, own in enumerate(files, 1)}
    versions = ", ".join(f"{name} {own}" for name, own in {"qpipe": made["qpipe"], **made["libraries"]}.items())
    local = [own for own in PLACEHOLDERS.values() if f"={own}" in command]
    return [
        code_block(command, "sh"),
        *([f"In place of {plain(' and '.join(local))}, the publisher had files of their own."] if local else []),
        *(["It was read by a mapping of the publisher's own."] if report.get("mapping") else []),
        table(("Input", "Value"), inputs | {"Built with": versions, "Built on": made.get("gpu") or made["cpu"]}),
    ]


def _scores(name: str, builds: list[Build]) -> list[Json]:
    """The Hub's `model-index`."""
    results = []
    for build in builds:
        verify = public_report(build.report)["verify"]
        titles = {"kl": "KL to the source", "top1": "Top-1 agreement", "perplexity": "Perplexity"}
        metrics = [
            {"type": key, "name": f"{title} {build.label}".strip(), "value": verify[key]}
            for key, title in titles.items()
            if verify.get(key) is not None
        ]
        if metrics:
            text = {"type": "qpipe-scoring-text", "name": verify["text"]["source"]}
            results.append({"task": {"type": "text-generation"}, "dataset": text, "metrics": metrics})
    return [{"name": name, "results": results}] if results else []


def _overview(builds: list[Build]) -> str:
    lines = ["| Type | Size | KL to the source | Top-1 agreement | Grade |", "| --- | --- | --- | --- | --- |"]
    for own in builds:
        verify, size = own.report["verify"], units.size(own.report["size_bytes"])
        scores = number(verify["kl"]), number(verify.get("top1"), ".1%"), verify.get("grade") or "n/a"
        lines.append(f"| {plain(own.label)} | {size} | {' | '.join(scores)} |")
    return "\n".join(lines)


def repository_card(repository: str, builds: list[Build], lineage: Lineage) -> str:
    name, first = repository.rpartition("/")[2], builds[0].report
    usages = [own.target.usage(repository, list(own.names.values()), own.report) for own in builds]
    formats = [own.report["settings"]["target"]["format"] for own in builds]
    front = lineage.front | {
        "library_name": usages[0].library,
        "pipeline_tag": "image-text-to-text" if first["source"].get("vision_bytes") else "text-generation",
        "tags": list(dict.fromkeys(["qpipe", *formats])),
        **({"model-index": scores} if (scores := _scores(name, builds)) else {}),
    }
    source = lineage.model.get("id") or first["settings"]["model"]["name"]
    files = f": see {plain(', '.join(lineage.licence_files))}" if lineage.licence_files else ""
    sections = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n# {plain(name)}",
        f"{plain(source)}, quantized by qpipe. The source's licence and limits apply to these files{files}.",
        *([_overview(builds)] if len(builds) > 1 else []),
    ]
    for build, usage in zip(builds, usages, strict=True):
        report = public_report(build.report)
        sections += [
            f"## {plain(build.label or report['settings']['quant']['name'])}",
            code_block(usage.code, usage.language),
            table(("Measure", "Value"), results_of(report)),
            *runtimes_table(report),
            *caveats_of(report),
            "This makes the same weights again, with the same versions on the same type of processor:",
            *_making(report, lineage),
        ]
    return sealed(sections)
