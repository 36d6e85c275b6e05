# GGUF, the smallest of the 4-bit types: 4.25 bits a weight.
bits: 4
block: iq4_xs
mix:
  head: q6_k
  value: ='q8_0' if experts == 8 else 'q5_k' if sharing >= 4 else null
  key: ='q8_0' if experts == 8 else null
  attention_out: ='q5_k' if experts == 8 else null
max_kl: 1.0
