# Fast serving on GPUs without FP8, with no calibration: 8-bit integer weights and inputs.
bits: 8
symmetric: true
dynamic: true
max_kl: 0.5
