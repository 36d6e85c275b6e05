"""A checkpoint's tokenizer: quick checks of its files, and the tokenizer itself."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from qpipe.checkpoint.probes import PROBES
from qpipe.checkpoint.source import WHOLE_VOCABULARIES, Source
from qpipe.errors import Findings, one_line, refusal, some_of
from qpipe.support.files import MAX_JSON_BYTES, Json, read_json, read_text, refuse_lfs_pointer


def has_vocabulary(files: set[str]) -> bool:
    return bool(files & WHOLE_VOCABULARIES) or {"vocab.json", "merges.txt"} <= files


def check_side_files(source: Source, vocab_size: int | None, findings: Findings) -> None:
    """What can be known without importing transformers."""
    parsed: dict[str, Json] = {}
    for name in source.side_files:
        path = source.folder / name
        with findings.collect():
            if name.endswith(".json"):
                parsed[name] = read_json(path)
            else:
                with path.open("rb") as file:
                    refuse_lfs_pointer(file.read(64), path)
    if not has_vocabulary(source.files):
        fix = "copy the tokenizer files of the model that it was trained from into the folder."
        findings.refuse(f"{source.label} has no tokenizer.json or tokenizer.model.", fix)
    try:
        tokens = _token_ids(parsed)
        spare = sorted((id_, token) for token, id_ in tokens.items() if vocab_size and id_ >= vocab_size)
    except (TypeError, KeyError, AttributeError, ValueError, IndexError):
        findings.refuse(f"the tokenizer files of {source.label} have a damaged vocabulary.", "fetch them again.")
        return
    if spare:
        listed = some_of([f"{token!r} (id {id_})" for id_, token in spare])
        cause = f"the tokenizer has tokens past the embedding's {vocab_size} rows: {listed}."
        if any(_is_needed(token, id_, source, parsed) for id_, token in spare):
            findings.refuse(cause, "resize the model's embeddings to the tokenizer, or remove those tokens.")
        else:
            findings.note(f"{cause} No chat template or setting uses them, and the model cannot read them.")


def _is_needed(token: str, id_: int, source: Source, parsed: dict[str, Json]) -> bool:
    """A marker for a part that the model lacks, such as Gemma 3 1B's for images, is harmless."""
    settings = parsed.get("tokenizer_config.json", {})
    added = [*(parsed.get("tokenizer.json", {}).get("added_tokens") or [])]
    added += (settings.get("added_tokens_decoder") or {}).values()
    ends = [parsed.get(name, {}).get("eos_token_id") for name in ("config.json", "generation_config.json")]
    named = [settings.get(f"{kind}_token") for kind in ("bos", "eos", "unk")]
    named += [settings.get("chat_template"), parsed.get("chat_template.json")]
    named += [read_text(source.folder / own, MAX_JSON_BYTES) for own in source.side_files if own.endswith(".jinja")]
    is_marker = any(own["content"] == token and own.get("special") for own in added)
    is_end = any(id_ in (own if isinstance(own, list) else [own]) for own in ends)
    return not is_marker or is_end or token in str(named)


def _token_ids(parsed: dict[str, Json]) -> dict[str, int]:
    tokenizer = parsed.get("tokenizer.json", {})
    vocab = tokenizer["model"]["vocab"] if tokenizer else parsed.get("vocab.json", {})
    tokens = dict(vocab) if isinstance(vocab, dict) else {piece[0]: id_ for id_, piece in enumerate(vocab)}
    tokens |= {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or []}
    added = parsed.get("tokenizer_config.json", {}).get("added_tokens_decoder") or {}
    return tokens | {token["content"]: int(id_) for id_, token in added.items()} | parsed.get("added_tokens.json", {})


def has_remote_tokenizer(folder: Path) -> bool:
    path = folder / "tokenizer_config.json"
    classes = read_json(path).get("auto_map") if path.exists() else None
    return (
        bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)
        or (folder / "qwen.tiktoken").exists()
    )


