# Qwen3: each head's query and key go through a norm.
defaults: [qwen2, _self_]
model_types: [qwen3]
transformers_type: qwen3
config: {head_dim: 128}
spec: {qkv_bias: =attention_bias, attention_out_bias: =attention_bias}
names:
  modules: {query_norm: self_attn.q_norm, key_norm: self_attn.k_norm}
