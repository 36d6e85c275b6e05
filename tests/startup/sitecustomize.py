"""Runs at the start of every Python that the tests start. It hands a qpipe process to the server in tests/warm.py."""

import os
import sys


def stop_hook(event, arguments):
    """At the moment that a run is about to put STOP_AT in place, it stops there or finds the disk full."""
    if event in ("os.rename", "open") and any(str(item).endswith(os.environ["STOP_AT"]) for item in arguments[:2]):
        import errno
        import time

        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if not os.environ["PAUSED"]:
            raise OSError(errno.ENOSPC, "No space left on device")
        os.mkdir(os.environ["PAUSED"])  # noqa: PTH102
        time.sleep(600)


def hand_over(words):
    import json
    import resource
    import signal
    import socket

    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ["WARM_SOCKET"])
        socket.send_fds(server, [b"."], [0, 1, 2, os.open(".", os.O_RDONLY)])
        server.sendall(
            json.dumps([words, dict(os.environ), resource.getrlimit(resource.RLIMIT_FSIZE)]).encode() + b"\n"
        )
        signal.signal(signal.SIGINT, lambda *_: server.send(b"!"))
        os._exit(server.recv(1)[0])


def start():
    program, *words = sys.orig_argv[-len(sys.argv) :]
    if program.rpartition("/")[2] != "qpipe":
        return
    # A command that is to be killed is a process of its own, and so is one that reads the Hub's settings on import.
    if os.environ.get("WARM_SOCKET") and (words[:1] == ["stage"] or not {"STOP_AT", "HF_HOME"} & set(os.environ)):
        hand_over(words)
    if "STOP_AT" in os.environ:
        sys.addaudithook(stop_hook)


if __name__ == "sitecustomize":
    start()
