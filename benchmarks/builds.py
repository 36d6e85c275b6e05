"""The same recipe built by qpipe and by optimum-intel, each from an empty cache."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.environments import PEERS, peer_programs
from benchmarks.measure import Usage, measure

_INT4 = "--weight-format int4 --group-size 64 --ratio 1.0"
RECIPES = {  # qpipe's words, and optimum-cli's
    "int8": ("quant=int8", "--weight-format int8"),
    "int4_sym": ("quant=int4_sym quant.group_size=64 quant.method=rtn", f"{_INT4} --sym"),
    "int4_asym": ("quant=int4_asym quant.group_size=64 quant.method=rtn", _INT4),
    "w8a8_smoothquant": ("quant=w8a8_smoothquant", None),
    "int4_sym_all_layers": (
        "quant=int4_sym quant.group_size=64 quant.all_layers=true quant.method=rtn",
        f"{_INT4} --sym --all-layers",
    ),
}


@dataclass(frozen=True)
class Built:
    folder: Path
    usage: Usage

    @property
    def weight_bytes(self) -> int:
        return (self.folder / "openvino_model.bin").stat().st_size


def qpipe_command(source: Path, recipe: str, folder: Path, *words: str) -> list[str]:
    return [
        sys.executable,
        "-m",
        "qpipe",
        f"model={source}",
        *RECIPES[recipe][0].split(),
        f"output={folder / 'build'}",
        *words,
    ]


def build_with_qpipe(source: Path, recipe: str, folder: Path, *words: str) -> Built:
    shutil.rmtree(folder, ignore_errors=True)
    usage = measure(
        qpipe_command(source, recipe, folder, *words, "until=export"), folder, QPIPE_CACHE=str(folder / "cache")
    )
    return Built(folder / "build" / "model", usage)


def build_with_optimum(source: Path, recipe: str, folder: Path, work: Path, windows: Path | None = None) -> Built:
    shutil.rmtree(folder, ignore_errors=True)
    programs, flags = peer_programs("optimum-intel", work), RECIPES[recipe][1]
    if flags:
        export = ["export", "openvino", "-m", str(source), "--task", "text-generation-with-past", *flags.split()]
        command = [str(programs / "optimum-cli"), *export]
    else:
        command = [str(programs / "python"), str(PEERS / "optimum_w8a8.py"), str(source), str(windows)]
    return Built(folder / "build", measure([*command, str(folder / "build")], folder))
