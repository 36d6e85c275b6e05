"""The stages as DVC knows them, and the files that make a git repository a pipeline of them."""

from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from qpipe.config import overrides
from qpipe.config.catalog import GROUPS, read_yaml
from qpipe.config.schema import STAGES, UPSTREAM, Settings
from qpipe.errors import refusal
from qpipe.report.figures import fastest_mode
from qpipe.support.files import Json

FOLDER, METRICS, PARAMS = "outputs", "metrics.json", "params.yaml"
PARAMS_VERSION = 1
IGNORED = f"*\n!.gitignore\n!{METRICS}\n"
_LISTED = {  # so that `dvc exp run -S` finds them
    "quant": ("method", "group_size", "bits_per_weight"),
    "target": ("device",),
    "calib": ("source", "samples", "seq_len"),
    "verify": ("source", "max_kl"),
}


def check_for_dvc(settings: Settings) -> None:
    if settings.stages != STAGES:
        raise refusal("until= cannot apply under DVC.", f"remove it, and run `dvc repro {settings.until}`.")
    if settings.remote:
        raise refusal(
            "remote= cannot apply under DVC.", "remove it, and use `dvc remote add`, `dvc push` and `dvc pull`."
        )


def stage_definitions() -> dict[str, Json]:
    """DVC keys a run on this text, so every dvc.yaml must say the same."""
    return {
        name: {"cmd": f"qpipe stage {name}", "deps": [f"plan/{name}.json", *upstream], "outs": [name]}
        for name, upstream in UPSTREAM.items()
    }


def pipeline_text() -> str:
    plan = {"cmd": "qpipe stage plan", "always_changed": True, "params": [{PARAMS: None}]}
    deliver = {"cmd": "qpipe stage deliver", "wdir": FOLDER, "always_changed": True}
    deliver |= {"deps": ["plan/job.json", "export", "verify", "benchmark"], "metrics": [{METRICS: {"cache": False}}]}
    stages = {
        "plan": plan | {"outs": [{f"{FOLDER}/plan": {"cache": False}}]},
        **{name: {"cmd": own["cmd"], "wdir": FOLDER} | own for name, own in stage_definitions().items()},
        "deliver": deliver,
    }
    heading = f"# `dvc repro` builds what {PARAMS} says, with the same stage code as `qpipe`.\n"
    return heading + yaml.safe_dump({"stages": stages}, sort_keys=False, default_flow_style=None)


def params_text(values: dict[str, Any], config_dirs: list[str]) -> str:
    params: Json = {"model": {}} | {
        group: dict.fromkeys(("option", *keys) if group in GROUPS else keys) for group, keys in _LISTED.items()
    }
    for key, value in values.items():
        *owners, last = [key, "option"] if key in GROUPS else key.split(".")
        reduce(lambda node, owner: node.setdefault(owner, {}), owners, params)[last] = value
    if list(params["model"]) == ["option"]:
        params["model"] = params["model"]["option"]
    params |= {"config_dir": config_dirs, "format_version": PARAMS_VERSION}
    heading = "# qpipe's settings. `option` chooses a group's file, and null leaves a setting at its default.\n"
    return heading + OmegaConf.to_yaml(params)


def read_params() -> tuple[dict[str, Any], list[str]]:
    """The settings, and the user's config folders. `overrides` may list further words as `qpipe` takes them."""
    params = read_yaml(Path(PARAMS))
    words, folders = params.pop("overrides", None) or [], params.pop("config_dir", None) or []
    if not isinstance(words, list):
        raise refusal(f"`overrides` in {PARAMS} is not a list.", "write overrides: [quant.group_size=32].")
    values = {key.removesuffix(".option"): value for key, value in overrides.flattened(params) if value is not None}
    if values.get("format_version") == PARAMS_VERSION:
        del values["format_version"]
    values |= overrides.combinations(overrides.parse([str(word) for word in words], sweep=False))[0]
    return values, [str(folder) for folder in (folders if isinstance(folders, list) else [folders])]


def metrics_of(report: Json) -> Json:
    verify, speed = report["verify"], fastest_mode(report["benchmark"])[1].get("tokens_per_second")
    figures = {key: report[key] for key in ("format_version", "size_bytes", "bits_per_weight")}
    figures |= {key: verify.get(key) for key in ("passed", "grade", "kl", "top1", "perplexity")}
    return figures | {"tokens_per_second": speed}
