"""vLLM for many tiny builds: one process imports it, and forks for each job."""

import json
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from qpipe.config.schema import TargetSettings
from qpipe.targets.vllm import environment
from qpipe.targets.vllm.jobs import loading_job

PREPARING = f"""
import json, sys
sys.path.append({str(environment.HERE)!r})
from driver import stand_ins
stand_ins.install()
"""
_SERVING = f"""
import os
told = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
{PREPARING}
from driver.__main__ import answer_in_fork
for line in sys.stdin:
    answer_in_fork(json.loads(line))
    print(file=told, flush=True)
"""


@contextmanager
def warm_vllm(log=subprocess.DEVNULL):
    vllm = environment.find()
    assert vllm and vllm.version == environment.VERSION, "run the tests with scripts/test, which installs vLLM"
    with tempfile.TemporaryDirectory() as cache:
        variables = environment.variables(1) | {"VLLM_CACHE_ROOT": cache}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        with subprocess.Popen([vllm.python, "-I", "-c", _SERVING], env=variables, cwd=cache, **pipes) as server:

            def ask(_, jobs, threads):
                for job in jobs:
                    print(json.dumps(job), file=server.stdin, flush=True)
                    server.stdout.readline()
                return environment.answers_to(jobs, "")

            stand_ins = environment.Installation(vllm.python, vllm.version, None)
            with patch.object(environment, "ask", ask), patch.object(environment, "find", lambda: stand_ins):
                yield


def loaded(build, device="a100", ranks=1):
    """vLLM's answer: `kernels`, or an `error`."""
    with tempfile.TemporaryDirectory() as folder:
        job = loading_job(Path(build), Path(folder), TargetSettings("vllm", device=device, tp=ranks), 64, False)
        return environment.ask(None, [job], 1)[0]
