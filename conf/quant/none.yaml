# Converts without quantizing: the weights keep the checkpoint's float type.
bits: null
max_kl: 0.001
