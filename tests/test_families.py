"""Every family against transformers: unquantized, and through each kind of method."""

import re
from functools import partial

import openvino as ov
import pytest

from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.config.catalog import Catalog
from qpipe.evaluate.reference import dequantized_reference
from qpipe.evaluate.scores import Scores
from qpipe.report.solver import solver_notes
from qpipe.solver.calibration.samples import cut_samples
from tests.families import FAMILIES, logits_of, new_model, saved
from tests.logits import TOKENS, assert_generates, assert_reads_as, assert_streams, smoothed
from tests.models import read_tensors
from tests.running import CALIBRATED, RTN, W8A8, Build, failed_checks, hashes, plan_of, qpipe, refused

WIRINGS = ("gemma3_text", "phi3", "gpt2", "gpt_neox", "codegen", "opt", "bloom", "falcon", "mixtral")
BUDGET = ("quant.bits_per_weight=12", *CALIBRATED)
TEXT = ("calib.samples=16", "calib.seq_len=128")


@pytest.mark.parametrize("case", FAMILIES)
def test_logits_and_tokens_are_transformers_own(case, tmp_path):
    model = new_model(case)
    build = assert_reads_as(saved(model, tmp_path / "m"), logits_of(model, TOKENS))
    assert_generates(build, partial(logits_of, model), ("sdpa",) if case == "gemma2" else ("sdpa", "paged"))
    verdict = build.verify()
    assert verdict["passed"], failed_checks(verdict)
    assert verdict["fidelity"]["checks"][0]["name"] == "mapping"
    assert not [note for note in build.plan.notes if "does not read" in note]


def kl(build, model):
    scores, texts = Scores(), build.plan.scoring.source.fetch()
    tokens = cut_samples(texts, load_tokenizer(build.plan.source.folder), 4, 128).tokens
    reference = dequantized_reference(build.model, tokens, round_activations=False)
    for number, own in enumerate(tokens):
        scores.add(own, logits_of(model, own), reference.logits(number))
    return scores.kl


@pytest.mark.parametrize("case", WIRINGS)
def test_the_solver_beats_plain_rounding(case, tmp_path):
    model = new_model(case)
    folder, words = saved(model, tmp_path / "m"), ("quant.group_size=32", "quant.all_layers=true")
    plain, solved = Build(folder, *words, RTN, until="quantize"), Build(folder, *words, *TEXT, until="quantize")
    assert kl(solved, model) < 0.75 * kl(plain, model)
    assert any(layer["balanced"] for layer in solved.model.layers.values())


@pytest.mark.parametrize("case", [*WIRINGS, "qwen3", "gpt_bigcode", "falcon 40b", "qwen3_moe"])
def test_folded_scales_leave_the_logits_alone(case, tmp_path):
    model = new_model(case)
    build = Build(saved(model, tmp_path / "m"), *W8A8, until="quantize")
    source, changed = build.model.source, smoothed(build, 0.7)
    assert {source.spec.block(1)[role].weight for role in ("attention_norm", "attention_out")} < set(changed)
    floats = source.floats
    source.floats = lambda name, rows=slice(None): changed[name][rows].copy() if name in changed else floats(name, rows)
    assert_streams(build, logits_of(model, TOKENS), source)


@pytest.mark.parametrize(
    ("case", "words"), [("gemma2", W8A8), ("gptj", W8A8), ("gpt2", BUDGET), ("bloom", BUDGET), ("qwen3_moe", BUDGET)]
)
def test_other_recipes_verify(case, words, tmp_path):
    verdict = Build(saved(new_model(case), tmp_path / "m"), *words).verify()
    assert verdict["passed"], failed_checks(verdict)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("gpt2", W8A8),
        ("gptj", ("quant.nncf.awq=true", "quant.nncf.scale_estimation=true", *CALIBRATED)),
        ("mixtral", ()),
    ],
)
def test_nncf_runs_on_other_families(case, words, tmp_path):
    folder = saved(new_model(case), tmp_path / "m")
    verdict, plain = Build(folder, "quant.method=nncf", *words).verify(), Build(folder, RTN).verify()
    assert verdict["passed"] and verdict["kl"] < 1.3 * plain["kl"], failed_checks(verdict)


