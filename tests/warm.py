"""Forks qpipe's processes from one that has imported the libraries, which is most of a tiny build's time."""

import atexit
import gc
import importlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from qpipe.cli.main import main
from tests.startup.sitecustomize import stop_hook

COLD = {"WARM_SOCKET": ""}
LOADED = (
    *("dvc.repo", "dvc.repo.reproduce", "transformers.models.auto.tokenization_auto", "qpipe.cli.build"),
    *("transformers.models.llama.modeling_llama", "qpipe.runtime.loading", "qpipe.targets.openvino.verification"),
    *("qpipe.stages.quantize", "qpipe.stages.verify", "numba"),
)


@contextmanager
def server():
    """Gives the socket's path. The server ends when its standard input closes."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := f"{folder}/socket")
        listener.listen()
        command, root = (
            [sys.executable, "-X", "utf8", "-m", "tests.warm", str(listener.fileno())],
            Path(__file__).parents[1],
        )
        with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            listener.close()
            yield path


def serve(listener):
    for name in LOADED:
        importlib.import_module(name)
    gc.freeze()
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as client:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                attend(client)


def attend(client):
    """Passes the client's Ctrl-C and its death to the process that stands for it, and the exit status back."""
    files, lines = socket.recv_fds(client, 1, 4)[1], client.makefile("rb")
    request = json.loads(lines.readline())
    if not (pid := os.fork()):
        run(files, *request)
    for file in files:
        os.close(file)

    def forward():
        with suppress(OSError):
            while lines.read(1):
                os.kill(pid, signal.SIGINT)
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=forward, daemon=True).start()
    with suppress(OSError):
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        client.send(bytes([status if status >= 0 else 128 - status]))
    os._exit(0)


def run(files, words, environment, file_limit):
    for number, file in enumerate(files[:3]):
        os.dup2(file, number)
    os.fchdir(files[3])
    os.environ.clear()
    os.environ.update(environment)
    resource.setrlimit(resource.RLIMIT_FSIZE, file_limit)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv, tempfile.tempdir = ["qpipe", *words], None
    if "STOP_AT" in environment:
        sys.addaudithook(stop_hook)
    try:
        status = main()
    except SystemExit as stop:
        status = stop.code or 0
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
