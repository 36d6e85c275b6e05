"""What a target is given to run and to verify a build, and what it gives back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qpipe.checkpoint.tensors import Array
from qpipe.checkpoint.tokenizer import has_vocabulary, load_tokenizer
from qpipe.errors import one_line
from qpipe.evaluate.runner import Question, Runner
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json


@dataclass(frozen=True)
class Check:
    """One test of the fidelity gate."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Opening:
    """What a target is given to run a build of any tool's."""

    build: Path
    tokenizer: Any  # the source's
    threads: int
    work: Path
    context: int  # the most tokens that it is asked to hold
    trusted: bool  # the build's own code may run

    @property
    def has_tokenizer(self) -> bool:
        """Some tools save the weights alone."""
        return has_vocabulary({path.name for path in self.build.iterdir()})

    def own_tokenizer(self) -> Any:
        return load_tokenizer(self.build) if self.has_tokenizer else self.tokenizer


@dataclass(frozen=True)
class Trial(Opening):
    """And to verify one of ours."""

    model: QuantizedModel
    device: str
    tokens: Array  # the scoring samples
    sample: Array  # the first, as near as the runtime can be given it
    expected: Array  # the dequantized model's logits for that, with float activations
    emulated: Array | None  # the same with rounded activations, where the recipe has them
    score: Callable[[int, Array], None]  # takes each scoring sample's logits, in order
    source: Callable[[int], Array]  # the source model's logits for a scoring sample
    examine: Callable[[Runner], None]  # asks the build, loaded with its default settings, the `questions`
    questions: Sequence[Question]


@dataclass(frozen=True)
class Outcome:
    runtime: str  # what really ran the build
    checks: list[Check]
    facts: Json
    notes: list[str] = field(default_factory=list)
    emulated: bool = False  # the target's runtime did not run
    other_kl: dict[str, float] = field(default_factory=dict)  # under other conditions, held to the same limit
    with_tower: Callable[[str, Array | slice], Array] | None = None  # the weights, if it rounded the vision part


@contextmanager
def failing_as(name: str, checks: list[Check], errors: type[Exception] = RuntimeError) -> Iterator[None]:
    """An error of the runtime is a verdict on the build, not a crash."""
    try:
        yield
    except MemoryError:
        raise
    except errors as error:
        checks.append(Check(name, False, f"the runtime failed: {one_line(error)}"))
