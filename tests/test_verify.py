"""Faults planted in an export must fail the fidelity gate, at the check that is there for them."""

import shutil

import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

from qpipe.targets.openvino.scorer import read_graph
from qpipe.targets.openvino.structure import producer
from tests.models import edit_json, make_model, write_tokenizer
from tests.running import RTN, W8A8, Build, failed_checks, plan_of

DOWN = "model.layers.1.mlp.down_proj"


def plant(build, fault):
    graph = read_graph(build.folder)
    fault({node.get_friendly_name(): node for node in graph.get_ordered_ops()})
    graph.validate_nodes_and_infer_types()
    ov.save_model(graph, build.root / "openvino_model.xml", compress_to_fp16=False)
    for ending in ("xml", "bin"):
        shutil.move(build.root / f"openvino_model.{ending}", build.folder / f"openvino_model.{ending}")
    verdict = build.verify()
    assert not verdict["passed"] and not verdict["fidelity"]["passed"]
    return failed_checks(verdict)


def of_type(nodes, kind):
    return [node for node in nodes.values() if node.get_type_name() == kind]


def scale_constant(node, factor):
    values = np.array(node.data)
    node.output(0).replace(ops.constant((values * factor).astype(values.dtype)).output(0))


def insert(node, port, make):
    node.input(port).replace_source_output(make(node.input_value(port)).output(0))


def swap_key_and_value(nodes):
    key, value = (nodes[f"model.layers.0.self_attn.{name}_proj"] for name in "kv")
    first, second = key.input_value(1), value.input_value(1)
    key.input(1).replace_source_output(second)
    value.input(1).replace_source_output(first)


def other_rope_base(nodes):
    scale_constant(producer(nodes["angles.0"]), np.linspace(1, 0.9, 8).reshape(1, -1, 1))


def no_mask(nodes):
    insert(of_type(nodes, "ScaledDotProductAttention")[0], 3, lambda mask: ops.multiply(mask, np.float32(0)))


@pytest.mark.parametrize(
    "fault",
    [
        lambda nodes: scale_constant(nodes[f"{DOWN}.weight/scale"], 1.02),
        lambda nodes: scale_constant(nodes["lm_head.weight/scale"], np.nan),
        swap_key_and_value,
        other_rope_base,
        no_mask,
    ],
    ids=["scales 2% off", "NaN", "swapped weights", "rope", "mask"],
)
def test_wrong_maths(tiny, fault):
    assert "logits" in plant(Build(tiny, RTN), fault)


def test_a_graph_that_only_the_paged_mode_rejects(tiny):
    def fault(nodes):
        cache = producer(of_type(nodes, "Assign")[0])
        (repeat,) = [
            port.get_node()
            for port in cache.output(0).get_target_inputs()
            if port.get_node().get_type_name() == "Unsqueeze"
        ]
        insert(repeat, 0, lambda keys: ops.clamp(keys, -1e9, 1e9))

    assert set(plant(Build(tiny, RTN), fault)) == {"paged mode"}


def positions_from_the_token_axis(nodes):
    """Right for one unpadded prompt; wrong when decoding, and in the paged mode."""
    (port,) = nodes["position_ids"].output(0).get_target_inputs()
    ones = ops.add(ops.multiply(nodes["position_ids"], np.int64(0)), np.int64(1))
    port.replace_source_output(ops.subtract(ops.cumsum(ones, np.int64(1)), np.int64(1)).output(0))


@pytest.mark.parametrize("words", [(), W8A8], ids=["int4", "w8a8"])
def test_a_fault_that_only_generation_shows(tiny, words):
    failed = plant(Build(tiny, *words), positions_from_the_token_axis)
    assert "logits" not in failed
    assert {"sdpa mode, batched", "paged mode, batched"} <= set(failed)


def test_beams_that_do_not_follow_their_parents(tiny):
    def fault(nodes):
        for port in nodes["beam_idx"].output(0).get_target_inputs():
            port.replace_source_output(ops.multiply(nodes["beam_idx"], np.int32(0)).output(0))

    failed = plant(Build(tiny, RTN), fault)
    assert "sdpa mode, beams" in failed and "sdpa mode, greedy" not in failed


@pytest.mark.parametrize(("window", "also"), [(8, {"paged mode, batched"}), (4096, set())])
def test_a_window_that_the_paged_mode_drops(tmp_path, window, also):
    def fault(nodes):
        for attention in of_type(nodes, "ScaledDotProductAttention"):
            insert(attention, 3, lambda mask: ops.minimum(mask, np.float32(0)))

    build = Build(make_model(tmp_path / "m", model_type="mistral", sliding_window=window))
    assert build.verify()["passed"]
    failed = plant(build, fault)
    assert {"paged windows", *also} <= set(failed)
    assert not any(name.startswith(("sdpa", "logits")) for name in failed)


def test_a_wrong_activation_range(tiny):
    def fault(nodes):
        for port in range(1, 5):
            scale_constant(producer(producer(nodes[DOWN]), port), 0.05)

    failed = plant(Build(tiny, *W8A8), fault)
    assert DOWN in failed["activation ranges"]
    assert "integer products" in failed


def test_a_cut_weights_file(tiny):
    build = Build(tiny, RTN)
    (build.folder / "openvino_model.bin").write_bytes(build.weights[:1000])
    verdict = build.verify()
    assert not verdict["passed"] and verdict["kl"] is None
    assert "the runtime failed" in failed_checks(verdict)["logits"]


def test_lost_tokenizer_facts(tiny, model):
    write_tokenizer(model, add_bos=False)
    build, other = Build(tiny, RTN), Build(model, RTN)
    for path in other.folder.glob("openvino_tokenizer.*"):
        shutil.copy(path, build.folder)
    edit_json(build.folder / "generation_config.json", eos_token_id=2)
    (build.folder / "chat_template.jinja").write_text("{{ messages[0]['content'] }}")
    xml = build.folder / "openvino_tokenizer.xml"
    xml.write_text(xml.read_text("utf-8").replace("assistant", "robot"), "utf-8")
    assert set(failed_checks(build.verify())) == {"tokenizer", "generation_config.json", "chat template"}


def test_scoring_on_the_calibration_text_is_flagged(tiny, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(f"word{number}" for number in range(70)))
    words = (*W8A8, "calib.source=text.txt", f"verify.source={tmp_path / 'text.txt'}")
    for planned, is_noted in ((words, True), (words[:-1], False), (W8A8, False)):
        assert ("are the same file" in " ".join(plan_of(tiny, *planned).notes)) == is_noted
    same = Build(tiny, *words).verify()
    assert same["text"]["calibration_overlap"] > 0.5
    assert "also calibration text" in same["notes"][0]


def test_a_device_that_is_absent_is_not_claimed(tiny, monkeypatch):
    monkeypatch.setattr("qpipe.targets.openvino.verification.present_device", lambda device: "CPU")
    verdict = Build(tiny, "target.device=npu").verify()
    assert verdict["passed"] and not verdict["ran_on_target_device"]
    assert verdict["runtime"].endswith("on CPU")
