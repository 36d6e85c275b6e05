"""The verdict on a build that any tool made. It has no fidelity gate: there is no quantized model to hold it to."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch

from qpipe.checkpoint.tensors import Array
from qpipe.errors import one_line, refusal
from qpipe.evaluate.reference import Streamed
from qpipe.model.source import SourceModel
from qpipe.support.files import Json
from qpipe.support.progress import track
from qpipe.targets.base import Target
from qpipe.targets.judging import Judging
from qpipe.targets.trial import Opening, Outcome

WIDENED = "the file's weights in float32"


def _score(judging: Judging, logits_of: Callable[[int], Array]) -> None:
    vocab = judging.source.info.vocab_size
    for index in track(range(len(judging.tokens)), "verify: runtime"):
        if (logits := logits_of(index)).shape[1] < min(vocab, len(judging.tokenizer)):
            raise RuntimeError(f"it has {logits.shape[1]} tokens, and the source {vocab}")
        judging.score(index, logits[:, :vocab])


def _run(judging: Judging, opening: Opening, widened: list[str] | None) -> str:
    """Returns the runtime's name."""
    with closing(judging.target.open(opening)) as runner:
        if widened:
            _score(judging, Streamed(SourceModel(*map(Path, widened))).run(judging.tokens, "verify: weights").logits)
        else:
            _score(judging, lambda index: runner.logits(judging.tokens[index]))
        judging.examine(runner)
        return runner.name


def audit(target: Target, source: SourceModel, work: Path, inputs: Json) -> Json:
    """`inputs["widened"]` has the two folders of the build read as a source, if its runtime cannot score it."""
    torch.set_num_threads(inputs["threads"])
    build, widened = Path(inputs["build"]), inputs["widened"]
    is_as_run = target.rounds_activations and not widened
    judging = Judging(target, source, list(map(Path, inputs["texts"])), inputs, is_ours=False, as_run=is_as_run)
    opening = Opening(build, judging.tokenizer, inputs["threads"], work, judging.context, trusted=False)
    try:
        runtime = _run(judging, opening, widened)
    except RuntimeError as error:
        cause = f"{build} does not run as a build of this source: {one_line(error)}"
        raise refusal(cause, "check the build, and set model= to the model that it was made from.") from None
    if inputs["tasks"]:
        judging.run_tasks(opening, inputs["task_files"])
    facts = {"scored_in": WIDENED if widened else runtime, "scored_as_run": is_as_run}
    is_bare = any(build.glob("*.safetensors")) and not opening.has_tokenizer
    notes = [
        "WARNING: the build has no tokenizer files, so the source's were used. Copy them in to serve it."
    ] * is_bare
    return judging.verdict(Outcome(runtime, [], facts, notes), build)
