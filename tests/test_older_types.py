"""Model types that transformers has no class for, made from the native model that each equals. No remote code runs."""

import base64
import json
from functools import partial
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import torch
from tokenizers import Tokenizer

from qpipe.checkpoint.probes import PROBES
from qpipe.checkpoint.tokenizer import load_tokenizer
from qpipe.errors import Refusal
from qpipe.targets.gguf import parity
from qpipe.targets.openvino.tokenizer import try_tokenizer
from tests.families import logits_of, new_model, saved
from tests.logits import TOKENS, assert_generates, assert_reads_as
from tests.models import VOCAB, edit_json, edit_tensors
from tests.running import ROOT, Build, failed_checks, plan_of, refused

REMOTE = {"auto_map": {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}, "vocab_size": VOCAB}
LLAMA = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
FALCON = {"hidden_size": 64, "n_layer": 2, "n_head": 4, "parallel_attn": True, "bias": False, "alibi": False}


def rewritten(model, folder, config):
    saved(model, folder)
    (folder / "config.json").write_text(json.dumps(REMOTE | config))
    (folder / "remote.py").write_text(f"open({str(folder.parent / 'ran')!r}, 'w').close()")
    return folder


def fuse(name):
    def change(tensors):
        for query in [key for key in tensors if ".q_proj." in key]:
            parts = [tensors.pop(query.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            tensors[query.replace("q_proj", name)] = torch.cat(parts)

    return change


def check(model, folder, reference=None):
    reference = reference or partial(logits_of, model)
    build = assert_reads_as(folder, reference(TOKENS))
    assert_generates(build, reference)
    assert not failed_checks(build.verify())
    assert not (folder.parent / "ran").exists()


@pytest.mark.parametrize(
    ("case", "changes", "config"),
    [
        ("falcon", {}, {"model_type": "RefinedWebModel", **FALCON, "multi_query": True}),
        ("falcon 40b", {}, {"model_type": "RefinedWeb", **FALCON, "n_head_kv": 2}),
        ("falcon 40b", {}, {"model_type": "RefinedWebModel", **FALCON, "n_head_kv": 2}),
        ("codegen", {}, {"model_type": "moss", "n_embd": 64, "n_layer": 2, "n_head": 8, "rotary_dim": 4, "wbits": 32}),
        (
            "llama",
            {"num_key_value_heads": 4, "attention_bias": True, "rope_theta": 500.0},
            {"model_type": "internlm", **LLAMA, "bias": True, "rotary": {"base": 500, "type": "dynamic"}},
        ),
    ],
)
def test_types_whose_tensors_are_native(case, changes, config, tmp_path):
    model = new_model(case, **changes)
    check(model, rewritten(model, tmp_path / "m", config))


def test_qwen(tmp_path):
    model = new_model("qwen2", num_key_value_heads=4, use_sliding_window=False, layer_types=None)
    config = {"model_type": "qwen", **LLAMA, "intermediate_size": 192, "kv_channels": 16, "seq_length": 128}
    folder = rewritten(model, tmp_path / "m", config)
    names = {
        "model.layers": "transformer.h",
        "model.embed_tokens": "transformer.wte",
        "model.norm": "transformer.ln_f",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn": "attn",
        **{"o_proj": "c_proj", "down_proj": "c_proj", "gate_proj": "w2", "up_proj": "w1"},
    }

    def rename(tensors):
        fuse("c_attn")(tensors)
        for old, new in names.items():
            tensors |= {key.replace(old, new): tensors.pop(key) for key in list(tensors)}

    edit_tensors(folder, rename)
    check(model, folder)
    assert plan_of(folder).info.spec.max_positions == 128 and "exact up to there" in " ".join(plan_of(folder).notes)


def test_baichuan_2_scales_its_heads_rows(tmp_path):
    model = new_model("llama", num_key_value_heads=4, vocab_size=125696)
    config = {"model_type": "baichuan", **LLAMA, "vocab_size": 125696, "max_position_embeddings": 256}
    folder = rewritten(model, tmp_path / "m", config)
    edit_tensors(folder, fuse("W_pack"))
    model.lm_head.weight.data = torch.nn.functional.normalize(model.lm_head.weight.data)
    assert_reads_as(folder, logits_of(model, TOKENS))


def test_baichuan_13b_has_alibi(tmp_path, monkeypatch):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor
    from transformers.models.llama import modeling_llama

    shape = {"hidden_size": 80, "num_attention_heads": 5}
    model = new_model("llama", num_key_value_heads=5, **shape)
    folder = rewritten(model, tmp_path / "m", {"model_type": "baichuan", **LLAMA, **shape, "model_max_length": 256})
    edit_tensors(folder, fuse("W_pack"))
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda query, key, *_: (query, key))

    @torch.no_grad()
    def reference(tokens):
        later = torch.full((len(tokens), len(tokens)), -1e9).triu(1)
        mask = later + build_alibi_tensor(torch.ones(1, len(tokens)), 5, torch.float32)[None]
        return model(torch.tensor(tokens)[None], attention_mask=mask, use_cache=False).logits[0].numpy()

    check(model, folder, reference)
    assert plan_of(folder, "arch=baichuan", "arch.spec.positions=rotary").info.spec.positions == "rotary"


REMOTE_CODE = """
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

Path({ran!r}).touch()


class Config(LlamaConfig):
    model_type = "acme"


class Model(LlamaForCausalLM):
    config_class = Config

    def forward(self, **inputs):
        return (super().forward(**inputs).logits * self.config.gain,)
"""


def test_remote_code_runs_only_when_trusted_and_then_checks_the_mapping(model, tmp_path, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    edit_json(model / "config.json", model_type="acme", gain=1.0, **REMOTE)
    (model / "remote.py").write_text(REMOTE_CODE.format(ran=str(tmp_path / "ran")))
    assert "gain=1.0, which the mapping llama does not read" in refused(model, "arch=llama")
    Build(model, "arch=llama", "model.ignored_keys=[gain]", "quant=int8")
    assert not Path("ran").exists()
    Build(model, "arch=llama", "model.trust_remote_code=true", until="load")
    assert Path("ran").exists()
    edit_json(model / "config.json", gain=1.1)
    with pytest.raises(Refusal, match="off the checkpoint's own code"):
        Build(model, "arch=llama", "model.trust_remote_code=true", until="load")


def remote_tokenizer(folder, **settings):
    folder.mkdir()
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["remote.Own", None]}, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": "acme", **REMOTE}))
    return folder


@pytest.mark.parametrize("prefixed", [True, False])
def test_a_sentencepiece_vocabulary(prefixed, tmp_path):
    folder = remote_tokenizer(tmp_path / "t", bos_token="<s>", eos_token="</s>", add_bos_token=prefixed)
    lines = (ROOT / "LICENSE").read_text("utf-8").splitlines()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            vocab_size=700,
            model_type="bpe",
            byte_fallback=True,
            add_dummy_prefix=prefixed,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    own, ours = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")), load_tokenizer(folder)
    for text in (*PROBES, *filter(None, lines)):
        assert ours(text).input_ids == own.encode(text, add_bos=prefixed)
    try_tokenizer(folder)


def test_a_tiktoken_vocabulary(tmp_path):
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    folder, words = remote_tokenizer(tmp_path / "t"), [b"he", b"th", b"the", b"12", b" c", b"al", b"  ", b"\xc3\xa9"]
    ranks = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + words)}
    (folder / "qwen.tiktoken").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(k), v) for k, v in ranks.items()))
    own = tiktoken.Encoding("own", pat_str=PRETOKENIZE_REGEX, mergeable_ranks=ranks, special_tokens={})
    ours = load_tokenizer(folder)
    assert [ours(probe).input_ids for probe in PROBES] == [own.encode(probe) for probe in PROBES]
    assert ours("<|endoftext|><|im_end|>").input_ids == [len(ranks), len(ranks) + 2]
    try_tokenizer(folder)


