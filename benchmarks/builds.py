"""Builds by qpipe and by its peers, each from an empty cache."""

import os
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
        files = [*self.folder.glob("openvino_model.bin"), *self.folder.glob("*.safetensors")]
        return sum(path.stat().st_size for path in files)


def qpipe_command(source: Path | str, folder: Path, *words: str) -> list[str]:
    return [sys.executable, "-P", "-m", "qpipe", f"model={source}", f"output={folder / 'build'}", *words]


def build_with_qpipe(source: Path, folder: Path, *words: str, checkout: Path = Path(__file__).parent.parent) -> Built:
    shutil.rmtree(folder, ignore_errors=True)
    path = os.pathsep.join(filter(None, (str(checkout), os.environ.get("PYTHONPATH"))))
    command = qpipe_command(source, folder, *words, "until=export")
    usage = measure(command, folder, QPIPE_CACHE=str(folder / "cache"), PYTHONPATH=path)
    return Built(folder / "build" / "model", usage)


def build_with_script(peer: str, folder: Path, work: Path, *arguments: str | Path, variant: str = "") -> Built:
    """Through the peer's script in peers/, whose last argument is the output."""
    shutil.rmtree(folder, ignore_errors=True)
    script = PEERS / f"run_{peer.removesuffix('-intel').replace('-', '_')}{variant}.py"
    command = [peer_programs(peer, work) / "python", script, *arguments, folder / "build"]
    usage = measure([str(word) for word in command], folder)
    return Built(next((folder / "build").rglob("config.json")).parent, usage)  # AutoRound adds a folder


def build_with_optimum(source: Path, recipe: str, folder: Path, work: Path) -> Built:
    flags = RECIPES[recipe][1]
    if flags is None:
        return build_with_script("optimum-intel", folder, work, "w8a8", source, work / "samples.json")
    shutil.rmtree(folder, ignore_errors=True)
    export = ["export", "openvino", "-m", str(source), "--task", "text-generation-with-past", *flags.split()]
    command = [str(peer_programs("optimum-intel", work) / "optimum-cli"), *export, str(folder / "build")]
    return Built(folder / "build", measure(command, folder))
