"""Surveys a model's class by running it without weights. The plan has this done in a process of its own."""

import json
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from qpipe.errors import Findings, refusal, some_of
from qpipe.model import compat, survey
from qpipe.model.classes import build_class, class_name, failing_as_class
from qpipe.model.compat import Conversions, Placed, Placement
from qpipe.model.info import NO_LIMIT
from qpipe.model.locality import find_mixing
from qpipe.model.network import Network, Parameter
from qpipe.model.survey import Survey, TextClass, Use, pattern_of
from qpipe.model.watching import Watched, watch
from qpipe.support.asking import answer_parent
from qpipe.support.files import Json

Shapes = dict[str, tuple[int, ...]]
_NARROW = 32
_POSITIONS_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "context_length")
_ANOTHER_MODEL = "name a decoder-only language model."


def inspect_class(config: Json, shapes: Shapes, code: Path | None, text_only: bool) -> Survey:
    module, label = build_class(config, code), class_name(config, code is not None)
    conversions = Conversions(module)
    placed, network = conversions.place(shapes), Network(module, torch.device("cpu"))
    network.guess_stacks()
    with failing_as_class(config, code is not None):
        seen = watch(network)
    if not seen.is_causal:
        raise refusal(
            f"{label} is no text generator as config.json sets it up: its tokens see later ones.", _ANOTHER_MODEL
        )
    if not (seen.embedding and seen.head and seen.blocks):
        raise refusal(f"{label} has no embedding, list of blocks and linear head that qpipe can find.", _ANOTHER_MODEL)
    inspector = _Inspector(network, conversions, placed, seen, shapes)
    inspector.check_tensors(label, text_only)
    uses, copies = inspector.uses()
    text, spare = module.config.get_text_config(), compat.ignored_on_load(module, placed.unplaced)
    positions = next((key for key in _POSITIONS_KEYS if (getattr(text, key, None) or 0) > 0), "")
    keys = {"blocks": "num_hidden_layers", "max_positions": positions}
    described, mixing = json.loads(json.dumps(text.to_dict(), default=str)), find_mixing(network)
    return Survey(
        uses,
        head_name=_head_name(module, seen.head),
        hidden_size=seen.hidden_size,
        max_positions=min(getattr(text, positions, NO_LIMIT), seen.table_positions or sys.maxsize),
        keys={name: text.attribute_map.get(key, key) for name, key in keys.items()},
        blocks=getattr(text, "num_hidden_layers", None) or len(seen.blocks),
        experts_per_token=seen.experts_per_token,
        has_position_table=seen.table_positions is not None,
        traits=(*inspector.traits(uses), *([survey.OWN_CODE] if code else [])),
        text_class=_text_class(text) if _has_towers(module) else None,
        unplaced=tuple(placed.unplaced),
        spare=tuple(sorted(set(map(pattern_of, spare)))),
        shared=tuple(name for own in seen.products if len(own.names) > 1 for name in own.names),
        copies=copies,
        config=described | {"_name_or_path": ""},
        mixing=mixing,
    )


def _head_name(module: nn.Module, head: Parameter) -> str:
    """A tied head has the embedding's name too."""
    owners = [name.removesuffix(".weight") for name in head.names if name.endswith(".weight")] or head.names
    return next((own for own in owners if isinstance(dict(module.named_modules()).get(own), nn.Linear)), owners[0])


def _has_towers(module: Any) -> bool:
    return module.config.get_text_config() is not module.config


def _text_class(config: Any) -> TextClass | None:
    import transformers

    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    return TextClass(config.model_type, name, getattr(transformers, name).base_model_prefix) if name else None


