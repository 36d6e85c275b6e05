# StarCoder2: Llama's attention, with layer norms, biases and an MLP that has no gate.
defaults: [llama, _self_]
model_types: [starcoder2]
transformers_type: starcoder2
config:
  vocab_size: 49152
  hidden_size: 3072
  intermediate_size: 12288
  num_hidden_layers: 30
  num_attention_heads: 24
  num_key_value_heads: 2
  max_position_embeddings: 4096
  hidden_act: gelu_pytorch_tanh
  norm_epsilon: 1.0e-5
  use_bias: true
  tie_word_embeddings: true
  sliding_window: null
inert: [mlp_type, norm_type, layer_norm_epsilon, activation_function, "*softmax_in_fp32", scale_attn_weights]
spec:
  norm: layer
  norm_eps: =norm_epsilon
  qkv_bias: =use_bias
  attention_out_bias: =use_bias
  mlp_bias: =use_bias
  sliding_window: =sliding_window
names:
  modules: {gate: null, up: mlp.c_fc, down: mlp.c_proj}
