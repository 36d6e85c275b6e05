# Mistral: Llama's block with a sliding window and no biases.
defaults: [llama, _self_]
model_types: [mistral, ministral]
transformers_type: mistral

fields:
  num_kv_heads: {default: 8}
  max_positions: {default: 131072}
  attention_bias: {key: null}
  mlp_bias: {key: null}
  sliding_window: {key: sliding_window, default: 4096}
  layer_types: {key: layer_types}
