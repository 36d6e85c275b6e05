"""Checkpoints on the Hugging Face Hub, in its own cache. Headers are read without downloading the weights."""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, http_backoff, http_stream_backoff  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from qpipe.checkpoint.lora import ADAPTER_CONFIG
from qpipe.checkpoint.pickles import read_pickle
from qpipe.checkpoint.source import INDEX_FILE, NAMED_TEMPLATES, PICKLE_INDEX_FILE, TERMS, Source
from qpipe.checkpoint.tensors import TensorInfo
from qpipe.config.schema import ModelSettings
from qpipe.errors import Refusal, one_line, refusal

T = TypeVar("T")

TIMEOUT_SECONDS, _ATTEMPTS = 15, 3
_DESCRIPTIONS = ("config.json", ADAPTER_CONFIG)  # every model has one of them
_LOGIN = "run `hf auth login` or set HF_TOKEN"


@contextmanager
def quiet() -> Iterator[None]:
    """No bars or log lines for the small requests of a plan."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    was_shown = not are_progress_bars_disabled()
    if was_shown:
        disable_progress_bars()
    try:
        yield
    finally:
        if was_shown:
            enable_progress_bars()


def retried(request: Callable[[], T]) -> T:
    """For the client's calls that give up at the first 429 or 5xx. Its own backoff does the waiting."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return request()
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 429 and error.response.status_code < 500:
                raise
            sent = error.response.request
            with http_stream_backoff("GET", str(sent.url), headers=sent.headers, timeout=TIMEOUT_SECONDS):
                pass  # the Hub answers again, and the body is left unread
    return request()


def explain(error: Exception, repository: str) -> Refusal:
    if isinstance(error, errors.GatedRepoError):
        return refusal(f"{repository} is gated.", f"accept its terms on its Hub page, then {_LOGIN}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return refusal(f"{repository} has no such revision.", "set model.revision to a branch, tag or commit.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        cause = f"{repository} is not a folder here, and the Hub has no such repository or keeps it private."
        return refusal(cause, f"check the name; for a private model, {_LOGIN}.")
    fix = f"check the name, the network and the disk, {_LOGIN} if it is gated, or pass a local folder."
    return refusal(f"{repository} cannot be fetched from the Hub: {one_line(error)}", fix)


class _Ranges(io.RawIOBase):
    """A file on the Hub, read a range of bytes at a time."""

    def __init__(self, url: str, label: str) -> None:
        self._url, self._label, self._at = url, label, 0
        try:
            self._size = hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS, retry_on_errors=True).size or 0
        except Exception as error:
            raise explain(error, label) from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._at))
        if count:
            headers = build_hf_headers() | {"Range": f"bytes={self._at}-{self._at + count - 1}"}
            try:
                response = http_backoff("GET", self._url, headers=headers, timeout=TIMEOUT_SECONDS)
                hub.hf_raise_for_status(response)
                buffer[:count] = response.content
            except Exception as error:
                raise explain(error, self._label) from None
        self._at += count
        return count


