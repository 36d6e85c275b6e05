# GGUF, a little smaller than q4_k_m: 4.5 bits a weight, and more in the first blocks.
bits: 4
block: q4_k
mix:
  head: q6_k
  value: ='q8_0' if experts == 8 else 'q5_k' if i < 4 or (layers == 80 and sharing > 1) else null
  down: ='q5_k' if i < layers // 8 else null
  key: ='q8_0' if experts == 8 else null
  attention_out: ='q5_k' if experts == 8 else null
max_kl: 1.0