class _Inspector:
    def __init__(
        self, network: Network, conversions: Conversions, placed: Placed, seen: Watched, shapes: Shapes
    ) -> None:
        self._network, self._conversions, self._placed, self._seen = network, conversions, placed, seen
        self._in_blocks = {own for block in seen.blocks for own in network.parameters_in(block).values()}
        self._shapes, self._has_towers = shapes, _has_towers(network.module)
        self._stored = {
            network.parameters[name]: own.stored[0]
            for name, own in reversed(placed.placements.items())
            if name in network.parameters
        }

    def _is_vision(self, parameter: Parameter) -> bool:
        return self._has_towers and parameter not in self._in_blocks and parameter not in self._seen.used

    def check_tensors(self, label: str, text_only: bool) -> None:
        findings, parameters = Findings(), dict.fromkeys(self._network.parameters.values())
        absent = [own for own in parameters if own not in self._stored and not (text_only and self._is_vision(own))]
        if absent:
            fix = "fetch the checkpoint again, and check that config.json belongs to it."
            if absent == [self._seen.head]:
                fix = "if the head shares the embedding, set tie_word_embeddings to true in config.json."
            findings.refuse(f"the checkpoint has no {some_of([own.name for own in absent])}, which {label} needs.", fix)
        if misshapen := list(self._placed.misshapen.values()):
            findings.refuse(
                f"tensors do not fit config.json: {some_of(misshapen)}.", "use this model's own config.json."
            )
        findings.raise_problems()

    def uses(self) -> tuple[dict[str, Use], dict[str, str]]:
        """By pattern; and the stored copies of tied parameters. An expert that had no token is like the others."""
        found, copies, taken = dict[str, Use](), dict[str, str](), dict[Parameter, str]()
        order = {name: at for at, name in enumerate(self._network.module.state_dict())}
        for name, placement in sorted(self._placed.placements.items(), key=lambda item: order[item[0]]):
            parameter = self._network.parameters.get(name)
            if parameter and taken.setdefault(parameter, placement.stored[0]) != placement.stored[0]:
                copies[placement.stored[0]] = taken[parameter]
                continue
            for stored in placement.stored:
                use = self._use(parameter, name, placement, stored) if parameter else Use("other")
                known = found.get(pattern := pattern_of(stored))
                if known is None or _RANKS.get(use.role, 1) > _RANKS.get(known.role, 1):
                    found[pattern] = use
        return {key: replace(own, role="float") if own.role == "unused" else own for key, own in found.items()}, copies

    def _use(self, parameter: Parameter, name: str, placement: Placement, stored: str) -> Use:
        seen, (owner, _, key) = self._seen, name.rpartition(".")
        module = self._network.module.get_submodule(owner)
        is_layer = isinstance(module, nn.Linear | Conv1D) and key == "weight"
        use = Use("other", "" if placement.apart else pattern_of(name), is_layer)
        if parameter in (seen.embedding, seen.head):
            role = "embedding" if parameter is seen.embedding else "head"
            return (
                replace(use, role=role, is_layer=False)
                if stored.endswith(".weight") and len(placement.stored) == 1
                else use
            )
        if parameter not in self._in_blocks:
            return replace(use, role="vision") if self._is_vision(parameter) else use
        stack = self._network.parameters.get(name.removesuffix("_bias"), parameter)
        if stack.is_stack and stack in seen.products and stack not in seen.read:
            return self._of_stack(stack, name, placement, stored, use)
        moves_rows = placement.pieces or (placement.whole and not placement.transposed)
        if len(parameter.shape) != 2 or not stored.endswith(".weight") or not moves_rows:
            return use
        if parameter not in seen.products:
            return replace(use, role="float" if parameter in seen.read else "unused") if is_layer else use
        product = seen.products[parameter]
        outputs, inputs = self._shapes[stored][::-1] if product.transposed else self._shapes[stored]
        is_gate = min(outputs, inputs) < _NARROW or (outputs <= 2 * _NARROW and outputs * _NARROW <= inputs)
        is_shared = len(parameter.names) > 1  # loaders tie only float weights
        is_plain = is_layer and product.is_plain and not (parameter in seen.read or is_gate or is_shared)
        role = "router" if product.picks else "linear" if is_plain else "float"
        return replace(use, role=role, group=pattern_of(self._stored[product.first]), transposed=product.transposed)

    def _of_stack(self, stack: Parameter, name: str, placement: Placement, stored: str, use: Use) -> Use:
        product, is_bias, leaves = self._seen.products[stack], name.endswith("_bias"), self._conversions.leaves(name)
        group = pattern_of(self._stored[product.first])
        if placement.apart:
            return use if is_bias else replace(use, role="linear", group=group)
        alternate = self._conversions.alternates(name)
        if not placement.whole:  # the class joins several stacks, or sorts the rows of one
            pieces = placement.pieces.get(0, [])
            if len(pieces) != len(leaves) or pieces[0].expert is None:
                return use
            leaves = tuple(leaf for leaf, own in zip(leaves, pieces, strict=True) if own.stored == stored)
            alternate = pieces[0].rows.step > 1
        owner, _, last = name.rpartition(".")
        if stored.endswith(f".{last}"):
            owner = stored.removesuffix(f".{last}")
        else:  # under the class's name, in the checkpoint's block
            owner = pattern_of(stored).partition("#")[0] + "#" + pattern_of(owner).partition("#")[2]
        turned = not is_bias and product.transposed != placement.transposed
        role = "stack bias" if is_bias else "stack"
        return Use(
            role, "", False, group, turned, owner if "#" in owner else pattern_of(owner + ".")[:-1], leaves, alternate
        )

    def traits(self, uses: dict[str, Use]) -> list[str]:
        placements = {name: own for name, own in self._placed.placements.items() if name in self._network.parameters}
        roles = {name: uses.get(pattern_of(own.stored[0]), Use("other")).role for name, own in placements.items()}
        quantized = [name for name, role in roles.items() if role in ("linear", "stack")]
        stacks = [name for name in quantized if self._network.parameters[name].is_stack]
        layers = [name for name in quantized if name not in stacks]
        owners = [self._network.module.get_submodule(name.rpartition(".")[0]) for name in stacks]
        is_swapped = any(map(compat.is_swapped_when_quantized, owners))
        floats = [
            own for name, own in placements.items() if name not in quantized and own.stored[0].endswith(".weight")
        ]
        found = {
            survey.STACKS_EXPERTS: not (is_swapped or all(map(self._conversions.joins_experts, stacks))),
            survey.UNSTACKS_EXPERTS: is_swapped,
            survey.CONVERTS_FLOATS: any(own.transposed or not own.whole for own in floats),
            survey.CONVERTS_LAYERS: not all(placements[name].whole for name in layers),
            survey.READS_WEIGHTS: compat.init_reads(self._network.module, layers),
        }
        return [trait for trait, holds in found.items() if holds]


# Where blocks differ, a tensor takes the highest role.
_RANKS = {"vision": -1, "unused": 0, "other": 0, "float": 2, "router": 3}


def answer(request: Json) -> Json:
    shapes = {name: tuple(shape) for name, shape in request["shapes"].items()}
    code = Path(request["code"]) if request["code"] else None
    return {"survey": asdict(inspect_class(request["config"], shapes, code, request["text_only"]))}


if __name__ == "__main__":
    answer_parent(answer)
    os._exit(0)  # torch takes a second to wind down
