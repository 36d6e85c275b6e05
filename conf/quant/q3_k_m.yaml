# GGUF, for large models in little memory: 3.4 bits a weight, and 4.5 for the most sensitive layers.
bits: 3
block: q3_k
mix:
  head: q6_k
  value: ='q8_0' if experts == 8 else 'q5_k' if i < 2 or (layers == 80 and sharing > 1) else 'q4_k'
  down: ='q5_k' if i < layers // 16 else 'q4_k'
  key: ='q8_0' if experts == 8 else null
  attention_out: ='q5_k' if experts == 8 else 'q4_k'
max_kl: 1.0
