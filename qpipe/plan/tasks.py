"""`verify.tasks`, loaded once by the plan: a wrong name or file is refused before any work."""

from importlib.util import find_spec
from pathlib import Path

from qpipe.config.schema import VerifySettings
from qpipe.errors import refusal
from qpipe.plan.types import Tasks
from qpipe.support.asking import ask_child

_MOST_RECOVERY = 2


def plan_tasks(verify: VerifySettings) -> Tasks | None:
    if not verify.tasks:
        for key in ("min_recovery", "task_limit"):
            if getattr(verify, key) is not None:
                raise refusal(f"verify.{key} cannot apply without tasks.", "add verify.tasks=[...], or remove it.")
        return None
    if (least := verify.min_recovery or 0) > _MOST_RECOVERY:
        raise refusal(
            f"verify.min_recovery={least:g} is no share.", f"did you mean verify.min_recovery={least / 100:g}?"
        )
    if not find_spec("lm_eval"):
        cause = "verify.tasks needs lm-evaluation-harness, which is not installed."
        raise refusal(cause, "install qpipe's extra `tasks`, or run `pip install lm-eval`.")
    files = {"entries": list(verify.tasks), "folder": str(Path.cwd())}
    request, fix = files | {"limit": verify.task_limit}, "check the network, or use a task with local files."
    found = ask_child("qpipe.evaluate.task_files", request, "verify.tasks", fix)
    return Tasks(files, found["digest"], tuple(found["names"]), found["characters"], found["generations"])
