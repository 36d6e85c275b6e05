# E4M3 with a scale for each row of weights and each token. It needs no data. For Ada, Hopper and later GPUs.
bits: 8
symmetric: true
fp8: true
dynamic: true
max_kl: 0.5
