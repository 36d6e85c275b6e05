"""The schema of an architecture mapping: one file in conf/arch/. docs/new-family.md explains every key."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Names:
    """Module names as checkpoints have them. Tensors are `<module>.weight` and `<module>.bias`."""

    block: str
    modules: dict[str, str | None]  # by role; a role that is absent or null is not in the model
    optional_prefix: str = ""
    buffers: tuple[str, ...] = ()
    renames: dict[str, str] = field(default_factory=dict)  # another spelling of some dotted parts: the one used here
    stacked: dict[str, tuple[str, ...]] = field(default_factory=dict)  # a tensor that holds every expert: its roles
    vision: tuple[str, ...] = ()


@dataclass(frozen=True)
class Wrapper:
    """A model whose config holds that of a language model, of any family."""

    config: str
    default_type: str
    renames: dict[str, str] = field(default_factory=dict)
    vision: tuple[str, ...] = ()


@dataclass(frozen=True)
class Mapping:
    model_types: tuple[str, ...]
    transformers_type: str | None = None
    config: dict[str, Any] = field(default_factory=dict)  # config.json's keys, with their defaults
    usual: dict[str, Any] = field(default_factory=dict)  # what released models set otherwise, for `qpipe list`
    aliases: dict[str, str] = field(default_factory=dict)
    inert: tuple[str, ...] = ()
    unsupported: dict[str, str | None] = field(default_factory=dict)
    notes: dict[str, str | None] = field(default_factory=dict)
    spec: dict[str, Any] = field(default_factory=dict)
    names: Names | None = None
    wraps: Wrapper | None = None
    name: str = ""
    shipped: bool = False  # set by the catalog
