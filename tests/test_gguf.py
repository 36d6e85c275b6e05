"""GGUF builds: recipes, methods, splits and faults, in llama.cpp."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from gguf import GGUFReader

from qpipe.evaluate.reference import dequantized_reference
from qpipe.evaluate.scores import deviation
from qpipe.targets.gguf import llama_cpp
from qpipe.targets.gguf.imatrix import read_imatrix
from qpipe.targets.gguf.parity import try_tokenizer
from tests.families import new_model, saved
from tests.gguf_builds import WIDE, file_of, gguf, types_of
from tests.models import END, EOS, edit_json, edit_tensors, make_model
from tests.running import CALIBRATED, ROOT, RTN, SMALL, failed_checks, hashes, plan_of, qpipe, refused, report_of

RECIPES = ("q8_0", "q4_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_m", "q2_k", "iq4_nl")
RECIPES += ("q3_k_s", "q3_k_l", "iq4_xs", "iq3_m", "iq3_xxs", "iq2_m")
TEXT = ("calib.samples=16", "calib.seq_len=128")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Rows of whole k-quant blocks."""
    return make_model(tmp_path_factory.mktemp("models") / "wide", shards=True, num_hidden_layers=3, **WIDE)


@pytest.fixture(scope="module")
def floats(wide, tmp_path_factory):
    return file_of(gguf(wide, "quant=none", parent=tmp_path_factory.mktemp("floats")))


@pytest.fixture(scope="module")
def matrix(wide, tmp_path_factory):
    """llama-quantize makes its smallest mixes only with one."""
    words = ("quant=q8_0", "quant.method=imatrix", "target.save_imatrix=true", *CALIBRATED)
    return gguf(wide, *words, parent=tmp_path_factory.mktemp("matrix")).folder / "imatrix.gguf"


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_runs_and_has_llama_quantizes_types(recipe, wide, floats, matrix):
    build = gguf(wide, f"quant={recipe}", RTN)
    found = llama_cpp.logits(file_of(build), "The old mill stands by the river.", 64, 1, build.root)
    assert deviation(dequantized_reference(build.model, found[0][None], False).logits(0), found[1]) < 0.15
    guided = ["--imatrix", matrix] if recipe in RECIPES[-4:] else []
    subprocess.run(["llama-quantize", *guided, floats, "theirs.gguf", recipe, "1"], check=True, capture_output=True)
    ours, theirs = (GGUFReader(path) for path in (file_of(build), "theirs.gguf"))
    assert types_of(build) == {tensor.name: tensor.tensor_type.name for tensor in theirs.tensors}
    assert ours.fields["general.file_type"].contents() == theirs.fields["general.file_type"].contents()


@pytest.mark.parametrize("recipe", ["q2_k", "iq3_xxs"])
def test_the_solver_is_the_default_and_the_best(wide, recipe):
    builds = [gguf(wide, f"quant={recipe}", *words) for words in (TEXT, (*TEXT, "quant.method=imatrix"), (RTN,))]
    verdicts = [build.verify() for build in builds]
    assert builds[0].plan.method_name == "corrected" and all(verdict["passed"] for verdict in verdicts)
    assert verdicts[0]["kl"] < 0.7 * min(verdict["kl"] for verdict in verdicts[1:])
    assert hashes(gguf(wide, f"quant={recipe}", *TEXT, "threads=3").folder) == hashes(builds[0].folder)


@pytest.mark.parametrize("case", ["mixtral", "gpt_neox", "falcon 40b"])
def test_blocks_move_with_their_rows_and_experts(case, tmp_path):
    folder = saved(new_model(case, **({"sliding_window": None} if case == "mixtral" else {})), tmp_path / "m")
    verdict = gguf(folder, "quant=q4_0", *CALIBRATED).verify()
    assert verdict["passed"], failed_checks(verdict)


def test_narrow_rows_fall_back_and_the_plan_says_so(tmp_path):
    model = make_model(tmp_path / "m", hidden_size=320, intermediate_size=80)
    shown = qpipe(f"model={model}", "target=gguf", "quant=q4_k_m", "until=plan").stdout
    assert "from q4_k to q5_0" in shown and "from q6_k to q8_0" in shown and "float: every down_proj" in shown
    build = gguf(model, "quant=q4_k_m", RTN)
    assert [types_of(build)[f"blk.0.{name}.weight"] for name in ("attn_q", "ffn_down")] == ["Q5_0", "BF16"]
    assert build.verify()["passed"]


