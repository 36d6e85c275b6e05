# GGUF, a little smaller than q5_k_m: 5.5 bits a weight.
bits: 5
block: q5_k
mix:
  head: q6_k
  value: ='q8_0' if experts == 8 else null
  key: ='q8_0' if experts == 8 else null
max_kl: 0.5
