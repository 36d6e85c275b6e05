"""An image prompt in llama-server, against the model's class. The server's answer is the text that both score."""

import base64
import io
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from qpipe.checkpoint.gguf.header import read_gguf
from qpipe.checkpoint.tensors import Array
from qpipe.errors import one_line
from qpipe.evaluate.scores import divergence, log_probabilities
from qpipe.support.progress import track
from qpipe.targets.gguf.noise import TIPPED, Rounding
from qpipe.targets.gguf.server import MEDIA_MARKER, Server, serving
from qpipe.targets.gguf.vision import MMPROJ_FILE, projector_of
from qpipe.targets.gguf.vision.base import Departure, Probe
from qpipe.targets.gguf.vision.reference import ImageReference
from qpipe.targets.image_prompt import QUESTION, draw, prompt_with, stripes
from qpipe.targets.trial import Check, Outcome, Trial

CHECK = "image prompt"
NEW_TOKENS, LIKELIEST = 32, 256
NOISE_MULTIPLE = 4  # more than for text: the noise varies more over so few tokens
LEAST_LIMIT, WITH_ROUTERS = 5e-5, 5e-4  # a router's near tie at one of the image's tokens moves the whole answer
_ASCII = r"root ::= [ -~\n] root"  # without end. The server reports no probabilities for a part of a character
_SPARE = 256  # room in the context, for the markers and the answer


@dataclass(frozen=True)
class _Answer:
    prompt: list[int]
    tokens: list[int]
    likeliest: Array  # [tokens, LIKELIEST]
    logs: Array  # their log probabilities

    @property
    def judged(self) -> tuple[list[int], int]:
        """The tokens for a reference, and at how many of the last it is asked."""
        return self.prompt + self.tokens[:-1], len(self.tokens)

    def coarse(self, logits: Array | None = None) -> Array:
        """Log probabilities of the likeliest tokens and of all the rest: the server's, or from these logits."""
        own = self.logs if logits is None else np.take_along_axis(log_probabilities(logits), self.likeliest, 1)
        rest = 1 - np.exp(own, dtype=np.float64).sum(1, keepdims=True)
        return np.concatenate([np.maximum(own, -80), np.log(np.maximum(rest, 1e-5))], 1)


def with_image_prompt(outcome: Outcome, trial: Trial, file: Path, rounding: Rounding) -> Outcome:
    try:
        return _compared(outcome, trial, file, rounding)
    except MemoryError:
        raise
    except Exception as error:  # of the server, or of any class or processor: a verdict, not a crash
        return replace(outcome, checks=[*outcome.checks, Check(CHECK, False, one_line(error))])


def _compared(outcome: Outcome, trial: Trial, file: Path, rounding: Rounding) -> Outcome:
    projector, mmproj = projector_of(trial.model.info), trial.build / MMPROJ_FILE
    with mmproj.open("rb") as opened:
        written = read_gguf(opened, mmproj.name, str(mmproj)).tensors
    kinds = {own.sources[0]: written[own.name].dtype for own in projector.blueprint().entries if not own.is_float32}
    probe, steps = projector.probe(), track(range(3), "verify: image prompt")
    picture = (stripes if probe.tiles else draw)(probe.width, probe.height)
    reference = ImageReference(trial.model, projector, kinds, picture)
    context = sum(own for own in probe.pieces if isinstance(own, int)) + _SPARE
    context += len(trial.tokenizer(text := prompt_with(MEDIA_MARKER, trial.tokenizer)).input_ids)
    sizes = ("-c", str(context), "-b", str(context), "-ub", str(context), *projector.server_words)
    next(steps)
    with serving(file, "--mmproj", mmproj, "--no-mmproj-offload", "-t", trial.threads, *sizes) as server:
        answer = _ask(server, text, picture, probe, reference)
    next(steps)
    is_mixture = trial.model.info.has_routers
    check, departures = _fidelity(answer, reference, projector.departures, rounding, is_mixture)
    next(steps)
    sources = {own: answer.coarse(reference.source(*answer.judged, own)) for own in {departures, ()}}
    kl = {own: divergence(logs, answer.coarse(), is_mixture) for own, logs in sources.items()}
    list(steps)
    warning = (
        f"WARNING: this llama.cpp {' and '.join(own.value for own in departures)}. The KL on an image prompt is from "
        f"a source that does so too; from the source as it is, it is {kl[()]:.2g}."
    )
    return replace(
        outcome,
        checks=[*outcome.checks, check],
        facts=outcome.facts | {"image_sample": {"prompt": QUESTION, "text": trial.tokenizer.decode(answer.tokens)}},
        notes=outcome.notes + [warning] * bool(departures and check.passed),
        other_kl={"on an image prompt": kl[departures]},
        with_tower=reference.floats,
    )


def _fidelity(
    answer: _Answer, reference: ImageReference, known: tuple[Departure, ...], rounding: Rounding, is_mixture: bool
) -> tuple[Check, tuple[Departure, ...]]:
    """Also the departures that this llama.cpp has: a later one may follow the class more closely."""
    results, least = {}, WITH_ROUTERS if is_mixture else LEAST_LIMIT
    for departures in (known[:kept] for kept in reversed(range(len(known) + 1))):
        expected, noisy = (
            answer.coarse(reference.dequantized(*answer.judged, departures, own)) for own in (None, rounding)
        )
        found, noise = (divergence(expected, own, is_mixture) for own in (answer.coarse(), noisy))
        results[departures] = found, NOISE_MULTIPLE * noise + least
        if found <= 2 * noise + least:
            break
    best = min(results, key=lambda own: results[own][0])
    found, limit = results[best]
    detail = f"KL {found:.2g} to the dequantized model on {len(answer.tokens)} tokens (limit {limit:.2g})"

    def distance(own: Rounding) -> float:
        return divergence(answer.coarse(reference.dequantized(*answer.judged, best, own)), answer.coarse(), True)

    if is_mixture and found > limit and (tipped := rounding.with_other_ties(distance, limit)) is not None:
        return Check(CHECK, True, detail + TIPPED.format(tipped)), best
    return Check(CHECK, found <= limit, detail), best


def _ask(server: Server, text: str, picture: Image.Image, probe: Probe, reference: ImageReference) -> _Answer:
    picture.save(encoded := io.BytesIO(), "PNG")
    before, after = text.split(MEDIA_MARKER)
    prompt = server.tokenize(before)
    for piece in (*probe.pieces, after):
        prompt += [reference.image_token] * piece if isinstance(piece, int) else server.tokenize(piece, False)
    reply = server.ask(
        "/completion",
        prompt={"prompt_string": text, "multimodal_data": [base64.b64encode(encoded.getvalue()).decode()]},
        n_predict=NEW_TOKENS,
        n_probs=LIKELIEST,
        temperature=0,
        grammar=_ASCII,
        logit_bias=[[token, False] for token in reference.placeholders],
    )
    steps = reply.get("completion_probabilities", [])
    if (reply["tokens_evaluated"], len(steps)) != (len(prompt), NEW_TOKENS):
        counts = f"{reply['tokens_evaluated']} tokens and answered with {len(steps)}"
        raise RuntimeError(f"llama.cpp read {counts}, not {len(prompt)} and {NEW_TOKENS}.")
    ids, logs = ([[own[key] for own in step["top_logprobs"]] for step in steps] for key in ("id", "logprob"))
    return _Answer(prompt, [step["id"] for step in steps], np.array(ids), np.array(logs, np.float64))
