"""Puts a checkpoint's tensors into a transformers model that has none yet. Every one is accounted for."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qpipe.checkpoint.packed_layers import MARKS, StoredLayer
from qpipe.errors import refusal, some_of
from qpipe.model import compat
from qpipe.model.compat import Conversions, Placement
from qpipe.model.tensors import as_slice, predicts_ahead
from qpipe.runtime.experts import unstack_experts
from qpipe.runtime.layers import PackedLinear
from qpipe.runtime.layouts import Setting
from qpipe.runtime.placing import device_of
from qpipe.runtime.reading import Contents, LayerReader

_ANY_WIDTH = 64  # in place of a packed layer's inputs, which its class says


def _outputs(group: dict[str, Tensor]) -> int:
    if "scales" in group:
        return group["scales"].shape[0 if "biases" in group else -1]
    is_paired = group.get("weight", torch.empty(0)).dtype == torch.uint8  # ModelOpt's 4 bits
    return next(
        (len(group[key]) for key in ("weight_packed", "weight_scale" if is_paired else "weight") if key in group), 0
    )


def assembled(placement: Placement, tensors: dict[str, Tensor], shape: torch.Size) -> Tensor | None:
    """A float parameter of this shape, from the checkpoint's tensors."""
    stored = {key: tensors[key] for key in placement.stored}
    if placement.convert:
        return placement.convert(stored)
    if placement.whole:
        return stored[placement.stored[0]].mT if placement.transposed else stored[placement.stored[0]]
    joined = next(iter(stored.values())).new_zeros(shape)
    for expert, piece in ((expert, piece) for expert, own in placement.pieces.items() for piece in own):
        joined[expert, as_slice(piece.into)] = stored[piece.stored]
    return joined if placement.pieces else None


