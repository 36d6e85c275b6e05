"""What Ollama runs of what llama.cpp does."""

from qpipe.config.schema import QuantSettings, Settings
from qpipe.errors import Findings
from qpipe.formats import Format
from qpipe.model.info import ModelInfo
from qpipe.targets.gguf.accepts import GgufLayout
from qpipe.targets.gguf.layout import blueprint_of
from qpipe.targets.ollama import server

# Those that have given the dequantized model's choices in Ollama 0.24, whose llama.cpp is older, and which runs some in
# an engine of its own.
ARCHITECTURES = frozenset(
    [
        "bloom",
        "falcon",
        "gemma2",
        "gemma3",
        "gpt2",
        "gptneox",
        "llama",
        "phi3",
        "qwen",
        "qwen2",
        "qwen3",
        "qwen3moe",
        "starcoder",
        "starcoder2",
    ]
)


class OllamaLayout(GgufLayout):
    vision_types = frozenset[str]()

    def why_no_vision(self, kind: str) -> str:
        return "qpipe writes no vision part for Ollama."


def check_model(info: ModelInfo, findings: Findings) -> None:
    if (architecture := blueprint_of(info).architecture) not in ARCHITECTURES:
        cause = f"Ollama is not known to run llama.cpp's files of the architecture {architecture}."
        findings.refuse(cause, "set target=gguf, and serve it with llama.cpp.")


def check_formats(info: ModelInfo, formats: dict[str, Format], quant: QuantSettings, findings: Findings) -> None:
    if quant.fp4:
        findings.refuse(f"Ollama is not known to run {quant.fp4} in GGUF's form.", "use quant=iq4_xs or quant=q4_k_m.")


def check_setup(settings: Settings, findings: Findings) -> None:
    if not server.version():
        cause, fix = "verify runs Ollama, which is not installed", "run `qpipe setup ollama`"
        if "verify" in settings.stages:
            findings.refuse(f"{cause}.", f"{fix}; or stop with until=export.")
        else:
            findings.note(f"{cause}: {fix}.")
