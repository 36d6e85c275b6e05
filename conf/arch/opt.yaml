# OPT. Its 350M model is another design, and is refused.
model_types: [opt]
transformers_type: opt

config:
  vocab_size: 50272
  hidden_size: 768
  ffn_dim: 3072
  num_hidden_layers: 12
  num_attention_heads: 12
  max_position_embeddings: 2048
  activation_function: relu
  enable_bias: true
  tie_word_embeddings: true
  do_layer_norm_before: true
  word_embed_proj_dim: null
  layer_norm_elementwise_affine: true
  _remove_final_layer_norm: false
inert: [layerdrop]
unsupported:
  norms after the residual sums: =not do_layer_norm_before
  a projected embedding: =word_embed_proj_dim not in (null, hidden_size)
  norms without weights: =not layer_norm_elementwise_affine
  no final norm: =_remove_final_layer_norm

spec:
  vocab_size: =vocab_size
  hidden_size: =hidden_size
  intermediate_size: =ffn_dim
  num_layers: =num_hidden_layers
  num_heads: =num_attention_heads
  max_positions: =max_position_embeddings
  activation: =activation_function
  norm: layer
  norm_eps: 1.0e-5
  qkv_bias: =enable_bias
  attention_out_bias: =enable_bias
  mlp_bias: =enable_bias
  tied: =tie_word_embeddings
  positions: learned
  position_offset: 2

names:
  optional_prefix: model.
  block: model.decoder.layers.{i}
  modules:
    embedding: model.decoder.embed_tokens
    positions: model.decoder.embed_positions
    attention_norm: self_attn_layer_norm
    query: self_attn.q_proj
    key: self_attn.k_proj
    value: self_attn.v_proj
    attention_out: self_attn.out_proj
    mlp_norm: final_layer_norm
    up: fc1
    down: fc2
    final_norm: model.decoder.final_layer_norm
    head: lm_head
