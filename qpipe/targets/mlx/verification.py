"""The fidelity gate in mlx-lm: in float32, then in the build's own type with MLX's quantized products."""

import numpy as np

from qpipe.evaluate.questions import SAMPLE_PROMPT, SAMPLE_TOKENS
from qpipe.evaluate.scores import divergence, log_probabilities, usual_upset
from qpipe.support.files import Json
from qpipe.targets._transformers.verification import TIE_SLACK, agreement, tokenizer_check
from qpipe.targets.dequantized import DEQUANTIZED, score_dequantized
from qpipe.targets.mlx import running
from qpipe.targets.mlx.accepts import exact_context, installed
from qpipe.targets.trial import Check, Outcome, Trial, failing_as

_SHORT = 16  # tokens through the quantized products, which are slow on a CPU
_MAX_DEFAULT_KL = 0.25  # 16-bit sums add up to a few hundredths; an overflow or a faulty kernel adds nats


def verify_build(trial: Trial) -> Outcome:
    where, checks, routed = running.place(trial.device), [tokenizer_check(trial)], trial.model.info.has_routers
    facts: Json = {"device": where, "ran_on_target_device": where == trial.device, "scored_in": DEQUANTIZED}
    short, prompt = trial.sample[:_SHORT], trial.tokenizer(SAMPLE_PROMPT).input_ids
    room = exact_context(trial.model.info)
    with failing_as("default settings", checks, Exception):
        model = running.loaded(trial.build, in_float32=False)
        noisy = running.logits_of(model, short)
        added = divergence(trial.expected[:_SHORT], noisy, routed)
        detail = f"its own type adds KL {added:.2g} on {len(short)} tokens (limit {_MAX_DEFAULT_KL})"
        checks.append(Check("default settings", added <= _MAX_DEFAULT_KL, detail))
        new = list(running.generated(model, prompt, max(1, min(SAMPLE_TOKENS, room - len(prompt)))))
        facts["sample"] = {"prompt": SAMPLE_PROMPT, "text": trial.tokenizer.decode(new)}
        del model
        with failing_as("logits", checks, Exception):
            model = running.for_long_texts(running.loaded(trial.build, in_float32=True))
            checks.append(agreement(trial.expected, running.logits_of(model, trial.sample), routed))
            steps = log_probabilities(running.logits_of(model, np.array(prompt + new[:-1])))[len(prompt) - 1 :]
            misses = np.sort(steps.max(1) - steps[np.arange(len(new)), new])
            miss = float(misses[: len(new) - routed * len(new) // 4].mean())  # but for a router's near ties
            limit = TIE_SLACK + 2 * usual_upset(trial.expected[:_SHORT], noisy)
            detail = f"{len(new)} tokens, off the dequantized model's choices by {miss:.2g} nats (limit {limit:.2g})"
            checks.append(Check("generation", miss <= limit, detail))
            del model
            trial.examine(running.MlxRunner(trial, where == "cpu", where))
    score_dequantized(trial)
    notes = ["the build ran on MLX's CPU kernels, and not on Metal's."] if where != trial.device else []
    return Outcome(f"{installed()} on {where.upper()}", checks, facts, notes)
