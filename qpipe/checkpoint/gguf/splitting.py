"""llama.cpp's built-in ways to split text before byte-pair merging, as the steps of a tokenizer.json."""

from qpipe.support.files import Json

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACE = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_WORDS, _DIGIT, _DIGITS, _PUNCTUATION = "words", "digit", "digits", "punctuation"  # steps that are not patterns


def _plain(numbers: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{numbers}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACE}"


def _cased(ending: str, numbers: str, after_signs: str = "/", only: str = "") -> str:
    upper, lower = (f"[{letters}{only}]" for letters in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{numbers}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|{_SPACE}"


STEPS = {  # by `tokenizer.ggml.pre`
    **dict.fromkeys(("gpt-2", "olmo", "mpt", "phi-2"), (_WORDS,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), (_DIGIT, _WORDS)),
    **dict.fromkeys(("llama-bpe", "dbrx", "smaug-bpe", "llama3", "falcon3"), (_plain(r"\p{N}{1,3}"),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_plain(r"\p{N}"),)),
    "qwen35": (rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACE}",),
    "deepseek-v3": (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
        "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ),
    "tekken": (_cased("", r"\p{N}"),),
    "gpt-4o": (_cased(f"{_ENDINGS}?", r"\p{N}{1,3}"),),
    "kimi-k2": (r"[\p{Han}]+|" + _cased(f"{_ENDINGS}?", r"\p{N}{1,3}", "", r"&&[^\p{Han}]"),),
    "bloom": (r" ?[^(\s|[.,!?…。，、।۔،])]+",),
    "deepseek-coder": ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT),
    "falcon": (_PUNCTUATION, _WORDS, _DIGITS, "[0-9][0-9][0-9]"),
}
WHOLE_WORDS = ("llama-bpe", "llama3", "falcon3", "tekken")  # a word that is a token is not merged; BOS is the default


def steps_of(node: Json | None) -> tuple[str, ...]:
    """Of a pre-tokenizer in tokenizer.json."""
    match node:
        case None:
            return ()
        case {"type": "Sequence", "pretokenizers": list(inner)}:
            return tuple(step for own in inner for step in steps_of(own))
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return (_WORDS,) if node.get("use_regex", True) else ()
        case {"type": "Digits"}:
            return (_DIGIT if node.get("individual_digits") else _DIGITS,)
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return (_PUNCTUATION,)
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return (pattern,)
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return (pattern,)
    return (str(node),)


def pre_tokenizer(name: str) -> Json:
    """The reverse of `steps_of`."""
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    named: dict[str, Json] = {
        _WORDS: to_bytes | {"use_regex": True},
        _DIGIT: {"type": "Digits", "individual_digits": True},
        _DIGITS: {"type": "Digits", "individual_digits": False},
        _PUNCTUATION: {"type": "Punctuation", "behavior": "Contiguous"},
    }
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    steps = [named.get(step) or split | {"pattern": {"Regex": step}} for step in STEPS[name]]
    return {"type": "Sequence", "pretokenizers": steps + [to_bytes] * (_WORDS not in STEPS[name])}
