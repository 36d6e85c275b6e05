"""A tiny seeded checkpoint of every family, written by transformers itself."""

import torch

from tests.models import BOS, EOS, VOCAB, write_tokenizer

COMMON = {"vocab_size": VOCAB, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = {"intermediate_size": 96, "max_position_embeddings": 256}
GROUPED = {**WIDE, "num_key_value_heads": 2}
GPT = {"max_position_embeddings": 256}
GEMMA = {**GROUPED, "head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 8}
LONG = {"short_factor": [1.0, 1.1] * 3, "long_factor": [2.0, 3.0] * 3}
FAMILIES = {  # the model type, then what is special about the case
    "qwen2": {**GROUPED, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {**GROUPED, "head_dim": 32, "attention_bias": True, "tie_word_embeddings": True},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma2 uncapped": {**GEMMA, "attn_logit_softcapping": None},
    "gemma3_text": {**GEMMA, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {**GROUPED, "sliding_window": 8},
    "phi3 longrope, partial": {
        **GROUPED,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 16,
        "rope_scaling": {"type": "longrope", **LONG},
    },
    "starcoder2": {**GROUPED, "sliding_window": 8},
    "gpt2": {**GPT, "scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": GPT,
    "gpt_bigcode one head a query": {**GPT, "multi_query": False, "n_inner": 96},
    "gpt_neox": WIDE,
    "gpt_neox sequential": {**WIDE, "use_parallel_residual": False, "rotary_pct": 0.5, "rotary_emb_base": 500},
    "gptj": {**GPT, "rotary_dim": 8},
    "codegen": {**GPT, "rotary_dim": 4, "num_attention_heads": 8},
    "opt": {**GPT, "ffn_dim": 96},
    "bloom": {"hidden_size": 96, "num_attention_heads": 6},
    "falcon": {},
    "falcon 40b": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon 11b": {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    "falcon alibi": {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    "mixtral": {**GROUPED, "num_local_experts": 4, "sliding_window": 8},
    "qwen3_moe": {
        **GROUPED,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [0],
    },
}


@torch.no_grad()
def seeded(model):
    """No norm is ones and no bias is zeros."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            parameter.add_(0.25 * noise)
        else:
            parameter.copy_(noise * (0.2 if VOCAB in parameter.shape else 64**-0.5))
    return model.eval()


def new_model(case, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    config = AutoConfig.for_model(case.split()[0], **{**COMMON, **ids, **FAMILIES.get(case, GROUPED), **changes})
    return seeded(AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32))


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    write_tokenizer(folder)
    return folder


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor(tokens)[None], use_cache=False).logits[0].numpy()
