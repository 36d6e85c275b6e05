"""Vision-language models in GenAI's VLMPipeline, against transformers."""

import json
import re

import openvino as ov
import openvino_genai as genai
import pytest
from tokenizers import Tokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from qpipe.errors import REFUSED
from qpipe.targets.openvino.pipelines import modes_of
from qpipe.targets.openvino.vision import MARKERS, UNWRITTEN, file_of
from tests.models import VOCAB, edit_json
from tests.running import CALIBRATED, RTN, SMALL, Build, computed, failed_checks, hashes, qpipe, refused, report_of
from tests.test_gguf_vision import CASES, COLOURS, ON_AN_IMAGE
from tests.zoo import write_tiny

pytestmark = pytest.mark.filterwarnings("ignore")
LIGHT = ("verify.max_kl=9", "verify.samples=1")
SEEING_AHEAD = {"text_config": {"use_bidirectional_attention": "vision", "sliding_window": 80}}  # an image fits in it
WINDOWED = {"num_hidden_layers": 3, "layer_types": ["window_attention"] * 2 + ["full_attention"]}
MUSE = ("", {"vision_config": WINDOWED, "out_hidden_size": 128, "video_token_id": VOCAB - 2}, {"patch_size": 4}, [])


def source_of(kind, folder, **changes):
    _, own, processor, _ = MUSE if kind == "muse_glimmer" else CASES[kind]
    source, markers = write_tiny(kind, folder / "m", **own | changes), MARKERS[kind]
    side = json.loads((source / "config.json").read_text())["vision_config"].get("image_size", 16)
    square = {"height": side, "width": side}
    sizes = {
        "llava": {"size": {"shortest_edge": side}, "crop_size": square},
        "gemma3": {"size": square},
        "gemma4": {"max_soft_tokens": 70},
        "muse_glimmer": {"max_image_tokens": 35},  # 5 by 7, which windows of 2 by 2 do not fill
    }.get(kind, {"size": {"shortest_edge": 256, "longest_edge": 128**2}})
    (source / "preprocessor_config.json").write_text(json.dumps(processor | sizes))  # GenAI lacks the default colours
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens(markers.tokens)
    tokenizer.save(str(source / "tokenizer.json"))
    ids = dict.fromkeys(["image_token_id", "image_token_index"], tokenizer.token_to_id(markers.token))
    edit_json(source / "config.json", **ids)
    return source


def image_misses(verdict):
    checks = (own for own in verdict["fidelity"]["checks"] if own["name"].endswith("image prompt"))
    return {own["name"].split()[0]: float(re.search(r"by (\S+)", own["detail"])[1]) for own in checks}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *((kind, {}) for kind in ("gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "muse_glimmer")),
        ("gemma4", SEEING_AHEAD),
    ],
)
def test_genai_sees_what_transformers_sees(kind, changes, tmp_path):
    build = Build(source_of(kind, tmp_path, **changes), "quant=none", *LIGHT)
    verdict, warns = build.verify(), "one position too early" in str(build.plan.notes)
    assert failed_checks(verdict) == {} and warns == (kind == "gemma3")
    assert set(misses := image_misses(verdict)) == ({"paged"} if warns else {"sdpa", "paged"})
    assert set(modes_of(build.folder, "CPU")) == set(misses)
    assert max(misses.values()) < 1e-4 and verdict["other_kl"][ON_AN_IMAGE] == 0


def test_eight_bits_beside_a_solved_language_model_and_a_planted_fault(tmp_path):
    build = Build(source := source_of("llava", tmp_path), *CALIBRATED, *LIGHT)
    verdict, tower = build.verify(), (build.folder / file_of("vision_embeddings")).with_suffix(".bin")
    assert failed_checks(verdict) == {} and verdict["other_kl"][ON_AN_IMAGE] > 0
    assert verdict["passed"] and not [note for note in verdict["notes"] if "gives no answer" in note]
    floats = Build(source, RTN, "target.float_vision=true", *LIGHT)
    assert tower.stat().st_size < 0.5 * (floats.folder / tower.name).stat().st_size
    assert hashes(Build(source, RTN, "target.float_vision=true", "threads=2").folder) == hashes(floats.folder)
    edit_json(build.folder / "preprocessor_config.json", image_mean=[0.0] * 3)
    assert set(failed_checks(build.verify())) == {"sdpa mode, image prompt", "paged mode, image prompt"}


def test_the_plan_refuses_what_genai_cannot_show_a_model(tmp_path):
    source = source_of("llava", tmp_path)
    assert "NPUs" in refused(source, "target.device=npu")
    (source / "tokenizer.json").write_text((source / "tokenizer.json").read_text().replace("<image>", "<picture>"))
    assert "GenAI marks this family's images with <image>" in refused(source)
    message = refused(write_tiny("idefics3", tmp_path / "i"))
    assert "VLMPipeline has no type idefics3" in message and "model.text_only=true" in message
    assert "no projector for llava_next" in refused(write_tiny("llava_next", tmp_path / "n"))


def test_the_types_that_genai_is_said_to_have_or_lack(tmp_path):
    def is_known(kind):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
        with pytest.raises(RuntimeError) as raised:
            genai.VLMPipeline(tmp_path, "CPU")
        return f"Unsupported '{kind}'" not in str(raised.value)

    given = ov.opset13.parameter([1])
    ov.save_model(ov.Model([ov.opset13.relu(given)], [given]), tmp_path / file_of("language"))
    kinds = {*MARKERS, *UNWRITTEN, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    assert set(filter(is_known, kinds)) == {*MARKERS, *UNWRITTEN}


def test_the_command_keeps_within_a_size_and_times_the_build(tmp_path):
    words = (f"model={source_of('llava', tmp_path)}", "quant.max_size=3.2MB", *CALIBRATED, *SMALL, "output=out")
    qpipe(*words, "verify.max_kl=9")
    report = report_of("out")
    assert report["verify"]["passed"] and set(report["benchmark"]["modes"]) == {"sdpa", "paged"}
    assert sum(path.stat().st_size for path in (tmp_path / "out" / "model").iterdir()) <= 3.2e6
    qpipe(*words, "target.float_vision=true", "until=export")
    assert computed("out") == ["export"]


def test_a_template_that_takes_only_parts_still_shows_the_users_text(tmp_path):
    source = source_of("llava", tmp_path)
    (source / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m['role'] | capitalize }}: "
        "{% for part in m['content'] | selectattr('type', 'equalto', 'text') %}"
        "{{ part['text'] }}{% endfor %};{% endfor %}"
    )
    build = Build(source, "quant=int8", "model.text_only=true", *LIGHT)
    assert genai.Tokenizer(build.folder).apply_chat_template([{"role": "user", "content": "Hi"}], True) == "User: Hi;"
    assert failed_checks(build.verify()) == {}


@pytest.mark.parametrize("target", ["openvino", "gguf"])
def test_a_processor_that_does_not_load_is_refused_before_any_stage(target, tmp_path):
    source = source_of("gemma3", tmp_path)
    edit_json(source / "preprocessor_config.json", image_processor_type="AcmeImageProcessor", **COLOURS)
    done = qpipe(f"model={source}", f"target={target}", *CALIBRATED, status=REFUSED)
    assert "image processor" in done.stderr and "model.text_only=true" in done.stderr
