# Fast serving on Ada, Hopper and later GPUs with no calibration: 8-bit float weights and inputs.
bits: 8
symmetric: true
fp8: true
dynamic: true
max_kl: 0.5