@pytest.mark.parametrize("words", [CALIBRATED, W8A8], ids=["solver", "w8a8"])
def test_an_expert_that_gets_no_token_is_quantized_and_reported(words, tmp_path):
    model = new_model("mixtral", num_experts_per_tok=1)
    router = model.model.layers[1].mlp.gate.weight.data
    router[1], router[3] = -router[0], 0  # one of two opposite scores is always above zero
    build = Build(saved(model, tmp_path / "m"), *words)
    layers, idle = build.model.layers, "model.layers.1.block_sparse_moe.experts.3"
    assert {name for name, layer in layers.items() if "unreached" in layer.get("met", ())} == {
        f"{idle}.w{number}" for number in (1, 2, 3)
    }
    assert layers[f"{idle}.w2"]["grid"] == layers[f"{idle[:-1]}0.w2"]["grid"]
    assert "never picked their expert" in solver_notes(layers)[0]
    assert not any(name.endswith(".gate") for name in layers)
    assert build.verify()["passed"]


def test_a_model_that_bf16_ruins_passes_with_the_setting_that_it_needs(tmp_path):
    model = new_model("gpt_neox")
    for layer in model.gpt_neox.layers:  # as in Pythia: huge keys, whose common part cancels in the softmax
        layer.attention.query_key_value.weight.data *= 2
        layer.attention.query_key_value.bias.data.view(4, 3, 16)[:, 1, 4:] += 600
    verdict = Build(saved(model, tmp_path / "m"), "quant=none").verify()
    assert verdict["passed"], failed_checks(verdict)
    is_narrow = ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") != ov.Type.f32
    assert ("required_properties" in verdict) == is_narrow == ("INFERENCE_PRECISION_HINT" in str(verdict["notes"]))


def test_stacked_experts_and_threads_give_the_same_bytes(tmp_path):
    model = new_model("mixtral")
    folders = saved(model, tmp_path / "apart"), saved(model, tmp_path / "stacked", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in read_tensors(folders[1])
    builds = [Build(own, *CALIBRATED, f"threads={n}", until="quantize") for n, own in enumerate(folders, 1)]
    assert hashes(builds[0].root / "quantize") == hashes(builds[1].root / "quantize")


def test_the_plan_says_what_a_runtime_or_a_mapping_cannot_do(tmp_path):
    assert any("SDPA mode only" in note for note in plan_of(saved(new_model("gemma2"), tmp_path / "g")).notes)
    mixture = saved(new_model("mixtral"), tmp_path / "m")
    assert "static shapes" in refused(mixture, "target.device=npu")
    assert "through experts" in refused(mixture, "quant.method=nncf", "quant.nncf.awq=true")
    late = saved(new_model("opt", do_layer_norm_before=False), tmp_path / "o")
    assert "do_layer_norm_before=False: norms after the residual sums" in refused(late, "target=tensorrt_llm")


def test_list_is_computed_from_the_mappings(tmp_path):
    (tmp_path / "conf" / "arch").mkdir(parents=True)
    (tmp_path / "conf" / "arch" / "acme.yaml").write_text("defaults: [gemma2, _self_]\nmodel_types: [acme_lm]\n")
    shown = qpipe("list", "--config-dir", "conf").stdout
    head, *table = [re.split(r"  +", line.strip()) for line in shown.splitlines() if line.startswith(" ")]
    rows = {cells[0]: dict(zip(head[2:], cells[2:], strict=True)) for cells in table}
    assert {mapping.name for mapping in Catalog().mappings()} < set(rows)
    taken = dict.fromkeys(["awq", "compressed_tensors", "gguf", "gptq", "mlx", "ollama", "openvino", "vllm"], "all")
    assert rows["acme"] == taken | {"tensorrt_llm": "-"}
    assert rows["starcoder2"] == taken | {"mlx": "-", "tensorrt_llm": "all"}
    assert {name for name, cells in rows.items() if cells["gguf"] == "-"} == {"opt", "gptj", "codegen", "moss"}
    assert (
        "all recipes for openvino: int4_asym, int4_awq, int4_sym, int8, mxfp4, none, nvfp4a16, w8a8_smoothquant"
        in shown
    )
    assert re.search("^q4_k_m +GGUF, the usual choice", shown, re.MULTILINE)
    assert "acme, gemma2 on openvino: GenAI's paged mode cannot" in shown
    on_npu = qpipe("list", "target.device=npu").stdout
    assert "all recipes for openvino: int4_awq, int4_sym, int8, none" in on_npu
    assert "mixtral, qwen3_moe on openvino: NPUs" in on_npu
