"""`qpipe publish OUTPUT OWNER/NAME`."""

import re
from collections.abc import Sequence
from pathlib import Path

from qpipe import errors
from qpipe.cli import terminal
from qpipe.cli.arguments import Parser
from qpipe.config import overrides
from qpipe.errors import refusal
from qpipe.executor.publishing.builds import find_builds
from qpipe.executor.publishing.contents import contents_of
from qpipe.executor.publishing.destinations import check_login, upload, write_folder
from qpipe.executor.publishing.lineage import lineage_of
from qpipe.support import units

_PART = r"[A-Za-z0-9_](?!.*(--|\.\.))([\w.-]{0,94}\w)?"
_SOURCE_KEYS = ("model.id", "model.base", "model.revision", "model.subfolder")


def _parser() -> Parser:
    usage = "qpipe publish OUTPUT [OUTPUT ...] OWNER/NAME [--to FOLDER] [--private] [--replace] [model=SOURCE]"
    parser = Parser("qpipe publish", usage, "Uploads a build, or several GGUF builds, as a repository with a card.")
    parser.add_argument("words", nargs="+", metavar="OUTPUT", help="a build's or a sweep's folder; then OWNER/NAME")
    parser.add_argument("--to", type=Path, metavar="FOLDER", help="write the repository there, and upload nothing")
    parser.add_argument("--private", action="store_true", help="make the repository private")
    parser.add_argument("--replace", action="store_true", help="replace all that the repository holds")
    return parser


def publish_command(words: Sequence[str]) -> int:
    options = _parser().parse_intermixed_args(words)
    settings = [own for own in options.words if re.match(r"model(\.\w+)?=", own)]
    *outputs, repository = [own for own in options.words if own not in settings] or [""]
    if not outputs or not re.fullmatch(f"{_PART}/{_PART}", repository, re.ASCII):
        cause = f"{repository} is not a repository's name." if outputs else "the build or the repository is not named."
        raise refusal(cause, "write `qpipe publish OUTPUT OWNER/NAME`; a name has letters, digits, _, - and dots.")
    (given,) = overrides.combinations(overrides.parse(settings, sweep=False))
    changes = {"model.id" if key == "model" else key: value for key, value in given.items()}
    if others := [key for key in changes if key not in _SOURCE_KEYS]:
        raise refusal(f"{others[0]} is part of the build.", f"give only: model, {', '.join(_SOURCE_KEYS[1:])}.")
    if options.to and (options.private or options.replace):
        raise refusal("--private and --replace are for the Hub, and --to uploads nothing.", "leave them out.")
    if not options.to:
        check_login()
    notes: list[str] = []
    builds = find_builds([Path(own).expanduser() for own in outputs], repository.partition("/")[2], notes)
    files = contents_of(repository, builds, lineage_of(builds[0].report, changes, notes))
    sizes = {name: len(own) if isinstance(own, bytes) else own.stat().st_size for name, own in files.items()}
    terminal.show_table((units.size(size), name) for name, size in sizes.items())
    for note in notes:
        print(f"note: {note}")
    if options.to:
        write_folder(files, options.to.expanduser())
        print(f"written to {options.to}")
    else:
        print(f"published at {upload(files, repository, options.private, options.replace)}")
    return errors.DONE
