# GPT-NeoX and Pythia: each head's query, key and value side by side, and rotary positions on some channels.
model_types: [gpt_neox]
transformers_type: gpt_neox

config:
  vocab_size: 50432
  hidden_size: 6144
  intermediate_size: 24576
  num_hidden_layers: 44
  num_attention_heads: 64
  max_position_embeddings: 2048
  hidden_act: gelu
  layer_norm_eps: 1.0e-5
  attention_bias: true
  use_parallel_residual: true
  tie_word_embeddings: false
  rotary_pct: 0.25
  rotary_emb_base: 10000.0
  rope_scaling: null
  rope_parameters: null
inert: [rope_theta]

spec:
  vocab_size: =vocab_size
  hidden_size: =hidden_size
  intermediate_size: =intermediate_size
  num_layers: =num_hidden_layers
  num_heads: =num_attention_heads
  max_positions: =max_position_embeddings
  activation: =hidden_act
  norm: layer
  norm_eps: =layer_norm_eps
  parallel: =use_parallel_residual
  qkv_bias: =attention_bias
  attention_out_bias: =attention_bias
  mlp_bias: true
  qkv_groups: =num_attention_heads
  tied: =tie_word_embeddings
  rotary_dim: =int(hidden_size // num_attention_heads * (rope_parameters.partial_rotary_factor or rotary_pct))
  rope: =rope_scaling or rope_parameters
  rope_theta: =rotary_emb_base

names:
  optional_prefix: gpt_neox.
  block: gpt_neox.layers.{i}
  modules:
    embedding: gpt_neox.embed_in
    attention_norm: input_layernorm
    qkv: attention.query_key_value
    attention_out: attention.dense
    mlp_norm: post_attention_layernorm
    up: mlp.dense_h_to_4h
    down: mlp.dense_4h_to_h
    final_norm: gpt_neox.final_layer_norm
    head: embed_out
  renames: {lm_head: embed_out}
  buffers: ["*.attention.bias", "*.attention.masked_bias", "*.rotary_emb.inv_freq"]
