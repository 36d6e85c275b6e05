"""Which text calibrates and which scores, and how much of each."""

from qpipe.arch.spec import ModelSpec
from qpipe.calibration.documents import MAX_TEXT_BYTES, read_documents
from qpipe.calibration.sources import TextSource, Use, find_text
from qpipe.config.schema import BenchmarkSettings, CalibSettings, VerifySettings
from qpipe.errors import Findings, refusal
from qpipe.plan.types import Text

DEFAULT_LENGTH = 512
_PARSED_BY_PLAN = 8 * 2**20  # a larger file is parsed by its stage, to keep the plan quick


def check_text(key: str, source: str, use: Use) -> TextSource:
    text = find_text(key, source, use)
    for path in text.local:
        size = path.stat().st_size
        if size > MAX_TEXT_BYTES and not path.name.endswith((".gz", ".parquet")):
            raise refusal(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes.", "use a part of it.")
        if size <= _PARSED_BY_PLAN:
            read_documents(path)
    return text


def calibration_text(text: TextSource, calib: CalibSettings, spec: ModelSpec, findings: Findings) -> Text:
    """Wider layers have more to estimate: 16 tokens a hidden channel, from 16,384 to 65,536."""
    length = _length("calib", calib.seq_len, spec, findings)
    tokens = min(max(16 * spec.hidden_size, 16_384), 65_536)
    return Text(text, calib.samples or max(tokens // length, 1), length)


def scoring_text(text: TextSource, verify: VerifySettings, spec: ModelSpec, findings: Findings) -> Text:
    """Each window costs two passes of the whole model, so large models get fewer."""
    windows = 8 if spec.parameters < 1e9 else 4 if spec.parameters < 4e9 else 2
    return Text(text, verify.samples or windows, _length("verify", verify.seq_len, spec, findings))


def check_timed_length(timing: BenchmarkSettings, spec: ModelSpec, findings: Findings) -> None:
    length, usual = timing.prompt_tokens + timing.new_tokens, BenchmarkSettings()
    if length > max(spec.max_positions, 0 if spec.positions == "learned" else usual.prompt_tokens + usual.new_tokens):
        cause = f"the benchmark's {length} tokens are past the model's {spec.max_positions} positions."
        findings.refuse(cause, "lower benchmark.prompt_tokens or benchmark.new_tokens.")


def _length(group: str, asked: int | None, spec: ModelSpec, findings: Findings) -> int:
    if asked and asked > spec.max_positions:
        cause = f"{group}.seq_len={asked} is past the model's {spec.max_positions} positions."
        findings.refuse(cause, f"set {group}.seq_len={spec.max_positions} or less.")
    return asked or min(DEFAULT_LENGTH, spec.max_positions)
