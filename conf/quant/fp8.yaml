# Fast serving on Ada, Hopper and later GPUs: 8-bit float weights and inputs, with calibrated scales.
bits: 8
symmetric: true
fp8: true
kv_cache: null  # fp8; for TensorRT-LLM also int8
max_kl: 0.5
