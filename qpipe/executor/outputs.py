"""Each stage output lists its files' hashes. DVC trusts its cache, so an edit there would otherwise go unseen."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from qpipe.errors import QpipeError
from qpipe.support.files import check_version, files_in, read_json, write_json
from qpipe.support.hashing import file_hash

LISTING = "files.json"
FORMAT_VERSION = 1


def md5(path: Path) -> str:
    """DVC's own hash, so that one reading serves both."""
    return file_hash(path, "md5", linked=True)


class Listing:
    """Hashes files in the background as a stage finishes them."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._pool = folder, ThreadPoolExecutor(threads)
        self._hashes: dict[Path, Future[str]] = {}

    def add(self, path: Path) -> None:
        self._hashes[path] = self._pool.submit(md5, path)

    def write(self) -> None:
        names = files_in(self._folder)
        for path in {self._folder / name for name in names} - set(self._hashes):
            self.add(path)
        hashes = {name: self._hashes[self._folder / name].result() for name in names}
        write_json(self._folder / LISTING, {"format_version": FORMAT_VERSION, "md5": hashes})


def listed_hashes(folder: Path) -> dict[str, str]:
    return check_version(read_json(folder / LISTING), FORMAT_VERSION, folder / LISTING)["md5"]


def is_intact(folder: Path) -> bool:
    try:
        return listed_hashes(folder) == {name: md5(folder / name) for name in files_in(folder) if name != LISTING}
    except (QpipeError, KeyError, OSError):
        return False
