"""The model's tensors as views of the stored ones. Matrices are [outputs, inputs], and experts are one by one."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache

from qpipe.checkpoint.lora import Update
from qpipe.checkpoint.tensors import BLOCK_DTYPES, FLOAT_TYPES, TensorInfo, info_of
from qpipe.support.files import Json

OTHER_HEADS = ("v_head", "value_head", "score", "multiple_choice_head", "medusa_head")  # they only read the model
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_PREDICTS_AHEAD = re.compile(r"(^|\.)mtp(_\w+)?\.")
_NUMBERED = re.compile(r"(.*?\.)(\d+)(?=\.)")


@dataclass(frozen=True)
class View:
    """Rows `first`, `first + step`... of a stored tensor, or of one expert of it, after any transposing."""

    stored: str
    shape: tuple[int, ...]
    expert: int | None = None
    transposed: bool = False
    first: int = 0
    step: int = 1

    @property
    def rows(self) -> range:
        return range(self.first, self.first + self.step * (self.shape or (1,))[0], self.step)

    def turned(self) -> "View":
        return replace(self, shape=self.shape[::-1], transposed=True)

    def unstacked(self, expert: int, part: int, parts: int, alternate: bool = False, turn: bool = False) -> "View":
        """One of the matrices that are fused in an expert of this stack: in runs of rows, or row by row in turn."""
        rows, *columns = self.shape[:0:-1] if turn else self.shape[1:]
        first, step = (part, parts) if alternate else (part * rows // parts, 1)
        return View(self.stored, (rows // parts, *columns), expert, turn, first, step)


@dataclass(frozen=True)
class TensorMap:
    stored: dict[str, TensorInfo]  # the checkpoint's, with each quantized weight as one
    used: dict[str, View]
    dropped: tuple[str, ...] = ()
    copies: dict[str, str] = field(default_factory=dict)  # stored, though tied to a used one; `load` compares the two
    vision: tuple[str, ...] = ()  # left out of a text-only build
    mtp: tuple[str, ...] = ()  # multi-token prediction: in `used`, but no part of the logits
    updates: dict[str, Update] = field(default_factory=dict)  # a LoRA adapter's, by the weight that each changes
    towers: tuple[str, ...] = ()  # in `used`: a vision part that is kept

    def info(self, name: str) -> TensorInfo:
        return self.stored[self.used[name].stored]

    @property
    def dtype(self) -> str:
        """Of most of the float weights."""
        sizes = Counter[str]()
        for info in map(self.info, self.used):
            sizes[_DTYPES.get(info.dtype, "float16")] += 0 if info.encoding else info.size
        return sizes.most_common(1)[0][0]

    def infos(self) -> list[TensorInfo]:
        """All that is read from the files."""
        names = dict.fromkeys([*(view.stored for view in self.used.values()), *self.copies])
        factors = [info for own in self.updates.values() for info in (own.left, own.right, own.lengths) if info]
        return [*(part for name in names for part in self.stored[name].parts), *factors]

    def is_computed(self, name: str) -> bool:
        """Whether a tensor is widened or merged as it is read, and so is float32."""
        info = self.info(name)
        return name in self.updates or info.encoding is not None or info.dtype in BLOCK_DTYPES

    @property
    def float_bytes(self) -> int:
        return sum(map(self.float_size, self.used))

    def float_size(self, name: str) -> int:
        """The bytes of a tensor in a build that leaves it float."""
        info, count = self.info(name), math.prod(self.used[name].shape)
        if self.is_computed(name):
            return count * (2 if name in self.mtp else 4)
        return info.size * count // max(math.prod(info.shape), 1)


def tensor_map_of(record: Json) -> TensorMap:
    """The inverse of `asdict`."""
    updates = {
        name: Update(
            info_of(own["left"]), info_of(own["right"]), own["scale"], own["lengths"] and info_of(own["lengths"])
        )
        for name, own in record["updates"].items()
    }
    return TensorMap(
        {name: info_of(own) for name, own in record["stored"].items()},
        {name: View(**own | {"shape": tuple(own["shape"])}) for name, own in record["used"].items()},
        copies=record["copies"],
        updates=updates,
        **{key: tuple(record[key]) for key in ("dropped", "vision", "mtp", "towers")},
    )


def as_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop, rows.step)


def is_float(info: TensorInfo) -> bool:
    """As it is stored, or once it is widened."""
    return info.encoding is not None or info.dtype in (*FLOAT_TYPES, *BLOCK_DTYPES)


@cache
def block_of(name: str) -> tuple[str, int] | None:
    """What comes before a name's first number, and the number."""
    match = _NUMBERED.match(f".{name}")
    return (match[1][1:], int(match[2])) if match else None


def predicts_ahead(name: str, config: Json, blocks: int) -> bool:
    """Whether a tensor that the model's class has no place for is of a multi-token-prediction layer."""
    extra, numbered = config.get("num_nextn_predict_layers") or config.get("num_mtp_layers"), block_of(name)
    is_extra_block = type(extra) is int and numbered is not None and blocks <= numbered[1] < blocks + extra
    return is_extra_block or _PREDICTS_AHEAD.search(name) is not None


def is_spare_bias(name: str, stored: dict[str, TensorInfo]) -> bool:
    """AutoGPTQ stores zeros for a layer that has no bias."""
    weight = stored.get(name.removesuffix("bias") + "weight")
    return name.endswith(".bias") and weight is not None and weight.dtype == "GPTQ"
