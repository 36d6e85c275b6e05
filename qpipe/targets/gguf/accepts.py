"""What a GGUF file can hold, and llama.cpp can run."""

import math
from collections import Counter
from contextlib import suppress
from pathlib import Path

from qpipe.checkpoint.source import Source
from qpipe.config.schema import QuantSettings, Settings
from qpipe.errors import Findings, Problem, some_of
from qpipe.formats import BlockFormat, Format, IntegerFormat, block_format
from qpipe.formats.gguf.packing import holding_type
from qpipe.formats.gguf.types import fitting
from qpipe.model.info import ModelInfo
from qpipe.support import units
from qpipe.support.files import read_json
from qpipe.targets.base import Layout, check_absent_runtime, check_device, refuse_gpu_recipes
from qpipe.targets.gguf import llama_cpp
from qpipe.targets.gguf.blueprint import Entry
from qpipe.targets.gguf.families import FAMILIES, ONLY_IN_LATER_SOURCE
from qpipe.targets.gguf.imatrix import read_imatrix
from qpipe.targets.gguf.layout import blueprint_of, exact_context
from qpipe.targets.gguf.vision import PROJECTORS, projector_of
from qpipe.targets.gguf.vocabulary import splitting_of, tokenizer_bytes

DEVICES = ("cpu", "gpu")
NVFP4_ARCHITECTURES = ("llama", "qwen3", "qwen3moe")
_BUDGET_TYPES = ("iq2_s", "q2_k", "iq3_xxs", "iq3_s", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0")
_USE_BLOCKS = "use a recipe of GGUF's own, such as quant=q4_k_m or quant=q8_0"


def check_recipe(quant: QuantSettings, device: str, findings: Findings) -> None:
    check_device(device, DEVICES, findings)
    refuse_gpu_recipes(quant, "GGUF", findings)
    if quant.activation_bits:
        findings.refuse("GGUF has no place for the ranges of activations.", "use quant=q8_0.")
    elif quant.bits and not (quant.block or quant.symmetric or quant.has_budget):
        cause = f"no GGUF type holds the zero points of quant={quant.name} exactly."
        findings.refuse(cause, f"{_USE_BLOCKS}, or set quant.symmetric=true.")
    if quant.ratio != 1 and not quant.block:
        findings.refuse(
            "quant.ratio gives some layers zero points, which GGUF cannot hold.", "set quant.bits_per_weight."
        )


def check_model(info: ModelInfo, findings: Findings) -> None:
    if info.vision:
        with findings.collect():
            projector_of(info).blueprint()
    if (spec := info.spec) is None:
        blueprint = blueprint_of(info)
        if (length := exact_context(info)) < info.max_positions:
            findings.note(
                "WARNING: llama.cpp's build 9222 does not run this model's indexer, so it is right only up to "
                f"{length} tokens, and verify stops there. Later source runs it from the same file."
            )
        if blueprint.changes:
            findings.note(
                "llama.cpp rounds the ends of YaRN's ramp, and this model does not. The fidelity gate allows for that; "
                "the KL includes it."
            )
        return
    if (length := exact_context(info)) < spec.max_positions:
        findings.note(
            f"llama.cpp applies no sliding window in this architecture, so the build's context is {length} tokens."
        )
    if any(layer.rope.get("rope_type") == "longrope" for layer in spec.layers):
        findings.note("llama.cpp chooses longrope's frequencies by the context's size, not by the text's length.")


def check_formats(info: ModelInfo, formats: dict[str, Format], settings: Settings, findings: Findings) -> None:
    quant, shapes = settings.quant, {own.name: own.shape for own in info.linears}
    if quant.fp8 or (quant.bits in (2, 3) and not quant.block):  # `check_recipe` has refused it
        return
    held = {
        name: holding_type(fmt, shapes[name][1])
        for name, fmt in formats.items()
        if not (isinstance(fmt, IntegerFormat) and not fmt.symmetric)
    }
    if quant.fp4 == "nvfp4" and (obstacle := _nvfp4_obstacle(info, formats, quant)):
        findings.refuse(obstacle, "use quant=mxfp4, or quant=iq4_xs for less error at that size.")
        return
    if unfit := [name for name, kind in held.items() if kind is None or shapes[name][1] % kind.values]:
        cause = f"GGUF's types have a scale for every 32 inputs, which does not fit the groups of {some_of(unfit)}."
        findings.refuse(cause, f"set quant.group_size to a multiple of 32, or {_USE_BLOCKS}.")
        return
    if not quant.has_budget and (
        uniform := sorted(
            {
                f"{formats[name]} as {kind.name}"
                for name, kind in held.items()
                if kind and isinstance(formats[name], IntegerFormat)
            }
        )
    ):
        findings.note(f"stored exactly, with each scale repeated for every 32 inputs: {', '.join(uniform)}.")
    listed = blueprint_of(info).entries
    if mixed := [entry.name for entry in listed if len(set(map(formats.get, entry.layers))) > 1]:
        cause = f"GGUF keeps a block's experts in one tensor, and quant.ignored has only some of {some_of(mixed)}."
        findings.refuse(cause, "list all the experts of such a layer, or none.")
    if quant.fp4 and (
        scaled := [own.layers[0] for own in listed if own.gains is not None and own.layers[0] in formats]
    ):
        cause = f"llama.cpp needs a multiplier inside {some_of(scaled, 2)}, and MXFP4's scales cannot hold it."
        findings.refuse(cause, "use quant=iq4_xs.")
    if limit := units.parse_size(settings.target.split_size or ""):
        sizes = [(_size_of(entry, formats.get(entry.layers[0])), entry.name) for entry in listed]
        if (largest := max(sizes))[0] + 1024 > limit:
            cause = (
                f"target.split_size={settings.target.split_size} cannot hold {largest[1]}: no tensor spans two files."
            )
            findings.refuse(cause, f"set target.split_size={math.ceil(largest[0] / 1e6 + 0.01)}MB or more.")
    if quant.imatrix and quant.block:
        with findings.collect():
            read_imatrix(Path(quant.imatrix).expanduser(), info, set(formats))


def _nvfp4_obstacle(info: ModelInfo, formats: dict[str, Format], quant: QuantSettings) -> str | None:
    if (architecture := blueprint_of(info).architecture) not in NVFP4_ARCHITECTURES:
        known = ", ".join(NVFP4_ARCHITECTURES)
        return f"llama.cpp is known to apply NVFP4's global scales in {known}, and not in {architecture}."
    if quant.all_layers or quant.has_budget:
        return "llama.cpp has no global scale for the embedding, which quant.all_layers or a budget can give NVFP4."
    unfit = [own.name for own in info.linears if own.block is not None and own.name in formats and own.shape[1] % 64]
    return f"GGUF's NVFP4 has blocks of 64 inputs, which do not fill {some_of(unfit, 2)}." if unfit else None


def _size_of(entry: Entry, fmt: Format | None) -> int:
    if entry.is_float32 or fmt is None:
        return math.prod(entry.shape) * (4 if entry.is_float32 else 2)
    return GgufLayout().nbytes(fmt, (math.prod(entry.shape[:-1]), entry.shape[-1]))


def check_setup(settings: Settings, source: Source | None, findings: Findings) -> None:
    target, quant = settings.target, settings.quant
    if target.split_size is not None and not units.parse_size(target.split_size):
        findings.refuse(
            f"target.split_size={target.split_size} is not a size.", "write it as in target.split_size=4GB."
        )
    if target.save_imatrix and not (quant.method == "imatrix" or quant.imatrix):
        findings.refuse("target.save_imatrix has no matrix to write.", "set quant.method=imatrix.")
    if missing := llama_cpp.missing():
        cause = f"verify and benchmark run llama.cpp, and there is no {some_of(missing, 4)}"
        check_absent_runtime(cause, llama_cpp.INSTALL, settings, findings)
    if source and "tokenizer.json" in source.files:
        with findings.collect(), suppress(KeyError, TypeError, AttributeError):  # a damaged file is refused as such
            splitting_of(read_json(source.folder / "tokenizer.json"))


def _entries_if_taken(info: ModelInfo) -> list[Entry]:
    """The plan goes on after `check_model` has refused, to find the other causes."""
    with Findings().collect():
        return blueprint_of(info).entries
    return []


class GgufLayout(Layout):
    fallback = BlockFormat("q8_0")
    surveyed_types = frozenset(FAMILIES)
    vision_types = frozenset(PROJECTORS)

    def lacking(self, language_type: str) -> Problem | None:
        if language_type not in ONLY_IN_LATER_SOURCE:
            return None
        cause = f"conda-forge's llama.cpp (build 9222) has no architecture for {language_type}, so qpipe writes none."
        return Problem(cause, "use the converter in llama.cpp's own source, which is newer.")

    def runs_of_inputs(self, info: ModelInfo) -> dict[str, int]:
        return {layer: 32 for own in _entries_if_taken(info) if own.columns is not None for layer in own.layers}

    def candidates(self, inputs: int, quant: QuantSettings, dtype: str) -> tuple[Format, ...]:
        if quant.fp4:
            return super().candidates(inputs, quant, dtype)
        return tuple(dict.fromkeys(block_format(own.name) for name in _BUDGET_TYPES if (own := fitting(name, inputs))))

    def nbytes(self, fmt: Format, shape: tuple[int, ...]) -> int:
        kind = holding_type(fmt, shape[1])
        return shape[0] * shape[1] // kind.values * kind.size if kind else fmt.nbytes(shape)

    def held_values(self, info: ModelInfo) -> dict[str, tuple[int, int]]:
        widened, others = Counter[str](), Counter[str]()
        for entry in _entries_if_taken(info):
            counts = dict.fromkeys(entry.sources, math.prod(entry.shape) // len(entry.sources))
            (widened if entry.is_float32 else others).update(counts)
        return {name: (widened[name], others[name]) for name in widened + others}

    def other_bytes(self, info: ModelInfo, side_files: list[Path]) -> int:
        """The tokenizer's keys; the other keys, and the tensors' entries."""
        return tokenizer_bytes(side_files, info.vocab_size) + 20_000 + 3000 * len(info.blocks)
