# 4-bit float weights (4.5 bits each) with 16-bit inputs: less error than nvfp4, on older GPUs too.
bits: 4
symmetric: true
fp4: nvfp4
max_kl: 1.0
