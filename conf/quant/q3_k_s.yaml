# GGUF, smaller than q3_k_m, with more error: 3.4 bits a weight in every block.
bits: 3
block: q3_k
mix:
  head: q6_k
  value: ='q8_0' if experts == 8 else 'q5_k' if layers == 80 and sharing > 1 else null
  key: ='q8_0' if experts == 8 else null
  attention_out: ='q5_k' if experts == 8 else null
max_kl: 1.0
