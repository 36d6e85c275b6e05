# GGUF, when 4 bits just do not fit: 3.4 bits a weight, and 5.5 for the most sensitive layers.
bits: 3
block: q3_k
mix:
  head: q6_k
  value: ='q8_0' if experts == 8 else 'q5_k'
  down: q5_k
  key: ='q8_0' if experts == 8 else null
  attention_out: ='q3_k' if experts == 8 else 'q5_k'
max_kl: 1.0