def test_kimis_vocabulary(tmp_path):
    upper, lower = (rf"[{own}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for own in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    lead, ending = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    pattern = rf"[\p{{Han}}]+|{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    pattern += r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    words = [b"t'", b"12", b"34", b"45", b"  ", b" c", b"\x9e\xe3", b" \xe6"]  # the last two span the ends of Han
    ranks = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + words)}
    added = {str(len(ranks) + at): {"content": text, "special": True} for at, text in ((1, "[EOS]"), (255, "[PAD]"))}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "eos_token": "[EOS]"}
    folder = remote_tokenizer(tmp_path / "t", **settings)
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(k), v) for k, v in ranks.items()))
    own = tiktoken.Encoding("own", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    ours = load_tokenizer(folder)
    assert [ours(probe).input_ids for probe in PROBES] == [own.encode(probe) for probe in PROBES]
    assert ours("[EOS][PAD]").input_ids == [len(ranks) + 1, len(ranks) + 255]
    parity.try_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Own")
    with pytest.raises(Refusal, match="does not say how Own splits text"):
        load_tokenizer(folder)


def test_a_byte_pair_vocabulary(tiny, tmp_path):
    folder, own = remote_tokenizer(tmp_path / "t", eos_token="</s>"), Tokenizer.from_file(str(tiny / "tokenizer.json"))
    own.model.save(str(folder))
    (folder / "added_tokens.json").write_text(json.dumps({"<eom>": own.get_vocab_size()}))
    expected = [*own.encode(PROBES[1], add_special_tokens=False).ids, own.get_vocab_size()]
    assert load_tokenizer(folder)(PROBES[1] + "<eom>").input_ids == expected
    try_tokenizer(folder)
