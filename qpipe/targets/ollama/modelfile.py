"""The Modelfile: the template, the default system prompt, the stop tokens and the sampling."""

from pathlib import Path

from qpipe.checkpoint.gguf.side_files import SAMPLING_KEYS
from qpipe.checkpoint.tokenizer import end_token_ids, load_tokenizer
from qpipe.targets.gguf.metadata import sampling_keys
from qpipe.targets.ollama.template import TODAY, go_template, turns_of

FORMAT_VERSION = 1


def _can_quote(text: str) -> bool:
    """A Modelfile has no escapes."""
    return bool(text) and text.replace("\n", "").isprintable() and not any(own in text for own in ('"""', '"\n', TODAY))


def modelfile(side_files: Path) -> str:
    tokenizer = load_tokenizer(side_files)
    turns = turns_of(tokenizer)
    lines = [f"# written by qpipe, Modelfile format {FORMAT_VERSION}", "FROM ./model.gguf"]
    lines.append(f'TEMPLATE """{go_template(turns)}"""')
    if turns and _can_quote(turns.default_system):  # else the template says it, just the same
        lines.append(f'SYSTEM """{turns.default_system}"""')
    stops = (tokenizer.decode([own]) for own in end_token_ids(side_files, tokenizer) if own < len(tokenizer))
    lines += [f'PARAMETER stop """{own}"""' for own in stops if _can_quote(own)]
    given = {SAMPLING_KEYS["repetition_penalty"]: 1} | sampling_keys(side_files)  # Ollama's own is 1.1
    for name, key in SAMPLING_KEYS.items():
        if key in given:
            lines.append(f"PARAMETER {name.replace('repetition', 'repeat')} {given[key]}")
    return "\n".join(lines) + "\n"