class Filler:
    def __init__(self, model: Any, contents: Contents) -> None:
        self._contents, tensors = contents, contents.tensors
        self.float_placements = dict[str, Placement]()  # of what it has filled, by the model's names
        self.twins = dict[str, str]()  # a tied parameter that is not stored -> the one that is
        groups: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            groups.setdefault(name.rpartition(".")[0], {})[name.rpartition(".")[2]] = tensor
        self._model, self._packed = model, {f"{name}.weight": own for name, own in groups.items() if own.keys() & MARKS}
        self._floats = {
            name: own
            for name, own in tensors.items()
            if f"{name.rpartition('.')[0]}.weight" not in self._packed or name.endswith(".bias")
        }
        shapes = {name: tuple(own.shape) for name, own in self._floats.items()}
        shapes |= {name: (_outputs(own), _ANY_WIDTH) for name, own in self._packed.items()}
        self._placed, self._divisors = Conversions(model).place(shapes), dict[str, str]()
        for name in (name for name in self._placed.unplaced if name.endswith(".scales")):
            self._divisors[name.rsplit(".", 2)[0]] = name  # AWQ's, for an activation

    def size_of(self, part: str) -> int:
        names = (
            key for name, own in self._placed.placements.items() if name.startswith(f"{part}.") for key in own.stored
        )
        return sum(
            own.nbytes for name in names for own in (self._packed.get(name) or {"": self._floats[name]}).values()
        )

    def put_layers(self, places: dict[str, torch.device], setting: Setting) -> None:
        if not self._packed:
            raise refusal("the checkpoint has no quantized layer.", "load a float model with transformers.")
        model, stray = (
            self._model,
            [name for name in self._placed.unplaced if name in self._packed and not self._is_spare(name)],
        )
        for name, placement in self._placed.placements.items():
            owner, _, key = name.rpartition(".")
            own = replace(setting, device=device_of(owner, places)) if self._is_layer(placement) else setting
            if placement.apart and self._is_layer(placement):
                self._put_experts(name, placement, own)
            elif not self._is_layer(placement):
                continue
            elif (
                key == "weight"
                and isinstance(model.get_submodule(owner), nn.Linear | Conv1D)
                and (placement.whole or placement.pieces)
            ):
                self._put_layer(owner, placement, own)
            else:
                stray += placement.stored
        if stray:
            layers = some_of([name.removesuffix(".weight") for name in stray])
            cause = f"{layers} is quantized, but is no linear layer of {type(model).__name__}."
            raise refusal(cause, "check that config.json belongs to these weights.")

    def _is_layer(self, placement: Placement) -> bool:
        """A quantized one, or any that is part of an expert."""
        first = placement.stored[0]
        return any(name in self._packed for name in placement.stored) or (placement.apart and first.endswith(".weight"))

    def _reader(self, name: str, outputs: int, inputs: int, transposed: bool = False) -> LayerReader:
        if name not in self._packed:
            raise refusal(
                f"{name} is float, unlike the layers that its class joins it with.", "fetch the checkpoint again."
            )
        divisors = self._divisors.get(name.rsplit(".", 2)[0])
        divisors = divisors if divisors and self._floats[divisors].shape == (inputs,) else None
        layer, keys = name.removesuffix(".weight"), tuple(self._packed[name])
        return LayerReader(self._contents, layer, keys, outputs, inputs, transposed, divisors)

    def _put_layer(self, owner: str, placement: Placement, setting: Setting) -> None:
        module = self._model.get_submodule(owner)
        outputs, inputs = module.weight.shape[::-1] if isinstance(module, Conv1D) else module.weight.shape
        if module.bias is not None and (
            absent := [own for own in placement.stored if "bias" not in self._packed.get(own, {"bias": 0})]
        ):
            StoredLayer(absent[0].removesuffix(".weight"), {}, outputs, inputs).get("bias")
        readers = [self._reader(placement.stored[0], outputs, inputs, isinstance(module, Conv1D) and self._is_turned)]
        for number, piece in enumerate(placement.pieces.get(None, [])):
            whole = self._reader(piece.stored, _outputs(self._packed.get(piece.stored, {})), inputs)
            readers[number:] = [replace(whole, rows=as_slice(piece.rows))]
        self._model.set_submodule(owner, PackedLinear(readers, (outputs, inputs), setting))

    @cached_property
    def _is_turned(self) -> bool:
        """Tools differ on which way round the bytes of a Conv1D go; a layer that is not square tells."""
        return any(
            "weight" in group and group["weight"].shape == own.weight.shape != own.weight.shape[::-1]
            for name, own in self._model.named_modules()
            if isinstance(own, Conv1D) and f"{name}.weight" in self._placed.placements
            for group in [self._packed.get(self._placed.placements[f"{name}.weight"].stored[0], {})]
        )

    def _put_experts(self, name: str, placement: Placement, setting: Setting) -> None:
        if not placement.pieces:
            cause = f"the checkpoint does not fit config.json: {self._placed.misshapen[placement.stored[0]]}."
            raise refusal(cause, "fetch both again.")
        (_, *sizes), pieces = self._model.get_parameter(name).shape, placement.pieces[0]
        outputs = len(pieces[0].rows)
        inputs = sizes[1] if sizes[0] == outputs * len(pieces) else sizes[0]

        def layer(number: int, stored: str) -> nn.Module:
            if stored in self._packed:  # the class adds its own stack of biases
                self._packed[stored] = {key: own for key, own in self._packed[stored].items() if key != "bias"}
                return PackedLinear([self._reader(stored, outputs, inputs)], (outputs, inputs), setting)
            plain = nn.Linear(inputs, outputs, bias=False, device="meta")
            plain.weight = nn.Parameter(self._floats[stored].to(setting.device, setting.dtype, copy=True), False)
            own_name = f"{name.rpartition('.')[0]}.{number}.{stored.split('.')[-2]}.weight"
            self.float_placements[own_name] = Placement([stored], whole=True)
            return plain

        experts = [
            {own.stored.split(".")[-2]: layer(number, own.stored) for own in found}
            for number, found in enumerate(placement.pieces.values())
        ]
        unstack_experts(self._model, name, experts, alternate=pieces[0].into.step > 1)

    def _values(self, name: str, shape: torch.Size) -> Tensor | None:
        if (placement := self._placed.placements.get(name)) is None:
            return None
        self.float_placements[name] = placement
        return assembled(placement, self._floats, shape)

    def put_floats(self, places: dict[str, torch.device]) -> None:
        model, faults, names = self._model, list[str](), dict[Tensor, list[str]]()
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)  # tied ones have several
        for empty, tied in ((own, tied) for own, tied in names.items() if own.is_meta):
            stored = {name: found for name in tied if (found := self._values(name, empty.shape)) is not None}
            self.twins |= {name: next(iter(stored)) for name in tied if stored and name not in stored}
            shared, made = next(iter(stored.values()), None), dict[torch.device, nn.Parameter]()
            for name in tied:
                found, device, (owner, _, key) = stored.get(name, shared), device_of(name, places), name.rpartition(".")
                if (
                    found is None
                    or found.shape != empty.shape
                    or (empty.is_floating_point() and found.dtype.itemsize < 2)
                ):
                    faults.append(f"{name} is {'absent' if found is None else f'{found.dtype} {list(found.shape)}'}")
                    break
                # transformers does not tie a stored head that differs from the embedding, whatever the config says.
                kept = made if found is shared or (shared is not None and torch.equal(found, shared)) else {}
                if device not in kept:
                    kept[device] = nn.Parameter(found.to(device, empty.dtype, copy=True).contiguous(), False)
                compat.set_parameter(model.get_submodule(owner), key, kept[device])
        if faults:
            raise refusal(f"the checkpoint does not fit config.json: {some_of(faults)}.", "fetch both again.")
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            found, (owner, _, key) = self._values(name, buffer.shape), name.rpartition(".")
            own = buffer if found is None or found.shape != buffer.shape else found.to(buffer.dtype, copy=True)
            setattr(
                model.get_submodule(owner), key, own.to(device_of(name, {"": next(iter(places.values()))} | places))
            )

    def _is_spare(self, name: str) -> bool:
        config = self._model.config.get_text_config()
        return predicts_ahead(name, vars(config), getattr(config, "num_hidden_layers", 0))

    def unused(self) -> list[str]:
        """The tensors that the model has no place for, but for those that nothing needs."""
        unplaced, spare = self._placed.unplaced, compat.ignored_on_load(self._model, self._placed.unplaced)
        return [
            name
            for name in unplaced
            if not (name in spare or self._is_spare(name) or name.endswith((".k_scale", ".v_scale", ".scales")))
            and not (name.endswith(".bias") and name.removesuffix("bias") + "weight" in self._packed)
        ]
