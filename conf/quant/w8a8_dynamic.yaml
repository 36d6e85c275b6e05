# 8-bit integers with a scale for each row of weights and each token. It needs no data. For GPUs without FP8.
bits: 8
symmetric: true
dynamic: true
max_kl: 0.5
