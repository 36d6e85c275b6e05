"""README.md: a model card. Its last line is a hash of the rest, which tells whether its owner has edited it."""

import re
from pathlib import Path
from typing import Any

import yaml

from qpipe.report.figures import kl_interval, number, task_lines
from qpipe.report.summary import answers_of, calibrated_on, reference_of, runtime_rows
from qpipe.support import units
from qpipe.support.files import Json
from qpipe.support.hashing import digest

_SEAL = "<!-- written by qpipe, card format 1: {} -->\n"
_CAVEATS = ("WARNING", "the vision part", "the build ran", "vLLM ran", "vLLM loaded")
_NOT_THE_RECIPE = ("output", "until", "threads", "max_memory", "remote", "benchmark")


def is_unedited(path: Path) -> bool:
    text = path.read_text("utf-8", errors="replace")
    body = text[: text.rstrip("\n").rfind("\n") + 1]
    return text == body + _SEAL.format(digest(body))


def plain(value: object) -> str:
    """Users' names stay text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", " ".join(str(value).split()))


def code_block(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def table(heading: tuple[str, str], rows: dict[str, Any]) -> str:
    lines = [f"| {plain(key)} | {plain(value)} |" for key, value in rows.items() if value is not None]
    return "\n".join([f"| {heading[0]} | {heading[1]} |", "| --- | --- |", *lines])


def results_of(report: Json) -> dict[str, Any]:
    verify = report["verify"]
    rows = {"Size": f"{units.size(report['size_bytes'])}, {report['bits_per_weight']:.2f} bits a weight"}
    if verify["passed"] is None:
        return rows | {"Verification": "not run"}
    text = verify["text"]
    return rows | {
        "Verification": f"{'passed' if verify['passed'] else 'FAILED'} in {verify['runtime']}",
        "Grade": verify.get("grade"),
        "KL to the source": number(verify["kl"]) + f" (95% interval {kl_interval(verify)})" * bool(kl_interval(verify)),
        **{f"KL {label}": number(kl) for label, kl in verify.get("other_kl", {}).items()},
        "The reference is": reference_of(verify),
        "Top-1 agreement": number(verify["top1"], ".1%"),
        "Perplexity": f"{number(verify['perplexity'])} (the source's: {number(verify['source_perplexity'])})",
        "Answers": answers_of(verify),
        **task_lines(verify),
        "Scored on": f"{text['windows']} x {text['length']} tokens of {text['source']}",
    }


def caveats_of(report: Json) -> list[str]:
    return [f"- {plain(note)}" for note in report["notes"] if note.startswith(_CAVEATS)]


def runtimes_table(report: Json) -> list[str]:
    return [table(("Runtime", "Loads it"), runtime_rows(report["runtimes"]))] if report.get("runtimes") else []


def model_card(report: Json) -> str:
    source, settings, calibration, made = (report[key] for key in ("source", "settings", "calibration", "environment"))
    is_on_hub = source["revision"] and "model.id" not in report.get(
        "paths", {}
    )  # a local adapter has its base's commit
    base = {"base_model": source["id"], "base_model_relation": "quantized"} if is_on_hub else {}
    task = "image-text-to-text" if source.get("vision_bytes") else "text-generation"
    front = base | {"pipeline_tag": task, "tags": ["qpipe", settings["target"]["format"]]}
    recipe = {key: value for key, value in settings.items() if key not in _NOT_THE_RECIPE}
    recipe["model"] = recipe["model"] | {"revision": source["revision"]}
    inputs = {"Source": source["id"], "Revision": source["revision"], "Method": report["method"]}
    inputs |= {f"SHA-256 of {name}": value for name, value in source["sha256"].items()}
    if calibration.get("tokens"):
        inputs["Calibration"] = f"{calibrated_on(calibration)} of {calibration['source']}"
        inputs |= {f"SHA-256 of its file {at}": own["sha256"] for at, own in enumerate(calibration["files"], 1)}
    versions = {
        "qpipe": f"{made['qpipe']} (code {made.get('code')})",
        "Python": made.get("python"),
        **made["libraries"],
    }
    sections = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n# {plain(report['name'])}",
        f"{plain(source['id'])}, quantized by qpipe for {plain(settings['target']['name'])}. "
        "The runtime loads `model/`. The source's licence and limits apply to this build.",
        "## Results",
        table(("Measure", "Value"), results_of(report)),
        *runtimes_table(report),
        *caveats_of(report),
        "## Making it again",
        *([code_block(report["command"], "sh")] if report.get("command") else []),
        "`qpipe reproduce` on this folder rebuilds it from report.json and compares every byte.",
        table(("Input", "Value"), inputs),
        table(("Built with", "Version"), versions | {"CPU": made["cpu"], "GPU": made.get("gpu")}),
        code_block(yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True), "yaml"),
    ]
    return sealed(sections)


def sealed(sections: list[str]) -> str:
    body = ("\n\n".join(sections) + "\n\n").encode("utf-8", "backslashreplace").decode()
    return body + _SEAL.format(digest(body))
