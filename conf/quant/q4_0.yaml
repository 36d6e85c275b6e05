# GGUF: 4 bits, a scale for 32 weights. The fastest on many CPUs.
bits: 4
block: q4_0
mix:
  head: q6_k
max_kl: 1.0
