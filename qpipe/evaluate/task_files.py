"""`verify.tasks` -> lm-evaluation-harness's tasks. The plan runs this as a child, to refuse early and to hash them."""

import inspect
import json
import random
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from lm_eval.tasks import TaskManager

from qpipe.errors import Refusal, nearest, one_line, refusal
from qpipe.support.asking import answer_parent
from qpipe.support.files import Json
from qpipe.support.hashing import digest, file_hash

Rows = dict[str, dict[str, Any]]  # each row of the report, and the tasks that it pools
_YAML = (".yaml", ".yml")
_PLACES = ("dataset_kwargs", "metadata")  # of a task's config: they hold paths
_FIX = "correct the task; `lm_eval` must be able to run it from this working folder."


def _spec_of(file: Path) -> str | None:
    """What the harness loads it by. A file that names no task and no group is a part that others include."""
    with file.open("rb") as opened:
        node = yaml.compose(opened)
    keys = {key.value: own.value for key, own in node.value} if isinstance(node, yaml.MappingNode) else {}
    if isinstance(keys.get("task"), list) and "group" in keys:
        return keys["group"]
    return str(file) if "task" in keys else None


def _rows_in(path: Path, manager: Any) -> Rows:
    """A file's task or group. Of a folder's, those that none of its groups has."""
    files = [own for own in ([path] if path.is_file() else sorted(path.rglob("*"))) if own.suffix.lower() in _YAML]
    rows, places, inner = Rows(), dict[str, Path](), set[str]()
    for file, spec in ((file, spec) for file in files if (spec := _spec_of(file))):
        try:
            loaded = manager.load(spec)
        except Exception as error:  # the harness checks few keys, and fails where it first needs one
            cause = f"verify.tasks: {file} cannot be loaded: {type(error).__name__}: {one_line(error)}"
            raise refusal(cause, f"{_FIX} It needs a dataset_path, a split, doc_to_text and doc_to_target.") from None
        if (name := next(iter(loaded["groups"] or loaded["tasks"]))) in places:
            raise refusal(
                f"verify.tasks: {places[name]} and {file} both define {name}.", "rename one, or name one file."
            )
        rows[name], places[name] = loaded["tasks"], file
        inner |= {child for children in loaded["group_map"].values() for child in children}
    if not rows:
        fix = "name a .yaml or .yml file that has a `task:` key, or its folder: docs/verification.md has an example."
        raise refusal(f"verify.tasks: {path} defines no task.", fix)
    return {name: own for name, own in rows.items() if name not in inner}


def _load(entries: list[str]) -> Rows:
    paths = {own: path.resolve() for own in entries if (path := Path(own).expanduser()).exists()}
    if absent := [own for own in entries if own not in paths and ("/" in own or own.endswith(_YAML))]:
        raise refusal(f"verify.tasks: {absent[0]} does not exist.", "name a task, a task's YAML file, or their folder.")
    folders = [path if path.is_dir() else path.parent for path in paths.values()]  # for the tasks that groups name
    manager = TaskManager(include_path=folders, include_defaults=len(paths) < len(entries))
    if unknown := [own for own in entries if own not in paths and own not in manager.all_tasks]:
        fix = f"did you mean {nearest(unknown[0], manager.all_tasks)}? For a task of your own, give its folder."
        raise refusal(f"verify.tasks: lm-evaluation-harness has no task {unknown[0]}.", fix)
    found = (_rows_in(paths[own], manager) if own in paths else {own: manager.load(own)["tasks"]} for own in entries)
    return {name: tasks for rows in found for name, tasks in rows.items()}


def seed(tasks: dict[str, Any]) -> None:
    """As `lm_eval` does, so that every model gets the examples that it would give."""
    random.seed(0)
    np.random.seed(1234)
    for task in tasks.values():
        task.set_fewshot_seed(1234)
        task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)


def _code_of(value: Any) -> str:
    """A function of the user's can call any other in its file."""
    return file_hash(Path(inspect.getfile(value))) if inspect.isfunction(value) else type(value).__name__


def load_tasks(entries: list[str], folder: str, limit: int | None) -> tuple[Rows, Json]:
    """Also their hash and their size. Relative paths start from `folder`."""
    hashed, requests, name = [], list[Any](), "verify.tasks"
    try:
        with chdir(folder):
            rows = _load(entries)
        for tasks in rows.values():
            seed(tasks)
            for name, task in tasks.items():
                if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
                    raise refusal(f"the task {name} needs images, or runs the model's code.", "remove it.")
                task.build_all_requests(limit=limit)
                config = {key: own for key, own in vars(task.config).items() if key not in _PLACES}
                hashed.append(json.dumps([config, [(own.doc, own.args) for own in task.instances]], default=_code_of))
                requests += task.instances
    except Refusal:
        raise
    except Exception as error:  # of a user's file, or of a download
        raise refusal(f"{name} cannot be loaded: {type(error).__name__}: {one_line(error)}", _FIX) from None
    size = {"characters": sum(len(own.args[0]) for own in requests)}
    size["generations"] = sum(own.request_type == "generate_until" for own in requests)
    return rows, {"digest": digest([list(rows), hashed]), "names": list(rows), **size}


def answer(request: Json) -> Json:
    return load_tasks(**request)[1]


if __name__ == "__main__":
    answer_parent(answer)
