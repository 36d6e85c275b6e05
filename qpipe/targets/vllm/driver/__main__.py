"""`python -m driver REQUEST.json`: does each job, and writes its answer to the job's folder."""

import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any


def _answer(job: dict[str, Any]) -> None:
    from . import jobs

    found: dict[str, Any] = {}
    jobs.look_for_missing_tensors()
    try:
        (jobs.run if job["runs"] else jobs.load)(job, found)
    except Exception as error:
        traceback.print_exc()
        found["error"] = f"{type(error).__name__}: {error}"[:280]
    Path(job["folder"], "answer.json").write_text(json.dumps(found), "utf-8")


def answer_in_fork(job: dict[str, Any]) -> None:
    """With stand-ins, jobs can share the imports. vLLM keeps global state, so they share nothing else."""
    from . import device

    if not os.fork():
        try:
            device.pretend(job["capability"])
            _answer(job)
        finally:
            os._exit(0)
    os.wait()


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_text("utf-8"))
    if request["stand_ins"]:
        from . import stand_ins

        stand_ins.install()
    for job in request["jobs"]:
        (answer_in_fork if request["stand_ins"] else _answer)(job)


if __name__ == "__main__":
    main()
