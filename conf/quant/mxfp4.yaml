# 4-bit floats with a power of two for 32 inputs: 4.25 bits a weight. An MXFP4 source's layers keep their bytes.
bits: 4
symmetric: true
fp4: mxfp4
max_kl: 1.0
