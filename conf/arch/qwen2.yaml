# Qwen2 and Qwen2.5: Llama's block with biases on the query, the key and the value.
defaults: [llama, _self_]
model_types: [qwen2]
transformers_type: qwen2
config:
  vocab_size: 151936
  intermediate_size: 22016
  num_key_value_heads: 32
  max_position_embeddings: 32768
  use_sliding_window: false
  sliding_window: 4096
  max_window_layers: 28
  layer_types: null
inert: [use_mrope]
spec:
  qkv_bias: true
  attention_out_bias: false
  mlp_bias: false
  sliding_window: =sliding_window if use_sliding_window else null
  sliding: =use_sliding_window and i >= max_window_layers
  layer_types: =layer_types
