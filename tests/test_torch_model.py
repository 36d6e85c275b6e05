"""What `from_quantized` returns, as a torch model: operators, compiling, its state, saving, moving and copying."""

import copy
import gc
import os
import shutil
import subprocess
import sys
import weakref
from functools import cache

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, CompileConfig, StaticCache

import qpipe
from qpipe.checkpoint.packed_weights import ByteWeight, GroupedWeight
from qpipe.evaluate.scores import divergence
from qpipe.runtime import products
from qpipe.runtime.layouts import Setting, product_of
from qpipe.support.files import read_json
from tests.logits import TOKENS
from tests.models import make_model
from tests.packed_builds import WIDE, assert_near, built, family, loaded, logits, tensors_in
from tests.running import ROOT, W8A8
from tests.test_from_quantized import foreign, kernels
from tests.test_kernels import GPU, needs_gpu

FUSED = {"inject_fused_attention": True, "inject_fused_mlp": True}
RECIPES = {
    "gptq": ("gptq",),
    "awq": ("awq", "quant=int4_asym"),
    "int8": ("compressed_tensors", "quant=int8"),
    "w8a8": ("compressed_tensors", *W8A8, "quant.method=auto"),
    "fp8": ("tensorrt_llm", "quant=fp8"),
    "w4a16_awq": ("tensorrt_llm",),
}
PROMPT = torch.tensor(TOKENS[None, :12])
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The folder of a recipe's build, or of a family's in compressed-tensors. Shared: do not change it."""
    root = tmp_path_factory.mktemp("torch_model")
    source = make_model(root / "source", num_hidden_layers=1, attention_bias=True, tie_word_embeddings=True, **WIDE)

    @cache
    def folder_of(case):
        if case == "autogptq":
            foreign(root / case, name="gptq_model-4bit-32g.bin")
            return root / case
        build = (
            built(source, *RECIPES[case]) if case in RECIPES else built(family(case, root / case), "compressed_tensors")
        )
        return shutil.copytree(build.folder, root / case / "build")

    return folder_of


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def grouped(bits, size, outputs=80, inputs=96):
    shape = (outputs, -(-inputs // size))
    codes, zeros = (torch.randint(2**bits, own, dtype=torch.uint8) for own in ((outputs, inputs), shape))
    return GroupedWeight(codes, (0.5 + torch.rand(shape)) / 2**bits, zeros, bits, size, torch.randn(outputs))


def in_bytes(dtype, fixed=None):
    codes = (torch.randn(80, 96) * 30).clamp(-127, 127).to(dtype)
    return ByteWeight(codes, torch.rand(80, 1) / 99, torch.randn(80), True, fixed)


def call_of(weights, setting, tokens, activation=None):
    product, tensors = product_of(weights, setting, activation)
    rows = torch.randn(tokens, weights[0].codes.shape[1]).to(setting.device, setting.dtype)
    return product.operator, (rows, *tensors.values(), *product.constants)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, own in expected.items():
        assert found[name].dtype == own.dtype and torch.equal(found[name], own), name


def test_the_operators_pass_torchs_checks():
    torch.manual_seed(0)
    cases = {
        products.grouped_matmul: grouped(3, 32),
        products.int8_matmul: grouped(8, 32),
        products.scaled_matmul: in_bytes(torch.float8_e4m3fn, torch.tensor([0.01])),
    }
    for expected, weight in cases.items():
        operator, arguments = call_of([weight], Setting(CPU, torch.float16), 3)
        assert operator is expected
        check_operator(operator, arguments)


def check_operator(operator, arguments):
    """The check of the schema compares the arguments before and after, in a way that FP8 does not support."""
    checks = ["test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    torch.library.opcheck(operator, arguments, test_utils=checks[arguments[1].dtype == torch.float8_e4m3fn :])


def through_triton(folder):
    """Runs in a process of its own, as Triton's interpreter is chosen for a whole one."""
    setting = Setting(torch.device("cuda" if GPU else "cpu"), torch.float16, use_triton=True)
    for weights, activation in (
        ([grouped(8, 32)], None),
        ([grouped(4, 32)] * 2, "silu"),
        ([in_bytes(torch.int8)], None),
    ):
        operator, arguments = call_of(weights, setting, 3, activation)
        assert operator in (products.triton_matmul, products.triton_scaled_matmul)
        check_operator(operator, arguments)
    model = loaded(folder, device=setting.device, dtype="float16", use_triton=True, **FUSED)
    prompt = PROMPT[:, :3].to(setting.device)
    with torch.no_grad():
        assert torch.equal(
            torch.compile(model, backend="aot_eager", fullgraph=True)(prompt).logits, model(prompt).logits
        )
    assert kernels(model) == {"triton"} and kernels(model.float()) == {"torch"} and kernels(model.half()) == {"triton"}


