# The smallest, for vLLM, GPTQ, compressed-tensors and MLX. Only very large models survive it.
defaults: [int4_asym, _self_]
bits: 2
max_kl: 1.0
