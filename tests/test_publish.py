"""`qpipe publish`, to a folder and to a stand-in Hub."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard

from qpipe.targets.ollama import server as ollama
from qpipe.targets.vllm import environment as vllm
from tests.gguf_builds import WIDE
from tests.hub import TOKEN, files_of
from tests.models import edit_json, make_model
from tests.running import CALIBRATED, RTN, SMALL, hashes, qpipe, report_of
from tests.test_adapters import adapted
from tests.vllm_runs import PREPARING

CARD = b"---\nlicense: other\nlicense_name: acme-1\nlanguage: [en, no]\n---\n# Tiny\n"
LICENCES = {"README.md": CARD, "LICENSE.txt": b"Do good.", "USE_POLICY.md": b"Really."}
LOGIN = {"HF_TOKEN": TOKEN}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("models") / "wide", **WIDE, num_hidden_layers=1)


@pytest.fixture
def source(hub, wide):
    """On the Hub, with a licence."""
    hub.publish("acme/tiny", files_of(wide) | LICENCES)
    return "model=acme/tiny"


def build(*words, output="out", until="verify", status=0):
    qpipe(*words, *SMALL, f"until={until}", f"output={output}", status=status)


def front_of(folder):
    return yaml.safe_load((Path(folder) / "README.md").read_text().split("---\n")[1])


def blocks_of(folder):
    return re.findall(r"^```(\w+)\n(.*?)\n```", (Path(folder) / "README.md").read_text(), re.MULTILINE | re.DOTALL)


def on_hub(hub, repository):
    return hub.commits[repository, "main"][1]


def test_the_card_has_the_lineage_the_scores_and_a_command_that_rebuilds(source, hub, tmp_path):
    build(source, "quant=int4_asym", "quant.group_size=32", RTN, "target=compressed_tensors")
    before = hashes("out")
    qpipe("publish", "out", "me/tiny-int4", "--to", "repo")
    assert hashes("out") == before
    assert set(hashes("repo")) == {*hashes("out/model"), *LICENCES}
    front, text = front_of("repo"), Path("repo/README.md").read_text()
    assert (front["license"], front["license_name"], front["language"]) == ("other", "acme-1", ["en", "no"])
    assert (front["base_model"], front["base_model_relation"]) == ("acme/tiny", "quantized")
    scores = {own.metric_type: own.metric_value for own in ModelCard(text).data.eval_results}
    assert scores["kl"] == report_of("out")["verify"]["kl"]
    assert "| vLLM | yes" in text and str(tmp_path) not in text
    command = shlex.split(blocks_of("repo")[-1][1])
    assert f"model.revision={hub.commits['acme/tiny', 'main'][0]}" in command
    qpipe(*command[1:], "until=export", "output=again", env={"QPIPE_CACHE": str(tmp_path / "other")})
    assert hashes("again/model") == hashes("out/model")


def run_snippet(language, code, variables):
    programs = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
    if "vllm" in code:
        command = [vllm.find().python, "-I", "-c", PREPARING + code]
        variables = vllm.variables(1) | {"HF_HUB_OFFLINE": "0"}
    Path("user").mkdir()
    options = {"cwd": "user", "env": os.environ | variables | programs, "stdin": subprocess.DEVNULL, "timeout": 600}
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(
    ("target", "quant", "imported"),
    [
        ("openvino", "int8", "openvino_genai"),
        ("gguf", "q8_0", "llama-completion"),
        ("ollama", "q8_0", "ollama run"),
        ("gptq", "int4_sym", "AutoModelForCausalLM"),
        ("awq", "int4_asym", "AutoModelForCausalLM"),
        ("compressed_tensors", "nvfp4a16", "AutoModelForCausalLM"),
        ("mlx", "int4_asym", "mlx_lm"),
        ("vllm", "int4_sym", "vllm"),
    ],
)
def test_each_cards_snippet_runs_on_what_was_published(target, quant, imported, source, hub, tmp_path):
    build(source, f"target={target}", f"quant={quant}", RTN)
    qpipe("publish", "out", "me/built", "--to", "repo")
    qpipe("publish", "out", "me/built", env=LOGIN)
    assert on_hub(hub, "me/built") == files_of(Path("repo"))
    language, code = blocks_of("repo")[0]
    assert imported in code
    if target != "ollama":
        assert run_snippet(language, code, {}).strip()
        return
    with ollama.serving(tmp_path) as server:  # a random model never ends its answer
        limited = re.sub(r"ollama create .* -f (\S+)", r"echo PARAMETER num_predict 40 >> \1\n\g<0>", code)
        assert run_snippet(language, limited, {"OLLAMA_HOST": server.environment["OLLAMA_HOST"]}).strip()


def test_a_sweeps_ggufs_are_one_repository_and_a_broken_upload_resumes(source, hub):
    sweep = ("-m", source, "target=gguf", "quant=q8_0,q4_k_m,q2_k", RTN, "verify.max_kl=0.2", *SMALL, "until=verify")
    qpipe(*sweep, "output=sweep", status=3)
    hub.room = 1
    assert "run the same command again" in qpipe("publish", "sweep", "me/Tiny-GGUF", env=LOGIN, status=1).stderr
    assert on_hub(hub, "me/Tiny-GGUF") == {}
    hub.room = None
    assert "q2_k-gguf is left out: it failed" in qpipe("publish", "sweep", "me/Tiny-GGUF", env=LOGIN).stdout
    assert set(on_hub(hub, "me/Tiny-GGUF")) == {"Tiny-Q8_0.gguf", "Tiny-Q4_K_M.gguf", *LICENCES}
    assert len(hub.uploads) == 2


def test_what_must_not_be_published_or_written_over(source, hub):
    build(source, "quant=int4_sym", RTN, "target=compressed_tensors", "verify.max_kl=0", output="bad", status=3)
    build(source, "quant=int4_sym", RTN, "target=compressed_tensors", until="export")

    def refusal(*words, env=LOGIN):
        return qpipe("publish", *words, env=env, status=2).stderr

    assert "failed verification" in refusal("bad", "me/bad") and ("me/bad", "main") not in hub.commits
    assert "needs a login" in refusal("out", "me/tiny", env={})
    assert "does not let this login write" in refusal("out", "me/tiny", env={"HF_TOKEN": "another"})
    assert "is not a repository's name" in refusal("out", "tiny")
    assert "holds other files" in refusal("out", "me/tiny", "--to", "bad")
    before = on_hub(hub, "acme/tiny")
    assert "--replace" in refusal("out", "acme/tiny") and on_hub(hub, "acme/tiny") == before
    assert "has not been verified" in qpipe("publish", "out", "me/tiny", "--private", env=LOGIN).stdout
    assert hub.private == {"me/tiny"} and b"| Verification | not run |" in on_hub(hub, "me/tiny")["README.md"]
    hub.publish("me/old", {"old.bin": b"1"})
    assert "is public" in refusal("out", "me/old", "--private", "--replace")
    qpipe("publish", "out", "me/old", "--replace", env=LOGIN)
    assert set(on_hub(hub, "me/old")) == set(on_hub(hub, "me/tiny"))
    edit_json(Path("out/model/config.json"), vocab_size=1)
    assert "config.json changed" in refusal("out", "me/tiny")


def test_no_path_or_token_leaves_this_machine(wide, tmp_path):
    model, text = shutil.copytree(wide, tmp_path / "my model"), tmp_path / "my notes.txt"
    text.write_text(" ".join(f"line {number} of my notes" for number in range(900)))
    edit_json(model / "config.json", _name_or_path=str(tmp_path / "runs" / "7"))
    texts = (f"calib.source='{text}'", f"verify.source='{text}'", *CALIBRATED)
    build(f"model='{model}'", "target=compressed_tensors", "quant.method=gptq", *texts)
    assert "names no base model" in qpipe("publish", "out", "me/tiny", "--to", "repo").stdout
    assert not any(tmp_path.name.encode() in own or b"my notes" in own for own in files_of(Path("repo")).values())
    assert "calib.source=CALIBRATION_TEXT" in blocks_of("repo")[-1][1] and "base_model" not in front_of("repo")
    (model / "LICENSE").write_text("hf_" + "a1" * 17)
    assert "LICENSE holds an access token" in qpipe("publish", "out", "me/tiny", "--to", "new", status=2).stderr


@pytest.mark.parametrize(
    ("is_on_hub", "lineage"), [(True, ("acme/tuned", "quantized")), (False, ("acme/base", "finetune"))]
)
def test_an_adapters_card_names_what_it_is_made_from(is_on_hub, lineage, hub, tmp_path):
    _, adapter = adapted(tmp_path, "llama")
    base = Path(yaml.safe_load((adapter / "adapter_config.json").read_text())["base_model_name_or_path"])
    hub.publish("acme/base", files_of(base) | LICENCES)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="acme/base")
    hub.publish("acme/tuned", files_of(adapter))
    build(f"model={'acme/tuned' if is_on_hub else adapter}", "quant=int8", "target=compressed_tensors", until="export")
    qpipe("publish", "out", "me/tuned", "--to", "repo")
    front = front_of("repo")
    assert (front["base_model"], front["base_model_relation"]) == lineage
    assert front["license_name"] == "acme-1" and Path("repo/LICENSE.txt").read_bytes() == b"Do good."
