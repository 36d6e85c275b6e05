"""The checks that hold for every format in transformers' layout."""

from dataclasses import replace

from qpipe.config.schema import QuantSettings
from qpipe.errors import Findings, some_of
from qpipe.formats import Format, IntegerFormat
from qpipe.model.info import ModelInfo
from qpipe.targets._transformers.vllm_kernels import largest_group

DEVICES = ("gpu", "cpu")


def check_recipe(quant: QuantSettings, target: str, findings: Findings) -> None:
    if quant.bits is None:
        findings.refuse(
            f"{target} is a format for quantized weights, and quant={quant.name} has none.", "use quant=int4_sym."
        )
    if quant.block:
        findings.refuse(f"quant={quant.name} has GGUF's block types.", "set target=gguf, or use quant=int4_sym.")
    if quant.all_layers:
        findings.refuse(f"{target} builds keep the embedding and the head float.", "remove quant.all_layers.")


def refuse_mixing(quant: QuantSettings, target: str, findings: Findings) -> None:
    if quant.ratio != 1 or quant.has_budget:
        cause = f"{target} builds have one precision, and quant.ratio or a budget mixes several."
        findings.refuse(cause, "remove that setting, or set target=compressed_tensors.")


def check_fused(info: ModelInfo, formats: dict[str, Format], quant: QuantSettings, findings: Findings) -> None:
    if quant.ignored and not formats:
        findings.refuse("quant.ignored leaves no layer to quantize.", "shorten the list.")
    mixed = (joined for joined in info.served_together if any(own.name in formats for own in joined))
    if apart := [own.name for joined in mixed for own in joined if own.name not in formats]:
        cause = f"quant.ignored has {some_of(apart)}, but not the layers that runtimes fuse with it."
        findings.refuse(cause, "list all of a block's query, key and value, gate and up, or experts, or none of them.")


def check_widths(
    info: ModelInfo, formats: dict[str, Format], multiples: tuple[int, int], target: str, findings: Findings
) -> None:
    """`multiples` are of the outputs and the inputs."""
    linears = [own for own in info.linears if own.name in formats]
    if unfit := [own.name for own in linears if own.shape[0] % multiples[0] or own.shape[1] % multiples[1]]:
        cause = f"{target} packs layers of {multiples[0]}n outputs and {multiples[1]}n inputs, unlike {some_of(unfit)}."
        findings.refuse(cause, "list them in quant.ignored, or set target=compressed_tensors.")


def integer_formats(formats: dict[str, Format]) -> set[IntegerFormat]:
    return {fmt for fmt in formats.values() if isinstance(fmt, IntegerFormat)}


def check_groups(formats: dict[str, Format], target: str, findings: Findings) -> None:
    if any(fmt.group_size in range(1, 16) for fmt in integer_formats(formats)):
        findings.refuse(f"{target}'s loaders take groups of 16 or more.", "set quant.group_size=32.")


def experts_group(quant: QuantSettings, info: ModelInfo) -> QuantSettings:
    """vLLM takes 8-bit experts with a scale a row on some GPUs only, so a mixture gets the largest groups that fit."""
    if not (quant.bits == 8 and quant.is_weights_only and info.num_experts) or quant.group_size or quant.block:
        return quant
    return replace(quant, group_size=largest_group(info, 1))


def with_zero_points(fmt: Format) -> Format:
    """GPTQ and AWQ always store them."""
    return replace(fmt, symmetric=False) if isinstance(fmt, IntegerFormat) else fmt
