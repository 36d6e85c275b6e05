"""Vision-language models as a GGUF with its mmproj, in llama.cpp against transformers."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from gguf import GGUFReader
from tokenizers import Tokenizer

from qpipe.config.schema import TargetSettings
from qpipe.targets import load_target
from qpipe.targets.gguf.vision import MMPROJ_FILE, PROJECTORS
from tests.gguf_builds import WIDE, gguf, to_bfloat16
from tests.models import VOCAB, edit_json, edit_tensors, write_tokenizer
from tests.running import (
    CALIBRATED,
    ROOT,
    RTN,
    SMALL,
    computed,
    failed_checks,
    hashes,
    plan_of,
    qpipe,
    refused,
    report_of,
)
from tests.test_gguf_surveyed import DELTA, LLAMA4
from tests.zoo import write_tiny

pytestmark = pytest.mark.filterwarnings("ignore")
Q8, ON_AN_IMAGE = ("quant=q8_0", RTN), "on an image prompt"
COLOURS = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.27, 0.25, 0.3]}
TOWER = {"num_hidden_layers": 2, "intermediate_size": 64}
ADAPTER = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64)
DEEP = {"depth": 3, "intermediate_size": 64, "num_position_embeddings": 64}
QWEN = ({"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}, ["<|vision_start|>", "<|vision_end|>"])
QWEN_IDS = {"video_token_id": VOCAB - 2}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
IDEFICS = ({"size": {"longest_edge": 32}}, ["<fake_token_around_image>", "<global-img>", "\n\n"])
PIXTRAL = ({"image_processor_type": "PixtralImageProcessor", "patch_size": 4}, ["[IMG_BREAK]", "[IMG_END]"])
GEMMA4 = (
    {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "do_normalize": False},
    ["<|image>", "<image|>"],
)
CASES = {  # the type, changes to its config, its image processor's settings, and its markers
    "idefics3": ("idefics3", {"vision_config": TOWER}, *IDEFICS),
    "smolvlm with a square MLP": ("smolvlm", {}, *IDEFICS),
    "gemma3": ("gemma3", {"vision_config": TOWER}, {}, ["<start_of_image>", "<end_of_image>"]),
    "gemma4": (
        "gemma4",
        {"vision_config": TOWER | {"use_clipped_linears": True, "standardize": True}, "audio_token_id": VOCAB - 3}
        | QWEN_IDS,
        *GEMMA4,
    ),
    "internvl": (
        "internvl",
        {"vision_config": TOWER | {"use_mean_pooling": False, "attention_bias": True}},
        {"image_processor_type": "GotOcr2ImageProcessor"},
        ["<img>", "</img>"],
    ),
    "llama4": (
        "llama4",
        {"text_config": LLAMA4, "vision_config": {"num_hidden_layers": 2, "intermediate_size": 128} | ADAPTER},
        {"image_processor_type": "Llama4ImageProcessor"},
        ["<|image_start|>", "<|image|>", "<|image_end|>"],
    ),
    "llava": ("llava", {"vision_config": TOWER}, {"image_processor_type": "CLIPImageProcessor"}, []),
    "llava with SigLIP": (
        "llava",
        {"vision_config": TOWER | {"model_type": "siglip_vision_model"}}
        | {"vision_feature_layer": [1, -1], "vision_feature_select_strategy": "full"},
        {"image_processor_type": "SiglipImageProcessor"},
        [],
    ),
    "llava with Pixtral": (
        "llava",
        {"vision_config": TOWER | {"model_type": "pixtral", "hidden_act": "silu"}}
        | {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
        *PIXTRAL,
    ),
    "mistral3": ("mistral3", {"vision_config": TOWER}, *PIXTRAL),
    "qwen2_vl": ("qwen2_vl", {"vision_config": {"hidden_size": 128}, "text_config": MROPE} | QWEN_IDS, *QWEN),
    "qwen2_5_vl": ("qwen2_5_vl", {"vision_config": {"window_size": 112, "intermediate_size": 80}} | QWEN_IDS, *QWEN),
    **{
        name: (
            name,
            {"vision_config": DEEP | {"deepstack_visual_indexes": [1, 2]}}
            | QWEN_IDS
            | {"text_config": {"head_dim": 128, "num_hidden_layers": 3}},
            *QWEN,
        )
        for name in ("qwen3_vl", "qwen3_vl_moe")
    },
    **{
        name: (name, {"vision_config": DEEP, "text_config": DELTA} | QWEN_IDS, *QWEN)
        for name in ("qwen3_5", "qwen3_5_moe")
    },
}


def source_of(case, folder, **tower):
    kind, changes, processor, markers = CASES[case]
    source = write_tiny(kind, folder / "m", **changes | {"vision_config": changes.get("vision_config", {}) | tower})
    (source / "preprocessor_config.json").write_text(json.dumps(COLOURS | processor))
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(source / "tokenizer.json"))
    if kind == "gemma4":
        edit_tensors(source, _clip)
    return source


def _clip(tensors):
    for name in tensors:
        if match := re.search(r"put_(min|max)$", name):
            tensors[name] = torch.tensor(1.5 if match[1] == "max" else -1.2)


def nest(tensors):
    """As in the published checkpoints."""
    for name in [name for name in tensors if name.startswith("vision_tower.")]:
        tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)


def vision_types(build):
    return {own.name: own.tensor_type.name for own in GGUFReader(build.folder / MMPROJ_FILE).tensors}


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_sees_what_transformers_sees(case, tmp_path):
    build = gguf(source_of(case, tmp_path), "quant=none", "verify.max_kl=9", "verify.samples=1")
    verdict, departs = build.verify(), any("WARNING: unlike this model" in note for note in build.plan.notes)
    assert failed_checks(verdict) == {} and set(vision_types(build).values()) == {"F32"}
    assert departs == (case in ("llava", "gemma4", "internvl", "llama4"))
    assert (
        departs == ("from the source as it is" in str(verdict["notes"])) or case == "internvl"
    )  # later source has none
    assert verdict["other_kl"][ON_AN_IMAGE] < (1e-4 if "moe" in case else 1e-5)


@pytest.mark.parametrize("case", ["gemma3", "gemma4", "mistral3", "qwen2_5_vl", "qwen3_vl"])
def test_eight_bits_beside_a_solved_language_model(case, tmp_path):
    source = source_of(case, tmp_path)
    edit_tensors(source, to_bfloat16)
    build = gguf(source, "quant=q4_0", *CALIBRATED, "verify.max_kl=9", "verify.samples=1")
    types, size = vision_types(build), (build.folder / MMPROJ_FILE).stat().st_size
    assert failed_checks(build.verify()) == {} and size <= build.plan.vision_size < size + 10_000
    assert (types["v.blk.0.ffn_up.weight"], types["v.patch_embd.weight"]) == ("Q8_0", "F32")
    assert types["v.blk.0.ffn_down.weight"] == ("BF16" if case == "qwen2_5_vl" else "Q8_0")  # rows of 80


@pytest.mark.parametrize(
    ("case", "settings"),
    [("gemma3", {"do_rescale": True}), ("llava", {"rescale_factor": 0.002}), ("mistral3", {"do_normalize": False})],
)
def test_the_processors_defaults_and_scales_hold(case, settings, tmp_path):
    source = source_of(case, tmp_path)
    (source / "preprocessor_config.json").write_text(json.dumps(CASES[case][2] | settings))
    assert failed_checks(gguf(source, "quant=none", "verify.samples=1").verify()) == {}


def test_planted_faults_fail_the_image_prompt_alone(tmp_path):
    build = gguf(source_of("idefics3", tmp_path), *Q8, "verify.samples=1")
    whole = (path := build.folder / MMPROJ_FILE).read_bytes()

    def faults(change):
        path.write_bytes(whole)
        change(GGUFReader(path, "r+"))
        return failed_checks(build.verify())

    def reverse_rows(reader):
        rows = next(own.data for own in reader.tensors if own.name == "v.blk.1.attn_k.weight")
        rows[:] = rows[::-1].copy()

    def setting(key, value):
        return lambda reader: reader.fields[f"clip.vision.{key}"].parts[-1].fill(value)

    assert faults(lambda _: None) == {}
    for change, detail in (
        (reverse_rows, "to the dequantized model"),
        (setting("image_mean", 0.6), "to the dequantized model"),
        (setting("preproc_image_size", 16), "llama.cpp read"),
        (setting("block_count", 3), "llama-server ended"),
    ):
        found = faults(change)
        assert list(found) == ["image prompt"] and detail in found["image prompt"]


def test_the_command_builds_both_files_and_float_needs_no_new_solve(tmp_path):
    source = source_of("idefics3", tmp_path)
    words = (f"model={source}", *SMALL, *Q8, "target=gguf", "output=out")
    shown, report = qpipe(*words).stdout, report_of("out")
    assert ON_AN_IMAGE in shown and sorted(report["files"]) == [MMPROJ_FILE, "model.gguf"]
    assert all(said in Path("out/README.md").read_text() for said in ("image-text-to-text", MMPROJ_FILE, ON_AN_IMAGE))
    built = hashes("out/model")
    assert sorted(path.name for path in load_target(TargetSettings("gguf")).files_of(Path("out/model"))) == sorted(
        built
    )  # for compare
    assert hashes(gguf(source, *Q8, "threads=3").folder) == built
    assert hashes(gguf(source, *Q8, "model.text_only=true").folder) == {"model.gguf": built["model.gguf"]}
    qpipe(*words, "target.float_vision=true", "until=export")
    assert computed("out") == ["export"] and hashes("out/model")["model.gguf"] == built["model.gguf"]
    assert {own.tensor_type.name for own in GGUFReader(f"out/model/{MMPROJ_FILE}").tensors} == {"F32"}


def test_llama4_needs_no_torchvision(tmp_path):
    load_target(TargetSettings("gguf")).preflight_vision(source := source_of("llama4", tmp_path))
    assert failed_checks(gguf(source, *Q8, "verify.samples=1").verify()) == {}


def test_a_size_limit_covers_both_files(tmp_path):
    source = write_tiny("llava", tmp_path / "m", vision_config=TOWER | {"hidden_size": 128}, text_config=WIDE)
    (source / "preprocessor_config.json").write_text(json.dumps(COLOURS))
    build = gguf(source, "quant=q4_k_m", "quant.max_size=1.2MB", *CALIBRATED)
    assert 1.05e6 < sum(path.stat().st_size for path in build.folder.iterdir()) <= 1.2e6


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("gemma3", {"hidden_act": "relu"}, "the activation relu"),
        ("gemma3", {"num_hidden_layers": 3}, "nothing for v.blk.2."),
        ("gemma3", {"patch_size": "big"}, "absent or damaged"),
        ("qwen2_5_vl", {"window_size": 56}, "window_size=56"),
        ("internvl", {"image_size": [8, 32]}, "image_size=[8, 32]"),
        ("mistral3", {"rope_parameters": {"rope_type": "axial", "rope_theta": 50.0}}, "rope_theta=50"),
    ],
)
def test_a_tower_that_llama_cpp_would_compute_otherwise_is_refused(case, changes, cause, tmp_path):
    config = (source := source_of(case, tmp_path)) / "config.json"
    edit_json(config, vision_config=json.loads(config.read_text())["vision_config"] | changes)
    message = refused(source, *Q8, "target=gguf")
    assert cause in message and "add model.text_only=true" in message


def test_a_missing_processor_or_marker_is_refused(tmp_path):
    write_tokenizer(source := source_of("gemma3", tmp_path))
    assert "'<start_of_image>', '<end_of_image>': the tokenizer has no" in refused(source, *Q8, "target=gguf")
    (source / "preprocessor_config.json").unlink()
    assert "no preprocessor_config.json" in refused(source, *Q8, "target=gguf")
    assert "text-only" in " ".join(plan_of(source, *Q8, "target=gguf", "model.text_only=true").notes)


def test_every_type_is_tested_and_in_the_docs():
    assert {own[0] for own in CASES.values()} == set(PROJECTORS)
    assert all(f"`{name}`" in (ROOT / "docs/gguf-vision.md").read_text("utf-8") for name in PROJECTORS)


@pytest.mark.parametrize("case", ["gemma3", "llava"])
def test_the_names_of_the_published_checkpoints_give_the_same_files(case, tmp_path):
    flat = hashes(gguf(source := source_of(case, tmp_path), *Q8).folder)
    edit_tensors(source, nest)
    build = gguf(source, *Q8, "verify.samples=1")
    assert hashes(build.folder) == flat and failed_checks(build.verify()) == {}


@pytest.mark.parametrize("case", ["gemma3", "idefics3"])
def test_an_adapter_may_change_the_language_model_alone(case, tmp_path):
    source = source_of(case, tmp_path)
    for name, layers in (("text", ["down_proj"]), ("both", ["down_proj", "fc1"])):
        base = transformers.AutoModelForImageTextToText.from_pretrained(source)
        peft.get_peft_model(base, peft.LoraConfig(target_modules=layers, init_lora_weights=False)).save_pretrained(name)
    assert failed_checks(gguf("./text", *Q8, "verify.samples=1").verify()) == {}
    assert "changes the vision part too" in refused("./both", *Q8, "target=gguf")
