"""`qpipe setup RUNTIME`."""

from collections.abc import Sequence

from qpipe import errors
from qpipe.cli.arguments import Parser
from qpipe.errors import nearest, refusal
from qpipe.executor.installing import NEEDS, set_up


def setup_command(words: Sequence[str]) -> int:
    parser = Parser("qpipe setup", description="Installs a runtime that verify needs, unless it is there.")
    parser.add_argument("runtime", metavar="RUNTIME", help=", ".join(NEEDS))
    runtime = parser.parse_args(words).runtime
    if runtime not in NEEDS:
        meant = "llama.cpp" if runtime in ("gguf", "lmstudio") else nearest(runtime, NEEDS, 0.6)
        fix = (
            f"did you mean `qpipe setup {meant}`?" if meant else "other targets' loaders come with qpipe or its extras."
        )
        raise refusal(f"{runtime} is not one of: {', '.join(NEEDS)}.", fix)
    for line in set_up(runtime):
        print(line, flush=True)
    return errors.DONE
