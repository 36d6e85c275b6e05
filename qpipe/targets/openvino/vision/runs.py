"""A tower's blocks cut the patches into runs, by bounds that a trace cannot follow. A mask does that here."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class OneRun:
    """Stands for those bounds."""

    length: Any

    def __getitem__(self, _: slice) -> "OneRun":
        return self

    def __sub__(self, _: "OneRun") -> "OneRun":
        return self

    def tolist(self) -> list[Any]:
        return [self.length]
