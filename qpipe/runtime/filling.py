"""Puts a checkpoint's tensors into a transformers model that has none yet. Every one is accounted for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qpipe.errors import refusal, some_of
from qpipe.runtime.formats import MARKS, StoredLayer
from qpipe.runtime.layers import Experts, PackedLinear
from qpipe.runtime.placing import device_of
from qpipe.runtime.products import Setting
from qpipe.runtime.weights import Weight

_OLDER_NAMES = ((".mlp.", ".block_sparse_moe."), ("lm_head.", "embed_out."))  # transformers' own, and checkpoints'
_EXPERT_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class Filler:
    def __init__(self, model: Any, tensors: dict[str, Tensor]) -> None:
        self._model, self._groups = model, dict[str, dict[str, Tensor]]()
        for name, tensor in tensors.items():
            owner, _, key = name.rpartition(".")
            self._groups.setdefault(owner, {})[key] = tensor
        self._unstack_experts()

    def _stored_name(self, module: str) -> str:
        names = [f"{module}.", *(f"{module}.".replace(own, older) for own, older in _OLDER_NAMES)]
        names += [name.removeprefix(f"{self._model.base_model_prefix}.") for name in names]
        return next((name[:-1] for name in names if name[:-1] in self._groups), module)

    def _of(self, module: str) -> dict[str, Tensor]:
        return self._groups.get(self._stored_name(module), {})

    def _of_module(self, module: nn.Module) -> dict[str, Tensor]:
        return self._of(next(name for name, own in self._model.named_modules() if own is module))

    def size_of(self, part: str) -> int:
        modules = self._model.get_submodule(part).named_modules(prefix=part)
        return sum(tensor.nbytes for name, _ in modules for tensor in self._of(name).values())

    def _unstack_experts(self) -> None:
        for name, module in list(self._model.named_modules()):
            stack = getattr(module, "down_proj", None)
            names = next((own for own in _EXPERT_NAMES if self._of(f"{name}.0.{own[0]}")), None)
            if isinstance(stack, Tensor) and stack.ndim == 3 and names:
                count, hidden, inner = stack.shape
                self._model.set_submodule(name, Experts(count, hidden, inner, names, module.act_fn))

    def put_layers(
        self, read: Callable[[StoredLayer], Weight], places: dict[str, torch.device], setting: Setting
    ) -> None:
        layers = {
            name: StoredLayer(self._stored_name(name), self._of(name), *_shape(module), isinstance(module, Conv1D))
            for name, module in self._model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and self._of(name).keys() & MARKS
        }
        used = {layer.name for layer in layers.values()}
        if stray := [name for name, group in self._groups.items() if group.keys() & MARKS and name not in used]:
            cause = f"{some_of(stray)} is quantized, but is no linear layer of {type(self._model).__name__}."
            raise refusal(cause, "check that config.json belongs to these weights.")
        if not layers:
            raise refusal("the checkpoint has no quantized layer.", "load a float model with transformers.")
        # Tools differ on which way round the bytes of a Conv1D go; a layer that is not square tells.
        turned = any(
            own.tensors.get("weight", torch.empty(0)).shape == (own.inputs, own.outputs) != (own.outputs, own.inputs)
            for own in layers.values()
        )
        for name, layer in layers.items():
            if self._model.get_submodule(name).bias is not None:
                layer.need("bias", layer.outputs)
            reader = partial(read, replace(layer, transposed=layer.transposed and turned))
            own = replace(setting, device=device_of(name, places))
            self._model.set_submodule(name, PackedLinear([reader], (layer.outputs, layer.inputs), own))

    def put_floats(self, places: dict[str, torch.device], dtype: torch.dtype) -> None:
        model, faults = self._model, list[str]()
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        is_tied = getattr(model.config.get_text_config(), "tie_word_embeddings", False)
        for name, module in sorted(model.named_modules(), key=lambda item: item[1] is head):
            stored = self._of(name)
            if module is embedding and is_tied and not stored:
                stored = self._of_module(head)
            for key, empty in list(module.named_parameters(recurse=False)):
                found, device = stored.get(key), device_of(f"{name}.{key}", places)
                if module is head and is_tied and key == "weight" and not self._has_own_head(found):
                    shared = embedding.weight
                    module.weight = shared if shared.device == device else nn.Parameter(shared.to(device), False)
                elif found is None or found.shape != empty.shape or found.dtype.itemsize < 2:
                    faults.append(
                        f"{name}.{key} is {'absent' if found is None else f'{found.dtype} {list(found.shape)}'}"
                    )
                else:
                    setattr(module, key, nn.Parameter(found.to(device, dtype, copy=True), requires_grad=False))
            for key, buffer in list(module.named_buffers(recurse=False)):
                is_stored = key in stored and key not in module._non_persistent_buffers_set
                own = stored[key].to(buffer.dtype) if is_stored else buffer
                setattr(module, key, own.to(device_of(f"{name}.{key}", {"": next(iter(places.values()))} | places)))
        if faults:
            raise refusal(f"the checkpoint does not fit config.json: {some_of(faults)}.", "fetch both again.")

    def _has_own_head(self, head: Tensor | None) -> bool:
        """transformers does not tie a stored head that differs from the embedding, whatever the config says."""
        stored = self._of_module(self._model.get_input_embeddings()).get("weight")
        return head is not None and stored is not None and not torch.equal(head, stored)

    def unused(self) -> list[str]:
        """The tensors of modules that the model lacks. Rotary frequencies and KV scales are not needed."""
        used = {self._stored_name(name) for name, _ in self._model.named_modules(remove_duplicate=False)}
        return [
            f"{name}.{key}"
            for name, own in self._groups.items()
            if name not in used
            for key in own
            if key not in ("inv_freq", "k_scale", "v_scale")
        ]


def _shape(module: nn.Linear | Any) -> tuple[int, int]:
    rows, columns = module.weight.shape
    return (columns, rows) if isinstance(module, Conv1D) else (rows, columns)
