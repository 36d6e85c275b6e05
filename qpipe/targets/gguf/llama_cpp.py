"""llama.cpp's programs, from the PATH or from `qpipe setup`."""

import os
import re
import struct
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

from qpipe.checkpoint.gguf.header import Header, read_gguf
from qpipe.checkpoint.tensors import Array, map_tensor
from qpipe.errors import one_line, refusal
from qpipe.support.runtimes import find_program

PROGRAMS = ("llama-server", "llama-results", "llama-completion", "llama-bench")
INSTALL = "run `qpipe setup llama.cpp`, which installs conda-forge's llama.cpp package"
EXACT = ("-ngl", "0", "-fit", "off", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-escape")


def find(program: str) -> str | None:
    return find_program(program, "llama.cpp")


def missing() -> list[str]:
    return [name for name in PROGRAMS if not find(name)]


def programs() -> str:
    """Its build number and commit; empty if it is absent."""
    return "" if missing() else _version(str(find("llama-results")))


@cache
def _version(program: str) -> str:
    done = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace", check=False)
    match = re.search(r"^version: (.+)", done.stderr + done.stdout, re.MULTILINE)
    return match[1] if match else "of an unknown version"


def files_of(build: Path) -> list[Path]:
    """A file with the other parts of its set, or those of the one model in a folder."""

    def stem(path: Path) -> str:
        return re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)

    if build.is_file():
        return sorted(
            path for path in build.parent.glob("*.gguf") if stem(path) == stem(build) and build.suffix == ".gguf"
        )
    found = sorted(path for path in build.glob("*.gguf") if not re.search("imatrix|mmproj", path.name, re.IGNORECASE))
    if len(set(map(stem, found))) > 1:
        raise refusal(f"{build} holds several GGUF models.", "name each file.")
    return found


def first_file(build: Path) -> Path:
    return files_of(build)[0]


def header_of(file: Path) -> Header:
    with file.open("rb") as opened:
        return read_gguf(opened, file.name, str(file), ())


def environment() -> dict[str, str]:
    """The programs take settings from variables too."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY"))}


def failed(program: str, status: int, log: str) -> RuntimeError:
    """With what looks like the log's complaint, or else its end."""
    complaints = [line for line in log.splitlines() if re.search("error|fail|assert|what\\(\\)", line, re.IGNORECASE)]
    said = one_line(ValueError(" ".join(complaints[:2]) or log[-300:]))
    return RuntimeError(f"{program} ended with status {status}: {said}")


def run(program: str, model: Path, *words: str | int | Path) -> tuple[bytes, str]:
    """Its output and its log. A failure is a RuntimeError."""
    command = [find(program) or program, "-m", f"./{model.name}"]  # in its folder: llama-bench splits paths at commas
    command += [str(own.absolute() if isinstance(own, Path) else own) for own in words]
    done = subprocess.run(command, input=b"", capture_output=True, cwd=model.parent, env=environment(), check=False)
    log = done.stderr.decode("utf-8", "replace")
    if done.returncode:
        raise failed(program, done.returncode, log)
    return done.stdout, log


def _prompted(text: str, length: int, threads: int, work: Path) -> list[str | int | Path]:
    (work / "prompt.txt").write_bytes(text.encode())
    return ["-bf", work / "prompt.txt", "-c", length, "-b", length, "-t", threads, *EXACT]


def logits(model: Path, text: str, length: int, threads: int, work: Path) -> tuple[Array, Array]:
    """The tokens that llama.cpp makes of a text of at most `length`, and the logits at each."""
    path = work / "logits.gguf"
    run("llama-results", model, "-o", path, *_prompted(text, length, threads, work))
    with path.open("rb") as file:
        tensors = read_gguf(file, path.name, str(path), ("F32", "I32")).tensors
    tokens, found = (np.array(map_tensor(work, tensors[name])) for name in ("tokens", "logits"))
    path.unlink()
    return tokens, found.reshape(len(tokens), -1)


def generate(model: Path, text: str, count: int, length: int, threads: int, work: Path) -> list[int]:
    """The prompt's tokens and the greedy ones after them, from the saved session: text would not tell them all."""
    session = work / "session.bin"
    session.unlink(missing_ok=True)
    words: list[str | int | Path] = [
        "-n",
        count + 1,
        "--temp",
        "0",
        "--repeat-penalty",  # the file can have a default of its own
        "1",
        "--ignore-eos",
        "-no-cnv",
        "--prompt-cache",
        session,
        "--prompt-cache-all",
    ]
    run("llama-completion", model, *words, *_prompted(text, length, threads, work))
    with session.open("rb") as file:
        _, _, total = struct.unpack("<3I", file.read(12))
        return list(struct.unpack(f"<{total}i", file.read(4 * total)))
