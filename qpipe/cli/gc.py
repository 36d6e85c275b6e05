"""`qpipe gc`."""

from collections.abc import Sequence

from qpipe import errors
from qpipe.cli.arguments import Parser
from qpipe.errors import refusal
from qpipe.executor.gc import collect_garbage
from qpipe.support import units
from qpipe.support.environment import cache_folder


def gc_command(words: Sequence[str]) -> int:
    parser = Parser("qpipe gc", description="Frees the cache: all of it, but for what you keep. Builds stay whole.")
    parser.add_argument("--keep-days", type=float, metavar="DAYS", help="keep what was used in that many days")
    parser.add_argument("--keep-size", metavar="SIZE", help="keep the most recently used, up to a size such as 20GB")
    parser.add_argument("-n", "--dry-run", action="store_true", help="only say what would be freed")
    options = parser.parse_args(words)
    size = None if options.keep_size is None else units.parse_size(options.keep_size)
    if options.keep_size is not None and (size is None or (size and options.keep_size.strip()[-1].isdigit())):
        raise refusal(f"--keep-size {options.keep_size} is not a size with a unit.", "write it as in --keep-size 20GB.")
    if options.keep_days is not None and not options.keep_days >= 0:
        raise refusal(f"--keep-days {options.keep_days} is not a number of days.", "give 0 or more.")
    if not cache_folder().is_dir():
        print(f"there is no cache at {cache_folder()}.")
        return errors.DONE
    done = collect_garbage(options.keep_days, size, options.dry_run)
    verb = "would free" if options.dry_run else "freed"
    print(
        f"{verb} {units.size(done.freed_bytes)} in {cache_folder()}: {done.stages} stage(s). "
        f"Kept: {units.size(done.kept_bytes)}."
    )
    if done.linked_bytes:
        print(f"another {units.size(done.linked_bytes)} stays on the disk, as files of delivered builds.")
    return errors.DONE
