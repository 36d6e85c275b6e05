"""What a target is given to verify a build, and what it gives back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from qpipe.checkpoint.tensors import Array
from qpipe.errors import one_line
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json

SAMPLE_PROMPT = "The capital of France is"
SAMPLE_TOKENS = 12


@dataclass(frozen=True)
class Check:
    """One test of the fidelity gate."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Trial:
    """What a target is given to verify a build."""

    build: Path
    model: QuantizedModel
    tokenizer: Any
    device: str
    threads: int
    tokens: Array  # the scoring samples
    expected: Array  # the dequantized model's logits for the first sample, with float activations
    emulated: Array | None  # the same with rounded activations, where the recipe has them
    score: Callable[[int, Array], None]  # takes the runtime's logits for each sample
    work: Path
    source: Callable[[int], Array]  # the source model's logits for a sample
    source_sample: list[int]  # its greedy tokens after SAMPLE_PROMPT


@dataclass(frozen=True)
class Outcome:
    runtime: str  # what really ran the build
    checks: list[Check]
    facts: Json
    notes: list[str] = field(default_factory=list)
    emulated: bool = False  # the target's runtime did not run
    other_kl: dict[str, float] = field(default_factory=dict)  # under other conditions, held to the same limit
    with_tower: Callable[[str, Array | slice], Array] | None = None  # the weights, if it rounded the vision part


@dataclass(frozen=True)
class Runner:
    """A build of any tool's in its runtime. A failure is a RuntimeError."""

    name: str
    logits: Callable[[Array], Array]  # of a sample, or of as much of it as the runtime takes unchanged
    generate: Callable[[list[int], int], list[int]] | None = None

    def greedy(self, prompt: list[int], count: int) -> list[int]:
        if self.generate:
            return self.generate(prompt, count)
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(np.array(tokens))[-1].argmax()))
        return tokens[len(prompt) :]


@contextmanager
def failing_as(name: str, checks: list[Check], errors: type[Exception] = RuntimeError) -> Iterator[None]:
    """An error of the runtime is a verdict on the build, not a crash."""
    try:
        yield
    except MemoryError:
        raise
    except errors as error:
        checks.append(Check(name, False, f"the runtime failed: {one_line(error)}"))
