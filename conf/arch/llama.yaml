# Llama 1 to 3 and the models that share their block. docs/architectures.md explains every key.
model_types: [llama]
transformers_type: llama

fields:  # where config.json keeps each property, with transformers' default
  hidden_size: {key: hidden_size}
  intermediate_size: {key: intermediate_size}
  num_layers: {key: num_hidden_layers}
  num_heads: {key: num_attention_heads}
  num_kv_heads: {key: num_key_value_heads}
  head_dim: {key: head_dim}
  vocab_size: {key: vocab_size}
  max_positions: {key: max_position_embeddings, default: 2048}
  norm_eps: {key: rms_norm_eps, default: 1.0e-6}
  activation: {key: hidden_act, default: silu}
  attention_bias: {key: attention_bias, default: false}
  mlp_bias: {key: mlp_bias, default: false}
  tied: {key: tie_word_embeddings, default: false}
  rope_theta: {key: rope_theta, default: 10000.0}

names:
  optional_prefix: model.
  embedding: model.embed_tokens
  rotary: model.rotary_emb
  block: model.layers.{i}
  final_norm: model.norm
  head: lm_head
  modules:  # role: name inside a block
    attention_norm: input_layernorm
    query: self_attn.q_proj
    key: self_attn.k_proj
    value: self_attn.v_proj
    attention_out: self_attn.o_proj
    mlp_norm: post_attention_layernorm
    gate: mlp.gate_proj
    up: mlp.up_proj
    down: mlp.down_proj
  buffers: ["*.rotary_emb.inv_freq", "*.rotary_emb.cos_cached", "*.rotary_emb.sin_cached"]

feeds:  # module: the linear layers whose inputs are proportional to its outputs, channel by channel
  attention_norm: [query, key, value]
  value: [attention_out]
  mlp_norm: [gate, up]
  up: [down]
