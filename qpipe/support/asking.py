"""A question for a module in a child process, which imports the libraries that the plan does without."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict

from qpipe.errors import Problem, Refusal, refusal
from qpipe.support.environment import NO_TELEMETRY
from qpipe.support.files import Json

TIME_LIMIT = 300


def ask_child(module: str, request: Json, subject: str, fix: str) -> Json:
    """The module calls `answer_parent`. A refusal of its own is raised here."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", module],
            input=json.dumps(request).encode(),
            capture_output=True,
            env=os.environ | NO_TELEMETRY,
            timeout=TIME_LIMIT,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise refusal(f"{subject} took more than {TIME_LIMIT} s to inspect.", fix) from None
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise refusal(f"{subject} cannot be inspected: {last or f'status {done.returncode}'}", fix)
    found = json.loads(done.stdout.splitlines()[-1])
    if "problems" in found:
        raise Refusal(*(Problem(**problem) for problem in found["problems"]))
    return found


def answer_parent(answer: Callable[[Json], Json]) -> None:
    """The answer is the last line, as a model's or a task's own code can print anything."""
    try:
        found = answer(json.load(sys.stdin))
    except Refusal as error:
        found = {"problems": [asdict(problem) for problem in error.problems]}
    print(f"\n{json.dumps(found)}", flush=True)
