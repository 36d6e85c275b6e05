"""The streaming pass and the unquantized export against transformers' own model."""

import numpy as np
import openvino as ov
import pytest
import torch

from qpipe.arch.stream import Stream
from qpipe.runtime.reference import source_reference
from qpipe.targets.openvino.pipelines import EXACT
from qpipe.targets.openvino.scorer import feed, read_graph
from tests.models import edit_json, make_model, transformers_logits
from tests.running import RTN, Build, failed_checks, plan_of

TOKENS = np.random.default_rng(0).integers(5, 260, 40)
SHORT = {"original_max_position_embeddings": 16}
ROPES = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT},
    "yarn": {"factor": 4.0, **SHORT},
    "longrope": {"short_factor": [1.0, 1.1] * 4, "long_factor": [2.0, 3.0] * 4, **SHORT},
}
MODELS = {
    "fp16, one head a query": {"dtype": torch.float16, "num_key_value_heads": 4},
    "fp32, one KV head, tied": {"dtype": torch.float32, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "own head size, biases, gelu": {"head_dim": 32, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_new"},
    "mistral, window": {"model_type": "mistral", "sliding_window": 8},
    "mistral, alternate windows": {
        "model_type": "mistral",
        "head_dim": 16,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    **{name: {"rope_theta": 500.0, "rope_scaling": {"rope_type": name, **rope}} for name, rope in ROPES.items()},
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_transformers_own(name, tmp_path):
    model = make_model(tmp_path / "m", **MODELS[name])
    expected, build = transformers_logits(model, TOKENS), Build(model, "quant=none")
    streamed = source_reference(build.model.source, TOKENS[None], tmp_path / "memo.safetensors").logits(0)
    assert streamed == pytest.approx(expected, abs=1e-4)

    # A left-padded prompt beside a full one, then decoding from the cache.
    request = ov.Core().compile_model(read_graph(build.folder), "CPU", EXACT).create_infer_request()
    ids = np.stack([TOKENS[:36], np.concatenate([np.zeros(6, int), TOKENS[:30]])])
    mask = (ids != 0).astype(np.int64)
    inputs = {
        "input_ids": ids,
        "position_ids": np.maximum(mask.cumsum(1) - 1, 0),
        "beam_idx": np.array([0, 1], np.int32),
    }
    logits = request.infer(inputs | {"attention_mask": mask})[0]
    assert logits[0] == pytest.approx(expected[:36], abs=1e-3)
    assert logits[1, 6:] == pytest.approx(expected[:30], abs=1e-3)
    for step in range(3):
        mask, at = np.pad(mask, ((0, 0), (0, 1)), constant_values=1), np.array([36 + step, 30 + step])
        inputs |= {"input_ids": TOKENS[at, None], "position_ids": at[:, None], "attention_mask": mask}
        assert request.infer(inputs)[0][:, 0] == pytest.approx(expected[at], abs=1e-3)

    verdict = build.verify()
    assert verdict["passed"], failed_checks(verdict)


@pytest.mark.parametrize("name", ROPES)
def test_every_spelling_of_rope_is_the_same(model, name):
    specs = []
    for spelling in (
        {"rope_theta": 500.0, "rope_scaling": {"type": name, **ROPES[name]}},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": name, **ROPES[name]}},
        {
            "rope_theta": None,
            "rope_scaling": None,
            "rope_parameters": {"rope_type": name, "rope_theta": 500.0, **ROPES[name]},
        },
    ):
        edit_json(model / "config.json", **spelling)
        specs.append(plan_of(model).spec)
    assert specs[0] == specs[1] == specs[2]
    assert specs[0].rope["rope_type"] == name


def test_a_block_keeps_no_cache_and_no_weights(model):
    edit_json(model / "config.json", use_cache=True)
    stream = Stream(Build(model, until="load").stage("load").model())
    hidden = stream.embed(TOKENS[None])[0]
    with stream.block(0, len(TOKENS)) as block:
        assert torch.equal(block(hidden), block(hidden))
    assert all(parameter.is_meta for parameter in block.layer.parameters())


def test_the_cpu_plugin_fuses_the_graph(tiny):
    """What decoding speed rests on: packed weights in the products, one node an attention, rope or norm."""
    compiled = ov.Core().compile_model(read_graph(Build(tiny, RTN).folder), "CPU")
    compiled.create_infer_request().infer(feed(TOKENS))
    nodes = compiled.get_runtime_model().get_ops()
    kinds = [node.get_rt_info()["layerType"].astype(str) for node in nodes]
    assert [kinds.count(kind) for kind in ("ScaledDotProductAttention", "RoPE", "RMS")] == [2, 4, 5]
    products = [node for node, kind in zip(nodes, kinds, strict=True) if kind == "FullyConnected"]
    assert [node.get_input_element_type(1).bitwidth for node in products].count(4) == 14
