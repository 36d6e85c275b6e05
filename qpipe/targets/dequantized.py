"""Scores for a runtime that cannot take every sample as it is in float32, or is too slow at it."""

from qpipe.evaluate.reference import dequantized_reference
from qpipe.support.progress import track
from qpipe.targets.trial import Trial

DEQUANTIZED = "the dequantized model"


def score_dequantized(trial: Trial) -> None:
    """The fidelity gate holds the runtime to this model."""
    reference = dequantized_reference(trial.model, trial.tokens, round_activations=False)
    for index in track(range(len(trial.tokens)), "verify: scores"):
        trial.score(index, reference.logits(index))
