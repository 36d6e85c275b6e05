"""The `qpipe` command. Imports wait until the words are read: a stage's process needs few of them."""

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from qpipe import errors
from qpipe.support import progress
from qpipe.support.environment import DRIVER, cache_folder, turn_off_telemetry

_COMMANDS = ("stage", "list", "verify", "compare", "reproduce", "init", "gc", "setup", "publish")


def main(arguments: Sequence[str] | None = None) -> int:
    turn_off_telemetry()
    if arguments is None and sys.getfilesystemencoding() != "utf-8" and not sys.flags.utf8_mode:
        # Native libraries take paths as UTF-8, so a name that this locale cannot decode would not reach them.
        os.environ["PYTHONUTF8"] = "1"
        os.execv(sys.executable, [sys.executable, "-X", "utf8", "-P", "-m", "qpipe", *sys.argv[1:]])
    if arguments is None:
        atexit.register(gc.freeze)  # spares each process a second of collecting torch's objects as it ends
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        meant = errors.nearest(words[0], _COMMANDS[1:], 0.7) if words and words[0].isalpha() else None
        if meant and words[0] not in _COMMANDS:
            raise errors.refusal(f"{words[0]!r} is not a command.", f"did you mean `qpipe {meant}`?")
        name = words.pop(0) if words and words[0] in _COMMANDS else "build"
        module = importlib.import_module(f"qpipe.cli.{'listing' if name == 'list' else name}")
        with nullcontext() if DRIVER in os.environ else progress.plain_lines():
            return getattr(module, f"{name}_command")(words)
    except KeyboardInterrupt:
        print("\ninterrupted: run the same command to resume.", file=sys.stderr)
        return errors.INTERRUPTED
    except BrokenPipeError:  # as in `qpipe --help | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return errors.FAILED
    except Exception as error:
        from qpipe.executor.child import explain

        explained = explain(error, "qpipe", cache_folder())
        print(explained, file=sys.stderr)
        return explained.status
