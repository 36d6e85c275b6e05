"""The schema of an architecture mapping: one file in conf/arch/."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ConfigField:
    """Where config.json keeps a property. With no key, the property always has its default."""

    key: str | None = None
    default: Any = None


@dataclass(frozen=True)
class Names:
    """Module names as transformers has them. Tensors are `<module>.weight` and `<module>.bias`."""

    embedding: str
    rotary: str
    block: str
    final_norm: str
    head: str
    modules: dict[str, str]
    optional_prefix: str = ""
    buffers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Mapping:
    model_types: tuple[str, ...]
    transformers_type: str
    fields: dict[str, ConfigField]
    names: Names
    feeds: dict[str, tuple[str, ...]] = field(default_factory=dict)
    name: str = ""
