"""Several builds as the rows of one table, for the terminal and the page alike."""

from collections.abc import Sequence

from qpipe.report.choosing import standings
from qpipe.report.figures import kl_interval, number
from qpipe.report.points import Point
from qpipe.support import units

HEADINGS = ("#", "build", "status", "grade", "size", "KL", "95% interval", "rank", "top-1", "tokens/s", "same KL as")


def table_rows(points: Sequence[Point]) -> list[list[str]]:
    numbers = {own: str(at) for at, own in enumerate(points, 1)}
    return [
        [
            *(numbers[own], own.name, own.status, own.grade or "n/a", units.size(own.size) if own.size else "n/a"),
            *(
                number(own.score("kl")),
                kl_interval(own.report["verify"]) if own.report else "",
                str(standing.rank or ""),
            ),
            *(
                number(own.score("top1"), ".1%"),
                number(own.speed),
                " ".join(f"#{numbers[other]}" for other in standing.same_error),
            ),
        ]
        for own, standing in standings(points).items()
    ]
