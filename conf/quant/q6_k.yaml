# GGUF, close to lossless and a quarter smaller than q8_0: 6.6 bits a weight.
bits: 6
block: q6_k
max_kl: 0.3
