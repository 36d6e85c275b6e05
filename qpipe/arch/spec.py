"""ModelSpec: all that stages and targets know about a model. None of them reads a family's name."""

import math
from dataclasses import dataclass
from typing import Any

from qpipe.config.mapping import Names

NORM_ROLES = ("attention_norm", "mlp_norm")
LINEAR_ROLES = ("query", "key", "value", "attention_out", "gate", "up", "down")


@dataclass(frozen=True)
class Sublayer:
    """Roles of one half of a block: stream += writer(f(readers(norm(stream))))."""

    norm: str
    readers: tuple[str, ...]
    writer: str


SUBLAYERS = (
    Sublayer("attention_norm", ("query", "key", "value"), "attention_out"),
    Sublayer("mlp_norm", ("gate", "up"), "down"),
)


@dataclass(frozen=True)
class Module:
    """A module with a weight. `shape` is (outputs, inputs), or (width,) for a norm."""

    name: str
    role: str
    shape: tuple[int, ...]
    has_bias: bool = False

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"

    @property
    def bias(self) -> str:
        return f"{self.name}.bias"

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        return {self.weight: self.shape} | ({self.bias: self.shape[:1]} if self.has_bias else {})


@dataclass(frozen=True)
class ModelSpec:
    family: str
    transformers_type: str
    names: Names
    feeds: dict[str, tuple[str, ...]]
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    activation: str
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    rope: dict[str, Any]
    windows: tuple[int | None, ...]  # each block's sliding window

    @property
    def embedding(self) -> Module:
        return Module(self.names.embedding, "embedding", (self.vocab_size, self.hidden_size))

    @property
    def final_norm(self) -> Module:
        return Module(self.names.final_norm, "final_norm", (self.hidden_size,))

    @property
    def head(self) -> Module:
        """The output layer: the embedding itself when they are tied."""
        return self.embedding if self.tied else Module(self.names.head, "head", self.embedding.shape)

    def block_name(self, index: int) -> str:
        return self.names.block.replace("{i}", str(index))

    def block(self, index: int) -> dict[str, Module]:
        """A block's modules by role."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        layout: dict[str, tuple[tuple[int, ...], bool]] = {
            "attention_norm": ((hidden,), False),
            "query": ((queries, hidden), self.attention_bias),
            "key": ((keys, hidden), self.attention_bias),
            "value": ((keys, hidden), self.attention_bias),
            "attention_out": ((hidden, queries), self.attention_bias),
            "mlp_norm": ((hidden,), False),
            "gate": ((inner, hidden), self.mlp_bias),
            "up": ((inner, hidden), self.mlp_bias),
            "down": ((hidden, inner), self.mlp_bias),
        }
        prefix = self.block_name(index)
        return {role: Module(f"{prefix}.{self.names.modules[role]}", role, *rest) for role, rest in layout.items()}

    def parts(self) -> dict[str, list[Module]]:
        """The units of streaming and of resuming, in order."""
        blocks = {block_part(index): list(self.block(index).values()) for index in range(self.num_layers)}
        return {"embedding": [self.embedding], **blocks, "head": [self.final_norm, *([] if self.tied else [self.head])]}

    def modules(self) -> list[Module]:
        return [module for part in self.parts().values() for module in part]

    def matrices(self) -> list[Module]:
        return [module for module in self.modules() if module.is_matrix]

    @property
    def parameters(self) -> int:
        return sum(module.count for module in self.matrices())

    @property
    def block_parameters(self) -> int:
        return sum(module.count for module in self.block(0).values())


def block_part(index: int) -> str:
    return f"block-{index:04}"
