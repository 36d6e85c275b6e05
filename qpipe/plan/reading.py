"""A source's config and tensor headers -> the model that they describe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from qpipe.arch.adapting import match_adapted
from qpipe.arch.matching import TensorMap, match_tensors, note_dropped, refuse_derived
from qpipe.arch.recognise import check_unread, choose_mapping, has_remote_code
from qpipe.arch.resolve import make_spec
from qpipe.arch.spec import ModelSpec
from qpipe.checkpoint.adapted import split_adapter
from qpipe.checkpoint.lora import Adapter
from qpipe.checkpoint.shards import read_config, read_tensors
from qpipe.checkpoint.source import Source
from qpipe.checkpoint.tensors import BLOCK_DTYPES, TensorInfo
from qpipe.checkpoint.tokenizer import check_side_files
from qpipe.config.mapping import Mapping
from qpipe.config.schema import Settings
from qpipe.errors import Findings, some_of
from qpipe.support import units
from qpipe.support.files import Json


@dataclass(frozen=True)
class Reading:
    """How the checkpoint was read."""

    config: Json  # the language model's
    mapping: Mapping
    is_tested: bool  # by qpipe's tests: a shipped mapping, unchanged, on a type that it lists
    code_files: tuple[str, ...] | None  # of remote code that is to be run


def read_model(
    source: Source, settings: Settings, mappings: Sequence[Mapping], findings: Findings
) -> tuple[Reading | None, ModelSpec | None, TensorMap | None]:
    """As much as can be read. The rest is refused in `findings`."""
    config = stored = adapter = reading = spec = tensors = None
    with findings.collect():
        config = read_config(source)
    if config is None:
        return None, None, None
    with findings.collect():
        stored, adapter = split_adapter(source, read_tensors(source, findings))
    with findings.collect():
        reading = _recognise(source, config, stored or {}, settings, mappings, findings)
        spec = make_spec(reading.config, reading.mapping, findings)
    with findings.collect():
        refuse_derived(config, stored or {})
        if spec and stored is not None:
            spec, tensors = _match(spec, stored, adapter)
            note_dropped(spec, tensors, findings)
            _check_vision(tensors, stored, settings, findings)
    if coarse := sorted({info.dtype for info in (stored or {}).values()} & set(BLOCK_DTYPES)):
        findings.note(
            f"WARNING: the source is quantized already ({', '.join(coarse)}), so the errors compound, and the build's "
            "KL is measured from that file and not from the original. Use a float release if there is one."
        )
    check_side_files(source, spec.vocab_size if spec else None, findings)
    if tensors and tensors.updates:
        findings.note(f"the LoRA adapter is merged into {len(tensors.updates)} weights as they are read.")
    return reading, spec, tensors


def locate_tensors(source: Source, reading: Reading) -> TensorMap:
    """Once the weights are downloaded: their places in the files are known only then."""
    spec = make_spec(reading.config, reading.mapping, Findings())
    return _match(spec, *split_adapter(source, read_tensors(source)))[1]


def _match(spec: ModelSpec, stored: dict[str, TensorInfo], adapter: Adapter | None) -> tuple[ModelSpec, TensorMap]:
    return match_adapted(spec, stored, adapter) if adapter else (spec, match_tensors(spec, stored))


def _recognise(
    source: Source,
    whole: Json,
    stored: dict[str, TensorInfo],
    settings: Settings,
    mappings: Sequence[Mapping],
    findings: Findings,
) -> Reading:
    config, mapping = choose_mapping(whole, settings.arch, mappings, stored, findings)
    shipped = next((known for known in mappings if known.shipped and known.name == mapping.name), None)
    is_unchanged = shipped is not None and (settings.arch is None or replace(settings.arch, shipped=True) in mappings)
    is_tested = is_unchanged and config.get("model_type") in mapping.model_types
    check_unread(config, mapping, is_tested, settings.model, findings)
    code_files = None
    if has_remote_code(config) and settings.model.trust_remote_code:
        code_files = tuple(sorted(name for name in source.files if name.endswith(".py")))
        findings.note("the checkpoint's own code will run, to check the mapping against it.")
    elif has_remote_code(config):
        findings.note(f"the checkpoint's own code is not run: the mapping {mapping.name} computes the model.")
    return Reading(config, mapping, is_tested, code_files)


def _check_vision(tensors: TensorMap, stored: dict[str, TensorInfo], settings: Settings, findings: Findings) -> None:
    if not tensors.vision:
        return
    size = units.size(sum(stored[name].size for name in tensors.vision if name in stored))
    part = f"{len(tensors.vision)} vision tensors ({size}: {some_of(tensors.vision, 1)})"
    if settings.model.text_only:
        findings.note(f"the build is text-only: it leaves out {part}.")
    else:
        cause = f"the build would be text-only: target={settings.target.name} has no place for the {part}."
        findings.refuse(cause, "add model.text_only=true to quantize the language model alone.")