def test_a_uniform_recipe_is_stored_exactly(wide):
    build = gguf(wide, "quant=int4_sym", *CALIBRATED)
    assert "int4 sym g128 as q4_0" in " ".join(build.plan.notes) and build.verify()["passed"]
    back = gguf(file_of(build), "quant=none", until="load").stage("load").model()
    assert np.array_equal(
        back.floats("blk.1.ffn_down.weight"), build.model.floats("model.layers.1.mlp.down_proj.weight")
    )


def test_a_budget_mixes_block_types_within_its_size(wide):
    uniform = gguf(wide, "quant=q3_k_m", *TEXT)
    limit = file_of(uniform).stat().st_size + 70_000
    build = gguf(wide, f"quant.max_size={limit}", *TEXT)
    assert 0.93 * limit < file_of(build).stat().st_size <= limit and len(set(types_of(build).values())) > 3
    verdict = build.verify()
    assert verdict["passed"] and verdict["kl"] < uniform.verify()["kl"]


def test_importance_matrices_pass_both_ways(wide, floats):
    ours = gguf(
        wide, "quant=q3_k_m", "quant.method=imatrix", "target.save_imatrix=true", f"calib.source={ROOT / 'LICENSE'}"
    )
    written, info, names = ours.folder / "imatrix.gguf", ours.plan.info, set(ours.plan.formats)
    used = subprocess.run(["llama-quantize", "--imatrix", written, floats, "q.gguf", "q3_k_m"], capture_output=True)
    assert used.returncode == 0 and b"21 importance matrix entries" in used.stdout + used.stderr
    read_back = gguf(wide, "quant=q3_k_m", f"quant.imatrix={written}")
    assert read_back.plan.calibration is None and read_back.verify()["passed"]
    mine = read_imatrix(written, info, names)
    for name, form in (("theirs.gguf", "gguf"), ("theirs.dat", "dat")):
        llama_cpp.run(
            "llama-imatrix",
            floats,
            "-f",
            ROOT / "LICENSE",
            "-c",
            256,
            "--chunks",
            16,
            "-t",
            1,
            "-o",
            Path(name),
            "--output-format",
            form,
        )
        theirs = read_imatrix(Path(name), info, names)
        assert theirs.keys() == mine.keys()
        misses = [np.median(np.abs(theirs[key] / mine[key] - 1)) for key in mine]  # they are from other windows
        assert max(misses) < 0.3 and np.median(misses) < 0.05
    deeper = make_model(Path("deeper"), num_hidden_layers=4, **WIDE)
    assert "blk.3.attn_q is absent" in refused(deeper, "target=gguf", "quant=q2_k", f"quant.imatrix={written}")
    assert "not an importance matrix" in refused(wide, "target=gguf", "quant=q2_k", f"quant.imatrix={ROOT / 'LICENSE'}")


def test_the_command_writes_splits_that_load_and_come_back(wide):
    words = ("target=gguf", "quant=q4_k_m", RTN, *SMALL)
    qpipe(f"model={wide}", *words, "target.split_size=450kB", "output=out")
    report, parts = report_of("out"), sorted(Path("out/model").iterdir())
    assert report["verify"]["passed"] and report["benchmark"]["modes"]["default"]["tokens_per_second"] > 0
    assert len(parts) == 3 and all(part.stat().st_size <= 450_000 for part in parts)
    assert gguf(parts[1], "quant=q8_0", RTN).verify()["passed"]


def test_planted_faults_fail_verification(wide):
    build = gguf(wide, "quant=q4_k_m", RTN)
    whole = file_of(build).read_bytes()

    def faults(change):
        file_of(build).write_bytes(whole)
        change(GGUFReader(file_of(build), "r+"))
        return set(failed_checks(build.verify()))

    def swap_rows(reader):
        rows = next(tensor.data for tensor in reader.tensors if tensor.name == "blk.1.attn_k.weight")
        rows[:] = rows.reshape(-1, 2, rows.shape[1])[:, ::-1].reshape(rows.shape).copy()

    def setting(key, value):
        return lambda reader: reader.fields[key].parts[-1].fill(value)

    assert "logits" in faults(swap_rows)
    assert "logits" in faults(setting("llama.rope.freq_base", 5000))
    assert "tokenizer" in faults(setting("tokenizer.ggml.add_bos_token", False))
    assert "llama.cpp" in faults(setting("llama.block_count", 4))