def test_the_triton_operators_pass_them_and_compile(stored):
    code = f"from tests.test_torch_model import through_triton; through_triton({str(stored('gptq'))!r})"
    env = os.environ | {"PYTHONPATH": str(ROOT), "TRITON_INTERPRET": str(int(not GPU))}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)


@pytest.mark.parametrize(("outputs", "inputs", "size"), [(1, 5, 5), (67, 100, 32), (333, 2048, 2048)])
def test_the_int8_kernel_at_any_shape_and_thread_count(outputs, inputs, size):
    torch.manual_seed(0)
    weight, before = grouped(8, size, outputs, inputs), torch.get_num_threads()
    exact = torch.from_numpy(weight.rows(np.arange(outputs))).double()
    for tokens in (0, 1, 2, 8, 11, 70):
        operator, arguments = call_of([weight], Setting(CPU, torch.float32), tokens)
        found = []
        try:
            for threads in (1, 3):
                torch.set_num_threads(threads)
                found.append(operator(*arguments))
                assert torch.get_num_threads() == threads
        finally:
            torch.set_num_threads(before)
        for own in found:
            torch.testing.assert_close(own.double(), arguments[0].double() @ exact.T + weight.bias, atol=2e-4, rtol=0)
        assert tokens > 64 or torch.equal(*found)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 1 / 64)])
@pytest.mark.parametrize("size", [96, 4100])
def test_other_cpus_widen_int8_weights_for_many_tokens(monkeypatch, dtype, limit, size):
    torch.manual_seed(0)
    (operator, arguments), found = call_of([grouped(8, size, 200, 4100)], Setting(CPU, dtype), 65), []
    for widened_to in (None, dtype):
        monkeypatch.setattr(products, "_library_type", lambda _, own=widened_to: own)
        found.append(operator(*arguments).float())
    assert 0 < (found[0] - found[1]).abs().max() < limit * found[0].abs().max()


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("autogptq", {"dtype": "bfloat16", **FUSED}),
        ("w8a8", {}),
        ("fp8", FUSED),
        ("mixtral", {"dtype": "bfloat16"}),
    ],
)
def test_a_model_compiles_as_one_graph(stored, case, options):
    model = loaded(stored(case), **options)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        for prompt in (PROMPT, PROMPT.flip(1) // 2):  # the second is routed otherwise
            torch.testing.assert_close(compiled(prompt).logits, model(prompt).logits)


@pytest.mark.parametrize("case", ["awq", "fp8"])
def test_compiled_code_can_read_a_layers_weight(stored, case):
    key = loaded(stored(case), **FUSED).model.layers[0].self_attn.k_proj
    found = torch.compile(lambda: key.weight * 2, backend="aot_eager", fullgraph=True)()
    torch.testing.assert_close(found, loaded(stored(case)).model.layers[0].self_attn.k_proj.weight * 2)


def test_a_static_cache_generates_the_same_tokens_compiled_too(stored):
    model, graphs = loaded(stored("int8"), **FUSED), []
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    expected = model.generate(PROMPT, **options)
    assert torch.equal(model.generate(PROMPT, cache_implementation="static", **options), expected)
    config = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph)
    config._compile_all_devices = True  # transformers leaves a CPU's steps uncompiled
    assert torch.equal(
        model.generate(PROMPT, cache_implementation="static", compile_config=config, **options), expected
    )
    assert [sum(node.target is products.int8_matmul for node in own.graph.nodes) for own in graphs] == [4]


def test_a_backward_pass_is_refused(stored):
    found = loaded(stored("gptq"))(inputs_embeds=torch.randn(1, 3, 128, requires_grad=True)).logits
    with pytest.raises(qpipe.Refusal, match="no backward pass"):
        found.sum().backward()


