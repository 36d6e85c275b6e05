"""Kills, full disks and runs side by side."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from qpipe.errors import QpipeError
from qpipe.executor import delivery, preflight
from qpipe.executor.folder import JobFolder, new_job
from qpipe.executor.outputs import Listing
from qpipe.executor.stage_process import _check_unchanged
from qpipe.report.folder import foreign_files
from qpipe.support import hashing, quiet
from tests.hub import Hub
from tests.models import make_model
from tests.running import CALIBRATED, COMMAND, RTN, SMALL, Build, computed, hashes, plan_of, qpipe, report_of

STOPS = {
    "SIGKILL": (lambda pid: os.kill(pid, signal.SIGKILL), -9),
    "Ctrl-C": (lambda pid: os.killpg(pid, signal.SIGINT), 130),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """The words of a four-block build, and its folder after an undisturbed run."""
    folder = tmp_path_factory.mktemp("clean")
    words = [f"model={make_model(folder / 'm', num_hidden_layers=4)}", RTN, "until=export", "output=out"]
    qpipe(*words, cwd=folder, env={"QPIPE_CACHE": str(folder / "cache")})
    return words, folder / "out"


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def hooked(file, paused=""):
    """For the hook in tests/startup."""
    return {"STOP_AT": file, "PAUSED": paused}


def stop_at(file, words, how):
    process = subprocess.Popen(
        [*COMMAND, *words],
        env=os.environ | hooked(file, str(Path("paused").resolve())),
        start_new_session=True,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # ignored where tests run in the background
    )
    wait_for(lambda: Path("paused").exists() or process.poll() is not None)
    STOPS[how][0](process.pid)
    errors = process.communicate(timeout=60)[1]  # ends only when the stage's process has ended too
    Path("paused").rmdir()
    assert process.returncode == STOPS[how][1] and "Traceback" not in errors, errors
    return errors


@pytest.mark.parametrize("how", STOPS)
def test_a_run_stopped_in_every_stage_ends_with_the_same_bytes(clean, how):
    shutil.copytree(clean[1].parent / "cache/preflight", "cache/preflight")
    words, expected = [*clean[0], *SMALL, "until=benchmark"], clean[1]
    for file in ("out/manifest.json", "out/calibration.json", "block-0002.safetensors"):
        stop_at(file, words, how)
    finished = sorted(Path("cache/scratch").glob("quantize-*/out/[a-z]*"))
    assert [path.stem for path in finished] == ["block-0000", "block-0001", "embedding"]
    for path in finished:
        os.link(path, path.name)  # holds the inode
    assert "quantize: resuming, with 2 block(s) done" in stop_at("model/openvino_tokenizer.xml", words, how)
    assert list(Path("cache/scratch").glob("export-*/out/model/openvino_model.bin"))
    for file in ("out/verify.json", "out/benchmark.json"):
        stop_at(file, words, how)
    assert not Path("out").exists()
    stop_at("partial/model/openvino_model.xml", words, how)
    assert not Path("out/report.json").exists() and not Path("out/model").exists()
    qpipe(*words)
    assert (
        computed("out") == []
        and report_of("out")["verify"]["passed"]
        and hashes("out/model") == hashes(expected / "model")
    )
    assert all(Path(path.name).stat().st_nlink == 2 for path in finished)  # these very files went into the cache
    assert not list(Path("cache/jobs").iterdir())


def test_the_solver_resumes_at_its_block_after_sigkill(clean):
    shutil.copytree(clean[1].parent / "cache", "cache")
    words = [clean[0][0], *CALIBRATED, "quant.all_layers=true"]
    stop_at("block-0002.safetensors", [*words, "until=export", "output=out"], "SIGKILL")
    (finished,) = Path("cache/scratch").glob("quantize-*/out/block-0001.safetensors")
    os.link(finished, "held")
    qpipe(*words, "until=export", "output=out")
    assert Path("held").stat().st_nlink == 2
    assert hashes("out/model") == hashes(Build(clean[0][0][6:], *words[1:]).folder)


def test_a_disk_that_fills_in_a_stage_in_dvc_or_in_delivery(clean):
    shutil.copytree(clean[1].parent / "cache/preflight", "cache/preflight")
    words, expected = clean
    for file in ("dvc.lock", "block-0001.safetensors", "partial/model/openvino_model.bin"):
        assert "could not write to the disk" in qpipe(*words, status=1, env=hooked(file)).stderr
        assert not Path("out/model").exists() and not Path("out/report.json").exists()
    qpipe(*words)
    assert hashes("out/model") == hashes(expected / "model")


def test_a_dropped_download_is_finished_by_the_next_run(clean):
    shutil.copytree(clean[1].parent / "cache", "cache")
    hub, source = Hub(), Path(clean[0][0][6:])
    hub.publish("acme/tiny", {path.name: path.read_bytes() for path in source.iterdir()})
    env = {"HF_ENDPOINT": hub.address, "HF_HOME": str(Path("hub").resolve()), "HF_HUB_DISABLE_XET": "1"}
    hub.dropping, words = {"model.safetensors"}, ["model=acme/tiny", *clean[0][1:]]
    assert "cannot be fetched from the Hub" in qpipe(*words, status=2, env=env).stderr and not Path("out").exists()
    hub.dropping = set()
    qpipe(*words, env=env)
    hub.shutdown()
    assert computed("out") == [] and hashes("out/model") == hashes(clean[1] / "model")


def test_a_timing_has_the_machine_to_itself():
    def entered(kind, name):
        code = f"from qpipe.support import quiet\nwith quiet.{kind}():\n open('{name}', 'w')\n open(0).read()"
        return subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    work = entered("working", "work")
    wait_for(Path("work").exists)
    timing = entered("timing", "timing")
    assert "waiting until" in timing.stderr.readline()
    with quiet.working(briefly=True):  # a plan does not queue
        pass
    later = entered("working", "later")
    assert "another run is timing" in later.stderr.readline() and not Path("timing").exists()
    work.communicate("")
    wait_for(Path("timing").exists)
    assert not Path("later").exists()
    timing.communicate("")
    later.communicate("")
    assert Path("later").exists()


def test_only_the_thread_that_changes_the_variables_reads_them_or_starts_a_process(tiny, monkeypatch):
    """Python hands a new process the C library's list of variables, which a change on another thread can free."""
    threads = {"__init__": set(), "__getitem__": set()}

    def watch(kind, name):
        def watched(*given, **options):
            threads[name].add(threading.current_thread())
            return real(*given, **options)

        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, watched)

    plan = plan_of(tiny, "target=gguf", "quant=q8_0", RTN)
    watch(subprocess.Popen, "__init__")
    watch(type(os.environ), "__getitem__")
    with new_job() as job, preflight.started(plan, job):
        pass
    assert list(threads.values()) == [{threading.current_thread()}] * 2


