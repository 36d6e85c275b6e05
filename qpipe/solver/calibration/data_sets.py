"""What the `datasets` library does for qpipe: it finds a data set's files, and reads tables."""

import glob
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
from datasets.utils import logging

from qpipe.errors import QpipeError, one_line, refusal

_IMAGES, _OTHER_MEDIA = re.compile(r"\bImage\("), re.compile(r"\b(Audio|Video|Pdf|Nifti|Mesh)\(")
_BATCH_ROWS = 16  # a row can be a book

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # its telemetry, if it was imported before qpipe


@contextmanager
def _quietly(failure: str, fix: str) -> Iterator[str]:
    """Gives a cache folder, as the library leaves lock files even where it caches nothing."""
    level, has_bars = logging.get_verbosity(), not datasets.are_progress_bars_disabled()
    logging.set_verbosity_error()
    datasets.disable_progress_bars()
    try:
        with tempfile.TemporaryDirectory() as cache:
            yield cache
    except QpipeError:
        raise
    except Exception as error:  # its errors share no base class
        raise refusal(f"{failure}: {one_line(error, 300)}", fix) from None
    finally:
        logging.set_verbosity(level)
        if has_bars:
            datasets.enable_progress_bars()


def table_rows(path: Path, kind: str, with_images: bool) -> Iterator[dict[str, Any]]:
    """Of a Parquet or an Arrow file, without its sounds and videos. An image is its bytes and its path."""
    options: dict[str, Any] = {"batch_size": _BATCH_ROWS} if kind == "parquet" else {}
    with _quietly(f"{path} is not a readable {kind.title()} file", "fetch the file again.") as cache:
        files = glob.escape(str(path.absolute()))
        table = datasets.load_dataset(kind, data_files=files, split="train", streaming=True, cache_dir=cache, **options)
        unread = [_OTHER_MEDIA] if with_images else [_OTHER_MEDIA, _IMAGES]
        media = [name for name, own in table.features.items() if any(form.search(repr(own)) for form in unread)]
        yield from table.remove_columns(media).decode(False)


def files_by_split(location: str, config: str | None, group: str) -> dict[str, list[str]]:
    """Of a folder or a Hub data set: paths, or `hf://` addresses with their commit. `group` is the settings'."""
    fix = f"check {group}.source and {group}.config, or name one of its files."
    with _quietly(f"{group}.source={location} cannot be read as a data set", fix) as cache:
        if any(Path(location, name).exists() for name in ("state.json", "dataset_dict.json")):
            if config:
                raise refusal(f"{group}.config cannot apply: a saved data set has none.", "remove it.")
            saved = datasets.load_from_disk(location, keep_in_memory=False)
            splits = saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
            return {name: [file["filename"] for file in own.cache_files] for name, own in splits.items()}
        found = datasets.load_dataset_builder(location, config, cache_dir=cache).config.data_files
        return {str(name): list(map(str, files)) for name, files in found.items()}
