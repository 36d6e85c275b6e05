"""Phi-3-vision, which has no class in transformers, in GenAI's VLMPipeline."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import CLIPVisionConfig, CLIPVisionModel

from qpipe.model.stream import StreamedPass, Weights
from qpipe.targets.openvino.generation import ask
from qpipe.targets.openvino.pipelines import open_pipeline
from qpipe.targets.openvino.vision import file_of, phi3
from tests.families import new_model, saved
from tests.models import edit_json, edit_tensors
from tests.running import CALIBRATED, Build, failed_checks, refused
from tests.test_gguf_vision import COLOURS, ON_AN_IMAGE
from tests.test_openvino_vision import LIGHT, image_misses
from tests.zoo import seed_weights

pytestmark = pytest.mark.filterwarnings("ignore")
VISION = "model.vision_embed_tokens."
EMBEDDING = {
    "embedding_cls": "image",
    "hd_transform_order": "sub_glb",
    "projection_cls": "mlp",
    "use_hd_transform": True,
    "with_learnable_separator": True,
}
TOWER = {"image_dim_out": 1024, "model_name": "openai/clip-vit-large-patch14-336", "name": "clip_vision_model"}


def new_parts(hidden):
    """GenAI takes only the real width and count of patches."""
    sizes = {"hidden_size": 1024, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 16}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        clip = CLIPVisionModel(CLIPVisionConfig(**sizes, image_size=336, patch_size=14)).eval()
        projection = torch.nn.Sequential(
            torch.nn.Linear(4096, hidden), torch.nn.GELU(), torch.nn.Linear(hidden, hidden)
        )
        seed_weights(clip), seed_weights(projection)
        return clip, projection, {"sub_GN": torch.randn(1, 1, 1, 4096), "glb_GN": torch.randn(1, 1, 4096)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """With the released checkpoints' names, and their older spelling of the config."""
    model = new_model("phi3 longrope, partial")
    folder, (clip, projection, separators) = (
        saved(model, tmp_path_factory.mktemp("m")),
        new_parts(model.config.hidden_size),
    )
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_json(
        folder / "config.json",
        model_type="phi3_v",
        architectures=["Phi3VForCausalLM"],
        auto_map={"AutoModelForCausalLM": "modeling_phi3_v.Phi3VForCausalLM"},
        embd_layer=EMBEDDING,
        img_processor=TOWER | {"num_img_tokens": 144},
        rope_parameters=None,
        rope_scaling={"type": "su", "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]},
        original_max_position_embeddings=4096,
        max_position_embeddings=131072,
        sliding_window=131072,
        _attn_implementation="flash_attention_2",
    )
    own = {f"img_processor.vision_model.{name}": tensor for name, tensor in clip.state_dict().items()}
    own |= {f"img_projection.{name}": tensor for name, tensor in projection.state_dict().items()} | separators
    edit_tensors(folder, lambda tensors: tensors.update({VISION + name: tensor for name, tensor in own.items()}))
    processor = {"auto_map": {"AutoImageProcessor": "image_processing_phi3_v.Phi3VImageProcessor"}, "num_crops": 4}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | COLOURS))
    return folder


@pytest.fixture(scope="module")
def exact(source, tmp_path_factory):
    return Build(source, "quant=none", *LIGHT, parent=tmp_path_factory.mktemp("build"))


def test_genai_sees_what_the_reference_sees(exact):
    verdict = exact.verify()
    assert failed_checks(verdict) == {} and set(misses := image_misses(verdict)) == {"sdpa", "paged"}
    assert max(misses.values()) < 1e-4 and verdict["other_kl"][ON_AN_IMAGE] == 0


def test_genai_takes_a_wide_picture_for_a_tall_one_and_the_plan_warns(exact):
    """Each row of features ends in a separator, and a tall picture of three crops has 24 rows more."""
    pipeline = open_pipeline(exact.folder, "paged", "CPU", 1)
    wide, tall = (ask(pipeline, "What?", 1, np.zeros((*size, 3), np.uint8)) for size in ((112, 336), (336, 112)))
    assert wide.prompt_length - tall.prompt_length == 24 and "not square" in str(exact.plan.notes)


@torch.no_grad()
def test_the_features_are_those_of_clips_second_to_last_layer(exact):
    model, crops = exact.model, torch.from_numpy(np.random.default_rng(0).standard_normal((1, 3, 336, 336), "f"))
    network, (clip, *_) = phi3.open_embedding(model.source), new_parts(model.spec.hidden_size)
    with StreamedPass(Weights(network, model.floats)).active():
        patches = network.module.patches(crops)
    assert torch.allclose(patches, clip(crops, output_hidden_states=True).hidden_states[-2][:, 1:], atol=1e-4)


def test_eight_bits_within_the_plans_size_and_a_planted_fault(source, exact):
    build = Build(source, *CALIBRATED, "quant.max_size=18MB", *LIGHT)
    verdict, config = build.verify(), json.loads((build.folder / "config.json").read_text())
    assert failed_checks(verdict) == {} and verdict["other_kl"][ON_AN_IMAGE] > 0
    assert sum(path.stat().st_size for path in build.folder.iterdir()) <= 18e6
    for part in ("vision_embeddings", "vision_projection"):
        small, large = ((own.folder / file_of(part)).with_suffix(".bin").stat().st_size for own in (build, exact))
        assert small < 0.5 * large
    edit_json(build.folder / "config.json", sub_GN=[config["glb_GN"]], glb_GN=config["sub_GN"][0])
    assert set(failed_checks(build.verify())) == {"sdpa mode, image prompt", "paged mode, image prompt"}


def test_the_plan_refuses_what_genai_would_compute_otherwise(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "m")
    edit_json(folder / "config.json", embd_layer=EMBEDDING | {"hd_transform_order": "glb_sub"})
    edit_json(folder / "preprocessor_config.json", num_crops=0, image_std=[1, 0, 1])
    edit_tensors(folder, lambda tensors: tensors.pop(f"{VISION}img_projection.2.bias"))
    message = refused(folder)
    for words in ("hd_transform_order='sub_glb'", "num_crops=0", "image_std", "img_projection.2.bias", "text_only"):
        assert words in message
