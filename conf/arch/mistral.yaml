# Mistral: Llama's block with a sliding window and no biases.
defaults: [llama, _self_]
model_types: [mistral, ministral]
transformers_type: mistral
config: {intermediate_size: 14336, num_key_value_heads: 8, max_position_embeddings: 131072, sliding_window: 4096, layer_types: null}
usual: {sliding_window: null}
spec:
  qkv_bias: false
  attention_out_bias: false
  mlp_bias: false
  sliding_window: =sliding_window
  layer_types: =layer_types
