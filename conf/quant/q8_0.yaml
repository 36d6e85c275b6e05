# GGUF: 8 bits, a scale for 32 weights. Nearly lossless.
bits: 8
block: q8_0
max_kl: 0.1
