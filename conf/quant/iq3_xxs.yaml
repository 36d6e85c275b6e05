# GGUF, for large models in very little memory: about 3.1 bits a weight from codebooks.
bits: 3
block: iq3_xxs
mix:
  embedding: iq3_s
  head: q5_k
  query: iq2_s
  key: ='q8_0' if experts == 8 else 'iq2_s'
  value: ='q8_0' if experts == 8 else 'q4_k' if sharing >= 4 else null
  attention_out: ='q5_k' if experts == 8 else 'iq3_s'
max_kl: 1.0
