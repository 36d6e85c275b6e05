"""Each peer gets a virtual environment of its own: their pins conflict with qpipe's and with each other's."""

import subprocess
import sys
from pathlib import Path

PEERS = Path(__file__).parent / "peers"


def peer_programs(name: str, work: Path) -> Path:
    """The peer's bin folder, installed from peers/<name>.txt if that file is new."""
    folder, wanted = work / "environments" / name, (PEERS / f"{name}.txt").read_text("utf-8")
    installed = folder / "installed.txt"
    if not installed.exists() or installed.read_text("utf-8") != wanted:
        pip = [str(folder / "bin" / "python"), "-m", "pip", "--quiet"]
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([*pip, "install", "--requirement", str(PEERS / f"{name}.txt")], check=True)
        # Language models do not need it, and beside a CPU build of torch it breaks transformers' imports.
        subprocess.run([*pip, "uninstall", "--yes", "torchvision"], check=True)
        installed.write_text(wanted, "utf-8")
    return folder / "bin"
