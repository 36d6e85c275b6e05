"""A vision part, for a target that does not run the model's class: written apart, or left out."""

from dataclasses import replace

from qpipe.checkpoint.lora import Adapter
from qpipe.checkpoint.source import PROCESSOR_FILES, Source
from qpipe.checkpoint.tensors import FLOAT_TYPES
from qpipe.config.schema import Settings
from qpipe.errors import Findings, refusal, some_of
from qpipe.model.known import in_transformers
from qpipe.model.source import Description
from qpipe.model.tensors import TensorMap, View, is_float
from qpipe.support import units
from qpipe.support.files import Json, read_json
from qpipe.targets import target_class
from qpipe.targets.base import TEXT_ONLY


def _listed(tensors: TensorMap, names: list[str] | tuple[str, ...], kind: str) -> str:
    size = units.size(sum(tensors.stored[name].size for name in names))
    return f"{len(names)} {kind} tensors ({size}: {some_of(names, 1)})"


def check_vision(tensors: TensorMap, settings: Settings, kind: object, findings: Findings) -> None:
    """Of a part that the build leaves out."""
    part = _listed(tensors, tensors.vision, "vision")
    if settings.model.text_only:
        findings.note(f"the build is text-only: it leaves out {part}.")
        return
    cause = f"the build would be text-only: target={settings.target.name} has no place for the {part}."
    reason = target_class(settings.target.format).layout.why_no_vision(str(kind))
    findings.refuse(f"{cause} {reason}".strip(), TEXT_ONLY)


def with_vision(
    model: Description, config: Json, source: Source, adapter: Adapter | None, findings: Findings
) -> Description:
    """The language model's description, with the part that it left out as `tensors.towers` and `info.vision`."""
    tensors, processor = model.tensors, _image_processor(source)
    if adapter and len(adapter.updates) > len(tensors.updates):
        cause = "the LoRA adapter changes the vision part too, which qpipe merges only in transformers' layouts."
        raise refusal(cause, f"merge the adapter with PEFT first, or {TEXT_ONLY}")
    if audio := [name for name in tensors.vision if "audio" in name]:
        findings.note(f"the build takes no sound: it leaves out {_listed(tensors, audio, 'audio')}.")
    kept = {name: own for name in tensors.vision if name not in audio and is_float(own := tensors.stored[name])}
    if not kept:
        return model
    views = {name: View(name, own.shape) for name, own in kept.items()}
    left = tuple(name for name in tensors.vision if name not in kept)
    tensors = replace(tensors, used=tensors.used | views, vision=left, towers=tuple(kept))
    described = {
        name: {"shape": list(own.shape), "dtype": own.dtype if own.dtype in FLOAT_TYPES and not own.encoding else "F32"}
        for name, own in kept.items()
    }
    outer = {key: value for key, value in config.items() if key != "text_config"}
    vision = {"config": outer, "processor": processor, "tensors": described}
    return replace(model, info=replace(model.info, vision=vision), tensors=tensors)


def obstacle_to_images(model: Description, source: Source) -> str:
    """Why calibration and scoring can show this model no image; empty if they can."""
    if not model.tensors.towers:
        return "the build has no vision part"
    if source.files.isdisjoint(PROCESSOR_FILES):
        return "the source has no preprocessor_config.json"
    kind = read_json(source.folder / "config.json").get("model_type")
    return "" if in_transformers(kind) else f"transformers has no processor for {kind}"


def _image_processor(source: Source) -> Json:
    """Its settings, from where transformers looks first."""
    for name, key in (("processor_config.json", "image_processor"), ("preprocessor_config.json", None)):
        if name in source.files:
            source.fetch(name)
            whole = read_json(source.folder / name)
            if isinstance(found := whole.get(key) if key else whole, dict):
                return found
    cause = f"{source.label} has a vision part, but no preprocessor_config.json to say how images are prepared."
    raise refusal(cause, f"copy that file from the model that it was trained from, or {TEXT_ONLY}")
