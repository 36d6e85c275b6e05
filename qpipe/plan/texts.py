"""Which text calibrates and which scores, and how much of each."""

from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from qpipe.checkpoint.source import Source
from qpipe.config.schema import BenchmarkSettings, CalibSettings, Settings, VerifySettings
from qpipe.errors import Findings, QpipeError, refusal
from qpipe.model.info import ModelInfo
from qpipe.plan.types import Text
from qpipe.solver.calibration.documents import read_documents
from qpipe.solver.calibration.image_rows import DRAWN_SHARE
from qpipe.solver.calibration.rows import MAX_TEXT_BYTES, is_packed
from qpipe.solver.calibration.sources import TextSource, Use, find_text
from qpipe.support.asking import ask_child
from qpipe.support.code import code_hash
from qpipe.support.environment import cache_folder
from qpipe.support.files import Json, read_json, write_json
from qpipe.support.hashing import digest, stamp

DEFAULT_LENGTH = 512
_PARSED_BY_PLAN = 8 * 2**20  # a larger file is parsed by its stage, to keep the plan quick
_PREVIEWED_BYTES, _PREVIEW = 128 * 2**20, "qpipe.solver.calibration.preview"


def check_text(key: str, given: CalibSettings | VerifySettings, use: Use, findings: Findings) -> TextSource:
    if given.column and given.source == "default":
        raise refusal(f"{key.partition('.')[0]}.column cannot apply to the default text.", f"set {key} to your data.")
    text = replace(find_text(key, given.source, use, given.config, given.split), column=given.column)
    for note in text.notes:
        findings.note(f"{use}: {note}")
    left = _PARSED_BY_PLAN
    for path in (path for path in text.local if not is_packed(path)):
        if (size := path.stat().st_size) > MAX_TEXT_BYTES:
            raise refusal(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes.", "use a part of it.")
        if (left := left - size) >= 0:
            read_documents(path, text.column)
    return text


def previewed(text: Text, use: Use, source: Source, findings: Findings) -> Text:
    """With the start of its first sample, if it is the user's own and on this disk."""
    own = text.source
    if own.label == "default" or not own.local:
        return text
    if (file := own.local[0]).stat().st_size > _PREVIEWED_BYTES and not is_packed(file):
        return text
    request: Json = {
        "file": str(file),
        "column": own.column,
        "source": str(source.folder),
        "side_files": source.side_files,
    }
    request["images"] = text.images
    stamps = [stamp(path) for path in (file, *(source.folder / name for name in source.side_files))]
    kept = (
        cache_folder() / "surveys" / f"{digest([request, stamps, code_hash(_PREVIEW), version('transformers')])}.json"
    )
    try:
        answer = read_json(kept)
    except QpipeError:  # not there yet, or damaged
        answer = ask_child(_PREVIEW, request, f"{own.key}={own.label}", "check the file.")
        with suppress(OSError):  # the plan refuses such a cache
            write_json(kept, {"format_version": 1, **answer})
    for note in answer["notes"]:
        findings.note(f"{use}: {note}")
    return replace(text, start=answer["text"], image_share=answer["image_share"])


def calibration_size(settings: Settings, info: ModelInfo) -> tuple[int, int]:
    """The samples and their length. Wider layers have more to estimate: 16 tokens a hidden channel, within bounds."""
    calib, effort = settings.calib, settings.quant.effort
    normal = min(max(16 * info.hidden_size, 16_384), 65_536)
    high = 65_536 if calib.source == "default" else min(4 * normal, 131_072)  # the corpus has little more
    tokens, usual = {"fast": (3072, 256), "normal": (normal, DEFAULT_LENGTH), "high": (high, DEFAULT_LENGTH)}[effort]
    length = calib.seq_len or min(usual, info.max_positions)
    return calib.samples or max(tokens // length, 1), length


def at_normal_effort(settings: Settings) -> Settings:
    return replace(settings, quant=replace(settings.quant, effort="normal"))


def calibration_text(text: TextSource, settings: Settings, info: ModelInfo, findings: Findings) -> Text:
    _length("calib", settings.calib.seq_len, info, findings)
    normal = calibration_size(at_normal_effort(settings), info)[0] if settings.quant.effort == "high" else 0
    return Text(text, *calibration_size(settings, info), normal_samples=normal)


def scoring_text(text: TextSource, verify: VerifySettings, info: ModelInfo, findings: Findings) -> Text:
    """Each sample costs two passes of the whole model, so large models get fewer."""
    samples = 8 if info.parameters < 1e9 else 4 if info.parameters < 4e9 else 2
    return Text(text, verify.samples or samples, _length("verify", verify.seq_len, info, findings))


def note_shared_files(calibration: Text, scoring: Text, findings: Findings) -> None:
    """Verify measures how much two texts share. This much can be told before the work."""
    own, other = calibration.source, scoring.source
    if own.column == other.column and {*map(Path.resolve, own.local)} & {*map(Path.resolve, other.local)}:
        findings.note(
            "calib.source and verify.source are the same file, so the scores can flatter the build. "
            "Score on text that does not calibrate it."
        )


def with_images(text: Text, asked: int | None, obstacle: str, findings: Findings) -> Text:
    """`obstacle` is why this build can use no image, if it cannot."""
    if obstacle and asked:
        findings.note(f"{text.source.key.partition('.')[0]}.images is not read: {obstacle}.")
    if obstacle or asked == 0:
        return text
    return replace(text, images=asked, image_share=DRAWN_SHARE if text.source.label == "default" else 0)


def check_timed_length(timing: BenchmarkSettings, info: ModelInfo, findings: Findings) -> None:
    length, usual = timing.prompt_tokens + timing.new_tokens, BenchmarkSettings()
    if length > max(info.max_positions, 0 if info.has_position_table else usual.prompt_tokens + usual.new_tokens):
        cause = f"the benchmark's {length} tokens are past the model's {info.max_positions} positions."
        findings.refuse(cause, "lower benchmark.prompt_tokens or benchmark.new_tokens.")
    if (timing.context_tokens or 0) > info.max_positions:
        cause = f"benchmark.context_tokens={timing.context_tokens} is past the model's {info.max_positions} positions."
        findings.refuse(cause, f"set benchmark.context_tokens={info.max_positions} or less.")


def _length(group: str, asked: int | None, info: ModelInfo, findings: Findings) -> int:
    if asked and asked > info.max_positions:
        cause = f"{group}.seq_len={asked} is past the model's {info.max_positions} positions."
        findings.refuse(cause, f"set {group}.seq_len={info.max_positions} or less.")
    return asked or min(DEFAULT_LENGTH, info.max_positions)