def check_against_remote(folder: Path) -> None:
    """Runs the checkpoint's own tokenizer, if it has one. Only for a folder whose code the user has chosen to trust."""
    if not has_remote_tokenizer(folder):
        return
    from transformers import AutoTokenizer

    ours = load_tokenizer(folder)
    try:
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        differing = [probe for probe in PROBES if ours(probe).input_ids != theirs(probe).input_ids]
    except Exception as error:
        cause = f"the checkpoint's own tokenizer cannot run: {type(error).__name__}: {one_line(error)}"
        raise refusal(cause, "remove model.trust_remote_code.") from None
    if differing:
        cause = f"the checkpoint's own tokenizer splits {differing[0]!r} otherwise than its files say."
        raise refusal(cause, "give the model a standard tokenizer.json.")


def import_without_torch() -> None:
    """transformers and datasets would take seconds to import it. They can then run no model in this process."""
    if "torch" not in sys.modules:
        os.environ["USE_TORCH"], sys.modules["torch"] = "0", None  # type: ignore[assignment]
        from transformers import AutoTokenizer  # noqa: F401

        del sys.modules["torch"]


def load_tokenizer(folder: Path) -> Any:
    """transformers' tokenizer for a folder. Remote code never runs."""
    from transformers import AutoTokenizer

    try:
        if has_remote_tokenizer(folder):
            from qpipe.checkpoint.vocabularies import standard_tokenizer

            tokenizer = standard_tokenizer(folder)
        else:
            tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
            _restore_splitting(tokenizer, folder / "tokenizer.json")
    except Exception as error:  # the Rust library raises plain Exception
        cause = (
            f"transformers cannot load the model's tokenizer or config.json: {type(error).__name__}: {one_line(error)}"
        )
        raise refusal(cause, "correct those files or fetch them again.") from None
    legacy = folder / "chat_template.json"
    if not tokenizer.chat_template and legacy.exists():
        tokenizer.chat_template = read_json(legacy).get("chat_template")
    return tokenizer


def _restore_splitting(tokenizer: Any, path: Path) -> None:
    """transformers' classes put their own steps in place of the file's: GPT2Tokenizer drops SmolLM2's split of digits.

    A lone ByteLevel step and SentencePiece's steps stay the class's, as tokenizer_config.json has settings for those.
    """
    if not (path.exists() and hasattr(tokenizer, "backend_tokenizer")):
        return
    described = read_json(path)
    if any(step["type"] == "ByteLevel" for step in (described.get("pre_tokenizer") or {}).get("pretokenizers", [])):
        from tokenizers import Tokenizer, models

        empty = json.loads(Tokenizer(models.BPE()).to_str())
        kept = {key: described.get(key) for key in ("normalizer", "pre_tokenizer")}
        steps = Tokenizer.from_str(json.dumps(empty | kept))
        tokenizer.backend_tokenizer.normalizer = steps.normalizer
        tokenizer.backend_tokenizer.pre_tokenizer = steps.pre_tokenizer


def end_token_ids(folder: Path, tokenizer: Any) -> list[int]:
    """Every id that ends a reply, wherever the checkpoint declares it."""
    files = [folder / name for name in ("generation_config.json", "config.json")]
    declared = [read_json(path).get("eos_token_id") for path in files if path.exists()] + [tokenizer.eos_token_id]
    return list(dict.fromkeys(id_ for item in declared for id_ in ids_of(item)))


def ids_of(declared: object) -> list[int]:
    """A setting such as eos_token_id has one, several or none."""
    return [id_ for id_ in (declared if isinstance(declared, list) else [declared]) if type(id_) is int and id_ >= 0]


def declared_settings(folder: Path) -> Json:
    """Those that transformers generates with."""
    return read_json(path if (path := folder / "generation_config.json").exists() else folder / "config.json")
