# Phi-3, Phi-3.5 and Phi-4: Llama's block with fused projections.
defaults: [llama, _self_]
model_types: [phi3]
transformers_type: phi3
config:
  vocab_size: 32064
  hidden_size: 3072
  intermediate_size: 8192
  max_position_embeddings: 4096
  rms_norm_eps: 1.0e-5
  sliding_window: null
  partial_rotary_factor: 1.0
inert: [attention_bias, mlp_bias, lm_head_bias, full_attn_mod, interpolate_factor]
spec:
  qkv_bias: false
  attention_out_bias: false
  mlp_bias: false
  sliding_window: =sliding_window
  rotary_dim: >-
    =int((head_dim or hidden_size // num_attention_heads)
    * (rope_parameters.partial_rotary_factor or partial_rotary_factor or 1))
  rope_types: {su: longrope, yarn: longrope}
names:
  modules:
    qkv: self_attn.qkv_proj
    gate_up: mlp.gate_up_proj
    query: null
    key: null
    value: null
    gate: null
    up: null
