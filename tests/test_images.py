"""Rows with images in calibration and scoring, and the image prompt of builds in transformers' layout."""

import base64
import io
import json
import re
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from qpipe.checkpoint.words import pack_words
from qpipe.errors import REFUSED
from qpipe.evaluate.images import answer_logits
from qpipe.evaluate.reference import opened
from qpipe.formats import IntegerFormat
from qpipe.model.images import read_samples
from qpipe.solver import blocks
from qpipe.solver.calibration.drawn import drawn_rows
from qpipe.solver.calibration.image_rows import read_image_rows
from qpipe.solver.calibration.sources import find_text
from qpipe.solver.methods import IMAGES_FILE, TOKENS_FILE
from qpipe.stages.verify import ON_IMAGES
from qpipe.targets._transformers import verification
from qpipe.targets.image_prompt import draw
from tests.models import edit_json, edit_tensors
from tests.packed_builds import config_of
from tests.running import CALIBRATED, RTN, SMALL, W8A8, Build, computed, failed_checks, hashes, plan_of, qpipe, refused
from tests.test_data import rows
from tests.test_gguf_vision import CASES
from tests.zoo import write_tiny

pytestmark = pytest.mark.filterwarnings("ignore")
CT = ("target=compressed_tensors", "verify.max_kl=9")
SQUARE = {"height": 16, "width": 16}
QWEN = (
    "<|vision_start|><|image_pad|><|vision_end|>",
    {"image": "<|image_pad|>", "vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"},
    {},
    {"size": {"shortest_edge": 256, "longest_edge": 1024}},
)
IDEFICS = (
    "<image>",
    {"image": "<image>", "fake_image": "<fake_token_around_image>", "global_image": "<global-img>"},
    {"image_seq_len": 4},
    {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
)
PROCESSORS = {  # an image's place in a prompt, the special tokens, and the settings of the two processors
    "llava": (
        "<image>\n",
        {"image": "<image>"},
        {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        {"size": {"shortest_edge": 16}, "crop_size": SQUARE},
    ),
    "gemma3": ("<boi>", {"boi": "<boi>", "image": "<soft>", "eoi": "<eoi>"}, {"image_seq_length": 4}, {"size": SQUARE}),
    **{kind: QWEN for kind in CASES if kind.startswith("qwen")},
    "mistral3": (
        "[IMG]",
        {"image": "[IMG]", "image_break": "[IMG_BREAK]", "image_end": "[IMG_END]"},
        {"patch_size": 4, "spatial_merge_size": 2},
        {"size": {"longest_edge": 16}},
    ),
    "gemma4": (
        "<|image|>",
        {role: f"<|{role}|>" for role in ("image", "boi", "eoi", "audio", "boa", "eoa", "video")},
        {},
        {"max_soft_tokens": 70},
    ),
    "idefics3": IDEFICS,
    "smolvlm": IDEFICS,
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else PLACE }}{% endfor %}{% endif %};{% endfor %}"
)
ASKED, SAID, IMAGE = "What is it?", "A red circle.", {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def chat(*asked, said=SAID):
    return [{"role": "user", "content": list(asked)}, {"role": "assistant", "content": [text(said)]}]


def seeing(case, folder):
    kind, changes, images, _ = CASES["smolvlm with a square MLP" if case == "smolvlm" else case]
    place, tokens, settings, sizes = PROCESSORS[kind]
    source = write_tiny(kind, folder / "m", **changes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_special_tokens({"extra_special_tokens": list(tokens.values())})
    tokenizer.init_kwargs |= {f"{role}_token": token for role, token in tokens.items()}
    tokenizer.chat_template = TEMPLATE.replace("PLACE", repr(place))
    tokenizer.save_pretrained(source)
    ids = dict.fromkeys(["image_token_id", "image_token_index"], tokenizer.convert_tokens_to_ids(tokens["image"]))
    edit_json(source / "config.json", **ids)
    (source / "processor_config.json").write_text(json.dumps(settings))
    (source / "preprocessor_config.json").write_text(json.dumps(images | sizes))
    return source


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    """Shared: do not change it."""
    return seeing("llava", tmp_path_factory.mktemp("llava"))


def encoded(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


PICTURE = draw(40, 30)
ADDRESS = "data:image/png;base64," + base64.b64encode(encoded(PICTURE)).decode()
SHAREGPT = [{"from": "human", "value": f"<image>\n{ASKED}"}, {"from": "gpt", "value": SAID}]
FORMS = {
    "LLaVA's": {"id": 1, "image": "shots/a.png", "conversations": SHAREGPT},
    "saved on Windows": {"Images": ["shots\\a.png"], "conversations": SHAREGPT},
    "TRL's": {"images": ["shots/a.png"], "messages": chat(IMAGE | {"text": None}, text(ASKED))},
    "a path in the part": {"messages": chat(IMAGE | {"image": "shots/a.png"}, text(ASKED))},
    "OpenAI's": {"messages": chat({"type": "image_url", "image_url": {"url": ADDRESS}}, text(ASKED))},
    "a bare conversation": chat(IMAGE | {"url": ADDRESS}, text(ASKED)),
    "the Cauldron's": {"images": ["shots/a.png"], "texts": [{"user": ASKED, "assistant": SAID, "source": "x"}]},
    "a column of any name": {"filepath": "shots/a.png ", "prompt": ASKED, "response": SAID},
    "a question with no mark": {"file_name": "shots/a.png", "question": ASKED, "answer": SAID},
}


def shots(count=1):
    Path("data/shots").mkdir(parents=True, exist_ok=True)
    PICTURE.save("data/shots/a.png")
    for number in range(1, count):
        noise = np.random.default_rng(number).integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(noise).save(f"data/shots/{number}.png")


def only_row(*paths):
    (row,) = read_image_rows(list(map(Path, paths)), None, None).rows
    return row.messages, [own.tobytes() for own in row.pictures()]


@pytest.mark.parametrize("form", FORMS)
def test_rows_as_people_have_them(form):
    shots()
    file = rows({"text": "no image"}, FORMS[form], name="data/a.jsonl")
    assert only_row(file) == (chat(IMAGE, text(ASKED)), [PICTURE.tobytes()])
    assert read_image_rows([file], None, None).share == 0.5


def test_tables_and_folders():
    shots()
    table = datasets.Dataset.from_dict({"jpg": [PICTURE], "caption": [[SAID]]})
    table.to_parquet("a.parquet")
    table.save_to_disk("saved")
    rows({"file_name": "a.png", "text": SAID}, name="data/shots/metadata.jsonl")
    for source in ("a.parquet", "saved", "data/shots"):
        files = find_text("calib.source", source, "calibration").fetch()
        assert only_row(*files) == (chat(IMAGE), [PICTURE.tobytes()])


def test_pictures_are_upright_opaque_and_bounded():
    (exif := Image.Exif())[0x0112] = 6  # taken with the camera on its side
    Image.new("RGB", (4000, 2000), "red").save("turned.jpg", exif=exif)
    Image.new("RGBA", (8, 8)).save("clear.png")
    (row,) = read_image_rows([rows({"images": ["turned.jpg", "clear.png"], "text": SAID})], None, None).rows
    turned, clear = row.pictures()
    assert turned.size == (512, 1024) and clear.getcolors() == [(64, (255, 255, 255))]


@pytest.mark.parametrize(("dtype", "white", "name"), [(np.uint16, 65535, "a.png"), (np.float32, 1, "a.tif")])
def test_deep_pictures_keep_their_greys(dtype, white, name):
    Image.fromarray((np.array([[0, 0.2, 1]]) * white).astype(dtype)).save(name)
    assert only_row(rows({"image": name, "text": SAID}))[1] == [bytes([0] * 3 + [51] * 3 + [255] * 3)]


def test_data_with_no_image_or_no_text_is_named(llava):
    assert "no row has an image" in str(plan_of(llava, *CT, f"calib.source={rows({'text': 'see a.png'})}").notes)
    shots()
    assert "no text that goes with them" in refused(llava, *CT, "calib.source=data/shots")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "gone.png", "text": SAID}, "gone.png, which is not there"),
        ({"image": "a.jsonl", "text": SAID}, "its format is unknown"),
        ({"image": "data:image/png;base64,abc", "text": SAID}, "cannot be read"),
        ({"image": 7, "text": SAID}, "is no path"),
        ({"image": ADDRESS, "messages": chat(IMAGE, IMAGE)}, "2 places for images, and 1 image"),
    ],
)
def test_the_plan_refuses_a_bad_image_only_where_it_would_be_used(llava, tiny, row, cause):
    asked = (*CT, f"calib.source={rows({'text': SAID}, row)}")
    message = refused(llava, *asked)
    assert "a.jsonl, line 2" in message and cause in message and "calib.images=0" in message
    assert plan_of(llava, *asked, "calib.images=0").calibration.images == plan_of(tiny, *asked).calibration.images == 0


