"""A DVC remote as the cache that machines share, in the layout of `dvc push --run-cache`.

Only one stage's entry moves at a time: DVC's own commands copy every entry there is. An entry goes up after its files,
and each file is checked against its hash as it comes down, so a remote in any state costs at worst a stage's time.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dvc.config import Config
from dvc.fs import get_cloud_fs

from qpipe.errors import QpipeError, failure, one_line, refusal
from qpipe.executor.child import is_disk_error
from qpipe.executor.objects import dvc_cache, listed_in, listing_of, object_name
from qpipe.support.files import atomic
from qpipe.support.hashing import file_hash


class Remote:
    def __init__(self, named: str) -> None:
        """`named` is a remote of this folder's DVC repository or of DVC's global config, a URL, or a folder."""
        self._named, folder = named, Path(named).expanduser().absolute()
        try:
            config = Config.from_cwd()
            given = (
                {"name": named}
                if named.lower() in config["remote"]
                else {"url": named if "://" in named else str(folder)}
            )
            if "url" in given and not folder.is_dir() and (folder.exists() or "/" not in named):
                cause = f"remote={named} is not a folder, nor the name of a DVC remote."
                raise refusal(cause, "check the name; a new folder is written as a path, as in remote=./shared.")
            kind, options, self._root = get_cloud_fs(config, **given)
            self._fs = kind(**options)
            if self._fs.protocol in ("http", "https"):
                raise ValueError("an HTTP remote cannot list runs")
            self._fs.exists(self._path("runs"))
        except QpipeError:
            raise
        except Exception as error:  # each kind of storage has its own
            fix = "check its address and credentials; cloud storage needs DVC's extra, such as dvc[s3]."
            raise refusal(f"remote={named} cannot be used: {one_line(error)}", fix) from None

    def _path(self, name: str) -> str:
        return self._fs.join(self._root, *name.split("/"))

    @contextmanager
    def _transferring(self) -> Iterator[None]:
        try:
            yield
        except QpipeError:
            raise
        except Exception as error:
            fix = "free some space there and here" if is_disk_error(error) else "check the network and its permissions"
            cause = f"a transfer with remote={self._named} failed: {one_line(error)}"
            raise failure(cause, f"{fix}, then run the same command to resume.") from None

    def download(self, md5: str, path: Path) -> bool:
        """Whether the remote has the object. A damaged one is removed there, so that it is sent again."""
        there = self._path(object_name(md5))
        with self._transferring(), suppress(FileNotFoundError), atomic(path) as partial:
            self._fs.get_file(there, str(partial))
            if file_hash(partial, "md5", linked=True) != md5.removesuffix(".dir"):
                with suppress(OSError):
                    self._fs.rm_file(there)
                raise FileNotFoundError
            partial.chmod(0o444)
        return path.exists()

    def _fetch(self, md5: str) -> bool:
        return (path := dvc_cache() / object_name(md5)).exists() or self.download(md5, path)

    def pull(self, entries: Path) -> None:
        """`entries` is the cache's folder for one stage's inputs. The caller holds that stage's lock."""
        there = self._path(entries.relative_to(dvc_cache()).as_posix())
        with self._transferring():
            paths = sorted(self._fs.find(there)) if self._fs.exists(there) else []
            for path in (own for own in paths if len(self._fs.name(own)) == 64):  # the rest are being written
                with suppress(ValueError):
                    listing = listing_of(entry := self._fs.cat_file(path))
                    if listing and self._fetch(listing) and all(map(self._fetch, listed_in(listing))):
                        with atomic(entries / self._fs.name(path)) as partial:
                            partial.write_bytes(entry)
                        return

    def push(self, entry: Path) -> None:
        listing = listing_of(entry.read_bytes())
        assert listing is not None
        with self._transferring():
            for name in (*map(object_name, [*listed_in(listing), listing]), entry.relative_to(dvc_cache()).as_posix()):
                local, there = dvc_cache() / name, self._path(name)
                if not (self._fs.exists(there) and self._fs.size(there) == local.stat().st_size):
                    self._fs.makedirs(self._fs.parent(there), exist_ok=True)
                    self._fs.put_file(str(local), there)
