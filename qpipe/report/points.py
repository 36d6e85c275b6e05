"""Builds as points to choose between, and those of them that no other beats."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qpipe.report.summary import number
from qpipe.support import units
from qpipe.support.files import Json
from qpipe.support.hashing import digest

HEADINGS = ("build", "status", "size", "KL", "top-1", "perplexity", "tokens/s", "best for its")


@dataclass(frozen=True, eq=False)
class Point:
    name: str
    status: str
    note: str = ""
    command: str = ""
    report: Json | None = None  # for another tool's build, only what was measured
    folder: Path | None = None  # with its own report.html

    def score(self, key: str) -> Any:
        return self.report["verify"].get(key) if self.report else None

    @property
    def size(self) -> int | None:
        return (self.report and self.report["size_bytes"]) or None

    @property
    def fastest(self) -> tuple[float | None, str | None]:
        """The speed, and the benchmark's mode that had it."""
        modes = ((self.report and self.report["benchmark"]) or {}).get("modes", {})
        return max(((mode["tokens_per_second"], name) for name, mode in modes.items()), default=(None, None))

    @property
    def speed(self) -> float | None:
        return self.fastest[0]


def basis_of(report: Json) -> str:
    """Errors can be compared only from one source, on one text."""
    text, asked = report["verify"]["text"], report["settings"]["verify"]["seq_len"]
    return digest([report["source"]["sha256"], text["files"], text["windows"], asked])


def comparable(points: Sequence[Point]) -> list[list[Point]]:
    groups: dict[str, list[Point]] = {}
    for point in points:
        if point.report and point.score("kl") is not None:
            groups.setdefault(basis_of(point.report), []).append(point)
    return list(groups.values())


COSTS: dict[str, Callable[[Point], float | None]] = {
    "size": lambda point: point.size,
    "speed": lambda point: point.speed and -point.speed,
}


def front(points: Sequence[Point], axis: str) -> list[Point]:
    """Those for which no other is as cheap and has less error, or is cheaper and has as little. Failed ones are out."""
    ranked = [((cost, own.score("kl")), own) for own in points if own.status != "failed" and (cost := COSTS[axis](own))]
    found, best = [], (math.inf, math.inf)
    for figures, point in sorted(ranked, key=lambda item: item[0]):
        if figures[1] < best[1] or figures == best:
            found.append(point)
            best = figures
    return found


def fronts_of(points: Sequence[Point]) -> dict[Point, str]:
    """The fronts that each is on, in words. A build that has no rival is on none."""
    found: dict[Point, list[str]] = {}
    for group in (own for own in comparable(points) if len(own) > 1):
        for axis in COSTS:
            for point in front(group, axis):
                found.setdefault(point, []).append(axis)
    return {point: ", ".join(found.get(point, [])) for point in points}


def table_rows(points: Sequence[Point]) -> list[list[str]]:
    return [
        [
            *(own.name, own.status, units.size(own.size) if own.size else "n/a", number(own.score("kl"))),
            *(number(own.score("top1"), ".1%"), number(own.score("perplexity")), number(own.speed), fronts),
        ]
        for own, fronts in fronts_of(points).items()
    ]
