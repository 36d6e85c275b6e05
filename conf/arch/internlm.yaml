# The first InternLM: Llama with biases in its attention, in remote code.
defaults: [llama, _self_]
model_types: [internlm]
transformers_type: null
config: {vocab_size: 103168, bias: true, rotary: null}
unsupported:
  an unknown kind of rotary positions: =rotary.type not in (null, 'origin', 'dynamic')
spec:
  qkv_bias: =bias
  attention_out_bias: =bias
  rope_theta: =rotary.base or rope_theta
  rope: >-
    ={'rope_type': 'dynamic', 'factor': rotary.scaling_factor or 1} if rotary.type == 'dynamic' else rope_scaling
