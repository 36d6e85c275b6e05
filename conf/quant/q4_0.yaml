# GGUF, the fastest on many CPUs: 4.5 bits a weight.
bits: 4
block: q4_0
mix:
  head: q6_k
max_kl: 1.0
