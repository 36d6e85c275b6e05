# Faster long prompts on CPUs and GPUs: 8-bit integer weights and inputs, calibrated by SmoothQuant.
bits: 8
symmetric: true
activation_bits: 8
smoothing: true
smooth_alpha: null  # chosen layer by layer; a number from 0 to 1 fixes it
max_kl: 0.5
