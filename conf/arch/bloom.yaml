# BLOOM: ALiBi, and a norm on the embedding.
model_types: [bloom]
transformers_type: bloom

config:
  vocab_size: 250880
  hidden_size: 64
  n_layer: 2
  n_head: 8
  seq_length: 2048
  layer_norm_epsilon: 1.0e-5
  tie_word_embeddings: true
  apply_residual_connection_post_layernorm: false
  pretraining_tp: 1
  slow_but_exact: false
aliases: {n_embed: hidden_size, num_hidden_layers: n_layer, num_attention_heads: n_head}
inert: [n_inner, offset_alibi, skip_bias_add*, "*_fusion", attention_softmax_in_fp32]
unsupported:
  a residual stream that is taken after the norm: =apply_residual_connection_post_layernorm
  products in slices that leave out their biases: =slow_but_exact and pretraining_tp > 1

spec:
  vocab_size: =vocab_size
  hidden_size: =hidden_size
  intermediate_size: =4 * hidden_size
  num_layers: =n_layer
  num_heads: =n_head
  max_positions: =seq_length
  activation: gelu_tanh
  norm: layer
  norm_eps: =layer_norm_epsilon
  qkv_bias: true
  attention_out_bias: true
  mlp_bias: true
  qkv_groups: =n_head
  tied: =tie_word_embeddings
  positions: alibi

names:
  optional_prefix: transformer.
  block: transformer.h.{i}
  modules:
    embedding: transformer.word_embeddings
    embedding_norm: transformer.word_embeddings_layernorm
    attention_norm: input_layernorm
    qkv: self_attention.query_key_value
    attention_out: self_attention.dense
    mlp_norm: post_attention_layernorm
    up: mlp.dense_h_to_4h
    down: mlp.dense_4h_to_h
    final_norm: transformer.ln_f
    head: lm_head
