"""A source's config and tensor headers -> the model that they describe: by a mapping, or by a survey of its class."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from qpipe.checkpoint.adapted import split_adapter
from qpipe.checkpoint.lora import Adapter
from qpipe.checkpoint.purpose import require_generator
from qpipe.checkpoint.quantized import float_tensors, read_settings, without_settings
from qpipe.checkpoint.shards import read_config, read_tensors
from qpipe.checkpoint.source import PROCESSOR_FILES, Source
from qpipe.checkpoint.tensors import TensorInfo
from qpipe.config.mapping import Mapping
from qpipe.config.schema import Settings
from qpipe.errors import Findings, Problem, refusal
from qpipe.model.adapting import adapt_mapped, adapt_surveyed
from qpipe.model.discovered import check_limits, describe, note_floats
from qpipe.model.info import ModelInfo
from qpipe.model.known import has_remote_code, in_transformers
from qpipe.model.mapped.matching import mapped_info, match_tensors
from qpipe.model.mapped.recognise import check_unread, choose_mapping
from qpipe.model.mapped.resolve import make_spec
from qpipe.model.source import Description
from qpipe.model.survey import Survey, text_config
from qpipe.model.surveying import survey_of
from qpipe.plan.vision import check_vision, with_vision
from qpipe.support.files import Json
from qpipe.targets.base import ANY_TYPE


@dataclass(frozen=True)
class Reading:
    """How the checkpoint was read."""

    model: Description
    mapping: Mapping | None
    needs_check: bool  # the mapping is not one that qpipe's tests hold to this type's class
    other_files: tuple[str, ...]  # code that is to be run, and the processors of a vision part that is kept


@dataclass
class Attempt:
    """As much as could be read. The rest is refused in `findings`."""

    findings: Findings = field(default_factory=Findings)
    info: ModelInfo | None = None
    reading: Reading | None = None
    is_final: bool = False  # the mapping is the user's choice, or the class would be no safer


class Reader:
    """What both ways of reading start from. It refuses in `findings` what is wrong for either."""

    def __init__(self, source: Source, settings: Settings, mappings: Sequence[Mapping], findings: Findings) -> None:
        self._source, self._settings, self._mappings = source, settings, mappings
        whole, self._quantization = read_config(source), {}
        require_generator(source, whole)
        self._config, self._trusted = (
            without_settings(whole),
            has_remote_code(whole) and settings.model.trust_remote_code,
        )
        self._stored: dict[str, TensorInfo] | None = None
        self._adapter: Adapter | None = None
        with findings.collect():
            stored, self._adapter = split_adapter(source, read_tensors(source, findings))
            self._quantization = read_settings(source, whole)
            self._stored = float_tensors(self._quantization, stored)

    @property
    def language_type(self) -> str:
        return str(text_config(self._config).get("model_type"))

    def read(
        self, runs_class: bool, surveyed_types: Collection[str], vision_types: Collection[str], may_infer: bool
    ) -> Attempt:
        """The arguments are a `Layout`'s."""
        attempt, settings = self._language_model(runs_class, surveyed_types, may_infer), self._settings
        if (reading := attempt.reading) is None or not reading.model.tensors.vision:
            return attempt
        if settings.model.text_only or str(self._config.get("model_type")) not in vision_types:
            check_vision(reading.model.tensors, settings, self._config.get("model_type"), attempt.findings)
            return attempt
        with attempt.findings.collect():
            model = with_vision(reading.model, self._config, self._source, self._adapter, attempt.findings)
            files = (*reading.other_files, *(name for name in PROCESSOR_FILES if name in self._source.files))
            attempt.info, attempt.reading = model.info, replace(reading, model=model, other_files=files)
        return attempt

    def _language_model(self, runs_class: bool, surveyed_types: Collection[str], may_infer: bool) -> Attempt:
        """A mapping comes first, as its builds share stages with every target's."""
        kind = self._config.get("model_type")
        is_mapped = self._settings.arch or any(kind in own.model_types for own in self._mappings)
        if self.language_type in surveyed_types and in_transformers(kind) and not is_mapped:
            return self._surveyed(runs_class, may_infer=False)  # the target reads the class's config
        has_class = self._trusted or in_transformers(self._config.get("model_type"))
        needs_none = runs_class or ANY_TYPE in surveyed_types
        mapped = self._by_mapping(names_nearest=not (needs_none and has_class))
        is_cut = mapped.reading and mapped.reading.model.tensors.vision and not self._settings.model.text_only
        is_loadable = mapped.info and mapped.info.class_type and not is_cut
        is_whole = mapped.info and not mapped.findings.problems and (is_loadable or not runs_class)
        # What a mapping refuses may be read by the checkpoint's own code, and ignored by the class.
        is_in_doubt = not runs_class and not self._trusted and has_remote_code(self._config) and self._is_listed()
        if not needs_none or is_whole or mapped.is_final or is_in_doubt:
            return mapped
        if not has_class:
            if has_remote_code(self._config) and mapped.info is None:
                cause = f"transformers has no class for model_type {self._config.get('model_type')!r}."
                fix = "add model.trust_remote_code=true to run the checkpoint's own code, if you trust it."
                mapped.findings.problems.insert(0, Problem(cause, fix))
            return mapped
        surveyed = self._surveyed(runs_class, may_infer)
        return mapped if surveyed.reading is None and self._is_listed() else surveyed

    def _surveyed(self, runs_class: bool, may_infer: bool) -> Attempt:
        attempt = Attempt()
        with attempt.findings.collect():
            self._by_class(attempt, runs_class, may_infer)
        return attempt

    def _is_listed(self) -> bool:
        return any(self._config.get("model_type") in own.model_types and not own.wraps for own in self._mappings)

    def _code_files(self) -> list[str]:
        return sorted(name for name in self._source.files if self._trusted and name.endswith(".py"))

    def _by_mapping(self, names_nearest: bool) -> Attempt:
        settings, attempt = self._settings, Attempt(is_final=self._settings.arch is not None)
        findings, compared = attempt.findings, self._stored if self._stored and names_nearest else {}
        with findings.collect():
            config, mapping = choose_mapping(self._config, settings.arch, self._mappings, compared, findings)
            is_shipped = any(known.shipped and known.name == mapping.name for known in self._mappings)
            is_unchanged = is_shipped and (not settings.arch or replace(settings.arch, shipped=True) in self._mappings)
            is_tested = is_unchanged and config.get("model_type") in mapping.model_types
            attempt.is_final = not is_tested
            check_unread(config, mapping, is_tested, settings.model, findings)
            attempt.is_final |= bool(findings.problems)
            if self._trusted:
                findings.note("the checkpoint's own code will run, and the mapping is checked against it.")
            elif has_remote_code(config):
                findings.note(f"the checkpoint's own code is not run: it is read as {mapping.name}.")
            spec = make_spec(config, mapping, findings)
            attempt.info = mapped_info(spec)
            if self._stored is None:
                return attempt
            if self._adapter:
                spec, tensors, changes = adapt_mapped(spec, self._stored, config, self._adapter)
                attempt.info = mapped_info(spec)
            else:
                tensors, changes = match_tensors(spec, self._stored, config), {}
            model = Description(attempt.info, tensors, config, changes, self._quantization, self._trusted)
            attempt.reading = Reading(model, mapping, self._trusted or not is_tested, tuple(self._code_files()))
        return attempt

    def _by_class(self, attempt: Attempt, runs_class: bool, may_infer: bool) -> None:
        source, text_only, code = self._source, self._settings.model.text_only or not runs_class, self._code_files()
        check_limits(self._config)
        if self._stored is None:
            return
        if self._trusted and not code:
            raise refusal(f"{source.label} names code of its own, and holds none.", "copy its .py files into it.")
        for name in code:
            source.fetch(name)

        def surveyed(config: Json, stored: dict[str, TensorInfo]) -> Survey:
            shapes = {name: info.shape for name, info in stored.items()}
            return survey_of(config, shapes, source.folder if code else None, self._settings.model.text_only, may_infer)

        if self._adapter:
            info, tensors, config, changes = adapt_surveyed(
                surveyed, self._config, self._stored, self._adapter, text_only
            )
        else:
            survey, changes = surveyed(self._config, self._stored), {}
            info, tensors, config = describe(survey, self._config, self._stored, text_only)
        if runs_class and info.class_type is None:
            cause = f"transformers has no class for the language model of {info.family} alone."
            raise refusal(cause, "remove model.text_only: the build then keeps the vision part.")
        if self._trusted:
            attempt.findings.note("the checkpoint's own code runs, here and wherever the build is loaded.")
        elif has_remote_code(self._config):
            attempt.findings.note(f"the checkpoint's own code is not run: transformers' {info.family} computes it.")
        note_floats(info, tensors, attempt.findings)
        processors = [] if text_only else [name for name in PROCESSOR_FILES if name in source.files]
        model = Description(info, tensors, config, changes, self._quantization, self._trusted)
        attempt.info, attempt.reading = info, Reading(model, None, False, (*code, *processors))
