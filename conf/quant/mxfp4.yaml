# 4-bit float weights (4.25 bits each), as gpt-oss has. An MXFP4 source's layers keep their bytes.
bits: 4
symmetric: true
fp4: mxfp4
max_kl: 1.0
