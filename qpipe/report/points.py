"""Builds as points to choose between, and those of them that no other beats."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qpipe.evaluate import grades
from qpipe.report.figures import fastest_mode
from qpipe.support.files import Json
from qpipe.support.hashing import digest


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
    def grade(self) -> str | None:
        """A verdict of an earlier release has none, and gets the one that its KL gives."""
        if self.score("grade") or self.score("kl") is None:
            return self.score("grade")
        return grades.grade_of({"kl": self.score("kl")})[0] if self.score("fidelity")["passed"] else grades.BROKEN

    @property
    def is_broken(self) -> bool:
        return self.grade == grades.BROKEN

    @property
    def is_good(self) -> bool:
        """Fit to ship, and within the user's limits."""
        return self.grade in grades.FIT_TO_SHIP and self.status != "failed" and self.score("passed") is not False

    @property
    def size(self) -> int | None:
        return (self.report and self.report["size_bytes"]) or None

    @property
    def fastest(self) -> tuple[float | None, str | None]:
        """The speed, and the benchmark's mode that had it."""
        name, mode = fastest_mode(self.report and self.report["benchmark"])
        return mode.get("tokens_per_second"), name

    @property
    def speed(self) -> float | None:
        return self.fastest[0]


def basis_of(report: Json) -> str:
    """Errors can be compared only from one source, on the same tokens, and with the same treatment of activations."""
    verify, text = report["verify"], report["verify"]["text"]
    is_as_run = verify.get("scored_as_run", "grade" not in verify and verify["runtime"].startswith("llama.cpp"))
    return digest([report["source"]["sha256"], text["files"], text["windows"], text["length"], is_as_run])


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
    """Of the good ones, those for which no other is as cheap and has less error, or is cheaper and has as little."""
    ranked = [((cost, own.score("kl")), own) for own in points if own.is_good and (cost := COSTS[axis](own))]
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
