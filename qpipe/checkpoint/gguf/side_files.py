"""A GGUF file's metadata -> the config and the tokenizer files that the rest of qpipe reads."""

import re
from collections.abc import Callable

from qpipe.checkpoint.gguf.splitting import STEPS, WHOLE_WORDS, pre_tokenizer
from qpipe.checkpoint.merges import merges_of
from qpipe.checkpoint.tensors import TensorInfo
from qpipe.errors import refusal
from qpipe.support.files import Json

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # kinds of token
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
SAMPLING_KEYS = {  # generation_config.json's
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_TEMPLATE = "tokenizer.chat_template"
_USE_THE_ORIGINAL = "use the model's safetensors release."


def named_templates(metadata: Json) -> dict[str, str]:
    return {
        key.removeprefix(_TEMPLATE).removeprefix(".") or "default": template
        for key, template in metadata.items()
        if f"{key}.".startswith(f"{_TEMPLATE}.") and template
    }


def config_of(metadata: Json, tensors: dict[str, TensorInfo], values: Callable[[TensorInfo], list[float]]) -> Json:
    """What conf/arch/gguf.yaml reads: the architecture's own keys, with `_` for `.`, and which tensors there are."""
    architecture = metadata["general.architecture"]
    own = {
        key.removeprefix(f"{architecture}."): item
        for key, item in metadata.items()
        if key.startswith(f"{architecture}.")
    }
    scaling = {key.rpartition(".")[2]: own.pop(key) for key in list(own) if key.startswith("rope.scaling.")}
    divisors, short, long = (values(tensors[name]) if name in tensors else None for name in ROPE_TENSORS)
    kind, factor, gain = scaling.pop("type", "linear"), scaling.pop("factor", 0) or 1, scaling.pop("attn_factor", None)
    rope = {"original_max_position_embeddings": scaling.pop("original_context_length", None), **scaling}
    if short or long:
        rope |= {"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": gain or 1.0}
    elif gain not in (None, 1):
        rope["attn_factor"] = gain  # the mapping refuses it by name
    elif divisors:
        rope = {"rope_type": "divided", "divisors": [divisor * factor for divisor in divisors]}
    else:
        rope = {} if kind == "none" or factor == 1 else rope | {"rope_type": kind, "factor": factor}
    return {
        "model_type": "gguf",
        "architecture": architecture,
        **{key.replace(".", "_"): item for key, item in own.items()},
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "rope": rope,
        "tensors": sorted(
            name.removeprefix("blk.0.") for name in tensors if name.startswith("blk.0.") or "blk." not in name
        ),
    }


def tokenizer_files(metadata: Json) -> dict[str, Json]:
    own = {key.removeprefix("tokenizer.ggml."): item for key, item in metadata.items()}
    tokens, model = own["tokens"], own.get("model")
    kinds = own.get("token_type") or [NORMAL] * len(tokens)
    if model not in ("llama", "gpt2") or (model == "gpt2" and own.get("pre") not in STEPS):
        named = f"pre-tokenizer {own.get('pre')!r}" if model == "gpt2" else f"tokenizer model {model!r}"
        raise refusal(f"the GGUF file has the {named}, which qpipe does not know.", _USE_THE_ORIGINAL)
    count = next(number + 1 for number in reversed(range(len(tokens))) if kinds[number] != UNUSED)
    vocab = {token: number for number, token in reversed(list(enumerate(tokens[:count])))}
    tokenizer = _pieces(own, vocab, kinds) if model == "llama" else _bytes(own, vocab)
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    strips = bool(re.search("phi-?3", str(metadata.get("general.name")).lower()))  # llama.cpp goes by the name
    tokenizer["added_tokens"] = [
        {"id": number, "content": token, "special": kind != USER_DEFINED, **flags}
        | {"rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>")}
        for number, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    ids = {
        "bos_token": own.get("bos_token_id"),
        "eos_token": own.get("eos_token_id"),
        "unk_token": own.get("unknown_token_id"),
    }
    named_tokens = {key: tokens[number] for key, number in ids.items() if number is not None and number < count}
    if own.get("add_bos_token", model == "llama" or own.get("pre") in WHOLE_WORDS) and "bos_token" in named_tokens:
        bos = named_tokens["bos_token"]
        single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        tokenizer["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {bos: {"id": bos, "ids": [ids["bos_token"]], "tokens": [bos]}},
        }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **named_tokens}
    if templates := named_templates(metadata):
        listed = [{"name": name, "template": template} for name, template in templates.items()]
        settings["chat_template"] = templates["default"] if list(templates) == ["default"] else listed
    sampling = {name: round(metadata[key], 6) for name, key in SAMPLING_KEYS.items() if key in metadata}
    ends = {"eos_token_id": list(dict.fromkeys(own[key] for key in END_KEYS if key in own)) or None}
    return {
        "tokenizer.json": {"version": "1.0", **tokenizer},
        "tokenizer_config.json": settings,
        "generation_config.json": ends | ({"do_sample": True, **sampling} if sampling else {}),
    }


def _bytes(own: Json, vocab: dict[str, int]) -> Json:
    model = {"type": "BPE", "vocab": vocab, "merges": own["merges"], "ignore_merges": own["pre"] in WHOLE_WORDS}
    decoder = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
    return {"model": model, "pre_tokenizer": pre_tokenizer(own["pre"]), "decoder": decoder}


def _pieces(own: Json, vocab: dict[str, int], kinds: list[int]) -> Json:
    """SentencePiece's way."""
    ranks = {token: -own["scores"][number] for token, number in vocab.items() if kinds[number] == NORMAL}
    unknown = next((token for token, number in vocab.items() if kinds[number] == UNKNOWN), None)
    model = {"type": "BPE", "vocab": vocab, "merges": merges_of(ranks), "unk_token": unknown}
    prefixed = bool(own.get("add_space_prefix", True))

    def replacing(old: str, new: str) -> Json:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    decoders = [replacing("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefixed
    normalizers = [{"type": "Prepend", "prepend": "▁"}] * prefixed + [replacing(" ", "▁")]
    return {
        "model": model | {"byte_fallback": True, "fuse_unk": True},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
