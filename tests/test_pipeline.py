"""The real command: caching, reproducibility and delivery."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from qpipe.executor.pipeline import IGNORED, pipeline_text
from tests.models import edit_tensors
from tests.running import ROOT, RTN, SMALL, W8A8, computed, hashes, qpipe, report_of
from tests.warm import COLD

STAGES = ["load", "calibrate", "quantize", "export", "verify", "benchmark"]


@pytest.fixture(scope="module")
def first_run(tiny, tmp_path_factory):
    """One whole run, with a temp folder that is watched."""
    folder = tmp_path_factory.mktemp("first")
    (folder / "temp").mkdir()
    before = (folder / "temp").stat().st_mtime_ns
    env = {"QPIPE_CACHE": str(folder / "cache"), "TMPDIR": str(folder / "temp"), "PATH": os.defpath}
    done = qpipe(f"model={tiny}", *SMALL, *W8A8, cwd=folder, env=env)
    return folder, done, (folder / "temp").stat().st_mtime_ns == before


@pytest.fixture
def first(first_run):
    """The first run's output, with a copy of its cache as this test's."""
    shutil.copytree(first_run[0] / "cache", "cache")
    return first_run[0] / "outputs" / "tiny-w8a8_smoothquant-openvino"


def test_the_main_job(first_run, first):
    folder, done, temp_untouched = first_run
    report = report_of(first)
    assert sorted(path.name for path in first.iterdir()) == ["README.md", "model", "report.html", "report.json"]
    assert report["format_version"] == 1 and computed(first) == STAGES
    assert report["size_bytes"] == sum(path.stat().st_size for path in (first / "model").iterdir())
    assert report["verify"]["passed"] and "GenAI" in report["verify"]["runtime"] and report["verify"]["kl"] < 0.02
    assert report["calibration"]["tokens"] == 8 * 64 and len(report["calibration"]["files"][0]["sha256"]) == 64
    for mode in ("sdpa", "paged"):
        assert len(report["benchmark"]["modes"][mode]) == 4 and min(report["benchmark"]["modes"][mode].values()) > 0
    assert all(line.startswith("progress: ") for line in done.stderr.splitlines())
    assert len(done.stdout.splitlines()) < 30
    assert temp_untouched
    assert not [*(folder / "cache/jobs").iterdir(), *(folder / "cache/scratch").iterdir()]


def test_only_what_changed_runs_again(model, first):
    words = [f"model={model}", *SMALL, *W8A8, "output=out"]
    qpipe(*words)  # the same files at another path
    assert computed("out") == [] and hashes("out/model") == hashes(first / "model")
    inode = Path("out/model/openvino_model.bin").stat().st_ino
    qpipe(*words, "benchmark.new_tokens=3")
    assert computed("out") == ["benchmark"] and Path("out/model/openvino_model.bin").stat().st_ino == inode
    older = {key: own for key, own in report_of("out").items() if key != "paths"}  # as the first reports are
    Path("out/report.json").write_text(json.dumps(older))
    assert "verified by an earlier run" in qpipe(*words, "until=export", "verify.samples=5").stdout
    assert report_of("out")["verify"]["passed"] and report_of("out")["settings"]["verify"]["samples"] == 2
    qpipe(*words, "quant.smooth_alpha=0.5", "until=export")
    assert computed("out") == ["quantize", "export"]
    assert report_of("out")["verify"] == {"status": "unverified", "passed": None, "kl": None, "runtime": None}
    assert "unverified" in Path("out/report.html").read_text("utf-8")


def test_changed_weights_are_noticed(model):
    words = [f"model={model}", RTN, "until=export", "output=out"]
    qpipe(*words)
    before, times = hashes("out/model"), {path: path.stat() for path in model.glob("model*")}
    edit_tensors(model, lambda tensors: tensors["lm_head.weight"][0].neg_())
    for path, status in times.items():
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    qpipe(*words)
    assert computed("out") == STAGES[:4] and hashes("out/model") != before


def test_the_same_bytes_anywhere(tiny, first_run):
    """Another folder, cache, thread count and hash seed; a locale with no UTF-8, and paths that need it."""
    folder = Path("dossier é 日本")
    shutil.copytree(tiny, folder / "modèle <b>")
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONHASHSEED": "7", "QPIPE_CACHE": "ça"}
    qpipe("model=modèle <b>", *SMALL, *W8A8, "threads=1", "until=verify", "output=résultat", cwd=folder, env=env | COLD)
    output, first = folder / "résultat", first_run[0] / "outputs" / "tiny-w8a8_smoothquant-openvino"
    assert computed(output) == STAGES[:5] and hashes(output / "model") == hashes(first / "model")
    assert "modèle &lt;b&gt;" in (output / "report.html").read_text("utf-8")


def test_a_failed_verdict_exits_3_and_is_cached(tiny, first):
    for ran in (["verify"], []):
        done = qpipe(f"model={tiny}", *SMALL, *W8A8, "verify.max_kl=0", "output=out", status=3)
        assert "quality gate failed" in done.stderr and "model.layers." in done.stderr
        assert computed("out") == ran and report_of("out")["verify"]["passed"] is False


def test_a_build_is_replaced_whole_and_a_users_file_never(tiny, first):
    shutil.copytree(first, "out")
    report = report_of("out")
    report["files"]["older.bin"] = {}
    Path("out/report.json").write_text(json.dumps(report))
    Path("out/model/older.bin").write_text("from the earlier build")
    Path("out/model/config.json").write_text("edited")
    words = [f"model={tiny}", *SMALL, *W8A8, "output=out"]
    qpipe(*words)
    assert hashes("out/model") == hashes(first / "model")
    Path("out/model/notes.txt").write_text("mine")
    assert "model/notes.txt" in qpipe(*words, status=2).stderr
    assert Path("out/model/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("damage", ["edited file", "deleted file", "empty run entry", "damaged listing"])
def test_a_damaged_cache_is_rebuilt(tiny, first, damage):
    md5 = report_of(first)["files"]["openvino_model.bin"]["md5"]
    stored = Path("cache/dvc/files/md5") / md5[:2] / md5[2:]
    (entry,) = [path for path in Path("cache/dvc/runs").glob("*/*/*") if "stage export" in path.read_text()]
    if damage == "damaged listing":
        listing = yaml.safe_load(entry.read_text())["outs"][0]["md5"]
        stored = Path("cache/dvc/files/md5") / listing[:2] / listing[2:]
    if damage in ("edited file", "damaged listing"):
        stored.chmod(0o644)
        stored.write_bytes(bytes(stored.stat().st_size))
        stored.chmod(0o444)
    else:
        (stored if damage == "deleted file" else entry).unlink()
    for ran in (["export"], []):
        qpipe(f"model={tiny}", *W8A8, "until=export", "output=out")
        assert computed("out") == ran and hashes("out/model") == hashes(first / "model")


def test_dvc_repro_shares_the_cache(tiny, first):
    clone = Path("clone")
    for name in ("conf", "outputs", ".dvc"):
        (clone / name).mkdir(parents=True)
    shutil.copytree(ROOT / "conf", clone / "conf", dirs_exist_ok=True)
    for name in ("dvc.yaml", ".dvc/config", "outputs/.gitignore"):
        shutil.copy(ROOT / name, clone / name)
    (clone / ".dvc/config.local").write_text(f"[cache]\ndir = {Path('cache/dvc').resolve()}\n")
    words = [f"model={tiny}", *SMALL, *W8A8, "benchmark.new_tokens=5"]
    (clone / "params.yaml").write_text(yaml.safe_dump({"overrides": words}))
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "DVC_SITE_CACHE_DIR": str(Path("site").resolve()),
    }
    for command in (["git", "init", "-q"], ["dvc", "repro", "-q"]):
        subprocess.run(command, cwd=clone, env=env, check=True)
    output = clone / "outputs" / first.name
    assert computed(output) == ["benchmark"] and hashes(output / "model") == hashes(first / "model")
    qpipe(*words, "output=out")
    assert computed("out") == []


def test_the_clones_pipeline_is_the_one_that_init_writes():
    assert (ROOT / "dvc.yaml").read_text() == pipeline_text() and (ROOT / "outputs/.gitignore").read_text() == IGNORED
    assert "dir = ~/.cache/qpipe/dvc" in (ROOT / ".dvc/config").read_text()


def test_the_card_says_what_went_in_and_an_edited_one_is_kept(tiny, first):
    shutil.copytree(first, "out")
    card, report = Path("out/README.md").read_text("utf-8"), report_of("out")
    facts = [*report["source"]["sha256"].values(), report["calibration"]["files"][0]["sha256"], report["command"]]
    assert all(fact in card for fact in (*facts, report["environment"]["libraries"]["torch"], "activation_bits: 8"))
    Path("out/README.md").write_text(mine := card + "My own words.\n")
    done = qpipe(*shlex.split(report["command"])[1:], "output=out")
    assert (
        computed("out") == [] and Path("out/README.md").read_text("utf-8") == mine and "has been edited" in done.stdout
    )


def test_gc_frees_by_last_use_and_only_what_is_qpipes(tiny, first):
    mine = [Path("cache/scratch/notes.txt"), Path("cache/jobs/cv.pdf"), Path("cache/dvc/files/md5/ab") / ("c" * 30)]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for path in Path("cache").rglob("*"):
        os.utime(path, (1e9, 1e9))
    words, before = [f"model={tiny}", *W8A8, "until=export", "output=out"], hashes("cache")
    assert "would free" in qpipe("gc", "--dry-run").stdout and hashes("cache") == before
    qpipe(*words)
    assert "2 stage(s)" in qpipe("gc", "--keep-days", "1").stdout  # verify and benchmark
    assert "0 stage(s)" in qpipe("gc", "--keep-size", "1GB").stdout
    assert len(list(Path("cache/dvc/runs").glob("*/*/*"))) == 4
    stored = {*Path("cache/dvc/files/md5").glob("*/*")}
    assert all(
        Path("cache/dvc/files/md5", own["md5"][:2], own["md5"][2:]) in stored
        for own in report_of("out")["files"].values()
    )
    assert "4 stage(s)" in qpipe("gc").stdout and hashes("out/model") == hashes(first / "model")
    assert {path for path in Path("cache").rglob("*") if path.is_file()} == {*mine, Path("cache/in-use.lock")}
    for size in ("big", "20"):
        assert "is not a size" in qpipe("gc", "--keep-size", size, status=2).stderr
