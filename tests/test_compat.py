"""Each private part of transformers and torch that qpipe/model/compat.py leans on. A failure names what changed."""

import ast
import inspect
from functools import reduce

import pytest
import torch
from transformers import core_model_loading

from qpipe.model import compat
from qpipe.model.classes import build_class
from qpipe.model.compat import Conversions
from tests.running import ROOT
from tests.zoo import tiny_config

USED = {  # with the parameters that are passed by name
    "transformers.conversion_mapping:get_model_conversion_mapping": (),
    "transformers.core_model_loading:rename_source_key": ("base_model_prefix", "meta_state_dict"),
    "transformers.core_model_loading:dot_natural_key": (),
    "transformers.core_model_loading:WeightConverter.add_tensor": (),
    "transformers.core_model_loading:WeightConverter.convert": ("model", "config"),
    **{f"transformers.core_model_loading:{name}": () for name in ("WeightRenaming", "MergeModulelist", "Concatenate")},
    "transformers.core_model_loading:Transpose": (),
    "transformers.initialization:guard_torch_init_functions": (),
    "transformers.quantizers.base:MODULES_TO_PATCH_FOR_QUANTIZATION": (),
    "transformers:PreTrainedModel._keys_to_ignore_on_load_unexpected": (),
    "transformers:PreTrainedModel.initialize_weights": (),
    "torch.utils._pytree:tree_leaves": (),
    "torch.utils._pytree:tree_map_only": (),
    "torch.utils._pytree:tree_flatten": (),
    "torch.utils._pytree:tree_unflatten": (),
    "transformers.models.qwen3_moe.modeling_qwen3_moe:Qwen3MoeExperts._apply_gate": (),
    "transformers:PreTrainedConfig._attn_implementation": (),
    "transformers:PreTrainedConfig._experts_implementation": (),
    # Those that model/stateful.py replaces.
    "transformers.models.qwen3_next.modeling_qwen3_next:apply_mask_to_padding_states": (),
    "transformers.models.qwen3_next.modeling_qwen3_next:causal_conv1d_fn": (),
    "transformers.models.qwen3_next.modeling_qwen3_next:torch_chunk_gated_delta_rule": (),
    "transformers.models.mamba2.modeling_mamba2:mamba2_chunk_scan": (),
    "torch:UntypedStorage._swap_data_ptr_": (),
}
PRIVATE = ("core_model_loading", "conversion_mapping", "transformers.initialization", "transformers.quantizers", "._")


def class_of(model_type):
    return build_class(tiny_config(model_type).to_dict(), None)


@pytest.mark.parametrize("name", USED)
def test_it_is_still_there(name):
    module, path = name.split(":")
    found = reduce(getattr, path.split("."), __import__(module, fromlist=["*"]))
    assert not USED[name] or set(USED[name]) <= set(inspect.signature(found).parameters)


def test_a_rule_still_lists_its_patterns_and_operations():
    rule = core_model_loading.WeightConverter("a.weight", "b.weight", [core_model_loading.Transpose(0, 1)])
    assert (rule.source_patterns, rule.target_patterns, len(rule.operations)) == (["a.weight"], ["b.weight"], 1)


def test_rules_still_rename_and_join_experts():
    model, prefix = class_of("mixtral"), "model.layers.0.block_sparse_moe"
    count, rows, width = model.get_parameter("model.layers.0.mlp.experts.gate_up_proj").shape
    shapes = {
        f"{prefix}.experts.{at}.{leaf}.weight": (rows // 2, width) for at in range(count) for leaf in ("w1", "w3")
    }
    placed = Conversions(model).place(shapes | {f"{prefix}.gate.weight": (count, width)})
    assert not (placed.unplaced or placed.misshapen) and placed.placements["model.layers.0.mlp.gate.weight"].whole
    second = placed.placements["model.layers.0.mlp.experts.gate_up_proj"].pieces[1][1]
    assert (second.stored, second.into) == (f"{prefix}.experts.1.w3.weight", range(rows // 2, rows))


def test_rules_still_run_on_tensors_that_they_are_handed():
    model = class_of("kimi_linear")
    name = next(name for name, _ in model.named_parameters() if name.endswith("self_attn.conv1d.weight"))
    rows, *rest = model.get_parameter(name).shape
    parts = {name.replace("conv1d", f"{own}_conv1d"): torch.randn(rows // 3, *rest) for own in "qkv"}
    placement = Conversions(model).place({key: tuple(own.shape) for key, own in parts.items()}).placements[name]
    assert torch.equal(placement.convert(parts), torch.cat(list(parts.values())))


def test_initialisation_can_still_be_tried_without_some_weights():
    assert compat.init_reads(class_of("mamba2"), ["backbone.layers.0.mixer.out_proj.weight"])
    assert not compat.init_reads(class_of("olmo2"), ["model.layers.0.mlp.up_proj.weight"])


def test_storages_can_still_be_swapped():
    first, second = torch.zeros(4), torch.ones(4)
    view = first[1:]
    compat.swap_storage(first.untyped_storage(), second.untyped_storage())
    assert view.tolist() == [1, 1, 1] and not second.any()


def test_no_other_module_imports_a_private_one():
    for path in (path for path in (ROOT / "qpipe").rglob("*.py") if path.name != "compat.py"):
        for node in (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)):
            is_library = not node.level and node.module.startswith(("torch", "transformers"))
            names = [f"{node.module}.{own.name}" for own in node.names if is_library]
            assert not any(part in name for name in names for part in PRIVATE), f"{path}: {names}"
