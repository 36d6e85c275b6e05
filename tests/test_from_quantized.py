"""`qpipe.from_quantized` on other tools' GPTQ checkpoints, and its options."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import qpipe
from qpipe.evaluate.scores import divergence
from qpipe.runtime import placing
from tests.hub import Hub
from tests.logits import TOKENS
from tests.models import edit_json, edit_tensors, make_model, read_tensors, transformers_logits, write_tensors
from tests.packed_builds import WIDE, assert_near, built, expected_of, family, loaded, logits
from tests.running import ROOT, W8A8


def words(rows, bits, less=0):
    """By Python's integers. `less` is taken from each field of a whole word, as GPTQModel does for the first format."""
    streams = [sum(code << bits * at for at, code in enumerate(row)) for row in rows.tolist()]
    found = np.stack([np.frombuffer(own.to_bytes(len(rows[0]) * bits // 8, "little"), np.uint32) for own in streams])
    return torch.from_numpy((found - np.uint32(less * sum(1 << at for at in range(0, 32, bits)))).view(np.int32))


def foreign(folder, bits=4, group=32, act_order=True, version="gptq", name="model.safetensors"):
    """As AutoGPTQ lays one out, and the logits of the float model that its codes stand for."""
    make_model(folder, dtype=torch.float16, **WIDE)
    floats, stored, random = read_tensors(folder), {}, torch.Generator().manual_seed(0)
    for key, weight in list(floats.items()):
        if "_proj" not in key:
            stored[key] = weight
            continue
        (outputs, inputs), layer = weight.shape, key.removesuffix(".weight")
        index = (
            torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
            if act_order
            else torch.arange(inputs)
        )
        index = index // group
        codes = torch.randint(2**bits, weight.shape, generator=random)
        zeros = torch.randint(2**bits // 4, 2**bits * 3 // 4 + 1, (outputs, inputs // group), generator=random)
        zeros[::7] *= bits == 3
        scales = ((0.5 + torch.rand(zeros.shape, generator=random)) * 2 / 2**bits / inputs**0.5).half()
        floats[key] = (codes - zeros[:, index]) * scales[:, index].float()
        is_v1 = version == "gptq"
        own = {
            "qweight": words(codes, bits).T,
            "qzeros": words(zeros.T - int(is_v1 and bits == 3), bits, is_v1 and bits != 3),
        }
        own |= {"scales": scales.T, "g_idx": index.int(), "bias": torch.zeros(outputs).half()}
        stored |= {f"{layer}.{part}": tensor.contiguous() for part, tensor in own.items()}
    write_tensors(folder, floats, shards=False)
    expected = transformers_logits(folder, TOKENS)
    (folder / "model.safetensors").unlink()
    torch.save(stored, folder / name) if name.endswith(".bin") else save_file(stored, folder / name, {"format": "pt"})
    settings = {"bits": bits, "group_size": group, "desc_act": act_order, "sym": False}
    settings |= {} if version == "gptq" else {"checkpoint_format": version}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    edit_json(folder / "config.json", torch_dtype="float16")
    return expected


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign") / "gptq"
    return folder, foreign(folder)


def kernels(model):
    return {layer.kernel for layer in model.modules() if isinstance(layer, qpipe.PackedLinear)}


@pytest.mark.parametrize(
    ("bits", "version"), [(2, "gptq"), (3, "gptq"), (4, "gptq"), (8, "gptq"), (3, "gptq_v2"), (4, "gptq_v2")]
)
def test_both_conventions_with_act_order_as_in_gptqmodel(tmp_path, bits, version):
    from transformers import AutoModelForCausalLM

    expected = foreign(folder := tmp_path / "m", bits, version=version)
    assert_near(logits(loaded(folder)), expected)
    settings = json.loads((folder / "quantize_config.json").read_text())
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", **settings})
    with torch.compiler.set_stance("force_eager"):
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, use_kernels=False)
        assert divergence(expected, logits(theirs)) < 0.01


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gptq_model-4bit-32g.safetensors", {}),
        ("gptq_model-4bit-32g.bin", {"use_safetensors": False}),
        ("mine.no-act.order.safetensors", {"model_basename": "mine.no-act.order"}),
    ],
)
def test_file_names(tmp_path, name, options):
    expected = foreign(tmp_path / "repo" / "inner", act_order=False, name=name)
    assert_near(logits(loaded(tmp_path / "repo", subfolder="inner", **options)), expected)
    if "model_basename" in options:
        with pytest.raises(qpipe.Refusal, match=r"pass model_basename='mine\.no-act\.order'"):
            loaded(tmp_path / "repo/inner")


def test_a_branch_and_a_subfolder_on_the_hub(checkpoint, monkeypatch, tmp_path):
    from huggingface_hub import constants

    hub, (folder, expected) = Hub(), checkpoint
    hub.publish("acme/tiny", {"README.md": b"see the branches"})
    hub.publish("acme/tiny", {f"4bit/{path.name}": path.read_bytes() for path in folder.iterdir()}, "gptq-4bit")
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "ENDPOINT", hub.address)
    options = {"cache_dir": tmp_path / "hub", "subfolder": "4bit"}
    with pytest.raises(qpipe.Refusal, match="no such revision"):
        loaded("acme/tiny", revision="other", **options)
    assert_near(logits(loaded("acme/tiny", revision="gptq-4bit", **options)), expected)
    hub.shutdown()
    hub.server_close()
    assert_near(logits(loaded("acme/tiny", revision="gptq-4bit", local_files_only=True, **options)), expected)


def test_an_autogptq_call_works_stays_packed_and_generates(checkpoint):
    folder, expected = checkpoint
    options = {"use_triton": False, "use_safetensors": True, "quantize_config": None, "disable_exllama": True}
    model = qpipe.from_quantized(str(folder), device="cpu", warmup_triton=True, use_cuda_fp16=True, **options)
    assert type(model).__name__ == "LlamaForCausalLM" and model.dtype == torch.bfloat16 and kernels(model) == {"int4"}
    assert divergence(expected, logits(model)) < 0.01
    up = model.model.layers[0].mlp.up_proj
    assert up.nbytes == 256 * 128 // 2 + 256 * 4 * 4 and not list(up.parameters())
    assert model.get_memory_footprint() > sum(own.nbytes for own in model.parameters()) + 6 * up.nbytes
    assert model.quantize_config.bits == model.quantize_config["bits"] == 4
    assert kernels(model.float()) == {"torch"} and up.nbytes < 0.7 * 256 * 128
    assert model.generation_config.eos_token_id == [2, 4]
    prompt = torch.tensor(TOKENS[None, :8])
    assert loaded(folder).generate(prompt, max_new_tokens=3, do_sample=False)[0, 8] == expected[7].argmax()


@pytest.mark.parametrize("bits", [2, 3])
def test_narrow_codes_lose_no_more_on_the_int4_kernel(tmp_path, bits):
    expected = foreign(tmp_path / "m", bits)
    fast = loaded(tmp_path / "m", dtype="bfloat16")
    assert kernels(fast) == {"int4"}
    assert divergence(expected, logits(fast)) < 1.8e-4  # 2.4e-4 and more with codes that are not centred


def test_given_settings_do_not_relabel_the_zero_points(tmp_path):
    expected = foreign(tmp_path / "m", version="gptq_v2")
    assert_near(logits(loaded(tmp_path / "m", quantize_config={"bits": 4, "checkpoint_format": "gptq"})), expected)


def test_a_symmetric_checkpoint_with_a_wrong_label(tiny):
    build = built(tiny, "gptq")
    edit_json(build.folder / "quantize_config.json", checkpoint_format="gptq_v2")
    with pytest.raises(qpipe.Refusal, match="pass checkpoint_format='gptq'"):
        loaded(build.folder)
    assert_near(logits(loaded(build.folder, checkpoint_format="gptq")), expected_of(build))


def test_pickles_of_the_older_kind_and_only_where_allowed(tmp_path):
    expected, path = foreign(tmp_path / "m", name="model.bin"), tmp_path / "m/model.bin"
    torch.save(torch.load(path), path, _use_new_zipfile_serialization=False)
    assert_near(logits(loaded(path.parent, subfolder=None)), expected)
    with pytest.raises(qpipe.Refusal, match="leave use_safetensors out"):
        loaded(path.parent, use_safetensors=True)


def test_a_config_that_disagrees_with_the_tensors(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint[0], tmp_path / "copy")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_near(logits(loaded(folder)), checkpoint[1])
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.0.self_attn.q_norm.weight": torch.ones(32)}))
    with pytest.warns(UserWarning, match=r"no place for model\.layers\.0\.self_attn\.q_norm"):
        loaded(folder)
    edit_json(folder / "config.json", mlp_bias=True)
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.bias"))
    with pytest.raises(qpipe.Refusal, match=r"no model\.layers\.0\.mlp\.up_proj\.bias"):
        loaded(folder)


@pytest.mark.parametrize(
    ("target", "recipe", "part"),
    [
        ("compressed_tensors", "int4_asym", "weight_zero_point"),
        ("compressed_tensors", "fp8", "input_scale"),
        ("tensorrt_llm", "fp8", "input_scale"),
    ],
)
def test_no_missing_part_is_taken_for_a_default(tiny, target, recipe, part):
    folder, name = built(tiny, target, f"quant={recipe}").folder, f"model.layers.1.mlp.up_proj.{part}"
    edit_tensors(folder, lambda tensors: tensors.pop(name))
    with pytest.raises(qpipe.Refusal, match=name):
        loaded(folder)


@pytest.mark.parametrize("case", ["foreign", "gemma2", "fp8"])
def test_fusing_changes_no_logit(checkpoint, case, tmp_path):
    folder = checkpoint[0]
    if case != "foreign":
        recipe = ("compressed_tensors", "quant=fp8") if case == "fp8" else ("awq",)
        folder = built(family("qwen2" if case == "fp8" else case, tmp_path), *recipe).folder
    plain = loaded(folder, round_activations=False)
    fused = loaded(folder, inject_fused_attention=True, inject_fused_mlp=True, round_activations=False)
    counts = [sum(isinstance(own, qpipe.PackedLinear) for own in model.modules()) for model in (plain, fused)]
    assert counts == [14, 8] and fused.model.layers[0].mlp.gate_up_proj.activation == (
        "gelu_tanh" if case == "gemma2" else "silu"
    )
    assert_near(logits(fused), logits(plain))


def test_a_device_map(checkpoint):
    folder, expected = checkpoint
    assert_near(logits(qpipe.from_quantized(folder, device_map="auto", dtype="float32")), expected)
    model = qpipe.from_quantized(folder, device_map={"": "cpu", "model.layers.1": "meta"}, dtype="float32")
    assert (
        model.model.layers[1].mlp.up_proj.setting.device.type
        == model.model.layers[1].input_layernorm.weight.device.type
        == "meta"
    )
    assert model.model.layers[0].mlp.up_proj.setting.device.type == "cpu"
    assert placing.parts_of(model)[:4] == ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm"]
    sizes = dict.fromkeys("abcdef", 10)
    assert [str(own) for own in placing.spread(sizes, {"0": 25, "1": 30}, False).values()] == [*"00111", "cpu"]
    assert list(placing.spread(sizes, {"0": 100, "1": 100}, True).values()) == [*"000011"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"device": "cuda:7"}, "finds no cuda:7"),
        ({"device": "mps"}, "finds no mps"),
        ({"quantize_config": "quantize_config.json"}, "pass the settings themselves"),
        ({"device_map": {"model": "cpu"}, "device": None}, "no device for lm_head"),
        ({"device_map": {"": "disk"}, "device": None}, "nothing runs from disk"),
        ({"use_triton": True}, "need a CUDA device"),
        ({"trainable": True}, "no backward pass"),
        ({"dtype": "int8"}, "not a type for activations"),
        ({"checkpoint_format": "marlin"}, "in the form marlin"),
        ({"subfolder": "absent"}, "has no config.json"),
    ],
)
def test_what_cannot_work_is_refused(checkpoint, options, expected):
    with pytest.raises(qpipe.Refusal, match=expected):
        loaded(checkpoint[0], **options)


