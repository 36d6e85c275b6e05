# GGUF, the usual choice: 4.5 bits a weight, and more where it helps most.
bits: 4
block: q4_k
mix:
  head: q6_k
  value: ='q8_0' if experts == 8 else 'q6_k' if favoured else 'q5_k' if layers == 80 and sharing > 1 else null
  down: ='q6_k' if favoured else null
  key: ='q8_0' if experts == 8 else null
  attention_out: ='q5_k' if experts == 8 else null
max_kl: 1.0