def test_two_runs_at_once_compute_once(clean):
    words, expected = clean
    outputs = ("out", "out", "other")
    processes = [
        subprocess.Popen([*COMMAND, *words, f"output={name}"], stdout=subprocess.PIPE, text=True) for name in outputs
    ]
    shown = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert sum("quantize   cached" in text for text in shown) == 2
    assert hashes("out/model") == hashes("other/model") == hashes(expected / "model")


def test_a_write_that_fails_midway_names_the_disk(clean):
    words, expected = clean
    limit = (expected / "model/openvino_model.bin").stat().st_size - 1000
    done = qpipe(*words, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert f"could not write to the disk that holds {Path('cache').resolve()}" in done.stderr
    assert not Path("out").exists()
    qpipe(*words)
    assert hashes("out/model") == hashes(expected / "model")


@pytest.fixture
def exported(clean):
    """A job that holds another build than the one in ./out, and its report."""
    shutil.copytree(clean[1], "out")
    shutil.copytree(clean[1] / "model", "job/export/model")
    Path("job/export/model/openvino_model.bin").write_bytes(b"new weights")
    Listing(Path("job/export"), 1).write()
    return JobFolder(Path("job").resolve()), report_of("out") | {"name": "new"}


@pytest.mark.parametrize("step", range(10))
def test_delivery_cut_at_any_step_never_pairs_a_report_with_another_build(clean, exported, monkeypatch, step):
    output, done = Path("out").resolve(), []

    def cutting(real):
        def move(*arguments):
            if len(done) == step:
                raise KeyboardInterrupt
            done.append(real(*arguments))

        return move

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, cutting(getattr(os, name)))
        if step < 9:
            with pytest.raises(KeyboardInterrupt):
                delivery.deliver(*exported, output)
        else:
            delivery.deliver(*exported, output)
    if (output / "report.json").exists():
        build = Path("job/export/model") if report_of(output)["name"] == "new" else clean[1] / "model"
        assert hashes(output / "model") == hashes(build)
    assert foreign_files(output) == []
    delivery.deliver(*exported, output)
    assert hashes(output / "model") == hashes("job/export/model")
    assert sorted(os.listdir(output)) == ["README.md", "model", "report.html", "report.json"]  # noqa: PTH208


def test_no_two_builds_share_a_file(exported, monkeypatch):
    monkeypatch.setattr(delivery, "LINK_FROM_BYTES", 0)
    stored = Path("job/export/model/openvino_model.bin")
    os.link(stored, "the cache's name")
    for name in ("a", "b"):
        delivery.deliver(*exported, Path(name).resolve())
    assert [stored.samefile(f"{name}/model/{stored.name}") for name in "ab"] == [True, False]


def test_a_remembered_hash_is_dropped_when_the_file_changes(monkeypatch):
    monkeypatch.setattr(hashing, "REMEMBER_FROM_BYTES", 0)
    path = Path("weights")
    path.write_text("one")
    first, status = hashing.file_hash(path), path.stat()
    assert hashing.is_quick(path)
    time.sleep(0.05)
    path.write_text("two")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not hashing.is_quick(path) and hashing.file_hash(path) != first


def test_a_source_that_changes_during_a_stage_stores_nothing():
    path = Path("weights")
    path.write_text("one")
    facts = {"stamps": {str(path): hashing.stamp(path)}}
    Path("scratch").mkdir()
    _check_unchanged(facts, Path("scratch"))
    path.write_text("other")
    with pytest.raises(QpipeError, match="changed during the run"):
        _check_unchanged(facts, Path("scratch"))
    assert not Path("scratch").exists()
