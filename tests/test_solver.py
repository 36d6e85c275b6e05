"""The calibrated methods on whole models."""

from pathlib import Path

import numpy as np
import pytest
import torch

from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.evaluate.reference import dequantized_reference
from qpipe.model import spilling
from qpipe.report.solver import CONDITIONS, solver_notes
from qpipe.solver import blocks, costs, driver, workers
from qpipe.support import gpu
from tests.families import new_model, saved
from tests.models import edit_tensors, make_model, transformers_logits
from tests.running import Build, failed_checks, hashes, plan_of, qpipe, refused, report_of

TEXT = ("calib.samples=16", "calib.seq_len=128")
UNSEEN = (
    "The tide went out, and the boats lay on their sides in the mud. A heron stood by the sluice gate all morning, "
    "waiting for eels, while two children counted the masts and argued about which of them would float first."
)


def quantized(model, *words):
    return Build(model, *(() if "quant.method=rtn" in words else TEXT), *words, until="quantize")


def kl(model, *words):
    tokens = load_tokenizer(model)(UNSEEN).input_ids
    reference = dequantized_reference(quantized(model, *words).model, np.array([tokens]), False)
    source, own = (
        torch.tensor(one).log_softmax(1) for one in (transformers_logits(model, tokens), reference.logits(0))
    )
    return float((source.exp() * (source - own)).sum(1).mean())


def test_the_default_follows_the_bits(tiny):
    names = {quant: plan_of(tiny, f"quant={quant}").method_name for quant in ("int4_sym", "int4_asym", "int8", "none")}
    assert names == {"int4_sym": "corrected", "int4_asym": "corrected", "int8": "rtn", "none": "rtn"}


def test_every_method_beats_plain_rounding_and_the_default_beats_them_all(tiny):
    found = {method: kl(tiny, f"quant.method={method}") for method in ("rtn", "awq", "gptq", "corrected")}
    assert found["corrected"] < min(found["awq"], found["gptq"]) and max(found["awq"], found["gptq"]) < found["rtn"]


@pytest.mark.parametrize("tied", [False, True])
def test_the_embedding_and_the_head_are_solved_too(tmp_path, tied):
    model = make_model(tmp_path / "m", tie_word_embeddings=tied)
    words = ("quant.all_layers=true", "quant.ignored=[layers]")
    assert kl(model, *words) < 0.9 * kl(model, *words, "quant.method=rtn")


@pytest.mark.parametrize(
    "words",
    [
        ("quant=int4_sym",),
        ("quant=int4_asym", "quant.all_layers=true", "quant.group_size=-1", "quant.method=awq"),
        ("quant.ratio=0.5", "quant.ignored=[layers.0.*.k_proj,layers.1.*.up_proj]", "quant.solver.correction=1"),
        ("quant.bits_per_weight=5.5",),
    ],
    ids=" ".join,
)
def test_builds_pass_in_the_runtime(tmp_path, words):
    model = make_model(tmp_path / "m", model_type="mistral", sliding_window=24)
    verdict = Build(model, *TEXT, *words).verify()
    assert verdict["passed"], failed_checks(verdict)


def uneven_channels(tensors):
    """Every fourth input of each layer is larger, and read by smaller weights: work for the channel scales."""
    for name, tensor in tensors.items():
        if "norm" in name or "v_proj" in name or "up_proj" in name:
            tensor[::4] *= 4
        if tensor.ndim == 2 and "embed" not in name:
            tensor[:, ::4] /= 4


@pytest.mark.parametrize("ignored", ["", "k_proj", "v_proj,up_proj", "o_proj,gate_proj"])
def test_folded_scales_leave_the_logits_as_they_were(tmp_path, ignored):
    """At 8 bits the rounding is too small to hide a wrong fold, or a forgotten bias."""
    model = make_model(tmp_path / "m", attention_bias=True, mlp_bias=True)
    edit_tensors(model, uneven_channels)
    words = ("quant=int8", "quant.method=corrected", f"quant.ignored=[{ignored}]")
    layers = quantized(model, *words).model.layers
    balanced = {name.split(".")[-1] for name in layers if layers[name]["balanced"]}
    assert balanced >= ({"lm_head"} if ignored else {"q_proj", "o_proj", "gate_proj", "down_proj", "lm_head"})
    assert kl(model, *words) < min(kl(model, "quant=int8", "quant.method=rtn", words[2]), 2e-3)


