# The first Qwen: Qwen2's maths under GPT-2's names, in remote code.
defaults: [qwen2, _self_]
model_types: [qwen]
transformers_type: null
config:
  kv_channels: 128
  layer_norm_epsilon: 1.0e-6
  seq_length: 2048
  max_position_embeddings: 8192
  rotary_emb_base: 10000.0
  rotary_pct: 1.0
  no_bias: true
  scale_attn_weights: true
  use_dynamic_ntk: true
  use_logn_attn: true
  visual: null
aliases:
  n_embd: hidden_size
  n_layer: num_hidden_layers
  n_head: num_attention_heads
  n_positions: max_position_embeddings
  ffn_hidden_size: intermediate_size
inert:
  [bf16, fp16, fp32, use_flash_attn, onnx_safe, softmax_in_fp32, use_cache_*, tokenizer_type, padded_vocab_size,
   params_dtype, activation, apply_residual_connection_post_layernorm]
unsupported:
  rotary positions on a part of each head: =rotary_pct != 1
  biases in the MLP: =not no_bias
  a vision part: =visual
notes:
  the model changes its attention past seq_length tokens, so the build is exact up to there only: >-
    =seq_length and (use_dynamic_ntk or use_logn_attn)
spec:
  intermediate_size: =intermediate_size // 2
  num_kv_heads: null
  head_dim: =kv_channels
  norm_eps: =layer_norm_epsilon
  max_positions: =seq_length if use_dynamic_ntk or use_logn_attn else max_position_embeddings
  attention_scale: =null if scale_attn_weights else 1
  rope_theta: =rotary_emb_base
names:
  optional_prefix: transformer.
  block: transformer.h.{i}
  modules:
    embedding: transformer.wte
    attention_norm: ln_1
    qkv: attn.c_attn
    attention_out: attn.c_proj
    mlp_norm: ln_2
    gate: mlp.w2
    up: mlp.w1
    down: mlp.c_proj
    final_norm: transformer.ln_f
    query: null
    key: null
    value: null
