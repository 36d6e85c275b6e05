# GGUF, for very large models only: 2.6 bits a weight, and 3.4 or more for the most sensitive layers.
bits: 2
block: q2_k
mix:
  head: q6_k
  value: ='q8_0' if experts == 8 else 'q5_k' if layers == 80 and sharing > 1 else 'q4_k' if sharing >= 4 else 'q3_k'
  down: q3_k
  key: ='q8_0' if experts == 8 else null
  attention_out: ='q5_k' if experts == 8 else 'q3_k'
max_kl: 1.0
