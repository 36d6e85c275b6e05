# 2-bit weights, a zero point a group, for GPTQ, compressed-tensors and MLX. Only large models survive it.
defaults: [int4_asym, _self_]
bits: 2
max_kl: 1.0
