"""The errors that users see, and the exit statuses that go with them."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile

DONE, FAILED, REFUSED, NOT_VERIFIED, INTERRUPTED = 0, 1, 2, 3, 130
_OTHER_NAMES = {
    "cuda": "gpu",
    **dict.fromkeys(("f16", "fp16", "bf16", "f32", "fp32", "float16"), "none"),
    **dict.fromkeys(("tgi", "hf", "transformers", "llm-compressor"), "compressed_tensors"),
    **dict.fromkeys(("trt", "trtllm", "trt-llm", "nim"), "tensorrt_llm"),
    **dict.fromkeys(("ggml", "koboldcpp", "llamafile", "jan", "gpt4all"), "gguf"),
    **dict.fromkeys(("ov", "ovms", "genai", "npu"), "openvino"),
    **dict.fromkeys(("mac", "metal", "apple"), "mlx"),
}


@dataclass(frozen=True)
class Problem:
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"error: {self.cause}\n  fix: {self.fix}"


class QpipeError(Exception):
    """A run cannot go on. It is shown as its problems, with no traceback."""

    status = FAILED

    def __init__(self, *problems: Problem) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        super().__init__("\n".join(map(str, self.problems)))


class Refusal(QpipeError):
    """Bad input or an impossible plan."""

    status = REFUSED


def refusal(cause: str, fix: str) -> Refusal:
    return Refusal(Problem(cause, fix))


def failure(cause: str, fix: str) -> QpipeError:
    return QpipeError(Problem(cause, fix))


class Findings:
    """Gathers problems, so that one refusal names them all, and notes for the plan."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.notes: list[str] = []

    def refuse(self, cause: str, fix: str) -> None:
        self.problems.append(Problem(cause, fix))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Record a refusal raised in the block, and go on after the block."""
        try:
            yield
        except Refusal as error:
            self.problems += error.problems

    def raise_problems(self) -> None:
        if self.problems:
            raise Refusal(*self.problems)


def nearest(word: str, options: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The most similar option. One that begins with the word wins: `int4` is nearer `int4_sym` than `int8`."""
    listed = sorted(options)
    completions = [option for option in listed if option.startswith(word.lower())]

    def likeness(option: str) -> tuple[float, int, str]:
        start = list(takewhile(lambda pair: pair[0] == pair[1], zip(option, word, strict=False)))
        return difflib.SequenceMatcher(None, option, word.lower()).ratio(), len(start), option

    if (meant := _OTHER_NAMES.get(word.lower().partition(":")[0])) in listed:
        return meant
    best = max(completions or listed, key=likeness, default=None)
    return best if best is not None and likeness(best)[0] >= cutoff else None


def some_of(names: Sequence[str], shown: int = 3) -> str:
    """The first few names, and how many follow."""
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def one_line(error: BaseException, limit: int = 300) -> str:
    """A library's message on one line. Native libraries put the cause last, so the end is kept."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else "... " + text[-limit:].split(" ", 1)[-1]
