# GPT-2: learned positions, layer norms, and matrices stored as [inputs, outputs].
model_types: [gpt2]
transformers_type: gpt2

config:
  vocab_size: 50257
  n_embd: 768
  n_inner: null
  n_layer: 12
  n_head: 12
  n_positions: 1024
  activation_function: gelu_new
  layer_norm_epsilon: 1.0e-5
  scale_attn_weights: true
  scale_attn_by_inverse_layer_idx: false
  add_cross_attention: false
  tie_word_embeddings: true
aliases: {hidden_size: n_embd, num_hidden_layers: n_layer, num_attention_heads: n_head, max_position_embeddings: n_positions}
inert: [n_ctx, n_special, predict_special_tokens, summary_*, reorder_and_upcast_attn]
unsupported:
  attention to an encoder: =add_cross_attention

spec:
  vocab_size: =vocab_size
  hidden_size: =n_embd
  intermediate_size: =n_inner or 4 * n_embd
  num_layers: =n_layer
  num_heads: =n_head
  max_positions: =n_positions
  activation: =activation_function
  norm: layer
  norm_eps: =layer_norm_epsilon
  qkv_bias: true
  attention_out_bias: true
  mlp_bias: true
  tied: =tie_word_embeddings
  transposed: true
  positions: learned
  attention_scale: >-
    =((n_embd // n_head) ** -0.5 if scale_attn_weights else 1) / (i + 1 if scale_attn_by_inverse_layer_idx else 1)

names:
  optional_prefix: transformer.
  block: transformer.h.{i}
  modules:
    embedding: transformer.wte
    positions: transformer.wpe
    attention_norm: ln_1
    qkv: attn.c_attn
    attention_out: attn.c_proj
    mlp_norm: ln_2
    up: mlp.c_fc
    down: mlp.c_proj
    final_norm: transformer.ln_f
    head: lm_head
  buffers: ["*.attn.bias", "*.attn.masked_bias", "*.attn.causal_mask", "*.attn.embed_positions", transformer.bias]
