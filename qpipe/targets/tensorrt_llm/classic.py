"""The classic checkpoint, config.json and a file a rank: written, and read back with the ranks joined."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from qpipe.checkpoint.tensors import Array
from qpipe.formats import IntegerFormat
from qpipe.model.mapped.spec import ModelSpec
from qpipe.runtime.stored import mapped
from qpipe.solver.store import QuantizedModel
from qpipe.support.files import Json, read_json, write_json
from qpipe.targets._transformers import static_scales
from qpipe.targets._transformers.tensor_files import FP8_BYTES, Group, write_file
from qpipe.targets._transformers.writer import copy_side_files
from qpipe.targets.tensorrt_llm import scales
from qpipe.targets.tensorrt_llm.classes import classic_config
from qpipe.targets.tensorrt_llm.engine import TOKENIZER
from qpipe.targets.tensorrt_llm.ranks import Share, block_prefix, blocks_of, shares

_ROWS = 4096


def _narrowed(values: Array, dtype: str) -> Array:
    return (
        torch.from_numpy(values).bfloat16().view(torch.uint16).numpy() if dtype == "bfloat16" else values.astype("f2")
    )


def _floats(model: QuantizedModel, share: Share, key: str, dtype: str) -> Array:
    columns = (share.columns or slice(None),) if key == "weight" and share.pieces[0][0].is_matrix else ()
    parts = [
        _narrowed(model.floats(f"{module.name}.{key}", rows[at : at + _ROWS]), dtype)[(slice(None), *columns)]
        for module, rows in share.pieces
        for at in range(0, len(rows), _ROWS)
    ]
    return np.concatenate([*parts, np.zeros((share.padding, *parts[0].shape[1:]), parts[0].dtype)])


def _tensors(model: QuantizedModel, share: Share, dtype: str) -> dict[str, Array]:
    first, columns = share.pieces[0][0], share.columns or slice(0, share.pieces[0][0].shape[-1])
    found = {"bias": _floats(model, share, "bias", dtype)} if first.has_bias else {}
    if first.name not in model.layers:
        return found | {"weight": _floats(model, share, "weight", dtype)}
    pieces = [(model.quantized(module.name), rows) for module, rows in share.pieces]
    if not isinstance(fmt := pieces[0][0].format, IntegerFormat):
        return found | {
            "weight": np.concatenate([own.codes[rows, columns] for own, rows in pieces]).view(FP8_BYTES),
            "weights_scaling_factor": pieces[0][0].scales[0],
            "activation_scaling_factor": np.array([static_scales.input_scale(model, first.name)], np.float32),
        }
    codes = np.concatenate([fmt.unsigned(own)[0][rows, columns] for own, rows in pieces])
    groups = slice(columns.start // fmt.group_size, columns.stop // fmt.group_size)
    return found | {
        "weight": scales.pair_rows(codes).view(np.int8),
        "weights_scaling_factor": np.concatenate([own.scales[rows, groups] for own, rows in pieces]).astype(np.float32),
        "prequant_scaling_factor": _narrowed(np.ones(codes.shape[1], np.float32), dtype),  # ours are folded
    }


def _kv_tensors(model: QuantizedModel, index: int, kv_cache: str) -> dict[str, Array]:
    named = {parts: static_scales.kv_scale(model, index, parts, kv_cache) for parts in ("kv", "k", "v")}
    return {f"{parts}_cache_scaling_factor": np.array([scale], np.float32) for parts, scale in named.items()}


def _excluded(model: QuantizedModel, tp: int) -> list[str]:
    blocks = (own for own in shares(model.spec, 0, tp, 1) if own.name.startswith("transformer.layers."))
    return [
        "lm_head",
        *(own.name for own in blocks if own.pieces[0][0].is_matrix and own.pieces[0][0].name not in model.layers),
    ]


def write_build(model: QuantizedModel, folder: Path, options: Json, saved: Callable[[Path], None]) -> None:
    spec, (tp, pp, kv_cache) = model.spec, (options[key] for key in ("tp", "pp", "kv_cache"))
    dtype = "bfloat16" if model.source.tensor_map.dtype == "bfloat16" else "float16"
    for rank in range(tp * pp):
        groups = [
            Group(
                own.name,
                partial(_tensors, model, own, dtype),
                (own.name.rsplit(".")[-1], own.pieces[0][0].name in model.layers),
            )
            for own in shares(spec, rank, tp, pp)
        ]
        groups += [
            Group(
                f"{block_prefix(spec, index, pp)}.attention", partial(_kv_tensors, model, index, kv_cache), "KV scales"
            )
            for index in (blocks_of(spec, rank, tp, pp) if kv_cache else ())
        ]
        write_file(folder / f"rank{rank}.safetensors", groups)
        saved(folder / f"rank{rank}.safetensors")
    config = {"producer": scales.PRODUCER, **classic_config(spec), "dtype": dtype, "logits_dtype": "float32"}
    config |= {"use_parallel_embedding": False, "embedding_sharding_dim": 0}
    config["mapping"] = {"world_size": tp * pp, "tp_size": tp, "pp_size": pp}
    write_json(
        folder / "config.json", config | {"quantization": scales.quantization(model, kv_cache, _excluded(model, tp))}
    )
    (folder / TOKENIZER).mkdir()  # some tokenizers need the source's own config.json beside them
    copy_side_files(model.source.side_files, folder / TOKENIZER)


class Files:
    """Follows `verification.Written`. What several ranks hold must be equal in them."""

    def __init__(self, spec: ModelSpec, folder: Path) -> None:
        mapping = read_json(folder / "config.json")["mapping"]
        self._spec, self._tp, self._pp = spec, mapping["tp_size"], mapping["pp_size"]
        self._ranks = [mapped(folder / f"rank{rank}.safetensors") for rank in range(mapping["world_size"])]
        self._modules = {name: own for own in spec.modules() for name in own.tensors}
        self._holders: dict[str, list[tuple[dict[str, torch.Tensor], Share]]] = {}
        for rank, tensors in enumerate(self._ranks):
            for share in shares(spec, rank, self._tp, self._pp):
                for name in {module.name for module, _ in share.pieces}:
                    self._holders.setdefault(name, []).append((tensors, share))

    def floats(self, name: str, rows: Array | slice = slice(None)) -> Array:
        module, key = self._modules[name], name.rpartition(".")[2]
        wanted = np.arange(module.shape[0])[rows]
        joined = np.full((len(wanted), *module.tensors[name][1:]), np.nan, np.float32)
        for tensors, share in self._holders[module.name]:
            places, start = np.full(module.shape[0], -1), 0
            for owner, own in share.pieces:
                places[own if owner == module else own[:0]] = start + np.arange(len(own) if owner == module else 0)
                start += len(own)
            held, stored = np.flatnonzero(places[wanted] >= 0), tensors[f"{share.name}.{key}"]
            if key == "weight" and (scale := tensors.get(f"{share.name}.weights_scaling_factor")) is not None:
                stored = scales.widened(stored, scale, tensors.get(f"{share.name}.prequant_scaling_factor"))
            part = (held, share.columns) if key == "weight" and share.columns else (held,)
            values, before = stored[places[wanted][held]].float().numpy(), joined[part]
            if not (np.isnan(before) | (before == values)).all():
                raise RuntimeError(f"the ranks disagree on {name}")
            joined[part] = values
        return joined

    def input_scale(self, layer: str) -> float | None:
        found = [tensors.get(f"{share.name}.activation_scaling_factor") for tensors, share in self._holders[layer]]
        return None if found[0] is None else _agreed(found, f"the input scale of {layer}")

    def kv_scale(self, index: int, part: str) -> float:
        name = f"{block_prefix(self._spec, index, self._pp)}.attention.kv_cache_scaling_factor"
        holders = self._holders[self._spec.block(index)["attention_out"].name]
        return _agreed([tensors[name] for tensors, _ in holders], f"the KV scale of block {index}")


def _agreed(found: list[torch.Tensor | None], what: str) -> float:
    values = {None if own is None else float(own) for own in found}
    if len(values) > 1 or (value := values.pop()) is None:
        raise RuntimeError(f"the ranks disagree on {what}")
    return value
