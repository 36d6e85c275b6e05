"""Plain data -> frozen dataclasses, naming every unknown key and wrong value with the nearest valid one."""

import json
import math
import types
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from qpipe.errors import Findings, nearest

T = TypeVar("T")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_ABSENT = dict.fromkeys(("desc_act", "act_order"), "remove it: the solver orders the columns without an index.")
_hints = cache(get_type_hints)


def build(kind: type[T], data: Any, prefix: str = "") -> T:
    """An instance of a dataclass, or a refusal with all that is wrong in `data`."""
    findings = Findings()
    value = _Builder(findings, [key for key, _, _ in leaves(kind, prefix)]).convert(kind, data, prefix)
    findings.raise_problems()
    return value


def leaves(kind: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """The dotted key, type (without None) and field of every setting."""
    for item in fields(kind):
        key, inner = _join(prefix, item.name), _required(_hints(kind)[item.name])
        if is_dataclass(inner):
            yield from leaves(inner, key)
        else:
            yield key, inner, item


def nearest_key(key: str, keys: list[str]) -> str | None:
    """A key with the same last part is the best guess: `group_size` means `quant.group_size`."""
    same_end = [other for other in keys if other.rpartition(".")[2] == key.rpartition(".")[2]]
    return nearest(key, same_end or keys)


def _join(prefix: str, name: Any) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def _required(kind: Any) -> Any:
    return get_args(kind)[0] if isinstance(kind, types.UnionType) else kind


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


class _Builder:
    def __init__(self, findings: Findings, keys: list[str]) -> None:
        self.findings, self.keys = findings, keys

    def convert(self, kind: Any, value: Any, key: str) -> Any:
        if kind is Any or (value is None and isinstance(kind, types.UnionType)):
            return value
        kind = _required(kind)
        if is_dataclass(kind) or get_origin(kind) is dict:
            if not isinstance(value, dict):
                return self.wrong(key, value, "a group of settings")
            if is_dataclass(kind):
                return self.instance(kind, value, key)
            return {str(name): self.convert(get_args(kind)[1], item, _join(key, name)) for name, item in value.items()}
        if get_origin(kind) is tuple:
            items = value if isinstance(value, list | tuple) else [] if value is None else [value]
            return tuple(self.convert(get_args(kind)[0], item, key) for item in items)
        return self.scalar(kind, value, key)

    def scalar(self, kind: type, value: Any, key: str) -> Any:
        if kind is float and type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value):
            return float(value)
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        if type(value) is kind and kind is not float:
            return value
        if kind is str and type(value) in (int, float, bool):
            return self.wrong(key, value, "text, in quotes")
        return self.wrong(key, value, _KINDS[kind])

    def wrong(self, key: str, value: Any, expected: str) -> None:
        self.findings.refuse(f"{key}={_shown(value)} has the wrong type.", f"{key} takes {expected}.")

    def instance(self, kind: Any, data: dict[Any, Any], prefix: str) -> Any:
        known = {item.name: item for item in fields(kind)}
        before, values = len(self.findings.problems), {}
        for name, value in data.items():
            key = _join(prefix, name)
            if name not in known:
                while isinstance(value, dict) and value:
                    inner, value = next(iter(value.items()))
                    key = _join(key, inner)
                guess = nearest_key(key, [*self.keys, *(_join(prefix, other) for other in known)])
                self.findings.refuse(f"{key} is not a setting.", _ABSENT.get(str(name), f"did you mean {guess}?"))
                continue
            values[name] = self.convert(_hints(kind)[name], value, key)
            if values[name] is not None:
                self.check_limits(known[name], values[name], key)
        for name, item in known.items():
            if name not in data and item.default is MISSING and item.default_factory is MISSING:
                self.findings.refuse(f"{_join(prefix, name)} is not set.", "give it a value.")
        return kind(**values) if len(self.findings.problems) == before else None

    def check_limits(self, item: Field[Any], value: Any, key: str) -> None:
        choices, low, high = (item.metadata.get(name) for name in ("choices", "low", "high"))
        if choices and value not in choices:
            best = nearest(value, choices) if isinstance(value, str) else min(choices, key=lambda c: abs(c - value))
            listed = ", ".join(map(str, choices))
            self.findings.refuse(f"{key}={value} is not one of: {listed}.", f"did you mean {key}={best}?")
        elif low is not None and value < low:
            self.findings.refuse(f"{key}={value} is too low.", f"the lowest valid value is {key}={low}.")
        elif high is not None and value > high:
            self.findings.refuse(f"{key}={value} is too high.", f"the highest valid value is {key}={high}.")
