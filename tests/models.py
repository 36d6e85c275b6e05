"""Tiny seeded checkpoints, and ways to change them."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

INDEX = "model.safetensors.index.json"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m['role'] }}\n{{ m['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>", "<|end|>"]
BOS, EOS, TURN, END = 1, 2, 3, 4
VOCAB = 272  # eight rows more than the tokenizer has


def write_tokenizer(folder, add_bos=True):
    """BOS and the turn markers are declared in tokenizer.json only, and the template in its own file only."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the", "in"]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("t", "h"), ("th", "e"), ("i", "n")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    if add_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def make_model(folder, dtype=torch.bfloat16, shards=False, add_bos=True, seed=0, **changes):
    config = {
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": VOCAB,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        **({} if "model_type" in changes else {"architectures": ["LlamaForCausalLM"]}),
        **changes,
    }
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    tensors = {"model.embed_tokens.weight": normal(config["vocab_size"], hidden) * 0.3}
    linears = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}."
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{at}{name}.weight"] = 1 + 0.3 * normal(hidden)
        for name, shape in linears.items():
            tensors[f"{at}{name}.weight"] = normal(*shape) * shape[1] ** -0.5
            if config.get("attention_bias" if "attn" in name else "mlp_bias"):
                tensors[f"{at}{name}.bias"] = 0.2 * normal(shape[0])
    tensors["model.norm.weight"] = 1 + 0.3 * normal(hidden)
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = normal(config["vocab_size"], hidden) * 2 * hidden**-0.5
    folder.mkdir(parents=True)
    write_tensors(folder, {name: tensor.to(dtype) for name, tensor in tensors.items()}, shards)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END]}))
    write_tokenizer(folder, add_bos)
    return folder


def write_tensors(folder, tensors, shards):
    for old in [*folder.glob("model*.safetensors"), folder / INDEX]:
        old.unlink(missing_ok=True)
    if not shards:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = {
        name: f"model-{number * 3 // len(tensors) + 1:05}-of-00003.safetensors" for number, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def read_tensors(folder):
    paths = sorted(folder.glob("model*.safetensors"))
    return {name: tensor.clone() for path in paths for name, tensor in load_file(path).items()}


def edit_tensors(folder, change):
    tensors = read_tensors(folder)
    change(tensors)
    write_tensors(folder, tensors, (folder / INDEX).exists())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes))


@torch.no_grad()
def transformers_logits(folder, tokens):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False).eval()
    return model(torch.tensor(tokens)[None]).logits[0].numpy()
