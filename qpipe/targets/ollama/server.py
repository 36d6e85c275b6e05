"""An Ollama server for the length of one verify: on a loopback port, with a home of its own and no cloud."""

import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from http.client import HTTPConnection
from pathlib import Path

from qpipe.errors import one_line
from qpipe.support.processes import tied_process
from qpipe.support.runtimes import find_program
from qpipe.targets.json_server import JsonServer

MODELFILE = "Modelfile"
_LOOPBACK = "127.0.0.1"
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def _program() -> str:
    return find_program("ollama", "ollama") or ""


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return probe.getsockname()[1]


def _environment(port: int) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")}
    return kept | {"OLLAMA_HOST": f"{_LOOPBACK}:{port}", "OLLAMA_NO_CLOUD": "1"}


def version() -> str:
    """Empty if it is absent."""
    return _version(program) if (program := _program()) else ""


@cache
def _version(program: str) -> str:
    """Of the program, and not of a server that the user has running."""
    command, variables = [program, "--version"], _environment(_free_port())
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=variables, check=False)
    match = re.search(r"version is (\S+)", done.stdout + done.stderr)
    return match[1] if match else "of an unknown version"


class Server(JsonServer):
    name, health, prefix = "Ollama", "version", "/api/"

    def __init__(self, home: Path) -> None:
        self._port = _free_port()
        self.environment = _environment(self._port) | {"HOME": str(home), "OLLAMA_LOAD_TIMEOUT": "1h"}

    def connect(self) -> HTTPConnection:
        return HTTPConnection(_LOOPBACK, self._port)

    def create(self, name: str, build: Path) -> None:
        command = [_program(), "create", name, "-f", MODELFILE]
        done = subprocess.run(command, input=b"", capture_output=True, cwd=build, env=self.environment, check=False)
        if done.returncode:
            said = _ESCAPES.sub("", done.stderr.decode("utf-8", "replace")).rpartition("Error: ")[2]
            raise RuntimeError(f"`ollama create` failed: {one_line(ValueError(said))}")


@contextmanager
def serving(work: Path) -> Iterator[Server]:
    """Its home is in `work`, as it copies each model there."""
    with tempfile.TemporaryDirectory(dir=work) as home, tempfile.TemporaryFile() as log:
        server = Server(Path(home).absolute())
        with tied_process([_program(), "serve"], log, server.environment) as process:
            while not server.is_ready():
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"Ollama ended as it started: {one_line(ValueError(log.read().decode()))}")
                time.sleep(0.02)
            yield server
