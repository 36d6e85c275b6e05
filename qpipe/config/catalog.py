"""The config folders: the shipped conf/, and the user's own."""

import copy
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from qpipe.config.mapping import Mapping
from qpipe.config.typed import build
from qpipe.errors import Findings, Problem, Refusal, nearest, one_line, refusal
from qpipe.support.environment import temporary_variables
from qpipe.support.files import MAX_NESTING, Json, read_text

SHIPPED = Path(__file__).parent.parent / "conf"
GROUPS = ("model", "arch", "calib", "quant", "target")
MAX_CONFIG_BYTES, MAX_CONFIG_VALUES = 2**20, 10_000


def _check_extent(text: str) -> None:
    """Before anything is built: aliases let a few lines stand for billions of values."""
    total, opened, sizes = 0, list[tuple[str | None, int]](), dict[str | None, int]()
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = 1 + total - before
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else isinstance(event, yaml.NodeEvent)
        if total > MAX_CONFIG_VALUES or len(opened) > MAX_NESTING:
            raise OverflowError(f"{MAX_CONFIG_VALUES:,} keys and values, nested {MAX_NESTING} deep")


@lru_cache(256)
def _parsed(text: str) -> Any:
    _check_extent(text)
    return OmegaConf.to_container(OmegaConf.create(text))


def _is_shipped(path: Path) -> bool:
    """By its bytes: under `dvc repro` the folder is the clone's, which its owner can edit."""
    own = SHIPPED / "arch" / path.name
    return own.exists() and own.read_bytes() == path.read_bytes()


def read_yaml(path: Path) -> Json:
    try:
        value = copy.deepcopy(_parsed(read_text(path, MAX_CONFIG_BYTES)))
    except OverflowError as error:
        raise refusal(f"{path} is past the limit of {error}.", "check that it is the right file.") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, AssertionError) as error:
        raise refusal(f"{path} is not valid YAML: {one_line(error)}", "correct the file.") from None
    if not isinstance(value, dict):
        raise refusal(f"{path} does not hold `key: value` lines.", "correct the file.")
    return {str(key): item for key, item in value.items()}


class Catalog:
    """The options of every group. Folders come from `--config-dir` and from QPIPE_CONFIG_DIR."""

    def __init__(self, user_folders: Sequence[str] = (), shipped: Path = SHIPPED) -> None:
        listed = [*user_folders, *filter(None, os.environ.get("QPIPE_CONFIG_DIR", "").split(os.pathsep))]
        resolved = (Path(folder).expanduser().resolve() for folder in listed)
        self.folders = list(dict.fromkeys([shipped.resolve(), *resolved]))
        self.options: dict[str, dict[str, Path]] = {group: {} for group in ("", *GROUPS)}  # "": top-level files
        findings = Findings()
        for folder in self.folders:
            if not folder.is_dir():
                findings.refuse(f"the config folder {folder} does not exist.", "check --config-dir.")
            for group, options in self.options.items():
                for path in sorted([*(folder / group).glob("*.yaml"), *(folder / group).glob("*.yml")]):
                    if options.setdefault(path.stem, path) != path:
                        cause = f"{path} has the same name as {options[path.stem]}, which would hide it."
                        findings.refuse(cause, f"rename it. `defaults: [{path.stem}, _self_]` in it extends the other.")
        findings.raise_problems()

    def flags(self, config_name: str) -> list[str]:
        """Those that give a command this catalog and this top-level file."""
        folders = [word for folder in self.folders[1:] for word in ("--config-dir", str(folder))]
        return folders + ([] if config_name == "config" else ["--config-name", config_name])

    def find(self, group: str, name: str) -> Path:
        options = self.options[group]
        if name not in options and not group:
            fix = "give the file's folder as --config-dir, and only its name as --config-name."
            raise refusal(f"no config folder has {name}.yaml at its top.", fix)
        if name not in options:
            cause = f"{group}={name} is not one of: {', '.join(sorted(options))}."
            meant = nearest(name, options, 0.6 if group == "target" else 0)  # no target is near another runtime
            raise refusal(
                cause, f"did you mean {group}={meant}?" if meant else "choose one whose files your runtime reads."
            )
        return options[name]

    def purposes(self, group: str) -> dict[str, str]:
        """What each option is for: the comment in the first line of its file."""
        found = {}
        for name, path in sorted(self.options[group].items()):
            found[name] = ""
            with suppress(Refusal):  # it is refused when it is used
                first = read_text(path, MAX_CONFIG_BYTES).partition("\n")[0]
                found[name] = " ".join(first[1:].split()) if first.startswith("#") else ""
        return found

    def mappings(self) -> list[Mapping]:
        """Every architecture mapping, the user's first. Read without Hydra, which would take too long a family."""
        return [self._mapping(name) for name in reversed(self.options["arch"]) if name != "auto"]

    def _mapping(self, name: str) -> Mapping:
        path = self.options["arch"][name]
        try:
            return build(Mapping, {**self._extended(name, ()), "name": name, "shipped": _is_shipped(path)}, "arch")
        except Refusal as error:
            raise Refusal(
                *(Problem(f"{path}: {item.cause.removeprefix(f'{path} ')}", item.fix) for item in error.problems)
            ) from None

    def _extended(self, name: str, children: tuple[str, ...]) -> Json:
        if name in children:
            raise refusal(f"the mapping {name} extends itself.", "remove the loop from its `defaults`.")
        own = read_yaml(self.find("arch", name))
        listed = own.pop("defaults", None) or []
        merged: Json = {}
        for parent in listed if isinstance(listed, list) else [listed]:
            if parent != "_self_" and parent not in (known := self.options["arch"]):
                raise refusal(
                    f"its `defaults` has {parent}, which is no mapping.", f"did you mean {nearest(str(parent), known)}?"
                )
            if parent != "_self_":
                merged = merge(merged, self._extended(str(parent), (*children, name)))
        return merge(merged, own)


def shipped_catalog() -> Catalog:
    """What every user has."""
    with temporary_variables({"QPIPE_CONFIG_DIR": ""}):
        return Catalog()


def merge(base: Any, over: Any) -> Any:
    """`over` laid on `base`, group by group."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return {**base, **{key: merge(base.get(key), value) for key, value in over.items()}}
