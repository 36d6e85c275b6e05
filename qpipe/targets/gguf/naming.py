"""The names that GGUF files have on the Hub. llama.cpp's `-hf OWNER/NAME:TYPE` picks a file by the type in its name."""

import re
from pathlib import Path

from qpipe.checkpoint.gguf.header import read_gguf
from qpipe.support.files import Json
from qpipe.targets.gguf import llama_cpp
from qpipe.targets.gguf.metadata import FILE_TYPE_NAMES

BESIDE = re.compile(r"^mmproj|\.imatrix\.gguf$")


def _label(build: Path, report: Json) -> str:
    """A named mix keeps its name where narrow rows have made its tensors take other types."""
    quant, file = report["settings"]["quant"], llama_cpp.first_file(build)
    with file.open("rb") as opened:
        kind = FILE_TYPE_NAMES[read_gguf(opened, file.name, str(file), ()).metadata["general.file_type"]]
    if quant["max_size"] or quant["bits_per_weight"]:
        return f"{kind}-{report['bits_per_weight']:.2f}bpw"
    return own if (own := quant["name"].upper()) in FILE_TYPE_NAMES.values() else kind


def published_names(build: Path, report: Json, stem: str) -> tuple[str, dict[str, str]]:
    label, stem = _label(build, report), re.sub("[-_.]gguf$", "", stem, flags=re.IGNORECASE)
    is_float = report["settings"]["target"].get("float_vision") or report["settings"]["quant"]["bits"] is None

    def name_of(file: str) -> str:
        if file.startswith("mmproj"):
            return f"mmproj-{stem}-{'F16' if is_float else 'Q8_0'}.gguf"
        return f"{stem}-{label}{file.removeprefix('model') if file.startswith('model') else f'.{file}'}"

    return label, {file: name_of(file) for file in report["files"]}
