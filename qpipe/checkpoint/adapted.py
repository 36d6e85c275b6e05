"""A LoRA adapter and its base model as one source."""

import fnmatch
from contextlib import suppress
from pathlib import Path

from qpipe.checkpoint.lora import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MERGE_IN_PEFT,
    Adapter,
    check_settings,
    is_lora,
    read_adapter,
)
from qpipe.checkpoint.source import NAMED_TEMPLATES, TOKENIZER_FILES, WHOLE_VOCABULARIES, Source
from qpipe.checkpoint.tensors import TensorInfo
from qpipe.errors import refusal, some_of
from qpipe.support.environment import cache_folder
from qpipe.support.files import read_json
from qpipe.support.hashing import digest

_VOCABULARIES = {*WHOLE_VOCABULARIES, "vocab.json"}


class Adapted(Source):
    """A folder of links in the cache. The adapter's own tokenizer and generation settings win over the base's."""

    def __init__(self, adapter: Source, base: Source) -> None:
        own_tokenizer = TOKENIZER_FILES if adapter.files & _VOCABULARIES else ()
        kept = {ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *own_tokenizer, "chat_template.jinja", "generation_config.json"}
        kept |= {*fnmatch.filter(adapter.files, NAMED_TEMPLATES)}
        self._owners = dict.fromkeys(base.files - {*own_tokenizer, *ADAPTER_WEIGHTS}, base)
        self._owners |= dict.fromkeys(adapter.files & kept, adapter)
        self._parts = [adapter, base]
        targets = {name: str(owner.folder / name) for name, owner in self._owners.items()}
        self.folder, self.files = cache_folder() / "sources" / digest(targets), set(targets)
        self.label, self.revision = f"{adapter.label} on {base.label}", adapter.revision or base.revision
        for name, target in targets.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (self.folder / name).symlink_to(target)

    @property
    def places(self) -> list[Path]:
        return [own.folder for own in self._parts]

    @property
    def parts(self) -> list[Source]:
        return self._parts

    def header(self, file: str) -> dict[str, TensorInfo]:
        return self._owners[file].header(file)

    def fetch(self, file: str) -> None:
        self._owners[file].fetch(file)


def split_adapter(source: Source, stored: dict[str, TensorInfo]) -> tuple[dict[str, TensorInfo], Adapter | None]:
    """The base model's tensors and the adapter, which is in a file of its own or among those tensors."""
    inline, file = list(filter(is_lora, stored)), next((name for name in ADAPTER_WEIGHTS if name in source.files), None)
    if ADAPTER_CONFIG not in source.files or (inline and file):
        if inline:
            cause = f"the checkpoint holds LoRA tensors that are not merged ({some_of(inline, 2)})."
            raise refusal(cause, f"put their {ADAPTER_CONFIG} beside them, or {MERGE_IN_PEFT}")
        return stored, None
    if not (inline or file):  # left over from a merge
        return stored, None
    settings = read_json(source.folder / ADAPTER_CONFIG)
    check_settings(settings)
    if file:
        return stored, read_adapter(source.header(file), settings)
    whole = read_adapter(stored, settings)
    return whole.replaced, Adapter(whole.updates)
