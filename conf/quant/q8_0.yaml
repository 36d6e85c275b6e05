# GGUF, nearly lossless: 8.5 bits a weight.
bits: 8
block: q8_0
max_kl: 0.1
