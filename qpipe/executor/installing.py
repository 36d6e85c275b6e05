"""Installs the runtimes that verify needs."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import requires
from pathlib import Path

from qpipe.errors import failure, refusal
from qpipe.plan.output import check_writable
from qpipe.support.files import locked
from qpipe.support.gpu import Gpu, find_gpu
from qpipe.support.runtimes import find_program, runtimes_folder
from qpipe.targets.gguf import llama_cpp
from qpipe.targets.mlx import accepts as mlx
from qpipe.targets.ollama import server as ollama
from qpipe.targets.vllm import environment as vllm

NEEDS = {"vllm": ("vllm",), "llama.cpp": ("llama.cpp",), "ollama": ("llama.cpp", "ollama"), "mlx": ("mlx",)}
_PROGRAMS = {"llama.cpp": "llama-server", "ollama": "ollama"}  # that users run too
_CONDA_FORGE = {"llama.cpp": "llama.cpp>=9222[build=cpu*]", "ollama": "ollama>=0.24[build=cpu*]"}


def _vllm_version() -> str:
    return str(found) if (found := vllm.find()) and found.is_usable else ""


_VERSION = {"vllm": _vllm_version, "llama.cpp": llama_cpp.programs, "ollama": ollama.version, "mlx": mlx.installed}


def set_up(runtime: str) -> Iterator[str]:
    """A line for each part. What is already there stays as it is."""
    for part in NEEDS[runtime]:
        was_there = bool(_VERSION[part]())
        if not was_there:
            {"vllm": _install_vllm, "mlx": _install_extra}.get(part, _from_conda_forge)(part)
        if not (version := _VERSION[part]()):
            raise failure(f"{part} was installed, and still cannot be found.", "check that it exists for this system.")
        program = find_program(_PROGRAMS[part], part) if part in _PROGRAMS else None
        place = f"; its programs are in {Path(program).parent}" if program else ""
        yield f"{part} is {'already ' * was_there}installed: {version}{place}"


@contextmanager
def _installing(name: str, mark: str) -> Iterator[Path]:
    """`mark` is in every environment of this kind."""
    folder = runtimes_folder() / name
    check_writable(folder, "the runtime's folder", "set QPIPE_RUNTIMES to a folder that you can write.")
    if folder.is_dir() and any(folder.iterdir()) and not (folder / mark).exists():
        raise refusal(f"{folder} holds other files.", "move them, or set QPIPE_RUNTIMES to another folder.")
    with locked(folder.with_name(f"{name}.lock")):
        print(f"installing {name} into {folder}", file=sys.stderr)
        yield folder


def _from_conda_forge(name: str) -> None:
    tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if tool is None:
        cause = f"{name} comes from conda-forge, and the PATH has no micromamba, mamba or conda."
        raise refusal(cause, f"install one of them, or put your own {name} on the PATH.")
    with _installing(name, "conda-meta") as folder:
        channel = ("--override-channels", "--channel", "conda-forge")
        _run(name, tool, "create", "--quiet", "--yes", "--prefix", str(folder), *channel, _CONDA_FORGE[name])


def _install_vllm(name: str) -> None:
    """Whole if there is a GPU. vLLM goes in last, as its program shows that the environment is ready."""
    if shutil.which(name):
        cause = f"the PATH has a vLLM that has no device here, and the stand-ins fit {vllm.VERSION} only."
        raise refusal(cause, "take it off the PATH, which wins over what qpipe installs.")
    with _installing(name, "pyvenv.cfg") as folder:
        _run(name, sys.executable, "-m", "venv", "--clear", str(folder))
        pip, pins = (str(folder / "bin/python"), "-m", "pip", "install", "--quiet", "--no-compile"), str(vllm.PINS)
        _run(name, *pip, "pip>=26.3")  # older ones take minutes longer to read the index
        if isinstance(find_gpu(), Gpu):
            return _run(name, *pip, f"vllm=={vllm.VERSION}")
        (folder / vllm.WITHOUT_GPU).touch()
        _run(name, *pip, "--constraint", pins, "torch")
        _run(name, *pip, "--no-deps", "--requirement", pins)
        _run(name, *pip, "--no-deps", f"vllm=={vllm.VERSION}")


def _install_extra(name: str) -> None:
    """Into qpipe's own environment, where verify imports it. qpipe's name on PyPI is another project's."""
    marker = f'extra == "{name}"'
    wanted = [own.replace(marker, 'python_version >= "3"') for own in requires("qpipe") or [] if marker in own]
    print(f"installing {name} into {sys.prefix}", file=sys.stderr)
    _run(name, sys.executable, "-m", "pip", "install", "--quiet", *wanted)


def _run(name: str, *command: str) -> None:
    if status := subprocess.run(command, stdout=sys.stderr, check=False).returncode:
        cause = f"{name} could not be installed: the installer ended with status {status}."
        raise failure(cause, "see its message above, check the network, and run the same command again.")