def test_no_image_is_fetched(llava):
    plan = plan_of(llava, *CT, f"calib.source={rows({'image': 'http://127.0.0.1:9/a.png', 'text': SAID})}")
    assert "fetches no image" in str(plan.notes) and plan.calibration.image_share == 0


def test_calibration_and_scoring_draw_different_pictures_and_always_the_same():
    first, again, scoring = (
        [row.images[0].tobytes() for row in drawn_rows(use, 12)] for use in ("calibration", "calibration", "scoring")
    )
    assert first == again and len({*first, *scoring}) == 24


@pytest.mark.parametrize("kind", ["llava", "gemma3", "idefics3"])  # transformers' others need torchvision
def test_a_sample_is_what_transformers_makes_and_computes(kind, tmp_path):
    source, other = seeing(kind, tmp_path), PICTURE.rotate(90)
    shots()
    other.save("data/b.png")
    data = rows({"images": ["shots/a.png", "b.png"], "messages": chat(IMAGE, text(ASKED), IMAGE)}, name="data/a.jsonl")
    build = Build(source, *CT, *CALIBRATED, f"calib.source={data}", until="calibrate")
    (sample,), stored = read_samples(build.root / "calibrate" / IMAGES_FILE), build.stage("load").model()
    inputs = transformers.AutoProcessor.from_pretrained(source).apply_chat_template(
        chat(IMAGE | {"image": PICTURE}, text(ASKED), IMAGE | {"image": other}),
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    with torch.no_grad():
        expected = transformers.AutoModelForImageTextToText.from_pretrained(source)(**inputs).logits[0].numpy()
    found = answer_logits(opened(stored), stored.floats, sample)
    assert torch.equal(sample.tokens, inputs["input_ids"]) and len(found) > len(SAID) // 4
    np.testing.assert_allclose(found, expected[-len(found) :], atol=1e-4)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_the_default_has_drawn_pictures(kind, tmp_path):
    build = Build(seeing(kind, tmp_path), *CT, "calib.samples=32", "calib.seq_len=64")
    facts, verdict = json.loads((build.root / "calibrate/calibration.json").read_text()), build.verify()
    assert facts["notes"] == verdict["notes"] == [] and failed_checks(verdict) == {}
    assert 256 <= facts["images"]["tokens"] < 400 and abs(facts["tokens"] - 2048) <= 32
    assert 0 < verdict["other_kl"][ON_IMAGES] == verdict["images"]["kl"]
    assert {"image prompt", "outside loader, image prompt"} < {own["name"] for own in verdict["fidelity"]["checks"]}


@pytest.mark.parametrize("case", ["idefics3", "smolvlm", "mistral3", "gemma4", "qwen2_vl", "qwen2_5_vl", "qwen3_5"])
def test_a_build_answers_about_a_picture_in_transformers(case, tmp_path):
    verdict = Build(seeing(case, tmp_path), *CT, RTN, "verify.samples=1").verify()
    assert failed_checks(verdict) == {} and verdict["notes"] == [] and verdict["images"]["kl"] > 0
    assert "outside loader, image prompt" in {own["name"] for own in verdict["fidelity"]["checks"]}


def test_a_tower_that_only_a_forward_pass_unpacks_fails_verification(llava):
    build, pattern = Build(llava, *CT, RTN), r".*vision_tower.*\.fc1$"
    tower, fmt = build.model.source, IntegerFormat(8, symmetric=True)

    def pack(tensors):
        for name in [name for name in tensors if re.match(pattern, name.removesuffix(".weight"))]:
            weight = fmt.round_to_nearest(tower.rows(name)).weight
            parts = {"packed": pack_words(fmt.unsigned(weight)[0], 8), "scale": weight.scales, "shape": weight.shape}
            tensors |= {f"{name}_{key}": torch.tensor(own) for key, own in parts.items()}
            del tensors[name]

    edit_tensors(build.folder, pack)
    settings = config_of(build)["quantization_config"]
    settings["ignore"] = [name for name in settings["ignore"] if not re.match(f"{pattern}|re:.*vision_tower", name)]
    eight_bits = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    settings["config_groups"]["tower"] = {"targets": [f"re:{pattern}"], "weights": eight_bits}
    edit_json(build.folder / "config.json", quantization_config=settings)
    with patch.object(verification, "agreement", partial(verification.agreement, limit=0.1)):  # for that rounding
        assert "no attribute 'weight'" in failed_checks(build.verify())["outside loader, image prompt"]


def own_data():
    """The settings for noise to calibrate on, and for other noise to score on."""
    shots(65)
    listed = [{"image": f"shots/{number}.png", "text": "A view of " + "ab"[number % 2]} for number in range(1, 65)]
    files = rows(*listed[:48], name="data/a.jsonl"), rows(*listed[48:], name="data/b.jsonl")
    return f"calib.source={files[0]}", f"verify.source={files[1]}", "verify.images=16"


def test_calibration_on_images_lowers_the_error_on_others(llava):
    builds = (Build(llava, *CT, *CALIBRATED, *own_data(), f"calib.images={count}") for count in (48, 0))
    with_them, without = (own.verify()["other_kl"][ON_IMAGES] for own in builds)
    assert with_them < 0.9 * without


def test_statistics_cover_the_images(llava):
    asked = (*CT, *W8A8, own_data()[0], "calib.images=2")
    before = hashes(Build(llava, *asked, until="calibrate").root / "calibrate")
    PICTURE.save("data/shots/1.png")
    after = hashes(Build(llava, *asked, until="calibrate").root / "calibrate")
    assert {name for name in before if before[name] == after[name]} == {TOKENS_FILE}


def test_the_same_bytes_at_any_thread_count_and_after_an_interruption(tmp_path, monkeypatch):
    source = seeing("qwen3_vl", tmp_path)  # its features enter after each of the first blocks
    whole, build = (Build(source, *CT, *CALIBRATED, "calib.images=3", f"threads={count}") for count in (1, 2))
    assert all(hashes(build.root / own) == hashes(whole.root / own) for own in ("calibrate", "quantize"))
    shutil.rmtree(build.root / "quantize"), shutil.rmtree(build.root / "quantize.work")
    solve, blocks_seen = blocks.BlockSolver.solve_group, []

    def stop_once(self, linears, waiting):
        blocks_seen.append(linears[0].block)
        if blocks_seen[-1] == 1 and blocks_seen.count(1) == 1:
            raise KeyboardInterrupt
        return solve(self, linears, waiting)

    monkeypatch.setattr(blocks.BlockSolver, "solve_group", stop_once)
    with pytest.raises(KeyboardInterrupt):
        build.run("quantize")
    build.run("quantize")
    assert 0 not in blocks_seen[blocks_seen.index(1) :] and hashes(build.root / "quantize") == hashes(
        whole.root / "quantize"
    )


def test_a_changed_image_is_never_taken_from_the_cache(llava):
    command = (f"model={llava}", *CT, *SMALL, *CALIBRATED, own_data()[0], "until=export", "output=out")
    assert "with images in 75% of them" in (shown := qpipe(*command).stdout) and "rows with images)" in shown
    before = hashes("out/model")
    PICTURE.save("data/shots/1.png")
    assert "image files are not the build's" in qpipe("reproduce", "out", status=REFUSED).stderr
    qpipe(*command)
    assert "calibrate" in computed("out") and hashes("out/model") != before


def test_a_row_that_cannot_be_shown_is_left_out_with_a_note(llava):
    shots()
    Path("data/cut.png").write_bytes(encoded(PICTURE)[:200])
    data = rows({"image": "cut.png", "text": SAID}, {"image": "shots/a.png", "text": SAID}, name="data/a.jsonl")
    verdict = Build(llava, *CT, RTN, f"verify.source={data}").verify()
    assert verdict["images"]["rows"] == 1 and "1 row(s) cannot be used" in str(verdict["notes"])


def test_faults_in_the_vision_part_fail_verification(llava):
    build = Build(llava, *CT, RTN)
    settings = (build.folder / "preprocessor_config.json").read_text()
    edit_json(build.folder / "preprocessor_config.json", image_mean=[0.0] * 3)
    assert set(failed_checks(build.verify())) == {"image prompt"}
    (build.folder / "preprocessor_config.json").write_text(settings)
    edit_tensors(build.folder, lambda own: [own[name].zero_() for name in own if name.endswith("linear_2.weight")])
    assert set(failed_checks(build.verify())) == {"image prompt"}


def test_the_limit_on_quality_holds_for_images(llava):
    verdict = Build(llava, *CT, RTN, *own_data()[1:]).verify()
    text_kl, image_kl = verdict["kl"], verdict["other_kl"][ON_IMAGES]
    limit = f"verify.max_kl={(text_kl + image_kl) / 2}"
    assert text_kl < image_kl and not Build(llava, CT[0], RTN, *own_data()[1:], limit).verify()["quality"]["passed"]
