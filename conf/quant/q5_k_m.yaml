# GGUF, for less error than q4_k_m when there is room: 5.5 bits a weight, and more where it helps most.
bits: 5
block: q5_k
mix:
  head: q6_k
  value: ='q8_0' if experts == 8 else 'q6_k' if favoured else null
  down: ='q6_k' if favoured else null
  key: ='q8_0' if experts == 8 else null
max_kl: 0.5
