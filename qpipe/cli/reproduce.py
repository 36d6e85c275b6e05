"""`qpipe reproduce BUILD`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from qpipe import errors
from qpipe.cli import terminal
from qpipe.cli.arguments import Parser
from qpipe.config import overrides
from qpipe.config.catalog import Catalog
from qpipe.errors import Problem, refusal
from qpipe.executor.reproduce import MOVABLE, reproduce


def reproduce_command(words: Sequence[str]) -> int:
    parser = Parser(
        "qpipe reproduce", description="Rebuilds a build from its report, with no cache, and compares the bytes."
    )
    parser.add_argument("build", type=Path, metavar="BUILD", help="its output folder")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="where its inputs are now: model=, calib.source="
    )
    options = parser.parse_args(words)
    (given,) = overrides.combinations(overrides.parse(options.overrides, sweep=False))
    changes = {"model.id" if key == "model" else key: value for key, value in given.items()}
    if others := [key for key in changes if key not in MOVABLE]:
        raise refusal(
            f"{others[0]} is part of the build, and cannot change.", f"give only: model, {', '.join(MOVABLE[1:])}."
        )
    show = partial(terminal.show_plan, delivers=False)
    found = reproduce(options.build.expanduser(), changes, Catalog().mappings(), show)
    if not found.differences:
        print(f"\nreproduced: all {found.files} files are the same, byte for byte.")
        return errors.DONE
    cause = "the rebuild is not the same:\n       " + "\n       ".join(found.differences)
    fix = "do not trust the changed files: fetch the build again, or run its command."
    if found.changes:
        fix = f"rebuild with the same versions on the same type of processor: {'; '.join(found.changes)}."
    terminal.show_problems([Problem(cause, fix)])
    return errors.NOT_VERIFIED
