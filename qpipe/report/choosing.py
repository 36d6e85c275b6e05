"""Which of several builds to ship."""

from collections.abc import Sequence
from dataclasses import dataclass

from qpipe.evaluate.intervals import are_alike
from qpipe.report.figures import number
from qpipe.report.points import Point, comparable
from qpipe.support import units

_SAME_SPEED, _SAME_SIZE = 0.03, 0.01


def has_same_error(first: Point, second: Point) -> bool:
    """By the paired interval of their KLs. Both are of one source and text."""
    runs = [own.score("kl_runs") or [] for own in (first, second)]
    return 0 < len(runs[0]) == len(runs[1]) and are_alike(*runs)


def _speeds(point: Point) -> tuple[float, float]:
    speed, mode = point.fastest
    assert point.report and speed
    low, high = point.report["benchmark"].get("speed_ranges", {}).get(mode, (speed, speed))
    return min(low, speed * (1 - _SAME_SPEED / 2)), max(high, speed * (1 + _SAME_SPEED / 2))


@dataclass(frozen=True)
class Pick:
    name: str  # smallest or fastest
    point: Point
    figure: str
    alike: list[Point]  # as good a choice, for all that the figure tells


def picks_of(group: Sequence[Point]) -> list[Pick]:
    """Of those that are good, or better, and within the user's limits."""
    good, found = sorted((own for own in group if own.is_good), key=lambda own: own.score("kl")), []
    if sizes := {own: own.size for own in good if own.size}:
        best = min(sizes, key=sizes.__getitem__)
        alike = [own for own, size in sizes.items() if own is not best and size <= sizes[best] * (1 + _SAME_SIZE)]
        found.append(Pick("smallest", best, units.size(sizes[best]), alike))
    speeds = {own: own.speed for own in good if own.speed}
    if len(speeds) > 1 or len(speeds) == len(good) == 1:
        best = max(speeds, key=speeds.__getitem__)
        alike = [own for own in speeds if own is not best and _speeds(own)[1] >= _speeds(best)[0]]
        found.append(Pick("fastest", best, f"{number(best.speed, '.1f')} tokens/s", alike))
    return found


@dataclass(frozen=True)
class Standing:
    """A build's, among those that it can be compared with."""

    rank: int | None = None  # by KL; a broken build comes after all others
    same_error: Sequence[Point] = ()
    picked: str = ""


def standings(points: Sequence[Point]) -> dict[Point, Standing]:
    found = dict.fromkeys(points, Standing())
    for group in (own for own in comparable(points) if len(own) > 1):
        picks = picks_of(group)
        for rank, point in enumerate(sorted(group, key=lambda own: (own.is_broken, own.score("kl"))), 1):
            same = [
                own
                for own in group
                if own is not point and not (own.is_broken or point.is_broken) and has_same_error(point, own)
            ]
            found[point] = Standing(rank, same, ", ".join(own.name for own in picks if own.point is point))
    return found
