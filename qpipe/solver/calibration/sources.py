"""`calib.source` and `verify.source` -> files: the shipped corpus, a local file or folder, or a Hub data set."""

import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from qpipe.errors import nearest, one_line, refusal, some_of
from qpipe.solver.calibration.rows import DATA_ENDINGS, IMAGE_ENDINGS, PACKED_BYTES_READ

Use = Literal["calibration", "scoring"]

CORPUS = Path(__file__).parent / "corpus"
_HUB_PREFIX = "hf://datasets/"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SPLITS = {"calibration": ("train", "train_sft"), "scoring": ("test", "test_sft", "validation")}
_DATA_SETS = {
    "wikitext2": {
        "calibration": "Salesforce/wikitext/wikitext-2-raw-v1/train-00000-of-00001.parquet",
        "scoring": "Salesforce/wikitext/wikitext-2-raw-v1/test-00000-of-00001.parquet",
    },
    "c4": {
        "calibration": "allenai/c4/en/c4-train.00000-of-01024.json.gz",
        "scoring": "allenai/c4/en/c4-validation.00000-of-00008.json.gz",
    },
}
NAMED_TEXTS = ("default", *_DATA_SETS)


@dataclass(frozen=True)
class TextSource:
    key: str  # the setting that names it
    label: str
    local: tuple[Path, ...] = ()
    remote: tuple[str, str] | None = None  # a data set, and a file in it
    revision: str | None = None
    split: str | None = None
    column: str | None = None
    notes: tuple[str, ...] = ()

    def fetch(self) -> list[Path]:
        if self.remote is None:
            return list(self.local)
        import huggingface_hub as hub

        from qpipe.checkpoint.hub import retried

        download = partial(hub.hf_hub_download, *self.remote, repo_type="dataset", revision=self.revision)
        try:
            return [Path(str(retried(download))).absolute()]
        except Exception as error:  # the client's network errors share no base class
            raise _unreachable(self, error) from None


def find_text(key: str, source: str, use: Use, config: str | None = None, split: str | None = None) -> TextSource:
    """Check that the text is there to be had, without downloading it."""
    path, address = Path(source).expanduser(), source.removeprefix(_HUB_PREFIX)
    is_hub_id = _HUB_ID.fullmatch(address) and address.rpartition(".")[2].lower() not in DATA_ENDINGS
    if source not in NAMED_TEXTS and (path.is_dir() or (is_hub_id and not path.parent.is_dir())):
        return _data_set(
            TextSource(key, source), str(path.absolute()) if path.is_dir() else address, use, config, split
        )
    if config or split:
        named = f"{key.partition('.')[0]}.{'config' if config else 'split'}"
        raise refusal(f"{named} cannot apply: {key}={source} is no folder and no Hub data set's name.", "remove it.")
    if source == "default":
        return TextSource(key, source, tuple(sorted((CORPUS / use).iterdir())))
    if source in _DATA_SETS or source.startswith(_HUB_PREFIX):
        return _reachable(
            _on_hub(TextSource(key, source), _DATA_SETS[source][use] if source in _DATA_SETS else address)
        )
    if path.is_file():
        return TextSource(key, source, (path.absolute(),))
    if path.exists():
        raise refusal(f"{key}={source} is not a plain file.", "save what it gives as one.")
    guess = nearest(source, NAMED_TEXTS, cutoff=0.6)
    others = f"name a file, a folder, a Hub data set as {_HUB_PREFIX}OWNER/NAME, or one of: {', '.join(NAMED_TEXTS)}."
    raise refusal(f"{key}={source}: no such file or data set.", f"did you mean {key}={guess}?" if guess else others)


def _on_hub(text: TextSource, address: str) -> TextSource:
    if not (match := re.fullmatch(r"([^/]+/[^/@]+)(?:@([^/]+))?/(.+)", address)):
        raise refusal(f"{text.key}={text.label} names no file.", f"write {_HUB_PREFIX}OWNER/NAME/PATH.")
    return replace(text, remote=(match[1], match[3]), revision=match[2])


def _data_set(text: TextSource, location: str, use: Use, config: str | None, split: str | None) -> TextSource:
    """A split's first files are read: one from the Hub, and enough from a folder."""
    from qpipe.solver.calibration.data_sets import files_by_split

    found = files_by_split(location, config, group := text.key.partition(".")[0])
    usual = [own for own in _SPLITS[use] if own in found] or [own for own in found if len(found) == 1]
    chosen = split or next(iter(usual), "")
    if not found.get(chosen):
        cause = f"{text.key}={text.label} has no split {split or _SPLITS[use][0]} with any rows."
        raise refusal(cause, f"set {group}.split to one of: {', '.join(found)}.")
    files = [own for own in found[chosen] if own.rpartition(".")[2].lower() not in IMAGE_ENDINGS]
    if not files:
        fix = 'add a metadata.jsonl with a line like {"file_name": "1.jpg", "text": "..."} for each.'
        raise refusal(f"{text.key}={text.label} holds images, and no text that goes with them.", fix)
    if others := [own for own in files if own.rpartition(".")[2].lower() not in DATA_ENDINGS]:
        cause = f"{text.key}={text.label} holds files that qpipe does not read: {some_of(others, 1)}."
        raise refusal(cause, "save its text as JSONL or Parquet.")
    if files[0].startswith(_HUB_PREFIX):
        text, count = _on_hub(text, files[0].removeprefix(_HUB_PREFIX)), 1
    else:
        paths = [own for own in map(Path, files) if own.stat().st_size]
        sizes = accumulate(own.stat().st_size for own in paths)
        count = 1 + sum(size < PACKED_BYTES_READ for size in sizes)
        text, count = replace(text, local=tuple(paths[:count] or map(Path, files))), count + len(files) - len(paths)
    left = [f"only the first {count} of the {len(files)} files of {text.label} is read."] if count < len(files) else []
    return replace(text, notes=tuple(left), split=chosen)


def _reachable(text: TextSource) -> TextSource:
    import huggingface_hub as hub

    from qpipe.checkpoint.hub import retried

    assert text.remote
    place: dict[str, Any] = {"repo_type": "dataset", "revision": text.revision}
    try:
        url = hub.hf_hub_url(*text.remote, **place)
        if not isinstance(hub.try_to_load_from_cache(*text.remote, **place), str):
            retried(lambda: hub.get_hf_file_metadata(url, timeout=15))
    except Exception as error:
        raise _unreachable(text, error) from None
    return text


def _unreachable(text: TextSource, error: Exception) -> Exception:
    cause = f"{text.key}={text.label} cannot be fetched from the Hub: {one_line(error, 200)}"
    return refusal(cause, f"set {text.key} to a local file, or to default, which needs no network.")
