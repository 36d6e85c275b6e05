# E4M3 weights and inputs in the blocks' linear layers, with static scales. For Ada, Hopper and later GPUs.
bits: 8
symmetric: true
fp8: true
kv_cache: null  # fp8; for TensorRT-LLM also int8
max_kl: 0.5