def test_damaged_and_other_checkpoints_are_refused(checkpoint, tiny, tmp_path):
    def fails(folder, expected):
        with pytest.raises(qpipe.Refusal, match=expected):
            loaded(folder)

    fails(tiny, "neither quantize_config.json")
    fails("./absent", "is not a folder")
    folder = shutil.copytree(checkpoint[0], tmp_path / "copy")
    whole = read_tensors(folder)
    for name in ("model.norm.weight", "model.layers.1.mlp.up_proj.qzeros", "model.layers.0.mlp.up_proj.g_idx"):
        write_tensors(folder, {key: own for key, own in whole.items() if key != name}, shards=True)
        fails(folder, name)
    (folder / "model-00002-of-00003.safetensors").unlink()
    fails(folder, "lists model-00002")
    with pytest.raises(TypeError, match="did you mean 'use_triton'"):
        loaded(checkpoint[0], use_tritno=True)


THROUGH_KERNELS = """
import sys, numpy, torch, qpipe
device = "cuda" if torch.cuda.is_available() else "cpu"
for number, folder in enumerate(sys.argv[1:]):
    options = {"inject_fused_attention": True, "inject_fused_mlp": True, "warmup_triton": True}
    model = qpipe.from_quantized(folder, device=device, dtype="float16", use_triton=True, **options)
    assert {own.kernel for own in model.modules() if isinstance(own, qpipe.PackedLinear)} == {"triton"}
    tokens = torch.tensor(numpy.load("tokens.npy"), device=device)[None]
    with torch.no_grad():
        first = model(tokens[:, :-1])
        last = model(tokens[:, -1:], past_key_values=first.past_key_values)
    numpy.save(str(number), torch.cat([first.logits, last.logits], 1)[0].float().cpu())
"""


def test_models_run_through_the_triton_kernels(checkpoint, tmp_path):
    """On a GPU if there is one, else in the interpreter."""
    source = make_model(tmp_path / "m", num_hidden_layers=1, **WIDE)
    recipes = [
        ("gptq", "quant=int3_sym"),
        ("compressed_tensors", "quant=fp8"),
        ("compressed_tensors", *W8A8, "quant.method=auto"),
    ]
    builds = [built(source, *own) for own in recipes]
    np.save("tokens", TOKENS[:20])
    env = os.environ | {"PYTHONPATH": str(ROOT), "TRITON_INTERPRET": str(int(not torch.cuda.is_available()))}
    subprocess.run(
        [sys.executable, "-c", THROUGH_KERNELS, checkpoint[0], *(own.folder for own in builds)], env=env, check=True
    )
    exact = [checkpoint[1], *map(expected_of, builds)]
    for number, folder in enumerate([checkpoint[0], *(own.folder for own in builds)]):
        noise = divergence(exact[number][:20], logits(loaded(folder))[:20])
        assert divergence(exact[number][:20], np.load(f"{number}.npy")) < 2 * noise + 2e-4
