# 4-bit floats with an FP8 scale for 16 inputs: 4.5 bits a weight. The inputs keep 16 bits.
bits: 4
symmetric: true
fp4: nvfp4
max_kl: 1.0
