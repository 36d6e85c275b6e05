"""Checkpoints with real models' shapes and random weights. They serve for time and memory, never for error."""

import math
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from qpipe.checkpoint.source import INDEX_FILE, TOKENIZER_FILES
from qpipe.config.catalog import Catalog
from qpipe.errors import Findings
from qpipe.model.mapped.resolve import make_spec
from qpipe.support import machine
from qpipe.support.files import Json, write_json

Shapes = dict[str, tuple[int, ...]]
MISTRAL_7B = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "vocab_size": 49152,  # SmolLM2's tokenizer stands in for Mistral's
}
QWEN3_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "torch_dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "vocab_size": 151936,
}
DEEPSEEK_V3 = {  # the class's defaults are the released model's
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "hidden_size": 7168,
    "vocab_size": 129280,
    "first_k_dense_replace": 0,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}


def write_mapped_shape(folder: Path, config: Json, tokenizer: Path) -> Path:
    mapping = next(item for item in Catalog().mappings() if item.name == config["model_type"])
    spec = make_spec(config, mapping, Findings())
    parts = [spec.ends, *map(spec.block, range(spec.num_layers))]
    return _write(folder, config, [{own.weight: own.shape for own in part.values()} for part in parts], tokenizer)


def write_mistral_shape(folder: Path, layers: int, tokenizer: Path, changes: Json | None = None) -> Path:
    return write_mapped_shape(folder, MISTRAL_7B | {"num_hidden_layers": layers} | (changes or {}), tokenizer)


def deepseek_shapes(layers: int, experts: int) -> Iterator[Shapes]:
    """A file's worth at a time."""
    hidden, mlp = 7168, {"gate_proj": (2048, 7168), "up_proj": (2048, 7168), "down_proj": (7168, 2048)}
    yield {"model.embed_tokens.weight": (129280, hidden), "model.norm.weight": (hidden,)}
    yield {"lm_head.weight": (129280, hidden)}
    own = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_a_proj": (1536, hidden),
        "self_attn.q_a_layernorm": (1536,),
        "self_attn.q_b_proj": (24576, 1536),
        "self_attn.kv_a_proj_with_mqa": (576, hidden),
        "self_attn.kv_a_layernorm": (512,),
        "self_attn.kv_b_proj": (32768, 512),
        "self_attn.o_proj": (hidden, 16384),
        "mlp.gate": (experts, hidden),
        **{f"mlp.shared_experts.{name}": shape for name, shape in mlp.items()},
        **{f"mlp.experts.{expert}.{name}": shape for expert in range(experts) for name, shape in mlp.items()},
    }
    for block in (f"model.layers.{number}" for number in range(layers)):
        bias = {f"{block}.mlp.gate.e_score_correction_bias": (experts,)}
        yield {f"{block}.{name}.weight": shape for name, shape in own.items()} | bias


def write_deepseek_shape(folder: Path, layers: int, experts: int, tokenizer: Path) -> Path:
    config = DEEPSEEK_V3 | {"num_hidden_layers": layers, "n_routed_experts": experts}
    return _write(folder, config, list(deepseek_shapes(layers, experts)), tokenizer)


def _write(folder: Path, config: Json, parts: list[Shapes], tokenizer: Path) -> Path:
    """In BF16, or in block FP8 if the config says so."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)

    def write(number: int) -> dict[str, str]:
        generator, shapes = torch.Generator().manual_seed(number), parts[number]
        stored, file = {}, f"model-{number + 1:05}-of-{len(parts):05}.safetensors"
        for name, shape in shapes.items():
            values, size = torch.randn(shape, generator=generator), shape[-1] ** -0.5
            if "quantization_config" in config and "proj" in name:
                blocks = [math.ceil(own / 128) for own in shape]
                stored[name] = values.mul_(64).to(torch.float8_e4m3fn)
                stored[f"{name}_scale_inv"] = torch.full(blocks, size / 64)
            else:
                stored[name] = values.mul_(size).add_(len(shape) == 1).bfloat16()
        save_file(stored, folder / file, {"format": "pt"})
        return dict.fromkeys(stored, file)

    with ThreadPoolExecutor(1 if "quantization_config" in config else machine.cores()) as pool:
        index = {name: file for own in pool.map(write, range(len(parts))) for name, file in own.items()}
    for name in TOKENIZER_FILES:
        if (tokenizer / name).exists():
            shutil.copyfile(tokenizer / name, folder / name)
    write_json(folder / INDEX_FILE, {"metadata": {}, "weight_map": index})
    write_json(folder / "config.json", config)
    return folder