class Repository(Source):
    """One commit of a repository. The side files are downloaded at once, the weights on `fetch`."""

    def __init__(self, model: ModelSettings, commit: str, paths: list[str]) -> None:
        self.label, self.repository, self.revision, self._paths = model.id, model.id, commit, paths
        self._subfolder = PurePosixPath(model.subfolder or "")
        below = [
            own.relative_to(self._subfolder) for own in map(PurePosixPath, paths) if self._subfolder in own.parents
        ]
        self.files = {str(own) for own in below if len(own.parts) == 1 or fnmatch(str(own), NAMED_TEMPLATES)}
        first = next((name for name in _DESCRIPTIONS if name in self.files), None)
        self._asked = model.revision
        if first is None and any(name.endswith(".gguf") for name in self.files):
            snapshots = Path(hub.constants.HF_HUB_CACHE) / f"models--{model.id.replace('/', '--')}" / "snapshots"
            self.folder = (snapshots / commit / self._subfolder).absolute()
            return
        if first is None:
            others = sorted(str(PurePosixPath(path).parent) for path in paths if path.endswith("/config.json"))
            fix = f"set model.subfolder={others[0]}." if others else "name a repository in transformers' layout."
            raise refusal(f"{model.id} has no {self._subfolder / 'config.json'}.", fix)
        if model.revision != commit:
            self._download(first, model.revision)  # records the branch's commit, for offline runs
        self.folder = self._download(first, commit).parent
        for name in sorted(self.files & {*self.side_files, INDEX_FILE, PICKLE_INDEX_FILE, ADAPTER_CONFIG}):
            self.fetch(name)

    def open(self, file: str) -> BinaryIO:
        if (self.folder / file).exists():
            return super().open(file)
        url = hub.hf_hub_url(self.label, self._path(file), revision=self.revision)
        return io.BufferedReader(_Ranges(url, f"{self.label} ({file})"), 2**20)

    def header(self, file: str) -> dict[str, TensorInfo]:
        if (self.folder / file).exists():
            return super().header(file)
        if file.endswith(".bin"):
            return read_pickle(self.open(file), file, f"{file} of {self.label}", locate=False)
        try:
            remote = retried(
                lambda: hub.parse_safetensors_file_metadata(self.label, self._path(file), revision=self.revision)
            )
        except Exception as error:  # the client's network errors share no base class
            raise explain(error, f"{self.label} ({file})") from None
        return {  # offsets are unknown until the file is here; the plan needs none
            name: TensorInfo(file, entry.dtype, tuple(entry.shape), 0, entry.data_offsets[1] - entry.data_offsets[0])
            for name, entry in remote.tensors.items()
        }

    def fetch(self, file: str) -> None:
        if not (self.folder / file).exists():
            self._download(file, self.revision)
            if file.endswith(".gguf") and self._asked != self.revision:
                self._download(file, self._asked)  # no side file has recorded the branch's commit

    def terms(self) -> dict[str, Path]:
        """The subfolder's own win over those at the top."""
        found = {
            name: self._download(name, self.revision, at_top=True) for name in filter(TERMS.fullmatch, self._paths)
        }
        return found | {name: self._download(name, self.revision) for name in super().terms() if self._subfolder.parts}

    def _path(self, file: str) -> str:
        return str(self._subfolder / file)

    def _download(self, file: str, revision: str | None, at_top: bool = False) -> Path:
        path = file if at_top else self._path(file)
        try:
            return Path(retried(lambda: hub.hf_hub_download(self.label, path, revision=revision))).absolute()
        except Exception as error:
            raise explain(error, self.label) from None


def open_repository(model: ModelSettings) -> Source:
    """The repository; when the Hub is off or out of reach, the copy in its cache."""
    with quiet():
        try:
            info = retried(lambda: hub.model_info(model.id, revision=model.revision, timeout=TIMEOUT_SECONDS))
        except Exception as error:
            if cached := _cached(model):
                return cached
            if isinstance(error, errors.OfflineModeIsEnabled):
                cause = f"{model.id} is not a folder and is not in the Hub cache, and offline mode is on."
                raise refusal(cause, "unset HF_HUB_OFFLINE for one run, or pass a local folder.") from None
            raise explain(error, model.id) from None
        return Repository(model, str(info.sha), [sibling.rfilename for sibling in info.siblings or []])


def _cached(model: ModelSettings) -> Source | None:
    for name in (
        PurePosixPath(model.subfolder or "") / file for file in ([model.file] if model.file else _DESCRIPTIONS)
    ):
        try:
            found = hub.try_to_load_from_cache(model.id, str(name), revision=model.revision)
        except errors.HFValidationError:
            return None
        if isinstance(found, str):
            commit = Path(found).parents[len(name.parts) - 1].name
            source = Source(Path(found).parent.absolute(), f"the cached copy of {model.id}", commit)
            source.repository = model.id
            return source
    return None
