"""Sweeps through Hydra's launchers, with a DVC remote between the machines."""

import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from qpipe.cli.main import main
from tests.running import RTN, computed, hashes, qpipe

# A head and two workers, each worker with a cache of its own, until standard input closes.
CLUSTER = """
import os, sys
from ray.cluster_utils import Cluster
common = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **common})
for name in ("first", "second"):
    os.environ["QPIPE_CACHE"] = os.path.abspath(name)
    cluster.add_node(num_cpus=1, **common)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def entries(cache, stage):
    return [path for path in Path(cache).glob("**/runs/*/*/*") if f"stage {stage}" in path.read_text()]


@pytest.fixture
def ray_cluster(monkeypatch):
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # else its head probes cloud metadata
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps every node on the loopback address
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "")  # else its head reports that usage statistics are off
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_TMPDIR", sockets := tempfile.mkdtemp(dir="/tmp"))  # their paths must be short
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], start_new_session=True, **pipes) as head:
        yield next(line.split()[1] for line in head.stdout if line.startswith("address 127.0.0.1:"))
    shutil.rmtree(sockets, ignore_errors=True)


def test_two_ray_workers_compute_each_shared_stage_once(tiny, ray_cluster):
    words = [f"model={tiny}", RTN, "until=export", "remote=./remote"]
    launcher = ["hydra/launcher=ray", f"hydra.launcher.ray.init.address={ray_cluster}"]
    done = qpipe("-m", *words, "quant=int4_sym,int4_asym", "target=gptq,awq", *launcher, "output=sweep")
    assert "2 shared job(s), as far as quantize" in done.stdout
    builds = sorted(path for path in Path("sweep").iterdir() if path.is_dir())
    assert len(builds) == 4 and all(computed(build) == ["export"] for build in builds)
    assert [len(entries("remote", stage)) for stage in ("load", "quantize", "export")] == [1, 2, 4]
    assert entries("first", "export") and entries("second", "export") and not entries("cache", "")

    # A third machine restores from the remote, but for the stage whose file there is damaged.
    (build, wanted), stored = (builds[0], hashes(builds[0] / "model")), sorted(Path("remote/files/md5").glob("*/*"))
    damaged = next(path for path in stored if path.read_bytes() == (build / "model/model.safetensors").read_bytes())
    damaged.chmod(0o644)
    damaged.write_bytes(bytes(damaged.stat().st_size))
    qpipe(*words, "quant=int4_asym", "target=awq", "output=out")
    assert computed("out") == ["export"] and hashes("out/model") == wanted
    assert damaged.read_bytes() == (build / "model/model.safetensors").read_bytes()


def test_submitit_jobs_share_this_cache_and_a_failed_one_is_reported(tiny, model):
    (model / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')  # only a worker's preflight finds this
    words = [f"model={tiny},{model}", "target=gptq", RTN, "until=export", "output=sweep"]
    done = qpipe("-m", *words, "hydra/launcher=submitit_local", "hydra.launcher.timeout_min=10", status=2)
    assert "cannot load the model's tokenizer" in done.stderr
    assert computed("sweep/tiny-int4_sym-gptq") == ["load", "calibrate", "quantize", "export"] and entries(
        "cache", "export"
    )


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("-m hydra/launcher=rey", "did you mean hydra/launcher=ray"),
        ("-m hydra/launcher=ray hydra.launcher.cpus=3", "launcher's settings"),
        ("-m hydra.launcher.timeout_min=3", "none is chosen"),
        ("hydra/launcher=ray", "add -m"),
        ("remote=gopher://nowhere until=load", "cannot be used"),
        ("remote=shraed until=load", "nor the name of a DVC remote"),
    ],
)
def test_mistakes(tiny, capsys, words, expected):
    assert main([f"model={tiny}", *words.split()]) == 2 and expected in capsys.readouterr().err
