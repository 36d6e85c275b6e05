# 3-bit weights, symmetric groups, for GPTQ, compressed-tensors and MLX.
defaults: [int4_sym, _self_]
bits: 3
max_kl: 1.0