@pytest.mark.parametrize("case", [*RECIPES, "mixtral"])
def test_the_state_and_the_saved_files_are_the_checkpoints_own(stored, case, tmp_path):
    folder, saved = stored(case), tmp_path / "saved"
    model = loaded(folder, **FUSED)
    assert_same(model.state_dict(), tensors_in(folder))
    model.save_pretrained(saved, max_shard_size="60KB")
    assert len(list(saved.glob("*.safetensors"))) > 1
    assert_same(tensors_in(saved), tensors_in(folder))
    for name in ("config.json", "quantize_config.json", "hf_quant_config.json"):
        assert (folder / name).exists() == (saved / name).exists()
        assert not (folder / name).exists() or read_json(saved / name) == read_json(folder / name)
    assert np.array_equal(logits(loaded(saved, **FUSED)), logits(model))


@pytest.mark.parametrize("case", ["autogptq", "awq", "int8", "mixtral"])
def test_the_outside_loader_reads_what_is_saved(stored, case):
    model = loaded(stored(case), **FUSED)
    model.save_pretrained("saved")
    with torch.compiler.set_stance("force_eager"):
        theirs, found = AutoModelForCausalLM.from_pretrained(
            "saved", dtype=torch.bfloat16, use_kernels=False, output_loading_info=True
        )
        assert not found["missing_keys"] and divergence(logits(model), logits(theirs), case == "mixtral") < 0.01


@pytest.mark.parametrize(("case", "assign"), [("autogptq", False), ("fp8", True), ("mixtral", False)])
def test_a_loaded_state_is_computed_with_moved_and_saved(stored, case, assign):
    model = loaded(stored(case), **FUSED)
    other, before, state = copy.deepcopy(model), logits(model), model.state_dict()
    for name, tensor in state.items():
        if name.endswith(("norm.weight", "gate.weight", "embed_tokens.weight")):
            state[name] = tensor * 1.25  # as in any module, these can be the parameters themselves
        elif name.endswith(("scales", "weight_scale")):
            tensor.mul_(1.25)
        elif name.endswith(("qweight", "weight_packed")):
            tensor.copy_(tensor.flip(0))
    places = [own.data_ptr() for own in other.model.layers[0].buffers()]
    assert not any(other.load_state_dict(state, assign=assign))
    assert places == [own.data_ptr() for own in other.model.layers[0].buffers()]
    assert_same(other.state_dict(), state)
    assert np.array_equal(logits(model), before) and np.abs(logits(other) - before).max() > 0.1 * before.std()
    other.save_pretrained("saved")
    held = [weakref.ref(own) for own in state.values()]
    del state, tensor
    assert not any(own() is not None for own in held)
    assert np.array_equal(logits(other), logits(loaded("saved", **FUSED)))
    assert np.array_equal(logits(other.to(torch.float64).float()), logits(loaded("saved", **FUSED)))


def test_a_state_that_does_not_fit_changes_nothing(stored):
    model = loaded(stored("autogptq"), **FUSED)
    before, state, last = logits(model), model.state_dict(), "model.layers.1.mlp.up_proj"
    state["model.layers.0.mlp.up_proj.scales"] *= 2
    faults = [
        ({f"{last}.qweight": state[f"{last}.qweight"].half()}, RuntimeError, r"qweight is torch\.float16"),
        ({f"{last}.scales": state[f"{last}.scales"][:1]}, RuntimeError, r"scales is torch\.float16 \[1, 256\]"),
        ({f"{last}.g_idx": state[f"{last}.g_idx"] * 0}, qpipe.Refusal, "does not put 32 inputs"),
        ({f"{last}.g_idx": state[f"{last}.g_idx"].flip(0)}, qpipe.Refusal, "without inject_fused"),
    ]
    for changes, kind, words in faults:
        with pytest.raises(kind, match=words):
            model.load_state_dict(state | changes)
        assert np.array_equal(logits(model), before)
    state = model.state_dict()
    state[f"{last}.weight"] = state.pop(f"{last}.qweight")
    assert tuple(model.load_state_dict(state, strict=False)) == ([f"{last}.qweight"], [f"{last}.weight"])


def test_the_state_of_a_module_that_holds_the_model(stored):
    outer = torch.nn.ModuleDict({"inner": loaded(stored("gptq")), "head": torch.nn.Linear(2, 2, bias=False)})
    state = outer.state_dict()
    assert state.keys() == {"head.weight", *(f"inner.{name}" for name in tensors_in(stored("gptq")))}
    assert not any(outer.load_state_dict(state))


