"""llama-server for the length of one check. Its API tells what the other programs only log."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np

from qpipe.support.files import Json
from qpipe.support.processes import tied_process
from qpipe.targets.gguf import llama_cpp
from qpipe.targets.gguf.container import small_tensor, write_gguf
from qpipe.targets.json_server import JsonServer

MEDIA_MARKER = "<__media__>"
_ALONE = ("-np", "1", "--cache-ram", "0", "--no-warmup", "-ngl", "0", "-fit", "off")
_NO_TEMPLATE = ("--no-jinja", "--chat-template", "chatml")
_LONGEST_PARENT = 70  # a socket's path has room for about 100 bytes
_WIDTH = 4  # of the stand-in


class Server(JsonServer):
    name, health = "llama-server", "/health"

    def __init__(self, address: Path) -> None:
        self._address = address

    def connect(self) -> HTTPConnection:
        connection = HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as opened:  # closed if it cannot connect
            opened.connect(str(self._address))
            connection.sock = opened.dup()
        return connection

    def message_of(self, error: Any) -> Any:
        return error.get("message")

    def tokenize(self, text: str, add_special: bool = True) -> list[int]:
        return self.ask("/tokenize", content=text, add_special=add_special)["tokens"]

    def decode(self, tokens: list[int]) -> str:
        return self.ask("/detokenize", tokens=tokens)["content"]

    def stops_on(self, token: int) -> bool:
        """Whether the token ends a reply."""
        forced = {"logit_bias": [[token, 1e4]], "temperature": 0, "n_predict": 2}
        try:
            return self.ask("/completion", prompt=[token], **forced)["stop_type"] == "eos"
        except RuntimeError:
            if self.is_ready():  # it went on, and then refused a reply that is no whole character
                return False
            raise

    def apply_template(self, messages: Sequence[Json], tools: Sequence[Json]) -> str:
        return self.ask("/apply-template", messages=list(messages), **{"tools": list(tools)} if tools else {})["prompt"]

    def _step(self, prompt: list[int], **options: Any) -> Json:
        """One greedy token. The empty stop word drops its text: the server refuses a part of a character."""
        return self.ask(
            "/completion", prompt=prompt, n_predict=1, temperature=0, stop=[""], return_tokens=True, **options
        )

    def generated(self, prompt: str, **options: Any) -> Iterator[int]:
        """The tokens of the greedy reply, until one ends it. The server keeps what came before in its cache."""
        tokens = self.tokenize(prompt)
        while (found := self._step(tokens, **options))["stop_type"] != "eos":
            tokens += found["tokens"]
            yield tokens[-1]

    def chance_of(self, context: list[int], token: int, whole: int, vocab_size: int) -> tuple[float, bool]:
        """Its log probability, which the server tells from before the bias, and whether it is the likeliest.

        It tells nothing of a part of a character. Then the token `whole` is forced, and all the others are listed.
        """
        for forced, count in ((token, 1), (whole, vocab_size)):
            found = self._step(context, logit_bias=[[forced, 1e4]], n_probs=count).get("completion_probabilities")
            for own in (found[0], *found[0]["top_logprobs"]) if found else ():
                if own["id"] == token:
                    return own["logprob"], found[0]["top_logprobs"][0]["id"] == token  # type: ignore[index]
        raise RuntimeError(f"llama-server gives no probability for token {token}.")


@contextmanager
def serving(
    model: Path, *words: str | int | Path, is_exact: bool = True, with_template: bool = False
) -> Iterator[Server]:
    """On a socket in a private folder: no port is opened."""
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_PARENT else "/tmp"
    with tempfile.TemporaryDirectory(dir=parent) as folder, tempfile.TemporaryFile() as log:
        server = Server(address := Path(folder) / "llama.sock")
        command = [llama_cpp.find("llama-server"), "-m", model, "--host", address, *_ALONE, *words]
        command += [*llama_cpp.EXACT * is_exact, *(("--jinja",) if with_template else _NO_TEMPLATE)]
        with tied_process(command, log, llama_cpp.environment() | {"LLAMA_MEDIA_MARKER": MEDIA_MARKER}) as process:
            try:
                while not server.is_ready():
                    if process.poll() is not None:
                        raise RuntimeError("llama-server ended as it started.")
                    time.sleep(0.02)
                yield server
            except RuntimeError:
                with suppress(subprocess.TimeoutExpired):
                    status, _ = process.wait(1), log.seek(0)
                    raise llama_cpp.failed("llama-server", status, log.read().decode("utf-8", "replace")) from None
                raise


@contextmanager
def serving_vocabulary(keys: Json, with_template: bool = False) -> Iterator[Server]:
    """A file's tokenizer on a stand-in of one empty block, as a server loads no vocabulary without a model."""
    kept = ("tokenizer.ggml.", "general.name", *["tokenizer.chat_template"] * with_template)
    own = {key: value for key, value in keys.items() if key.startswith(kept)}
    sizes = {"embedding_length": _WIDTH, "feed_forward_length": _WIDTH, "block_count": 1, "context_length": 256}
    settings = sizes | {"attention.head_count": 1, "attention.layer_norm_rms_epsilon": 1e-5}
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes: dict[str, tuple[int, ...]] = {f"blk.0.{name}": (_WIDTH, _WIDTH) for name in matrices}
    shapes |= dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"), (_WIDTH,))
    shapes["token_embd"] = (len(keys["tokenizer.ggml.tokens"]), _WIDTH)
    tensors = [small_tensor(f"{name}.weight", np.zeros(shape)) for name, shape in shapes.items()]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "vocabulary.gguf"
        write_gguf(path, "llama", {f"llama.{key}": value for key, value in settings.items()} | own, tensors)
        with serving(path, "-t", 1, with_template=with_template) as server:
            yield server
