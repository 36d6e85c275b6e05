"""The study behind the grades' limits: what a build's figures say about the facts that it keeps."""

import argparse
import os
import subprocess
from pathlib import Path

from benchmarks.builds import qpipe_command
from benchmarks.facts import write_task
from qpipe.evaluate.grades import grade_of
from qpipe.report.figures import number, recovery_of
from qpipe.support.files import read_json

CASES = {
    "int8": "quant=int8",
    "int4 fast": "quant=int4_sym quant.effort=fast",
    "int4 g32 rtn": "quant=int4_asym quant.group_size=32 quant.method=rtn",
    "int4 rtn": "quant=int4_sym quant.method=rtn",
    "int3 fast": "quant=int3_sym quant.effort=fast",
    "int3 rtn": "quant=int3_sym quant.method=rtn",
}
_HEADINGS = ("Model", "Build", "KL", "Tail", "Sure top-1", "Worse answers", "Facts recovered", "Flips", "Grade")


def grades(options: argparse.Namespace, work: Path) -> None:
    """Each model at several precisions, with a task of simple facts. The table has earlier runs too."""
    words = ["target=compressed_tensors", "until=verify", f"verify.tasks=['{write_task(work / 'facts')}']"]
    for model, case in ((model, case) for model in options.models for case in options.cases):
        folder = work / "grades" / f"{model.rpartition('/')[2]} {case}"
        command = qpipe_command(model, folder, *words, *CASES[case].split())
        subprocess.run(command, env=os.environ | {"QPIPE_CACHE": str(work / "grades" / "cache")}, check=False)
    rows = []
    for report in (work / "grades").glob("*/build/report.json"):
        verify, (name, case) = read_json(report)["verify"], report.parents[1].name.split(" ", 1)
        (task,), behaviour = verify["tasks"]["results"], verify["behaviour"]
        figures = number(verify["kl"], ".3f"), number(verify["kl_p99"], ".2f"), number(verify["top1_sure"], ".1%")
        answers = f"{behaviour['missed']} of {behaviour['judged']}"
        kept = recovery_of(task), number(task["flips"], ".0%")
        rows.append((verify["kl"], (name, case, *figures, answers, *kept, grade_of(verify)[0])))
    for row in (_HEADINGS, ["---"] * len(_HEADINGS), *(own for _, own in sorted(rows))):
        print(f"| {' | '.join(row)} |")