@pytest.mark.parametrize("words", [(), ("quant.bits_per_weight=5",)], ids=["uniform", "budget"])
def test_threads_and_spilling_change_no_byte(tmp_path, monkeypatch, words):
    model = make_model(tmp_path / "m", hidden_size=128, intermediate_size=640)
    expected = hashes(quantized(model, "threads=1", *words).root / "quantize")
    spilled, set_aside, to_file = [], [], spilling.to_file
    monkeypatch.setattr(costs, "ACTIVATION_BYTES", 1000)
    monkeypatch.setattr(costs, "SET_ASIDE_BYTES", 10**6)
    monkeypatch.setattr(spilling, "to_file", lambda own, folder: spilled.append(own.nbytes()) or to_file(own, folder))
    monkeypatch.setattr(workers, "to_file", lambda own, folder: set_aside.append(own.nbytes()) or to_file(own, folder))
    assert hashes(quantized(model, "threads=3", *words).root / "quantize") == expected
    assert sum(spilled) > 4 * 16 * 128 * 640 and set(set_aside) == {4 * 640**2} and len(set_aside) >= 4


@pytest.mark.parametrize(("damaged", "solved"), [(False, [2]), (True, [0, 1, 2])])
def test_an_interrupted_run_ends_with_the_same_bytes(tmp_path, monkeypatch, damaged, solved):
    model, words = make_model(tmp_path / "m", num_hidden_layers=3), (*TEXT, "quant.bits_per_weight=5")
    expected, build = Build(model, *words, until="quantize"), Build(model, *words, until="calibrate")
    started, stops, solve = set(), [2], blocks.BlockSolver.solve_group

    def watched(self, linears, waiting):
        if stops and linears[0].block == stops[0]:
            raise KeyboardInterrupt(stops.pop())
        started.add(linears[0].block)
        return solve(self, linears, waiting)

    monkeypatch.setattr(blocks.BlockSolver, "solve_group", watched)
    with pytest.raises(KeyboardInterrupt):
        build.run("quantize")
    if damaged:
        with (build.root / "quantize.work" / "snapshots.zip").open("r+b") as file:
            file.seek(4000)
            file.write(b"oops")
    started.clear()
    build.run("quantize")
    assert started == {*solved, None} and hashes(build.root / "quantize") == hashes(expected.root / "quantize")


def test_a_budget_fits_and_beats_the_uniform_build_of_its_size(tmp_path):
    def quieten(tensors):
        for name in (name for name in tensors if "layers.0" not in name and ("o_proj" in name or "down_proj" in name)):
            tensors[name] *= 0.02

    edit_tensors(model := make_model(tmp_path / "m", num_hidden_layers=4), quieten)
    uniform, info = quantized(model), plan_of(model).info

    def bits(build):
        return 8 * sum(build.model.tensor(m.weight).format.nbytes(m.shape) for m in info.linears) / info.parameters

    word = f"quant.bits_per_weight={bits(uniform)}"
    mixed = quantized(model, word)
    assert 0.97 * bits(uniform) < bits(mixed) <= bits(uniform)
    assert kl(model, word) < kl(model)
    formats = {name: layer["grid"] for name, layer in mixed.model.layers.items()}
    assert all(fmt["bits"] == 4 for name, fmt in formats.items() if "layers.1" in name)
    for first, second in (("q_proj", "k_proj"), ("q_proj", "v_proj"), ("gate_proj", "up_proj")):
        assert all(fmt == formats[name.replace(first, second)] for name, fmt in formats.items())


def test_a_budget_is_still_spent_when_the_float_pass_overflows(model):
    edit_tensors(model, scale("layers.0.post_attention_layernorm", 1e25))
    layers = quantized(model, "quant.bits_per_weight=6").model.layers
    assert {layer["grid"]["bits"] for layer in layers.values()} == {4, 8}
    assert "sensitivity could not be measured" in solver_notes(layers)[-1]


def test_the_report_shows_what_a_budget_chose(tiny):
    shown = qpipe(f"model={tiny}", *TEXT, "quant.bits_per_weight=5.5", "until=export", "output=out").stdout
    report, page = report_of("out"), Path("out/report.html").read_text("utf-8")
    assert 5.3 < report["bits_per_weight"] <= 5.5 and f"{report['bits_per_weight']:.2f} bits a weight" in shown
    for name, layer in report["layers"].items():
        assert f"{name}</td><td>{layer['precision']}</td><td>{layer['error']}</td><td>sensitivity" in page


