"""Where a checkpoint's files are. This module knows folders; `hub` adds repositories."""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from qpipe.checkpoint.pickles import read_pickle
from qpipe.checkpoint.tensors import TensorInfo, read_header
from qpipe.errors import refusal
from qpipe.support.files import decode, marked_encoding, refuse_lfs_pointer

TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "qwen.tiktoken",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
WHOLE_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "qwen.tiktoken", "tiktoken.model"}  # each needs no other
SIDE_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
INDEX_FILE, PICKLE_INDEX_FILE = "model.safetensors.index.json", "pytorch_model.bin.index.json"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
TERMS = re.compile(r"(?i)readme\.md|([\w.-]*(licen[cs]e|use_policy)[\w-]*|notice|copying)(\.(txt|md|pdf|model))?")


def named_templates_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.glob(NAMED_TEMPLATES))


def side_files_in(folder: Path) -> list[str]:
    return [*(name for name in SIDE_FILES if (folder / name).exists()), *named_templates_in(folder)]


def copy_files(names: Iterable[str], folder: Path, into: Path) -> None:
    """Byte for byte, but text with a byte order mark becomes plain UTF-8: no runtime reads the mark."""
    for name in names:
        data = (folder / name).read_bytes()
        is_marked = name.endswith((".json", ".jinja", ".txt")) and marked_encoding(data)
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        (into / name).write_bytes(decode(data, folder / name).encode() if is_marked else data)


class Source:
    """A folder of checkpoint files."""

    weight_files: list[str] | None = None  # where the names in the folder do not tell
    repository: str | None = None  # its id on the Hub

    def __init__(self, folder: Path, label: str | None = None, revision: str | None = None) -> None:
        self.folder = folder
        self.label = label or str(folder)
        self.revision = revision
        self.files = {path.name for path in folder.iterdir() if path.is_file()} | {*named_templates_in(folder)}

    @property
    def places(self) -> list[Path]:
        """The folders that hold its files."""
        return [self.folder]

    @property
    def parts(self) -> list["Source"]:
        """The folders and repositories that it is made of: an adapter, then its base."""
        return [self]

    def terms(self) -> dict[str, Path]:
        """Its card and its licence files, on disk."""
        return {name: self.folder / name for name in sorted(self.files) if TERMS.fullmatch(name)}

    @property
    def side_files(self) -> list[str]:
        """The small files that describe the model. They are always on disk."""
        templates = sorted(fnmatch.filter(self.files, NAMED_TEMPLATES))
        return [*(name for name in SIDE_FILES if name in self.files), *templates]

    def open(self, file: str) -> BinaryIO:
        """For reading a header. It downloads no more than is read."""
        try:
            return (self.folder / file).open("rb")
        except OSError as error:
            raise refusal(f"{self.folder / file} cannot be read: {error.strerror}.", "check the file.") from None

    def header(self, file: str) -> dict[str, TensorInfo]:
        path = self.folder / file
        if not file.endswith(".bin"):
            return read_header(path).tensors
        with self.open(file) as stream:
            refuse_lfs_pointer(stream.read(64), path)
            return read_pickle(stream, file, str(path))

    def fetch(self, file: str) -> None:
        """Make sure that a file is in `folder`."""