def test_ends_padding_and_template_carry_over(tiny):
    fields = GGUFReader(file_of(gguf(tiny, "quant=none"))).fields
    assert {fields[f"tokenizer.ggml.{key}_token_id"].contents() for key in ("eos", "eot")} == {EOS, END}
    assert fields["tokenizer.ggml.tokens"].contents()[-1] == "[PAD271]"
    assert fields["tokenizer.chat_template"].contents() == (tiny / "chat_template.jinja").read_text()


def test_an_unknown_pre_tokenizer_is_refused(model):
    own = json.loads((model / "tokenizer.json").read_text("utf-8"))["pre_tokenizer"]
    split = {"type": "Split", "pattern": {"Regex": "[aeiou]+"}, "behavior": "Isolated", "invert": False}
    edit_json(model / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": [split, own]})
    assert "no pre-tokenizer that splits text as this one does" in refused(model, "target=gguf")


def test_a_sentencepiece_model_in_and_out(tmp_path):
    model = make_model(tmp_path / "m", vocab_size=700)
    for name in ("tokenizer.json", "generation_config.json", "chat_template.jinja"):
        (model / name).unlink()
    edit_json(model / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "LICENSE",
        model_prefix=model / "tokenizer",
        vocab_size=700,
        model_type="bpe",
        byte_fallback=True,
        **options,
    )
    try_tokenizer(model)
    build = gguf(model, "quant=q8_0", RTN)
    for verdict in (build.verify(), gguf(file_of(build), "quant=none").verify()):
        assert verdict["passed"], failed_checks(verdict)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("quant=int4_asym", "no GGUF type holds the zero points"),
        ("quant=w8a8_smoothquant", "no place for the ranges"),
        ("quant.group_size=16", "multiple of 32"),
        ("quant=q4_k_m quant.group_size=32", "quant.group_size cannot apply"),
        ("quant=q4_k_m quant.mix.down=q9_k", "is not one of"),
        ("quant=q4_k_m quant.mix.dawn=q6_k", "quant.mix.dawn is not a role"),
        ("quant=q4_k_m target.split_size=1kB", "no tensor spans two files"),
        ("target.split_size=big", "is not a size"),
        ("target.save_imatrix=true", "no matrix to write"),
        ("target.device=npu", "is not one of: cpu, gpu"),
        ("target.device=cuda", "target.device=gpu"),
    ],
)
def test_refusals(tiny, words, cause):
    assert cause in refused(tiny, "target=gguf", *words.split())


def test_a_role_that_the_model_lacks_is_noted(tiny, tmp_path):
    for source, is_noted in ((tiny, False), (make_model(tmp_path / "m", tie_word_embeddings=True), True)):
        notes = plan_of(source, "target=gguf", "quant=q4_0", "quant.mix.embedding=q8_0", "until=export").notes
        assert any("quant.mix.embedding does not apply" in note for note in notes) == is_noted


def test_other_targets_refuse_what_is_ggufs(tiny):
    assert "set target=gguf" in refused(tiny, "quant=q4_k_m")
    assert "an option of target=gguf" in refused(tiny, "target.split_size=1GB")


def test_without_llama_cpp_the_plan_says_how_to_get_it(tiny, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath if not shutil.which("llama-results", path=os.defpath) else "")
    assert "conda-forge's llama.cpp package" in refused(tiny, "target=gguf")
    assert "conda-forge's llama.cpp package" in " ".join(gguf(tiny, RTN).plan.notes)


def test_huge_blocks_are_rounded_without_data_by_default(tiny, monkeypatch):
    monkeypatch.setattr("qpipe.plan.recipe._LARGEST_SOLVED", 1000)
    assert plan_of(tiny, "target=gguf", "quant=q2_k").method_name == "rtn"
    assert plan_of(tiny, "target=gguf", "quant=q2_k", "quant.method=corrected").method_name == "corrected"


def test_without_data_the_head_is_finest_where_the_final_norm_is_largest(model):
    edit_tensors(model, lambda tensors: tensors["model.norm.weight"][::32].mul_(30))
    built = gguf(model, "quant=q4_0", "quant.mix.head=q4_0", RTN, until="quantize").model
    errors = np.square(built.floats("lm_head.weight") - built.source.floats("lm_head.weight")).mean(0)
    assert errors[::32].mean() < 0.3 * errors.mean()


def test_a_nan_is_refused_by_name(model):
    edit_tensors(model, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][3, 5].fill_(float("nan")))
    with pytest.raises(Exception, match=r"NaN or infinite values in model\.layers\.1\.mlp\.up_proj"):
        gguf(model, "quant=q4_0", RTN)