def test_changes_to_the_model_are_saved_even_over_its_own_files(stored, tmp_path):
    folder = shutil.copytree(stored("gptq"), tmp_path / "own")
    model = loaded(folder)
    model.resize_token_embeddings(300, mean_resizing=False)
    model.model.norm.weight.data *= 1.001
    model.generation_config.max_new_tokens = 7
    for size in ("60KB", "1GB", "60KB"):
        model.save_pretrained(folder, max_shard_size=size)
        again = loaded(folder)
        assert np.array_equal(logits(again), logits(model)) and again.generation_config.max_new_tokens == 7
    assert not (folder / "model.safetensors").exists() and "lm_head.weight" not in tensors_in(folder)
    for options, words in (({"max_shard_size": "big"}, "not a size"), ({"push_to_hub": True}, "does not upload")):
        with pytest.raises(qpipe.Refusal, match=words):
            model.save_pretrained(folder, **options)
    with pytest.raises(qpipe.Refusal, match="is not a folder"):
        model.save_pretrained(folder / "config.json")


def test_the_quantized_tensors_are_kept_only_as_views_of_files(stored):
    model = loaded(stored("gptq"))
    model.load_state_dict({name: own * 2 for name, own in model.state_dict().items() if "scales" in name}, strict=False)
    regions = [own.addr.split("-") for own in psutil.Process().memory_maps(False) if ".safetensors" in own.path]
    for name, tensor in model.stored_state.contents.tensors.items():
        assert any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in regions), name


@pytest.mark.parametrize("case", ["autogptq", "int8", "fp8", "mixtral"])
def test_casts_and_copies_leave_the_codes_and_the_scales_exact(stored, case):
    model = loaded(stored(case), **FUSED)
    expected, buffers = logits(model), {name: own.clone() for name, own in model.model.layers.named_buffers()}
    other, first = copy.deepcopy(model), weakref.ref(model)
    assert model.to("meta").device.type == "meta" and all(own.is_meta for own in model.buffers())
    del model
    gc.collect()
    assert first() is None and np.array_equal(logits(other), expected)
    for cast in (other.half, other.bfloat16):
        assert divergence(expected, logits(cast()), case == "mixtral") < 0.02
    assert_same(dict(other.float().model.layers.named_buffers()), buffers)


def test_a_copy_of_a_model_on_two_devices_is_its_own(stored):
    model = qpipe.from_quantized(stored("gptq"), device_map={"": "cpu", "model.norm": "meta"}, dtype="float32")
    norm = copy.deepcopy(model).model.norm.to_empty(device="cpu")
    norm.weight.data.fill_(2)
    assert_near(norm(torch.tensor([[3.0, -3.0] * 64])).numpy(), np.array([[2.0, -2.0] * 64]))


@needs_gpu
@pytest.mark.parametrize("case", ["autogptq", "int8", "w8a8", "fp8", "mixtral"])
@pytest.mark.parametrize("use_triton", [None, False])
@torch.no_grad()
def test_a_decoding_step_replays_in_a_cuda_graph(stored, case, use_triton):
    model = loaded(stored(case), device="cuda", dtype="float16", use_triton=use_triton, **FUSED)
    prompt, kept = PROMPT.cuda(), StaticCache(model.config, max_cache_len=32)
    expected = model(prompt).logits[0, -3:].float().cpu().numpy()
    model(prompt[:, :-4], past_key_values=kept)
    token, graph, found = prompt[:, -4:-3].clone(), torch.cuda.CUDAGraph(), []
    model(token, past_key_values=kept)  # tunes the kernels
    with torch.cuda.graph(graph):
        step = model(token, past_key_values=kept).logits
    for at in range(-3, 0):
        token.copy_(prompt[:, at, None])
        graph.replay()
        found.append(step[0, 0].float().cpu().numpy())
    assert divergence(expected, np.stack(found)) < 0.01


@needs_gpu
def test_a_model_moves_to_a_gpu_and_generates_compiled(stored):
    model = loaded(stored("gptq"), **FUSED).to("cuda", torch.float16)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(PROMPT.cuda(), disable_compile=True, **options)
    found = model.generate(PROMPT.cuda(), compile_config=CompileConfig(fullgraph=True), **options)
    assert kernels(model) == {"triton"} and torch.equal(found, expected)
