"""The runtimes that `qpipe setup` installs, each in a folder of its own."""

import os
import shutil
from pathlib import Path


def runtimes_folder() -> Path:
    """Outside the cache, which `qpipe gc` frees."""
    if chosen := os.environ.get("QPIPE_RUNTIMES"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share").resolve() / "qpipe" / "runtimes"


def find_program(name: str, runtime: str) -> str | None:
    """One on the PATH wins."""
    found = shutil.which(name) or shutil.which(name, path=runtimes_folder() / runtime / "bin")
    return found and str(Path(found).absolute())
