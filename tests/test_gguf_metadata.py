"""What a GGUF build says of itself, and the text that llama.cpp makes of its tokens."""

import json
import subprocess
from pathlib import Path

import gguf as package
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from qpipe.checkpoint.gguf.header import read_gguf
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.targets.gguf import llama_cpp
from qpipe.targets.gguf.container import Tensor, write_gguf
from qpipe.targets.gguf.parity import compare_tokenizers
from qpipe.targets.gguf.server import serving
from qpipe.targets.gguf.vocabulary import tokenizer_bytes, tokenizer_keys
from tests.gguf_builds import file_of, gguf, keys_of, token_ids
from tests.hub import files_of
from tests.models import END, SPECIAL
from tests.running import RTN, computed, failed_checks, qpipe

Q8 = ("quant=q8_0", RTN)
CARD = "---\nlicense: other\nlicense_name: acme-1\nlanguage:\n- en\n- no\ntags: chat\n---\n# A model\n"


def general(path):
    return {key[8:]: value for key, (value, _) in keys_of(path).items() if key.startswith("general.")}


def failures(source, keys):
    return {own.name: own.detail for own in compare_tokenizers(load_tokenizer(source), source, keys) if not own.passed}


def test_a_model_from_the_hub_has_its_name_licence_and_base(hub, model):
    (model / "README.md").write_text(CARD)
    hub.publish("acme/Tiny-0.2M-Instruct", files_of(model))
    qpipe("model=acme/Tiny-0.2M-Instruct", "target=gguf", *Q8, "until=export", "output=out")
    assert (
        general("out/model/model.gguf").items()
        >= {
            "name": "Tiny-0.2M-Instruct",
            "basename": "Tiny",
            "finetune": "Instruct",
            "size_label": "0.2M",
            "license": "other",
            "license.name": "acme-1",
            "languages": ["en", "no"],
            "tags": ["chat"],
            "base_model.0.repo_url": "https://huggingface.co/acme/Tiny-0.2M-Instruct",
        }.items()
    )


def test_a_size_limit_keeps_little_more_for_a_real_vocabulary_than_it_takes(smollm2):
    keys = tokenizer_keys(load_tokenizer(smollm2.folder), smollm2.folder, 50_000)
    write_gguf(path := Path("vocabulary.gguf"), "llama", keys, [])
    assert (
        1
        <= tokenizer_bytes([smollm2.folder / name for name in smollm2.side_files], 50_000) / path.stat().st_size
        < 1.15
    )


def test_a_folders_card_is_read_by_the_export_alone(model):
    words = (f"model={model}", "model.name=not-phi3", "target=gguf", *Q8, "until=export", "output=out")
    (model / "README.md").write_text("---\nlicense: [unclosed\n---\n")
    qpipe(*words)
    assert "name" not in general("out/model/model.gguf")
    (model / "README.md").write_text(CARD)
    qpipe(*words)
    found = general("out/model/model.gguf")
    assert computed("out") == ["export"] and (found["name"], found["size_label"]) == ("not-phi 3", "133K")


def test_a_gguf_hands_on_its_description_and_its_tokenizer(tiny):
    first, kinds = file_of(gguf(tiny, "quant=none")), package.GGUFValueType
    with first.open("rb") as file:
        keys = read_gguf(file, "", "").metadata
    del keys["general.architecture"]
    keys["tokenizer.ggml.eom_token_id"] = keys.pop("tokenizer.ggml.eot_token_id")
    keys |= {"general.name": "Mine", "general.license": "mit", "general.tags": ["a", "b"], "general.quantized_by": "me"}
    keys |= {"tokenizer.ggml.pre": "olmo", "tokenizer.ggml.padding_token_id": 0, "tokenizer.ggml.fim_pre_token_id": 3}
    keys["general.sampling.mirostat"] = package.GGUFValue(2, kinds.INT32)
    tensors = [
        Tensor(own.name, own.tensor_type.name, tuple(map(int, own.shape[::-1])), lambda own=own: iter([own.data]))
        for own in package.GGUFReader(first).tensors
    ]
    write_gguf(Path("theirs.gguf"), "llama", keys, tensors)
    subprocess.run(
        ["llama-gguf-split", "--no-tensor-first-split", "theirs.gguf", "part"], check=True, capture_output=True
    )
    build = gguf("part-00001-of-00002.gguf", *Q8)
    before, after = (
        {key: own for key, own in keys_of(path).items() if key.startswith(("general.", "tokenizer."))}
        for path in ("theirs.gguf", file_of(build))
    )
    differing = {key for key in {*before, *after} if before.get(key) != after.get(key)}
    assert differing == {"general.file_type", "general.quantized_by"} and failed_checks(build.verify()) == {}


@pytest.fixture
def indenting(model):
    """As Gemma's tokenizer: runs of ▁ are added tokens, and merges lead to them too."""
    pieces = [*SPECIAL, *(f"<0x{own:02X}>" for own in range(256)), "▁", "a", "▁▁", "▁▁▁", "▁▁▁▁"]
    merges = [("▁▁▁", "▁"), ("▁▁", "▁"), ("▁", "▁")]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(own, normalized=False) for own in pieces[-3:]])
    tokenizer.save(str(model / "tokenizer.json"))
    return model


def test_an_indent_is_printed_as_spaces(indenting):
    build, text = gguf(indenting, *Q8), "a    a"
    ids = token_ids(file_of(build), text)
    with serving(file_of(build)) as server:
        assert len(ids) == 3 and server.decode(ids) == text
    assert failed_checks(build.verify()) == {}
    keys = tokenizer_keys(load_tokenizer(indenting), indenting)
    keys["tokenizer.ggml.tokens"] = [token.replace(" ", "▁") for token in keys["tokenizer.ggml.tokens"]]
    assert "space,▁▁two" in failures(indenting, keys)["decoded text"]


def test_end_tokens_are_tried_whatever_the_log_says(model, monkeypatch):
    usual = llama_cpp.environment()
    monkeypatch.setattr(llama_cpp, "environment", lambda: usual | {"LLAMA_LOG_VERBOSITY": "0"})
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, 70]}))
    keys = tokenizer_keys(load_tokenizer(model), model)
    assert failures(model, keys) == {}
    del keys["tokenizer.ggml.eom_token_id"]
    assert failures(model, keys) == {"end tokens": "it does not stop on [70]."}
