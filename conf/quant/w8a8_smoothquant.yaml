# 8-bit weights and activations in the blocks' linear layers: integer matrix products, faster on long prompts.
bits: 8
symmetric: true
activation_bits: 8
smoothing: true
smooth_alpha: null  # chosen layer by layer; a number from 0 to 1 fixes it
max_kl: 0.5
