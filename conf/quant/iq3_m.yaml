# GGUF, for large models in little memory: 3.4 bits a weight from a codebook, and 4.5 for some layers.
bits: 3
block: iq3_s
mix:
  head: q6_k
  value: ='q8_0' if experts == 8 else 'q5_k' if layers == 80 and sharing > 1 else 'q4_k'
  down: ='q4_k' if i < layers // 8 or (experts == 8 and favoured) else null
  key: ='q8_0' if experts == 8 else null
  attention_out: ='q5_k' if experts == 8 else 'q4_k'
max_kl: 1.0
