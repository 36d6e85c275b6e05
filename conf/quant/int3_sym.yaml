# For large models that must shrink past 4 bits, in vLLM, GPTQ, compressed-tensors and MLX.
defaults: [int4_sym, _self_]
bits: 3
max_kl: 1.0
