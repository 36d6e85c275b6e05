"""What Ollama runs of what llama.cpp does."""

from qpipe.config.schema import Settings
from qpipe.errors import Findings
from qpipe.model.info import ModelInfo
from qpipe.targets.base import check_absent_runtime
from qpipe.targets.gguf.accepts import GgufLayout
from qpipe.targets.gguf.blueprint import Blueprint
from qpipe.targets.gguf.families import FAMILIES
from qpipe.targets.gguf.layout import blueprint_of
from qpipe.targets.ollama import server

# Those that have given the dequantized model's choices in Ollama 0.24, whose llama.cpp is older, and which runs some in
# an engine of its own.
ARCHITECTURES = frozenset(
    (
        *("bloom", "deepseek2", "falcon", "falcon-h1", "gemma2", "gemma3", "glm4", "gpt2", "gptneox", "granite"),
        *("granitehybrid", "lfm2", "lfm2moe", "llama", "minimax-m2", "olmo2", "phi3", "qwen2", "qwen2vl", "qwen3"),
        *("qwen35", "qwen35moe", "qwen3moe", "qwen3next", "smollm3", "starcoder", "starcoder2"),
    )
)


class OllamaLayout(GgufLayout):
    vision_types = frozenset[str]()

    def listed_types(self) -> frozenset[str]:
        running = (name for name, family in FAMILIES.items() if family.architecture in ARCHITECTURES)
        return frozenset(running) - {"olmo3", "mistral4"}

    def why_no_vision(self, kind: str) -> str:
        return "qpipe writes no vision part for Ollama."


def _gap(info: ModelInfo, blueprint: Blueprint) -> str | None:
    """What Ollama lacks in an architecture that it has."""
    architecture, names = blueprint.architecture, {own.name for own in blueprint.entries} | set(blueprint.tensors)
    queries = next((own for own in info.linears if own.role == "query"), None)
    has_odd_bias = "blk.0.attn_q.bias" in names and queries is not None and queries.shape[0] != info.hidden_size
    is_five_to_one = all(bool(window) == (at % 6 < 5) for at, window in enumerate(info.mixing.windows))
    gaps = {
        "biased queries of another width than the model's": architecture == "llama" and has_odd_bias,
        "longrope": architecture == "llama" and "rope_factors_long.weight" in names,
        "sliding windows": architecture == "olmo2" and any(info.mixing.windows),
        "other layers than five sliding to one full": architecture == "gemma3" and not is_five_to_one,
        "queries of full rank": architecture == "deepseek2" and "blk.0.attn_q.weight" in names,
        "a tied head": architecture == "deepseek2" and info.tied,
        "Mistral 4's scaling of queries": info.family == "mistral4",
    }
    return next((what for what, holds in gaps.items() if holds), None)


def check_model(info: ModelInfo, findings: Findings) -> None:
    blueprint, fix = blueprint_of(info), "set target=llama.cpp."
    if blueprint.architecture not in ARCHITECTURES:
        findings.refuse(f"Ollama is not known to run llama.cpp's files of {blueprint.architecture}.", fix)
    elif gap := _gap(info, blueprint):
        findings.refuse(f"Ollama does not run {blueprint.architecture} with {gap}.", fix)


def check_setup(settings: Settings, findings: Findings) -> None:
    if fp4 := settings.quant.fp4:
        findings.refuse(f"Ollama is not known to run {fp4} in GGUF's form.", "use quant=iq4_xs or quant=q4_k_m.")
    if not server.version():
        cause, fix = "verify runs Ollama, which is not installed", "run `qpipe setup ollama`"
        check_absent_runtime(cause, fix, settings, findings)
