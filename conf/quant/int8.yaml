# 8-bit weights, one scale and zero point a row. Half the size of BF16, and almost no error.
bits: 8
symmetric: false
max_kl: 0.1