def test_max_size_bounds_the_whole_folder(tiny):
    smallest = refused(tiny, "quant.max_size=1kB").split("set quant.max_size=")[1].split("MB")[0]
    limit = round(float(smallest) * 1e6) + 20_000
    build = Build(tiny, *TEXT, f"quant.max_size={limit}")
    assert sum(path.stat().st_size for path in build.folder.iterdir()) <= limit
    assert {layer["grid"]["bits"] for layer in build.model.layers.values()} == {4, 8}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("quant.bits_per_weight=3", "set quant.bits_per_weight=4.22 or more"),
        ("quant.max_size=30", "(30 bytes) is too small"),
        ("quant.max_size=1GB quant.ignored=[*]", "nothing to choose"),
        ("quant.max_size=big", "is not a size"),
        ("quant.bits_per_weight=5 quant.max_size=4GB", "two budgets"),
        ("quant.bits_per_weight=5 quant.method=rtn", "quant.bits_per_weight cannot apply"),
        ("quant.bits_per_weight=5 quant.ratio=0.5", "quant.ratio cannot apply"),
        ("quant=int8 quant.method=gptq quant.max_size=4GB", "quant.max_size cannot apply"),
        ("quant.bits_per_weight=5 target.device=npu", "every block alike"),
        ("quant.method=rtn quant.solver.search=false", "quant.solver.search cannot apply"),
        ("quant.method=awq quant.solver.correction=1", "quant.solver.feedback=true"),
        ("quant=w8a8_smoothquant quant.method=gptq", "solves weights only"),
        ("quant=none quant.method=corrected", "nothing to do"),
    ],
)
def test_settings_that_cannot_apply_are_refused(tiny, words, expected):
    assert expected in refused(tiny, *words.split())


def scale(name, factor, where=np.s_[:]):
    def change(tensors):
        tensors[f"model.{name}.weight"][where] *= factor

    return change


def constant_rows(tensors):
    weight = tensors["model.layers.0.mlp.gate_proj.weight"]
    weight[0], weight[1], weight[2], weight[3, :32] = 0, 0.25, 1e-30, 0


@pytest.mark.parametrize(
    ("change", "text", "layer", "condition"),
    [
        (None, "a" * 4000, "0.self_attn.q_proj", "singular"),
        (None, "Hi", "1.mlp.down_proj", "few_tokens"),
        (scale("layers.0.input_layernorm", 0, 5), None, "0.self_attn.k_proj", "dead_channels"),
        (scale("layers.0.input_layernorm", 0), None, "0.self_attn.o_proj", "dead_channels"),
        (constant_rows, None, "0.mlp.gate_proj", "constant_rows"),
        (scale("layers.0.mlp.up_proj", 1e4, 7), None, "0.mlp.down_proj", "outliers"),
        (scale("layers.0.post_attention_layernorm", 1e3), None, "0.mlp.down_proj", "fp16_range"),
        (scale("layers.0.post_attention_layernorm", 1e25), None, "0.mlp.down_proj", "overflow"),
    ],
)
@pytest.mark.parametrize("budget", [(), ("quant.bits_per_weight=4.6",)], ids=["uniform", "budget"])
def test_numerical_trouble_is_survived_and_reported(model, tmp_path, change, text, layer, condition, budget):
    if change:
        edit_tensors(model, change)
    if text:
        (tmp_path / "text.txt").write_text(text)
    stored = quantized(model, *budget, *(["calib.source=text.txt"] if text else [])).model
    assert condition in stored.layers[f"model.layers.{layer}"]["met"]
    assert any(CONDITIONS[condition] in note for note in solver_notes(stored.layers))
    assert all(np.isfinite(own["error"]) for own in stored.layers.values())
    assert all(np.isfinite(stored.floats(module.weight)).all() for module in stored.spec.modules())
    if text:  # what little it saw must not wreck the model
        assert kl(model, *budget, "calib.source=text.txt") < 2 * kl(model, "quant.method=rtn", "quant.all_layers=true")


def test_a_healthy_model_reports_no_trouble(tiny):
    assert {key for layer in quantized(tiny).model.layers.values() for key in layer["met"]} <= {"plainer_won"}


@pytest.mark.parametrize(("factor", "expected"), [(float("nan"), "NaN or infinite"), (1e9, "too large for FP16")])
def test_unusable_weights_are_refused_by_name_before_any_block(model, monkeypatch, factor, expected):
    edit_tensors(model, scale("layers.1.mlp.down_proj", factor, 3))
    monkeypatch.delattr(driver, "open_model")
    with pytest.raises(Exception, match=expected) as caught:
        quantized(model)
    assert "model.layers.1.mlp.down_proj.weight" in str(caught.value)


def test_the_plan_finds_the_gpu_that_torch_finds(tiny):
    usable = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8
    assert isinstance(gpu.find_gpu(), gpu.Gpu) == usable
    if not usable:
        assert "set quant.solver.device=cpu" in refused(tiny, "quant.solver.device=cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("case", ["llama", "gemma2", "gptj", "bloom", "mixtral"])
def test_a_gpu_solves_as_well_as_the_cpu_and_repeats_itself(case, tmp_path):
    model = saved(new_model(case), tmp_path / "m")
    assert kl(model, "quant.solver.device=cuda") < 1.3 * kl(model, "quant.solver.device=cpu")
    words = ("quant.solver.device=cuda", "quant.bits_per_weight=6")
    first, second = (quantized(model, *words, f"threads={threads}") for threads in (1, 3))
    assert hashes(first.root / "quantize") == hashes(second.root / "quantize")
