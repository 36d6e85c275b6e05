# GGUF, less error than q4_0 at its size: its levels lie closer together near zero.
bits: 4
block: iq4_nl
mix:
  head: q6_k
  value: ='q5_k' if sharing >= 4 else null
max_kl: 1.0
