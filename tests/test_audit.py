"""`qpipe verify` on builds that have no report, and the faults that KL on prose does not show."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader
from transformers import AutoModelForCausalLM

from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.cli.main import main
from qpipe.evaluate.scores import Scores
from qpipe.evaluate.torch_runners import logits_of
from qpipe.solver.calibration.samples import cut_samples
from qpipe.support import progress
from qpipe.targets.gguf.llama_cpp import find
from tests.models import EOS, TEMPLATE, edit_json, make_model, transformers_logits
from tests.packed_builds import WIDE
from tests.running import RTN, SMALL, Build, hashes, qpipe, report_of
from tests.test_sweeps import rows_of

YARN = {"rope_type": "yarn", "factor": 1.001, "original_max_position_embeddings": 256}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("models") / "source", **WIDE, rope_scaling=YARN)


def theirs(source, *words):
    return shutil.copytree(Build(source, RTN, *words).folder, "theirs")


def verified(build, source, status, *words):
    done = qpipe("verify", build, f"model={source}", *SMALL, "until=verify", "output=out", *words, status=status)
    return report_of("out")["verify"], done


def edit_gguf(old, new):
    file = Path("theirs/model.gguf")
    assert len(old) == len(new) and old in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old, new))


@pytest.mark.parametrize("target", ["openvino", "gguf", "compressed_tensors", "mlx"])
def test_a_sound_build_gets_the_verdict_that_it_got_when_it_was_made(source, target):
    build = Build(source, RTN, f"target={target}")
    expected, before = build.verify(), hashes(shutil.copytree(build.folder, "theirs"))
    qpipe("verify", "theirs", f"model={source}", *SMALL, "benchmark.time_source=true", "output=out")
    report = report_of("out")
    assert report["verify"]["kl"] == pytest.approx(expected["kl"], rel=2e-3) and hashes("theirs") == before
    assert (report["verify"]["grade"], report["verify"]["behaviour"]["faults"]) == (expected["grade"], [])
    timed = report["benchmark"]
    assert timed["source"]["size_bytes"] > 2 * report["size_bytes"] and timed["source"]["modes"]
    config = json.loads((source / "config.json").read_text())
    width = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    assert timed["memory"]["kv_cache_bytes"] == 256 * config["num_hidden_layers"] * 2 * width * 2
    assert expected["grade"] in Path("out/report.html").read_text("utf-8")


def test_llama_quantizes_file_has_the_kl_that_transformers_finds_in_it(tmp_path):
    source = make_model(tmp_path / "m", **WIDE)
    floats = Build(source, "target=gguf", "quant=none").folder / "model.gguf"
    subprocess.run([find("llama-quantize"), floats, "q8.gguf", "Q8_0"], check=True, capture_output=True)
    Path("text.txt").write_text(" ".join(f"word{number}" for number in range(70)))
    verdict, _ = verified("q8.gguf", source, 0, "verify.source=text.txt")
    widened, scores = AutoModelForCausalLM.from_pretrained(".", gguf_file="q8.gguf", dtype="float32"), Scores()
    for tokens in cut_samples([Path("text.txt")], load_tokenizer(source), 2, 64).tokens:
        scores.add(tokens, transformers_logits(source, tokens), logits_of(widened, tokens))
    assert verdict["kl"] == pytest.approx(scores.kl, rel=0.01) and verdict["runtime"].startswith("llama.cpp")


@pytest.mark.parametrize("target", ["openvino", "gptq", "mlx"])
def test_faults_in_a_folders_settings(source, target):
    build = Path(theirs(source, f"target={target}", "quant=int8"))
    edit_json(build / "generation_config.json", eos_token_id=EOS)
    (build / "chat_template.jinja").write_text(TEMPLATE.replace("<|end|>", ""))
    if target == "openvino":
        xml = build / "openvino_tokenizer.xml"
        xml.write_text(xml.read_text("utf-8").replace("}}&lt;|end|>", "}}"), "utf-8")
    edit_json(build / "config.json", **dict.fromkeys(("rope_scaling", "rope_parameters"), YARN | {"factor": 1.002}))
    verdict, done = verified("theirs", source, 3, "verify.max_kl=9")
    assert verdict["kl"] < 0.02 and verdict["grade"] == "broken" and len(verdict["behaviour"]["faults"]) == 3
    assert all(own in done.stderr for own in ("does not stop on <|end|>", "chat template", "factor is 1.002"))


def test_faults_in_a_gguf_files_keys(model):
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS}))
    edit_json(model / "config.json", rope_scaling=YARN)
    theirs(model, "target=gguf", "quant=q8_0")
    edit_gguf(b"}}<|end|>", b"}}<|eod|>")
    edit_gguf(b"</s>", b"</t>")  # llama.cpp knows that one by its text
    keys = GGUFReader("theirs/model.gguf", "r+").fields
    for key, value in (("tokenizer.ggml.eos_token_id", 0), ("llama.rope.scaling.factor", np.float32(1.002))):
        keys[key].parts[-1][0] = value
    verdict, done = verified("theirs/model.gguf", model, 3)
    assert verdict["kl"] < 0.02 and len(verdict["behaviour"]["faults"]) == 3
    assert all(own in done.stderr for own in ("does not stop on </s>", "chat template", "rope.scaling.factor is 1.00"))


def test_an_export_of_ours_that_loses_its_end_token_fails(source):
    build = Build(source, RTN, "target=compressed_tensors")
    edit_json(build.folder / "generation_config.json", eos_token_id=EOS)
    verdict = build.verify()
    assert verdict["fidelity"]["passed"] and verdict["quality"]["passed"] and not verdict["passed"]


def test_weights_alone_are_graded_with_a_warning_and_compared_from_their_report(source, capsys):
    for path in (
        *Path(theirs(source, "target=gptq", "quant=int8")).glob("tokenizer*"),
        Path("theirs/chat_template.jinja"),
    ):
        path.unlink()
    assert "no tokenizer files" in verified("theirs", source, 0)[1].stdout
    qpipe(f"model={source}", RTN, *SMALL, "until=verify", "output=ours")
    assert main(["compare", "."]) == 0 and "measuring" not in capsys.readouterr().out
    ranks = {name: (row["rank"], row["recommended"]) for name, row in rows_of("outputs/compare").items()}
    assert ranks["theirs"][0] == "1" and ranks["ours"][0] == "2"
    main(["compare", "ours", "verify.max_kl=0"])
    assert "measuring ours" in capsys.readouterr().out


def test_it_writes_over_nothing_but_its_own_reports(source, capsys):
    theirs(source)
    Path("mine").mkdir()
    Path("mine/report.json").write_text("{}")
    for words, expected in (
        ([], "add model="),
        ([f"model={source}", "output=theirs/audit"], "inside the build"),
        ([f"model={source}", "output=mine"], "would be overwritten"),
        ([f"model={source}", "quant=int8"], "does not take"),
    ):
        assert main(["verify", "theirs", *words]) == 2 and expected in capsys.readouterr().err


@pytest.mark.parametrize("target", ["openvino", "gguf", "awq"])
def test_a_cut_file_is_refused_before_the_source_is_looked_for(source, target, capsys):
    weights = max(Path(theirs(source, f"target={target}")).iterdir(), key=lambda own: own.stat().st_size)
    weights.write_bytes(weights.read_bytes()[:-100])
    assert main(["verify", "theirs", "model=./absent"]) == 2 and "truncated" in capsys.readouterr().err


def test_a_log_gets_lines_with_what_is_being_counted(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_A_LINE", 0.01)
    monkeypatch.setattr(progress, "_SECONDS_A_COUNT", 0)
    Path("cache").mkdir()
    seen = ""
    with progress.plain_lines():
        for item in progress.track(range(3), "counting"):
            while item == 2 and "counting: 2 of 3" not in seen:
                seen += capsys.readouterr().err
    assert seen.startswith("progress: ") and "\x1b" not in seen
