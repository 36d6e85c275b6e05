# Llama 1 to 3 and the models that share their block. docs/new-family.md explains every key.
model_types: [llama]
transformers_type: llama

config:  # the keys of config.json, with transformers' defaults
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: null
  head_dim: null
  max_position_embeddings: 2048
  hidden_act: silu
  rms_norm_eps: 1.0e-6
  attention_bias: false
  mlp_bias: false
  tie_word_embeddings: false
  rope_theta: 10000.0
  rope_scaling: null
  rope_parameters: null
  rope_interleaved: false
inert: [pretraining_tp, is_llama_config, max_sequence_length]
notes:
  transformers ignores this key, and so does the build: =rope_interleaved

spec:
  vocab_size: =vocab_size
  hidden_size: =hidden_size
  intermediate_size: =intermediate_size
  num_layers: =num_hidden_layers
  num_heads: =num_attention_heads
  num_kv_heads: =num_key_value_heads
  head_dim: =head_dim
  max_positions: =max_position_embeddings
  activation: =hidden_act
  norm_eps: =rms_norm_eps
  qkv_bias: =attention_bias
  attention_out_bias: =attention_bias
  mlp_bias: =mlp_bias
  tied: =tie_word_embeddings
  rope: =rope_scaling or rope_parameters
  rope_theta: =rope_theta

names:
  optional_prefix: model.
  block: model.layers.{i}
  modules:
    embedding: model.embed_tokens
    attention_norm: input_layernorm
    query: self_attn.q_proj
    key: self_attn.k_proj
    value: self_attn.v_proj
    attention_out: self_attn.o_proj
    mlp_norm: post_attention_layernorm
    gate: mlp.gate_proj
    up: mlp.up_proj
    down: mlp.down_proj
    final_norm: model.norm
    head: lm_head
  buffers: ["*.rotary_emb.inv_freq", "*.rotary_emb.cos_cached", "*.rotary_emb.sin_cached"]
