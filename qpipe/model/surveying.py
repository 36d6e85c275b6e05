"""Gets a checkpoint's survey for the plan, which imports neither torch nor transformers: from the cache, or a child."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from qpipe.config.typed import build
from qpipe.errors import QpipeError
from qpipe.model.discovered import named
from qpipe.model.survey import Survey, pattern_of, text_config
from qpipe.model.tensors import block_of
from qpipe.support.asking import ask_child
from qpipe.support.code import code_hash
from qpipe.support.environment import cache_folder
from qpipe.support.files import Json, read_json, write_json
from qpipe.support.hashing import digest, file_hash

FORMAT_VERSION = 1
_CHILD = "qpipe.model.inspection"
_LABELS = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "quantization_config")
Shapes = dict[str, tuple[int, ...]]


def survey_of(config: Json, shapes: Shapes, code: Path | None, text_only: bool, may_infer: bool) -> Survey:
    """One that is inferred from another model of the type is good enough to plan by, but not to build by."""
    config = {key: value for key, value in config.items() if key not in _LABELS}
    files = {path.name: file_hash(path) for path in sorted(code.glob("*.py"))} if code else None
    common = [code_hash(_CHILD), version("transformers"), files, text_only]
    exact, of_type = (
        cache_folder() / "surveys" / f"{digest([common, *key])}.json"
        for key in ([config, shapes], [_without_numbers(config), _kinds_of_blocks(shapes)])
    )
    with suppress(QpipeError, KeyError):
        return build(Survey, read_json(exact)["survey"])
    sizes = {"numbers": _numbers(config), "sizes": _sizes(shapes)}
    with suppress(QpipeError, KeyError):
        if may_infer and (found := _inferred(read_json(of_type), sizes, text_config(config), shapes)):
            return found
    request = {"config": config, "shapes": shapes, "code": code and str(code), "text_only": text_only}
    answer = ask_child(_CHILD, request, "the model's class", "check that the model generates text in transformers.")
    for path in (exact, of_type):
        with suppress(OSError):  # the plan refuses such a cache
            write_json(path, {"format_version": FORMAT_VERSION, **answer, **sizes})
    return build(Survey, answer["survey"])


def _without_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_numbers(own) for key, own in value.items() if key not in _LABELS}
    if isinstance(value, list):
        return sorted({digest(_without_numbers(own)) for own in value})
    return 0 if type(value) in (int, float) else value


def _numbers(config: Json, prefix: str = "") -> dict[str, int]:
    inner = (_numbers(own, f"{prefix}{key}.") for key, own in config.items() if isinstance(own, dict))
    return {prefix + key: own for key, own in config.items() if type(own) is int} | {
        k: v for own in inner for k, v in own.items()
    }


def _kinds_of_blocks(shapes: Shapes) -> list[list[str]]:
    blocks: dict[object, set[str]] = {}
    for name in shapes:
        blocks.setdefault(block_of(name), set()).add(pattern_of(name))
    return sorted(map(sorted, set(map(frozenset, blocks.values()))))


def _sizes(shapes: Shapes) -> dict[str, list[int]]:
    """The values that each axis of each kind of tensor has, and how many of that kind a block has."""
    found: dict[str, set[int]] = {}
    patterns = {name: pattern_of(name) for name in shapes}
    for pattern, shape in {(patterns[name], shape) for name, shape in shapes.items()}:
        for axis, size in enumerate(shape):
            found.setdefault(f"{pattern} {axis}", set()).add(size)
    for (_, pattern), count in Counter((block_of(name), own) for name, own in patterns.items() if "*" in own).items():
        found.setdefault(pattern, set()).add(count)
    return {key: sorted(own) for key, own in found.items()}


def _inferred(known: Json, own: Json, config: Json, shapes: Shapes) -> Survey | None:
    """None unless the tensors follow config.json as they did in the known model: the child then says what is wrong."""
    found, (then, now) = build(Survey, known["survey"]), (side["numbers"] for side in (known, own))
    for axis, sizes in own["sizes"].items():
        keys = [key for key, number in then.items() if number in known["sizes"][axis]]
        if len(sizes) != len(known["sizes"][axis]) or (keys and not any(now.get(key) in sizes for key in keys)):
            return None
    sizing = [key for key, number in then.items() if any(number in sizes for sizes in known["sizes"].values())]
    is_alike = own["sizes"] == known["sizes"]
    if (then == now and not is_alike) or (is_alike and any(then[key] != now.get(key) for key in sizing)):
        return None
    width, embedding = config.get("hidden_size"), f"{named(found, 'embedding')} 1"
    if width and [found.hidden_size] == known["sizes"].get(embedding) and [width] != own["sizes"].get(embedding):
        return None
    blocks, in_blocks = config.get(found.keys["blocks"], found.blocks), ("linear", "router", "float", "stack")
    numbered = {
        name: block_of(name) for name in shapes if getattr(found.uses.get(pattern_of(name)), "role", "") in in_blocks
    }
    lists = {place[0] for place in numbered.values() if place}
    if not {place[1] for place in numbered.values() if place} >= set(range(blocks)):
        return None
    unplaced = [
        name
        for name in shapes
        if (pattern_of(name) not in found.uses and name not in found.copies)
        or ((place := block_of(name)) and place[0] in lists and place[1] >= blocks)
    ]
    limit = config.get(found.keys["max_positions"]) or found.max_positions
    return replace(found, unplaced=tuple(unplaced), blocks=blocks, max_positions=limit, hidden_size=0, config={})
