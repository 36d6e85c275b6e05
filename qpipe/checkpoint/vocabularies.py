"""A standard tokenizer from the vocabulary of a checkpoint whose own tokenizer is remote code."""

import base64
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from qpipe.checkpoint.gguf.splitting import STEPS
from qpipe.checkpoint.merges import merges_of
from qpipe.checkpoint.probes import PROBES
from qpipe.support.files import Json, read_json, read_text

_QWEN_MARKERS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{number}|>" for number in range(205)))
_KIMI_MARKERS = 256
_SPECIAL = ("bos_token", "eos_token", "unk_token", "pad_token")


def standard_tokenizer(folder: Path) -> Any:
    def stored(name: str) -> Json:
        return read_json(folder / name) if (folder / name).exists() else {}

    settings = stored("tokenizer_config.json") | stored("special_tokens_map.json")
    name = next(name for name in _READERS if (folder / name).exists())
    backend = _READERS[name](folder / name)
    added = {int(id_): token for id_, token in (settings.get("added_tokens_decoder") or {}).items()}
    added = {id_: {"content": text, "special": True} for text, id_ in stored("added_tokens.json").items()} | added
    for id_, token in sorted(added.items()):
        backend.add_tokens([AddedToken(token["content"], special=bool(token.get("special")), normalized=False)])
        if backend.token_to_id(token["content"]) != id_:
            raise ValueError(f"the added token {token['content']!r} cannot have its id, {id_}")
    named = {key: settings.get(key) for key in _SPECIAL}
    special = {key: token["content"] if isinstance(token, dict) else token for key, token in named.items() if token}
    flags = {key: settings[key] for key in ("add_bos_token", "add_eos_token", "chat_template") if settings.get(key)}
    if name == "qwen.tiktoken":
        special = {"eos_token": _QWEN_MARKERS[0]} | special
    if name == "tokenizer.model" and "bos_token" in special:  # as in Llama's tokenizer, which these copy
        flags["add_bos_token"] = settings.get("add_bos_token", True)
    if (folder / "chat_template.jinja").exists():
        flags["chat_template"] = read_text(folder / "chat_template.jinja", 2**24)
    return PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=False, **special, **flags)


def _tiktoken(path: Path, splitting: str) -> Tokenizer:
    letters, lines = bytes_to_unicode(), (line.split() for line in path.read_bytes().splitlines() if line.strip())
    vocab = {"".join(letters[byte] for byte in base64.b64decode(token)): int(rank) for token, rank in lines}
    backend = Tokenizer(models.BPE(vocab, merges_of(dict(vocab))))
    backend.decoder = decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(STEPS[splitting][0]), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    return backend


def _qwen(path: Path) -> Tokenizer:
    backend = _tiktoken(path, "qwen2")
    backend.normalizer = normalizers.NFC()
    backend.add_special_tokens(list(_QWEN_MARKERS))
    return backend


def _kimi(path: Path) -> Tokenizer:
    """Its settings name only some of the ids that it keeps for markers."""
    settings = read_json(path.with_name("tokenizer_config.json"))
    if (kind := settings.get("tokenizer_class")) != "TikTokenTokenizer":
        raise ValueError(f"{path.name} does not say how {kind} splits text")
    backend, named = _tiktoken(path, "kimi-k2"), settings.get("added_tokens_decoder") or {}
    first = backend.get_vocab_size()
    for id_ in range(first, first + _KIMI_MARKERS):
        token = named.get(str(id_), {"content": f"<|reserved_token_{id_}|>", "special": True})
        backend.add_tokens([AddedToken(token["content"], special=bool(token.get("special")), normalized=False)])
    return backend


def _byte_pairs(path: Path) -> Tokenizer:
    backend = Tokenizer(models.BPE.from_file(str(path), str(path.with_name("merges.txt"))))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return backend


def _sentencepiece(path: Path) -> Tokenizer:
    """Checked against SentencePiece itself."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    kinds, trainer, prefixed = proto.SentencePiece, proto.trainer_spec, proto.normalizer_spec.add_dummy_prefix
    vocab = {piece.piece: number for number, piece in enumerate(proto.pieces)}
    ranks = {piece.piece: -piece.score for piece in proto.pieces if piece.type == kinds.NORMAL}
    options = {
        "unk_token": proto.pieces[trainer.unk_id].piece,
        "fuse_unk": True,
        "byte_fallback": trainer.byte_fallback,
    }
    backend = Tokenizer(models.BPE(vocab, merges_of(ranks), **options))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefixed + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefixed)
    backend.add_tokens(
        [
            AddedToken(piece.piece, special=piece.type != kinds.USER_DEFINED, normalized=False)
            for piece in proto.pieces
            if piece.type in (kinds.CONTROL, kinds.UNKNOWN, kinds.USER_DEFINED)
        ]
    )
    own = SentencePieceProcessor(model_proto=path.read_bytes())
    for probe in PROBES:
        if backend.encode(probe).ids != own.encode(probe):
            raise ValueError(f"a standard tokenizer splits {probe!r} otherwise than SentencePiece does")
    return backend


_READERS: dict[str, Callable[[Path], Tokenizer]] = {
    "tokenizer.json": lambda path: Tokenizer.from_file(str(path)),
    "qwen.tiktoken": _qwen,
    "tiktoken.model": _kimi,
    "tokenizer.model": _sentencepiece,
    "vocab.json": _byte_pairs,
}
