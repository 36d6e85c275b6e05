"""Group choices and overrides -> Settings, through Hydra."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from qpipe.config.catalog import GROUPS, Catalog, merge, read_yaml
from qpipe.config.schema import Settings
from qpipe.config.typed import build
from qpipe.errors import Findings, nearest, one_line, refusal
from qpipe.support.files import Json

_NAMED_GROUPS = ("model", "arch", "quant", "target")


def compose(overrides: dict[str, Any], catalog: Catalog, config_name: str = "config") -> Settings:
    findings = Findings()
    groups = {key: value for key, value in overrides.items() if key in GROUPS and value is not None}
    values = {key: value for key, value in overrides.items() if key not in GROUPS}
    if wrong := [key for key, value in groups.items() if not isinstance(value, str)]:
        raise refusal(f"{wrong[0]}={groups[wrong[0]]!r} is not a name.", "give one option's name.")
    if "model" in groups and _is_location(groups["model"], catalog):
        values = {"model.id": groups.pop("model").replace("${", "\\${"), **values}
    if "arch" not in groups and config_name == "config" and (keys := [k for k in values if k.startswith("arch.")]):
        raise refusal(f"{keys[0]} changes a mapping, and none is chosen.", "add arch= with its name: see `qpipe list`.")
    for group, name in list(groups.items()):
        with findings.collect():
            del groups[group]  # a wrong choice falls back to the default, so that the rest is still checked
            _check_choice(group, name, catalog)
            groups[group] = name
    with findings.collect():
        catalog.find("", config_name)
        with own_hydra():
            data, chosen = _hydra(groups, catalog, config_name)
        for key, value in values.items():
            for part in reversed(key.split(".")):
                value = {part: value}
            data = merge(data, value)
        if "model" not in data and not findings.problems:
            shipped = ", ".join(sorted(catalog.options["model"]))
            findings.refuse("no model is set.", f"add model= with a Hub id, a folder or one of: {shipped}.")
        if isinstance(data.get("quant"), dict) and "bits" not in data["quant"]:
            fix = "start its file with `defaults: [int4_sym, _self_]`, or give it `bits`."
            findings.refuse(f"the recipe {chosen.get('quant')} does not say how many bits it has.", fix)
        data.setdefault("model", {"id": ""})
        settings = build(Settings, _resolved(_named(data, chosen)))
    findings.raise_problems()
    return settings


def _is_location(value: str, catalog: Catalog) -> bool:
    """Whether `model=` names a folder or a Hub repository. An option of the group wins over a folder."""
    return value not in catalog.options["model"] and ("/" in value or value == "~" or Path(value).exists())


def _check_choice(group: str, name: str, catalog: Catalog) -> None:
    if group == "model" and name not in catalog.options[group]:
        guess = nearest(name, catalog.options[group])
        cause = f"model={name} is not a folder, a Hub id or one of: {', '.join(sorted(catalog.options[group]))}."
        raise refusal(cause, f"did you mean model={guess}? A Hub id has the form owner/name.")
    if group == "calib" and name not in catalog.options[group] and ("/" in name or Path(name).suffix):
        raise refusal(
            f"calib={name} is not an option of the group.", f"for a text of your own, set calib.source={name}."
        )
    catalog.find(group, name)


@contextmanager
def own_hydra() -> Iterator[None]:
    """The program that calls qpipe may be a Hydra application itself: its state is put back afterwards."""
    store, running = ConfigStore.instance(), GlobalHydra.instance()
    repo, theirs = store.repo, running.hydra
    store.repo, running.hydra = {name: own for name, own in repo.items() if name.startswith(("hydra", "_dummy"))}, None
    try:
        yield
    finally:
        ConfigStore.instance().repo = repo | {"hydra": ConfigStore.instance().repo.get("hydra", {})}
        GlobalHydra.instance().hydra = theirs


def _hydra(groups: dict[str, str], catalog: Catalog, config_name: str) -> tuple[Json, Json]:
    """The composed config, not yet resolved, and the option that each group took."""
    # The files reach Hydra through its store, as it reads only UTF-8 files named *.yaml and reports no file names.
    store, unreadable = ConfigStore.instance(), {}
    for group, options in catalog.options.items():
        if group == "arch" and config_name == "config" and "arch" not in groups:  # the plan reads these for itself
            options = {"auto": options["auto"]}
        for name, path in options.items():
            findings = Findings()
            with findings.collect():
                node = read_yaml(path)
                if not group and "defaults" not in node:  # a file of plain settings; a group's option replaces its part
                    node = {"defaults": ["config", "_self_"], **{key: node[key] for key in node if key not in groups}}
                store.store(name=name, group=group or None, node=node)
            if findings.problems:
                unreadable[f"{group}/{name}".lstrip("/")] = findings
    try:
        with warnings.catch_warnings(), hydra.initialize(config_path=None, version_base="1.3"):
            warnings.simplefilter("ignore")  # about a missing _self_: the file's own keys win, as users expect
            words = [f"{group}='{name}'" for group, name in groups.items()]
            config: DictConfig = hydra.compose(config_name, words, return_hydra_config=True)
    except (HydraException, OmegaConfBaseException, ValueError, RecursionError) as error:
        for name, findings in unreadable.items():
            if f"'{name}'" in str(error):
                findings.raise_problems()
        cause = one_line(ValueError(str(error).split("\n\n")[0]))
        raise refusal(f"the config cannot be composed: {cause}", "check the `defaults` of your config files.") from None
    chosen = dict(config.hydra.runtime.choices)
    data: Any = OmegaConf.to_container(config)
    del data["hydra"]
    return data, chosen


def _named(data: Json, chosen: Json) -> Json:
    """Give each group the name of its file, and a model that has no file the last part of its location."""
    data["arch"] = data.get("arch") or None
    for group in _NAMED_GROUPS:
        node = data.get(group)
        if isinstance(node, dict) and not node.get("name"):
            node["name"] = chosen.get(group) or _short_name(str(node.get("id", "")))
    return data


def _short_name(location: str) -> str:
    path = Path(location).expanduser().resolve()
    names = (re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", path.name), path.parent.name, path.parent.parent.name)
    name = next((own for own in names if own != "model"), "model")  # as in outputs/NAME/model/model.gguf
    return (
        re.sub(r"[^\w.+-]+", "_", name if path.suffix == ".gguf" or any(path.glob("*.gguf")) else path.name).strip("._")
        or "model"
    )


def _resolved(data: Json) -> Any:
    try:
        return OmegaConf.to_container(OmegaConf.create(data), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        cause = f"{error.full_key or 'a setting'} cannot be resolved: {str(error).splitlines()[0]}."
        raise refusal(cause, "give it a value; write \\${ for a literal ${.") from None
