"""The wheel, and the main job from it on a real model."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import openvino_genai as genai
import pytest

from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.solver.calibration.samples import cut_samples
from qpipe.solver.calibration.sources import find_text
from qpipe.support.environment import NO_TELEMETRY
from qpipe.support.files import files_in
from qpipe.targets.openvino.tokenizer import write_tokenizer
from tests.running import ROOT, report_of


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel's files, built from a source archive of a copy of the project."""
    folder = tmp_path_factory.mktemp("package")
    for name in ("qpipe", "conf"):
        shutil.copytree(
            ROOT / name, folder / "source" / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "source"]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_has_every_file(installed):
    wanted = {*files_in(ROOT / "qpipe"), *(f"conf/{name}" for name in files_in(ROOT / "conf"))}
    assert {name for name in wanted if "__pycache__" not in name} <= set(files_in(installed / "qpipe"))
    assert sorted(path.name.partition("-")[0] for path in installed.iterdir()) == ["qpipe", "qpipe"]


@pytest.mark.parametrize("method", ["rtn", "auto"])
def test_the_main_job_on_a_real_model_from_the_wheel(installed, smollm2, method):
    code = f"import qpipe.cli.main as m; assert m.__file__.startswith({str(installed)!r}); raise SystemExit(m.main())"
    words = ["model=smollm2_135m", "quant=int4_sym", "target=openvino", "verify.samples=2", "benchmark.runs=1"]
    solved = ["calib.samples=2", "calib.seq_len=256", "quant.solver.search=false"]
    words += [
        "verify.seq_len=128",
        "benchmark.new_tokens=4",
        "benchmark.time_source=false",
        "verify.long_prompt=0",
        "verify.answer_tokens=8",
        f"quant.method={method}",
        *(solved if method == "auto" else []),
    ]
    subprocess.run([sys.executable, "-c", code, *words], env=os.environ | {"PYTHONPATH": str(installed)}, check=True)
    report = report_of("outputs/smollm2_135m-int4_sym-openvino")
    assert report["verify"]["passed"] and report["verify"]["top1"] > 0.5
    assert report["files"]["openvino_model.bin"]["bytes"] <= 85_001_925  # optimum-cli's, with the same settings


def test_the_default_corpus_fills_the_largest_default(smollm2):
    windows = cut_samples(find_text("", "default", "calibration").fetch(), load_tokenizer(smollm2.folder), 128, 512)
    assert windows.facts["tokens"] == 65_536


def test_digits_are_split_as_the_tokenizers_file_says(smollm2):
    text, tokenizer = "def f():\n    return   12\n        3", load_tokenizer(smollm2.folder)
    write_tokenizer(tokenizer, Path.cwd())
    converted = genai.Tokenizer(Path.cwd()).encode(text).input_ids.data[0].tolist()
    assert tokenizer.encode(text) == converted == [1604, 275, 3734, 472, 1003, 333, 33, 34, 466, 35]


def test_importing_the_target_turns_telemetry_off():
    env = {name: value for name, value in os.environ.items() if name not in {*NO_TELEMETRY, "CI"}}
    code = """
import sys
def no_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(event)
sys.addaudithook(no_network)
import qpipe.targets.openvino, os
assert "openvino" not in sys.modules and os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"
import qpipe.targets.openvino.nncf_run, openvino_telemetry, nncf.telemetry, dvc.analytics
assert not openvino_telemetry.Telemetry().consent and not dvc.analytics.is_enabled()
assert type(nncf.telemetry.telemetry).__name__ != "NNCFTelemetry"
"""
    subprocess.run([sys.executable, "-c", code], env=env | {"HOME": str(Path.cwd())}, check=True)


def test_the_export_of_compressed_tensors_gptq_and_awq_imports_no_torch():
    """That import takes longer than the whole export of a small model."""
    writers = (f"qpipe.targets.{own}.writer" for own in ("compressed_tensors", "gptq", "awq"))
    modules = ", ".join(["sys", "qpipe.stages.export", *writers])
    subprocess.run([sys.executable, "-c", f"import {modules}; assert 'torch' not in sys.modules"], check=True)


def test_what_only_linux_has_is_in_one_module():
    marks = re.compile(
        r"/proc/|/sys/|sched_getaffinity|ru_maxrss|RWF_|GLIBC_|sys\.platform|prctl|posix_fadvise|O_TMPFILE"
    )
    found = [path.name for path in (ROOT / "qpipe").rglob("*.py") if marks.search(path.read_text("utf-8"))]
    assert found == ["machine.py"]
