"""Runtimes by name: as a target, and in `qpipe setup`."""

import os
from pathlib import Path

import pytest

from tests.running import plan_of, qpipe, refused

FAKE_CONDA = """#!/bin/sh
echo "$@" > asked
while [ "$1" != --prefix ]; do shift; done
/bin/mkdir -p "$2/conda-meta" && /bin/ln -s {programs} "$2/bin"
"""


@pytest.mark.parametrize(
    ("name", "quant", "kind"),
    [("llama.cpp", "q8_0", "gguf"), ("lmstudio", "q8_0", "gguf"), ("sglang", "int4_sym", "compressed_tensors")],
)
def test_a_runtimes_name_leads_to_its_format(name, quant, kind, tiny):
    plan = plan_of(tiny, f"target={name}", f"quant={quant}")
    assert plan.settings.target.format == kind and plan.output.name == f"tiny-{quant}-{name}"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("vLLM", "vllm"),
        ("llamacpp", "llama.cpp"),
        ("lm-studio", "lmstudio"),
        ("olama", "ollama"),
        ("trt", "tensorrt_llm"),
    ],
)
def test_a_wrong_name_gets_a_hint(typed, meant, tiny):
    assert f"target={meant}?" in refused(tiny, f"target={typed}")


def test_setup_installs_once_where_verify_looks(tiny, tmp_path):
    programs = next(own for own in os.get_exec_path() if Path(own, "llama-results").exists())
    (tmp_path / "bin").mkdir()
    env = {"PATH": str(tmp_path / "bin"), "QPIPE_RUNTIMES": str(tmp_path / "runtimes")}
    plan = (f"model={tiny}", "target=llama.cpp", "quant=q8_0", "until=plan")
    assert "qpipe setup llama.cpp" in qpipe(*plan, env=env).stdout
    assert "no micromamba, mamba or conda" in qpipe("setup", "llama.cpp", env=env, status=2).stderr
    (conda := tmp_path / "bin" / "conda").write_text("#!/bin/sh\nexit 7\n")
    conda.chmod(0o755)
    assert "ended with status 7" in qpipe("setup", "llama.cpp", env=env, status=1).stderr
    conda.write_text(FAKE_CONDA.format(programs=programs))
    assert "llama.cpp is installed" in qpipe("setup", "llama.cpp", env=env).stdout
    assert "--override-channels --channel conda-forge" in Path("asked").read_text()
    assert "already installed" in qpipe("setup", "llama.cpp", env=env).stdout
    assert "qpipe setup" not in qpipe(*plan, env=env).stdout


def test_setup_keeps_a_folder_of_other_files_and_names_what_it_has(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "mine.txt").write_text("mine")
    env = {"PATH": "/nowhere", "QPIPE_RUNTIMES": str(tmp_path)}
    assert "holds other files" in qpipe("setup", "vllm", env=env, status=2).stderr
    assert "`qpipe setup llama.cpp`?" in qpipe("setup", "gguf", status=2).stderr
    assert "vLLM 0.35.0" in qpipe("setup", "vllm").stdout
