# GGUF, the smallest, for very large models only: about 2.7 bits a weight from codebooks.
bits: 2
block: iq2_s
mix:
  embedding: iq3_s
  head: q5_k
  key: ='q4_k' if experts == 8 else null
  value: ='q4_k' if sharing >= 4 or experts >= 4 else 'iq3_s'
  down: ='iq3_s' if i < layers // 8 else null
  attention_out: ='q5_k' if experts == 8 else 'iq3_s'
max_kl: 1.0
