"""The geometry of the page's figures, which its template draws as SVG."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from qpipe.report.figures import number
from qpipe.report.points import Point, front
from qpipe.support import units
from qpipe.support.files import Json

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 480, 320, 64, 466, 12, 274
_LEAST_KL = 1e-6
_APART = 17  # marks nearer than this would hide each other's numbers


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    label_x: float  # where its number goes: beside it, if another is in the way
    label_y: float
    point: Point
    is_best: bool


@dataclass(frozen=True)
class Scatter:
    axis: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[Mark]
    steps: str  # the front, as an SVG path


def _padded(values: list[float], least: float) -> tuple[float, float]:
    margin = max(0.12 * (max(values) - min(values)), least)
    return min(values) - margin, max(values) + margin


def _even_ticks(low: float, high: float) -> list[float]:
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * own for own in (1, 2, 5, 10) if (high - low) / (power * own) <= 5.5)
    return [step * count for count in range(max(0, math.ceil(low / step)), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    leading = (1,) if high - low > 3 else (1, 2, 5) if high - low > 0.9 else (1, 1.5, 2, 3, 5, 7)
    every = [own * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for own in leading]
    return [value for value in every if low <= math.log10(value) <= high]


def scatter(group: Sequence[Point], axis: str) -> Scatter | None:
    """Error, on a logarithmic scale, against "size" or "speed"."""
    values = {own: (x, math.log10(max(own.score("kl"), _LEAST_KL))) for own in group if (x := getattr(own, axis))}
    if not values:
        return None
    xs, ys = (list(own) for own in zip(*values.values(), strict=True))
    (left, right), (low, high) = _padded(xs, 0.04 * max(xs)), _padded(ys, 0.2)

    def across(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (value - left) / (right - left), 1)

    def up(power: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (power - low) / (high - low), 1)

    best, marks = front(group, axis), list[Mark]()
    for point, (value, power) in values.items():
        x, y = across(value), up(power)
        spots = [
            (x + _APART * right_by, y + _APART * down_by) for right_by in (0, 1, -1, 2, -2) for down_by in (0, -1, 1)
        ]
        free = (
            own for own in spots if all(math.dist(own, (mark.label_x, mark.label_y)) >= _APART for mark in marks[-200:])
        )
        marks.append(Mark(x, y, *next(free, (x, y)), point, point in best and len(group) > 1))
    corners = [(across(values[point][0]), up(values[point][1])) for point in best]
    steps = "".join(f"H{x}V{y}" if at else f"M{x},{y}" for at, (x, y) in enumerate(corners))
    x_ticks = [(across(own), units.size(own) if axis == "size" else f"{own:g}") for own in _even_ticks(left, right)]
    return Scatter(axis, x_ticks, [(up(math.log10(own)), f"{own:.2g}") for own in _log_ticks(low, high)], marks, steps)


@dataclass(frozen=True)
class Heat:
    """Each kind of layer by block: an error and its shade from 0 to 1. Of a block's experts it has the worst."""

    rows: dict[str, dict[int, tuple[str, float]]]
    blocks: int
    others: dict[str, str]  # the layers outside the blocks
    least: str
    most: str


def error_range(points: Sequence[Point]) -> tuple[float, float]:
    errors = [
        own["error"] for point in points if point.report for own in point.report["layers"].values() if own["error"] > 0
    ]
    return min(errors, default=1), max(errors, default=1)


def heat(layers: dict[str, Json], ends: tuple[float, float]) -> Heat:
    worst: dict[str, dict[int, float]] = {}
    others = {}
    for name, layer in layers.items():
        if match := re.fullmatch(r".*?\.(\d+)\.(.+)", name):
            row = worst.setdefault(re.sub(r"\.\d+\.", ".*.", match[2]), {})
            row[int(match[1])] = max(layer["error"], row.get(int(match[1]), 0))
        else:
            others[name] = number(layer["error"], ".2g")
    span = math.log(ends[1] / ends[0]) or 1
    rows = {
        kind: {
            at: (number(own, ".2g"), round(math.log(max(own, ends[0]) / ends[0]) / span, 2)) for at, own in row.items()
        }
        for kind, row in worst.items()
    }
    blocks = 1 + max((at for row in rows.values() for at in row), default=-1)
    return Heat(rows, blocks, others, number(ends[0], ".2g"), number(ends[1], ".2g"))
