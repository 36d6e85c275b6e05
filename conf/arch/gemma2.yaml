# Gemma 2: four norms a block, each stored less one; capped scores and logits; a window in every other block.
defaults: [llama, _self_]
model_types: [gemma2]
transformers_type: gemma2
config:
  vocab_size: 256000
  hidden_size: 2304
  intermediate_size: 9216
  num_hidden_layers: 26
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 256
  max_position_embeddings: 8192
  hidden_activation: gelu_pytorch_tanh
  tie_word_embeddings: true
  query_pre_attn_scalar: 256
  sliding_window: 4096
  layer_types: null
  attn_logit_softcapping: 50.0
  final_logit_softcapping: 30.0
  use_bidirectional_attention: false
inert: [hidden_act, sliding_window_size]
unsupported:
  attention in both directions: =use_bidirectional_attention
spec:
  activation: =hidden_activation
  mlp_bias: false
  norm_adds_one: true
  embedding_scale: =hidden_size ** 0.5
  attention_scale: =query_pre_attn_scalar ** -0.5
  attention_cap: =attn_logit_softcapping
  logit_cap: =final_logit_softcapping
  sliding_window: =sliding_window
  sliding: =i % 2 == 0
  layer_types: =layer_types
names:
  modules:
    attention_post_norm: post_attention_layernorm
    mlp_norm: pre_feedforward_layernorm
    mlp_post_norm: post_feedforward_layernorm
