"""What an MLX folder can hold, and mlx-lm can run."""

from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from qpipe.config.schema import QuantSettings, Settings
from qpipe.errors import Findings, some_of
from qpipe.formats import AffineFormat, Format
from qpipe.model.info import END_ROLES, Linear, ModelInfo
from qpipe.targets.base import Layout, check_absent_runtime, check_device

GROUPS = (64, 32, 128)  # the first that fits is the default
# transformers' types whose checkpoints mlx-lm's classes take, and compute alike. A test runs each.
TYPES = frozenset(
    (
        *("cohere", "cohere2", "ernie4_5", "ernie4_5_moe", "falcon_mamba", "gemma", "gemma2", "gemma3_text", "glm4"),
        *("glm4_moe", "gptj", "granite", "helium", "hunyuan_v1_dense", "llama", "mamba", "ministral3"),
        *("mistral", "mixtral", "nemotron", "olmo2", "olmo3", "olmoe", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3"),
        *("qwen3_moe", "seed_oss", "smollm3", "stablelm"),
    )
)
_WITH_WINDOWS = ("cohere2", "gemma3_text", "olmo3")  # mlx-lm's other classes attend to every token
_LEAST_END_BITS, _BUDGET_BITS = 4, (2, 3, 4, 5, 6, 8)


def installed() -> str | None:
    try:
        return f"mlx-lm {version('mlx-lm')} with mlx {version('mlx')}"
    except PackageNotFoundError:
        return None


def exact_context(info: ModelInfo) -> int:
    """The tokens up to which mlx-lm computes the model."""
    windows = () if info.class_type in _WITH_WINDOWS else info.mixing.windows
    return min([info.max_positions, *filter(None, windows)])


def check_model(info: ModelInfo, findings: Findings) -> None:
    if info.class_type not in TYPES:
        cause = f"this is none of the {len(TYPES)} types that qpipe writes for MLX, which `qpipe list` names."
        findings.refuse(cause, "set target=gguf, which runs on a Mac too.")
    elif (length := exact_context(info)) < info.max_positions:
        findings.note(f"WARNING: mlx-lm applies no sliding window in this type, so it is right up to {length} tokens.")


def check_recipe(settings: Settings, findings: Findings) -> None:
    quant = settings.quant
    check_device(settings.target.device, ("gpu", "cpu"), findings)
    if not quant.bits or quant.block or quant.fp4 or quant.fp8 or quant.dynamic or quant.activation_bits:
        cause = f"MLX builds hold integer weights in groups, which quant={quant.name} is not."
        findings.refuse(cause, "use quant=int4_asym, with quant.bits from 2 to 6, or quant=int8.")
    elif quant.group_size not in (None, *GROUPS):
        findings.refuse(f"MLX has groups of 32, 64 or 128, not {quant.group_size}.", "set quant.group_size=64.")
    if quant.kv_cache:
        findings.refuse("MLX builds hold no scales for a KV cache.", "remove quant.kv_cache.")
    if quant.ratio != 1:
        findings.refuse("quant.ratio is not for MLX builds.", "set quant.bits_per_weight.")
    if not installed():
        cause, fix = (
            "verify and benchmark run mlx-lm, which is not installed",
            "run `qpipe setup mlx`, which installs qpipe's extra `mlx`",
        )
        check_absent_runtime(cause, fix, settings, findings)


def check_formats(info: ModelInfo, formats: dict[str, Format], findings: Findings) -> None:
    if not formats:
        findings.refuse("no layer is left to quantize.", "shorten quant.ignored.")
    experts = [joined for joined in info.served_together if joined[0].expert is not None]
    if apart := [own[0].name for own in experts if len({one.name in formats for one in own}) > 1]:
        cause = f"MLX keeps a block's experts together, and quant.ignored has only some of those with {apart[0]}."
        findings.refuse(cause, "list all of a block's experts, or none.")


class MlxLayout(Layout):
    surveyed_types = TYPES
    groups_at_any_bits = True

    def own_formats(
        self, linears: list[Linear], quant: QuantSettings, dtype: str, findings: Findings
    ) -> dict[str, Format]:
        """The embedding and the head are quantized too, to 4 bits or more unless `all_layers` is set."""
        sizes, bits = [quant.group_size] if quant.group_size in GROUPS else GROUPS, quant.bits or 8
        groups = {own.name: next((size for size in sizes if own.shape[1] % size == 0), 0) for own in linears}
        if unfit := [own for own in linears if not groups[own.name]]:
            names, is_odd = some_of([own.name for own in unfit], 2), any(own.shape[1] % 32 for own in unfit)
            cause = f"groups of {min(sizes)} do not divide the {unfit[0].shape[1]} inputs of {names}."
            findings.refuse(cause, "list them in quant.ignored." if is_odd else "set quant.group_size=32.")
        if quant.symmetric:
            findings.note("MLX's grid always has a bias for each group, so quant.symmetric changes nothing.")
        ends = bits if quant.all_layers else max(bits, _LEAST_END_BITS)
        return {
            own.name: AffineFormat(ends if own.role in END_ROLES else bits, groups[own.name] or GROUPS[0], dtype)
            for own in linears
        }

    def candidates(self, inputs: int, quant: QuantSettings, dtype: str) -> tuple[Format, ...]:
        sizes = [size for size in ([quant.group_size] if quant.group_size else GROUPS) if size in GROUPS]
        size = next((own for own in sizes if inputs % own == 0), None)
        return tuple(AffineFormat(bits, size, dtype) for bits in _BUDGET_BITS) if size else ()

    def other_bytes(self, info: ModelInfo, side_files: list[Path]) -> int:
        """The side files; the headers, and the layers' own entries in the config."""
        return sum(path.stat().st_size for path in side_files) + 6000 + 700 * (len(info.linears) + 2 * len(info.blocks))

    def running_memory(self, info: ModelInfo, size: float) -> float:
        """Off a Mac, one matrix at a time is widened."""
        return 1.5 * size + 4 * info.head.count
